//! Fine-tunes BERT, from its published weights, to tell good reviews from bad ones.
//!
//! `cargo run --release -p meshloom --example bert -- [MESH [STEPS [CHECKPOINT_DIR]]]`
//!
//! The mesh is `tensor=2` by default, and may have the axes `data`, `fsdp`, `tensor` and `stage`.
//! The first run downloads 440 MB.

mod model;
mod reviews;

use meshloom::hub::{Repo, Tokenizer};
use meshloom::nn::ParameterGroup;
use meshloom::prelude::*;
use meshloom::train::data::Examples;
use meshloom::train::{TrainOptions, Trainer};

use crate::model::{Batch, Classifier, MaskedLm, Tokens};
use crate::reviews::Reviews;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const MODEL: &str = "google-bert/bert-base-uncased";

/// Every row is padded to so many tokens, so that one compiled step serves all batches.
const ROW_LENGTH: usize = 16;

/// The id of `[PAD]` in BERT's vocabulary.
const PADDING_ID: u32 = 0;

struct Example {
    ids: Vec<u32>,
    label: i32,
}

fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let mesh = Runtime::current()?.mesh(args.next().as_deref().unwrap_or("tensor=2"))?;
    let steps = args.next().as_deref().unwrap_or("20").parse()?;

    let repo = Repo::open(MODEL)?;
    let tokenizer = repo.tokenizer()?;
    check_pretrained(&repo, &tokenizer)?;

    let mut options = TrainOptions::new(8, steps, 5e-5);
    options.warmup = steps / 10;
    options.cosine = true;
    options.eval_every = 5;
    options.groups = vec![
        ParameterGroup::new("**.bias").weight_decay(0.0),
        ParameterGroup::new("**.norm.*").weight_decay(0.0),
    ];
    options.checkpoint_dir = args.next().map(Into::into);
    options.resume = options.checkpoint_dir.is_some();

    // So few sentences could teach the embeddings nothing, and frozen they need no optimizer state.
    let model = Classifier::pretrained(&repo, 2)?.freeze("bert.embeddings.**")?;
    let data = Examples::new(encode(&reviews::TRAINING, &tokenizer)?, collate)
        .held_out(encode(&reviews::HELD_OUT, &tokenizer)?);
    Trainer::with_model(model, data, options, &mesh)?.run(|trainer, step| {
        print!("step {:2}: loss {:.4} in {:.1} s", step.step, step.loss, step.seconds);
        if let Some(scores) = trainer.held_out_scores() {
            let percent = 100.0 * scores.metrics["accuracy"];
            print!("; held out: loss {:.4}, accuracy {percent:.0}%", scores.loss);
        }
        println!();
    })?;
    Ok(())
}

/// Shows that the forward pass is BERT's: it fills in a word, and padding changes nothing.
fn check_pretrained(repo: &Repo, tokenizer: &Tokenizer) -> Result<()> {
    let prompt = "the capital of france is [MASK] .";
    let ids = tokenizer.encode_prompt(prompt)?;
    let mask_id = tokenizer.encode("[MASK]")?[0];
    let masked = ids.iter().position(|&id| id == mask_id).ok_or("the prompt has no mask")?;

    let model = MaskedLm::pretrained(repo)?;
    let logits = model.logits(&pad(&[&ids], ids.len()));
    let padded_logits = model.logits(&pad(&[&ids], ROW_LENGTH)).slice(1, 0..ids.len());
    let change: f32 = (padded_logits - &logits).abs().max(..).item()?;
    let (probability, id) = logits.slice(1, masked..masked + 1).softmax(-1).top_k(1);
    let word = tokenizer.decode(&[id.cast(DType::U32).item()?])?;

    println!("{prompt} -> {word} ({:.4})", probability.item::<f32>()?);
    println!("padding changes a logit by at most {change:.1e}");
    if word != "paris" || change > 1e-3 {
        return Err("the pretrained model does not behave as BERT does".into());
    }
    Ok(())
}

fn encode(reviews: &Reviews, tokenizer: &Tokenizer) -> Result<Vec<Example>> {
    let mut examples = Vec::new();
    for (label, texts) in [(0, reviews.negative), (1, reviews.positive)] {
        for text in texts {
            let ids = tokenizer.encode_prompt(text)?;
            if ids.len() > ROW_LENGTH {
                return Err(format!("`{text}` has more than {ROW_LENGTH} tokens").into());
            }
            examples.push(Example { ids, label });
        }
    }
    Ok(examples)
}

fn collate(examples: &[&Example]) -> Batch {
    let rows: Vec<&[u32]> = examples.iter().map(|example| &example.ids[..]).collect();
    let labels: Vec<i32> = examples.iter().map(|example| example.label).collect();
    Batch { tokens: pad(&rows, ROW_LENGTH), labels: Tensor::new([labels.len()], &labels) }
}

fn pad(rows: &[&[u32]], length: usize) -> Tokens {
    let mut ids = Vec::new();
    let mut mask = Vec::new();
    for row in rows {
        for position in 0..length {
            ids.push(row.get(position).copied().unwrap_or(PADDING_ID));
            mask.push(position < row.len());
        }
    }
    let shape = [rows.len(), length];
    Tokens { ids: Tensor::new(shape, &ids), mask: Tensor::new(shape, &mask) }
}

#[test]
fn a_tiny_bert_learns_from_padded_rows_and_ignores_the_padding() -> Result<()> {
    let json = r#"{"vocab_size": 9, "max_position_embeddings": 16, "type_vocab_size": 2,
        "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
        "hidden_act": "gelu", "layer_norm_eps": 1e-12, "initializer_range": 1.0,
        "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}"#;
    let config = meshloom::hub::Config::parse(json, "a string".as_ref())?.deserialize()?;
    let examples =
        vec![Example { ids: vec![1, 5, 2], label: 0 }, Example { ids: vec![1, 7, 8, 2], label: 1 }];
    let trainer = Trainer::with_model(
        Classifier::new(&config, 2),
        Examples::new(examples, collate),
        TrainOptions::new(4, 30, 0.02),
        &Runtime::current()?.mesh("tensor=2")?,
    )?;
    let model = trainer.run(|_, _| ())?.model;

    let logits = |length| {
        let tokens = pad(&[&[1, 5, 2], &[1, 7, 8, 2]], length);
        model.logits(&tokens, &mut meshloom::nn::Pass::inference(DType::F32))
    };
    assert_eq!(logits(4).argmax(-1).to_vec::<i32>()?, [0, 1]);
    assert!((logits(4) - logits(ROW_LENGTH)).abs().max(..).item::<f32>()? < 1e-5);
    Ok(())
}
