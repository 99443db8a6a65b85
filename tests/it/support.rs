//! What the topics share.

use std::path::PathBuf;
use std::sync::Arc;

use meshloom::backend::{self, Buffer, Client, Executable, Fill, Program};
use meshloom::ir::{Collective, Graph, Literal, Op, Type};
use meshloom::prelude::*;
use meshloom::runtime::{Computation, DataSource, Settings};
use meshloom::spmd::{Request, partition};

/// Makes a new CPU runtime current, with its own counters, and gives a mesh on it.
pub(crate) fn start(axes: &str) -> Mesh {
    Runtime::start(settings(&[])).unwrap().make_current();
    mesh(axes)
}

pub(crate) fn settings(variables: &[(&str, &str)]) -> Settings {
    Settings::from_variables(|name| {
        variables.iter().find(|own| own.0 == name).map(|own| own.1.into())
    })
    .unwrap()
}

pub(crate) fn mesh(axes: &str) -> Mesh {
    Runtime::current().unwrap().mesh(axes).unwrap()
}

/// A line `x` of the devices with these ids.
pub(crate) fn line(ids: &[usize]) -> Mesh {
    Mesh::new(ids.iter().map(|&id| Device::new("cpu", id)), [("x", ids.len())]).unwrap()
}

pub(crate) fn count(metric: Metric) -> u64 {
    Runtime::current().unwrap().metrics().get(metric)
}

pub(crate) fn fixture(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "fixtures", name].iter().collect()
}

/// 0, 1, 2... in row-major order.
pub(crate) fn iota<const N: usize>(shape: [usize; N]) -> Tensor {
    Literal::from_fn(Type::new(DType::F32, shape), |index| index).into()
}

pub(crate) fn floats<const N: usize>(values: [impl Into<f64> + Copy; N]) -> Tensor {
    Tensor::new([N], &values.map(|value| value.into() as f32))
}

pub(crate) fn ints<const N: usize>(values: [i32; N]) -> Tensor {
    Tensor::new([N], &values)
}

/// The elements, once every replica of every shard is known to agree.
#[track_caller]
pub(crate) fn values(tensor: &Tensor) -> Vec<f64> {
    let shards = tensor.local_shards().unwrap();
    let whole = tensor.to_literal().unwrap();
    for shard in shards {
        let mut expected = Literal::zeros(shard.data.ty().clone());
        whole.read(&shard.indices, expected.bytes_mut()).unwrap();
        assert_eq!(shard.data, expected, "the replica on {} differs", shard.device);
    }
    whole.to_f64s()
}

/// The elements of all of a tree's tensors, in order.
#[track_caller]
pub(crate) fn flat(tree: &impl Tree) -> Vec<f64> {
    tree.tensors().into_iter().flat_map(values).collect()
}

#[track_caller]
pub(crate) fn assert_values(tensor: &Tensor, expected: impl IntoIterator<Item = impl Into<f64>>) {
    assert_close(&values(tensor), &Vec::from_iter(expected.into_iter().map(Into::into)), 1e-6);
}

#[track_caller]
pub(crate) fn assert_close(found: &[f64], expected: &[f64], tolerance: f64) {
    let close = |(a, b): (&f64, &f64)| a == b || (a - b).abs() <= tolerance * (1.0 + b.abs());
    assert!(
        found.len() == expected.len() && found.iter().zip(expected).all(close),
        "{found:?} is not {expected:?}"
    );
}

#[track_caller]
pub(crate) fn assert_says<T>(result: Result<T, impl ToString>, words: &[&str]) {
    let message = result.err().expect("it should fail").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "`{message}` lacks one of {words:?}");
}

/// Runs `program` on a CPU mesh, and on one reference device with axes of the same names.
#[track_caller]
pub(crate) fn assert_as_on_one_device<R: Tree>(axes: &str, program: impl Fn(&Mesh) -> R) {
    let all = |results: R| {
        results.eval().map(|()| Vec::from_iter(results.tensors().into_iter().flat_map(values)))
    };
    let sharded = start(axes);
    let found = all(program(&sharded)).unwrap();
    let reference = Runtime::new("reference").unwrap();
    let single = Mesh::new(
        reference.devices(1).unwrap(),
        sharded.shape().axes().iter().map(|axis| (&axis.0, 1)),
    );
    let _current = reference.enter();
    assert_close(&found, &all(program(&single.unwrap())).unwrap(), 2e-5);
}

/// The program that each device runs.
pub(crate) fn per_device(computation: &Computation) -> Graph {
    let graph =
        meshloom::ir::simplify(&meshloom::autodiff::expand(&computation.graph).unwrap()).unwrap();
    let mut request = Request::new(&graph, computation.mesh.clone());
    (request.inputs, request.aliases) = (computation.inputs.clone(), computation.aliases.clone());
    partition(&graph, &request).unwrap().graph
}

pub(crate) fn collectives(program: &Graph) -> Vec<Collective> {
    let kind =
        |op: &Op| if let Op::Collective { kind, .. } = op { Some(kind.clone()) } else { None };
    program.nodes().iter().filter_map(|node| kind(&node.op)).collect()
}

pub(crate) fn largest_tensor_bytes(program: &Graph) -> usize {
    let results = program.nodes().iter().flat_map(|node| &node.results);
    results.chain(program.inputs()).map(|&value| program.ty(value).bytes()).max().unwrap_or(0)
}

/// The reference backend, with a change to each program, and executables that can be stored.
#[derive(Clone, Debug)]
pub(crate) struct Altered {
    pub(crate) inner: Box<dyn Client>,
    pub(crate) version: &'static str,
    pub(crate) change: fn(&Graph) -> Graph,
}

#[derive(Debug)]
struct Storable(Arc<dyn Executable>, String);

impl Altered {
    pub(crate) fn new() -> Self {
        Self {
            inner: backend::connect("reference", &Default::default()).unwrap(),
            version: "1",
            change: Graph::clone,
        }
    }

    pub(crate) fn start(self, settings: Settings) {
        Runtime::with_client(Box::new(self), settings).unwrap().make_current();
    }
}

impl Client for Altered {
    fn name(&self) -> &'static str {
        self.inner.name()
    }

    fn version(&self) -> String {
        self.version.into()
    }

    fn devices(&self, count: usize) -> backend::Result<Vec<Device>> {
        self.inner.devices(count)
    }

    fn upload(&self, device: Device, ty: &Type, fill: Fill<'_>) -> backend::Result<Buffer> {
        self.inner.upload(device, ty, fill)
    }

    fn get(&self, buffer: &Buffer) -> backend::Result<Literal> {
        self.inner.get(buffer)
    }

    fn compile(&self, program: &Program) -> backend::Result<Arc<dyn Executable>> {
        let mut changed = program.clone();
        changed.graph = (self.change)(&program.graph).into();
        Ok(Arc::new(Storable(self.inner.compile(&changed)?, changed.graph.to_string())))
    }

    /// The interpreter runs the stored text. The program's own graph and `change` play no part.
    fn deserialize(&self, program: &Program, bytes: &[u8]) -> backend::Result<Arc<dyn Executable>> {
        let mut stored = program.clone();
        stored.graph = Arc::new(str::from_utf8(bytes).unwrap().parse().unwrap());
        self.inner.compile(&stored)
    }
}

impl Executable for Storable {
    fn run(&self, arguments: Vec<Vec<Buffer>>) -> backend::Result<Vec<Vec<Buffer>>> {
        self.0.run(arguments)
    }

    fn serialize(&self) -> backend::Result<Option<Vec<u8>>> {
        Ok(Some(self.1.clone().into_bytes()))
    }
}
