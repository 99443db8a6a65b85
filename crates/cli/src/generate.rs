//! `meshloom generate`.

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressIterator};
use meshloom::mesh::MeshShape;
use meshloom::models::{Generator, LanguageModel, Repo};
use meshloom::prelude::*;
use serde_json::json;

use crate::exit::print;
use crate::flags::{BackendFlags, MeshFlags};

/// Continue a text with a language model
#[derive(clap::Args)]
#[command(after_help = "Example:\n  \
    meshloom generate --model openai-community/gpt2 --prompt 'A loom is' --tokens 20 --mesh tensor=2")]
pub(crate) struct Args {
    /// A Hugging Face id or folder
    #[arg(long, value_name = "ID|DIR")]
    model: String,
    /// The text to continue
    #[arg(long, allow_hyphen_values = true)]
    prompt: String,
    /// The most tokens to add; the model's end-of-text token stops it earlier
    #[arg(long, default_value_t = 32)]
    tokens: usize,
    /// Above 0, tokens are drawn at random instead of greedily
    #[arg(long, default_value_t = 0.0)]
    temperature: f64,
    /// Decides the random draws
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    mesh: MeshFlags,
    #[command(flatten)]
    backend: BackendFlags,
}

pub(crate) fn run(args: &Args, json: bool) -> Result<()> {
    ensure!(args.temperature >= 0.0, "--temperature must be a number from 0 up");
    args.backend.run(|runtime| {
        let mesh = mesh(args, runtime)?;
        let repo = Repo::open(&args.model)?;
        let end_tokens = repo.config()?.end_of_text()?;
        let tokenizer = repo.tokenizer()?;
        let model = LanguageModel::for_inference(&repo)?;
        let model = model.shard(&mesh, &model.layout(&mesh))?;

        let prompt = tokenizer.encode_prompt(&args.prompt)?;
        let generator = Generator::greedy(&model, &mesh, &prompt, args.tokens)?
            .sampling(args.temperature, args.seed);
        let mut ids = Vec::new();
        for id in generator.progress_with(ProgressBar::new(args.tokens as u64)) {
            let id = id?;
            ids.push(id);
            if end_tokens.contains(&id) {
                break;
            }
        }

        let text = tokenizer.decode(&ids)?;
        if json {
            print(json!({ "text": text, "token_ids": ids }))
        } else {
            print(format!("{}{text}", args.prompt))
        }
    })
}

/// The mesh that the flags ask for, or one device.
fn mesh(args: &Args, runtime: &Runtime) -> Result<Mesh> {
    let shape = match &args.mesh.mesh {
        Some(shape) => shape.clone(),
        None => MeshShape::unnamed([1])?,
    };
    let mesh = args.mesh.on(&shape, runtime)?;
    let splits_the_model = ["tensor", "fsdp"].iter().any(|axis| mesh.find_axis(axis).is_ok());
    if mesh.size() > 1 && !splits_the_model {
        tracing::warn!(
            "only the axes `tensor` and `fsdp` split the model, so every device does all the work"
        );
    }
    Ok(mesh)
}
