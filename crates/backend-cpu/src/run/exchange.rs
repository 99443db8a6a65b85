//! Where the devices of a run meet.

use std::sync::{Arc, Mutex, OnceLock};

use meshloom_backend::{Error, Result};

use super::Address;
use crate::crew::{Patience, Signal};
use crate::lock;

/// Added to the progress of a device that has finished or failed.
const GONE: u64 = 1 << 62;

/// Every device passes the same meetings in the same order, so a count says where each one is.
#[derive(Debug)]
pub(crate) struct Exchange {
    devices: Vec<Attendee>,
    failure: OnceLock<Error>,
}

#[derive(Debug, Default)]
struct Attendee {
    progress: Signal,
    /// With the meeting that it is for.
    notice: Mutex<(u64, Notice)>,
}

/// What a device brings to a collective. Every member takes a clone, so the lists are shared.
#[derive(Clone, Debug, Default)]
pub(super) struct Notice {
    /// Tells this collective from the program's others.
    pub task: usize,
    pub reads: Arc<[Address]>,
    pub writes: Arc<[Address]>,
}

impl Exchange {
    pub(crate) fn new(devices: usize) -> Self {
        Self {
            devices: (0..devices).map(|_| Attendee::default()).collect(),
            failure: OnceLock::new(),
        }
    }

    /// Says that a device will come to no more meetings, which wakes those who wait for it.
    pub(crate) fn leave(&self, position: usize, failure: Option<Error>) {
        if let Some(error) = failure {
            self.failure.get_or_init(|| error);
        }
        if let Some(own) = self.devices.get(position) {
            own.progress.add(GONE);
        }
    }

    /// The first failure, which is the cause of any others.
    pub(crate) fn outcome(self) -> Result<()> {
        self.failure.into_inner().map_or(Ok(()), Err)
    }

    /// Waits for all of `group` to arrive, and returns their notices. Their memory may be used
    /// until the next [`meet`](Self::meet).
    pub(super) fn open(
        &self,
        position: usize,
        notice: Notice,
        group: &[usize],
        patience: Patience,
    ) -> Result<Vec<Notice>> {
        let own = &self.devices[position];
        let (meeting, task) = (own.progress.add(0) + 1, notice.task);
        *lock(&own.notice) = (meeting, notice);
        self.meet(position, group, patience)?;
        let read = |&peer: &usize| match &*lock(&self.devices[peer].notice) {
            (theirs, notice) if (*theirs, notice.task) == (meeting, task) => Ok(notice.clone()),
            _ => Err(Error::Run("devices took different branches to a collective".into())),
        };
        group.iter().map(read).collect()
    }

    /// Waits until all of `group` have come as far as this device.
    pub(super) fn meet(&self, position: usize, group: &[usize], patience: Patience) -> Result<()> {
        let here = self.devices[position].progress.add(1);
        for &peer in group {
            if self.devices[peer].progress.wait(here, patience) % GONE < here {
                return Err(Error::Run(format!(
                    "a collective waits for device {peer}, which never reaches it"
                )));
            }
        }
        Ok(())
    }
}
