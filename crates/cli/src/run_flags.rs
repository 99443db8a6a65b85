//! The flags of `train` that `plan` has no use for.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::ValueEnum;
use meshloom::train::data::{Order, TokenType};
use meshloom::train::{Dataset, Recipe};

use crate::recipe::Precision;

/// What matters to a run, and not to the program of its step.
#[derive(clap::Args)]
#[command(next_help_heading = "Run")]
pub(crate) struct RunFlags {
    /// Ignore the model's weights, and draw new ones
    #[arg(long)]
    from_scratch: bool,
    /// Text, records (JSON, CSV, TSV, Parquet), token ids (.npy, .bin), a folder of them, or
    /// `synthetic`; any number of times [default: built-in text]
    #[arg(long, value_name = "PATH")]
    data: Vec<PathBuf>,
    /// The field or column with the text [default: text]
    #[arg(long, value_name = "NAME")]
    text_field: Option<String>,
    /// The ids of a .bin that has no header and no .idx [default: u16]
    #[arg(long, value_name = "TYPE")]
    token_type: Option<IdType>,
    /// The order of the rows [default: shuffled, and sequential for `synthetic`]
    #[arg(long)]
    order: Option<RowOrder>,
    /// The steps of the run, resumed ones included [default: 100]
    #[arg(long)]
    steps: Option<usize>,
    /// In place of --steps, the passes over the data
    #[arg(long, value_name = "N", conflicts_with = "steps")]
    epochs: Option<usize>,
    /// Decides the initial weights, the order of the rows and the dropout masks
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The highest learning rate [default: 1e-4]
    #[arg(long, value_name = "RATE")]
    lr: Option<f64>,
    /// How the rate changes after the warm-up
    #[arg(long, default_value = "constant")]
    lr_schedule: RateSchedule,
    /// The rate at which the cosine ends
    #[arg(long, value_name = "RATE", default_value_t = 0.0)]
    min_lr: f64,
    /// How much of each of AdamW's two moments stays
    #[arg(long, value_name = "B1,B2", value_delimiter = ',', default_value = "0.9,0.999")]
    betas: Vec<f64>,
    /// What AdamW adds to its denominator
    #[arg(long, default_value = "1e-8")]
    epsilon: f64,
    /// The steps over which the rate rises
    #[arg(long, value_name = "STEPS", default_value_t = 0)]
    warmup: usize,
    /// Keep this fraction of the data out of training, and report its loss
    #[arg(long, value_name = "FRACTION", default_value_t = 0.0)]
    held_out: f64,
    /// In place of --held-out, report the loss of these files
    #[arg(long, value_name = "PATH")]
    eval_data: Vec<PathBuf>,
    /// Evaluate the held-out data this often, and not only at the start and the end
    #[arg(long, value_name = "STEPS", default_value_t = 0)]
    eval_every: usize,
    /// The most held-out batches that one evaluation reads
    #[arg(long, value_name = "COUNT", default_value_t = 16)]
    eval_batches: usize,
    /// Where checkpoints go; the last step is always saved
    #[arg(long, value_name = "DIR")]
    checkpoint_dir: Option<PathBuf>,
    /// Save this often, in the background
    #[arg(long, value_name = "STEPS", default_value_t = 0)]
    save_every: usize,
    /// How many checkpoints to keep
    #[arg(long, value_name = "COUNT", default_value_t = 3)]
    keep_last: usize,
    /// Go on from the newest good checkpoint, on any mesh
    #[arg(long)]
    resume: bool,
    /// Write the trained model as a Hugging Face folder, in place of any model there
    #[arg(long, value_name = "DIR")]
    export: Option<PathBuf>,
    /// The type of the exported weights
    #[arg(long, value_name = "DTYPE", default_value = "f32", requires = "export")]
    export_dtype: Precision,
    /// The most that one file of the exported weights holds [default: 5GB]
    #[arg(long, value_name = "SIZE", requires = "export")]
    export_shard_size: Option<ByteSize>,
    /// Write the trained adapters as a peft folder; --export merges them into the weights
    #[arg(long, value_name = "DIR")]
    export_adapter: Option<PathBuf>,
    /// Write TensorBoard's events to this folder
    #[arg(long, value_name = "DIR")]
    pub(crate) log_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum IdType {
    U16,
    U32,
    I32,
    I64,
}

#[derive(Clone, Copy, ValueEnum)]
enum RowOrder {
    Shuffled,
    Sequential,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum RateSchedule {
    Constant,
    Cosine,
}

impl RunFlags {
    pub(crate) fn apply(&self, recipe: &mut Recipe) -> Result<()> {
        recipe.data = match &self.data[..] {
            [] => Dataset::BuiltIn,
            [name] if name.as_os_str() == "synthetic" => Dataset::Synthetic,
            paths => Dataset::Files(paths.into()),
        };
        recipe.text_field.clone_from(&self.text_field);
        recipe.token_type = self.token_type.map(|ty| match ty {
            IdType::U16 => TokenType::U16,
            IdType::U32 => TokenType::U32,
            IdType::I32 => TokenType::I32,
            IdType::I64 => TokenType::I64,
        });
        recipe.order = match (self.order, &recipe.data) {
            (Some(RowOrder::Sequential), _) | (None, Dataset::Synthetic) => Order::Sequential,
            _ => Order::Shuffled,
        };
        recipe.from_scratch = self.from_scratch;
        recipe.seed = self.seed;
        recipe.steps = self.steps.unwrap_or(recipe.steps);
        recipe.epochs = self.epochs;
        recipe.rate = self.lr.unwrap_or(recipe.rate);
        recipe.cosine = self.lr_schedule == RateSchedule::Cosine;
        recipe.lowest_rate = self.min_lr;
        recipe.warmup = self.warmup;
        ensure!(self.betas.len() == 2, "--betas takes two numbers, as in 0.9,0.95");
        recipe.betas = (self.betas[0], self.betas[1]);
        recipe.epsilon = self.epsilon;
        recipe.eval_data.clone_from(&self.eval_data);
        recipe.held_out = self.held_out;
        recipe.eval_every = self.eval_every;
        recipe.eval_batches = self.eval_batches;
        recipe.save_every = self.save_every;
        recipe.keep_last = self.keep_last;
        recipe.resume = self.resume;
        recipe.checkpoint_dir = self.checkpoint_dir.clone();
        recipe.export = self.export.clone();
        recipe.export_dtype = self.export_dtype.into();
        recipe.export_shard_bytes = self.export_shard_size.map(|size| size.as_u64());
        recipe.export_adapter = self.export_adapter.clone();
        Ok(())
    }
}
