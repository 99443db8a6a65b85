//! The thread that runs a device's collectives between processes, one after the other.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::Scope;

use meshloom_backend::{Error, Result};

use super::{DeviceThreads, Frame, Machine};
use crate::plan::{Kernel, Task};
use crate::threads::{ThreadPool, WaitPolicy};

/// Once this is dropped, the thread finishes the collectives that were started, and ends.
pub(super) struct Background<'a> {
    started: Sender<&'a Task>,
    finished: Receiver<()>,
}

impl<'a> Background<'a> {
    pub(super) fn spawn<'run: 'a>(
        scope: &'a Scope<'a, '_>,
        machine: &Machine<'run>,
        frame: Frame<'a>,
    ) -> Result<Self> {
        let (started, tasks) = channel::<&Task>();
        let (done, finished) = channel();
        let Machine { device, position, pool, background_barrier: barrier, network, .. } = *machine;
        let of_run = machine.barrier;
        let isa = machine.threads.isa;
        let serve = move || {
            let mut helpers = ThreadPool::default();
            let wait_policy = WaitPolicy::Block;
            let threads = DeviceThreads { pool: &mut helpers, count: 1, wait_policy, isa };
            let background_barrier = barrier;
            let mut machine =
                Machine { threads, device, position, pool, barrier, background_barrier, network };
            let mut run_all = || {
                for task in &tasks {
                    let Kernel::Collective { axes, kind, .. } = &task.kernel else { continue };
                    // Without a `device`, a trace shows it on a track beside the device's.
                    let _span = tracing::trace_span!(
                        target: "meshloom::device", "task", for_device = device.id(), op = task.name()
                    )
                    .entered();
                    machine.collective(frame, task, axes, kind)?;
                    // The device may have failed, and no longer listen.
                    let _ = done.send(());
                }
                Ok(())
            };
            let crashed = |_| Err(Error::Run(format!("{device} stopped on an internal error")));
            let outcome = catch_unwind(AssertUnwindSafe(&mut run_all)).unwrap_or_else(crashed);
            // The cause is noted before anyone else can fail by it.
            if let Err(error) = outcome {
                of_run.fail(error);
            }
            barrier.leave(position, None);
        };
        let thread = std::thread::Builder::new().name("meshloom-collectives".into());
        thread
            .spawn_scoped(scope, serve)
            .map_err(|error| Error::Run(format!("cannot start a thread: {error}")))?;
        Ok(Self { started, finished })
    }

    pub(super) fn start(&self, task: &'a Task) {
        // If the thread has ended, the await says why.
        let _ = self.started.send(task);
    }

    /// Waits for the oldest collective that has not been awaited.
    pub(super) fn finish(&self) -> Result<()> {
        self.finished.recv().map_err(|_| Error::Run("a collective has failed".into()))
    }
}
