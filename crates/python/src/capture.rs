//! Turns a Python function into one op, so that later calls take no Python time.
//!
//! The function runs once on stand-ins, through the same kernels as ever. What it recorded becomes a
//! graph, which an [`Operator`] inlines. This is all that `torch.compile` needs.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use meshloom::ir::Graph;
use meshloom::tensor::frontend::{self, Moment, Recording};
use meshloom::{Key, Mesh, Tensor, Tree};

use crate::error::Result;
use crate::geometry::Geometry;
use crate::lower::{Call, Kind, Operator, Output, Randomness};
use crate::session::{Session, Tape};
use crate::storage::{Base, Flow, Home, Operand, Storage, View, stand_in_for};

/// A capture in progress.
pub(crate) struct Capture {
    start: Moment,
    inputs: Vec<Tensor>,
    /// Every draw derives from this, which each call of the captured op replaces.
    key: Key,
    calls: u32,
    /// The tape that the capture interrupts.
    outer: Tape,
    /// The lazy storages from before it. Those of the capture must never be computed.
    outer_lazy: Vec<Weak<Storage>>,
}

impl Capture {
    pub(crate) fn next_randomness(&mut self) -> Randomness {
        self.calls += 1;
        Randomness::Derived { key: self.key.clone(), index: self.calls }
    }
}

/// A captured function.
struct Captured {
    /// It takes the function's inputs, the words of a key, and `constants`.
    graph: Graph,
    constants: Vec<Tensor>,
    mesh: Option<Mesh>,
    results: Vec<ResultLayout>,
}

struct ResultLayout {
    order: Vec<usize>,
    has_gradient: bool,
    home: Option<Arc<Home>>,
}

impl Session {
    /// Starts a capture, and gives a stand-in for each of `inputs`. A gradient flows into those that
    /// are not [stopped](Flow::Stopped).
    pub(crate) fn begin_capture(&mut self, inputs: &[View]) -> Result<Vec<View>> {
        if self.capture.is_some() {
            return Err("another function is being captured".into());
        }
        let mut values = Vec::new();
        for view in inputs {
            let base = view.storage.lock().base.clone();
            let geometry = view.geometry.clone();
            let operand = Operand { base, geometry, dtype: view.dtype, is_range: false };
            values.push(stand_in_for(&operand.read()?)?);
        }
        let key = Key::new(0);
        let outer_lazy = std::mem::take(&mut self.lazy);
        let mut stand_ins = Vec::new();
        for (view, value) in inputs.iter().zip(&values) {
            let geometry = Geometry::in_order(value.shape(), &view.geometry.order());
            let base = Base { value: value.clone(), geometry: geometry.clone() };
            let stand_in = self.store(base, geometry);
            stand_in.storage.lock().is_tracked = view.flow != Flow::Stopped;
            stand_ins.push(stand_in);
        }
        let outer = std::mem::replace(&mut self.tape, Tape::new());
        self.capture = Some(Capture {
            start: Moment::now(),
            inputs: values,
            key,
            calls: 0,
            outer,
            outer_lazy,
        });
        Ok(stand_ins)
    }

    /// Ends the capture with nothing to show for it.
    pub(crate) fn abandon_capture(&mut self) {
        if let Some(capture) = self.capture.take() {
            self.tape = capture.outer;
            self.lazy = capture.outer_lazy;
        }
    }

    /// Ends the capture. The op takes the inputs as the list `inputs`, and gives `outputs`.
    pub(crate) fn end_capture(&mut self, outputs: &[View]) -> Result<Operator> {
        let mut values = Vec::new();
        let mut results = Vec::new();
        for view in outputs {
            values.push(self.operand(view)?.read()?);
            results.push(ResultLayout {
                order: view.geometry.order(),
                has_gradient: Self::flows(view),
                home: view.storage.lock().home.clone(),
            });
        }
        let capture = self.capture.take().ok_or("no function is being captured")?;
        self.lazy = capture.outer_lazy;
        if outputs.iter().any(Self::is_stale) {
            self.obstruct("an activation that its ops do not explain");
        }
        if let Some(obstacle) = std::mem::replace(&mut self.tape, capture.outer).obstacle {
            return Err(format!("it has {obstacle}").into());
        }

        let recording = Recording::new(&values, Some(capture.start), |_| false)?;
        let mut inputs = capture.inputs;
        inputs.extend(capture.key.tensors().into_iter().cloned());
        let known: HashSet<_> = inputs.iter().map(frontend::identity).collect();
        let mut constants = recording.leaves().to_vec();
        constants.retain(|leaf| !known.contains(&frontend::identity(leaf)));
        inputs.extend(constants.iter().cloned());
        let graph = meshloom::ir::prune(&recording.graph(&inputs, &values)?)?;
        let captured = Captured { graph, constants, mesh: recording.mesh()?, results };
        let arguments = vec!["inputs".into()];
        Ok(Operator::new("a compiled region", arguments, Kind::Layer, move |call| {
            captured.inline(call)
        }))
    }
}

impl Captured {
    fn inline(&self, call: &Call) -> Result<Vec<Output>> {
        let inputs = call.operands("inputs")?.into_iter().map(Operand::read);
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let key = call.key();
        let operands: Vec<_> = inputs.iter().chain(key.tensors()).chain(&self.constants).collect();
        let values = frontend::op("a compiled region", &operands, self.mesh.clone(), |b, x| {
            Ok(b.inline(&self.graph, x))
        })?;
        let mut outputs = Vec::new();
        for (value, layout) in values.into_iter().zip(&self.results) {
            let mut output = Output::in_order(value, &layout.order);
            output.has_gradient = layout.has_gradient;
            output.home.clone_from(&layout.home);
            outputs.push(output);
        }
        Ok(outputs)
    }
}
