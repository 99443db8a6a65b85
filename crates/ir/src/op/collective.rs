//! Exchanges between devices.

use serde::{Deserialize, Serialize};

use crate::Reducer;

/// What the devices of a group do together. Parts are ordered by the devices' indices in the group.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Collective {
    /// Every device gets the reduction of all operands, with the same bits. There is no region.
    AllReduce(Reducer),
    /// Every device gets all operands, joined along a dimension.
    AllGather(usize),
    /// Each device gets its part of the sum, cut evenly along a dimension.
    ReduceScatter(usize),
    /// Each device sends one part to every other.
    AllToAll {
        /// The dimension that is cut evenly into the parts to send.
        split: usize,
        /// The dimension along which the received parts are joined.
        concat: usize,
    },
    /// Each `(from, to)` moves an operand. A device that is sent nothing gets zeros.
    Permute(Vec<(usize, usize)>),
}

impl Collective {
    /// The bytes that a device sends in a ring, for an operand of `bytes` in a group of `group`.
    pub fn bytes_sent(&self, bytes: f64, group: usize) -> f64 {
        let group = group as f64;
        let others = group - 1.0;
        match self {
            Self::AllReduce(_) => 2.0 * bytes * others / group,
            Self::AllGather(_) => bytes * others,
            Self::ReduceScatter(_) | Self::AllToAll { .. } => bytes * others / group,
            Self::Permute(_) => bytes,
        }
    }
}
