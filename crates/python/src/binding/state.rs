//! The one session of the process, and the two ways to work on it.
//!
//! Recording an op is quick, and happens on the caller's thread. Compiling and running are not, and happen
//! on a thread of their own while the caller waits without the GIL and looks out for Ctrl-C. An
//! interrupted step still finishes there, so no state is lost; the next call waits for it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

use meshloom::Runtime;
use meshloom::runtime::Settings;
use meshloom::tensor::frontend;
use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::launch::Garbage;
use crate::programs::Message;
use crate::session::Session;

/// How often a waiting thread looks for signals.
const POLL: Duration = Duration::from_millis(20);
/// Under `mpirun`, how long a process waits for another. It is the command's default too.
const PEER_TIMEOUT: Duration = Duration::from_secs(600);

struct State {
    session: Session,
    job: meshloom::mpi::Job,
}

static STATE: Mutex<Option<State>> = Mutex::new(None);
/// The process that started the session, or 0.
static OWNER: AtomicU32 = AtomicU32::new(0);

type Task = Box<dyn FnOnce() + Send>;

static WORKER: LazyLock<Sender<Task>> = LazyLock::new(|| {
    let (sender, tasks) = mpsc::channel::<Task>();
    std::thread::spawn(move || {
        for task in tasks {
            task();
        }
    });
    sender
});

/// Runs `work`, which launches nothing, on this thread.
pub(super) fn record<R>(
    py: Python<'_>,
    work: impl FnOnce(&mut Session) -> Result<R>,
) -> PyResult<R> {
    Ok(on_session(lock(py)?, work)?)
}

/// Runs `work` on the worker thread, and logs what it has to tell the user.
pub(super) fn launch<R: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce(&mut Session) -> Result<R> + Clone + Send + 'static,
) -> PyResult<R> {
    let attempt = |garbage| {
        let work = work.clone();
        on_worker(py, move |session| {
            session.garbage = garbage;
            let outcome = work(session);
            let messages = std::mem::take(&mut session.programs.messages);
            Ok(Attempt { outcome, garbage: session.garbage, messages })
        })
    };
    let mut done = attempt(Garbage::Unchecked)?;
    if done.garbage == Garbage::Suspected {
        py.import("gc")?.call_method0("collect")?;
        done = attempt(Garbage::Collected)?;
    }
    for Message { is_warning, text } in done.messages {
        let logger = py.import("logging")?.call_method1("getLogger", ("meshloom",))?;
        logger.call_method1(if is_warning { "warning" } else { "info" }, (text,))?;
    }
    Ok(done.outcome?)
}

struct Attempt<R> {
    outcome: Result<R>,
    garbage: Garbage,
    messages: Vec<Message>,
}

fn on_worker<R: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce(&mut Session) -> Result<R> + Send + 'static,
) -> PyResult<R> {
    refuse_after_fork()?;
    let (sender, mut receiver) = mpsc::channel();
    let task = move || {
        let state = STATE.lock().unwrap_or_else(PoisonError::into_inner);
        let outcome = catch_unwind(AssertUnwindSafe(|| on_session(state, work)));
        // An interrupted caller no longer listens.
        let _ = sender.send(outcome.unwrap_or_else(|_| Err("Meshloom has panicked".into())));
    };
    WORKER.send(Box::new(task)).map_err(Error::from)?;
    loop {
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(POLL)) {
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            finished => return Ok(finished.map_err(Error::from)??),
        }
    }
}

/// Never blocks with the GIL, which the holder of the lock may be waiting for.
fn lock(py: Python<'_>) -> PyResult<MutexGuard<'static, Option<State>>> {
    loop {
        match STATE.try_lock() {
            Ok(state) => return Ok(state),
            Err(TryLockError::Poisoned(poisoned)) => return Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => {
                refuse_after_fork()?;
                py.detach(|| std::thread::sleep(Duration::from_millis(1)));
                py.check_signals()?;
            }
        }
    }
}

fn on_session<R>(
    mut state: MutexGuard<'_, Option<State>>,
    work: impl FnOnce(&mut Session) -> Result<R>,
) -> Result<R> {
    let State { session, .. } = match &mut *state {
        Some(state) => state,
        none => none.insert(start()?),
    };
    let _current = session.runtime.enter();
    frontend::at_line(session.line.clone(), || work(session))
}

fn start() -> Result<State> {
    let job = meshloom::mpi::start(PEER_TIMEOUT)?;
    let mut settings = Settings::from_env()?;
    settings.client.communicator = job.communicator();
    let session = Session::new(Runtime::start(settings)?);
    OWNER.store(std::process::id(), Ordering::Relaxed);
    Ok(State { session, job })
}

/// A forked process has none of the threads that would do the work.
fn refuse_after_fork() -> Result<()> {
    if [0, std::process::id()].contains(&OWNER.load(Ordering::Relaxed)) {
        return Ok(());
    }
    Err("the device cannot be used in a forked process; move a loader's batches to it afterwards"
        .into())
}

#[pyfunction]
pub(super) fn is_started() -> bool {
    OWNER.load(Ordering::Relaxed) != 0
}

#[pyfunction]
pub(super) fn finish(py: Python<'_>) -> PyResult<()> {
    // Only a job of several processes has anything to wait for.
    if OWNER.load(Ordering::Relaxed) != std::process::id()
        || meshloom::mpi::launched_processes() == 1
    {
        return Ok(());
    }
    let job = lock(py)?.as_mut().map(|state| std::mem::take(&mut state.job));
    Ok(py.detach(|| job.unwrap_or_default().finish()).map_err(Error::from)?)
}
