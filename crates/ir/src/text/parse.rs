//! Reads the text form back.

use std::iter::Peekable;
use std::str::FromStr;
use std::sync::Arc;

use hashbrown::HashMap;

use super::{Written, node_attributes};
use crate::{Builder, DType, Error, Extension, Graph, Op, Result, Source, Type, Value};

/// How deep regions may nest.
const MAX_DEPTH: usize = 64;

impl FromStr for Graph {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse_with(text, &|_, _| None)
    }
}

/// Gives the custom op with a name and a key.
type Resolver<'a> = &'a dyn Fn(&str, &str) -> Option<Extension>;

impl Graph {
    /// Reads the text form of a graph with custom ops. `resolve` gives the op with a
    /// [name](crate::CustomOp::name) and a [key](crate::CustomOp::key), which is empty if it has none.
    pub fn parse_with(text: &str, resolve: Resolver<'_>) -> Result<Self> {
        let code = text.lines().map(|line| split_outside_quotes(line, "//").0.trim());
        let lines: Vec<_> = (1..).zip(code).filter(|(_, line)| !line.is_empty()).collect();
        let mut parser = Parser { lines: lines.into_iter().peekable(), line: 1, resolve };
        let graph = parser.graph(0)?;
        match parser.next() {
            Ok(_) => Err(parser.expected("the end")),
            Err(_) => Ok(graph),
        }
    }
}

/// Cuts `text` before the first `mark` that is not within a string, or else at its end.
fn split_outside_quotes<'a>(text: &'a str, mark: &str) -> (&'a str, &'a str) {
    let mut in_string = false;
    let mut escaped = false;
    for (at, letter) in text.char_indices() {
        if !in_string && text[at..].starts_with(mark) {
            return text.split_at(at);
        }
        in_string ^= letter == '"' && !escaped;
        escaped = letter == '\\' && !escaped;
    }
    (text, "")
}

pub(super) fn parse_type(text: &str) -> Option<Type> {
    let (name, sizes) = text.strip_suffix(']')?.split_once('[')?;
    let dtype = DType::ALL.into_iter().find(|dtype| dtype.to_string() == name)?;
    let shape = sizes.split_terminator(',').map(|size| size.parse().ok());
    Some(Type::new(dtype, shape.collect::<Option<Vec<_>>>()?)).filter(|ty| ty.check().is_ok())
}

struct Parser<'a> {
    lines: Peekable<std::vec::IntoIter<(usize, &'a str)>>,
    line: usize,
    resolve: Resolver<'a>,
}

type Names<'a> = HashMap<&'a str, Value>;

impl<'a> Parser<'a> {
    fn graph(&mut self, depth: usize) -> Result<Graph> {
        let header = self.next()?.strip_prefix('(').and_then(|rest| rest.strip_suffix(") {"));
        let header = header.ok_or_else(|| self.expected("`(inputs) {`"))?;
        if depth > MAX_DEPTH {
            return Err(self.expected("at most 64 nested regions"));
        }
        let mut b = Builder::new();
        let mut names = Names::new();
        for input in items(header) {
            let input = input.split_once(": ").and_then(|(name, ty)| Some((name, parse_type(ty)?)));
            let (name, ty) = input.ok_or_else(|| self.expected("`%name: type`"))?;
            names.insert(name, b.input(ty));
        }
        loop {
            let line = self.next()?;
            let Some(outputs) = line.strip_prefix("return") else {
                self.node(line, &mut b, &mut names, depth)?;
                continue;
            };
            let outputs = self.values(outputs, &names)?;
            return if self.next()? == "}" { b.finish(outputs) } else { Err(self.expected("`}`")) };
        }
    }

    fn node(
        &mut self,
        line: &'a str,
        b: &mut Builder,
        names: &mut Names<'a>,
        depth: usize,
    ) -> Result<()> {
        let (results, call) =
            line.split_once(" = ").ok_or_else(|| self.expected("`%name = op`"))?;
        let (call, attributes) = split_outside_quotes(call, "@");
        b.origin = node_attributes::parse(attributes.trim_start_matches('@')).ok_or_else(|| {
            self.expected("attributes such as `@ stage=0 phase=backward path=\"layers.0\"`")
        })?;
        let (call, _types) = split_outside_quotes(call, " : ");
        let (op, operands) = split_outside_quotes(call, "%");
        let op = self.op(op)?;
        let operands = self.values(operands, names)?;
        b.origin.source = Source::new("text", self.line as u32);
        let mut regions = Vec::new();
        while self.lines.peek().is_some_and(|(_, line)| line.starts_with('(')) {
            regions.push(Arc::new(self.graph(depth + 1)?));
        }
        let values = b.try_node(op, &operands, regions)?;
        if items(results).count() != values.len() {
            return Err(self.expected(&format!("{} results", values.len())));
        }
        names.extend(items(results).zip(values));
        Ok(())
    }

    fn op(&self, text: &str) -> Result<Op> {
        if let Ok(Written::Custom(name, key)) = ron::from_str(text) {
            let unknown =
                || self.expected(&format!("a known op; `Graph::parse_with` can supply `{name}`"));
            return (self.resolve)(&name, &key).map(Op::Custom).ok_or_else(unknown);
        }
        ron::from_str(text).map_err(|error| self.expected(&format!("an op: {}", error.code)))
    }

    fn values(&self, list: &str, names: &Names<'_>) -> Result<Vec<Value>> {
        let unknown = |name: &str| self.expected(&format!("a value, but {name} is not defined"));
        items(list).map(|name| names.get(name).copied().ok_or_else(|| unknown(name))).collect()
    }

    fn next(&mut self) -> Result<&'a str> {
        let (number, line) = self.lines.next().ok_or_else(|| self.expected("more text"))?;
        self.line = number;
        Ok(line)
    }

    fn expected(&self, what: &str) -> Error {
        Error::Parse { line: self.line, problem: format!("expected {what}") }
    }
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.trim().split_terminator(", ")
}
