//! The smallest model that is worth sharding.

use meshloom_mesh::Mesh;
use meshloom_nn::Linear;
use meshloom_sharding::spec;
use meshloom_tensor::{Layout, Rng, Tensor, Tree};

/// Ten blocks of `Linear(d, 4d)`, ReLU and `Linear(4d, d)` without biases, as a benchmark. Its
/// weights and its batch come from fixed seeds, so that other frameworks can make the same.
#[derive(Clone, Debug, Tree)]
pub struct StackedLinear {
    layers: Vec<Block>,
}

#[derive(Clone, Debug, Tree)]
struct Block {
    fc1: Linear,
    fc2: Linear,
}

impl StackedLinear {
    /// The model of width `d`. Its variances keep a signal alive through all ten blocks.
    pub fn new(d: usize) -> Self {
        let hidden = d.saturating_mul(4);
        let block = |index: u64| Block {
            fc1: Linear::transposed(draw(2 + 2 * index, &[d, hidden], 1.6 / d as f64), None),
            fc2: Linear::transposed(draw(3 + 2 * index, &[hidden, d], 1.0 / hidden as f64), None),
        };
        Self { layers: (0..10).map(block).collect() }
    }

    /// The benchmark's input and target, of `[batch, tokens, d]`.
    pub fn batch(shape: [usize; 3]) -> [Tensor; 2] {
        [0, 1].map(|seed| draw(seed, &shape, 1.0))
    }

    /// Maps `[.., d]` to `[.., d]`.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let mut x = x.clone();
        for block in &self.layers {
            x = block.fc2.forward(&block.fc1.forward(&x).relu());
        }
        x
    }

    /// The hidden width over the axis `tensor`, and the other over `fsdp`.
    pub fn layout(&self, mesh: &Mesh) -> Layout {
        Layout::new()
            .rule("layers.*.fc1.weight", spec!["fsdp", "tensor"])
            .rule("layers.*.fc2.weight", spec!["tensor", "fsdp"])
            .restricted_to(mesh)
    }
}

fn draw(seed: u64, shape: &[usize], variance: f64) -> Tensor {
    Rng::uniform_from(seed, shape, (3.0 * variance).sqrt())
}
