//! Estimates the memory that a per-device program needs.

use meshloom_ir::{Graph, Node, Op, Value};

use crate::cost::{is_cheap, is_view};

/// The bytes that a device holds when a program is at its fullest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// The inputs, which the outputs that alias them replace.
    pub arguments: u64,
    /// Everything else that is alive then.
    pub temporaries: u64,
}

impl Memory {
    /// All of it.
    pub fn total(&self) -> u64 {
        self.arguments + self.temporaries
    }
}

/// Follows the values' lifetimes in the program's order. Like the backends, it takes views and the
/// inner links of elementwise chains to need no memory. `aliases` pairs inputs with outputs.
pub fn peak_memory(program: &Graph, aliases: &[(usize, usize)]) -> Memory {
    let (nodes, bytes) = (program.nodes(), |value: Value| program.ty(value).bytes() as u64);
    let mut owns = owners(program);
    aliases
        .iter()
        .for_each(|&(_, output)| owns[program.outputs()[output].index()] = Storage::Argument);

    // Whatever is computed where it is read keeps its own operands alive until then.
    let mut last_read = vec![0; program.value_count()];
    program.outputs().iter().for_each(|value| last_read[value.index()] = nodes.len());
    for (at, node) in nodes.iter().enumerate().rev() {
        for (i, operand) in node.operands.iter().enumerate() {
            let result = node.results.get(if node.op == Op::Barrier { i } else { 0 });
            let fused = result.filter(|value| owns[value.index()] == Storage::None);
            let until = fused.map_or(at, |value| last_read[value.index()].max(at));
            last_read[operand.index()] = last_read[operand.index()].max(until);
        }
    }

    let mut freed = vec![0; nodes.len() + 1];
    let (mut live, mut temporaries) = (0, 0);
    for (at, node) in nodes.iter().enumerate() {
        for &value in node.results.iter().filter(|value| owns[value.index()] == Storage::Own) {
            live += bytes(value);
            freed[last_read[value.index()].max(at)] += bytes(value);
        }
        let inner = node.regions.iter().map(|region| peak_memory(region, &[]).temporaries).max();
        let reused = if overwrites(node) { freed[at].min(bytes(node.results[0])) } else { 0 };
        temporaries = u64::max(temporaries, live + inner.unwrap_or(0) - reused);
        live -= freed[at];
    }
    Memory { arguments: program.inputs().iter().copied().map(bytes).sum(), temporaries }
}

#[derive(Clone, Copy, PartialEq)]
enum Storage {
    Own,
    Argument,
    None,
}

fn owners(graph: &Graph) -> Vec<Storage> {
    // For each value: whether only fusible ops read it, and over how long a stretch.
    let mut fusible = vec![true; graph.value_count()];
    let mut last_read = vec![0; graph.value_count()];
    for (at, node) in graph.nodes().iter().enumerate() {
        for operand in &node.operands {
            fusible[operand.index()] &=
                node.op.is_elementwise() || matches!(node.op, Op::Reduce { .. });
            last_read[operand.index()] = at;
        }
    }
    let mut owns = vec![Storage::Argument; graph.value_count()];
    let mut generated = vec![false; graph.value_count()];
    for (at, node) in graph.nodes().iter().enumerate() {
        let from_nothing = |x: &Value| generated[x.index()] || graph.ty(*x).rank() == 0;
        let free = is_cheap(&node.op) && node.operands.iter().all(from_nothing);
        for value in node.results.iter().map(|value| value.index()) {
            const CHAIN: usize = 32;
            let link = node.op.is_elementwise() && fusible[value] && last_read[value] <= at + CHAIN;
            generated[value] = free;
            owns[value] =
                if free || link || is_view(&node.op) { Storage::None } else { Storage::Own };
        }
    }
    for &output in graph.outputs() {
        if graph.producer(output).is_some_and(|node| !is_view(&node.op)) {
            owns[output.index()] = Storage::Own;
        }
    }
    owns
}

/// Whether an op can write its result over an operand that dies with it.
fn overwrites(node: &Node) -> bool {
    node.op.is_elementwise() || matches!(node.op, Op::Scatter { .. } | Op::DynamicUpdate)
}
