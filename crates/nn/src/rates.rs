//! Learning rates over the steps of a run.

/// A learning rate for each step.
///
/// ```
/// let rate = meshloom_nn::Rate::cosine(1.0, 6).with_warmup(2);
/// assert_eq!([0, 1, 2, 4, 6].map(|step| rate.at(step) as f32), [0.5, 1.0, 1.0, 0.5, 0.0]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    peak: f64,
    warmup: usize,
    /// The step at which a cosine reaches `lowest`.
    end: Option<usize>,
    lowest: f64,
}

impl Rate {
    /// Always `peak`.
    pub fn constant(peak: f64) -> Self {
        Self { peak, warmup: 0, end: None, lowest: 0.0 }
    }

    /// Half a cosine, from `peak` to zero after `steps` steps.
    pub fn cosine(peak: f64, steps: usize) -> Self {
        Self { end: Some(steps), ..Self::constant(peak) }
    }

    /// Rises in a straight line to the peak over the first `steps` steps.
    #[must_use]
    pub fn with_warmup(self, steps: usize) -> Self {
        Self { warmup: steps, ..self }
    }

    /// Lets a cosine end at `lowest`, and not at zero.
    #[must_use]
    pub fn with_lowest(self, lowest: f64) -> Self {
        Self { lowest, ..self }
    }

    /// The rate of the step that follows `done` others.
    pub fn at(&self, done: usize) -> f64 {
        if done < self.warmup {
            return self.peak * (done + 1) as f64 / self.warmup as f64;
        }
        let Some(end) = self.end else { return self.peak };
        let progress = (done - self.warmup) as f64 / end.saturating_sub(self.warmup).max(1) as f64;
        let height = 0.5 * (1.0 + (std::f64::consts::PI * progress.min(1.0)).cos());
        self.lowest + (self.peak - self.lowest) * height
    }
}
