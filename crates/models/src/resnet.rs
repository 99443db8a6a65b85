//! ResNet.

use meshloom_nn::{Activation, BatchNorm, Conv, Linear};
use meshloom_tensor::{Rng, Tensor, Tree};

use crate::weights::{self, Stored};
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
            let shortcut = block.shortcut.as_ref().map_or(x.clone(), |unit| run(unit, &x));
            let first = run(&block.layer[0], &x);
            let branch = block.layer[1..]
                .iter()
                .fold(first, |y, unit| run(unit, &self.activation.forward(&y)));
            x = self.activation.forward(&(branch + shortcut));
        }
        self.classifier.forward(&x.mean([1, 2]))
    }
}

impl ResNet {
    /// The model that `config` describes, with initial weights.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        config.only("model_type", "resnet")?;
        let widths: Vec<usize> = config.or("hidden_sizes", vec![256, 512, 1024, 2048])?;
        let depths: Vec<usize> = config.or("depths", vec![3, 4, 6, 3])?;
        let in_range = widths.iter().all(|width| (4..=1 << 16).contains(width))
            && depths.iter().all(|&depth| depth <= 256);
        if widths.len() != depths.len() || depths.len() > 16 || !in_range {
            return Err(config.error(
                "depths",
                "must pair up to 16 depths of at most 256 with `hidden_sizes` of 4 to 65536",
            ));
        }
        let is_basic = match &*config.or("layer_type", "bottleneck".to_owned())? {
            "basic" => true,
            "bottleneck" => false,
            other => return Err(config.unsupported("layer_type", other)),
        };
        let strides_early = config.or("downsample_in_bottleneck", false)?;
        let first_stride = 1 + usize::from(config.or("downsample_in_first_stage", false)?);
        let labels =
            config.get::<serde_json::Map<_, _>>("id2label")?.map_or(2, |labels| labels.len());

        let mut unit = |inputs, outputs, size, stride| Unit {
            convolution: Conv::square(rng, inputs, outputs, size, stride),
            normalization: BatchNorm::new(outputs),
        };
        let mut inputs = config.size(&["embedding_size"], Some(64))?;
        let stem = unit(config.size(&["num_channels"], Some(3))?, inputs, 7, 2);
        let mut stages = Vec::new();
        for (outputs, depth) in widths.into_iter().zip(depths) {
            let block = |index| {
                let stride = if index > 0 {
                    1
                } else if stages.is_empty() {
                    first_stride
                } else {
                    2
                };
                let (inputs, narrow) = (std::mem::replace(&mut inputs, outputs), outputs / 4);
                let (early, late) = if strides_early { (stride, 1) } else { (1, stride) };
                let layer = if is_basic {
                    vec![unit(inputs, outputs, 3, stride), unit(outputs, outputs, 3, 1)]
                } else {
                    vec![
                        unit(inputs, narrow, 1, early),
                        unit(narrow, narrow, 3, late),
                        unit(narrow, outputs, 1, 1),
                    ]
                };
                Block {
                    shortcut: (inputs != outputs || stride > 1)
                        .then(|| unit(inputs, outputs, 1, stride)),
                    layer,
                }
            };
            let layers = (0..depth).map(block).collect();
            stages.push(Stage { layers });
        }
        let classifier = Linear::new(rng, inputs, config.size(&["num_labels"], Some(labels))?);
        Ok(Self { stem, stages, classifier, activation: config.activation("hidden_act", "relu")? })
    }

    /// The model in a folder or on the Hub, such as `microsoft/resnet-50`.
    pub fn from_pretrained(repo: &Repo) -> Result<Self> {
        weights::load(&Self::new(&repo.config()?, &mut Rng::new(0))?, repo, |path| {
            Stored::whole(match path.split_once('.') {
                Some(("stem", rest)) => format!("resnet.embedder.embedder.{rest}"),
                Some(("classifier", rest)) => format!("classifier.1.{rest}"),
                _ => format!("resnet.encoder.{path}"),
            })
        })
    }
}
