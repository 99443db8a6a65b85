//! Threads that wait for work, and the counter that they wait on.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use meshloom_backend::{Error, Result};

use crate::lock;

/// How a thread waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitPolicy {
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
    sleep_lock: Mutex<()>,
    changed: Condvar,
}

impl Signal {
    /// Adds to the number, and returns the sum.
    pub(crate) fn add(&self, amount: u64) -> u64 {
        let value = self.value.fetch_add(amount, SeqCst) + amount;
        if self.sleepers.load(SeqCst) > 0 {
            drop(lock(&self.sleep_lock));
            self.changed.notify_all();
        }
        value
    }

    /// Waits until the number is at least `least`, and returns it.
    pub(crate) fn wait(&self, least: u64, wait_policy: WaitPolicy) -> u64 {
        let reached = || Some(self.value.load(SeqCst)).filter(|&value| value >= least);
        if wait_policy == WaitPolicy::Spin {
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
        let woken = self.changed.wait_while(lock(&self.sleep_lock), |()| reached().is_none());
        drop(woken.unwrap_or_else(PoisonError::into_inner));
        self.sleepers.fetch_sub(1, SeqCst);
        self.value.load(SeqCst)
    }
}

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// Threads that run one job together with their caller. They end when the pool is dropped.
#[derive(Debug, Default)]
pub(crate) struct ThreadPool {
    workers: Vec<Arc<Worker>>,
}

#[derive(Default)]
struct Worker {
    /// None tells the thread to end.
    job: Mutex<Option<(Job<'static>, WaitPolicy)>>,
    started: Signal,
    finished: Signal,
    panicked: AtomicBool,
}

impl ThreadPool {
    /// Starts threads until jobs can have `size` parts.
    pub(crate) fn grow(&mut self, size: usize) -> Result<()> {
        for index in self.workers.len() + 1..size {
            let worker = Arc::<Worker>::default();
            let thread = std::thread::Builder::new().name("meshloom-cpu".into());
            let shared = worker.clone();
            let started = thread.spawn(move || shared.serve(index));
            started.map_err(|error| Error::Run(format!("cannot start a thread: {error}")))?;
            self.workers.push(worker);
        }
        Ok(())
    }

    /// Calls `job` with each of `0..parts` at once, and waits for all. Part 0 runs on this thread.
    pub(crate) fn run(&mut self, parts: usize, wait_policy: WaitPolicy, job: Job<'_>) {
        let workers = &self.workers[..parts - 1];
        // SAFETY: this function neither returns nor unwinds until every worker is done with it.
        let lent = unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(job) };
        for worker in workers {
            *lock(&worker.job) = Some((lent, wait_policy));
            worker.started.add(1);
        }
        let first_part = catch_unwind(AssertUnwindSafe(|| job(0)));
        let mut panicked = false;
        for worker in workers {
            worker.finished.wait(worker.started.value.load(SeqCst), wait_policy);
            panicked |= worker.panicked.swap(false, SeqCst);
        }
        first_part.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!panicked, "a helper thread panicked");
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        for worker in &self.workers {
            worker.started.add(1);
        }
    }
}

impl Worker {
    fn serve(&self, index: usize) {
        let mut wait_policy = WaitPolicy::Block;
        for round in 1.. {
            self.started.wait(round, wait_policy);
            let Some((job, next)) = lock(&self.job).take() else { return };
            self.panicked.store(catch_unwind(AssertUnwindSafe(|| job(index))).is_err(), SeqCst);
            wait_policy = next;
            self.finished.add(1);
        }
    }
}

impl std::fmt::Debug for Worker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Worker").field("finished", &self.finished.value).finish_non_exhaustive()
    }
}
