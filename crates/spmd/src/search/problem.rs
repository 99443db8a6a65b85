//! A graph as the search sees it: sites that each get a strategy, and links between them.
//!
//! Regions are flattened. What a loop carries, or a branch takes or gives, is a site of its own.

use std::ops::Range;

use hashbrown::HashMap;
use meshloom_ir::{Graph, Node, Op, Phase, Rule, Type, Value};
use meshloom_mesh::{Axes, Axis};
use meshloom_sharding::{Constraint, Sharding};

use crate::Request;
use crate::cost::{ASSUMED_TRIPS, is_cheap};

/// The longest chain of ops that is made anew for each layout in which it is read.
const LONGEST_FREE_CHAIN: u8 = 48;

#[derive(Default)]
pub(super) struct Problem<'g> {
    pub(super) sites: Vec<Site<'g>>,
    pub(super) links: Vec<Link<'g>>,
    /// The site of each of the graph's inputs and outputs.
    pub(super) inputs: Vec<usize>,
    pub(super) outputs: Vec<usize>,
}

#[derive(Clone)]
pub(super) struct Site<'g> {
    pub(super) rule: Rule,
    /// The op, unless the site only passes a tensor on.
    pub(super) node: Option<(&'g Graph, &'g Node)>,
    /// The axes that each factor must have; empty if all are open.
    pub(super) pins: Vec<Option<Axes>>,
    /// How often it runs in a step.
    pub(super) weight: f64,
    pub(super) is_output: bool,
    /// The links that it reads or writes, each with the place at which it does.
    pub(super) ports: Vec<(Port, usize)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Port {
    Operand(usize),
    Result(usize),
}

/// A value, with the site that makes it and those that read it.
#[derive(Clone)]
pub(super) struct Link<'g> {
    pub(super) ty: &'g Type,
    pub(super) site: usize,
    pub(super) result: usize,
    pub(super) uses: Vec<Use>,
    /// How many values it stands for.
    pub(super) count: f64,
    /// Whether it is an input or lives from one phase to another, and so takes memory for long.
    pub(super) held: bool,
    /// Whether it is an input in another form, such as a weight's cast.
    pub(super) copy_of_input: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Use {
    pub(super) site: usize,
    pub(super) operand: usize,
    /// How often it is read in a step.
    pub(super) weight: f64,
    /// The backward pass does not share the forward pass's gathers.
    pub(super) backward: bool,
}

/// Where the parts of one graph or region are in the problem.
pub(crate) struct Scope {
    /// For each node, its sites. A loop or barrier has one for each operand; a conditional or
    /// manual region has one for each operand and then each result.
    pub(crate) sites: Vec<Range<usize>>,
    /// For each value, its link. A value has none if it is free: made from scalars by cheap ops,
    /// which run in whatever layout a reader needs.
    pub(crate) links: Vec<Option<usize>>,
    /// The scopes of each loop's and conditional's regions, by node.
    pub(crate) regions: HashMap<usize, Vec<Scope>>,
}

impl Site<'_> {
    pub(super) fn pinned_axes(&self) -> impl Iterator<Item = Axis> {
        self.pins.iter().flatten().flat_map(|axes| axes.iter().copied())
    }

    pub(super) fn is_backward(&self) -> bool {
        self.node.is_some_and(|(_, node)| node.origin.phase != Phase::Forward)
    }
}

impl<'g> Problem<'g> {
    pub(super) fn new(graph: &'g Graph, request: &Request) -> (Self, Scope) {
        let mut problem = Self::default();
        for (&input, constraint) in graph.inputs().iter().zip(&request.inputs) {
            let site = problem.relay(graph.ty(input), Some(constraint));
            problem.inputs.push(site);
        }
        let inputs = problem.inputs.clone();
        let scope = problem.add_graph(graph, &inputs, 1.0, request.microbatches as f64);
        let aliased: HashMap<_, _> =
            request.aliases.iter().map(|&(input, output)| (output, input)).collect();
        for (index, (&output, constraint)) in
            graph.outputs().iter().zip(&request.outputs).enumerate()
        {
            let shared = aliased
                .get(&index)
                .map(|&input| inputs[input])
                .filter(|&site| problem.pin(site, constraint));
            let site = shared.unwrap_or_else(|| problem.relay(graph.ty(output), Some(constraint)));
            problem.sites[site].is_output = true;
            problem.read(site, 0, scope.links[output.index()], 1.0);
            problem.outputs.push(site);
        }
        for link in inputs.iter().map(|&site| problem.sites[site].ports[0].1) {
            problem.links[link].held = true;
        }
        (problem, scope)
    }

    /// Adds a graph whose inputs are made by the given sites.
    fn add_graph(
        &mut self,
        graph: &'g Graph,
        inputs: &[usize],
        weight: f64,
        microbatches: f64,
    ) -> Scope {
        let links = vec![None; graph.value_count()];
        let mut scope = Scope { sites: Vec::new(), links, regions: HashMap::new() };
        let mut depths = vec![0; graph.value_count()];
        for (&input, &site) in graph.inputs().iter().zip(inputs) {
            self.write(site, 0, graph, input, &mut scope);
        }
        for node in graph.nodes() {
            let weight = weight * if node.origin.stage.is_some() { microbatches } else { 1.0 };
            let first = self.sites.len();
            match &node.op {
                Op::While | Op::Case | Op::Barrier | Op::Manual { .. } => {
                    self.add_control(graph, node, weight, &mut scope)
                }
                op => {
                    let depth =
                        node.operands.iter().map(|x| depths[x.index()] + 1).max().unwrap_or(0);
                    let from_nothing =
                        node.operands.iter().all(|x| scope.links[x.index()].is_none());
                    let spreads_scalar = matches!(op, Op::Broadcast { .. })
                        && graph.ty(node.operands[0]).rank() == 0;
                    let free = is_cheap(op)
                        && (from_nothing || spreads_scalar)
                        && depth < LONGEST_FREE_CHAIN;
                    if free {
                        depths[node.results[0].index()] = depth;
                    }
                    if !free {
                        self.add_op(graph, node, weight, &mut scope);
                    } else if !from_nothing {
                        self.sink(graph, node.operands[0], weight, &scope);
                    }
                    scope.sites.push(first..first + usize::from(!free));
                }
            }
        }
        scope
    }

    fn add_op(&mut self, graph: &'g Graph, node: &'g Node, weight: f64, scope: &mut Scope) {
        let (site, rule) = (self.sites.len(), Rule::of(graph, node));
        let pins = match &node.op {
            Op::Constrain(constraint) if !rule.factors.is_empty() => constraint.dims.clone(),
            _ => Vec::new(),
        };
        self.sites.push(Site {
            rule,
            node: Some((graph, node)),
            pins,
            weight,
            is_output: false,
            ports: Vec::new(),
        });
        for (index, operand) in node.operands.iter().enumerate() {
            self.read(site, index, scope.links[operand.index()], weight);
        }
        let copies = matches!(node.operands[..], [only] if is_cheap(&node.op) && scope.links[only.index()]
            .is_some_and(|link| self.links[link].copy_of_input || graph.producer(only).is_none()));
        for (index, &result) in node.results.iter().enumerate() {
            let link = self.write(site, index, graph, result, scope);
            link.copy_of_input = copies;
            link.held = node.op == Op::Accumulate;
        }
    }

    fn add_control(&mut self, graph: &'g Graph, node: &'g Node, weight: f64, scope: &mut Scope) {
        let first = self.sites.len();
        let (inputs, outputs): (&[Sharding], &[Sharding]) = match &node.op {
            Op::Manual { inputs, outputs } => (inputs, outputs),
            _ => (&[], &[]),
        };
        for (index, &operand) in node.operands.iter().enumerate() {
            let site =
                self.relay(graph.ty(operand), inputs.get(index).map(Constraint::from).as_ref());
            self.read(site, 0, scope.links[operand.index()], weight);
        }
        let taken: Vec<_> = (first..self.sites.len()).collect();
        for (index, &result) in node.results.iter().enumerate() {
            let site = match node.op {
                Op::While | Op::Barrier => taken[index],
                _ => {
                    self.relay(graph.ty(result), outputs.get(index).map(Constraint::from).as_ref())
                }
            };
            self.write(site, 0, graph, result, scope);
        }
        let (at, end) = (scope.sites.len(), self.sites.len());
        scope.sites.push(first..end);
        let (arguments, given, weight) = match node.op {
            Op::While => (&taken[..], first..end, weight * ASSUMED_TRIPS),
            Op::Case => (&taken[1..], first + taken.len()..end, weight),
            _ => return,
        };
        for (index, region) in node.regions.iter().enumerate() {
            let inner = self.add_graph(region, arguments, weight, 1.0);
            if node.op == Op::While && index == 0 {
                self.sink(region, region.outputs()[0], weight, &inner);
            } else {
                for (site, output) in given.clone().zip(region.outputs()) {
                    self.read(site, 0, inner.links[output.index()], weight);
                }
            }
            scope.regions.entry(at).or_default().push(inner);
        }
    }

    /// Adds a site that passes tensors of one type on, all in one layout.
    fn relay(&mut self, ty: &Type, constraint: Option<&Constraint>) -> usize {
        let pins = constraint.map(|constraint| constraint.dims.clone()).unwrap_or_default();
        let rule = Rule::identity(&ty.shape, 1, 1);
        self.sites.push(Site {
            rule,
            node: None,
            pins,
            weight: 1.0,
            is_output: false,
            ports: Vec::new(),
        });
        self.sites.len() - 1
    }

    /// Adds a site that needs a scalar on every device.
    fn sink(&mut self, graph: &Graph, scalar: Value, weight: f64, scope: &Scope) {
        let site = self.relay(graph.ty(scalar), None);
        self.read(site, 0, scope.links[scalar.index()], weight);
    }

    /// Adds a constraint to a relay's own, unless they contradict each other.
    fn pin(&mut self, site: usize, constraint: &Constraint) -> bool {
        let site = &mut self.sites[site];
        let agrees = |(own, other): (&Option<Axes>, &Option<Axes>)| match (own, other) {
            (Some(own), Some(other)) => own == other,
            (None, Some(other)) => !site.pinned_axes().any(|axis| other.overlaps(axis)),
            (_, None) => true,
        };
        let fits = site.pins.iter().zip(&constraint.dims).all(agrees);
        for (own, other) in site.pins.iter_mut().zip(&constraint.dims).filter(|_| fits) {
            *own = own.take().or_else(|| other.clone());
        }
        fits
    }

    fn read(&mut self, site: usize, operand: usize, link: Option<usize>, weight: f64) {
        let Some(index) = link else { return };
        let (link, backward) = (&mut self.links[index], self.sites[site].is_backward());
        let maker = &self.sites[link.site];
        link.held |= maker.node.is_some()
            && self.sites[site].node.is_some()
            && maker.is_backward() != backward;
        link.uses.push(Use { site, operand, weight, backward });
        self.sites[site].ports.push((Port::Operand(operand), index));
    }

    fn write(
        &mut self,
        site: usize,
        result: usize,
        graph: &'g Graph,
        value: Value,
        scope: &mut Scope,
    ) -> &mut Link<'g> {
        let (index, ty) = (self.links.len(), graph.ty(value));
        scope.links[value.index()] = Some(index);
        self.sites[site].ports.push((Port::Result(result), index));
        self.links.push(Link {
            ty,
            site,
            result,
            uses: Vec::new(),
            count: 1.0,
            held: false,
            copy_of_input: false,
        });
        &mut self.links[index]
    }
}
