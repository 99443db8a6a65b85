//! How the processes of one job reach each other.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use meshloom_ir::{DType, Reducer};

use crate::{Error, Result};

/// The processes of a job. Any thread may call it, and every wait ends by a deadline, with an
/// error that names the operation and the processes.
///
/// Data is passed by value, so that a call that gives up leaves nothing borrowed behind.
pub trait Communicator: Debug + Send + Sync {
    /// The index of this process.
    fn process(&self) -> usize;

    /// The number of processes.
    fn processes(&self) -> usize;

    /// The group of all processes.
    fn world(&self) -> Arc<dyn Group>;

    /// The group of `members`, in ascending order with this process among them. Groups with
    /// different `channel`s may be used at the same time.
    ///
    /// The first call for a group waits for all members, so they must make such calls in one order.
    fn group(&self, members: &[usize], channel: u64) -> Result<Arc<dyn Group>>;

    /// Sends a message without waiting for it to be received.
    fn send(&self, to: usize, tag: u64, data: Vec<u8>) -> Result<()>;

    /// Waits for the oldest message from a process with this tag.
    fn receive(&self, from: usize, tag: u64) -> Result<Vec<u8>>;

    /// Stores a value that every process can then [`lookup`](Self::lookup).
    fn publish(&self, key: &[u8], value: &[u8]) -> Result<()>;

    /// The value of a key, or none if no process publishes it within `patience`.
    fn lookup(&self, key: &[u8], patience: Duration) -> Option<Vec<u8>>;
}

/// Some processes, which must all make the same calls in the same order. Lists have an entry for
/// each member, and sizes are in bytes.
pub trait Group: Debug + Send + Sync {
    /// The reduction of every member's elements. `dtype` is not a 16-bit float.
    fn all_reduce(&self, data: Vec<u8>, dtype: DType, reducer: Reducer) -> Result<Vec<u8>>;

    /// This member's part of the sum of every member's elements, which is cut into `sizes`.
    fn reduce_scatter(&self, data: Vec<u8>, dtype: DType, sizes: &[usize]) -> Result<Vec<u8>>;

    /// Every member's data, of `sizes`, joined.
    fn all_gather(&self, data: Vec<u8>, sizes: &[usize]) -> Result<Vec<u8>>;

    /// Sends each member its part of `data`, and joins the parts that they send back.
    fn all_to_all(&self, data: Vec<u8>, sent: &[usize], received: &[usize]) -> Result<Vec<u8>>;
}

/// Checks that all `members` of `group` have the same `fingerprint` of `what`, such as "the mesh".
/// It is also a barrier.
pub fn agree(group: &dyn Group, members: &[usize], what: &str, fingerprint: u64) -> Result<()> {
    let all = group
        .all_gather(fingerprint.to_le_bytes().into(), &vec![size_of::<u64>(); members.len()])?;
    let (fingerprints, _) = all.as_chunks::<{ size_of::<u64>() }>();
    match fingerprints.iter().position(|other| *other != fingerprints[0]) {
        Some(odd) => Err(Error::Argument(format!(
            "processes {} and {} disagree on {what}",
            members[0], members[odd]
        ))),
        None => Ok(()),
    }
}
