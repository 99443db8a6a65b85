//! A function's variants, and the choice among them.

use std::collections::BTreeMap;
use std::sync::Arc;

use meshloom_runtime::{Metric, Runtime};
use meshloom_tensor::{Error, Result, Tensor, Tree};

use crate::guards::{Arguments, Change, Guards};
use crate::program::{Capture, Function, Program};
use crate::{CaptureOptions, Recheck};

/// How to serve a call. Without a program, the function reads values and must run lazily.
pub(crate) type Choice<S, R> = Option<Arc<Program<S, R>>>;

pub(crate) struct Cache<S, R> {
    /// The latest used comes first.
    variants: Vec<Variant<S, R>>,
    /// How many more calls compare their layouts.
    countdown: usize,
    pub(crate) traces: usize,
    /// Why each capture after the first was needed.
    pub(crate) misses: Vec<Change>,
    warned_of_layout: bool,
    warned_of_break: bool,
}

struct Variant<S, R> {
    runtime: Runtime,
    guards: Guards,
    program: Choice<S, R>,
}

impl<S: Tree, R: Tree> Cache<S, R> {
    pub(crate) fn new() -> Self {
        Self {
            variants: Vec::new(),
            countdown: 0,
            traces: 0,
            misses: Vec::new(),
            warned_of_layout: false,
            warned_of_break: false,
        }
    }

    /// Finds the variant for a call, or captures one.
    #[track_caller]
    pub(crate) fn choose<B: Tree>(
        &mut self,
        runtime: &Runtime,
        function: &Function<S, B, R>,
        arguments: &Arguments<S, B>,
        tensors: &[&Tensor],
        options: &CaptureOptions,
    ) -> Result<Choice<S, R>> {
        let threshold = match options.recheck {
            Some(Recheck::Always) => usize::MAX,
            Some(Recheck::Threshold(calls)) => calls,
            None => runtime.settings().recheck_threshold,
        };
        let applies = |variant: &Variant<S, R>| {
            variant.runtime.same_mode(runtime) && variant.guards.hold(arguments)
        };
        let fits = |variant: &Variant<S, R>| {
            variant
                .program
                .as_ref()
                .is_none_or(|program| program.layout_mismatches(tensors).next().is_none())
        };
        let current = self.variants.iter().position(applies);
        let found = match current {
            Some(current) if self.countdown == 0 => {
                self.admit_mismatches(runtime, current, tensors, options)?;
                Some(current)
            }
            Some(current) => {
                runtime.metrics().count(Metric::InputShardingChecks);
                if fits(&self.variants[current]) {
                    self.countdown -= 1;
                    Some(current)
                } else {
                    self.countdown = threshold;
                    self.variants.iter().position(|variant| fits(variant) && applies(variant))
                }
            }
            None => None,
        };
        if let Some(found) = found {
            self.variants[..=found].rotate_right(1);
            let program = self.variants[0].program.clone();
            if program.is_some() {
                runtime.metrics().count(Metric::CachedCompile);
            }
            return Ok(program);
        }

        let miss = self
            .variants
            .get(current.unwrap_or(0))
            .map(|nearest| nearest.change(arguments, tensors));
        if let Some(miss) = &miss {
            tracing::info!("capturing again because `{}` changed {}", miss.field, miss.how);
            self.check_limit(miss, options.recompile_limit)?;
        }
        let capture = Capture::new(function, arguments, options)?;
        let first_read = capture.first_read.clone();
        let program = Arc::new(capture.compile(runtime, tensors)?);
        runtime.metrics().count(Metric::Traces);
        if let Some(place) = &first_read {
            runtime.metrics().count(Metric::GraphBreaks);
            if !std::mem::replace(&mut self.warned_of_break, true) {
                tracing::warn!(
                    "{place}: reading a value breaks the graph, so this function runs lazily"
                );
            }
        }
        // After a read, the program is right for this call alone.
        let kept = first_read.is_none().then(|| program.clone());
        self.variants.insert(
            0,
            Variant { runtime: runtime.clone(), guards: Guards::of(arguments), program: kept },
        );
        self.variants.truncate(options.capacity);
        self.misses.extend(miss);
        self.countdown = threshold;
        self.traces += 1;
        Ok(Some(program))
    }

    /// Past the threshold, an input in a new layout is refused, or left for binding to reshard.
    fn admit_mismatches(
        &mut self,
        runtime: &Runtime,
        at: usize,
        tensors: &[&Tensor],
        options: &CaptureOptions,
    ) -> Result<()> {
        let Some(program) = &self.variants[at].program else { return Ok(()) };
        for index in program.layout_mismatches(tensors) {
            let [argument, expected, given] = program.describe(index, tensors[index]);
            let error = Error::LayoutChanged { argument, given, expected };
            if options.refuses_late_layouts {
                return Err(error);
            }
            // Deferred data would be made in the program's layout, and lose the one it was given.
            tensors[index].array()?;
            runtime.metrics().count(Metric::InputReshards);
            if !std::mem::replace(&mut self.warned_of_layout, true) {
                tracing::warn!("{error}; such inputs are resharded");
            }
        }
        Ok(())
    }

    fn check_limit(&self, miss: &Change, limit: usize) -> Result<()> {
        if self.traces < limit {
            return Ok(());
        }
        let mut tally = BTreeMap::<_, (usize, &Change)>::new();
        for change in self.misses.iter().chain([miss]) {
            let entry = tally.entry(&change.field).or_insert((0, change));
            *entry = (entry.0 + 1, change);
        }
        let worst =
            tally.into_values().max_by_key(|&(count, _)| count).map_or(miss, |(_, change)| change);
        Err(Error::RecompileLimit { limit, field: worst.field.clone(), change: worst.how.clone() })
    }
}

impl<S: Tree, R: Tree> Variant<S, R> {
    fn change<B: Tree>(&self, arguments: &Arguments<S, B>, tensors: &[&Tensor]) -> Change {
        let layout = || {
            let program = self.program.as_ref()?;
            let index = program.layout_mismatches(tensors).next()?;
            let [field, expected, given] = program.describe(index, tensors[index]);
            Some(Change { field, how: format!("from {expected} to {given}") })
        };
        let mode =
            || Change { field: "the runtime".into(), how: format!("from {:?}", self.runtime) };
        self.guards.change(arguments).or_else(layout).unwrap_or_else(mode)
    }
}
