//! Computing lazy tensors, and reading them.

use std::sync::Weak;

use meshloom_ir::{Element, Literal};
use meshloom_runtime::{Array, CompileOptions, Runtime, Shard};

use crate::flatten::Ancestry;
use crate::tensor::State;
use crate::{Error, Result, Tensor, frontend, trace};

/// Reading values. Inside a compiled function, each of these is a graph break.
impl Tensor {
    /// The tensor on its devices. The program that computes it may still be running.
    #[track_caller]
    pub fn array(&self) -> Result<Array> {
        let tensor = self.readable()?;
        let runtime = Runtime::current()?;
        let home = || meshloom_sharding::Placement::replicated(runtime.home(), self.rank());
        frontend::bind(&tensor, &runtime, &tensor.placement().unwrap_or_else(home))
    }

    /// The whole tensor on the host.
    #[track_caller]
    pub fn to_literal(&self) -> Result<Literal> {
        let tensor = self.readable()?;
        let state = tensor.state().clone();
        // Looking at data that no device has yet does not decide where it will live.
        let State::Deferred { source, .. } = state else { return Ok(tensor.held()?.to_literal()?) };
        let mut data = Literal::try_zeros(self.ty().clone())?;
        if self.ty().elements() > 0 {
            source.read(
                &Vec::from_iter(self.shape().iter().map(|&size| 0..size)),
                data.bytes_mut(),
            )?;
        }
        Ok(data)
    }

    /// Like [`to_literal`](Self::to_literal), also for a tensor on only some processes' devices,
    /// such as a pipeline stage's. All processes must call it.
    #[track_caller]
    pub fn gather(&self) -> Result<Literal> {
        Ok(self.array()?.gather(&Runtime::current()?)?)
    }

    /// The elements in row-major order, which must be of type `T`.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        match self.to_literal()?.values() {
            Some(values) => Ok(values.to_vec()),
            None => Err(Error::invalid(format!("cannot read {} as {}", self.ty(), T::DTYPE))),
        }
    }

    /// The only element, which must be of type `T`.
    #[track_caller]
    pub fn item<T: Element>(&self) -> Result<T> {
        if self.ty().elements() != 1 {
            return Err(Error::invalid(format!("{} is not a single element", self.ty())));
        }
        Ok(self.to_vec()?[0])
    }

    /// Each local device's part with its indices, sorted by device.
    #[track_caller]
    pub fn local_shards(&self) -> Result<Vec<Shard>> {
        Ok(self.array()?.local_shards()?)
    }

    /// A tensor of the same value that is not lazy. While a function is being traced, this one
    /// stays as it is, because the trace still needs its ops.
    #[track_caller]
    fn readable(&self) -> Result<Self> {
        self.check()?;
        let this = std::slice::from_ref(self);
        if !trace::is_tracing() {
            return all(this).map(|()| self.clone());
        }
        if matches!(*self.state(), State::Ready { .. } | State::Deferred { .. }) {
            return Ok(self.clone());
        }
        trace::note_read()?;
        Ok(run(&Ancestry::of(this, None)?, this)?.remove(0).into())
    }
}

/// Computes those of `tensors` that are lazy, in one program.
#[track_caller]
pub(crate) fn all(tensors: &[Tensor]) -> Result<()> {
    let is_lazy = |tensor: &Tensor| matches!(*tensor.state(), State::Pending { .. });
    tensors.iter().try_for_each(Tensor::check)?;
    if !tensors.iter().any(is_lazy) {
        return Ok(());
    }
    let mut ancestry = Ancestry::of(tensors, None)?;
    // What is marked for other devices is a program of its own, whose results then move.
    while let Some(stray) = ancestry.mesh().1.last() {
        let results = stray.results.get().into_iter().flatten().filter_map(Weak::upgrade);
        let results: Vec<_> = results.map(Tensor::of_cell).collect();
        drop(ancestry);
        all(&results)?;
        ancestry = Ancestry::of(tensors, None)?;
    }
    let outputs = ancestry.held_elsewhere();
    let ancestry = Ancestry::of(&outputs, None)?;
    for (tensor, array) in outputs.iter().zip(run(&ancestry, &outputs)?) {
        tensor.hold(array);
    }
    Ok(())
}

fn run(ancestry: &Ancestry, outputs: &[Tensor]) -> Result<Vec<Array>> {
    let runtime = Runtime::current()?;
    let inputs: Vec<_> = ancestry.leaves.iter().map(|leaf| (leaf.clone(), None)).collect();
    let graph = ancestry.graph(&inputs, outputs)?;
    let mesh = ancestry.only_mesh()?;
    let computation = frontend::computation(
        graph,
        &Vec::from_iter(&ancestry.leaves),
        mesh,
        CompileOptions::default(),
    )?;
    let executable = runtime.compile(computation)?;
    let wanted = ancestry.leaves.iter().zip(executable.input_placements());
    let arrays = wanted
        .map(|(leaf, placement)| frontend::bind(leaf, &runtime, placement))
        .collect::<Result<_>>()?;
    Ok(runtime.run(&executable, arrays)?)
}
