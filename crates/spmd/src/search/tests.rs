//! The minimum cut against brute force, and a folded problem against the same one unfolded.

use meshloom_ir::{Builder, DType, Graph, Type, UnaryOp};
use meshloom_mesh::{Axes, Device, Mesh};

use super::fold::fold;
use super::labelling::Labelling;
use super::min_cut::{MinCut, Variable};
use super::problem::{NodeId, Problem};
use super::solve::solve;
use crate::cost::Prices;
use crate::{Freedom, Request};

/// A term of the sum that a cut minimises. Variables are bits of an assignment.
enum Term {
    Single { variable: usize, if_false: f64, if_true: f64 },
    Pair { is_true: usize, is_false: usize, cost: f64 },
    SavedIfAll { variables: [usize; 3], saving: f64 },
    PaidIfAny { variables: [usize; 3], cost: f64 },
}

impl Term {
    /// Costs are small integers, so that sums are exact and ties are common.
    fn random(below: &mut impl FnMut(usize) -> usize, count: usize) -> Self {
        let variables = [below(count), below(count), below(count)];
        let cost = below(8) as f64;
        match below(6) {
            0..3 => {
                Self::Single { variable: variables[0], if_false: below(8) as f64, if_true: cost }
            }
            3 => Self::Pair { is_true: variables[0], is_false: variables[1], cost },
            4 => Self::SavedIfAll { variables, saving: cost },
            _ => Self::PaidIfAny { variables, cost },
        }
    }

    fn add_to(&self, cut: &mut MinCut) {
        match *self {
            Self::Single { variable, if_false, if_true } => {
                cut.charge(Variable::new(variable), if_false, if_true)
            }
            Self::Pair { is_true, is_false, cost } => {
                cut.charge_pair(Variable::new(is_true), Variable::new(is_false), cost)
            }
            Self::SavedIfAll { variables, saving } => {
                let all = cut.all(&variables.map(Variable::new));
                cut.charge(all, 0.0, -saving);
            }
            Self::PaidIfAny { variables, cost } => {
                let any = cut.any(&variables.map(Variable::new));
                cut.charge(any, 0.0, cost);
            }
        }
    }

    fn cost(&self, assignment: u32) -> f64 {
        let holds = |variable: usize| assignment >> variable & 1 == 1;
        match *self {
            Self::Single { variable, if_true, .. } if holds(variable) => if_true,
            Self::Single { if_false, .. } => if_false,
            Self::Pair { is_true, is_false, cost } if holds(is_true) && !holds(is_false) => cost,
            Self::SavedIfAll { variables, saving } if variables.into_iter().all(holds) => -saving,
            Self::PaidIfAny { variables, cost } if variables.into_iter().any(holds) => cost,
            _ => 0.0,
        }
    }
}

#[test]
fn the_minimum_cut_is_the_cheapest_assignment_with_the_fewest_true_variables() {
    // Knuth's linear congruential generator.
    let mut state = 1u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % bound
    };
    let mut improved = 0;
    for case in 0..1000 {
        let count = 1 + case % 9;
        let terms: Vec<_> = (0..4 * count).map(|_| Term::random(&mut below, count)).collect();
        let mut cut = MinCut::default();
        for _ in 0..count {
            cut.add_variable();
        }
        for term in &terms {
            term.add_to(&mut cut);
        }
        let found = cut.minimise();

        let total = |assignment| terms.iter().map(|term| term.cost(assignment)).sum::<f64>();
        let best = (0..1u32 << count).min_by_key(|&bits| (total(bits) as i64, bits.count_ones()));
        let best = best.unwrap();
        let expected: Vec<_> = (0..count).map(|variable| best >> variable & 1 == 1).collect();
        assert_eq!(
            found.as_ref().map(|found| &found.raw[..count]),
            (best != 0).then_some(&expected[..]),
            "case {case}"
        );
        improved += usize::from(best != 0);
    }
    assert!((200..950).contains(&improved), "{improved} cases beat all being false");
}

/// Enough residual blocks to be folded. The inputs are the rows, then each block's two weights.
fn deep_network() -> Graph {
    let mut b = Builder::new();
    let mut x = b.input(Type::new(DType::F32, [512, 256]));
    for _ in 0..260 {
        let up = b.input(Type::new(DType::F32, [256, 1024]));
        let down = b.input(Type::new(DType::F32, [1024, 256]));
        let hidden = b.dot(x, up, &[], &[(1, 0)]);
        let gated = b.unary(UnaryOp::Tanh, hidden);
        let branch = b.dot(gated, down, &[], &[(1, 0)]);
        x = b.add(x, branch);
    }
    b.finish([x]).unwrap()
}

#[test]
fn a_folded_solution_costs_what_the_unfolded_one_does() {
    let graph = deep_network();
    let devices = (0..4).map(|id| Device::new("test", id));
    let mesh = Mesh::new(devices, [("data", 2), ("tensor", 2)]).unwrap();
    for freedom in [Freedom::Propagate, Freedom::Search { memory_price: 0.0 }] {
        let mut request = Request::new(&graph, mesh.clone());
        request.freedom = freedom;
        for (place, input) in request.inputs.iter_mut().enumerate() {
            let (dim, axis) = if place == 0 { (0, 0) } else { (place % 2, 1) };
            input.dims = vec![Some(Axes::default()); 2];
            input.dims[dim] = Some(mesh.axis(axis).into());
        }
        let (problem, _) = Problem::new(&graph, &request);
        let folded = fold(&problem);
        assert!(
            folded.problem.nodes.len() * 10 < problem.nodes.len(),
            "the blocks should share nodes"
        );

        // Both solutions are priced alike, on the unfolded problem.
        let seconds = |strategies: Vec<_>| {
            let mut labelling = Labelling::new(&problem, Prices::real(&request.target), 0.0);
            for (node, strategy) in (0..).map(NodeId::new).zip(strategies) {
                assert!(labelling.permits(node, &strategy), "node {node:?} breaks its constraint");
                labelling.labels[node] = labelling.label(node, strategy);
            }
            labelling.score().seconds
        };
        let shared = solve(&folded.problem, &request).into_strategies();
        let found =
            seconds(folded.representatives.iter().map(|&node| shared[node].clone()).collect());
        let expected = seconds(solve(&problem, &request).into_strategies().raw);
        assert!((found / expected - 1.0).abs() < 1e-3, "{freedom:?}: {found} against {expected}");
    }
}
