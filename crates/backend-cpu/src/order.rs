//! The order that a sort puts elements in, in terms of keys that are computed once for each element.
//!
//! A key is stored as an unsigned integer of one or two words that compares as the key does. Both
//! zeros of a float are the same integer, and every NaN is all ones.

/// What a sort's comparator says of any two elements.
#[derive(Clone, Debug)]
pub(crate) struct Order {
    pub keys: Vec<Key>,
    /// Whether one element goes before another, for each [case](Self::case) of their keys.
    pub goes_before: Vec<bool>,
    /// The same as a sort by one key after another, if the comparator is such an order.
    pub ranking: Option<Ranking>,
}

/// A function of one element that the comparator compares with the same function of the other.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Key {
    /// Its high word, among the task's reads. A low word follows that.
    pub first_read: usize,
    pub has_low_word: bool,
    pub may_be_nan: bool,
}

/// The high word of a NaN.
pub(crate) const NAN_WORD: u32 = u32::MAX;

/// How one key of two elements compares. A key that is never NaN has only the first three.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Relation {
    Less,
    Equal,
    Greater,
    FirstIsNan,
    SecondIsNan,
    BothAreNan,
}

/// A lexicographic order.
#[derive(Clone, Debug)]
pub(crate) struct Ranking {
    /// The most significant first.
    pub criteria: Vec<Criterion>,
    /// Whether equal elements end in reverse, as a merge sort by `<=` leaves them.
    pub reverses_ties: bool,
    /// Whether it is the comparator's order also where there are NaN. A plain `<` is no order there.
    pub holds_for_nan: bool,
}

/// One key's part in a [`Ranking`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Criterion {
    /// An index into [`Order::keys`].
    pub key: usize,
    pub descending: bool,
    pub nan_first: bool,
}

impl Order {
    /// The number of tensors that hold the keys.
    pub(crate) fn words(&self) -> usize {
        self.keys.iter().map(|key| 1 + usize::from(key.has_low_word)).sum()
    }

    /// Numbers the ways in which the keys of two elements can compare. Each key is a digit of the
    /// number, and the first is the least significant.
    pub(crate) fn case(&self, relation: impl Fn(&Key) -> Relation) -> usize {
        let digits = self.keys.iter().rev();
        digits.fold(0, |case, key| case * key.relations().len() + relation(key) as usize)
    }

    /// How key `index` compares in a [case](Self::case).
    pub(crate) fn relation(&self, case: usize, index: usize) -> Relation {
        let relations = self.keys[index].relations();
        relations[case / cases(&self.keys[..index]) % relations.len()]
    }
}

/// The number of ways in which `keys` can compare. It saturates.
pub(crate) fn cases(keys: &[Key]) -> usize {
    keys.iter().fold(1, |cases, key| cases.saturating_mul(key.relations().len()))
}

impl Key {
    fn relations(&self) -> &'static [Relation] {
        use Relation::*;
        let all = &[Less, Equal, Greater, FirstIsNan, SecondIsNan, BothAreNan];
        if self.may_be_nan { all } else { &all[..3] }
    }
}

impl Relation {
    /// Two numbers that compare so.
    pub(crate) fn example(self) -> [f64; 2] {
        match self {
            Self::Less => [0.0, 1.0],
            Self::Equal => [0.0, 0.0],
            Self::Greater => [1.0, 0.0],
            Self::FirstIsNan => [f64::NAN, 0.0],
            Self::SecondIsNan => [0.0, f64::NAN],
            Self::BothAreNan => [f64::NAN, f64::NAN],
        }
    }
}

impl Criterion {
    /// Whether the first element goes before the second, unless they tie.
    pub(crate) fn decide(self, relation: Relation) -> Option<bool> {
        match relation {
            Relation::Less => Some(!self.descending),
            Relation::Greater => Some(self.descending),
            Relation::FirstIsNan => Some(self.nan_first),
            Relation::SecondIsNan => Some(!self.nan_first),
            Relation::Equal | Relation::BothAreNan => None,
        }
    }
}
