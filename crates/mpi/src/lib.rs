//! Joins the processes that `mpirun` or `srun` started into one job.
//!
//! ```
//! use std::time::Duration;
//!
//! let mut options = meshloom_backend::ClientOptions::default();
//! let job = meshloom_mpi::start(Duration::from_secs(300))?;
//! options.communicator = job.communicator();
//! assert!(options.communicator.is_none(), "a doctest runs alone");
//! job.finish()?;
//! # Ok::<(), meshloom_backend::Error>(())
//! ```
//!
//! Without the feature `mpi` the crate needs no system library, and refuses to be one of several.

#![allow(unsafe_code)]

#[cfg(feature = "mpi")]
mod aligned;
#[cfg(feature = "mpi")]
mod communicator;
#[cfg(feature = "mpi")]
mod engine;

use std::sync::Arc;
use std::time::Duration;

use meshloom_backend::{Communicator, Result};

/// This process's part in a job.
///
/// A process that ends without [`finish`](Self::finish) counts as failed, and the launcher then
/// ends all the others.
#[derive(Debug, Default)]
pub struct Job {
    #[cfg(feature = "mpi")]
    world: Option<Arc<communicator::World>>,
}

/// Starts MPI if a launcher started several processes. No later wait for them exceeds `timeout`.
pub fn start(timeout: Duration) -> Result<Job> {
    match launched_processes() {
        1 => Ok(Job::default()),
        count => Job::join(count, timeout),
    }
}

/// How many processes the launcher of this one says that it started.
pub fn launched_processes() -> usize {
    let names = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];
    names.into_iter().find_map(|name| std::env::var(name).ok()?.parse().ok()).unwrap_or(1).max(1)
}

#[cfg(feature = "mpi")]
impl Job {
    /// The way to the other processes, if there are any.
    pub fn communicator(&self) -> Option<Arc<dyn Communicator>> {
        self.world.clone().map(|world| world as _)
    }

    /// Waits for all processes to finish, and shuts MPI down.
    pub fn finish(self) -> Result<()> {
        self.world.map_or(Ok(()), |world| world.finish())
    }

    fn join(count: usize, timeout: Duration) -> Result<Self> {
        Ok(Self { world: Some(Arc::new(communicator::World::start(count, timeout)?)) })
    }
}

#[cfg(not(feature = "mpi"))]
impl Job {
    /// The way to the other processes, if there are any.
    pub fn communicator(&self) -> Option<Arc<dyn Communicator>> {
        None
    }

    /// Waits for all processes to finish, and shuts MPI down.
    pub fn finish(self) -> Result<()> {
        Ok(())
    }

    fn join(count: usize, _: Duration) -> Result<Self> {
        Err(meshloom_backend::Error::Argument(format!(
            "this is one of {count} processes, but it was built without MPI; build with `--features mpi`"
        )))
    }
}
