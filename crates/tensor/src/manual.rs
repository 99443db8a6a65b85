//! Regions of per-device code, with collectives written by hand.

use meshloom_ir::{Builder, Collective, Op, Reducer, Value};
use meshloom_mesh::{Axes, Mesh};
use meshloom_sharding::{Sharding, Spec};

use crate::gradient::{or_failed, owned};
use crate::tensor::Checked;
use crate::trace::Trace;
use crate::{Dim, Error, Result, Tensor, Tree};

/// Runs `body` on each device of `mesh`, on that device's shards of `inputs`, and joins the
/// devices' results into global tensors.
///
/// There is one spec for each tensor, in the tree's order, and every split must be even. Tensors
/// that `body` captures are whole. A result must be equal on the devices that its spec does not
/// tell apart.
#[track_caller]
pub fn shard_map<T: Tree, R: Tree>(
    mesh: &Mesh,
    inputs: &T,
    input_specs: &[Spec],
    output_specs: &[Spec],
    body: impl FnOnce(&Peers, &T) -> R,
) -> R {
    let splits = resolve(mesh, input_specs, &inputs.tensors());
    let mut trace = Trace::begin();
    let mut split = splits.iter().flatten();
    let local = inputs.map(|tensor| {
        let shape =
            split.next().map_or(tensor.shape().into(), |split| split.padded_shape(tensor.shape()));
        trace.unknown(tensor.ty().with_shape(shape))
    });
    let outputs = body(&Peers(mesh.clone()), &local);
    let traced = trace.finish(&owned(&outputs));
    let results = match (splits, traced, resolve(mesh, output_specs, &outputs.tensors())) {
        (Ok(mut splits), Ok(mut traced), Ok(joins)) => {
            splits.extend(traced.captured.iter().map(|tensor| Sharding::replicated(tensor.rank())));
            traced.mesh = Some(mesh.clone());
            traced.call(
                "shard_map",
                Op::Manual { inputs: splits, outputs: joins },
                &inputs.tensors(),
            )
        }
        (Err(error), ..) | (_, Err(error), _) | (.., Err(error)) => Err(error),
    };
    outputs.with_tensors(or_failed(results))
}

#[track_caller]
fn resolve(mesh: &Mesh, specs: &[Spec], tensors: &[&Tensor]) -> Result<Vec<Sharding>> {
    tensors.iter().try_for_each(|tensor| tensor.intact())?;
    if specs.len() != tensors.len() {
        return Err(Error::invalid(format!(
            "shard_map has {} specs for {} tensors",
            specs.len(),
            tensors.len()
        )));
    }
    let resolved =
        specs.iter().zip(tensors).map(|(spec, tensor)| spec.resolve(mesh, tensor.rank()));
    match resolved.collect::<Result<Vec<_>, _>>() {
        Ok(constraints) => Ok(constraints.iter().map(|constraint| constraint.closed()).collect()),
        Err(error) => Err(Error::invalid(format!("shard_map: {error}"))),
    }
}

/// The other devices, as the body of a [`shard_map`] sees them. Each method takes the name of a
/// mesh axis, or several joined by commas, and acts within each group of devices along them.
pub struct Peers(Mesh);

impl Peers {
    /// This device's index in its group, as an `i32` scalar.
    #[track_caller]
    pub fn index(&self, axes: &str) -> Tensor {
        Tensor::apply("index", &[], |b, _| Ok(b.op(Op::AxisIndex(self.axes(axes)?), &[])))
    }

    /// The sum of the group's tensors.
    #[track_caller]
    pub fn sum(&self, x: &Tensor, axes: &str) -> Tensor {
        self.exchange("sum", x, axes, Ok(Collective::AllReduce(Reducer::Sum)))
    }

    /// The largest of the group's tensors, element by element.
    #[track_caller]
    pub fn max(&self, x: &Tensor, axes: &str) -> Tensor {
        self.exchange("max", x, axes, Ok(Collective::AllReduce(Reducer::Max)))
    }

    /// The group's tensors, joined along `dim`.
    #[track_caller]
    pub fn all_gather(&self, x: &Tensor, axes: &str, dim: impl Dim) -> Tensor {
        self.exchange("all_gather", x, axes, dim.resolve(x.rank()).map(Collective::AllGather))
    }

    /// This device's part, along `dim`, of the sum of the group's tensors.
    #[track_caller]
    pub fn reduce_scatter(&self, x: &Tensor, axes: &str, dim: impl Dim) -> Tensor {
        self.exchange(
            "reduce_scatter",
            x,
            axes,
            dim.resolve(x.rank()).map(Collective::ReduceScatter),
        )
    }

    /// Sends one part along `split` to each device, and joins the received parts along `concat`.
    #[track_caller]
    pub fn all_to_all(&self, x: &Tensor, axes: &str, split: impl Dim, concat: impl Dim) -> Tensor {
        let kind = |split| Ok(Collective::AllToAll { split, concat: concat.resolve(x.rank())? });
        self.exchange("all_to_all", x, axes, split.resolve(x.rank()).and_then(kind))
    }

    /// Sends tensors along the pairs `(from, to)`. A device that is sent nothing gets zeros.
    #[track_caller]
    pub fn permute(&self, x: &Tensor, axes: &str, pairs: &[(usize, usize)]) -> Tensor {
        self.exchange("permute", x, axes, Ok(Collective::Permute(pairs.into())))
    }

    #[track_caller]
    fn exchange(&self, name: &str, x: &Tensor, axes: &str, kind: Checked<Collective>) -> Tensor {
        let build = |b: &mut Builder, x: &[Value]| {
            Ok(b.op(Op::Collective { axes: self.axes(axes)?, kind: kind? }, x))
        };
        Tensor::apply(name, &[x], build)
    }

    fn axes(&self, names: &str) -> Checked<Axes> {
        let spec: Spec =
            format!("(({names}))").parse().or(Err(format!("`{names}` is no list of axes")))?;
        Ok(spec.resolve(&self.0, 1).map_err(|error| error.to_string())?.closed().dims.remove(0))
    }
}
