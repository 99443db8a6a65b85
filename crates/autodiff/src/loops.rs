//! Counted loops. The forward loop stacks the states that the backward pass reads, and a second
//! loop walks back over them.

use std::sync::Arc;

use meshloom_ir::{BinaryOp, Builder, DType, Direction, Graph, Node, Op, Type, Value};

use crate::Result;
use crate::rules::Visit;
use crate::tape::{Cotangents, activity, flags, pullback_graph, spread};

/// A recorded loop.
pub(crate) struct Loop {
    trips: usize,
    /// Which parts of the state carry a gradient.
    active: Vec<bool>,
    /// From one trip's state, and the cotangents after it, to those before it.
    step_back: Graph,
    /// For each part of the state, where the backward loop finds it.
    sources: Vec<Kept>,
    results: Vec<Value>,
}

#[derive(Clone, Copy)]
enum Kept {
    Unused,
    Invariant(Value),
    Stacked(Value),
}

impl Loop {
    /// Adds the loop `node`, unless the number of its trips is unknown.
    pub(crate) fn record(
        b: &mut Builder,
        node: &Node,
        x: &[Value],
        wanted: &[bool],
    ) -> Result<Option<Self>> {
        let Some(trips) = b.trip_count(node, x).filter(|&trips| trips > 0) else { return Ok(None) };
        let body = &node.regions[1];
        let mut active = wanted.to_vec();
        for _ in 0..x.len() {
            let reached = flags(&activity(body, &active), body.outputs());
            for (flag, reached) in active.iter_mut().zip(reached) {
                *flag |= reached;
            }
        }
        let step_back = pullback_graph(body, &active, &active, &node.origin)?;
        let uses = step_back.use_counts();
        let is_read = |i: usize| uses[step_back.inputs()[i].index()] > 0;
        let changes = |i: usize| body.inputs()[i] != body.outputs()[i];
        let stacked: Vec<_> = (0..x.len()).filter(|&i| is_read(i) && changes(i)).collect();

        let mut state = x.to_vec();
        for &i in &stacked {
            let stack = b.ty(x[i]).with_shape([&[trips], b.shape(x[i])].concat());
            state.push(b.full(stack, 0));
        }
        let mut results = repeat(b, trips, &state, |b, trip, state| {
            let (state, stacks) = state.split_at(x.len());
            let pushed: Vec<_> = stacked
                .iter()
                .zip(stacks)
                .map(|(&i, &stack)| store(b, stack, trip, state[i]))
                .collect();
            [b.inline(body, state), pushed].concat()
        })?;
        let invariant = |i| if is_read(i) { Kept::Invariant(x[i]) } else { Kept::Unused };
        let mut sources: Vec<_> = (0..x.len()).map(invariant).collect();
        for (&i, stack) in stacked.iter().zip(results.split_off(x.len())) {
            sources[i] = Kept::Stacked(stack);
        }
        Ok(Some(Self { trips, active, step_back, sources, results }))
    }

    pub(crate) fn results(&self) -> &[Value] {
        &self.results
    }

    pub(crate) fn pull_back(&self, b: &mut Builder, visit: &Visit) -> Result<Cotangents> {
        let places = (0..visit.x.len()).filter(|&i| self.active[i]);
        let mut state: Vec<_> = places.map(|i| visit.cotangent_or_zero(b, i)).collect();
        let carried = state.len();
        state.extend(self.sources.iter().filter_map(|kept| match *kept {
            Kept::Invariant(value) | Kept::Stacked(value) => Some(value),
            Kept::Unused => None,
        }));
        let types = b.types(&visit.x);
        let results = repeat(b, self.trips, &state, |b, done, state| {
            let last = b.scalar(DType::I32, self.trips - 1);
            let trip = b.sub(last, done);
            let (cotangents, kept) = state.split_at(carried);
            let mut next = kept.iter().copied();
            let before = |(source, ty): (&Kept, &Type)| match source {
                Kept::Unused => Some(b.full(ty.clone(), 0)),
                Kept::Invariant(_) => next.next(),
                Kept::Stacked(_) => next.next().map(|stack| load(b, stack, trip)),
            };
            let before: Vec<_> = self.sources.iter().zip(&types).filter_map(before).collect();
            [&b.inline(&self.step_back, &[&before, cotangents].concat()), kept].concat()
        })?;
        Ok(spread(&self.active, &results))
    }
}

/// A loop of `trips` trips. `body` gets the trip's number and the state.
fn repeat(
    b: &mut Builder,
    trips: usize,
    state: &[Value],
    body: impl FnOnce(&mut Builder, Value, &[Value]) -> Vec<Value>,
) -> Result<Vec<Value>> {
    let state = [&[b.scalar(DType::I32, 0)], state].concat();
    let [mut test, mut trip] = [(); 2].map(|()| Builder::at(b.origin.clone()));
    let counter = test.inputs(b.types(&state))[0];
    let goes_on = test.compare_scalar(Direction::Lt, counter, trips);
    let inputs = trip.inputs(b.types(&state));
    let mut next = body(&mut trip, inputs[0], &inputs[1..]);
    next.insert(0, trip.with_scalar(BinaryOp::Add, inputs[0], 1));
    let regions = vec![Arc::new(test.finish([goes_on])?), Arc::new(trip.finish(next)?)];
    Ok(b.try_node(Op::While, &state, regions)?[1..].to_vec())
}

fn store(b: &mut Builder, stack: Value, index: Value, value: Value) -> Value {
    let (start, shape) = row(b, stack, index);
    let value = b.reshape(value, &shape);
    b.dynamic_update(stack, value, &start)
}

fn load(b: &mut Builder, stack: Value, index: Value) -> Value {
    let (start, shape) = row(b, stack, index);
    let value = b.dynamic_slice(stack, &start, &shape);
    b.reshape(value, &shape[1..])
}

fn row(b: &mut Builder, stack: Value, index: Value) -> (Vec<Value>, Vec<usize>) {
    let mut start = vec![b.scalar(DType::I32, 0); b.ty(stack).rank()];
    start[0] = index;
    (start, [&[1], &b.shape(stack)[1..]].concat())
}
