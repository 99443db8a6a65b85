//! How long planning takes, and how good its estimates and choices are.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use crate::bench::STACKED;
use crate::bench::runners::{Runner, figure};

/// What differs between the sizes of Llama 3, but for the number of layers.
#[derive(Clone, Copy)]
struct Sizes {
    width: usize,
    hidden: usize,
    heads: usize,
}

const SMALL: Sizes = Sizes { width: 4096, hidden: 14336, heads: 32 };
const MEDIUM: Sizes = Sizes { width: 8192, hidden: 28672, heads: 64 };
const LARGE: Sizes = Sizes { width: 16384, hidden: 53248, heads: 128 };

pub(super) fn run(runner: &Runner<'_>) -> Result<()> {
    let plan = |sizes, layers, flags: &str| {
        let folder = runner.target.join("llama-config");
        write_config(&folder, sizes, layers)?;
        let mut command =
            runner.command(&format!("plan --json --dtype bf16 --seq 4096 {flags} --model"))?;
        figure(command.arg(folder), "planning_seconds")
    };
    println!("| Layers | Devices | Planning with marks |\n|---|---|---|");
    for (layers, devices) in [(8, 8), (80, 8), (80, 1024)] {
        let seconds = plan(
            SMALL,
            layers,
            &format!("--batch {devices} --mesh fsdp={},tensor=4", devices / 4),
        )?;
        println!("| {layers} | {devices} | {seconds:.2} s |");
    }
    println!("\n| Model | Target | Search |\n|---|---|---|");
    for (name, sizes, layers, target, batch) in
        [("70B", MEDIUM, 80, "gpu:h100:32x8", 512), ("405B", LARGE, 126, "tpu:v5p:8x8x16", 1024)]
    {
        let seconds = plan(sizes, layers, &format!("--auto --batch {batch} --target {target}"))?;
        println!("| Llama 3 {name} | `{target}` | {seconds:.1} s |");
    }
    println!("\n| Model | Layout | Estimated | Measured |\n|---|---|---|---|");
    for (model, work, steps) in [
        ("openai-community/gpt2", "--batch 4 --seq 128 --dropout 0", "--data synthetic --steps 6"),
        (STACKED, "--batch 64 --seq 2 --optimizer sgd", "--steps 40"),
    ] {
        let layouts = ["data=2", "fsdp=2", "tensor=2", "x=2 --auto"];
        let flags = |layout| format!("--model {model} {work} --clip 0 --mesh {layout}");
        let measured =
            runner.step_seconds(&layouts.map(|layout| format!("{} {steps}", flags(layout))))?;
        for (layout, measured) in layouts.into_iter().zip(measured) {
            let mut plan = runner.command(&format!("plan --json {}", flags(layout)))?;
            let estimated = figure(&mut plan, "estimated_step_seconds")?;
            println!("| {model} | `{layout}` | {estimated:.4} s | {measured:.4} s |");
        }
    }
    Ok(())
}

fn write_config(folder: &Path, sizes: Sizes, layers: usize) -> Result<()> {
    let config = json!({
        "model_type": "llama",
        "hidden_size": sizes.width,
        "intermediate_size": sizes.hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": false,
    });
    std::fs::create_dir_all(folder)?;
    Ok(std::fs::write(folder.join("config.json"), config.to_string())?)
}
