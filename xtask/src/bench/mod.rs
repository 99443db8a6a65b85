//! `cargo xtask bench`.

mod overheads;
mod package;
mod planning;
mod report;
mod runners;

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;

use self::report::Report;
use self::runners::Runner;
use crate::shell::{self, cargo};

/// Times training steps in each layout, and the machine's limits and the kernels.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Also run these peers, in turn with Meshloom, and check that the losses agree.
    #[arg(long, num_args = 0.., value_delimiter = ',', default_missing_values = ["jax", "torch", "torch-compile"])]
    peers: Vec<Peer>,
    /// A Python that has `xtask/peers/requirements.txt`; without it, one is set up under `target`.
    #[arg(long)]
    python: Option<PathBuf>,
    /// Hugging Face ids or folders, or `stacked-linear`.
    #[arg(long, value_delimiter = ',', default_values = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", STACKED])]
    models: Vec<String>,
    /// One device, or two along the named axis.
    #[arg(long, value_delimiter = ',', default_values = ["single", "data", "fsdp", "tensor", "stage"])]
    layouts: Vec<Layout>,
    /// Steps in each run, the first included [default: 6, or 30 for stacked-linear].
    #[arg(long, value_parser = clap::value_parser!(u32).range(2..))]
    steps: Option<u32>,
    /// How often everything is run; the table has the median and the spread over these.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The language models' batch.
    #[arg(long, default_value_t = 4)]
    batch: u32,
    /// The language models' sequence length.
    #[arg(long, default_value_t = 128)]
    seq: u32,
    /// Run only this part.
    #[arg(long)]
    only: Option<Part>,
}

const STACKED: &str = "stacked-linear";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// The machine's limits, kernels and collectives.
    Micro,
    /// A cached call, eight devices against two, and loading text.
    Overheads,
    /// Whole training steps.
    Steps,
    /// A step of transformers' models through the PyTorch package, against `meshloom train`.
    Package,
    /// The time that planning takes, and the cost model's estimates beside measured steps.
    Planning,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Peer {
    Jax,
    Torch,
    TorchCompile,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Layout {
    Single,
    Data,
    Fsdp,
    Tensor,
    Stage,
}

/// A value as the command line spells it.
fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map_or_else(String::new, |value| value.get_name().into())
}

fn median(figures: impl IntoIterator<Item = f64>) -> f64 {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    figures[(figures.len() - 1) / 2].midpoint(figures[figures.len() / 2])
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let wants = |part| args.only.is_none_or(|only| only == part);
    if wants(Part::Micro) {
        shell::run(&mut cargo("bench --quiet --package meshloom-backend-cpu --bench micro"))?;
    }
    if wants(Part::Overheads) {
        overheads::run(&Runner::set_up(args)?)?;
    }
    if wants(Part::Planning) {
        planning::run(&Runner::set_up(args)?)?;
    }
    // It installs PyTorch, so it runs only when it is named.
    if args.only == Some(Part::Package) {
        package::run(&Runner::set_up(args)?)?;
    }
    if !wants(Part::Steps) {
        return Ok(());
    }
    let runner = Runner::set_up(args)?;
    let mut report = Report::default();
    for round in 1..=args.rounds {
        for model in &args.models {
            let suits = |layout: &&Layout| {
                model != STACKED || matches!(layout, Layout::Single | Layout::Tensor)
            };
            for &layout in args.layouts.iter().filter(suits) {
                for peer in [None].into_iter().chain(args.peers.iter().copied().map(Some)) {
                    let Some(run) = runner.run(model, layout, peer)? else { continue };
                    let who = peer.map_or("meshloom".into(), name);
                    eprintln!(
                        "round {round}: {model}, {}, {who}: {:.4} s",
                        name(layout),
                        run.step_seconds
                    );
                    report.add(model, layout, peer, run);
                }
            }
        }
    }
    print!("{report}");
    report.check_losses()
}
