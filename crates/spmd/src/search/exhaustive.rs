//! The search against the enumeration of every labelling.

use meshloom_ir::{Builder, DType, FactorKind, Graph, Rule, Type, UnaryOp};
use meshloom_mesh::{Axis, Device, Mesh};

use super::labelling::Labelling;
use super::problem::{NodeId, Problem};
use super::solve::solve;
use crate::cost::Prices;
use crate::strategy::Strategy;
use crate::{Freedom, Request};

/// Every way for an op to use one axis.
fn strategies(rule: &Rule, axis: Axis) -> Vec<Strategy> {
    let idle = Strategy::replicated(rule);
    let mut all = vec![idle.clone()];
    for factor in
        (0..rule.factors.len()).filter(|&factor| rule.factors[factor].kind != FactorKind::Whole)
    {
        all.push(idle.clone());
        all.last_mut().unwrap().factors[factor] = axis.into();
    }
    all.extend((!rule.linear.is_empty()).then(|| Strategy { pending: axis.into(), ..idle }));
    all
}

/// The least seconds over all labels of the nodes from `id` on.
fn least(labelling: &mut Labelling<'_>, id: NodeId, axis: Axis) -> f64 {
    let Some(node) = labelling.problem.nodes.get(id) else { return labelling.score().seconds };
    let mut best = f64::INFINITY;
    for strategy in strategies(&node.rule, axis) {
        if labelling.permits(id, &strategy) {
            labelling.labels[id] = labelling.label(id, strategy);
            best = best.min(least(labelling, id + 1, axis));
        }
    }
    best
}

/// A residual block, and a weight's gradient.
fn block([rows, width, hidden]: [usize; 3]) -> Graph {
    let mut b = Builder::new();
    let x = b.inputs(
        [[rows, width], [width, hidden], [hidden, width]].map(|shape| Type::new(DType::F32, shape)),
    );
    let up = b.dot(x[0], x[1], &[], &[(1, 0)]);
    let gated = b.unary(UnaryOp::Tanh, up);
    let down = b.dot(gated, x[2], &[], &[(1, 0)]);
    let sum = b.add(down, x[0]);
    let gradient = b.dot(gated, sum, &[], &[(0, 0)]);
    b.finish([gradient]).unwrap()
}

#[test]
fn the_search_nearly_always_finds_the_best_labelling_of_a_small_graph() {
    let mesh = Mesh::new((0..4).map(|id| Device::new("test", id)), [("x", 4)]).unwrap();
    let axis = mesh.axis(0);
    let mut missed = 0;
    for case in 0..81 {
        let sizes = [case, case / 3, case / 9].map(|digit| [8, 256, 4096][digit % 3]);
        let graph = block(sizes);
        let mut request = Request::new(&graph, mesh.clone());
        request.freedom = Freedom::Search { memory_price: 0.0 };
        // Each tensor is held whole, or split by rows or by columns, in a pattern that varies.
        for (at, constraint) in request.inputs.iter_mut().chain(&mut request.outputs).enumerate() {
            let split = (case / 27 + at * (1 + case % 2)) % 3;
            constraint.dims = (0..2)
                .map(|dim| Some(if dim == split { axis.into() } else { Default::default() }))
                .collect();
        }
        let (problem, _) = Problem::new(&graph, &request);
        let found = solve(&problem, &request).score().seconds;
        let best = least(
            &mut Labelling::new(&problem, Prices::real(&request.target), 0.0),
            NodeId::new(0),
            axis,
        );
        assert!(found <= best * 1.1, "case {case}, {sizes:?}: {found} against {best}");
        missed += usize::from(found > best * 1.001);
    }
    // The search is a local one.
    assert!(missed <= 1, "{missed} of 81 are not the best");
}
