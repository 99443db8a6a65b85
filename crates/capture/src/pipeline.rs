//! The pipeline's front end.

use std::cell::RefCell;
use std::sync::Arc;

use meshloom_ir::Source;
use meshloom_mesh::Mesh;
use meshloom_pipeline::{Pipelining, Schedule};
use meshloom_runtime::Runtime;
use meshloom_tensor::{
    Error, Result, Tensor, Tree, forward_batched, value_and_grad_batched,
    value_and_grad_batched_with,
};

/// Spreads a model's layers over the ranks of a mesh axis, and streams microbatches through them.
///
/// It replaces one line of a compiled step, and changes neither the model nor the result.
///
/// ```
/// use meshloom_capture::{Pipeline, compile};
/// use meshloom_tensor::Tensor;
///
/// let runtime = meshloom_runtime::Runtime::new("reference")?;
/// let (_current, mesh) = (runtime.enter(), runtime.mesh("stage=2")?);
/// let pipeline = Pipeline::new(&mesh, "stage").cut_after(["0"]).microbatches(2);
/// let step = compile(move |(weights, rows): &([Tensor; 2], Tensor)| {
///     pipeline.value_and_grad(weights, rows, |[first, second], rows| {
///         ((rows * first * second).sum(..), rows.sum(..))
///     })
/// });
/// let (loss, gradients) = step.call(&([2f32, 3.].map(Tensor::scalar), Tensor::ones([4])))?;
/// assert_eq!([loss.item::<f32>()?, gradients[0].item()?], [6.0, 3.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pipeline {
    mesh: Mesh,
    settings: Pipelining,
    place: Source,
}

thread_local! {
    /// While a function is captured, the pipelines that it has used.
    static USED: RefCell<Option<Vec<Pipeline>>> = const { RefCell::new(None) };
}

impl Pipeline {
    /// One rank for each index of `axis`, under 1F1B, with one microbatch and stages of equal cost.
    #[track_caller]
    pub fn new(mesh: &Mesh, axis: &str) -> Self {
        let mut pipeline = Self::accumulating(mesh);
        pipeline.settings.axis = Some(axis.into());
        pipeline
    }

    /// A single stage on all of `mesh`, whose microbatches only accumulate gradients.
    #[track_caller]
    pub fn accumulating(mesh: &Mesh) -> Self {
        Self { mesh: mesh.clone(), settings: Pipelining::default(), place: Source::caller() }
    }

    /// Ends a stage after each of these paths of the model, such as `layers.4`.
    #[must_use]
    pub fn cut_after(mut self, paths: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.cuts = paths.into_iter().map(Into::into).collect();
        self
    }

    /// Cuts the batch into `count` parts, which need not divide it.
    #[must_use]
    pub fn microbatches(mut self, count: usize) -> Self {
        self.settings.microbatches = count;
        self
    }

    /// Orders the work by `schedule`: your own, or one from [`meshloom_pipeline::schedule_named`].
    #[must_use]
    pub fn schedule(mut self, schedule: Arc<dyn Schedule>) -> Self {
        self.settings.schedule = schedule;
        self
    }

    /// [`value_and_grad_batched`], pipelined. `loss` gives a sum over the rows and a weight.
    #[track_caller]
    pub fn value_and_grad<M: Tree, B: Tree>(
        &self,
        model: &M,
        batch: &B,
        loss: impl FnOnce(&M, &B) -> (Tensor, Tensor),
    ) -> (Tensor, M) {
        self.noted(value_and_grad_batched(model, batch, loss))
    }

    /// [`value_and_grad_batched_with`], pipelined. `loss` also gives further sums, such as the number
    /// of right predictions.
    #[track_caller]
    pub fn value_and_grad_with<M: Tree, B: Tree, A: Tree>(
        &self,
        model: &M,
        batch: &B,
        loss: impl FnOnce(&M, &B) -> ((Tensor, Tensor), A),
    ) -> ((Tensor, A), M) {
        self.noted(value_and_grad_batched_with(model, batch, loss))
    }

    /// [`forward_batched`], pipelined.
    #[track_caller]
    pub fn forward<M: Tree, B: Tree, R: Tree>(
        &self,
        model: &M,
        batch: &B,
        forward: impl FnOnce(&M, &B) -> R,
    ) -> R {
        self.noted(forward_batched(model, batch, forward))
    }

    /// The mesh and the settings for a function whose marks are on `marked`.
    pub(crate) fn settings(self, marked: Option<Mesh>) -> Result<(Mesh, Pipelining)> {
        if marked.is_some_and(|marked| marked.devices() != self.mesh.devices()) {
            let problem = "the function's marks must be on the pipeline's whole mesh".into();
            return Err(Error::Invalid { place: self.place, problem });
        }
        Ok((self.mesh, self.settings))
    }

    #[track_caller]
    fn noted<R: Tree>(&self, results: R) -> R {
        let uses = USED.with_borrow_mut(|used| {
            let used = used.as_mut()?;
            used.push(self.clone());
            Some(used.len())
        });
        let failed = match uses {
            Some(1) => return results,
            None if Runtime::current_debugging().eager => return results,
            None => Tensor::invalid("a pipeline runs only inside a compiled function"),
            Some(_) => Tensor::invalid("a compiled function can run one pipeline, once"),
        };
        results.map(|_| failed.clone())
    }
}

/// Runs a function that is being captured, and also gives the pipeline that it used.
pub(crate) fn noting<R>(function: impl FnOnce() -> R) -> (R, Option<Pipeline>) {
    struct Restore(Option<Vec<Pipeline>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            USED.set(self.0.take());
        }
    }
    let _restore = Restore(USED.replace(Some(Vec::new())));
    (function(), USED.take().and_then(|mut used| used.pop()))
}
