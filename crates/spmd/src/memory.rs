//! Estimates the memory that a per-device program needs.

use meshloom_ir::{Graph, Node, Op, Value, ValueTable};

use crate::cost::{is_view, unstored_values};

/// How many nodes after an elementwise op its last reader may come, for the two to count as fused.
/// An optimizer's update of one weight fits within this, and a saved activation does not.
const FUSION_WINDOW: usize = 32;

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

/// Follows the values' lifetimes in the program's order. Like any backend that fuses, it takes views
/// and the inner links of elementwise chains to need no memory. `aliases` pairs inputs with outputs.
pub fn peak_memory(program: &Graph, aliases: &[(usize, usize)]) -> Memory {
    let bytes = |value: Value| program.ty(value).bytes() as u64;
    let mut storage = storage(program);
    for &(_, output) in aliases {
        storage[program.outputs()[output]] = Storage::Argument;
    }
    // Whatever is computed where it is read keeps its operands alive until then.
    let last_uses = program.last_uses_through(|node, operand| {
        let result = *node.results.get(if node.op == Op::Barrier { operand } else { 0 })?;
        (storage[result] == Storage::None).then_some(result)
    });

    let mut freed_after = vec![0; program.nodes().len() + 1];
    let mut live = 0;
    let mut peak = 0;
    for (at, node) in program.nodes().iter().enumerate() {
        for &result in &node.results {
            if storage[result] == Storage::Temporary {
                live += bytes(result);
                freed_after[last_uses[result].max(at)] += bytes(result);
            }
        }
        let inner = node.regions.iter().map(|region| peak_memory(region, &[]).temporaries).max();
        let reused = if overwrites(node) { freed_after[at].min(bytes(node.results[0])) } else { 0 };
        peak = u64::max(peak, live + inner.unwrap_or(0) - reused);
        live -= freed_after[at];
    }
    Memory { arguments: program.inputs().iter().copied().map(bytes).sum(), temporaries: peak }
}

/// Where a value is kept.
#[derive(Clone, Copy, PartialEq)]
enum Storage {
    Temporary,
    /// In an input's memory.
    Argument,
    /// Nowhere: it is a view, or is computed where it is read.
    None,
}

fn storage(graph: &Graph) -> ValueTable<Storage> {
    let mut readers_fuse = ValueTable::new(graph, true);
    for node in graph.nodes() {
        if !node.op.is_elementwise() && !matches!(node.op, Op::Reduce { .. }) {
            readers_fuse.set_all(&node.operands, false);
        }
    }
    let last_uses = graph.last_uses();
    let unstored = unstored_values(graph);
    let mut storage = ValueTable::new(graph, Storage::Argument);
    for (at, node) in graph.nodes().iter().enumerate() {
        for &result in &node.results {
            let is_fused = node.op.is_elementwise()
                && readers_fuse[result]
                && last_uses[result] <= at + FUSION_WINDOW;
            let needs_none = unstored[result] || is_fused || is_view(&node.op);
            storage[result] = if needs_none { Storage::None } else { Storage::Temporary };
        }
    }
    for &output in graph.outputs() {
        if graph.producer(output).is_some_and(|node| !is_view(&node.op)) {
            storage[output] = Storage::Temporary;
        }
    }
    storage
}

/// Whether an op can write its result over an operand that dies with it.
fn overwrites(node: &Node) -> bool {
    node.op.is_elementwise() || matches!(node.op, Op::Scatter { .. } | Op::DynamicUpdate)
}
