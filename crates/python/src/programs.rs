//! The compiled programs, by the graphs as they were recorded, and what the user is told of them.

use std::collections::{HashMap, HashSet};
use std::hash::BuildHasher;
use std::sync::Arc;

use meshloom::compiler::Computation;
use meshloom::ir::{Graph, Op, Source};
use meshloom::runtime::{Executable, Metric};
use meshloom::sharding::Constraint;
use meshloom::{Runtime, Tensor};

use crate::error::Result;
use crate::passes;

/// Past so many graphs, the one that was used longest ago is dropped.
const CAPACITY: usize = 128;

/// A training step is expected to compile twice: the first has no optimizer state yet.
const EXPECTED_COMPILATIONS: usize = 2;

pub(crate) struct Programs {
    /// The keys have no input constraints; those tell a graph's variants apart.
    entries: HashMap<Arc<Computation>, Entry>,
    /// The fingerprints of all graphs that have been compiled.
    known_graphs: HashSet<u64>,
    clock: u64,
    /// After so many launches with the same layouts, a batch in another layout is resharded.
    pub(crate) recheck_threshold: usize,
    /// For each line that has caused a compilation, the latest.
    histories: HashMap<Source, History>,
    /// The latest program that had a backward pass, or else the latest.
    pub(crate) latest: Option<Arc<Executable>>,
    pub(crate) messages: Vec<Message>,
    warned: HashSet<String>,
}

pub(crate) struct Message {
    pub(crate) is_warning: bool,
    pub(crate) text: String,
}

/// Why a program runs.
#[derive(Clone, Copy)]
pub(crate) struct Occasion<'a> {
    pub(crate) cause: &'a str,
    pub(crate) line: &'a Source,
}

struct Entry {
    /// The latest used comes first.
    variants: Vec<Variant>,
    countdown: usize,
    used: u64,
}

struct Variant {
    inputs: Vec<Constraint>,
    executable: Arc<Executable>,
}

struct History {
    latest: Arc<Computation>,
    training_steps: usize,
}

impl Programs {
    pub(crate) fn new(recheck_threshold: usize) -> Self {
        Self {
            entries: HashMap::new(),
            known_graphs: HashSet::new(),
            clock: 0,
            recheck_threshold,
            histories: HashMap::new(),
            latest: None,
            messages: Vec::new(),
            warned: HashSet::new(),
        }
    }

    /// The executable for `computation` on `inputs`, compiled if need be.
    pub(crate) fn get(
        &mut self,
        runtime: &Runtime,
        mut computation: Computation,
        inputs: &[Tensor],
        occasion: Occasion<'_>,
    ) -> Result<Arc<Executable>> {
        let layouts = std::mem::take(&mut computation.inputs);
        let key = Arc::new(computation);
        self.clock += 1;
        let executable = match self.cached(runtime, &key, &layouts, inputs, occasion) {
            Some(executable) => {
                runtime.metrics().count(Metric::CachedCompile);
                executable
            }
            None => self.compile(runtime, &key, layouts, occasion)?,
        };
        if trains(&key.graph)
            || !self.latest.as_ref().is_some_and(|x| trains(&x.computation().graph))
        {
            self.latest = Some(executable.clone());
        }
        Ok(executable)
    }

    pub(crate) fn is_new_training_step(&self, computation: &Computation) -> bool {
        trains(&computation.graph) && !self.known_graphs.contains(&self.fingerprint(computation))
    }

    fn fingerprint(&self, computation: &Computation) -> u64 {
        self.entries.hasher().hash_one(&computation.graph)
    }

    pub(crate) fn note_read(&mut self, cause: &str, line: &Source) {
        let text = format!("{line}: {cause} waits for the ops that were recorded so far");
        self.messages.push(Message { is_warning: false, text });
    }

    fn cached(
        &mut self,
        runtime: &Runtime,
        key: &Arc<Computation>,
        layouts: &[Constraint],
        inputs: &[Tensor],
        occasion: Occasion<'_>,
    ) -> Option<Arc<Executable>> {
        let entry = self.entries.get_mut(key)?;
        entry.used = self.clock;
        let mismatches = |variant: &Variant| -> Vec<usize> {
            let wanted = variant.executable.input_placements();
            let differs = |&input: &usize| {
                variant.inputs[input] != layouts[input]
                    && inputs[input].placement().as_ref() != Some(&wanted[input])
            };
            (0..inputs.len()).filter(differs).collect()
        };
        let moved = mismatches(&entry.variants[0]);
        // State would keep the program's layout from then on, and so lose a new mark.
        let moves_state = key.aliases.iter().any(|(input, _)| moved.contains(input));
        if entry.countdown > 0 || moves_state {
            runtime.metrics().count(Metric::InputShardingChecks);
            entry.countdown =
                if moved.is_empty() { entry.countdown - 1 } else { self.recheck_threshold };
            let fitting =
                entry.variants.iter().position(|variant| mismatches(variant).is_empty())?;
            entry.variants[..=fitting].rotate_right(1);
            return Some(entry.variants[0].executable.clone());
        }
        let executable = entry.variants[0].executable.clone();
        for input in moved {
            runtime.metrics().count(Metric::InputReshards);
            self.warn_once(format!(
                "{}: `{}` has another layout than before the recheck threshold, and is resharded to {}",
                occasion.line,
                key.names[input],
                executable.input_placements()[input],
            ));
        }
        Some(executable)
    }

    fn compile(
        &mut self,
        runtime: &Runtime,
        key: &Arc<Computation>,
        layouts: Vec<Constraint>,
        occasion: Occasion<'_>,
    ) -> Result<Arc<Executable>> {
        self.explain(key, occasion);
        let mut computation = Computation::clone(key);
        computation.inputs.clone_from(&layouts);
        let executable = runtime.compile(passes::run(computation)?)?;

        self.known_graphs.insert(self.fingerprint(key));
        let new = || Entry { variants: Vec::new(), countdown: 0, used: self.clock };
        let entry = self.entries.entry(key.clone()).or_insert_with(new);
        entry.variants.insert(0, Variant { inputs: layouts, executable: executable.clone() });
        entry.countdown = self.recheck_threshold;
        if self.entries.len() > CAPACITY {
            let oldest = self.entries.values().map(|entry| entry.used).min();
            self.entries.retain(|_, entry| Some(entry.used) != oldest);
        }
        Ok(executable)
    }

    /// Says why a program is compiled. That is a warning once a training step keeps being compiled.
    fn explain(&mut self, key: &Arc<Computation>, Occasion { cause, line }: Occasion<'_>) {
        let mut text = format!("{line}: {cause} compiles a program");
        let mut training_steps = usize::from(trains(&key.graph));
        if let Some(history) = self.histories.get(line) {
            text += &format!(" again, because {}", difference(&history.latest, key));
            if history.latest.names.first() == key.names.first() && history.latest.mesh == key.mesh
            {
                training_steps += history.training_steps;
            }
        }
        self.histories.insert(line.clone(), History { latest: key.clone(), training_steps });
        let is_warning = trains(&key.graph) && training_steps > EXPECTED_COMPILATIONS;
        self.messages.push(Message { is_warning, text });
    }

    fn warn_once(&mut self, text: String) {
        if self.warned.insert(text.clone()) {
            self.messages.push(Message { is_warning: true, text });
        }
    }
}

fn trains(graph: &Graph) -> bool {
    let is_gradient = |op: &Op| matches!(op, Op::Gradient { .. } | Op::Batched { wrt: 1.., .. });
    graph.nodes().iter().any(|node| is_gradient(&node.op))
}

/// The first way in which `new` differs from `old`.
fn difference(old: &Computation, new: &Computation) -> String {
    if old.graph.inputs().len() == new.graph.inputs().len() {
        let types = |computation: &Computation| computation.graph.types(computation.graph.inputs());
        for ((name, before), now) in new.names.iter().zip(types(old)).zip(types(new)) {
            if before != now {
                return format!("`{name}` changed from {before} to {now}");
            }
        }
    }
    if let Some(difference) = first_other_op(&old.graph, &new.graph) {
        return difference;
    }
    if old.graph != new.graph {
        "other tensors are held at the end of it".into()
    } else if old == new {
        "the layout of an input changed".into()
    } else {
        "its mesh, its options or the tensors that it updates changed".into()
    }
}

fn first_other_op(old: &Graph, new: &Graph) -> Option<String> {
    for (before, now) in old.nodes().iter().zip(new.nodes()) {
        let line = &now.origin.source;
        match (&before.op, &now.op) {
            (Op::Constant(a), Op::Constant(b)) if a != b && a.ty() == b.ty() => {
                return Some(format!("the number {} at {line} is now {}", a.get(0), b.get(0)));
            }
            (a, b) if a != b => {
                return Some(format!("{line} records another `{}` than before", b.name()));
            }
            _ => {}
        }
        for (before, now) in before.regions.iter().zip(&now.regions) {
            if let Some(difference) = first_other_op(before, now) {
                return Some(difference);
            }
        }
    }
    let added = new.nodes().get(old.nodes().len())?;
    Some(format!("{} records a further `{}`", added.origin.source, added.op.name()))
}
