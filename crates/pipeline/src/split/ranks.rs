//! Gives each value a rank.
//!
//! An op with a stage runs on that stage's rank. For the rest, the optimizer's ops connect a weight,
//! its gradient and its moments into one *group*, and a group lives on one rank: the first that sums a
//! gradient for it, or else the first that reads or holds it. A tied weight is thereby updated in one place.
//!
//! Scalars join no group, or the gradients' norm would connect all weights. Those from several ranks
//! meet on rank 0.

use meshloom_ir::{Graph, Node, Op, Value, ValueTable};

use crate::Timetable;

/// For each value, the rank that makes or holds it; none for what every rank can make.
pub(super) fn ranks_of_values(
    graph: &Graph,
    from_scalars: &ValueTable<bool>,
    aliases: &[(usize, usize)],
    input_ranks: &[Option<usize>],
    timetable: &Timetable,
) -> ValueTable<Option<usize>> {
    let is_tensor = |value: Value| !from_scalars[value] && graph.ty(value).rank() > 0;
    let tensors_of = |node: &Node| -> Vec<Value> {
        let values = node.operands.iter().chain(&node.results).copied();
        values.filter(|&value| is_tensor(value) && !is_spread_scalar(graph, value)).collect()
    };

    let mut groups = UnionFind::new(graph);
    for node in graph.nodes() {
        if node.origin.stage.is_none() {
            for pair in tensors_of(node).windows(2) {
                groups.join(pair[0], pair[1]);
            }
        }
    }
    for &(input, output) in aliases {
        if is_tensor(graph.outputs()[output]) {
            groups.join(graph.inputs()[input], graph.outputs()[output]);
        }
    }
    let mut claims = best_claims(graph, &mut groups, timetable);
    for (&input, &rank) in graph.inputs().iter().zip(input_ranks) {
        if let Some(rank) = rank {
            claims[groups.find(input)].get_or_insert(Claim { reason: Reason::Reads, rank });
        }
    }
    let mut rank_of_group = |value: Value| claims[groups.find(value)].map_or(0, |claim| claim.rank);

    let mut ranks = ValueTable::new(graph, None);
    for &input in graph.inputs() {
        if is_tensor(input) {
            ranks[input] = Some(rank_of_group(input));
        }
    }
    for node in graph.nodes() {
        if node.results.iter().all(|&result| from_scalars[result]) {
            continue;
        }
        let rank = if let Some(stage) = node.origin.stage {
            timetable.rank_of(stage.into())
        } else if let Some(&tensor) = tensors_of(node).first() {
            rank_of_group(tensor)
        } else {
            common_rank(&node.operands, &ranks).unwrap_or(0)
        };
        ranks.set_all(&node.results, Some(rank));
    }
    ranks
}

/// A rank's claim to a group. The least one wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    reason: Reason,
    rank: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reason {
    SumsGradient,
    Reads,
}

/// For the representative of each group, the best claim of any stage.
fn best_claims(
    graph: &Graph,
    groups: &mut UnionFind,
    timetable: &Timetable,
) -> ValueTable<Option<Claim>> {
    let mut claims: ValueTable<Option<Claim>> = ValueTable::new(graph, None);
    for node in graph.nodes() {
        let Some(stage) = node.origin.stage else { continue };
        let (reason, values) = match node.op {
            Op::Accumulate => (Reason::SumsGradient, &node.results),
            _ => (Reason::Reads, &node.operands),
        };
        let claim = Claim { reason, rank: timetable.rank_of(stage.into()) };
        for &value in values {
            let best = &mut claims[groups.find(value)];
            *best = Some(best.map_or(claim, |best| best.min(claim)));
        }
    }
    claims
}

/// The rank of those values that have one, if it is the same for all.
fn common_rank(values: &[Value], ranks: &ValueTable<Option<usize>>) -> Option<usize> {
    let mut known = values.iter().filter_map(|&value| ranks[value]);
    let first = known.next()?;
    known.all(|rank| rank == first).then_some(first)
}

/// Whether a value is a scalar's broadcast, which weights of one shape share.
fn is_spread_scalar(graph: &Graph, value: Value) -> bool {
    graph.producer(value).is_some_and(|node| {
        matches!(node.op, Op::Broadcast { .. }) && graph.ty(node.operands[0]).rank() == 0
    })
}

/// Disjoint sets of values, with path halving.
struct UnionFind {
    /// None for the representative of a set.
    parents: ValueTable<Option<Value>>,
}

impl UnionFind {
    fn new(graph: &Graph) -> Self {
        Self { parents: ValueTable::new(graph, None) }
    }

    fn find(&mut self, mut value: Value) -> Value {
        while let Some(parent) = self.parents[value] {
            let grandparent = self.parents[parent].unwrap_or(parent);
            self.parents[value] = Some(grandparent);
            value = grandparent;
        }
        value
    }

    fn join(&mut self, a: Value, b: Value) {
        let a = self.find(a);
        let b = self.find(b);
        if a != b {
            self.parents[a] = Some(b);
        }
    }
}
