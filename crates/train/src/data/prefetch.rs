//! Loading batches ahead of the step that needs them.

use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::JoinHandle;

use meshloom_mesh::Mesh;
use meshloom_runtime::Runtime;
use meshloom_tensor::{Layout, Result, Tree};

/// An iterator that makes batches on another thread, and puts them on their devices there.
pub struct Prefetch<B> {
    ready: Receiver<Result<B>>,
    worker: Option<JoinHandle<()>>,
}

impl<B: Tree + Send + 'static> Prefetch<B> {
    /// Keeps up to `depth` of `batches` waiting on the devices of `mesh`, split as `layout` says.
    pub fn new(
        batches: impl IntoIterator<Item = B> + Send + 'static,
        mesh: &Mesh,
        layout: Layout,
        depth: usize,
    ) -> Result<Self> {
        let runtime = Runtime::current()?;
        let mesh = mesh.clone();
        let (sender, ready) = sync_channel(depth);
        let worker = std::thread::spawn(move || {
            let _current = runtime.enter();
            for batch in batches {
                let placed = batch.shard(&mesh, &layout);
                let placed = placed.and_then(|placed| placed.wait().map(|()| placed));
                // Sending fails once the iterator is dropped.
                if sender.send(placed).is_err() {
                    break;
                }
            }
        });
        Ok(Self { ready, worker: Some(worker) })
    }
}

impl<B> Iterator for Prefetch<B> {
    type Item = Result<B>;

    fn next(&mut self) -> Option<Result<B>> {
        let next = self.ready.recv().ok();
        // A panic in the user's iterator must not look like the end of the data.
        if next.is_none()
            && let Some(worker) = self.worker.take()
            && let Err(panic) = worker.join()
        {
            std::panic::resume_unwind(panic);
        }
        next
    }
}
