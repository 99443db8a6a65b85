//! Computes lazy storages, and reads values.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use meshloom::compiler::Computation;
use meshloom::ir::{Literal, Op};
use meshloom::runtime::Array;
use meshloom::sharding::Constraint;
use meshloom::tensor::frontend::{self, Recording};
use meshloom::{Runtime, Tensor};

use crate::error::Result;
use crate::passes::PARAMETER_PREFIX;
use crate::programs::Occasion;
use crate::session::Session;
use crate::storage::{Home, Storage};

const TRANSIENT: &str = "a pipeline does not keep its activations, such as the logits, past the step; \
    read this one before `optimizer.step()`, or compute what you need from it before then";

/// A tensor in one of Python's reference cycles stays alive until the next collection, and would be an
/// output of the step. The step's program would then depend on when the collector last ran. So before a
/// training step is compiled, the launch fails once, and its caller collects and tries again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Garbage {
    Unchecked,
    Suspected,
    Collected,
}

/// A program that is not compiled yet.
struct Job {
    computation: Computation,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

impl Session {
    /// Computes every lazy tensor that Python still holds: one program for each set of devices.
    pub(crate) fn sync(&mut self, cause: &str) -> Result<()> {
        self.refuse_in_capture()?;
        self.restart_tape();
        let groups = self.lazy_groups();
        let jobs: Vec<_> = groups.iter().map(|group| self.job_for(group)).collect();
        let is_new = |job: &Job| self.programs.is_new_training_step(&job.computation);
        if self.garbage == Garbage::Unchecked && jobs.iter().flatten().any(is_new) {
            self.garbage = Garbage::Suspected;
            return Err("Python's garbage must be collected first".into());
        }

        self.is_due = false;
        self.first_layer = None;
        self.pipelined.clear();
        for storage in std::mem::take(&mut self.lazy).iter().filter_map(Weak::upgrade) {
            let mut contents = storage.lock();
            contents.is_listed = false;
            if contents.is_transient && frontend::is_lazy(&contents.base.value) {
                contents.base.value = Tensor::invalid(TRANSIENT);
            }
        }
        // One group's failure does not hold up the others.
        let mut outcome = Ok(());
        for (group, job) in groups.iter().zip(jobs) {
            outcome = outcome.and(self.compute(group, job, cause));
        }
        outcome
    }

    /// What a sync would compile for the largest group, if anything.
    pub(crate) fn next_computation(&self) -> Result<Option<Computation>> {
        let largest = self.lazy_groups().into_iter().max_by_key(Vec::len);
        largest.map(|group| Ok(self.job_for(&group)?.computation)).transpose()
    }

    /// The storage's value on its devices, or as data that no device has yet.
    pub(crate) fn computed(&mut self, storage: &Arc<Storage>, cause: &str) -> Result<Tensor> {
        self.refuse_in_capture()?;
        let value = [storage.value()];
        value[0].check()?;
        if !frontend::is_lazy(&value[0]) {
            return Ok(storage.value());
        }
        self.programs.note_read(cause, &self.line);
        let recording = Recording::new(&value, None, |x| self.tape.is_stand_in(x))?;
        let is_in_pipeline = self.tape.batch.as_ref().is_some_and(|batch| batch.is_open());
        if is_in_pipeline || recording.leaves().iter().any(|leaf| self.tape.is_stand_in(leaf)) {
            // The backward pass will need these ops, so they stay recorded and run again then.
            drop(recording);
            let job = self.job(value.into(), &[], storage.lock().home.clone())?;
            let arrays = self.run(job, cause, |_| {})?;
            return Ok(arrays[0].clone().into());
        }

        if self.is_due && self.tape.leaves.is_empty() {
            drop((recording, value));
            storage.lock().is_transient = false;
            self.list_if_lazy(storage);
            self.sync(cause)?;
        } else {
            let mut needed: Vec<_> = self.lazy.iter().filter_map(Weak::upgrade).collect();
            needed
                .retain(|other| !Arc::ptr_eq(other, storage) && recording.computes(&other.value()));
            needed.push(storage.clone());
            drop((recording, value));
            self.compute(&needed, self.job_for(&needed), cause)?;
        }
        Ok(storage.value())
    }

    /// The storage's whole value on the host.
    pub(crate) fn read(&mut self, storage: &Arc<Storage>, cause: &str) -> Result<Literal> {
        let value = self.computed(storage, cause)?;
        // What one stage holds must also reach the processes of the other stages.
        let home_size = storage.lock().home.as_ref().map_or(1, |home| home.mesh.size());
        let is_on_a_part = value.placement().is_some_and(|at| at.mesh().size() < home_size);
        Ok(if is_on_a_part { value.gather() } else { value.to_literal() }?)
    }

    fn refuse_in_capture(&self) -> Result<()> {
        match self.capture {
            Some(_) => Err(format!("it reads a value at {}", self.line).into()),
            None => Ok(()),
        }
    }

    /// The lazy storages, by the devices of their homes. Those without one join the first group.
    fn lazy_groups(&self) -> Vec<Vec<Arc<Storage>>> {
        let mut meshes = Vec::new();
        let mut groups: Vec<Vec<_>> = Vec::new();
        for storage in self.lazy.iter().filter_map(Weak::upgrade) {
            let contents = storage.lock();
            if !frontend::is_lazy(&contents.base.value) || contents.is_transient {
                continue;
            }
            let mut group = 0;
            if let Some(home) = &contents.home {
                let known = meshes.iter().position(|devices| devices == home.mesh.devices());
                group = known.unwrap_or(meshes.len());
                if known.is_none() {
                    meshes.push(home.mesh.devices().to_vec());
                }
            }
            drop(contents);
            groups.resize(groups.len().max(group + 1), Vec::new());
            groups[group].push(storage);
        }
        groups
    }

    /// Runs one program for `storages`. If it cannot be compiled, updates in place are undone.
    fn compute(&mut self, storages: &[Arc<Storage>], job: Result<Job>, cause: &str) -> Result<()> {
        self.first_layer = None;
        let mut computed = Vec::new();
        let outcome = job.and_then(|job| {
            self.run(job, cause, |outputs| {
                // Nothing may hold the old state any more, or the backend would have to copy it.
                let gone = frontend::donated();
                for output in &outputs {
                    frontend::redirect(output, &gone);
                }
                for storage in storages {
                    storage.lock().previous = None;
                }
                computed = outputs;
            })
        });
        if outcome.is_err() {
            for storage in storages {
                let mut contents = storage.lock();
                if let Some(previous) = contents.previous.take() {
                    contents.base.value = previous;
                }
            }
        }
        for (output, array) in computed.iter().zip(outcome?) {
            frontend::redirect(output, &array.into());
        }
        Ok(())
    }

    fn job_for(&self, storages: &[Arc<Storage>]) -> Result<Job> {
        let mut outputs = Vec::new();
        let mut replaced = Vec::new();
        let mut seen = HashSet::new();
        let mut home = None;
        for storage in storages {
            let mut contents = storage.lock();
            home = Home::prevailing(home, contents.home.clone());
            // A value that replaces another gets that one's layout, and any other gets its mark.
            if let (None, Some(mark)) = (&contents.previous, &contents.mark)
                && contents.marked_at != contents.writes
            {
                contents.base.value = mark.apply(&contents.base.value)?;
                contents.marked_at = contents.writes;
            }
            let value = &contents.base.value;
            if frontend::is_lazy(value) && seen.insert(frontend::identity(value)) {
                outputs.push(value.clone());
                replaced.push(contents.previous.clone());
            }
        }
        self.job(outputs, &replaced, home)
    }

    /// The program for `outputs`. Each of them takes the place of the tensor in `replaced`, if any.
    fn job(
        &self,
        outputs: Vec<Tensor>,
        replaced: &[Option<Tensor>],
        home: Option<Arc<Home>>,
    ) -> Result<Job> {
        let recording = Recording::new(&outputs, None, |_| false)?;
        let inputs = recording.leaves().to_vec();
        let graph = recording.graph(&inputs, &outputs)?;
        let is_pipelined = graph.nodes().iter().any(|node| matches!(node.op, Op::Batched { .. }));

        let mut options = self.options.clone();
        let mut mesh = recording.mesh()?;
        if let Some(home) = home {
            options.auto |= home.is_auto;
            // Even without stages, this says where the tensors of a stage lie on the whole mesh.
            options.pipeline = home.pipelining.clone().unwrap_or_default();
            if mesh.as_ref().is_none_or(|marked| marked.devices() == home.mesh.devices()) {
                mesh = Some(home.mesh.clone());
            }
        }
        let mut computation =
            frontend::computation(graph, &Vec::from_iter(&inputs), mesh, options)?;
        if !is_pipelined {
            keep_on_stages(&mut computation, &inputs);
        }

        let mut places: HashMap<_, _> = inputs.iter().map(frontend::identity).zip(0..).collect();
        let mut names = vec![None; inputs.len()];
        for storage in self.parameters.iter().filter_map(Weak::upgrade) {
            let contents = storage.lock();
            let data = contents.previous.as_ref().unwrap_or(&contents.base.value);
            if let (Some(name), Some(&input)) =
                (&contents.name, places.get(&frontend::identity(data)))
            {
                names[input] = Some(format!("{PARAMETER_PREFIX}{name}"));
            }
        }
        for (output, old) in replaced.iter().enumerate() {
            if let Some(old) = old
                && old.ty() == outputs[output].ty()
                && let Some(input) = places.remove(&frontend::identity(old))
            {
                names[input].get_or_insert_with(|| format!("state.{input}"));
                computation.aliases.push((input, output));
            }
        }
        for (input, name) in names.into_iter().enumerate() {
            // Data that nobody has placed goes where its readers want it.
            if name.is_none() && inputs[input].placement().is_none() {
                computation.inputs[input] = Constraint::open(inputs[input].rank());
            }
            computation.names[input] = name.unwrap_or_else(|| format!("input.{input}"));
        }
        Ok(Job { computation, inputs, outputs })
    }

    /// Compiles and launches `job`. `before_launch` gets its outputs once nothing can be refused any more.
    fn run(
        &mut self,
        job: Job,
        cause: &str,
        before_launch: impl FnOnce(Vec<Tensor>),
    ) -> Result<Vec<Array>> {
        let Job { computation, inputs, outputs } = job;
        let occasion = Occasion { cause, line: &self.line };
        let runtime: &Runtime = &self.runtime;
        let executable = self.programs.get(runtime, computation, &inputs, occasion)?;
        let mut arrays = Vec::new();
        for (input, placement) in inputs.into_iter().zip(executable.input_placements()) {
            arrays.push(frontend::bind(&input, runtime, placement)?);
        }
        before_launch(outputs);
        Ok(runtime.run(&executable, arrays)?)
    }
}

/// For a program without a pipeline's batch, such as an update after a read: what a stage holds is
/// worked on there.
fn keep_on_stages(computation: &mut Computation, inputs: &[Tensor]) {
    let Computation { options, mesh, graph, .. } = computation;
    let stages = std::mem::take(&mut options.pipeline);
    let rank_of = |input: &Tensor| stages.rank_of(&input.placement()?, mesh);
    let input_ranks: Vec<_> = inputs.iter().map(rank_of).collect();
    // A model that is called without its pipeline needs all weights in one place, and so runs on the
    // whole mesh. It shows by its products.
    if input_ranks.iter().any(Option::is_some) && graph.flops() == 0.0 {
        options.pipeline.axis = stages.axis;
        options.pipeline.input_ranks = input_ranks;
        options.auto = false;
    }
}
