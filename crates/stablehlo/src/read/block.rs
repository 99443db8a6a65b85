//! Blocks, calls and control flow. StableHLO's regions may read outer values and the IR's may not,
//! so those become arguments.

use std::sync::Arc;

use hashbrown::HashMap;
use meshloom_ir::{Builder, DType, Graph, Op, Source, Type, Value};

use super::ops::{Call, lower};
use super::syntax::{Region, Statement, statements};
use super::tokens::{Token, walk};
use super::{MAX_DEPTH, MAX_OPS, Parsed, Program};
use crate::names::short;

/// The values of each name in scope.
pub(super) type Names<'a> = HashMap<&'a str, Vec<Value>>;

/// What a region does with the outer values that it takes as arguments.
#[derive(Clone, Copy, PartialEq)]
enum Captured {
    Read,
    /// A loop's body hands them on to the next iteration, as part of the state.
    Returned,
}

impl<'a> Program<'a> {
    /// Adds a region's ops to `b`, and returns what it returns.
    pub(super) fn block(
        &self,
        b: &mut Builder,
        region: &Region<'a>,
        arguments: &[Value],
        mut names: Names<'a>,
        depth: usize,
    ) -> Parsed<Vec<Value>> {
        for (declaration, &value) in region.arguments.iter().zip(arguments) {
            names.insert(declaration[0].word().unwrap_or_default(), vec![value]);
        }
        for op in statements(region.body)? {
            self.ops.set(self.ops.get() + 1);
            if self.ops.get() > MAX_OPS || depth > MAX_DEPTH {
                return Err(op.fault(format!(
                    "past the limit of {MAX_OPS} ops, or of {MAX_DEPTH} nested calls and regions"
                )));
            }
            let operands: Vec<_> =
                op.operands.iter().map(|name| resolve(&names, name)).collect::<Parsed<_>>()?;
            if short(op.name) == "return" {
                return Ok(operands);
            }
            b.origin.source = Source::new(
                self.file.clone(),
                self.lines.partition_point(|&start| start <= op.at) as u32,
            );
            let types = op.result_types()?;
            let mut call =
                Call { program: self, names: &names, depth, op: &op, b, x: operands, types };
            let mut results = call.checked_results()?.into_iter();
            for defined in &op.results {
                names.insert(defined.name, results.by_ref().take(defined.count).collect());
            }
        }
        let at = region
            .body
            .last()
            .or(region.arguments.first().map(|first| &first[0]))
            .map_or(0, |token| token.at);
        Err(super::Fault { at, problem: "a block ends without `return`".into() })
    }
}

fn resolve(names: &Names<'_>, token: &Token<'_>) -> Parsed<Value> {
    let word = token.word().unwrap_or_default();
    let (name, index) = word.split_once('#').unwrap_or((word, "0"));
    let value = || names.get(name)?.get(index.parse::<usize>().ok()?).copied();
    value().ok_or_else(|| token.fault(format!("`{word}` is not defined")))
}

/// The dimensions that an XLA sharding annotation leaves to the compiler.
fn unspecified_dims(op: &Statement<'_>) -> Vec<usize> {
    let config = op.attribute(&["backend_config"]).and_then(|config| config.first()?.name());
    let Some(list) = config.and_then(|config| config.strip_prefix("unspecified_dims=")) else {
        return Vec::new();
    };
    list.split(['[', ',', ']']).filter_map(|dim| dim.trim().parse().ok()).collect()
}

impl<'a> Call<'_, 'a> {
    /// Lowers the op, checks its results against the text's types, and applies its annotation.
    fn checked_results(&mut self) -> Parsed<Vec<Value>> {
        let op: &Statement<'a> = self.op;
        let results = lower(self);
        self.b.check().map_err(|error| self.ir_fault(error))?;
        let results = results?;
        let given = self.b.types(&results);
        if given != self.types {
            return Err(op.fault(format!("it gives {given:?}, but the text says {:?}", self.types)));
        }
        let ranks: Vec<_> = given.iter().map(Type::rank).collect();
        let mut constraints = match short(op.name) {
            "sharding_constraint" | "reshard" => {
                self.program.meshes.shardy(op.outer_tokens(), &ranks)?
            }
            _ => self.program.meshes.annotated(op.attributes(), &ranks)?,
        };
        for dim in unspecified_dims(op) {
            for axes in constraints.iter_mut().filter_map(|constraint| constraint.dims.get_mut(dim))
            {
                *axes = None;
            }
        }
        let mut constrained = Vec::new();
        for (value, constraint) in results.into_iter().zip(constraints) {
            let is_open = constraint.dims.iter().all(Option::is_none);
            constrained.push(if is_open {
                value
            } else {
                self.b.op(Op::Constrain(constraint), &[value])
            });
        }
        Ok(constrained)
    }

    /// Inlines the function that one of the keys names.
    pub(super) fn inline(&mut self, keys: &[&str]) -> Parsed<Vec<Value>> {
        let name = self.op.symbol(keys)?;
        let callee = self
            .program
            .functions
            .get(name)
            .ok_or_else(|| self.op.fault(format!("there is no function @{name}")))?;
        let takes = callee.regions[0].types()?;
        let given = self.b.types(&self.x);
        if takes != given {
            return Err(self.op.fault(format!("@{name} takes {takes:?}, not {given:?}")));
        }
        self.program.block(self.b, &callee.regions[0], &self.x, Names::new(), self.depth + 1)
    }

    pub(super) fn while_loop(&mut self) -> Parsed<Vec<Value>> {
        let state = self.b.types(&self.x);
        let captured = self.captured();
        let regions = vec![
            self.region(0, &state, &captured, Captured::Read)?,
            self.region(1, &state, &captured, Captured::Returned)?,
        ];
        let operands = [&self.x[..], &captured].concat();
        Ok(self.node(Op::While, &operands, regions)?[..state.len()].to_vec())
    }

    /// `case`, and `if`, whose first branch is for true.
    pub(super) fn case(&mut self) -> Parsed<Vec<Value>> {
        let [mut index] = self.operands()?;
        let captured = self.captured();
        let branches =
            (0..self.op.regions.len()).map(|at| self.region(at, &[], &captured, Captured::Read));
        let mut branches: Vec<_> = branches.collect::<Parsed<_>>()?;
        if short(self.op.name) == "if" {
            branches.reverse();
            index = self.b.convert(index, DType::I32);
        }
        self.node(Op::Case, &[&[index], &captured[..]].concat(), branches)
    }

    /// A region that is a function of scalars.
    pub(super) fn scalar_region(&self, index: usize) -> Parsed<Arc<Graph>> {
        if !self.captured().is_empty() {
            return Err(self.op.fault(
                "a region that reads an outer value other than a constant is not supported",
            ));
        }
        let types: Vec<_> =
            self.op.scalar_arguments(index)?.into_iter().map(Type::scalar).collect();
        self.region(index, &types, &[], Captured::Read)
    }

    /// The outer names that the op's regions mention.
    fn mentioned(&self) -> impl Iterator<Item = (&'a str, &[Value])> {
        let words =
            self.op.regions.iter().flat_map(|region| walk(region.body)).filter_map(Token::word);
        words
            .filter_map(|word| self.names.get_key_value(word.split('#').next()?))
            .map(|(&name, values)| (name, &values[..]))
    }

    /// The outer values that the regions read, but for splats, which they make again.
    fn captured(&self) -> Vec<Value> {
        let values = self.mentioned().flat_map(|(_, values)| values.iter().copied());
        let mut captured: Vec<_> = values.filter(|&value| self.b.splat(value).is_none()).collect();
        captured.sort_unstable();
        captured.dedup();
        captured
    }

    fn region(
        &self,
        index: usize,
        takes: &[Type],
        captured: &[Value],
        captured_are: Captured,
    ) -> Parsed<Arc<Graph>> {
        let region =
            self.op.regions.get(index).ok_or_else(|| self.op.fault("a region is missing"))?;
        if region.arguments.len() != takes.len() {
            return Err(self.op.fault(format!("a region must take {} arguments", takes.len())));
        }
        let mut b = Builder::at(self.b.origin.clone());
        let arguments = b.inputs(takes.iter().cloned());
        let inner = b.inputs(self.b.types(captured));
        let mut names = Names::new();
        for (name, values) in self.mentioned() {
            let import = |value: &Value| match captured.binary_search(value) {
                Ok(at) => inner[at],
                Err(_) => {
                    b.full(self.b.ty(*value).clone(), self.b.splat(*value).unwrap_or(0.into()))
                }
            };
            names.entry(name).or_insert_with(|| values.iter().map(import).collect());
        }
        let mut results = self.program.block(&mut b, region, &arguments, names, self.depth + 1)?;
        if captured_are == Captured::Returned {
            results.extend(inner);
        }
        b.finish(results)
            .and_then(|graph| meshloom_ir::prune(&graph))
            .map(Arc::new)
            .map_err(|error| self.ir_fault(error))
    }
}
