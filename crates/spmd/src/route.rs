//! The steps that take a tensor from one sharding to another.

use meshloom_ir::{Collective, Reducer};
use meshloom_mesh::{Axes, Axis};
use meshloom_sharding::Sharding;

/// One step, and the sharding that it leaves.
pub(crate) struct Step {
    pub(crate) kind: StepKind,
    pub(crate) axes: Axes,
    pub(crate) after: Sharding,
}

pub(crate) enum StepKind {
    /// Each device keeps its part of a dimension.
    Slice(usize),
    Collective(Collective),
    /// Each device fetches the blocks that it lacks from whoever has them.
    Blocks,
    /// One device of each group keeps the value, and the others hold zeros.
    MakePending,
}

/// Shrinks first and grows last, so that each collective moves as little as it can.
pub(crate) fn route(shape: &[usize], from: &Sharding, to: &Sharding) -> Vec<Step> {
    let mut route = Route::new(shape, from, to);
    while route.scatter(false) || route.scatter(true) || route.all_to_all() || route.reduce() {}
    if !route.gather() {
        route.dims = route.goal.clone();
        let axes = from.split_axes().chain(to.split_axes()).collect();
        route.record(StepKind::Blocks, axes);
    }
    let unsplit = to.pending.without(&route.kept);
    if !unsplit.is_empty() {
        route.steps.push(Step { kind: StepKind::MakePending, axes: unsplit, after: to.clone() });
    }
    route.steps
}

/// Axes are cut into the pieces that both shardings have in common, so pieces compare directly.
struct Route<'a> {
    shape: &'a [usize],
    dims: Vec<Vec<Axis>>,
    goal: Vec<Vec<Axis>>,
    /// Pending axes that must be summed, and those that stay pending.
    owed: Vec<Axis>,
    kept: Vec<Axis>,
    steps: Vec<Step>,
}

impl<'a> Route<'a> {
    fn new(shape: &'a [usize], from: &Sharding, to: &Sharding) -> Self {
        let used =
            |s: &Sharding| s.split_axes().chain(s.pending.iter().copied()).collect::<Vec<_>>();
        let all = [used(from), used(to)].concat();
        let cut = |axes: &Axes| axes.iter().flat_map(|axis| axis.pieces(&all)).collect::<Vec<_>>();
        let stays = cut(&to.pending);
        let (kept, owed) = cut(&from.pending).into_iter().partition(|axis| stays.contains(axis));
        let (dims, goal) = (from.dims.iter().map(cut).collect(), to.dims.iter().map(cut).collect());
        Self { shape, dims, goal, owed, kept, steps: Vec::new() }
    }

    /// Splits a dimension further: over pending axes by reduce-scatter, or else over idle ones.
    fn scatter(&mut self, sum: bool) -> bool {
        let busy =
            |axis: Axis| self.dims.iter().flatten().chain(&self.owed).any(|own| own.overlaps(axis));
        let fits = |axis: &&Axis| if sum { self.owed.contains(axis) } else { !busy(**axis) };
        let found = (0..self.shape.len()).find_map(|dim| {
            let run: Vec<_> = self.missing(dim).iter().take_while(fits).copied().collect();
            self.can_split(dim, &run).then_some((dim, run))
        });
        found.map(|(dim, run)| self.append(dim, run, sum)).is_some()
    }

    /// Moves the minor axes of one dimension to another that needs them next.
    fn all_to_all(&mut self) -> bool {
        for (concat, split) in
            (0..self.shape.len()).flat_map(|a| (0..self.shape.len()).map(move |b| (a, b)))
        {
            let (own, missing) = (&self.dims[concat], self.missing(split));
            let Some(stay) = (0..own.len()).find(|&at| missing.starts_with(&own[at..])) else {
                continue;
            };
            let run = own[stay..].to_vec();
            if self.can_split(split, &run)
                && nests(self.shape[concat], parts(&own[..stay]), parts(&run))
            {
                self.dims[concat].truncate(stay);
                self.dims[split].extend(&run);
                let kind = Collective::AllToAll { split, concat };
                self.record(StepKind::Collective(kind), run.into_iter().collect());
                return true;
            }
        }
        false
    }

    /// Settles pending sums that could not be scattered straight to their place.
    fn reduce(&mut self) -> bool {
        let on_the_way = (0..self.shape.len()).find_map(|dim| {
            let run: Vec<_> =
                self.goal[dim].iter().filter(|axis| self.owed.contains(axis)).copied().collect();
            (self.can_split(dim, &run) && self.shape[dim].is_multiple_of(parts(&self.goal[dim])))
                .then_some((dim, run))
        });
        if let Some((dim, run)) = on_the_way {
            self.append(dim, run, true);
        } else if self.owed.is_empty() {
            return false;
        } else {
            let axes = std::mem::take(&mut self.owed).into_iter().collect();
            self.record(StepKind::Collective(Collective::AllReduce(Reducer::Sum)), axes);
        }
        true
    }

    /// Finishes with all-gathers, if they are all that is left to do.
    fn gather(&mut self) -> bool {
        let only_gathers = (0..self.shape.len()).all(|dim| {
            let extra = self.dims[dim].strip_prefix(&self.goal[dim][..]);
            extra.is_some_and(|extra| nests(self.shape[dim], parts(&self.goal[dim]), parts(extra)))
        });
        for dim in (0..self.shape.len()).rev().filter(|_| only_gathers) {
            let axes: Axes = self.dims[dim].drain(self.goal[dim].len()..).collect();
            if !axes.is_empty() {
                self.record(StepKind::Collective(Collective::AllGather(dim)), axes);
            }
        }
        only_gathers
    }

    /// The axes that a dimension still lacks, if it has no wrong ones.
    fn missing(&self, dim: usize) -> &[Axis] {
        self.goal[dim].strip_prefix(&self.dims[dim][..]).unwrap_or_default()
    }

    fn can_split(&self, dim: usize, run: &[Axis]) -> bool {
        !run.is_empty() && nests(self.shape[dim], parts(&self.dims[dim]), parts(run))
    }

    fn append(&mut self, dim: usize, run: Vec<Axis>, sum: bool) {
        self.dims[dim].extend(&run);
        self.owed.retain(|axis| !run.contains(axis));
        let kind = if sum {
            StepKind::Collective(Collective::ReduceScatter(dim))
        } else {
            StepKind::Slice(dim)
        };
        self.record(kind, run.into_iter().collect());
    }

    fn record(&mut self, kind: StepKind, axes: Axes) {
        let mut after = Sharding::new(self.dims.iter().map(|axes| axes.iter().copied().collect()));
        after.pending = self.owed.iter().chain(&self.kept).copied().collect::<Axes>().sorted();
        self.steps.push(Step { kind, axes, after });
    }
}

fn parts(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.size()).product()
}

/// Whether cutting each of `outer` shards of `size` into `inner` gives the flat split's shards.
fn nests(size: usize, outer: usize, inner: usize) -> bool {
    outer == 1 || size.div_ceil(outer) == inner * size.div_ceil(outer * inner)
}
