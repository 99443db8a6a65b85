//! A node's stage, phase and path in the text form: `@ stage=1 phase=backward path="layers.3.up"`.
//! What has its default is left out.

use std::fmt;

use crate::origin::Attributes;
use crate::{Origin, Phase};

impl fmt::Display for Attributes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::default() {
            return Ok(());
        }
        f.write_str(" @")?;
        if let Some(stage) = self.stage {
            write!(f, " stage={stage}")?;
        }
        match self.phase {
            Phase::Forward => {}
            Phase::Recompute => f.write_str(" phase=recompute")?,
            Phase::Backward => f.write_str(" phase=backward")?,
        }
        if self.starts_layer {
            f.write_str(" starts_layer")?;
        }
        if let Some(path) = self.path {
            write!(f, " path={}", ron::to_string(path).map_err(|_| fmt::Error)?)?;
        }
        Ok(())
    }
}

/// Reads what follows the `@`. The path comes last, since it may hold spaces.
pub(super) fn parse(text: &str) -> Option<Origin> {
    let mut origin = Origin::default();
    let mut words = text;
    if let Some((before, path)) = text.split_once("path=") {
        origin.path = Some(ron::from_str::<String>(path).ok()?.into());
        words = before;
    }
    for word in words.split_whitespace() {
        match word {
            "phase=forward" => origin.phase = Phase::Forward,
            "phase=recompute" => origin.phase = Phase::Recompute,
            "phase=backward" => origin.phase = Phase::Backward,
            "starts_layer" => origin.starts_layer = true,
            _ => origin.stage = Some(word.strip_prefix("stage=")?.parse().ok()?),
        }
    }
    Some(origin)
}
