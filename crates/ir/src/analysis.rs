//! Facts about a graph's values that several passes need.

use std::ops::{Index, IndexMut};

use crate::{BinaryOp, Direction, Graph, Node, Op, Scalar, Value};

/// A side table: something for each value of one graph.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ValueTable<T>(Vec<T>);

impl<T: Clone> ValueTable<T> {
    /// A table with `fill` for every value of `graph`.
    pub fn new(graph: &Graph, fill: T) -> Self {
        Self(vec![fill; graph.value_count()])
    }

    /// Sets the entries of several values, such as a node's results.
    pub fn set_all(&mut self, values: &[Value], entry: T) {
        for &value in values {
            self[value] = entry.clone();
        }
    }
}

impl<T> Index<Value> for ValueTable<T> {
    type Output = T;

    fn index(&self, value: Value) -> &T {
        &self.0[value.index()]
    }
}

impl<T> IndexMut<Value> for ValueTable<T> {
    fn index_mut(&mut self, value: Value) -> &mut T {
        &mut self.0[value.index()]
    }
}

/// The scalars from which [`Graph::made_from_scalars`] starts, beside ops without operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scalars {
    /// The graph's scalar inputs. What follows from them depends on no tensor at all.
    Inputs,
    /// Any scalar, also one that is reduced from tensors.
    All,
    /// Any scalar, but only where a broadcast reads it.
    Broadcast,
}

impl Graph {
    /// Liveness: for each value, the place in [`nodes`](Self::nodes) of the last node that reads it.
    /// That is the number of nodes for an output, and 0 for a value that nothing reads.
    pub fn last_uses(&self) -> ValueTable<usize> {
        self.last_uses_through(|_, _| None)
    }

    /// Like [`last_uses`](Self::last_uses), where some results are not stored but refer to an operand,
    /// as a view does. `view_of` gives such a result for a node and the index of an operand. That
    /// operand then lives as long as the result.
    pub fn last_uses_through(
        &self,
        view_of: impl Fn(&Node, usize) -> Option<Value>,
    ) -> ValueTable<usize> {
        let mut last_uses = ValueTable::new(self, 0);
        last_uses.set_all(self.outputs(), self.nodes().len());
        for (at, node) in self.nodes().iter().enumerate().rev() {
            for (index, &operand) in node.operands.iter().enumerate() {
                let until = view_of(node, index).map_or(at, |view| last_uses[view].max(at));
                last_uses[operand] = last_uses[operand].max(until);
            }
        }
        last_uses
    }

    /// For each value, whether it can be made from `scalars` alone, as a causal mask or a spread
    /// learning rate can. A pass then need not store it, send it or give it a layout.
    ///
    /// `may_repeat` says which ops the pass is willing to run for that. It is asked in the graph's
    /// order, and only about nodes whose operands qualify.
    pub fn made_from_scalars(
        &self,
        scalars: Scalars,
        mut may_repeat: impl FnMut(&Node) -> bool,
    ) -> ValueTable<bool> {
        let mut made = ValueTable::new(self, false);
        if scalars != Scalars::Broadcast {
            for &input in self.inputs() {
                made[input] = self.ty(input).rank() == 0;
            }
        }
        for node in self.nodes() {
            let takes_any_scalar = match scalars {
                Scalars::Inputs => false,
                Scalars::All => true,
                Scalars::Broadcast => matches!(node.op, Op::Broadcast { .. }),
            };
            let qualifies = |&x: &Value| made[x] || (takes_any_scalar && self.ty(x).rank() == 0);
            if node.operands.iter().all(qualifies) && may_repeat(node) {
                made.set_all(&node.results, true);
            }
        }
        made
    }

    /// The number of trips of a `While` node that counts up by one between constants, if it starts
    /// from the values `state` of this graph. The end may be a part of the state that never changes.
    pub fn trip_count(&self, node: &Node, state: &[Value]) -> Option<usize> {
        let (Op::While, [condition, body]) = (&node.op, &node.regions[..]) else { return None };
        let test = condition.producer(condition.outputs()[0])?;
        let (tested, bound) = match (&test.op, &test.operands[..]) {
            (Op::Compare(Direction::Lt), &[tested, bound])
            | (Op::Compare(Direction::Gt), &[bound, tested]) => (tested, bound),
            _ => return None,
        };
        let place_in_state = |value| condition.inputs().iter().position(|&input| input == value);
        let counter = place_in_state(tested)?;

        let next = body.producer(body.outputs()[counter])?;
        let (Op::Binary(BinaryOp::Add), &[left, right]) = (&next.op, &next.operands[..]) else {
            return None;
        };
        let counts_up = |count, step| {
            count == body.inputs()[counter] && body.splat(step) == Some(Scalar::Int(1))
        };
        if !counts_up(left, right) && !counts_up(right, left) {
            return None;
        }

        let start = self.splat(state[counter])?;
        let end = match place_in_state(bound) {
            None => condition.splat(bound)?,
            Some(at) if body.outputs()[at] == body.inputs()[at] => self.splat(state[at])?,
            Some(_) => return None,
        };
        usize::try_from(end.int().checked_sub(start.int())?.max(0)).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The trips of a loop whose state starts as `%i = 3, %n = 20`.
    fn trips(test: &str, next: &str, next_n: &str) -> Option<usize> {
        let text = format!(
            r#"() {{
                %three = Constant("i32[] 3")
                %twenty = Constant("i32[] 20")
                %i1, %n1 = While %three, %twenty
                    (%i: i32[], %n: i32[]) {{
                        %ten = Constant("i32[] 10")
                        %more = {test}
                        return %more
                    }}
                    (%i: i32[], %n: i32[]) {{
                        %one = Constant("i32[] 1")
                        %less = Binary(Sub) %n, %one
                        %next = {next}
                        return %next, {next_n}
                    }}
                return %i1
            }}"#
        );
        let graph: Graph = text.parse().unwrap();
        let node = graph.nodes().last().unwrap();
        graph.trip_count(node, &node.operands)
    }

    #[test]
    fn a_counted_loop_is_known_however_it_is_written() {
        let count_up = "Binary(Add) %i, %one";
        assert_eq!(trips("Compare(Lt) %i, %ten", count_up, "%n"), Some(7));
        assert_eq!(trips("Compare(Gt) %ten, %i", count_up, "%n"), Some(7));
        assert_eq!(trips("Compare(Lt) %i, %ten", "Binary(Add) %one, %i", "%n"), Some(7));
        assert_eq!(trips("Compare(Lt) %i, %n", count_up, "%n"), Some(17));

        assert_eq!(trips("Compare(Lt) %i, %n", count_up, "%less"), None);
        assert_eq!(trips("Compare(Gt) %i, %ten", count_up, "%n"), None);
        assert_eq!(trips("Compare(Lt) %i, %ten", "Binary(Add) %i, %i", "%n"), None);
        assert_eq!(trips("Compare(Lt) %i, %ten", "Binary(Add) %one, %n", "%n"), None);
    }
}
