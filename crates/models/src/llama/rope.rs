//! The frequencies of rotary position embeddings (rope), plain or scaled for a longer context.

use std::f64::consts::TAU;
use std::sync::Arc;

use meshloom_nn::Rotary;
use serde::Deserialize;

use super::Family;
use super::config::{LayerType, LlamaConfig};
use crate::settings::positive;
use crate::{Config, Error, Result};

/// The base of the frequencies in Gemma 3's sliding layers, if the file has none.
const LOCAL_THETA: f64 = 1e4;

/// The rope of one type of layer.
pub(super) struct Rope {
    /// The angle by which each pair of a head's elements turns from one position to the next.
    pub(super) frequencies: Arc<[f32]>,
    /// What rotated queries and keys are both multiplied by.
    pub(super) magnitude: f64,
    /// The longest sequence that it is meant for.
    pub(super) positions: usize,
}

/// Newer files keep all settings in `rope_parameters`. Older ones have `rope_theta` at the top, and
/// the rest in `rope_scaling`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct RopeConfig {
    #[serde(deserialize_with = "positive")]
    rope_theta: Option<f64>,
    /// The older name of the `rope_theta` of Gemma 3's sliding layers.
    #[serde(deserialize_with = "positive")]
    rope_local_base_freq: Option<f64>,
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
    original_max_position_embeddings: Option<f64>,

    // Llama 3's scaling.
    #[serde(deserialize_with = "positive")]
    low_freq_factor: Option<f64>,
    #[serde(deserialize_with = "positive")]
    high_freq_factor: Option<f64>,

    // YaRN's.
    #[serde(deserialize_with = "positive")]
    beta_fast: Option<f64>,
    #[serde(deserialize_with = "positive")]
    beta_slow: Option<f64>,
    #[serde(deserialize_with = "positive")]
    attention_factor: Option<f64>,
    mscale: f64,
    mscale_all_dim: f64,
    truncate: Option<bool>,

    // In place of all the above, parameters for each type of layer.
    full_attention: Option<Box<Self>>,
    sliding_attention: Option<Box<Self>>,
}

/// Parameters, and where they are for errors.
struct Section<'a> {
    file: &'a Config,
    key: &'static str,
    parameters: &'a RopeParameters,
}

/// Every scaling stretches some waves by `factor`, keeps others, and blends those between.
struct Scaling {
    factor: f64,
    /// For each pair, from 0 if its wave is stretched to 1 if it is kept.
    kept: Vec<f64>,
    magnitude: f64,
    /// The length at which the model was trained without it.
    trained_context: f64,
}

impl Rope {
    pub(super) fn read(file: &Config, config: &LlamaConfig, layer: LayerType) -> Result<Self> {
        file.refuse_unless("rope_interleaved", false)?;
        let rope: RopeConfig = file.deserialize()?;
        let is_local = config.family == Family::Gemma3 && layer == LayerType::Sliding;
        let newer = &rope.rope_parameters;
        let plain = RopeParameters::default();
        let (key, newer) = match (layer, &newer.full_attention, &newer.sliding_attention) {
            (LayerType::Full, Some(own), _) => ("rope_parameters.full_attention", &**own),
            (LayerType::Sliding, _, Some(own)) => ("rope_parameters.sliding_attention", &**own),
            _ => ("rope_parameters", if is_local { &plain } else { newer }),
        };
        let section = match &rope.rope_scaling {
            Some(older) if !is_local => Section { file, key: "rope_scaling", parameters: older },
            _ => Section { file, key, parameters: newer },
        };
        let partial = [rope.partial_rotary_factor, section.parameters.partial_rotary_factor];
        if let Some(factor) = partial.into_iter().flatten().find(|&factor| factor != 1.0) {
            let cause = format!("is {factor}, which is not supported");
            return Err(file.error("partial_rotary_factor", cause));
        }

        let top_theta = match is_local {
            true => rope.rope_local_base_freq.unwrap_or(LOCAL_THETA),
            false => rope.rope_theta.unwrap_or(config.family.rope_theta()),
        };
        let theta = section.parameters.rope_theta.or(newer.rope_theta).unwrap_or(top_theta);
        let unscaled = Rotary::frequencies(config.head_dim(), theta);
        let context = config.max_position_embeddings;
        let Scaling { factor, kept, magnitude, trained_context } =
            section.scaling(&unscaled, theta, context as f64)?;
        let mut frequencies = Vec::new();
        for (&frequency, kept) in unscaled.iter().zip(kept) {
            frequencies.push((f64::from(frequency) * (kept + (1.0 - kept) / factor)) as f32);
        }
        let positions = context.max((trained_context * factor) as usize);
        Ok(Self { frequencies: frequencies.into(), magnitude, positions })
    }
}

impl Section<'_> {
    /// `context` is the file's `max_position_embeddings`.
    fn scaling(&self, frequencies: &[f32], theta: f64, context: f64) -> Result<Scaling> {
        let RopeParameters { rope_type, r#type, factor, .. } = self.parameters;
        let uniform = |factor| Scaling {
            factor,
            kept: vec![0.0; frequencies.len()],
            magnitude: 1.0,
            trained_context: context,
        };
        match rope_type.as_deref().or(r#type.as_deref()) {
            // Dynamic scaling changes nothing within the trained context, and more is refused.
            None | Some("default" | "dynamic") => Ok(uniform(1.0)),
            Some("linear") => Ok(uniform(self.required("factor", *factor)?)),
            Some("llama3") => self.llama3(frequencies, context),
            Some("yarn") => Ok(self.yarn(frequencies.len(), theta, context)),
            Some(other) => {
                Err(self.error("rope_type", &format!("is {other:?}, which is not supported")))
            }
        }
    }

    /// Stretches the waves that fit into the trained context fewer than `low` times, and keeps those
    /// that fit more than `high` times.
    fn llama3(&self, frequencies: &[f32], context: f64) -> Result<Scaling> {
        let parameters = self.parameters;
        let factor = self.required("factor", parameters.factor)?;
        let trained_context = parameters.original_max_position_embeddings.unwrap_or(context);
        let low = self.required("low_freq_factor", parameters.low_freq_factor)?;
        let high = self.required("high_freq_factor", parameters.high_freq_factor)?;
        if high <= low {
            return Err(self.error("high_freq_factor", "must be above `low_freq_factor`"));
        }
        let kept = |&frequency: &f32| {
            let turns = trained_context * f64::from(frequency) / TAU;
            ((turns - low) / (high - low)).clamp(0.0, 1.0)
        };
        let kept = frequencies.iter().map(kept).collect();
        Ok(Scaling { factor, kept, magnitude: 1.0, trained_context })
    }

    /// YaRN (Peng et al., 2023) blends by the index of the pair, and sharpens attention.
    fn yarn(&self, pairs: usize, theta: f64, context: f64) -> Scaling {
        let parameters = self.parameters;
        let trained_context = parameters.original_max_position_embeddings.unwrap_or(context);
        let factor = parameters.factor.unwrap_or(context / trained_context);

        // The pair whose wave fits so often into the trained context.
        let pair_with = |turns: f64| pairs as f64 * (trained_context / (turns * TAU)).log(theta);
        let mut last_kept = pair_with(parameters.beta_fast.unwrap_or(32.0));
        let mut first_stretched = pair_with(parameters.beta_slow.unwrap_or(1.0));
        if parameters.truncate.unwrap_or(true) {
            last_kept = last_kept.floor();
            first_stretched = first_stretched.ceil();
        }
        last_kept = last_kept.max(0.0);
        first_stretched = first_stretched.min((2 * pairs - 1) as f64);
        let ramp = if first_stretched == last_kept { 1e-3 } else { first_stretched - last_kept };
        let kept = |pair: usize| 1.0 - ((pair as f64 - last_kept) / ramp).clamp(0.0, 1.0);

        let sharpening = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let magnitude = match *parameters {
            RopeParameters { attention_factor: Some(given), .. } => given,
            RopeParameters { mscale, mscale_all_dim, .. } if mscale * mscale_all_dim != 0.0 => {
                sharpening(mscale) / sharpening(mscale_all_dim)
            }
            _ => sharpening(1.0),
        };
        Scaling { factor, kept: (0..pairs).map(kept).collect(), magnitude, trained_context }
    }

    fn required(&self, key: &str, value: Option<f64>) -> Result<f64> {
        value.ok_or_else(|| self.error(key, "is missing"))
    }

    fn error(&self, key: &str, cause: &str) -> Error {
        self.file.error(&format!("{}.{key}", self.key), cause)
    }
}
