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
    MakePartial,
}

/// Shrinks first and grows last, so that each collective moves as little as it can.
pub(crate) fn route(shape: &[usize], from: &Sharding, to: &Sharding) -> Vec<Step> {
    let mut route = Route::new(shape, from, to);
    while route.slice() || route.reduce_scatter() || route.all_to_all() || route.reduce() {}
    if !route.gather() {
        route.dims = route.goal.clone();
        let axes = from.split_axes().chain(to.split_axes()).collect();
        route.record(StepKind::Blocks, axes);
    }
    let unsplit = to.pending.without(&route.kept);
    if !unsplit.is_empty() {
        route.steps.push(Step { kind: StepKind::MakePartial, axes: unsplit, after: to.clone() });
    }
    route.steps
}

/// Axes are cut into the pieces that both shardings have in common, so pieces compare directly.
struct Route<'a> {
    shape: &'a [usize],
    dims: Vec<Vec<Axis>>,
    goal: Vec<Vec<Axis>>,
    /// The axes with partial sums that must be reduced.
    owed: Vec<Axis>,
    /// Those whose partial sums stay.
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
        let dims = from.dims.iter().map(cut).collect();
        let goal = to.dims.iter().map(cut).collect();
        Self { shape, dims, goal, owed, kept, steps: Vec::new() }
    }

    /// Splits a dimension further over axes that are idle, which takes no communication.
    fn slice(&mut self) -> bool {
        let in_use = || self.dims.iter().flatten().chain(&self.owed);
        let is_idle = |axis: Axis| !in_use().any(|used| used.overlaps(axis));
        let Some((dim, run)) = self.next_split(is_idle) else { return false };
        self.append(dim, run, StepKind::Slice(dim));
        true
    }

    /// Splits a dimension further over axes that hold partial sums.
    fn reduce_scatter(&mut self) -> bool {
        let Some((dim, run)) = self.next_split(|axis| self.owed.contains(&axis)) else {
            return false;
        };
        self.append(dim, run, StepKind::Collective(Collective::ReduceScatter(dim)));
        true
    }

    /// The first dimension whose next missing axes are `allowed`, and those axes.
    fn next_split(&self, allowed: impl Fn(Axis) -> bool) -> Option<(usize, Vec<Axis>)> {
        (0..self.shape.len()).find_map(|dim| {
            let missing = self.missing(dim).iter().copied();
            let run: Vec<_> = missing.take_while(|&axis| allowed(axis)).collect();
            self.can_split(dim, &run).then_some((dim, run))
        })
    }

    /// Moves the minor axes of one dimension to another that needs them next.
    fn all_to_all(&mut self) -> bool {
        for concat in 0..self.shape.len() {
            for split in 0..self.shape.len() {
                let held = &self.dims[concat];
                let missing = self.missing(split);
                let Some(stay) = (0..held.len()).find(|&at| missing.starts_with(&held[at..]))
                else {
                    continue;
                };
                let run = held[stay..].to_vec();
                if self.can_split(split, &run)
                    && nests(self.shape[concat], parts(&held[..stay]), parts(&run))
                {
                    self.dims[concat].truncate(stay);
                    let kind = Collective::AllToAll { split, concat };
                    self.append(split, run, StepKind::Collective(kind));
                    return true;
                }
            }
        }
        false
    }

    /// Reduces partial sums that could not be scattered straight to their place: by a reduce-scatter
    /// onto a dimension that wants those axes in some order, or else by an all-reduce.
    fn reduce(&mut self) -> bool {
        if self.owed.is_empty() {
            return false;
        }
        for dim in 0..self.shape.len() {
            let wanted = &self.goal[dim];
            let run: Vec<_> =
                wanted.iter().filter(|axis| self.owed.contains(axis)).copied().collect();
            if self.can_split(dim, &run) && self.shape[dim].is_multiple_of(parts(wanted)) {
                self.append(dim, run, StepKind::Collective(Collective::ReduceScatter(dim)));
                return true;
            }
        }
        let axes = std::mem::take(&mut self.owed).into_iter().collect();
        self.record(StepKind::Collective(Collective::AllReduce(Reducer::Sum)), axes);
        true
    }

    /// Finishes with all-gathers, if they are all that is left to do.
    fn gather(&mut self) -> bool {
        let only_gathers = (0..self.shape.len()).all(|dim| {
            let extra = self.dims[dim].strip_prefix(&self.goal[dim][..]);
            extra.is_some_and(|extra| nests(self.shape[dim], parts(&self.goal[dim]), parts(extra)))
        });
        if !only_gathers {
            return false;
        }
        for dim in (0..self.shape.len()).rev() {
            let axes: Axes = self.dims[dim].drain(self.goal[dim].len()..).collect();
            if !axes.is_empty() {
                self.record(StepKind::Collective(Collective::AllGather(dim)), axes);
            }
        }
        true
    }

    /// The axes that a dimension still lacks, if it has no wrong ones.
    fn missing(&self, dim: usize) -> &[Axis] {
        self.goal[dim].strip_prefix(&self.dims[dim][..]).unwrap_or_default()
    }

    fn can_split(&self, dim: usize, run: &[Axis]) -> bool {
        !run.is_empty() && nests(self.shape[dim], parts(&self.dims[dim]), parts(run))
    }

    /// Records a step that leaves `dim` split over `run` as well.
    fn append(&mut self, dim: usize, run: Vec<Axis>, kind: StepKind) {
        self.dims[dim].extend(&run);
        self.owed.retain(|axis| !run.contains(axis));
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
