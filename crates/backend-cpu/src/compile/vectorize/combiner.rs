//! The function and the identities of a reduction, for use on whole tensors.

use std::sync::Arc;

use meshloom_ir::{Builder, DType, Graph, Literal, Node, Op, Result, Type, Value, splitmix};

use super::region::{apply_to_tensors, is_elementwise};

/// The triples of elements on which a region is tried.
const SAMPLES: usize = 256;

pub(super) struct Combiner {
    /// From the totals and then the elements, to the new totals.
    function: Arc<Graph>,
    /// A scalar for each tensor.
    pub identities: Vec<Value>,
    /// Whether it is a sum, a product, a maximum or a minimum, and so takes elements in any order.
    pub is_well_known: bool,
}

impl Combiner {
    /// That of a `Reduce` or a `ReduceWindow`, unless its region cannot be applied to tensors.
    pub(super) fn of(b: &mut Builder, node: &Node, operands: &[Value]) -> Result<Option<Self>> {
        let (Op::Reduce { reducer, .. } | Op::ReduceWindow { reducer, .. }) = node.op else {
            return Ok(None);
        };
        let Some(op) = reducer.binary() else {
            let function = node.regions[0].clone();
            let identities = operands[node.results.len()..].to_vec();
            let combiner = Self { function, identities, is_well_known: false };
            return Ok(is_elementwise(&combiner.function).then_some(combiner));
        };
        let dtype = b.ty(operands[0]).dtype;
        let pair = vec![Type::scalar(dtype); 2];
        let function = Graph::build(&pair, |b, x| vec![b.binary(op, x[0], x[1])])?.into();
        let identities = vec![b.scalar(dtype, reducer.identity(dtype))];
        Ok(Some(Self { function, identities, is_well_known: true }))
    }

    pub(super) fn combine(
        &self,
        b: &mut Builder,
        earlier: &[Value],
        later: &[Value],
    ) -> Vec<Value> {
        apply_to_tensors(b, &self.function, &[earlier, later].concat())
    }

    /// The identities, repeated to `shape`.
    pub(super) fn start(&self, b: &mut Builder, shape: &[usize]) -> Vec<Value> {
        self.identities.iter().map(|&identity| b.broadcast(identity, shape, &[])).collect()
    }

    /// Whether `(x y) z` is `x (y z)` on some samples. StableHLO demands that of a reduction, and
    /// splitting one among devices relies on it. But programs do get by with a region such as
    /// `total + x * x`, and those must keep the interpreter's order.
    pub(super) fn is_associative(&self) -> Result<bool> {
        if self.is_well_known {
            return Ok(true);
        }
        let mut b = Builder::new();
        let [x, y, z] = [0, 1, 2].map(|seed| self.samples(&mut b, seed));
        let first_two = self.combine(&mut b, &x, &y);
        let last_two = self.combine(&mut b, &y, &z);
        let from_left = self.combine(&mut b, &first_two, &z);
        let from_right = self.combine(&mut b, &x, &last_two);
        let graph = b.finish([from_left, from_right].concat())?;
        Ok(meshloom_eval::run(&graph, &[]).is_ok_and(|results| {
            let (from_left, from_right) = results.split_at(x.len());
            from_left.iter().zip(from_right).all(|(left, right)| agree(left, right))
        }))
    }

    /// A tensor for each result. The numbers are small and whole, so that some tie and sums are
    /// exact, and of both signs, so that `total + abs(x)` shows.
    fn samples(&self, b: &mut Builder, seed: u64) -> Vec<Value> {
        let mut tensors = Vec::new();
        for (index, ty) in self.function.types(self.function.outputs()).iter().enumerate() {
            let sample = |at: usize| {
                let bits = splitmix::output(seed, (index * SAMPLES + at) as u64);
                if ty.dtype == DType::Bool { (bits % 2) as i64 } else { (bits % 13) as i64 - 6 }
            };
            tensors.push(b.constant(Literal::from_fn(ty.with_shape([SAMPLES]), sample)));
        }
        tensors
    }
}

fn agree(left: &Literal, right: &Literal) -> bool {
    if left == right || !left.ty().dtype.is_float() {
        return left == right;
    }
    // A few roundings in that type.
    let tolerance = match left.ty().dtype.bytes() {
        2 => 1.0 / 32.0,
        4 => 1e-5,
        _ => 1e-13,
    };
    // A sample may lie outside the function's domain, as a count of zero does for a mean.
    let is_close = |(a, b): (f64, f64)| {
        !a.is_finite() || !b.is_finite() || (a - b).abs() <= tolerance * a.abs().max(1.0)
    };
    left.to_f64s().into_iter().zip(right.to_f64s()).all(is_close)
}
