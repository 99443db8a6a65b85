//! The `meshloom` command: a thin shell over the crates, with one module a subcommand.

mod exit;
mod flags;
mod shards;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::EnvFilter;

/// Write a model once, for one device, and train it on a mesh of many.
#[derive(Parser)]
#[command(name = "meshloom", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print only JSON on standard output
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    Shards(shards::Args),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(meshloom completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let Cli { command, json } = Cli::parse();
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("warn"));
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();
    exit::status(match command {
        Command::Shards(args) => shards::run(&args, json),
        Command::Completions { shell } => completions(shell),
    })
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "meshloom", &mut script);
    exit::print(String::from_utf8(script)?)
}
