//! `cargo xtask bench`.
//!
//! Each of the [`parts`] names programs that do the same work. They take [`turns`] step by step,
//! [`compare`] makes ratios of the turns, and the [`results`] become a [`report`] and a [`chart`].

mod chart;
mod compare;
mod group;
mod interrupt;
mod losses;
mod parts;
mod peers;
mod report;
mod results;
mod runners;
mod statistics;
mod training;
mod turns;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, value_parser};

use self::compare::Recorder;
use self::parts::Part;
use self::peers::Peer;
use self::results::Comparison;
use self::runners::Runner;

const GPT2: &str = "openai-community/gpt2";
const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M";
const STACKED: &str = "stacked-linear";
const ALL_PEERS: [&str; 3] = ["jax", "torch", "torch-compile"];

/// Times Meshloom against its peers and the machine's limits. Programs take turns step by step.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only these parts [default: those up to `generate`, and `programs` with --programs].
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// Also run these peers, and check that the losses agree: `jax`, `torch` or `torch-compile`.
    /// Each takes `+tcmalloc`, and JAX `+scan` and `+builtin` (attention), as in `jax+scan+tcmalloc`.
    #[arg(long, num_args = 0.., value_delimiter = ',', value_parser = Peer::parse, default_missing_values = ALL_PEERS)]
    peers: Vec<Peer>,
    /// How many peers are alive beside Meshloom at a time. Lower it if memory is short.
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u32).range(1..))]
    peers_at_once: u32,
    /// A Python that has `xtask/peers/requirements.txt`; without it, one is set up under `target`.
    #[arg(long)]
    python: Option<PathBuf>,
    /// A Python that has Meshloom's PyTorch package; without it, one is set up under `target`.
    #[arg(long)]
    package_python: Option<PathBuf>,
    /// The `meshloom` command to time, such as an older one; without it, one is built.
    #[arg(long)]
    meshloom: Option<PathBuf>,
    /// Hugging Face ids or folders, or `stacked-linear` [default: each part's own].
    #[arg(long, value_delimiter = ',')]
    models: Vec<String>,
    /// One device, or two along the named axis [default: each part's own].
    #[arg(long, value_delimiter = ',')]
    layouts: Vec<Layout>,
    /// The types in which `transformers` computes.
    #[arg(long, value_delimiter = ',', default_values = ["f32", "bf16"])]
    dtypes: Vec<Dtype>,
    /// A folder of StableHLO programs (`*.mlir`), or one of them.
    #[arg(long)]
    programs: Option<PathBuf>,
    /// Steps in each run, of which two warm up; an interval takes 8 [default: 11, or 30 for stacked-linear].
    #[arg(long, value_parser = value_parser!(u32).range(2..))]
    steps: Option<u32>,
    /// How often the programs are started anew; the turns of all rounds count [default: 1, or 3 for
    /// `overheads` and `planning`].
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// The batch [default: 4, or 8 for `transformers` and 16 for `resnet`].
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    batch: Option<u32>,
    /// The sequence length, and the tokens that `generate` makes [default: 128].
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    seq: Option<u32>,
    /// The height and width of images, in pixels.
    #[arg(long, default_value_t = 224)]
    side: u32,
    /// The relative error within which losses must agree [default: 2e-4 to 2e-3, or 3e-2 in bf16].
    #[arg(long)]
    tolerance: Option<f64>,
    /// Add each result to this file of JSON lines.
    #[arg(long)]
    results: Option<PathBuf>,
    /// Run nothing, and show the latest results in --results, or those of the parts in --only.
    #[arg(long, requires = "results")]
    report: bool,
    /// Draw the ratios of the tables in this SVG file.
    #[arg(long)]
    chart: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Layout {
    Single,
    Data,
    Fsdp,
    Tensor,
    Stage,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Dtype {
    F32,
    Bf16,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    if let Some(path) = &args.results {
        if args.report {
            let mut comparisons = results::read(path)?;
            if !args.only.is_empty() {
                let parts: Vec<_> = args.only.iter().copied().map(name).collect();
                let place =
                    |row: &Comparison| parts.iter().position(|part| *part == row.subject.part);
                comparisons.retain(|comparison| place(comparison).is_some());
                comparisons.sort_by_key(place);
            }
            ensure!(!comparisons.is_empty(), "{} has no such results", path.display());
            return show(args, &comparisons);
        }
        // A file that cannot be written is refused before the work.
        results::open(path)?;
    }

    let runner = Runner::new(args)?;
    let mut recorder = Recorder::new(args)?;
    let outcome = args.parts().into_iter().try_for_each(|part| part.run(&runner, &mut recorder));
    // What was measured before an error is still worth showing.
    show(args, &recorder.comparisons)?;
    outcome?;
    ensure!(recorder.failures.is_empty(), "these failed:\n  {}", recorder.failures.join("\n  "));
    Ok(())
}

fn show(args: &Args, comparisons: &[Comparison]) -> Result<()> {
    print!("{}", report::tables(comparisons));
    if let Some(path) = &args.chart
        && !comparisons.is_empty()
    {
        let written = fs::write(path, chart::draw(comparisons));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

impl Args {
    fn parts(&self) -> Vec<Part> {
        if !self.only.is_empty() {
            return self.only.clone();
        }
        Part::USUAL.into_iter().chain(self.programs.is_some().then_some(Part::Programs)).collect()
    }

    fn models_or<'a>(&'a self, usual: &[&'a str]) -> Vec<&'a str> {
        if self.models.is_empty() {
            return usual.to_vec();
        }
        self.models.iter().map(String::as_str).collect()
    }

    fn language_models_or<'a>(&'a self, usual: &[&'a str]) -> Vec<&'a str> {
        self.models_or(usual).into_iter().filter(|&model| model != STACKED).collect()
    }

    /// Those of a part's layouts that are asked for, or all.
    fn layouts_among(&self, possible: &[Layout]) -> Vec<Layout> {
        let is_wanted = |layout: &Layout| self.layouts.is_empty() || self.layouts.contains(layout);
        possible.iter().copied().filter(is_wanted).collect()
    }

    fn layouts_or_single(&self) -> Vec<Layout> {
        if self.layouts.is_empty() { vec![Layout::Single] } else { self.layouts.clone() }
    }

    /// For the parts that have nothing but peers to compare with.
    fn peers_or_all(&self) -> Vec<Peer> {
        if !self.peers.is_empty() {
            return self.peers.clone();
        }
        ALL_PEERS.map(|name| Peer::parse(name).expect("these are peers")).into()
    }

    /// Nine timed turns are the fewest whose interval leaves out the lowest and the highest.
    fn steps(&self) -> u32 {
        self.steps.unwrap_or(turns::WARM_UP + 9)
    }

    fn rounds_of_whole_runs(&self) -> u32 {
        self.rounds.unwrap_or(3)
    }
}

/// A value as the command line spells it.
fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map_or_else(String::new, |value| value.get_name().into())
}
