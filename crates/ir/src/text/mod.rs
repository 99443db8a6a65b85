//! The text form of a graph: a line for each node, with its op's attributes in RON.
//!
//! ```text
//! (%0: f32[4,8]) {
//!   %1 = Unary(Exp) %0 : f32[4,8]
//!   %2 = Reduce(dims:[1],reducer:Sum) %1 : f32[4]
//!   return %2
//! }
//! ```
//!
//! A node's [attributes](crate::Origin) end its line, unless they are the defaults, as in
//! `@ stage=1 phase=backward path="layers.3.up.weight"`. Its regions follow it, indented. `{:#}` adds
//! each node's source as a comment.

pub(crate) mod attribute;
mod node_attributes;
mod parse;

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Graph, Op, Value};

/// How the text spells an op that is defined outside this crate.
#[derive(Serialize, Deserialize)]
enum Written {
    /// Its name and its key.
    Custom(String, String),
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        print(self, "", f)
    }
}

fn print(graph: &Graph, indent: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    // Inputs may be added at any time, but the text numbers them first.
    let mut numbers = vec![0; graph.value_count()];
    let results = graph.nodes().iter().flat_map(|node| &node.results);
    for (number, value) in graph.inputs().iter().chain(results).enumerate() {
        numbers[value.index()] = number;
    }
    let name = |value: Value| format!("%{}", numbers[value.index()]);
    let list = |values: &[Value], show: &dyn Fn(Value) -> String| {
        values.iter().map(|&value| show(value)).collect::<Vec<_>>().join(", ")
    };
    let inputs = list(graph.inputs(), &|value| format!("{}: {}", name(value), graph.ty(value)));
    writeln!(f, "{indent}({inputs}) {{")?;
    for node in graph.nodes() {
        let op = match &node.op {
            Op::Custom(op) => {
                let written = Written::Custom(op.0.name().into(), op.0.key().unwrap_or_default());
                ron::to_string(&written).map_err(|_| fmt::Error)?
            }
            op => ron::to_string(op).map_err(|_| fmt::Error)?,
        };
        let call = format!("{op} {}", list(&node.operands, &name));
        let types = list(&node.results, &|value| graph.ty(value).to_string());
        write!(f, "{indent}  {} = {} : {types}", list(&node.results, &name), call.trim_end())?;
        write!(f, "{}", node.origin.attributes())?;
        if f.alternate() {
            write!(f, "  // {}", node.origin.source.to_string().escape_debug())?;
        }
        writeln!(f)?;
        node.regions.iter().try_for_each(|region| print(region, &format!("{indent}    "), f))?;
    }
    writeln!(f, "{indent}  {}", format!("return {}", list(graph.outputs(), &name)).trim_end())?;
    writeln!(f, "{indent}}}")
}
