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
        let (runtime, mesh, (sender, ready)) =
            (Runtime::current()?, mesh.clone(), sync_channel(depth));
        let worker = std::thread::spawn(move || {
            let _current = runtime.enter();
            let place = |batch: B| {
                batch.shard(&mesh, &layout).and_then(|placed| placed.wait().map(|()| placed))
            };
            // Sending fails once the iterator is dropped, which ends the thread.
            _ = batches.into_iter().try_for_each(|batch| sender.send(place(batch)).or(Err(())));
        });
        Ok(Self { ready, worker: Some(worker) })
    }
}

impl<B> Iterator for Prefetch<B> {
    type Item = Result<B>;

    fn next(&mut self) -> Option<Result<B>> {
        let next = self.ready.recv().ok();
        // A panic in the user's iterator must not look like the end of the data.
        if let Some(Err(panic)) = self.worker.take_if(|_| next.is_none()).map(JoinHandle::join) {
            std::panic::resume_unwind(panic);
        }
        next
    }
}
