//! The barrier at which the devices of a run meet for a collective.
//!
//! A collective is two barriers. At the first, each member publishes the addresses of its buffers.
//! Between the two, members read and write each other's memory. After the second, each has its own
//! to itself again.

use std::sync::{Arc, Mutex, OnceLock};

use meshloom_backend::{Error, Result};

use super::Address;
use crate::lock;
use crate::threads::{Signal, WaitPolicy};

/// Added to the progress of a device that has finished or failed, so that no one waits for it.
const GONE: u64 = 1 << 62;

/// Every device passes the same barriers in the same order, so a count says where each one is.
#[derive(Debug)]
pub(crate) struct Barrier {
    /// By position.
    participants: Vec<Participant>,
    failure: OnceLock<Error>,
}

#[derive(Debug, Default)]
struct Participant {
    /// How many barriers it has reached.
    progress: Signal,
    published: Mutex<Published>,
}

#[derive(Debug, Default)]
struct Published {
    /// The barrier that the buffers are for.
    barrier: u64,
    buffers: Buffers,
}

/// A device's buffers in a collective. Every member takes a clone, so the lists are shared.
#[derive(Clone, Debug, Default)]
pub(super) struct Buffers {
    /// Tells this collective from the program's others.
    pub task: usize,
    pub reads: Arc<[Address]>,
    pub writes: Arc<[Address]>,
}

impl Barrier {
    pub(crate) fn new(devices: usize) -> Self {
        let participants = (0..devices).map(|_| Participant::default()).collect();
        Self { participants, failure: OnceLock::new() }
    }

    /// Says that a device will reach no more barriers, which wakes those who wait for it.
    pub(crate) fn leave(&self, position: usize, failure: Option<Error>) {
        if let Some(error) = failure {
            self.failure.get_or_init(|| error);
        }
        if let Some(participant) = self.participants.get(position) {
            participant.progress.add(GONE);
        }
    }

    /// The first failure, which is the cause of any others.
    pub(crate) fn outcome(self) -> Result<()> {
        self.failure.into_inner().map_or(Ok(()), Err)
    }

    /// Publishes this device's buffers, waits for all of `group`, and returns theirs. Those may be
    /// used until the next [`wait`](Self::wait).
    pub(super) fn share(
        &self,
        position: usize,
        buffers: Buffers,
        group: &[usize],
        policy: WaitPolicy,
    ) -> Result<Vec<Buffers>> {
        let participant = &self.participants[position];
        let barrier = participant.progress.add(0) + 1;
        let task = buffers.task;
        *lock(&participant.published) = Published { barrier, buffers };
        self.wait(position, group, policy)?;
        let mut all = Vec::with_capacity(group.len());
        for &peer in group {
            let theirs = lock(&self.participants[peer].published);
            if theirs.barrier != barrier || theirs.buffers.task != task {
                return Err(Error::Run("devices took different branches to a collective".into()));
            }
            all.push(theirs.buffers.clone());
        }
        Ok(all)
    }

    /// Waits until all of `group` have come as far as this device.
    pub(super) fn wait(&self, position: usize, group: &[usize], policy: WaitPolicy) -> Result<()> {
        let here = self.participants[position].progress.add(1);
        for &peer in group {
            if self.participants[peer].progress.wait(here, policy) % GONE < here {
                return Err(Error::Run(format!(
                    "a collective waits for device {peer}, which never reaches it"
                )));
            }
        }
        Ok(())
    }
}
