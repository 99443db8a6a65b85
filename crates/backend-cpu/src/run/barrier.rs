//! The barrier at which the devices of a run meet for a collective.
//!
//! A collective is two barriers. At the first, each member publishes the addresses of its buffers.
//! Between the two, members read and write each other's memory. After the second, each has its own
//! to itself again.
//!
//! The group's first member leads: it waits for the others, and they wait only for it. So a barrier
//! costs time in proportion to the group, and not to its square.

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
    /// The last barrier at which no one need wait for it as a leader.
    opened: Signal,
    published: Mutex<Published<Buffers>>,
    /// As a leader, what all members have published.
    collected: Mutex<Published<Arc<[Buffers]>>>,
}

#[derive(Clone, Debug, Default)]
struct Published<T> {
    /// The barrier that the buffers are for.
    barrier: u64,
    /// Tells the collective from the program's others.
    task: usize,
    buffers: T,
}

/// A device's buffers in a collective.
#[derive(Clone, Debug, Default)]
pub(super) struct Buffers {
    pub reads: Arc<[Address]>,
    pub writes: Arc<[Address]>,
}

/// The devices that meet, as one of them sees it.
#[derive(Clone, Copy)]
pub(super) struct Meeting<'a> {
    /// This device's.
    pub position: usize,
    pub size: usize,
    /// The position of each member.
    pub member: &'a dyn Fn(usize) -> usize,
    pub policy: WaitPolicy,
}

impl Meeting<'_> {
    pub(super) fn leads(self) -> bool {
        (self.member)(0) == self.position
    }
}

impl Barrier {
    pub(crate) fn new(devices: usize) -> Self {
        let participants = (0..devices).map(|_| Participant::default()).collect();
        Self { participants, failure: OnceLock::new() }
    }

    /// Says that a device will reach no more barriers, which wakes those who wait for it.
    pub(crate) fn leave(&self, position: usize, failure: Option<Error>) {
        if let Some(error) = failure {
            self.fail(error);
        }
        if let Some(participant) = self.participants.get(position) {
            participant.progress.add(GONE);
            participant.opened.add(GONE);
        }
    }

    /// Notes why the run fails, unless that is known already.
    pub(super) fn fail(&self, error: Error) {
        self.failure.get_or_init(|| error);
    }

    /// The first failure, which is the cause of any others.
    pub(crate) fn outcome(self) -> Result<()> {
        self.failure.into_inner().map_or(Ok(()), Err)
    }

    /// Publishes this device's buffers for `task`, waits for all members, and returns theirs. Those
    /// may be used until the next [`wait`](Self::wait).
    pub(super) fn share(
        &self,
        meeting: Meeting<'_>,
        task: usize,
        buffers: Buffers,
    ) -> Result<Arc<[Buffers]>> {
        let this = &self.participants[meeting.position];
        let barrier = this.progress.add(0) + 1;
        *lock(&this.published) = Published { barrier, task, buffers };
        self.meet(meeting, || {
            let mut all = Vec::with_capacity(meeting.size);
            for member in (0..meeting.size).map(meeting.member) {
                all.push(lock(&self.participants[member].published).for_task(barrier, task)?);
            }
            *lock(&this.collected) = Published { barrier, task, buffers: all.into() };
            Ok(())
        })?;
        lock(&self.participants[(meeting.member)(0)].collected).for_task(barrier, task)
    }

    /// Waits until all members have come as far as this device.
    pub(super) fn wait(&self, meeting: Meeting<'_>) -> Result<()> {
        self.meet(meeting, || Ok(()))
    }

    /// The leader calls `before_opening` once all have arrived. If that fails, it must leave.
    fn meet(
        &self,
        meeting: Meeting<'_>,
        before_opening: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let this = &self.participants[meeting.position];
        let here = this.progress.add(1);
        let wait_for = |peer: usize, signal: &Signal| {
            if signal.wait(here, meeting.policy) % GONE < here {
                let problem =
                    format!("a collective waits for device {peer}, which never reaches it");
                return Err(Error::Run(problem));
            }
            Ok(())
        };
        let open = || this.opened.add(here - this.opened.add(0));
        if !meeting.leads() {
            // A device that has taken another branch may expect this one to lead, and must not hang.
            open();
            let leader = (meeting.member)(0);
            return wait_for(leader, &self.participants[leader].opened);
        }
        for peer in (1..meeting.size).map(meeting.member) {
            wait_for(peer, &self.participants[peer].progress)?;
        }
        before_opening()?;
        open();
        Ok(())
    }
}

impl<T: Clone> Published<T> {
    /// The buffers, unless they are those of another collective.
    fn for_task(&self, barrier: u64, task: usize) -> Result<T> {
        if (self.barrier, self.task) != (barrier, task) {
            return Err(Error::Run("devices took different branches to a collective".into()));
        }
        Ok(self.buffers.clone())
    }
}
