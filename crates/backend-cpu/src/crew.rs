//! Threads that wait for work, and the counter that they wait on.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use meshloom_backend::{Error, Result};

use crate::lock;

/// How a thread waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Patience {
    /// It has a core to itself, so it polls for a while before it sleeps.
    Spin,
    /// Other threads need its core.
    Block,
}

/// About the cost of a few sleeps and wake-ups.
const SPIN_TIME: Duration = Duration::from_micros(1500);

/// A number that threads can wait for.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct Signal {
    value: AtomicU64,
    sleepers: AtomicUsize,
    bed: Mutex<()>,
    changed: Condvar,
}

impl Signal {
    /// Adds to the number, and returns the sum.
    pub(crate) fn add(&self, amount: u64) -> u64 {
        let value = self.value.fetch_add(amount, SeqCst) + amount;
        if self.sleepers.load(SeqCst) > 0 {
            drop(lock(&self.bed));
            self.changed.notify_all();
        }
        value
    }

    /// Waits until the number is at least `least`, and returns it.
    pub(crate) fn wait(&self, least: u64, patience: Patience) -> u64 {
        let reached = || Some(self.value.load(SeqCst)).filter(|&value| value >= least);
        if patience == Patience::Spin {
            let mut since = None;
            loop {
                for _ in 0..128 {
                    match reached() {
                        Some(value) => return value,
                        None => std::hint::spin_loop(),
                    }
                }
                if since.get_or_insert_with(Instant::now).elapsed() > SPIN_TIME {
                    break;
                }
                std::thread::yield_now();
            }
        }
        self.sleepers.fetch_add(1, SeqCst);
        let woken = self.changed.wait_while(lock(&self.bed), |()| reached().is_none());
        drop(woken.unwrap_or_else(PoisonError::into_inner));
        self.sleepers.fetch_sub(1, SeqCst);
        self.value.load(SeqCst)
    }
}

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// Threads that run one job together with their caller. They end when the crew is dropped.
#[derive(Debug, Default)]
pub(crate) struct Crew {
    members: Vec<Arc<Member>>,
}

#[derive(Default)]
struct Member {
    /// None tells the thread to end.
    job: Mutex<Option<(Job<'static>, Patience)>>,
    started: Signal,
    finished: Signal,
    panicked: AtomicBool,
}

impl Crew {
    /// Starts threads until jobs can have `size` parts.
    pub(crate) fn grow(&mut self, size: usize) -> Result<()> {
        for index in self.members.len() + 1..size {
            let member = Arc::<Member>::default();
            let thread = std::thread::Builder::new().name("meshloom-cpu".into());
            let own = member.clone();
            let started = thread.spawn(move || own.serve(index));
            started.map_err(|error| Error::Run(format!("cannot start a thread: {error}")))?;
            self.members.push(member);
        }
        Ok(())
    }

    /// Calls `job` with each of `0..parts` at once, and waits for all. Part 0 runs on this thread.
    pub(crate) fn run(&mut self, parts: usize, patience: Patience, job: Job<'_>) {
        let members = &self.members[..parts - 1];
        // SAFETY: this function neither returns nor unwinds until every member is done with it.
        let lent = unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(job) };
        for member in members {
            *lock(&member.job) = Some((lent, patience));
            member.started.add(1);
        }
        let own = catch_unwind(AssertUnwindSafe(|| job(0)));
        let mut panicked = false;
        for member in members {
            member.finished.wait(member.started.value.load(SeqCst), patience);
            panicked |= member.panicked.swap(false, SeqCst);
        }
        own.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!panicked, "a helper thread panicked");
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        for member in &self.members {
            member.started.add(1);
        }
    }
}

impl Member {
    fn serve(&self, index: usize) {
        let mut patience = Patience::Block;
        for round in 1.. {
            self.started.wait(round, patience);
            let Some((job, next)) = lock(&self.job).take() else { return };
            self.panicked.store(catch_unwind(AssertUnwindSafe(|| job(index))).is_err(), SeqCst);
            patience = next;
            self.finished.add(1);
        }
    }
}

impl std::fmt::Debug for Member {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Member").field("finished", &self.finished.value).finish_non_exhaustive()
    }
}
