//! Printing a tensor's values, in nested rows as NumPy does.

use std::fmt;

use meshloom_ir::{DType, Literal, Scalar};

use crate::{Tensor, trace};

/// A tensor with more elements shows only the ends of each dimension. NumPy's default.
const MOST_SHOWN: usize = 1000;

/// How many indices each of those ends has.
const EDGE: usize = 3;

/// The type and then the values, which this computes and copies to the host. A precision, as in
/// `{:.2}`, applies to each float. A failed tensor shows its error.
///
/// In a function that is being traced it shows only the type, so printing never breaks a graph.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Err(error) = self.intact() {
            return write!(f, "failed: {error}");
        }
        if trace::is_tracing() {
            return write!(f, "{} (being traced)", self.ty());
        }
        // Unlike a read, printing leaves the thread's error for a caller that can return it.
        let data = match trace::stray_error().and_then(|()| self.to_literal()) {
            Ok(data) => data,
            Err(error) => return write!(f, "failed: {error}"),
        };
        let separator = if self.rank() > 1 { '\n' } else { ' ' };
        write!(f, "{}{separator}", self.ty())?;
        if self.ty().elements() == 0 {
            return f.write_str("[]");
        }
        write_block(f, &data, 0, 0)
    }
}

/// Writes the dimensions from `dim` on, of the block that starts at the element `offset`.
fn write_block(
    f: &mut fmt::Formatter<'_>,
    data: &Literal,
    dim: usize,
    offset: usize,
) -> fmt::Result {
    let Some((&size, inner)) = data.ty().shape[dim..].split_first() else {
        return write_element(f, data.ty().dtype, data.get(offset));
    };
    let stride: usize = inner.iter().product();
    let separator = match inner.len() {
        0 => ", ".into(),
        depth => format!(",{}{}", "\n".repeat(depth), " ".repeat(dim + 1)),
    };
    let is_shortened = data.ty().elements() > MOST_SHOWN && size > 2 * EDGE;

    f.write_str("[")?;
    let mut index = 0;
    while index < size {
        if index > 0 {
            f.write_str(&separator)?;
        }
        if is_shortened && index == EDGE {
            f.write_str("...")?;
            index = size - EDGE;
        } else {
            write_block(f, data, dim + 1, offset + index * stride)?;
            index += 1;
        }
    }
    f.write_str("]")
}

fn write_element(f: &mut fmt::Formatter<'_>, dtype: DType, element: Scalar) -> fmt::Result {
    match (element, f.precision()) {
        (Scalar::Int(number), _) if dtype == DType::Bool => write!(f, "{}", number != 0),
        (Scalar::Float(number), Some(digits)) => write!(f, "{number:.digits$}"),
        // As an `f64`, the `f32` nearest to 0.1 would print as 0.10000000149011612.
        (Scalar::Float(number), None) if dtype != DType::F64 => write!(f, "{:?}", number as f32),
        _ => write!(f, "{element}"),
    }
}
