//! Writes each task's program.
//!
//! An `Accumulate` op becomes an addition to a running sum, which its task both takes and gives. The
//! rank's `Reset` task starts that sum at zero.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use meshloom_ir::{Builder, Graph, Op, Value, Values, simplify};
use meshloom_spmd::combine_collectives;

use super::assign::{Assignment, TaskKey, When};
use crate::{Error, Result, Task};

/// A task, and which values of the whole program its inputs and outputs are.
pub(super) struct Piece {
    pub(super) when: When,
    pub(super) task: Task,
    pub(super) inputs: Vec<Value>,
    pub(super) outputs: Vec<Value>,
}

/// A task's part of the whole program.
#[derive(Default)]
struct Subgraph {
    /// Places in the program's nodes.
    nodes: BTreeSet<usize>,
    inputs: BTreeSet<Value>,
    outputs: BTreeSet<Value>,
}

/// The tasks, in the order of their times.
pub(super) fn extract(
    graph: &Graph,
    assignment: &Assignment<'_>,
    aliases: &[(usize, usize)],
) -> Result<Vec<Piece>> {
    let mut subgraphs = assigned_subgraphs(graph, assignment);
    let mut crossing: HashSet<Value> = HashSet::new();
    for (&key, subgraph) in &mut subgraphs {
        add_operands(graph, assignment, key, subgraph);
        crossing.extend(&subgraph.inputs);
    }
    let mut replaced_inputs = HashMap::new();
    for &(input, output) in aliases {
        replaced_inputs.insert(graph.outputs()[output], graph.inputs()[input]);
    }

    let mut pieces = Vec::new();
    for (key, mut subgraph) in subgraphs {
        // A task gives whatever another one takes from it.
        let results = subgraph.nodes.iter().flat_map(|&at| &graph.nodes()[at].results);
        subgraph.outputs.extend(results.filter(|&result| crossing.contains(result)));
        pieces.push(piece(graph, key, &subgraph, &replaced_inputs)?);
    }
    Ok(pieces)
}

/// Whether a value is a sum over the microbatches.
pub(super) fn is_running_sum(graph: &Graph, value: Value) -> bool {
    graph.producer(value).is_some_and(|node| node.op == Op::Accumulate)
}

/// Each task's own nodes, with the running sums and the program's outputs that it gives.
fn assigned_subgraphs(graph: &Graph, assignment: &Assignment<'_>) -> BTreeMap<TaskKey, Subgraph> {
    let mut subgraphs: BTreeMap<TaskKey, Subgraph> = BTreeMap::new();
    for (at, node) in graph.nodes().iter().enumerate() {
        let Some(key) = assignment.tasks[at] else { continue };
        subgraphs.entry(key).or_default().nodes.insert(at);
        if node.op == Op::Accumulate {
            for giver in [key, TaskKey { when: When::Reset, ..key }] {
                subgraphs.entry(giver).or_default().outputs.extend(&node.results);
            }
        }
    }
    for (index, &output) in graph.outputs().iter().enumerate() {
        if let Some(key) = assignment.task_of_output(index)
            && let Some(producer) = graph.producer_id(output)
        {
            let subgraph = subgraphs.entry(key).or_default();
            subgraph.nodes.insert(producer.index());
            subgraph.outputs.insert(output);
        }
    }
    subgraphs
}

/// Copies in the repeated nodes that a task needs, and makes an input of all else that it reads.
fn add_operands(graph: &Graph, assignment: &Assignment<'_>, key: TaskKey, subgraph: &mut Subgraph) {
    let mut unvisited: Vec<_> = subgraph.nodes.iter().copied().collect();
    while let Some(at) = unvisited.pop() {
        for &operand in &graph.nodes()[at].operands {
            match graph.producer_id(operand).map(|id| id.index()) {
                Some(producer) if assignment.tasks[producer] == Some(key) => {}
                Some(producer) if assignment.tasks[producer].is_none() => {
                    if subgraph.nodes.insert(producer) {
                        unvisited.push(producer);
                    }
                }
                _ => {
                    subgraph.inputs.insert(operand);
                }
            }
        }
    }
}

fn piece(
    graph: &Graph,
    TaskKey { when, rank }: TaskKey,
    subgraph: &Subgraph,
    replaced_inputs: &HashMap<Value, Value>,
) -> Result<Piece> {
    let outputs = Vec::from_iter(subgraph.outputs.iter().copied());
    let mut inputs = Vec::from_iter(subgraph.inputs.iter().copied());
    let mut part = None;
    if let When::EachMicrobatch { stage, kind } = when {
        part = Some((stage, kind));
        inputs.extend(outputs.iter().filter(|&&output| is_running_sum(graph, output)));
    }
    let program = write_program(graph, &subgraph.nodes, &inputs, &outputs)?;

    // A running sum may overwrite itself, and a new weight the old one.
    let places: HashMap<Value, usize> = inputs.iter().copied().zip(0..).collect();
    let mut aliases = Vec::new();
    for (index, output) in outputs.iter().enumerate() {
        let overwritten = places.get(output).or_else(|| places.get(replaced_inputs.get(output)?));
        if let Some(&input) = overwritten {
            aliases.push((input, index));
        }
    }
    let task = Task { rank, part, graph: Arc::new(program), aliases };
    Ok(Piece { when, task, inputs, outputs })
}

fn write_program(
    graph: &Graph,
    nodes: &BTreeSet<usize>,
    inputs: &[Value],
    outputs: &[Value],
) -> Result<Graph> {
    let mut b = Builder::new();
    let arguments = b.inputs(graph.types(inputs));
    let mut map: HashMap<Value, Value> = inputs.iter().copied().zip(arguments).collect();
    for &at in nodes {
        let node = &graph.nodes()[at];
        b.origin = node.origin.clone();
        // Within one task, equal ops may be merged whatever their stage.
        b.origin.stage = None;
        let operands: Values = node.operands.iter().map(|operand| map[operand]).collect();
        if node.op == Op::Accumulate {
            let sum = node.results[0];
            map.insert(sum, b.add(map[&sum], operands[0]));
        } else {
            map.extend(node.results.iter().copied().zip(b.copy(node, &operands)));
        }
    }
    let mut results = Vec::new();
    for &output in outputs {
        results.push(match map.get(&output) {
            Some(&computed) => computed,
            // A task that gives a running sum without adding to it starts that sum.
            None if is_running_sum(graph, output) => b.full(graph.ty(output).clone(), 0),
            None => return Err(Error::Cut("a task gives a value that it does not have".into())),
        });
    }
    Ok(combine_collectives(&simplify(&b.finish(results)?)?)?)
}
