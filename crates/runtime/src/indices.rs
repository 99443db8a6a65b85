//! Finding embedding ids and classes that are out of range, for [`Debugging::check`].
//!
//! Devices clamp such an index, since they cannot raise an error. So the interpreter computes the
//! indices of the program as it was written, before differentiation and partitioning.
//!
//! [`Debugging::check`]: crate::Debugging::check

use meshloom_ir::{Builder, Composite, Graph, Literal, Node, Op, Value};

use crate::{Error, Result};

const EXPECTED_IN_RANGE: &str = "these ids must be in range";

/// `ids`, unchanged, for a gather in which an id out of range is a fault and not a request to
/// clamp. [`Debugging::check`](crate::Debugging::check) reports such an id.
pub fn expect_in_range(b: &mut Builder, ids: Value) -> Value {
    // `StopGradient` means nothing for integers and compiles to nothing, so it can carry the note.
    let outer = b.origin.reason.replace(EXPECTED_IN_RANGE.into());
    let marked = b.op(Op::StopGradient, &[ids]);
    b.origin.reason = outer;
    marked
}

/// Fails at the first index that is out of range when `graph` runs on `inputs`.
pub(crate) fn check(graph: &Graph, inputs: &[Literal]) -> Result<()> {
    let nodes: Vec<_> = graph.nodes().iter().filter(|node| has_lookup(graph, node)).collect();
    if nodes.is_empty() {
        return Ok(());
    }
    // A lookup needs only its indices, which spares the interpreter most of a model.
    let needed = |node: &Node| match Lookup::of(graph, node) {
        Some(lookup) => vec![lookup.indices],
        None => node.operands.to_vec(),
    };
    let wanted = graph.with_outputs(nodes.iter().flat_map(|node| needed(node)));
    let Some(mut values) = interpret(&wanted, inputs)? else { return Ok(()) };
    for node in nodes {
        let operands: Vec<_> = values.drain(..needed(node).len()).collect();
        match Lookup::of(graph, node) {
            Some(lookup) => lookup.check(node, &operands[0])?,
            None => check_regions(node, operands)?,
        }
    }
    Ok(())
}

/// An op whose indices must be below a size.
struct Lookup {
    what: &'static str,
    indices: Value,
    size: usize,
    ignores_negative: bool,
}

impl Lookup {
    fn of(graph: &Graph, node: &Node) -> Option<Self> {
        match &node.op {
            Op::Gather(dims) => {
                let indices = *node.operands.get(1)?;
                let reason = graph.producer(indices)?.origin.reason.as_deref();
                let size = graph.shape(node.operands[0])[dims.indexed[0]];
                let lookup = Self { what: "embedding id", indices, size, ignores_negative: false };
                (reason == Some(EXPECTED_IN_RANGE)).then_some(lookup)
            }
            Op::Composite(Composite::CrossEntropy) => Some(Self {
                what: "cross-entropy target",
                indices: node.operands[1],
                size: *graph.shape(node.operands[0]).last()?,
                ignores_negative: true,
            }),
            _ => None,
        }
    }

    fn check(&self, node: &Node, indices: &Literal) -> Result<()> {
        for index in indices.scalars() {
            let index = index.int() as i64;
            let is_valid =
                usize::try_from(index).map_or(self.ignores_negative, |at| at < self.size);
            if !is_valid {
                let place = node.origin.source.clone();
                return Err(Error::OutOfRange { place, what: self.what, index, size: self.size });
            }
        }
        Ok(())
    }
}

/// Whether `node` is a lookup or holds one. The interpreter cannot look into a manual region.
fn has_lookup(graph: &Graph, node: &Node) -> bool {
    if matches!(node.op, Op::Manual { .. }) {
        return false;
    }
    let holds_one = |region: &Graph| region.nodes().iter().any(|inner| has_lookup(region, inner));
    Lookup::of(graph, node).is_some() || node.regions.iter().any(|region| holds_one(region))
}

/// Checks the regions that `node` runs on `operands`, as often as it runs them.
fn check_regions(node: &Node, operands: Vec<Literal>) -> Result<()> {
    match node.op {
        Op::Gradient { .. } | Op::Batched { .. } | Op::Remat => check(&node.regions[0], &operands),
        Op::Case => {
            let last = node.regions.len() - 1;
            let chosen = usize::try_from(operands[0].get(0).int()).map_or(last, |at| at.min(last));
            check(&node.regions[chosen], &operands[1..])
        }
        Op::While => {
            let [condition, body] = [&node.regions[0], &node.regions[1]];
            let mut state = operands;
            while let Some(goes_on) = interpret(condition, &state)?
                && goes_on[0].get(0).int() != 0
            {
                check(body, &state)?;
                let Some(next) = interpret(body, &state)? else { break };
                state = next;
            }
            Ok(())
        }
        // The other regions combine or compare scalars.
        _ => Ok(()),
    }
}

/// The outputs of `graph`, unless they depend on a manual region, of which the caller warns.
fn interpret(graph: &Graph, inputs: &[Literal]) -> Result<Option<Vec<Literal>>> {
    let expanded = meshloom_autodiff::expand(&meshloom_ir::prune(graph)?)?;
    let plain = meshloom_ir::prune(&expanded)?;
    if plain.any(&|node| matches!(node.op, Op::Manual { .. })) {
        return Ok(None);
    }
    let outputs = meshloom_eval::run(&plain, inputs);
    outputs.map(Some).map_err(|error| Error::Argument(error.to_string()))
}
