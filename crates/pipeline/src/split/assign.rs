//! Decides the task of every node, and the rank of every input and output.

use meshloom_ir::{Graph, Node, Op, Phase, Value};
use meshloom_spmd::flops;

use crate::{Kind, Timetable};

/// When a task runs on its rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum When {
    /// Before the microbatches. Levels count up to 0, and ranks exchange values between them.
    Before(i32),
    /// Sets the sums over the microbatches to zero.
    Reset,
    /// For each microbatch, in a stage.
    Each(usize, Kind),
    /// After the microbatches.
    After(i32),
}

/// A task: its time and its rank.
pub(super) type Key = (When, usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Home {
    Rank(usize),
    /// Scalars, such as the loss and the step count, are on every rank.
    Everywhere,
}

pub(super) struct Assignment<'a> {
    graph: &'a Graph,
    /// For each node, its task. One without is repeated in every task that reads it.
    pub(super) keys: Vec<Option<Key>>,
    /// For each value, the rank that makes or holds it; none for what every rank can make.
    ranks: Vec<Option<usize>>,
    pub(super) outputs: Vec<Home>,
}

impl<'a> Assignment<'a> {
    pub(super) fn new(graph: &'a Graph, aliases: &[(usize, usize)], timetable: &Timetable) -> Self {
        let classes = Classes::new(graph);
        let ranks = ranks(graph, &classes, aliases, timetable);
        let mut keys = vec![None; graph.nodes().len()];
        looped(graph, &classes, timetable, &mut keys);
        levelled(graph, &classes, &ranks, &mut keys);
        let home = |&output: &Value| match graph.ty(output).rank() {
            0 => Home::Everywhere,
            _ => Home::Rank(ranks[output.index()].unwrap_or(0)),
        };
        let mut this =
            Self { graph, keys, outputs: graph.outputs().iter().map(home).collect(), ranks };
        aliases
            .iter()
            .for_each(|&(input, output)| this.outputs[output] = this.home(graph.inputs()[input]));
        this
    }

    /// Where an input is.
    pub(super) fn home(&self, input: Value) -> Home {
        self.ranks[input.index()].map_or(Home::Everywhere, Home::Rank)
    }

    /// The task that computes an output, unless it is an input.
    pub(super) fn maker_of_output(&self, index: usize) -> Option<Key> {
        let output = self.graph.outputs()[index];
        let rank = match self.outputs[index] {
            Home::Rank(rank) => rank,
            Home::Everywhere => self.ranks[output.index()].unwrap_or(0),
        };
        Some(self.keys[self.graph.producer_id(output)?.index()].unwrap_or((When::After(0), rank)))
    }
}

/// What kind of value each is.
struct Classes {
    /// It follows from constants and scalar inputs.
    free: Vec<bool>,

    /// For each node, whether it is cheaper to repeat than to pass between tasks.
    repeated: Vec<bool>,
}

impl Classes {
    fn new(graph: &Graph) -> Self {
        let (mut free, mut looped) =
            (vec![false; graph.value_count()], vec![false; graph.value_count()]);
        graph.inputs().iter().for_each(|&input| free[input.index()] = graph.ty(input).rank() == 0);
        // `looped` values differ from one microbatch to the next.
        let mut repeated = Vec::new();
        for node in graph.nodes() {
            let mut bound = node.operands.iter().filter(|x| !free[x.index()]);
            let local = node.regions.is_empty()
                && !matches!(node.op, Op::Collective { .. } | Op::Accumulate);
            let is_free = local && bound.clone().next().is_none();
            let view = matches!(node.op, Op::Reshape(_) | Op::Broadcast { .. } | Op::Transpose(_));
            // A weight's cast or a scaled gradient is not worth keeping beside its source.
            let spread = |x: &&Value| {
                graph.producer(**x).is_some_and(|own| matches!(own.op, Op::Broadcast { .. }))
            };
            let copy = node.op.is_elementwise()
                && graph.ty(node.results[0]).rank() > 0
                && bound.clone().filter(|x| !spread(x)).count() <= 1
                && bound.all(|x| !looped[x.index()]);
            let repeats = is_free || view || copy;
            let varies = match repeats {
                true => node.operands.iter().any(|x| looped[x.index()]),
                false => node.origin.stage.is_some() && node.op != Op::Accumulate,
            };
            node.results
                .iter()
                .for_each(|y| (free[y.index()], looped[y.index()]) = (is_free, varies));
            repeated.push(repeats);
        }
        Self { free, repeated }
    }
}

/// A weight, its gradient and its optimizer state are connected by ops outside the loop, and all
/// live on the first rank that has a gradient for them. Scalars from several ranks meet on rank 0.
fn ranks(
    graph: &Graph,
    classes: &Classes,
    aliases: &[(usize, usize)],
    timetable: &Timetable,
) -> Vec<Option<usize>> {
    let joins = |value: &&Value| !classes.free[value.index()] && graph.ty(**value).rank() > 0;
    let spreads_scalar = |node: &Node| {
        matches!(node.op, Op::Broadcast { .. }) && graph.ty(node.operands[0]).rank() == 0
    };
    let tensors = |node: &'_ Node| -> Vec<Value> {
        let all = node.operands.iter().chain(&node.results).filter(joins);
        all.filter(|&&value| !graph.producer(value).is_some_and(spreads_scalar)).copied().collect()
    };
    let mut groups = Groups((0..graph.value_count()).collect());
    for node in graph.nodes().iter().filter(|node| node.origin.stage.is_none()) {
        tensors(node).windows(2).for_each(|pair| groups.join(pair[0], pair[1]));
    }
    for &(input, output) in aliases.iter().filter(|pair| joins(&&graph.outputs()[pair.1])) {
        groups.join(graph.inputs()[input], graph.outputs()[output]);
    }
    // For each group, its best claim: by a gradient before by a reader, and then the lowest rank.
    let mut claims = vec![None::<(bool, usize)>; graph.value_count()];
    for node in graph.nodes() {
        let Some(rank) = node.origin.stage.map(|stage| timetable.rank_of(stage.into())) else {
            continue;
        };
        let sums = node.op == Op::Accumulate;
        for &value in if sums { &node.results } else { &node.operands } {
            let claim = &mut claims[groups.find(value)];
            *claim = Some(claim.map_or((!sums, rank), |best| best.min((!sums, rank))));
        }
    }
    let mut of_group = |value: Value| claims[groups.find(value)].map_or(0, |claim| claim.1);

    let mut ranks = vec![None; graph.value_count()];
    graph
        .inputs()
        .iter()
        .filter(joins)
        .for_each(|&input| ranks[input.index()] = Some(of_group(input)));
    for node in
        graph.nodes().iter().filter(|node| node.results.iter().any(|y| !classes.free[y.index()]))
    {
        let rank = match (node.origin.stage, tensors(node).first()) {
            (Some(stage), _) => timetable.rank_of(stage.into()),
            (None, Some(&tensor)) => of_group(tensor),
            (None, None) => {
                let mut sources = node.operands.iter().filter_map(|x| ranks[x.index()]);
                sources.next().filter(|&first| sources.all(|rank| rank == first)).unwrap_or(0)
            }
        };
        node.results.iter().for_each(|y| ranks[y.index()] = Some(rank));
    }
    ranks
}

/// Union-find over values.
struct Groups(Vec<usize>);

impl Groups {
    fn find(&mut self, value: Value) -> usize {
        let mut at = value.index();
        while self.0[at] != at {
            self.0[at] = self.0[self.0[at]];
            at = self.0[at];
        }
        at
    }

    fn join(&mut self, a: Value, b: Value) {
        let (a, b) = (self.find(a), self.find(b));
        self.0[a] = b;
    }
}

/// Assigns the nodes that run for each microbatch. The weight gradient is whatever leads to the sums
/// through at most one contraction, and is not needed by another stage.
fn looped(graph: &Graph, classes: &Classes, timetable: &Timetable, keys: &mut [Option<Key>]) {
    let halved =
        timetable.actions().iter().flatten().any(|action| action.kind == Kind::WeightGradient);
    // For each value: the stage of its readers while there is only one, and if they all may wait.
    let mut readers = vec![(None::<u16>, true); graph.value_count()];
    for (at, node) in graph.nodes().iter().enumerate().rev() {
        let Some(stage) = node.origin.stage else { continue };
        let waits =
            |y: &Value| readers[y.index()].1 && readers[y.index()].0.is_none_or(|own| own == stage);
        let late = node.origin.phase == Phase::Backward
            && (node.op == Op::Accumulate || node.results.iter().all(waits));
        for operand in &node.operands {
            let (reader, may_wait) = &mut readers[operand.index()];
            *may_wait &= late && flops(graph, node) == 0.0 && *reader.get_or_insert(stage) == stage;
        }
        let kind = match node.origin.phase {
            Phase::Forward => Kind::Forward,
            _ if !halved => Kind::Backward,
            _ if late => Kind::WeightGradient,
            _ => Kind::InputGradient,
        };
        keys[at] = (!classes.repeated[at])
            .then(|| (When::Each(stage.into(), kind), timetable.rank_of(stage.into())));
    }
}

/// Assigns the other nodes, each as late as it can be, so that an update stays one fused pass. A
/// value that another rank reads is made a level before all of its readers.
fn levelled(graph: &Graph, classes: &Classes, ranks: &[Option<usize>], keys: &mut [Option<Key>]) {
    // For each value: its earliest reader, and the ranks that read it, if only one.
    let mut readers = vec![None::<(When, Option<usize>)>; graph.value_count()];
    let merge = |a: (When, Option<usize>), b: (When, Option<usize>)| {
        (a.0.min(b.0), a.1.filter(|_| a.1 == b.1))
    };
    for &output in graph.outputs() {
        readers[output.index()] = Some((When::After(0), ranks[output.index()]));
    }
    for (at, node) in graph.nodes().iter().enumerate().rev() {
        let mut reading = node.results.iter().filter_map(|y| readers[y.index()]).reduce(merge);
        if !classes.repeated[at] && keys[at].is_none() {
            let rank = node.results.first().and_then(|y| ranks[y.index()]).unwrap_or(0);
            let (when, reader) = reading.unwrap_or((When::After(0), Some(rank)));
            let lead = i32::from(reader != Some(rank));
            let when = match when {
                When::Before(level) => When::Before(level - lead),
                When::Reset | When::Each(..) => When::Before(0),
                When::After(level) => When::After(level - lead),
            };
            keys[at] = Some((when, rank));
        }
        reading = keys[at].map(|(when, rank)| (when, Some(rank))).or(reading);
        for operand in &node.operands {
            let own = &mut readers[operand.index()];
            *own = own.iter().copied().chain(reading).reduce(merge);
        }
    }
}
