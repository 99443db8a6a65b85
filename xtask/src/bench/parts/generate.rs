//! The time of a token of `meshloom generate`, against that of reading the weights once.
//!
//! The command prints only at its end, so it cannot be stopped at each token. A turn is instead a
//! short run and a long one, whose difference leaves out loading and compiling, and then a probe of
//! the memory's bandwidth.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::weights::bytes_read_for_a_token;
use super::{NEAR_THE_LIMIT, Part};
use crate::bench::compare::Recorder;
use crate::bench::results::{Comparison, Figures, Reference, Subject};
use crate::bench::runners::Runner;
use crate::bench::statistics::median;
use crate::bench::turns::WARM_UP;
use crate::bench::{GPT2, SMOLLM2};
use crate::shell;

/// The short run has compiled both of its programs, and has run each.
const SHORT: u32 = 4;
/// A model is unlikely to end a text that counts.
const PROMPT: &str = "1, 2, 3, 4, 5, 6, 7, 8,";

pub(super) fn run(runner: &Runner<'_>, recorder: &mut Recorder<'_>) -> Result<()> {
    let tokens = runner.args.seq.unwrap_or(128);
    for model in runner.args.language_models_or(&[GPT2, SMOLLM2]) {
        let title = "A token of `generate`, against reading the weights from memory";
        let subject = Part::Generate.subject(title, model, format!("{tokens} tokens"));
        let subject = Subject { target: Some(NEAR_THE_LIMIT), is_limit: true, ..subject };
        recorder.record(subject.clone(), |recorder| measure(runner, recorder, subject, tokens))?;
    }
    Ok(())
}

fn measure(
    runner: &Runner<'_>,
    recorder: &Recorder<'_>,
    subject: Subject,
    tokens: u32,
) -> Result<Comparison> {
    let model = &subject.work;
    // This downloads the model if need be, and brings its file into memory.
    generate(runner, model, SHORT)?;
    let bytes = bytes_read_for_a_token(model)?;
    let probe_steps = WARM_UP + 3;
    let mut probe =
        runner.probe("the bandwidth", &format!("read {bytes} --steps {probe_steps}"))?;

    let mut ours = Vec::new();
    let mut limits = Vec::new();
    let turns = runner.args.steps().saturating_sub(WARM_UP).max(1);
    for _ in 0..turns * runner.args.rounds.unwrap_or(1) {
        let short = generate(runner, model, SHORT)?;
        let long = generate(runner, model, SHORT + tokens)?;
        ours.push((long - short) / f64::from(tokens));
        let reading = recorder.take_turns(&mut [&mut probe], probe_steps)?.remove(0);
        limits.push(median(reading.seconds));
    }

    let figures = |turns: &[f64]| Figures { seconds: median(turns.to_vec()), ..Figures::default() };
    let (our_figures, limit) = (figures(&ours), figures(&limits));
    ensure!(our_figures.seconds > 0.0, "the tokens take too little time to tell; raise --seq");
    let gigabytes = bytes as f64 / 1e9;
    let (rate, bandwidth) = (1.0 / our_figures.seconds, gigabytes / limit.seconds);
    eprintln!("  {rate:.1} tokens/s of {gigabytes:.3} GB each; memory gives {bandwidth:.1} GB/s");
    let references = vec![Reference::new(&probe.name, limit, &ours, &limits)];
    Ok(Comparison { subject, figures: our_figures, references })
}

/// The seconds of a whole run that makes `tokens` tokens.
fn generate(runner: &Runner<'_>, model: &str, tokens: u32) -> Result<f64> {
    #[derive(Deserialize)]
    struct Output {
        token_ids: Vec<u32>,
    }

    let mut command = runner.command(&format!("generate --json --tokens {tokens}"))?;
    command.args(["--model", model, "--prompt", PROMPT]);
    let start = Instant::now();
    let output = shell::output(&mut command)?;
    let seconds = start.elapsed().as_secs_f64();
    let made = serde_json::from_str::<Output>(&output)?.token_ids.len();
    ensure!(made == tokens as usize, "the text ended after {made} tokens; lower --seq");
    Ok(seconds)
}
