//! Safetensors files, and checkpoints that resume on any mesh.
//!
//! ```
//! use meshloom_checkpoint::{Checkpoints, Notes};
//! use meshloom_tensor::Tensor;
//!
//! let _current = meshloom_runtime::Runtime::new("reference")?.enter();
//! let folder = tempfile::tempdir()?;
//! let mut checkpoints = Checkpoints::new(folder.path()).keep_last(2);
//! checkpoints.save(7, &Tensor::new([2], &[1f32, 2.]), Notes::new())?;
//! checkpoints.wait()?;
//!
//! let newest = checkpoints.latest()?.expect("one was saved");
//! assert_eq!(newest.step(), 7);
//! assert_eq!(newest.load(&Tensor::zeros([2]))?.to_vec::<f32>()?, [1.0, 2.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod error;
mod file;
mod finite;
mod fit;
mod load;
mod lock;
mod manager;
mod manifest;
mod save;

pub use error::{Error, Result};
pub use file::{TensorFile, TensorWriter};
pub use finite::check_finite;
pub use load::Checkpoint;
pub use lock::FolderLock;
pub use manager::Checkpoints;
pub use manifest::Notes;
