//! Finds the keys of a sort's comparator, and the order that it puts them in.
//!
//! A comparator computes the same keys of both elements, compares them, and then applies some logic
//! to the outcomes. The logic is run on every way in which the keys can compare, which gives its
//! truth table, however it is spelled. From the table follows which key comes first, and in which
//! direction.
//!
//! ```text
//! abs(a0) > abs(b0) or (abs(a0) == abs(b0) and a1 < b1)
//! keys: abs(x0), x1     ranking: the first descending, and then the second ascending
//! ```

use hashbrown::HashMap;
use meshloom_ir::{Direction, Graph, Literal, Node, Op, Value, ValueTable};

use super::vectorize::{is_elementwise, passes_through};
use crate::order::{Criterion, Key, Order, Ranking, cases};

/// The longest truth table: that of ten keys, or of six that may be NaN.
const MOST_CASES: usize = 1 << 16;

pub(super) struct Comparator {
    /// For each key of the order, a value of the region that computes it from either element.
    pub keys: Vec<Value>,
    pub order: Order,
}

/// None if the region mixes the two elements other than by comparing keys, as `a - b < 0` does.
pub(super) fn analyze(region: &Graph) -> Option<Comparator> {
    if !is_elementwise(region) {
        return None;
    }
    let expressions = expressions(region);
    let logic = logic(region, &expressions)?;
    let mut order = Order { keys: Vec::new(), goes_before: Vec::new(), ranking: None };
    for &value in &logic.keys {
        let dtype = region.ty(value).dtype;
        let first_read = order.words();
        order.keys.push(Key {
            first_read,
            has_low_word: dtype.bytes() == 8,
            may_be_nan: dtype.is_float(),
        });
    }
    if cases(&order.keys) > MOST_CASES {
        return None;
    }
    order.goes_before = truth_table(region, &logic, &order)?;
    order.ranking = ranking(&order, true).or_else(|| ranking(&order, false));
    Some(Comparator { keys: logic.keys, order })
}

/// Which of the two elements a value depends on.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Neither,
    /// The first is 0, and the second 1.
    One(usize),
    Both,
}

#[derive(Clone, Copy)]
struct Expression {
    side: Side,
    /// The same for values that would be equal if the two elements were.
    number: usize,
}

/// Value numbering, with the two elements taken as one.
fn expressions(region: &Graph) -> ValueTable<Expression> {
    let mut table = ValueTable::new(region, Expression { side: Side::Neither, number: 0 });
    for (index, &input) in region.inputs().iter().enumerate() {
        table[input] = Expression { side: Side::One(index % 2), number: index / 2 };
    }
    let mut numbers = HashMap::new();
    for node in region.nodes() {
        if passes_through(&node.op) {
            for (&result, &operand) in node.results.iter().zip(&node.operands) {
                table[result] = table[operand];
            }
            continue;
        }
        let mut side = Side::Neither;
        for &operand in &node.operands {
            side = match (side, table[operand].side) {
                (Side::Neither, only) | (only, Side::Neither) => only,
                (known, other) if known == other => known,
                _ => Side::Both,
            };
        }
        let operands: Vec<_> = node.operands.iter().map(|&operand| table[operand].number).collect();
        let unused = region.inputs().len() + numbers.len();
        let number = *numbers.entry((&node.op, operands)).or_insert(unused);
        table[node.results[0]] = Expression { side, number };
    }
    table
}

/// The part of a comparator that follows its keys.
struct Logic<'a> {
    keys: Vec<Value>,
    /// In the order in which they run.
    steps: Vec<Step<'a>>,
}

enum Step<'a> {
    /// Compares a key of one element with that of the other, or with itself to test for NaN.
    CompareKey {
        result: Value,
        key: usize,
        direction: Direction,
        sides: [usize; 2],
    },
    Other(&'a Node),
}

/// Walks back from the result as far as the comparisons of keys. None if it gets past them.
fn logic<'a>(region: &'a Graph, expressions: &ValueTable<Expression>) -> Option<Logic<'a>> {
    let mut logic = Logic { keys: Vec::new(), steps: Vec::new() };
    let mut is_needed = ValueTable::new(region, false);
    is_needed.set_all(region.outputs(), true);
    for node in region.nodes().iter().rev() {
        if !node.results.iter().any(|&result| is_needed[result]) {
            continue;
        }
        if let (&Op::Compare(direction), &[left, right]) = (&node.op, &node.operands[..])
            && let Expression { side: Side::One(left_side), number } = expressions[left]
            && let Side::One(right_side) = expressions[right].side
            && expressions[right].number == number
        {
            let known = logic.keys.iter().position(|&key| expressions[key].number == number);
            let key = known.unwrap_or(logic.keys.len());
            if known.is_none() {
                logic.keys.push(left);
            }
            let sides = [left_side, right_side];
            logic.steps.push(Step::CompareKey { result: node.results[0], key, direction, sides });
        } else {
            is_needed.set_all(&node.operands, true);
            logic.steps.push(Step::Other(node));
        }
    }
    logic.steps.reverse();
    region.inputs().iter().all(|&input| !is_needed[input]).then_some(logic)
}

/// Runs the logic on tensors that have an element for each case.
fn truth_table(region: &Graph, logic: &Logic<'_>, order: &Order) -> Option<Vec<bool>> {
    let by_case = |value: Value| region.ty(value).with_shape([cases(&order.keys)]);
    let mut tensors = HashMap::<Value, Literal>::new();
    for step in &logic.steps {
        match *step {
            Step::CompareKey { result, key, direction, sides: [left, right] } => {
                let holds = |case: usize| {
                    let example = order.relation(case, key).example();
                    direction.holds(example[left], example[right])
                };
                tensors.insert(result, Literal::from_fn(by_case(result), holds));
            }
            Step::Other(node) => {
                let operands: Vec<_> = node.operands.iter().map(|x| tensors[x].clone()).collect();
                let results = match &node.op {
                    Op::Constant(data) => {
                        vec![Literal::from_fn(by_case(node.results[0]), |_| data.get(0))]
                    }
                    op if passes_through(op) => operands,
                    op => meshloom_eval::op(op, &[], &operands).ok()?,
                };
                tensors.extend(node.results.iter().copied().zip(results));
            }
        }
    }
    Some(tensors[&region.outputs()[0]].bytes().iter().map(|&byte| byte != 0).collect())
}

/// The lexicographic order that has the truth table, perhaps but for the cases with a NaN. The
/// first criterion is one that is right wherever it decides, and so on among the cases that tie.
fn ranking(order: &Order, holds_for_nan: bool) -> Option<Ranking> {
    let mut unused: Vec<_> = (0..order.keys.len()).collect();
    let has_nan = |case: usize| {
        unused.iter().any(|&key| order.relation(case, key).example().iter().any(|x| x.is_nan()))
    };
    let mut ties: Vec<_> = (0..order.goes_before.len()).collect();
    ties.retain(|&case| holds_for_nan || !has_nan(case));
    let mut criteria = Vec::new();
    loop {
        // The case in which all keys are equal is always left.
        let reverses_ties = order.goes_before[ties[0]];
        if ties.iter().all(|&case| order.goes_before[case] == reverses_ties) {
            return Some(Ranking { criteria, reverses_ties, holds_for_nan });
        }
        let decide = |by: Criterion, case: usize| by.decide(order.relation(case, by.key));
        let is_right = |&by: &Criterion| {
            ties.iter().all(|&case| decide(by, case).is_none_or(|x| x == order.goes_before[case]))
        };
        let next = unused.iter().flat_map(|&key| criteria_of(key)).find(is_right)?;
        ties.retain(|&case| decide(next, case).is_none());
        unused.retain(|&key| key != next.key);
        criteria.push(next);
    }
}

/// Every way to sort by one key.
fn criteria_of(key: usize) -> [Criterion; 4] {
    [[false, false], [false, true], [true, false], [true, true]]
        .map(|[descending, nan_first]| Criterion { key, descending, nan_first })
}
