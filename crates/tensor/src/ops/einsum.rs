//! Einstein's notation for a product of two tensors.

use meshloom_ir::{Builder, Value};

use super::common_shape;
use crate::Tensor;
use crate::tensor::Checked;

/// What an equation calls a dimension.
#[derive(Clone, Copy, PartialEq)]
enum Label {
    Letter(char),
    /// One of the dimensions that `...` stands for. They align at the last, as in broadcasting.
    Ellipsis {
        from_end: usize,
    },
}

/// Einstein's notation.
impl Tensor {
    /// A product in Einstein's notation, such as `"bsd,edf->besf"`. Each letter appears at least
    /// twice, and at most once in a tensor.
    ///
    /// `...` stands for the dimensions without a letter, as in `"...qd,...kd->...qk"`. Those of the
    /// two operands broadcast.
    #[must_use]
    #[track_caller]
    pub fn einsum(&self, equation: &str, other: &Self) -> Self {
        Self::apply("einsum", &[self, other], |b, x| {
            product(b, &equation.replace(' ', ""), x[0], x[1]).map_err(|problem| {
                format!("`{equation}` does not describe a product of these: {problem}")
            })
        })
    }
}

fn product(b: &mut Builder, equation: &str, lhs: Value, rhs: Value) -> Checked {
    let (inputs, out) = equation.split_once("->").ok_or("it has no `->`")?;
    let (left, right) = inputs.split_once(',').ok_or("it has no `,` between two operands")?;
    let left = operand_labels(left, b.ty(lhs).rank())?;
    let right = operand_labels(right, b.ty(rhs).rank())?;
    let unnamed =
        common_shape(&[&unnamed_sizes(&left, b.shape(lhs)), &unnamed_sizes(&right, b.shape(rhs))])?;
    let out = labels(out, unnamed.len())?;
    let lhs = broadcast_unnamed(b, lhs, &left, &unnamed);
    let rhs = broadcast_unnamed(b, rhs, &right, &unnamed);

    // A label of both operands is a batch dimension if the result has it, and is summed otherwise.
    let mut batch = Vec::new();
    let mut summed = Vec::new();
    for (left_dim, label) in left.iter().enumerate() {
        let Some(right_dim) = right.iter().position(|other| other == label) else { continue };
        if b.shape(lhs)[left_dim] != b.shape(rhs)[right_dim] {
            return Err(format!("{label} has two sizes"));
        }
        let pairs = if out.contains(label) { &mut batch } else { &mut summed };
        pairs.push((left_dim, right_dim));
    }

    // A dot gives the batch dimensions, then the others of the left, then the others of the right.
    let mut dot_labels: Vec<Label> = batch.iter().map(|&(left_dim, _)| left[left_dim]).collect();
    dot_labels.extend(left.iter().filter(|label| !right.contains(label)));
    dot_labels.extend(right.iter().filter(|label| !left.contains(label)));
    if let Some(label) = dot_labels.iter().find(|label| !out.contains(label)) {
        return Err(format!("{label} is neither in both operands nor in the result"));
    }
    let mut order = Vec::new();
    for label in &out {
        let dim = dot_labels.iter().position(|other| other == label);
        order.push(dim.ok_or_else(|| format!("{label} is in neither operand"))?);
    }
    let dot = b.dot(lhs, rhs, &batch, &summed);
    Ok(b.transpose(dot, &order))
}

/// The labels of an operand with `rank` dimensions.
fn operand_labels(term: &str, rank: usize) -> Checked<Vec<Label>> {
    let letters = labels(term, 0)?.len();
    let found = labels(term, rank.saturating_sub(letters))?;
    if found.len() != rank {
        return Err(format!("`{term}` names {letters} dimensions of a tensor that has {rank}"));
    }
    Ok(found)
}

/// The labels of `term`, in which `...` stands for `unnamed` dimensions.
fn labels(term: &str, unnamed: usize) -> Checked<Vec<Label>> {
    let mut found = Vec::new();
    match term.split_once("...") {
        Some((before, after)) => {
            found.extend(before.chars().map(Label::Letter));
            found.extend((0..unnamed).rev().map(|from_end| Label::Ellipsis { from_end }));
            found.extend(after.chars().map(Label::Letter));
        }
        None => found.extend(term.chars().map(Label::Letter)),
    }
    for (index, label) in found.iter().enumerate() {
        if matches!(label, Label::Letter(letter) if !letter.is_ascii() || ".,".contains(*letter)) {
            return Err(format!("{label} in `{term}` cannot name a dimension"));
        }
        if found[..index].contains(label) {
            return Err(format!("{label} is twice in `{term}`"));
        }
    }
    Ok(found)
}

fn unnamed_sizes(labels: &[Label], shape: &[usize]) -> Vec<usize> {
    let dims = labels.iter().zip(shape);
    dims.filter(|(label, _)| matches!(label, Label::Ellipsis { .. }))
        .map(|(_, &size)| size)
        .collect()
}

/// Repeats `x` so that the dimensions of its `...` have the last of the sizes `unnamed`.
fn broadcast_unnamed(b: &mut Builder, x: Value, labels: &[Label], unnamed: &[usize]) -> Value {
    let mut shape = b.shape(x).to_vec();
    for (size, label) in shape.iter_mut().zip(labels) {
        if let Label::Ellipsis { from_end } = label {
            *size = unnamed[unnamed.len() - 1 - from_end];
        }
    }
    if shape == b.shape(x) {
        return x;
    }
    b.broadcast(x, &shape, &Vec::from_iter(0..shape.len()))
}

impl std::fmt::Display for Label {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Letter(letter) => write!(f, "`{letter}`"),
            Self::Ellipsis { .. } => f.write_str("`...`"),
        }
    }
}
