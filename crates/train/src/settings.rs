//! The settings that a checkpoint remembers, and how those of a resumed run differ from them.

use std::fmt::{self, Display};
use std::path::Path;

use meshloom_checkpoint::Notes;
use meshloom_mesh::Mesh;

use crate::{ModelSource, Recipe};

/// A setting that differs between a saved run and the one that resumes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChangedSetting {
    /// Its flag in `meshloom train`, such as `--lr`.
    pub flag: &'static str,
    /// Its value in the saved run.
    pub was: String,
    /// Its value in this run.
    pub is: String,
    /// Whether the weights can come out differently for it, by more than rounding.
    pub affects_training: bool,
}

impl Display for ChangedSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` was {}, and is now {}", self.flag, self.was, self.is)
    }
}

/// The settings that may change when a run resumes. Each is a note under the name of its flag.
#[derive(Default)]
pub(crate) struct Settings(Vec<Setting>);

struct Setting {
    flag: &'static str,
    value: String,
    affects_training: bool,
}

impl Settings {
    /// `data` stands for the contents of the data, wherever they are kept.
    pub(crate) fn new(recipe: &Recipe, mesh: &Mesh, data: &str) -> Self {
        // Every field is named, so that a new one does not build until it has its place here.
        let Recipe {
            model,
            from_scratch,
            batch,
            steps,
            rate,
            warmup,
            cosine,
            weight_decay,
            clip,
            dropout,
            dtype,
            rules,
            zero1,
            compiler,
            held_out,
            eval_every,
            eval_batches,
            save_every,
            keep_last,
            export,
            // The data is compared by its contents.
            data: _,
            // A change in these is refused.
            order: _,
            seq: _,
            seed: _,
            optimizer: _,
            // These only say where the saved run is.
            checkpoint_dir: _,
            resume: _,
        } = recipe;

        let mut settings = Self::default();
        settings.training("--model", model_name(model));
        settings.training("--data", data);
        settings.training("--batch", batch);
        settings.training("--lr", rate);
        settings.training("--lr-schedule", if *cosine { "cosine" } else { "constant" });
        settings.training("--warmup", warmup);
        settings.training("--weight-decay", weight_decay);
        settings.training("--clip", clip);
        settings.training("--dropout", or_unset(*dropout));
        settings.training("--dtype", dtype);
        settings.training("--held-out", held_out);
        if *cosine {
            // The cosine ends at the last step.
            settings.training("--steps", steps);
        } else {
            settings.other("--steps", steps);
        }

        let rules = rules.iter().map(|(pattern, spec)| format!("{pattern}={spec}"));
        settings.other("--from-scratch", from_scratch);
        settings.other("--mesh", mesh.shape());
        settings.other("--shard", listed(rules));
        settings.other("--zero1", zero1);
        settings.other("--remat", compiler.remat);
        settings.other("--auto", compiler.auto);
        settings.other("--microbatches", compiler.pipeline.microbatches);
        settings.other("--schedule", compiler.pipeline.schedule.name());
        settings.other("--cut", listed(compiler.pipeline.cuts.iter().cloned()));
        settings.other("--memory-limit", or_unset(compiler.memory_limit));
        settings.other("--traffic-budget", or_unset(compiler.traffic_budget));
        settings.other("--no-full-gathers", compiler.forbid_full_gathers);
        settings.other("--eval-every", eval_every);
        settings.other("--eval-batches", eval_batches);
        settings.other("--save-every", save_every);
        settings.other("--keep-last", keep_last);
        settings.other("--export", or_unset(export.as_deref().map(Path::display)));
        settings
    }

    pub(crate) fn notes(&self) -> Notes {
        self.0.iter().map(|setting| (setting.flag.into(), setting.value.clone())).collect()
    }

    /// Whether `notes` hold any of these settings. Those of release 0.1.0 do not.
    pub(crate) fn are_in(&self, notes: &Notes) -> bool {
        self.0.iter().any(|setting| notes.contains_key(setting.flag))
    }

    /// The settings that have another value in `notes`.
    pub(crate) fn changes_from(&self, notes: &Notes) -> Vec<ChangedSetting> {
        let mut changes = Vec::new();
        for Setting { flag, value, affects_training } in &self.0 {
            if let Some(saved) = notes.get(*flag).filter(|saved| *saved != value) {
                changes.push(ChangedSetting {
                    flag,
                    was: saved.clone(),
                    is: value.clone(),
                    affects_training: *affects_training,
                });
            }
        }
        changes
    }

    fn training(&mut self, flag: &'static str, value: impl Display) {
        self.0.push(Setting { flag, value: value.to_string(), affects_training: true });
    }

    fn other(&mut self, flag: &'static str, value: impl Display) {
        self.0.push(Setting { flag, value: value.to_string(), affects_training: false });
    }
}

fn model_name(model: &ModelSource) -> String {
    match model {
        ModelSource::BuiltIn => "the built-in model".into(),
        ModelSource::StackedLinear { .. } => "stacked-linear".into(),
        // A folder has one name here, however it is spelled. An id is no path.
        ModelSource::HuggingFace(name) => match Path::new(name).canonicalize() {
            Ok(folder) => folder.display().to_string(),
            Err(_) => name.clone(),
        },
    }
}

fn or_unset(value: Option<impl Display>) -> String {
    value.map_or("not set".into(), |value| value.to_string())
}

fn listed(values: impl Iterator<Item = String>) -> String {
    or_unset(values.reduce(|list, value| format!("{list} {value}")))
}
