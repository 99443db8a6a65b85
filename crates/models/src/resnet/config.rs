//! ResNet's `config.json`.

use meshloom_nn::Activation;
use serde::Deserialize;

use crate::settings::size;
use crate::{Config, Result};

/// The fields and defaults of transformers' `ResNetConfig`.
#[derive(Deserialize)]
#[serde(default)]
pub(super) struct ResNetConfig {
    #[serde(deserialize_with = "size")]
    pub(super) num_channels: usize,
    #[serde(deserialize_with = "size")]
    pub(super) embedding_size: usize,
    pub(super) hidden_sizes: Vec<usize>,
    pub(super) depths: Vec<usize>,
    pub(super) layer_type: LayerType,
    pub(super) hidden_act: Activation,
    pub(super) downsample_in_first_stage: bool,
    pub(super) downsample_in_bottleneck: bool,
    #[serde(deserialize_with = "size")]
    num_labels: Option<usize>,
    id2label: Option<serde_json::Map<String, serde_json::Value>>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum LayerType {
    Basic,
    Bottleneck,
}

impl Default for ResNetConfig {
    fn default() -> Self {
        Self {
            num_channels: 3,
            embedding_size: 64,
            hidden_sizes: vec![256, 512, 1024, 2048],
            depths: vec![3, 4, 6, 3],
            layer_type: LayerType::Bottleneck,
            hidden_act: Activation::Relu,
            downsample_in_first_stage: false,
            downsample_in_bottleneck: false,
            num_labels: None,
            id2label: None,
        }
    }
}

impl ResNetConfig {
    pub(super) fn read(file: &Config) -> Result<Self> {
        file.refuse_unless("model_type", "resnet")?;
        let config: Self = file.deserialize()?;
        let Self { hidden_sizes, depths, .. } = &config;
        let in_range = depths.len() <= 16
            && depths.iter().all(|&depth| depth <= 256)
            && hidden_sizes.iter().all(|width| (4..=1 << 16).contains(width));
        if hidden_sizes.len() != depths.len() || !in_range {
            return Err(file.error(
                "depths",
                "must pair up to 16 depths of at most 256 with `hidden_sizes` of 4 to 65536",
            ));
        }
        Ok(config)
    }

    pub(super) fn num_labels(&self) -> usize {
        self.num_labels.or(self.id2label.as_ref().map(|labels| labels.len())).unwrap_or(2)
    }
}
