//! The time and memory that tokenizing a text takes, at one and at ten times its size.
//!
//! `cargo run --release -p meshloom-train --example load_text -- openai-community/gpt2 README.md`

use std::error::Error;
use std::io::Write;
use std::time::Instant;

use meshloom_models::Repo;
use meshloom_train::data::{Tokens, Vocabulary};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, sample] = &arguments[..] else { return Err("give a model and a text file".into()) };
    let repo = Repo::open(model)?;
    let sample = std::fs::read(sample)?;
    let size = repo.config()?.get("vocab_size")?.ok_or("the model has no `vocab_size`")?;
    let vocabulary = Vocabulary { size, end_of_text: None, tokenizer: &|| repo.tokenizer() };
    for megabytes in [2usize, 20] {
        let mut file = tempfile::NamedTempFile::new()?;
        for _ in 0..(megabytes << 20).div_ceil(sample.len().max(1)) {
            file.write_all(&sample)?;
        }
        let start = Instant::now();
        let tokens = Tokens::open(file.path(), &vocabulary)?.len();
        let seconds = start.elapsed().as_secs_f64();
        let status = std::fs::read_to_string("/proc/self/status")?;
        let peak =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default().trim();
        println!("{megabytes} MiB: {tokens} tokens in {seconds:.2} s, with a peak of {peak}");
    }
    Ok(())
}
