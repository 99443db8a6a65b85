//! What leaves the command: its output, its errors and its exit status.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};

static SILENT: AtomicBool = AtomicBool::new(false);

/// An error that is no fault of the call or its input. Other errors exit with status 2, unless
/// they know themselves to be failures.
#[derive(Debug)]
pub(crate) struct Failure(pub(crate) anyhow::Error);

/// Marks `error` as a failure while running, which exits with status 1.
pub(crate) fn failure(error: impl Into<anyhow::Error>) -> anyhow::Error {
    Failure(error.into()).into()
}

/// Leaves printing to the first of several processes.
pub(crate) fn silence() {
    SILENT.store(true, Ordering::Relaxed);
}

pub(crate) fn is_silent() -> bool {
    SILENT.load(Ordering::Relaxed)
}

/// Prints a line on standard output. Unlike `println!`, it does not panic on a closed pipe.
pub(crate) fn print(text: impl Display) -> Result<()> {
    if is_silent() {
        return Ok(());
    }
    writeln!(io::stdout(), "{}", text.to_string().trim_end()).map_err(failure)
}

/// Likewise the start of a line, at once.
pub(crate) fn print_part(text: &str) -> Result<()> {
    if is_silent() {
        return Ok(());
    }
    write!(io::stdout(), "{text}").and_then(|()| io::stdout().flush()).map_err(failure)
}

/// Prints a line on standard error. If that is closed, there is nobody to tell.
pub(crate) fn note(text: impl Display) {
    if !is_silent() {
        _ = writeln!(io::stderr(), "{text}");
    }
}

/// Refuses an output file that cannot be written, before the work that fills it. A file that is
/// there stays as it is.
pub(crate) fn check_writable(path: &Path) -> Result<()> {
    let tried = match File::create_new(path) {
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        Err(_) if path.is_file() || path.is_dir() => {
            File::options().append(true).open(path).map(drop)
        }
        // Opening and closing a pipe would end its reader.
        Err(_) => Ok(()),
    };
    tried.with_context(|| format!("cannot write {}", path.display()))
}

/// Reports how a subcommand ended.
pub(crate) fn status(result: Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    let failure = error.downcast_ref::<Failure>();
    let cause = failure.and_then(|failure| failure.0.downcast_ref::<io::Error>());
    if cause.is_none_or(|cause| cause.kind() != io::ErrorKind::BrokenPipe) {
        _ = writeln!(io::stderr(), "error: {error:#}");
    }
    ExitCode::from(if failure.is_some() || is_failure(&error) { 1 } else { 2 })
}

/// Each crate's error knows whether it is the caller's fault.
fn is_failure(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(meshloom::train::Error::is_failure)
        || error.downcast_ref().is_some_and(meshloom::models::Error::is_failure)
        || error.downcast_ref().is_some_and(meshloom::checkpoint::Error::is_failure)
        || error.downcast_ref().is_some_and(meshloom::runtime::Error::is_failure)
        || error.downcast_ref().is_some_and(meshloom::Error::is_failure)
}

impl Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl std::error::Error for Failure {}
