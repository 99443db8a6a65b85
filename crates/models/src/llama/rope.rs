//! The frequencies of rotary position embeddings (rope), plain or scaled for a longer context.

use std::f64::consts::TAU;
use std::sync::Arc;

use meshloom_nn::Rotary;
use serde::Deserialize;

use crate::settings::positive;
use crate::{Config, Result};

/// The base of the frequencies if `config.json` has no `rope_theta`, as in transformers.
const DEFAULT_THETA: f64 = 10000.0;

/// Newer files keep all settings in `rope_parameters`. Older ones have `rope_theta` at the top, and
/// the rest in `rope_scaling`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct RopeConfig {
    #[serde(deserialize_with = "positive")]
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    rope_parameters: RopeParameters,
    rope_scaling: Option<RopeParameters>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RopeParameters {
    rope_type: Option<String>,
    /// The older name of `rope_type`. Some files have both.
    r#type: Option<String>,
    #[serde(deserialize_with = "positive")]
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    #[serde(deserialize_with = "positive")]
    factor: Option<f64>,
    #[serde(deserialize_with = "positive")]
    low_freq_factor: Option<f64>,
    #[serde(deserialize_with = "positive")]
    high_freq_factor: Option<f64>,
    #[serde(deserialize_with = "positive")]
    original_max_position_embeddings: Option<f64>,
}

enum Scaling {
    None,
    /// Every wave is stretched by `factor`.
    Linear {
        factor: f64,
    },
    /// Waves that fit into the trained context fewer than `low` times are stretched by `factor`,
    /// those that fit more than `high` times are kept, and those between are blended.
    Llama3 {
        factor: f64,
        trained_context: f64,
        low: f64,
        high: f64,
    },
}

/// The angle by which each pair of a head's elements turns from one position to the next.
pub(super) fn frequencies(file: &Config, head_dim: usize) -> Result<Arc<[f32]>> {
    file.refuse_unless("rope_interleaved", false)?;
    let config: RopeConfig = file.deserialize()?;
    let (section, parameters) = match &config.rope_scaling {
        Some(older) => ("rope_scaling", older),
        None => ("rope_parameters", &config.rope_parameters),
    };
    let partial_factors = [config.partial_rotary_factor, parameters.partial_rotary_factor];
    if let Some(factor) = partial_factors.into_iter().flatten().find(|&factor| factor != 1.0) {
        let cause = format!("is {factor}, which is not supported");
        return Err(file.error("partial_rotary_factor", cause));
    }

    let theta = parameters.rope_theta.or(config.rope_parameters.rope_theta).or(config.rope_theta);
    let plain = Rotary::frequencies(head_dim, theta.unwrap_or(DEFAULT_THETA));
    let scaling = parameters.scaling(file, section)?;
    Ok(plain.into_iter().map(|frequency| scaling.apply(frequency.into()) as f32).collect())
}

impl RopeParameters {
    /// `section` is the key of these parameters in `file`, for errors.
    fn scaling(&self, file: &Config, section: &str) -> Result<Scaling> {
        let error = |key: &str, cause: &str| file.error(&format!("{section}.{key}"), cause);
        let required = |key, value: Option<f64>| value.ok_or_else(|| error(key, "is missing"));
        match self.rope_type.as_deref().or(self.r#type.as_deref()) {
            None | Some("default") => Ok(Scaling::None),
            Some("linear") => Ok(Scaling::Linear { factor: required("factor", self.factor)? }),
            Some("llama3") => {
                let factor = required("factor", self.factor)?;
                let trained_context = required(
                    "original_max_position_embeddings",
                    self.original_max_position_embeddings,
                )?;
                let low = required("low_freq_factor", self.low_freq_factor)?;
                let high = required("high_freq_factor", self.high_freq_factor)?;
                if high <= low {
                    return Err(error("high_freq_factor", "must be above `low_freq_factor`"));
                }
                Ok(Scaling::Llama3 { factor, trained_context, low, high })
            }
            Some(other) => {
                Err(error("rope_type", &format!("is {other:?}, which is not supported")))
            }
        }
    }
}

impl Scaling {
    fn apply(&self, frequency: f64) -> f64 {
        match *self {
            Self::None => frequency,
            Self::Linear { factor } => frequency / factor,
            Self::Llama3 { factor, trained_context, low, high } => {
                let turns = trained_context * frequency / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
        }
    }
}
