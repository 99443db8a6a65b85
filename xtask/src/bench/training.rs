//! The work of a training step, as `meshloom train` and the peers' scripts are told it.

use anyhow::Result;

use super::peers::Script;
use super::runners::{Runner, model_flags};
use super::turns::Program;
use super::{Args, Layout, STACKED, name};

pub(super) struct Training<'a> {
    pub model: &'a str,
    pub layout: Layout,
    pub batch: u32,
    pub seq: u32,
    pub steps: u32,
}

impl<'a> Training<'a> {
    pub(super) fn new(args: &Args, model: &'a str, layout: Layout) -> Self {
        if model == STACKED {
            // Its steps are short, so more of them cost little.
            return Self { model, layout, batch: 64, seq: 2, steps: args.steps.unwrap_or(30) };
        }
        let (batch, seq) = (args.batch.unwrap_or(4), args.seq.unwrap_or(128));
        Self { model, layout, batch, seq, steps: args.steps() }
    }

    pub(super) fn setting(&self) -> String {
        format!("{}, {} × {}", name(self.layout), self.batch, self.seq)
    }

    pub(super) fn script(&self) -> Script {
        if self.model == STACKED { Script::StackedLinear } else { Script::LanguageModel }
    }

    /// The flags that all programs share.
    pub(super) fn flags(&self) -> Vec<String> {
        let Self { model, batch, seq, steps, .. } = *self;
        let rate = if model == STACKED { 0.1 } else { 1e-4 };
        model_flags(model, &format!("--steps {steps} --batch {batch} --seq {seq} --lr {rate}"))
    }

    /// `meshloom train` without dropout, which is the work that the peers do.
    pub(super) fn meshloom(&self, runner: &Runner<'_>, name: &str) -> Result<Program> {
        let mut program = self.meshloom_with_dropout(runner, name)?;
        if self.model != STACKED {
            program.command.args(["--dropout", "0"]);
        }
        Ok(program)
    }

    /// `meshloom train` with the rates of dropout in the model's configuration.
    pub(super) fn meshloom_with_dropout(&self, runner: &Runner<'_>, name: &str) -> Result<Program> {
        let work = match self.model {
            STACKED => "--optimizer sgd --weight-decay 0",
            _ => "--optimizer adamw --weight-decay 0.01 --data synthetic --order sequential",
        };
        let mesh = self.mesh();
        let flags = format!("train --json --clip 0 --lr-schedule constant {work} --mesh {mesh}");
        let mut command = runner.command(&flags)?;
        command.args(self.flags());
        Ok(Program { name: name.into(), command })
    }

    fn mesh(&self) -> String {
        match self.layout {
            Layout::Single => "data=1".into(),
            Layout::Stage => {
                format!("stage=2 --schedule zero-bubble --microbatches {}", self.batch.min(4))
            }
            axis => format!("{}=2", name(axis)),
        }
    }
}
