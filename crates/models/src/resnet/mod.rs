//! ResNet.

mod config;

use meshloom_hub::Stored;
use meshloom_nn::{Activation, BatchNorm, Conv, Linear};
use meshloom_tensor::{Rng, Tensor, Tree};

use self::config::{LayerType, ResNetConfig};
use crate::stored::{self, in_base_model};
use crate::{Config, Repo, Result};

/// ResNet v1.5 for classifying images of `[batch, height, width, channels]`.
#[derive(Clone, Debug, Tree)]
pub struct ResNet {
    stem: Unit,
    stages: Vec<Stage>,
    classifier: Linear,
    activation: Activation,
}

#[derive(Clone, Debug, Tree)]
struct Stage {
    layers: Vec<Block>,
}

#[derive(Clone, Debug, Tree)]
struct Block {
    shortcut: Option<Unit>,
    layer: Vec<Unit>,
}

#[derive(Clone, Debug, Tree)]
struct Unit {
    convolution: Conv,
    normalization: BatchNorm,
}

impl ResNet {
    /// The logits, by the running statistics.
    pub fn forward(&self, images: &Tensor) -> Tensor {
        self.logits(images, |unit, x| unit.normalization.forward(&unit.convolution.forward(x)))
    }

    /// The logits, by the batch's statistics, and the next running statistics.
    pub fn forward_training(&self, images: &Tensor) -> (Tensor, Vec<Tensor>) {
        let mut statistics = Vec::new();
        let logits = self.logits(images, |unit, x| {
            let (y, next) = unit.normalization.forward_training(&unit.convolution.forward(x));
            statistics.extend(next);
            y
        });
        (logits, statistics)
    }

    /// The model with the statistics that [`forward_training`](Self::forward_training) gave.
    #[must_use]
    #[track_caller]
    pub fn with_statistics(&self, statistics: Vec<Tensor>) -> Self {
        let named = self.named_tensors();
        let places: Vec<_> =
            (0..named.len()).filter(|&place| named[place].0.contains(".running_")).collect();
        if places.len() != statistics.len() {
            let failed = Tensor::invalid(format!(
                "the model has {} running statistics, but was given {}",
                places.len(),
                statistics.len()
            ));
            return self.map(|_| failed.clone());
        }
        let mut tensors: Vec<_> = self.tensors().into_iter().cloned().collect();
        for (place, statistic) in places.into_iter().zip(statistics) {
            tensors[place] = statistic;
        }
        self.with_tensors(tensors)
    }

    /// Runs the units in the order of their fields, which `with_statistics` relies on.
    fn logits(&self, images: &Tensor, mut run: impl FnMut(&Unit, &Tensor) -> Tensor) -> Tensor {
        let mut x = self.activation.forward(&run(&self.stem, images)).max_pool(3, 2, 1);
        for block in self.stages.iter().flat_map(|stage| &stage.layers) {
            let shortcut = match &block.shortcut {
                Some(unit) => run(unit, &x),
                None => x.clone(),
            };
            let mut branch = run(&block.layer[0], &x);
            for unit in &block.layer[1..] {
                branch = run(unit, &self.activation.forward(&branch));
            }
            x = self.activation.forward(&(branch + shortcut));
        }
        self.classifier.forward(&x.mean([1, 2]))
    }
}

impl ResNet {
    /// The model that `config` describes, with initial weights.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        let config = ResNetConfig::read(config)?;
        let stem = Unit::new(rng, config.num_channels, config.embedding_size, 7, 2);
        let mut inputs = config.embedding_size;
        let mut stages = Vec::new();
        for (&outputs, &depth) in config.hidden_sizes.iter().zip(&config.depths) {
            let downsamples = !stages.is_empty() || config.downsample_in_first_stage;
            let mut layers = Vec::new();
            for index in 0..depth {
                let stride = if index == 0 && downsamples { 2 } else { 1 };
                layers.push(Block::new(&config, rng, inputs, outputs, stride));
                inputs = outputs;
            }
            stages.push(Stage { layers });
        }
        let classifier = Linear::new(rng, inputs, config.num_labels());
        Ok(Self { stem, stages, classifier, activation: config.hidden_act })
    }

    /// The model in a folder or on the Hub, such as `microsoft/resnet-50`.
    pub fn from_pretrained(repo: &Repo) -> Result<Self> {
        let model = Self::new(&repo.config()?, &mut Rng::new(0))?;
        stored::weights(repo)?.load_with(&model, |path| match path.split_once('.') {
            Some(("stem", rest)) => in_base_model("resnet", &format!("embedder.embedder.{rest}")),
            Some(("classifier", rest)) => Stored::named(format!("classifier.1.{rest}")),
            _ => in_base_model("resnet", &format!("encoder.{path}")),
        })
    }
}

impl Block {
    fn new(
        config: &ResNetConfig,
        rng: &mut Rng,
        inputs: usize,
        outputs: usize,
        stride: usize,
    ) -> Self {
        let layer = match config.layer_type {
            LayerType::Basic => vec![
                Unit::new(rng, inputs, outputs, 3, stride),
                Unit::new(rng, outputs, outputs, 3, 1),
            ],
            LayerType::Bottleneck => {
                let narrow = outputs / 4;
                let strides_first = config.downsample_in_bottleneck;
                vec![
                    Unit::new(rng, inputs, narrow, 1, if strides_first { stride } else { 1 }),
                    Unit::new(rng, narrow, narrow, 3, if strides_first { 1 } else { stride }),
                    Unit::new(rng, narrow, outputs, 1, 1),
                ]
            }
        };
        let changes_shape = inputs != outputs || stride > 1;
        let shortcut = changes_shape.then(|| Unit::new(rng, inputs, outputs, 1, stride));
        Self { shortcut, layer }
    }
}

impl Unit {
    fn new(rng: &mut Rng, inputs: usize, outputs: usize, size: usize, stride: usize) -> Self {
        Self {
            convolution: Conv::square(rng, inputs, outputs, size, stride),
            normalization: BatchNorm::new(outputs),
        }
    }
}
