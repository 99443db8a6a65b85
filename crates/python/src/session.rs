//! The state between calls, and the recording of ops and writes.
//!
//! # Who differentiates
//!
//! The *tape* is all that was recorded since the last backward pass or launch. Meshloom differentiates a
//! loss that lies wholly on the tape. Otherwise PyTorch's own engine runs the backward pass on the lazy
//! tensors. That gives the same gradients, but leaves no forward pass to cut into stages.
//!
//! An activation that is not on the tape, because it is older or came from the host, is *stale*. So is
//! all that is computed from it, and a stale loss goes to the engine. Anything else that the tape cannot
//! show, such as a hook, is noted as an *obstacle*.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use meshloom::compiler::CompileOptions;
use meshloom::ir::{DType, Source};
use meshloom::tensor::frontend::{self, Moment};
use meshloom::{Runtime, Tensor};

use crate::backward::Batch;
use crate::capture::Capture;
use crate::error::Result;
use crate::geometry::Geometry;
use crate::launch::Garbage;
use crate::lower::{Argument, Call, Kind, Operator, Output, Randomness, Scalars};
use crate::programs::Programs;
use crate::storage::{Base, Flow, Home, Mark, Operand, Storage, View, stand_in_for};

pub(crate) struct Session {
    pub(crate) runtime: Runtime,
    pub(crate) options: CompileOptions,
    pub(crate) programs: Programs,
    /// The user's line that is running.
    pub(crate) line: Source,
    /// The storages that have been given lazy values since the last launch.
    pub(crate) lazy: Vec<Weak<Storage>>,
    /// The storages that have names.
    pub(crate) parameters: Vec<Weak<Storage>>,
    /// Keeps those alive from a pipeline's call to its launch, which finds the cuts by their names.
    pub(crate) pipelined: Vec<Arc<Storage>>,
    pub(crate) tape: Tape,
    pub(crate) capture: Option<Capture>,
    /// Whether a step is complete but for its launch, which the next forward pass then causes.
    pub(crate) is_due: bool,
    /// Whether the latest pass was a backward one, so that the ops are an optimizer's.
    pub(crate) is_updating: bool,
    /// Whether PyTorch's engine is running a backward pass.
    pub(crate) is_in_engine: bool,
    /// Without gradients, a layer that is first to run and then runs again starts the next batch.
    pub(crate) first_layer: Option<LayerUse>,
    pub(crate) garbage: Garbage,
    scalars: Scalars,
}

pub(crate) struct Tape {
    pub(crate) start: Moment,
    /// The leaves that have stand-ins, and the identities of those.
    pub(crate) leaves: Vec<Weak<Storage>>,
    pub(crate) stand_ins: HashSet<Moment>,
    /// Why Meshloom cannot differentiate it.
    pub(crate) obstacle: Option<String>,
    /// The batch, once a pipeline has been called.
    pub(crate) batch: Option<Batch>,
}

#[derive(PartialEq)]
pub(crate) struct LayerUse {
    parameter: Arc<str>,
    line: Source,
}

impl Tape {
    pub(crate) fn new() -> Self {
        Self {
            start: Moment::now(),
            leaves: Vec::new(),
            stand_ins: HashSet::new(),
            obstacle: None,
            batch: None,
        }
    }

    pub(crate) fn is_stand_in(&self, tensor: &Tensor) -> bool {
        self.stand_ins.contains(&frontend::identity(tensor))
    }
}

impl Session {
    pub(crate) fn new(runtime: Runtime) -> Self {
        Self {
            programs: Programs::new(runtime.settings().recheck_threshold),
            runtime,
            options: CompileOptions::default(),
            line: Source::default(),
            lazy: Vec::new(),
            parameters: Vec::new(),
            pipelined: Vec::new(),
            tape: Tape::new(),
            capture: None,
            is_due: false,
            is_updating: false,
            is_in_engine: false,
            first_layer: None,
            garbage: Garbage::Unchecked,
            scalars: Scalars::default(),
        }
    }

    /// Starts an op that the user's code called at `line`.
    pub(crate) fn begin_op(&mut self, line: Source) {
        self.line = line;
        self.scalars = Scalars::default();
    }

    /// Notes an op that is about to read `views`. Says whether it starts a forward pass, before which
    /// the previous step must be launched.
    pub(crate) fn must_launch_before(&mut self, kind: Kind, views: &[&View]) -> bool {
        if self.capture.is_some() || kind == Kind::Creation {
            return false;
        }
        let trains = views.iter().any(|view| view.flow == Flow::Leaf);
        // An optimizer reads parameters too, but not in a layer.
        let parameter = match kind {
            Kind::Layer => views.iter().find_map(|view| view.storage.lock().name.clone()),
            _ => None,
        };
        if self.is_in_engine || (!trains && parameter.is_none()) {
            return false;
        }
        self.is_updating = false;
        let mut is_next_batch = false;
        if let Some(parameter) = parameter
            && !trains
            && self.tape.leaves.is_empty()
            && self.tape.batch.is_none()
        {
            let layer = LayerUse { parameter, line: self.line.clone() };
            is_next_batch = self.first_layer.as_ref() == Some(&layer);
            self.first_layer.get_or_insert(layer);
        }
        self.is_due || is_next_batch
    }

    /// Notes that Meshloom cannot differentiate the tape, because of `what` at the current line.
    pub(crate) fn obstruct(&mut self, what: &str) {
        self.tape.obstacle.get_or_insert_with(|| format!("{what} at {}", self.line));
    }

    /// Starts a new tape. What is lazy stays so, but is now constant to Meshloom's differentiation.
    pub(crate) fn restart_tape(&mut self) {
        let old = std::mem::replace(&mut self.tape, Tape::new());
        for storage in self.lazy.iter().chain(&old.leaves).filter_map(Weak::upgrade) {
            let mut contents = storage.lock();
            contents.is_tracked = false;
            contents.stand_in = None;
        }
    }

    /// Whether a gradient flows into `view` through the tape.
    pub(crate) fn flows(view: &View) -> bool {
        match view.flow {
            Flow::Stopped => false,
            Flow::Leaf => true,
            Flow::Inner | Flow::AsTracked => view.storage.lock().is_tracked,
        }
    }

    pub(crate) fn is_stale(view: &View) -> bool {
        view.flow == Flow::Inner && !view.storage.lock().is_tracked
    }

    /// What an op reads of `view`: a leaf's stand-in if a gradient flows, and else a value that stops it.
    pub(crate) fn operand(&mut self, view: &View) -> Result<Operand> {
        let mut contents = view.storage.lock();
        let mut base = contents.base.clone();
        base.value.check()?;
        // A parameter that has never been computed is no input of the program, and so has no name in it.
        if let Some(name) = &contents.name
            && frontend::is_lazy(&base.value)
            && !self.is_updating
            && !contents.is_tracked
        {
            base.value = meshloom::scope(name, || base.value.stop_gradient());
        }
        match (view.flow, contents.is_tracked) {
            (Flow::Stopped, true) => base.value = base.value.stop_gradient(),
            (Flow::Leaf, false) => {
                if contents.stand_in.is_none() {
                    let stand_in = stand_in_for(&base.value)?;
                    self.tape.stand_ins.insert(frontend::identity(&stand_in));
                    self.tape.leaves.push(Arc::downgrade(&view.storage));
                    contents.stand_in = Some(stand_in);
                }
                base.value = contents.stand_in.clone().unwrap_or(base.value);
            }
            // The inputs of a capture are leaves to PyTorch only.
            (Flow::Leaf, true) if self.capture.is_none() => {
                self.obstruct("a leaf that was detached from an activation");
            }
            _ => {}
        }
        let is_range = contents.is_range;
        Ok(Operand { base, geometry: view.geometry.clone(), dtype: view.dtype, is_range })
    }

    /// Reads an op's operands.
    pub(crate) fn prepare(
        &mut self,
        operator: &Operator,
        arguments: &[Argument<View>],
        default_dtype: DType,
        seed: u64,
    ) -> Result<Call> {
        let mut views = Vec::new();
        for argument in arguments {
            argument.collect_tensors(&mut views);
        }
        let is_stale = views.into_iter().any(Self::is_stale);
        let mut operands = Vec::new();
        for argument in arguments {
            operands.push(argument.try_map(&mut |view| match operator.kind {
                Kind::Creation => Ok(Operand {
                    base: view.storage.lock().base.clone(),
                    geometry: view.geometry.clone(),
                    dtype: view.dtype,
                    is_range: false,
                }),
                _ if is_stale => self.operand(&view.stopped()),
                _ => self.operand(view),
            })?);
        }
        let randomness = match &mut self.capture {
            Some(capture) => capture.next_randomness(),
            None => Randomness::Seed(seed),
        };
        Ok(Call {
            operator: operator.clone(),
            arguments: operands,
            default_dtype,
            randomness,
            is_updating: self.is_updating && self.capture.is_none(),
            scalars: self.capture.is_none().then(|| self.scalars.clone()),
        })
    }

    /// Gives each of an op's `outputs` a storage. `views` are its operands.
    pub(crate) fn store_results(
        &mut self,
        kind: Kind,
        views: &[&View],
        outputs: Vec<Output>,
    ) -> Result<Vec<View>> {
        let reads = if kind == Kind::Creation { &[] } else { views };
        let is_stale = reads.iter().any(|view| Self::is_stale(view));
        let flows = !is_stale && reads.iter().any(|view| Self::flows(view));
        let homes = views.iter().map(|view| view.storage.lock().home.clone());
        let home = homes.fold(None, Home::prevailing);
        let mut results = Vec::new();
        for output in outputs {
            let mut view = self.store(output.base, output.geometry);
            if is_stale {
                view.flow = Flow::Inner;
            }
            let mut contents = view.storage.lock();
            contents.is_tracked = flows && output.has_gradient && view.dtype.is_float();
            contents.is_range = output.is_range;
            contents.home = Home::prevailing(home.clone(), output.home);
            drop(contents);
            if let (Kind::Creation, [like]) = (kind, views)
                && self.is_updating
            {
                self.mark_as_state_of(&view, like)?;
            }
            results.push(view);
        }
        Ok(results)
    }

    /// Lays out an optimizer's state for the parameter `like`, if it has that one's shape.
    pub(crate) fn mark_as_state_of(&mut self, view: &View, like: &View) -> Result<()> {
        let contents = like.storage.lock();
        let mark = contents.state_mark.clone().or(contents.mark.clone());
        let has_its_shape = view.geometry.shape == contents.base.geometry.shape;
        drop(contents);
        match mark {
            Some(mark) if has_its_shape => self.mark(view, mark),
            _ => Ok(()),
        }
    }

    /// A new storage, and a view of it.
    pub(crate) fn store(&mut self, base: Base, geometry: Geometry) -> View {
        let dtype = base.value.dtype();
        let storage = Storage::new(base);
        self.list_if_lazy(&storage);
        View { storage, geometry, dtype, flow: Flow::AsTracked }
    }

    /// A new storage with the elements of `view`, through which a gradient flows if it does into that.
    pub(crate) fn copy_of(&mut self, view: &View) -> Result<View> {
        let value = self.operand(view)?.read()?;
        let mut output = Output::in_order(value, &view.geometry.order());
        output.is_range = view.storage.lock().is_range && view.geometry.is_dense();
        Ok(self.store_results(Kind::Plain, &[view], vec![output])?.remove(0))
    }

    /// Copies `source` into `target`, converted and broadcast.
    pub(crate) fn write(&mut self, target: &View, source: &View) -> Result<()> {
        let operand = self.operand(source)?;
        let shape = &target.geometry.shape;
        let Some(expanded) = operand.geometry.expanded(shape) else {
            let given = operand.shape();
            return Err(format!("the shape {given:?} cannot be written to {shape:?}").into());
        };
        if target.geometry.elements() == 0 {
            return Ok(());
        }
        let mut new = operand.read_as(&expanded)?;
        if new.dtype() != target.dtype {
            new = new.cast(target.dtype);
        }
        let flows = Self::flows(source) && target.dtype.is_float();
        let is_stale = Self::is_stale(source) || Self::is_stale(target);
        let source_home = source.storage.lock().home.clone();

        let mut contents = target.storage.lock();
        if contents.stand_in.is_some() || (contents.is_tracked && target.flow == Flow::Stopped) {
            self.obstruct("a change in place that autograd does not see");
        }
        let mut value = contents.base.written(&target.geometry, &new)?;
        let old = contents.base.value.clone();
        if !frontend::is_lazy(&value) {
            contents.previous = None;
            if let Some(mark) = &contents.mark {
                value = mark.apply(&value)?;
            }
        } else if !frontend::is_lazy(&old) {
            contents.previous = Some(old);
            // An update by hand, after the backward pass was launched.
            self.is_due |=
                contents.name.is_some() && (self.is_updating || contents.stand_in.is_some());
        }
        contents.base.value = value;
        contents.is_tracked |= flows;
        contents.is_range = false;
        contents.writes += 1;
        contents.home = Home::prevailing(contents.home.take(), source_home);
        drop(contents);
        if is_stale {
            Self::untrack(&target.storage);
        }
        self.list_if_lazy(&target.storage);
        Ok(())
    }

    /// Makes a storage constant to differentiation.
    pub(crate) fn untrack(storage: &Storage) {
        let mut contents = storage.lock();
        if std::mem::take(&mut contents.is_tracked) {
            contents.base.value = contents.base.value.stop_gradient();
        }
    }

    /// Splits the tensor as `mark` says, in place.
    pub(crate) fn mark(&mut self, view: &View, mark: Mark) -> Result<()> {
        let mut contents = view.storage.lock();
        let base = contents.base.clone();
        let is_base = view.geometry.is_same(&base.geometry);
        if is_base && contents.mark.as_ref() == Some(&mark) {
            return Ok(());
        }
        let geometry = view.geometry.clone();
        let operand = Operand { base, geometry, dtype: view.dtype, is_range: false };
        let marked = mark.apply(&operand.read()?)?;
        let covers_all = view.geometry.is_dense()
            && view.geometry.elements() == operand.base.geometry.elements()
            && view.dtype == operand.base.value.dtype();
        // A leaf's gradient must keep the shape that its stand-in has.
        if is_base || (covers_all && contents.stand_in.is_none()) {
            contents.base = Base { value: marked, geometry: view.geometry.clone() };
            contents.mark = Some(mark.clone());
            contents.marked_at = contents.writes;
            contents.previous = None;
        } else {
            contents.base.value = operand.base.written(&view.geometry, &marked)?;
        }
        let stays = |home: &Arc<Home>| home.mesh.devices() == mark.mesh.devices();
        if !contents.home.as_ref().is_some_and(stays) {
            let home = Home { mesh: mark.mesh, is_auto: false, pipelining: None };
            contents.home = Some(Arc::new(home));
        }
        drop(contents);
        self.list_if_lazy(&view.storage);
        Ok(())
    }

    /// Gives a parameter the path by which cuts, plans and messages know it.
    pub(crate) fn name(&mut self, storage: &Arc<Storage>, name: &str) {
        if storage.lock().name.replace(name.into()).is_none() {
            push_weak(&mut self.parameters, storage);
        }
    }

    pub(crate) fn list_if_lazy(&mut self, storage: &Arc<Storage>) {
        let mut contents = storage.lock();
        if frontend::is_lazy(&contents.base.value) && !contents.is_listed {
            contents.is_listed = true;
            push_weak(&mut self.lazy, storage);
        }
    }
}

/// Adds to a list, and sweeps out the dead whenever it would have to grow.
fn push_weak(list: &mut Vec<Weak<Storage>>, storage: &Arc<Storage>) {
    if list.len() == list.capacity() {
        list.retain(|entry| entry.strong_count() > 0);
        list.reserve(list.len());
    }
    list.push(Arc::downgrade(storage));
}
