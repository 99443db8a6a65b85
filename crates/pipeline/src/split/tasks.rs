//! Writes each task's program.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use meshloom_ir::{Builder, Graph, Op, Value, Values, simplify};
use meshloom_spmd::combine_collectives;

use super::assign::{Assignment, Key, When};
use crate::{Result, Task};

/// A task, and which values of the whole program it takes and gives. A sum over the microbatches is
/// both taken and given.
pub(super) struct Piece {
    pub(super) when: When,
    pub(super) task: Task,
    pub(super) takes: Vec<Value>,
    pub(super) gives: Vec<Value>,
}

#[derive(Default)]
struct Draft {
    nodes: BTreeSet<usize>,
    takes: BTreeSet<Value>,
    gives: BTreeSet<Value>,
}

/// The tasks, in the order of their times.
pub(super) fn extract(
    graph: &Graph,
    assignment: &Assignment<'_>,
    aliases: &[(usize, usize)],
) -> Result<Vec<Piece>> {
    let mut drafts: BTreeMap<Key, Draft> = BTreeMap::new();
    for (at, (node, key)) in graph.nodes().iter().zip(&assignment.keys).enumerate() {
        let Some(key) = *key else { continue };
        drafts.entry(key).or_default().nodes.insert(at);
        if node.op == Op::Accumulate {
            drafts.entry(key).or_default().gives.extend(&node.results);
            drafts.entry((When::Reset, key.1)).or_default().gives.extend(&node.results);
        }
    }
    for (index, &output) in graph.outputs().iter().enumerate() {
        if let (Some(key), Some(node)) =
            (assignment.maker_of_output(index), graph.producer_id(output))
        {
            let draft = drafts.entry(key).or_default();
            draft.nodes.insert(node.index());
            draft.gives.insert(output);
        }
    }
    let mut crossing = HashSet::new();
    for (key, draft) in &mut drafts {
        let mut pending: Vec<_> = draft.nodes.iter().copied().collect();
        while let Some(at) = pending.pop() {
            for &operand in &graph.nodes()[at].operands {
                match graph.producer_id(operand).map(|id| (id.index(), assignment.keys[id.index()]))
                {
                    Some((maker, None)) => {
                        pending.extend(draft.nodes.insert(maker).then_some(maker))
                    }
                    Some((_, Some(own))) if own == *key => {}
                    _ => {
                        draft.takes.insert(operand);
                        crossing.insert(operand);
                    }
                }
            }
        }
    }
    let replaces: HashMap<_, _> = aliases
        .iter()
        .map(|&(input, output)| (graph.outputs()[output], graph.inputs()[input]))
        .collect();
    let finish = |(key, mut draft): (Key, Draft)| {
        let made = draft.nodes.iter().flat_map(|&at| &graph.nodes()[at].results);
        draft.gives.extend(made.filter(|value| crossing.contains(*value)));
        write(graph, key, draft, &replaces)
    };
    drafts.into_iter().map(finish).collect()
}

fn write(
    graph: &Graph,
    (when, rank): Key,
    draft: Draft,
    replaces: &HashMap<Value, Value>,
) -> Result<Piece> {
    let is_sum =
        |value: &&Value| graph.producer(**value).is_some_and(|node| node.op == Op::Accumulate);
    let sums = draft.gives.iter().filter(is_sum).filter(|_| matches!(when, When::Each(..)));
    let takes: Vec<_> = draft.takes.iter().chain(sums).copied().collect();
    let gives: Vec<_> = draft.gives.into_iter().collect();

    let mut b = Builder::new();
    let mut map: HashMap<_, _> = takes.iter().copied().zip(b.inputs(graph.types(&takes))).collect();
    for node in draft.nodes.iter().map(|&at| &graph.nodes()[at]) {
        // Within one task, equal ops may be merged whatever their stage.
        b.origin = node.origin.clone();
        b.origin.stage = None;
        let operands: Values = node.operands.iter().map(|operand| map[operand]).collect();
        let results = match node.op {
            Op::Accumulate => [b.add(map[&node.results[0]], operands[0])][..].into(),
            _ => b.copy(node, &operands),
        };
        map.extend(node.results.iter().copied().zip(results));
    }
    let mut outputs = Vec::new();
    for value in &gives {
        outputs.push(match map.get(value) {
            Some(&computed) => computed,
            // A task that gives a sum over microbatches without adding to it starts that sum.
            None if is_sum(&value) => b.full(graph.ty(*value).clone(), 0),
            None => {
                let problem = format!("a task of rank {rank} gives a value that it does not have");
                return Err(crate::Error::Cut(problem));
            }
        });
    }
    let program = combine_collectives(&simplify(&b.finish(outputs)?)?)?;

    let places: HashMap<_, _> = takes.iter().copied().zip(0..).collect();
    let alias = |(output, value): (usize, &Value)| {
        Some((*places.get(value).or_else(|| places.get(replaces.get(value)?))?, output))
    };
    let aliases = gives.iter().enumerate().filter_map(alias).collect();
    let part = if let When::Each(stage, kind) = when { Some((stage, kind)) } else { None };
    Ok(Piece { when, task: Task { rank, part, graph: Arc::new(program), aliases }, takes, gives })
}
