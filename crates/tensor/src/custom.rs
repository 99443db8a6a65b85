//! Ops of your own, and functions with a gradient of their own, written with tensors.

use std::fmt::Debug;
use std::sync::{Arc, Mutex, PoisonError};

use hashbrown::HashMap;
use meshloom_ir::{
    self as ir, Builder, Call, Cotangents, CustomOp, Einsum, Extension, Graph, Op, Type,
    WithGradient,
};

use crate::gradient::{or_failed, owned};
use crate::trace::Trace;
use crate::{Error, Result, Tensor, Tree};

/// An op of your own: a [`CustomOp`] that is written with tensors. [`Tensor::custom`] applies it.
///
/// Only the name and the forward pass are required. The compiler calls the methods with stand-ins,
/// whose shapes may be those of a shard or a microbatch. So they may use no tensor but the ones that
/// they are given and [constants](Tensor::constant), and may neither read nor mark one.
pub trait TensorOp: Debug + Send + Sync + 'static {
    /// Its name, for messages and plans.
    fn name(&self) -> &str;

    /// Its results, from plain ops.
    fn forward(&self, operands: &[Tensor]) -> Vec<Tensor>;

    /// What its operands are called. If there are names, another number of operands is refused.
    fn operand_names(&self) -> Vec<&str> {
        Vec::new()
    }

    /// How it may be divided while it stays one op. Without a rule, its plain ops are divided.
    fn factor_rule(&self, _operands: &[Type]) -> Option<Einsum> {
        None
    }

    /// The gradient of each operand, or `None` for one that has none. By default, the forward pass is
    /// differentiated.
    fn backward(&self, _call: &Backward<'_>) -> Option<Vec<Option<Tensor>>> {
        None
    }

    /// The floating-point operations of its contractions. By default, those of the forward pass.
    fn flops(&self, _operands: &[Type]) -> Option<f64> {
        None
    }

    /// Its attributes as text; see [`CustomOp::key`]. By default, a hash of both passes.
    fn key(&self) -> Option<String> {
        None
    }
}

/// What the backward pass of a [`TensorOp`] is given.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Backward<'a> {
    /// What the forward pass took.
    pub operands: &'a [Tensor],
    /// What it gave.
    pub results: &'a [Tensor],
    /// The loss's gradient by each result.
    pub cotangents: &'a [Tensor],
}

impl Tensor {
    /// The `N` results of an op of your own.
    #[track_caller]
    pub fn custom<const N: usize>(op: impl TensorOp, operands: &[&Self]) -> [Self; N] {
        let name = op.name().to_owned();
        Self::apply_many(&name, operands, |b, x| {
            let types = b.types(x);
            let op = Definition::new(op, &types).map_err(|error| error.to_string())?;
            let results = b.try_node(Op::Custom(Extension(Arc::new(op))), x, Vec::new());
            let results = results.map_err(crate::tensor::problem_of)?;
            results[..].try_into().map_err(|_| format!("it has {} results, not {N}", results.len()))
        })
    }
}

/// What `forward` gives for `inputs`, with the gradient that `backward` says.
///
/// `backward` gets the inputs, the result and the loss's gradient by the result, and gives the
/// gradient by the inputs. Every float tensor that `forward` uses must be among the inputs, since no
/// other could get a gradient.
///
/// ```
/// use meshloom_tensor::{Tensor, custom_gradient, value_and_grad};
///
/// let runtime = meshloom_runtime::Runtime::new("reference")?;
/// let _current = runtime.enter();
/// // Rounding has no useful gradient, so this one passes straight through.
/// let round = |x: &Tensor| custom_gradient(x, |x| x.round(), |_, _, dy| dy.clone());
/// let (loss, gradient) = value_and_grad(&Tensor::scalar(2.75f32), |x| round(x).square());
/// assert_eq!([loss.item::<f32>()?, gradient.item()?], [9.0, 6.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// In a batched or pipelined loss, `backward` sees the gradient of the sum, before the division by
/// the weight.
#[track_caller]
pub fn custom_gradient<X: Tree, Y: Tree>(
    inputs: &X,
    forward: impl FnOnce(&X) -> Y,
    backward: impl FnOnce(&X, &Y, &Y) -> X,
) -> Y {
    let mut trace = Trace::begin();
    let outputs = forward(&trace.unknowns(inputs));
    let results = match trace.finish(&owned(&outputs)) {
        Ok(traced) => with_gradient(inputs, &outputs, traced, backward),
        Err(error) => Err(error),
    };
    outputs.with_tensors(or_failed(results))
}

/// Traces the backward pass, and adds both passes as one op.
#[track_caller]
fn with_gradient<X: Tree, Y: Tree>(
    inputs: &X,
    outputs: &Y,
    forward: crate::trace::Traced,
    backward: impl FnOnce(&X, &Y, &Y) -> X,
) -> Result<Vec<Tensor>> {
    const NAME: &str = "custom_gradient";
    if let Some(tensor) = forward.captured.iter().find(|tensor| tensor.dtype().is_float()) {
        return Err(Error::invalid(format!(
            "{NAME}: the function uses {} that is not among its inputs, so it would get no gradient",
            tensor.ty()
        )));
    }
    let result_types = forward.graph.types(forward.graph.outputs());
    let mut trace = Trace::begin();
    let [results, cotangents] = [(); 2].map(|()| {
        outputs
            .with_tensors(Vec::from_iter(result_types.iter().map(|ty| trace.unknown(ty.clone()))))
    });
    let gradients = backward(&trace.unknowns(inputs), &results, &cotangents);
    let backward = trace.finish(&owned(&gradients))?;

    // Each pass takes what it has captured as further operands. The op has those of both.
    let mut operands = inputs.tensors();
    let captured_from = operands.len();
    operands.extend(&forward.captured);
    let forward_takes = operands.len();
    operands.extend(&backward.captured);
    Tensor::try_apply(NAME, &operands, forward.mesh.clone().or(backward.mesh.clone()), |b, x| {
        let types = b.types(x);
        let both = || {
            let forward =
                Graph::build(&types, |b, x| b.inline(&forward.graph, &x[..forward_takes]))?;
            let takes = [&result_types[..], &result_types, &types].concat();
            let backward = Graph::build(&takes, |b, all| {
                let (of_results, x) = all.split_at(2 * result_types.len());
                let arguments = [of_results, &x[..captured_from], &x[forward_takes..]].concat();
                let mut gradients = b.inline(&backward.graph, &arguments);
                gradients
                    .extend(x[captured_from..].iter().map(|&captured| b.full_like(captured, 0)));
                gradients
            })?;
            WithGradient::new(NAME, forward, backward)
        };
        let op = both().map_err(|error| error.to_string())?;
        Ok(b.node(Op::Custom(Extension(Arc::new(op))), x, Vec::new()))
    })
}

/// A [`TensorOp`] as the compiler sees it.
#[derive(Debug)]
struct Definition<T> {
    op: T,
    key: Option<String>,
    /// The forward pass for each list of types so far. Every pass asks for it, and tracing is slow.
    traced: Mutex<HashMap<Vec<Type>, Graph>>,
}

impl<T: TensorOp> Definition<T> {
    fn new(op: T, operands: &[Type]) -> ir::Result<Self> {
        let names = op.operand_names();
        if !names.is_empty() && names.len() != operands.len() {
            return Err(ir::Error::Type(format!("it takes ({})", names.join(", "))));
        }
        let mut definition = Self { key: op.key(), op, traced: Mutex::default() };
        if definition.key.is_none() {
            definition.key = WithGradient::derived_key(&definition, operands)?;
        }
        Ok(definition)
    }
}

impl<T: TensorOp> CustomOp for Definition<T> {
    fn name(&self) -> &str {
        self.op.name()
    }

    fn operand_names(&self) -> Vec<&str> {
        self.op.operand_names()
    }

    fn decompose(&self, operands: &[Type]) -> ir::Result<Graph> {
        let traced = || self.traced.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(graph) = traced().get(operands) {
            return Ok(graph.clone());
        }
        let graph = graph_of(operands, |x| self.op.forward(x))?;
        traced().insert(operands.to_vec(), graph.clone());
        Ok(graph)
    }

    fn factor_rule(&self, operands: &[Type]) -> Option<Einsum> {
        self.op.factor_rule(operands)
    }

    fn gradient(&self, b: &mut Builder, call: &Call<'_>) -> ir::Result<Option<Cotangents>> {
        let types = b.types(&[call.operands, call.results, call.results].concat());
        let mut gradients = None;
        let graph = graph_of(&types, |all| {
            let (operands, rest) = all.split_at(call.operands.len());
            let (results, cotangents) = rest.split_at(call.results.len());
            gradients = self.op.backward(&Backward { operands, results, cotangents });
            gradients.iter().flatten().flatten().cloned().collect()
        })?;
        let Some(gradients) = gradients else { return Ok(None) };
        if gradients.len() != call.operands.len() {
            let problem = format!("`backward` must give {} gradients", call.operands.len());
            return Err(ir::Error::Type(problem));
        }
        let cotangents: Vec<_> = (0..call.results.len()).map(|i| call.cotangent(b, i)).collect();
        let arguments = [call.operands, call.results, &cotangents].concat();
        let mut values = b.inline_here(&graph, &arguments).into_iter();
        Ok(Some(gradients.iter().map(|given| given.as_ref().and_then(|_| values.next())).collect()))
    }

    fn flops(&self, operands: &[Type]) -> f64 {
        let of_forward = || self.decompose(operands).map_or(0.0, |graph| graph.flops());
        self.op.flops(operands).unwrap_or_else(of_forward)
    }

    fn key(&self) -> Option<String> {
        self.key.clone()
    }
}

/// Traces a function of tensors of these types, which may depend on nothing else.
fn graph_of(types: &[Type], function: impl FnOnce(&[Tensor]) -> Vec<Tensor>) -> ir::Result<Graph> {
    let mut trace = Trace::begin();
    let inputs: Vec<_> = types.iter().map(|ty| trace.unknown(ty.clone())).collect();
    let traced =
        trace.finish(&function(&inputs)).map_err(|error| ir::Error::Type(error.to_string()))?;
    let problem = match (traced.captured.first(), traced.mesh) {
        (Some(tensor), _) => {
            format!("it uses {} that is neither an operand nor a `Tensor::constant`", tensor.ty())
        }
        (None, Some(_)) => "it marks a sharding, which only its caller may do".into(),
        (None, None) => return Ok(traced.graph),
    };
    Err(ir::Error::Type(problem))
}
