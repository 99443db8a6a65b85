//! Microbatches through ops with regions. A region gets the microbatch's number as a last input.

use std::sync::Arc;

use meshloom_ir::{Builder, DType, Graph, Node, Op, Type, Value};

use super::{Batch, Part, Splitter, refuse};
use crate::Result;

type Parts = Vec<(Value, Part)>;

impl Splitter<'_> {
    pub(super) fn control(&mut self, node: &Node, operands: &[(Value, Part)]) -> Result<Parts> {
        let mut operands = operands.to_vec();
        let (regions, parts) = match node.op {
            Op::Barrier => (Vec::new(), operands.iter().map(|own| own.1).collect()),
            Op::While => self.carry(node, &mut operands)?,
            _ => {
                let arguments = &operands[usize::from(node.op == Op::Case)..];
                let branches =
                    node.regions.iter().map(|region| self.region(region, arguments, false));
                let (regions, parts): (Vec<_>, Vec<_>) = branches.collect::<Result<_>>()?;
                if parts.iter().any(|own| *own != parts[0])
                    || (node.op == Op::Case && operands[0].1 != Part::Whole)
                {
                    return Err(refuse(
                        node,
                        "its choice depends on the batch, or its branches treat the batch differently",
                    ));
                }
                (regions, parts[0].clone())
            }
        };
        let operands: Vec<_> = operands.iter().map(|own| own.0).chain([self.batch.index]).collect();
        Ok(self.b.node(node.op.clone(), &operands, regions).into_iter().zip(parts).collect())
    }

    /// A whole value that the body turns into rows or addends starts as such.
    fn carry(&mut self, node: &Node, state: &mut Parts) -> Result<(Vec<Arc<Graph>>, Vec<Part>)> {
        loop {
            let (body, parts) = self.region(&node.regions[1], state, true)?;
            let Some(at) = (0..state.len()).find(|&at| state[at].1 != parts[at]) else {
                let (condition, answer) = self.region(&node.regions[0], state, false)?;
                let steady = answer == [Part::Whole];
                return if steady {
                    Ok((vec![condition, body], parts))
                } else {
                    Err(refuse(node, "its condition depends on the batch"))
                };
            };
            state[at] = match (state[at], parts[at]) {
                ((_, Part::Whole), Part::Rows(rows)) => {
                    (self.rows_of(node.operands[at], rows, 0), parts[at])
                }
                ((value, Part::Whole), Part::Addend) => {
                    (self.batch.once(self.b, value), Part::Addend)
                }
                _ => return Err(refuse(node, "the batch changes its place in the loop's state")),
            };
        }
    }

    fn region(
        &self,
        region: &Graph,
        arguments: &[(Value, Part)],
        returns_index: bool,
    ) -> Result<(Arc<Graph>, Vec<Part>)> {
        let mut b = Builder::new();
        let inputs: Parts = arguments
            .iter()
            .map(|&(value, part)| (b.input(self.b.ty(value).clone()), part))
            .collect();
        let batch = Batch { index: b.input(Type::scalar(DType::I32)), ..self.batch };
        let (outputs, parts): (Vec<_>, Vec<_>) =
            Splitter::run(region, &mut b, batch, &inputs)?.into_iter().unzip();
        Ok((
            Arc::new(b.finish(outputs.into_iter().chain(returns_index.then_some(batch.index)))?),
            parts,
        ))
    }
}
