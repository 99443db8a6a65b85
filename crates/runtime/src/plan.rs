//! [`meshloom_compile::Plan`] with this crate's error type, for programs that name it here.

#![allow(deprecated)]

use std::fmt;

use meshloom_autoshard::Candidate;
use meshloom_mesh::Target;
use meshloom_pipeline::{Estimate, Lowered};
use meshloom_sharding::Spec;

use crate::{Computation, PlannedCollective, PlannedTensor, Result};

/// The fields and methods of [`meshloom_compile::Plan`], which documents them.
#[deprecated(note = "use `meshloom::compiler::Plan`, from the crate `meshloom-compile`")]
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Plan {
    pub target: Target,
    pub lowered: Lowered,
    pub estimate: Estimate,
    pub tensors: Vec<PlannedTensor>,
    pub collectives: Vec<PlannedCollective>,
    pub candidates: Vec<Candidate>,
    pub planning_seconds: f64,
    original: meshloom_compile::Plan,
}

#[allow(missing_docs)]
impl Plan {
    pub fn new(computation: &Computation, target: &Target) -> Result<Self> {
        let original = meshloom_compile::Plan::new(computation, target)?;
        Ok(Self {
            target: original.target.clone(),
            lowered: original.lowered.clone(),
            estimate: original.estimate.clone(),
            tensors: original.tensors.clone(),
            collectives: original.collectives.clone(),
            candidates: original.candidates.clone(),
            planning_seconds: original.planning_seconds,
            original,
        })
    }

    pub fn tensor_groups(&self) -> Vec<(String, Vec<&PlannedTensor>)> {
        PlannedTensor::groups(&self.tensors)
    }

    pub fn rules(&self, prefix: &str) -> Vec<(String, Spec)> {
        self.current().rules(prefix)
    }

    pub fn memory_by_kind(&self) -> Vec<(String, u64)> {
        self.current().memory_by_kind()
    }

    pub fn collective_groups(&self) -> Vec<PlannedCollective> {
        self.current().collective_groups()
    }

    pub fn summary(&self) -> Vec<(&'static str, String)> {
        self.current().summary()
    }

    pub fn comparison(&self) -> Vec<[String; 4]> {
        self.current().comparison()
    }

    pub fn to_html(&self) -> String {
        self.current().to_html()
    }

    /// The compiler's plan, with whatever the caller has written to the public fields.
    fn current(&self) -> meshloom_compile::Plan {
        let mut plan = self.original.clone();
        plan.target.clone_from(&self.target);
        plan.lowered.clone_from(&self.lowered);
        plan.estimate.clone_from(&self.estimate);
        plan.tensors.clone_from(&self.tensors);
        plan.collectives.clone_from(&self.collectives);
        plan.candidates.clone_from(&self.candidates);
        plan.planning_seconds = self.planning_seconds;
        plan
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.current().fmt(f)
    }
}
