//! Puts ops that are already recorded into the region of another: a gradient, a pipeline's batch, or a
//! recomputation.
//!
//! Whatever else holds a value from inside the region, such as the logits, becomes a further output of
//! the new op and is redirected to it. So the forward pass exists once. Outputs that nothing needs by
//! the time of the launch are [dropped](crate::passes) again.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use meshloom::Tensor;
use meshloom::ir::{DType, Graph, Op};
use meshloom::tensor::frontend::{self, Moment, Recording};

use crate::error::Result;
use crate::lower::{Call, Output};
use crate::session::Session;
use crate::storage::{Base, Home, Operand, View, record, stand_in_for};

/// The rows that a pipeline was called on.
pub(crate) struct Batch {
    tensors: Vec<Tensor>,
    /// When the pipeline's forward pass ended, if it has.
    end: Option<Moment>,
}

impl Batch {
    pub(crate) fn is_open(&self) -> bool {
        self.end.is_none()
    }
}

/// An output of the forward pass, and the gradient that flows into it.
pub(crate) struct Root {
    pub(crate) output: View,
    pub(crate) cotangent: View,
}

/// The ops that become a region.
struct Region {
    recording: Recording,
    /// The given inputs, and then the other leaves.
    operands: Vec<Tensor>,
    /// The results that are held elsewhere.
    held: Vec<Tensor>,
}

impl Region {
    /// The ops behind `outputs` from `since` on, up to `inputs` and the tensors that are `is_leaf`.
    fn new(
        outputs: &[Tensor],
        since: Moment,
        inputs: Vec<Tensor>,
        is_leaf: impl Fn(&Tensor) -> bool,
    ) -> Result<Self> {
        let given: HashSet<_> = inputs.iter().map(frontend::identity).collect();
        let is_given = |tensor: &Tensor| given.contains(&frontend::identity(tensor));
        let recording = Recording::new(outputs, Some(since), |x| is_given(x) || is_leaf(x))?;
        let mut operands = inputs;
        operands.extend(recording.leaves().iter().filter(|leaf| !is_given(leaf)).cloned());
        let held = recording.held_results();
        Ok(Self { recording, operands, held })
    }

    /// The graph that gives `first`, and then the held results.
    fn graph(&self, first: &[Tensor]) -> Result<Graph> {
        Ok(self.recording.graph(&self.operands, &[first, &self.held].concat())?)
    }

    /// Records `op` with `body`. It gives `leading` results and then the held ones, which are
    /// redirected. Returns the results after those.
    fn enclose(self, op: Op, body: Graph, leading: usize) -> Result<Vec<Tensor>> {
        let operands: Vec<_> = self.operands.iter().collect();
        let mut results = frontend::op(&op.name(), &operands, self.recording.mesh()?, |b, x| {
            Ok(b.node(op.clone(), x, vec![Arc::new(body)]).into_vec())
        })?;
        for (held, result) in self.held.iter().zip(&results[leading..]) {
            frontend::redirect(held, result);
        }
        Ok(results.split_off(leading + self.held.len()))
    }
}

impl Session {
    /// The gradient of each of `leaves`, or none for one that no gradient reaches. If the tape has an
    /// obstacle, nothing changes and there is no result.
    pub(crate) fn backward(
        &mut self,
        roots: &[Root],
        leaves: &[View],
    ) -> Result<Option<Vec<Option<View>>>> {
        if roots.iter().any(|root| Self::is_stale(&root.output)) {
            self.obstruct(
                "an activation from the host, or from before a launch or a pipeline's call, in backward",
            );
        }
        let mut terms = Vec::new();
        for Root { output, cotangent } in roots {
            terms.push([self.operand(output)?.read()?, self.operand(cotangent)?.read()?]);
        }
        let is_wanted: Vec<_> = leaves.iter().map(|leaf| !self.is_made_in_pipeline(leaf)).collect();
        let mut stand_ins = Vec::new();
        for (leaf, &is_wanted) in leaves.iter().zip(&is_wanted) {
            let Some(stand_in) = leaf.storage.lock().stand_in.clone() else { continue };
            if is_wanted {
                stand_ins.push(stand_in);
            } else {
                self.tape.stand_ins.remove(&frontend::identity(&stand_in));
            }
        }
        let wrt = is_wanted.iter().filter(|&&is_wanted| is_wanted).count();
        let distinct: HashSet<_> = stand_ins.iter().map(frontend::identity).collect();
        if distinct.len() != wrt || wrt == 0 {
            self.obstruct("leaves that share a storage or were read before a launch, in backward");
        }
        if self.runtime_is_eager() {
            self.obstruct("MESHLOOM_DEBUG=eager, in backward");
        }
        if self.tape.obstacle.is_some() {
            return Ok(None);
        }

        let mut outputs = vec![inner_product(terms)?];
        let mut op = Op::Gradient { wrt };
        let mut inputs = stand_ins;
        if let Some(batch) = &self.tape.batch {
            // A mean has divided by its own count, which is computed outside the pipeline.
            outputs.push(record("full", &[], |b, _| b.scalar(outputs[0].dtype(), 1))?);
            op = Op::Batched { wrt, batch: batch.tensors.len() };
            inputs.extend(batch.tensors.iter().cloned());
        }
        let region = Region::new(&outputs, self.tape.start, inputs, |x| self.tape.is_stand_in(x))?;
        let body = region.graph(&outputs)?;
        let reached = frontend::reached_inputs(&body, &[true]);
        let mut constants = region.operands.iter().zip(&reached).skip(wrt);
        if constants.any(|(operand, &is_reached)| is_reached && self.tape.is_stand_in(operand)) {
            self.obstruct("a leaf whose `.data` was replaced between two uses, in backward");
            return Ok(None);
        }
        if self.tape.batch.is_some() {
            self.make_activations_transient();
        }
        let gradients = region.enclose(op, body, 1)?;

        let homes = roots.iter().map(|root| root.output.storage.lock().home.clone());
        let home = homes.fold(None, Home::prevailing);
        let mut views = Vec::new();
        let mut found = gradients.into_iter().zip(reached);
        for (leaf, is_wanted) in leaves.iter().zip(is_wanted) {
            views.push(match if is_wanted { found.next() } else { None } {
                Some((value, true)) => {
                    let geometry = leaf.storage.lock().base.geometry.clone();
                    let view = self.store(Base { value, geometry }, leaf.geometry.clone());
                    view.storage.lock().home.clone_from(&home);
                    Some(view)
                }
                _ => None,
            });
        }
        self.end_backward();
        Ok(Some(views))
    }

    /// Models call `requires_grad_` on their inputs or on frozen embeddings, only so that PyTorch's
    /// checkpoints run backwards. Such a leaf has the batch's rows, and is no parameter of a stage.
    fn is_made_in_pipeline(&self, leaf: &View) -> bool {
        let Some(batch) = &self.tape.batch else { return false };
        let value = leaf.storage.value();
        let made = frontend::identity(&value);
        let is_batch = batch.tensors.iter().any(|rows| frontend::identity(rows) == made);
        let is_inside = made > self.tape.start && batch.end.is_none_or(|end| made < end);
        let has_rows = |rows: &Tensor| rows.shape().first() == leaf.geometry.shape.first();
        is_batch || (is_inside && frontend::is_lazy(&value) && batch.tensors.iter().any(has_rows))
    }

    /// Ends the tape after a backward pass, whoever made it.
    pub(crate) fn end_backward(&mut self) {
        self.restart_tape();
        self.is_due = true;
        self.is_updating = true;
    }

    fn runtime_is_eager(&self) -> bool {
        self.runtime.settings().debugging.eager
    }

    /// Keeping the logits of all microbatches would undo what a pipeline saves.
    fn make_activations_transient(&self) {
        for storage in self.lazy.iter().filter_map(Weak::upgrade) {
            let mut contents = storage.lock();
            contents.is_transient |= contents.is_tracked && contents.base.geometry.elements() > 1;
        }
    }

    /// Starts a pipeline's forward pass on `batch`, whose views are all of their storages.
    pub(crate) fn begin_pipeline(&mut self, batch: &[View]) {
        self.restart_tape();
        self.is_updating = false;
        let mut tensors: Vec<_> = batch.iter().map(|view| view.storage.value()).collect();
        // Labels are often the very tensor that the inputs are.
        let mut seen = HashSet::new();
        tensors.retain(|tensor| seen.insert(frontend::identity(tensor)));
        self.tape.batch = Some(Batch { tensors, end: None });
    }

    /// Ends a pipeline's forward pass. One that takes no gradient is complete now.
    pub(crate) fn end_pipeline(&mut self) -> Result<()> {
        let Some(batch) = &mut self.tape.batch else { return Ok(()) };
        batch.end = Some(Moment::now());
        self.pipelined = self.parameters.iter().filter_map(Weak::upgrade).collect();
        if !self.tape.leaves.is_empty() {
            return Ok(());
        }
        let inputs = batch.tensors.clone();
        let op = Op::Batched { wrt: 0, batch: inputs.len() };
        let enclosed = self.enclose_since(self.tape.start, op, inputs);
        self.restart_tape();
        self.is_due = true;
        enclosed
    }

    /// Makes the backward pass compute again what was recorded from `start` on.
    pub(crate) fn recompute_since(&mut self, start: Moment) -> Result<()> {
        self.enclose_since(start, Op::Remat, Vec::new())
    }

    fn enclose_since(&mut self, start: Moment, op: Op, inputs: Vec<Tensor>) -> Result<()> {
        let storages = self.lazy.iter().filter_map(Weak::upgrade);
        let mut outputs: Vec<_> = storages.map(|storage| storage.value()).collect();
        outputs.retain(|value| frontend::is_lazy(value) && frontend::identity(value) > start);
        let region = Region::new(&outputs, start, inputs, |x| self.tape.is_stand_in(x))?;
        if !region.held.is_empty() {
            let body = region.graph(&[])?;
            region.enclose(op, body, 0)?;
        }
        Ok(())
    }

    /// For PyTorch's engine, the backward pass of one recorded op: the gradient of each `wanted` operand,
    /// given those of the results. The op runs again for it, and the compiler merges the two.
    pub(crate) fn pull_back(
        &mut self,
        call: &Call,
        cotangents: &[Option<View>],
        wanted: &[bool],
    ) -> Result<Vec<Option<View>>> {
        let start = Moment::now();
        let mut stand_ins = Vec::new();
        let mut is_wanted = wanted.iter();
        let call = call.with_operands(&mut |operand| {
            if is_wanted.next() != Some(&true) {
                return Ok(operand.clone());
            }
            let stand_in = stand_in_for(&operand.read()?)?;
            stand_ins.push(stand_in.clone());
            Ok(Operand::of(stand_in))
        })?;
        let mut terms = Vec::new();
        let mut home = None;
        for (output, cotangent) in call.lower()?.iter().zip(cotangents) {
            let Some(cotangent) = cotangent else { continue };
            terms.push([output.read()?, self.operand(&cotangent.stopped())?.read()?]);
            home = Home::prevailing(home, cotangent.storage.lock().home.clone());
        }
        let total = [inner_product(terms)?];
        let op = Op::Gradient { wrt: stand_ins.len() };
        let mut region = Region::new(&total, start, stand_ins, |_| false)?;
        region.held.clear();
        let body = region.graph(&total)?;
        let reached = frontend::reached_inputs(&body, &[true]);

        let mut found = region.enclose(op, body, 1)?.into_iter().zip(reached);
        let mut gradients = Vec::new();
        for &is_wanted in wanted {
            gradients.push(match if is_wanted { found.next() } else { None } {
                Some((gradient, true)) => {
                    let Output { base, geometry, .. } = gradient.into();
                    let view = self.store(base, geometry);
                    view.storage.lock().home.clone_from(&home);
                    Some(view)
                }
                _ => None,
            });
        }
        Ok(gradients)
    }
}

/// The sum of each output's elements times its cotangent's. Its gradient is what they pull back.
fn inner_product(terms: Vec<[Tensor; 2]>) -> Result<Tensor> {
    let operands: Vec<_> = terms.iter().flatten().collect();
    let is_double = operands.iter().any(|operand| operand.dtype() == DType::F64);
    let dtype = if is_double { DType::F64 } else { DType::F32 };
    record("backward", &operands, |b, x| {
        let mut total = b.scalar(dtype, 0);
        for &[output, cotangent] in x.as_chunks().0 {
            let cotangent = b.op(Op::StopGradient, &[cotangent]);
            let [output, cotangent] = [output, cotangent].map(|value| b.convert(value, dtype));
            let products = b.mul(output, cotangent);
            let sum = b.sum(products, &Vec::from_iter(0..b.ty(products).rank()));
            total = b.add(total, sum);
        }
        total
    })
}
