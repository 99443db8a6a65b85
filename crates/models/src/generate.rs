//! Generating text, one token at a time.

use meshloom_capture::{CaptureOptions, CompiledMut, compile_mut};
use meshloom_ir::DType;
use meshloom_mesh::Mesh;
use meshloom_nn::{KvCache, Pass};
use meshloom_sharding::spec;
use meshloom_tensor::{Key, Layout, Tensor, Tree};

use crate::{Error, LanguageModel, Result};

/// An iterator over the tokens that follow a prompt. It compiles twice, for the prompt and for one
/// token, however many it gives.
pub struct Generator {
    step: CompiledMut<State, Input, Tensor>,
    state: State,
    input: Input,
    left: usize,
}

#[derive(Clone, Tree)]
struct Input {
    model: LanguageModel,
    /// The ids that the cache has not seen yet.
    ids: Tensor,
}

#[derive(Clone, Tree)]
struct State {
    cache: KvCache,
    key: Key,
    temperature: f64,
    top_k: Option<usize>,
    top_p: Option<f64>,
}

impl Generator {
    /// Gives the likeliest token, `count` times. The cache is split by heads over the axis
    /// `tensor`, if `mesh` has it.
    pub fn greedy(
        model: &LanguageModel,
        mesh: &Mesh,
        prompt: &[u32],
        count: usize,
    ) -> Result<Self> {
        let sizes = model.sizes();
        if prompt.is_empty() {
            return Err(Error::Input("the prompt has no tokens".into()));
        }
        if let Some(id) = prompt.iter().find(|&&id| id as usize >= sizes.vocabulary) {
            return Err(Error::Input(format!(
                "the prompt has token {id}, but ids are below {}",
                sizes.vocabulary
            )));
        }
        // The last token is never fed back.
        let capacity = prompt.len().saturating_add(count.saturating_sub(1));
        model.check_length(capacity)?;
        let cache_shape = [1, capacity, sizes.kv_heads, sizes.head_dim];
        let cache = KvCache::new(DType::F32, sizes.layers, cache_shape);
        let layout = Layout::new().rule("layers.*.*", spec![_, _, "tensor", _]).restricted_to(mesh);
        let cache = cache.shard(mesh, &layout)?;
        let state = State { cache, key: Key::new(0), temperature: 0.0, top_k: None, top_p: None };
        let ids =
            Tensor::new([1, prompt.len()], &Vec::from_iter(prompt.iter().map(|&id| id as i32)));
        let step = compile_mut(next_token).with(CaptureOptions::new().mesh(mesh));
        Ok(Self { step, state, input: Input { model: model.clone(), ids }, left: count })
    }

    /// Draws each token from the softmax of the logits over `temperature`, if that is above 0.
    #[must_use]
    pub fn sampling(mut self, temperature: f64, seed: u64) -> Self {
        self.state.temperature = temperature;
        self.state.key = Key::new(seed);
        self
    }

    /// [Samples](Self::sampling) among the `count` likeliest tokens alone; 0 is all.
    #[must_use]
    pub fn top_k(mut self, count: usize) -> Self {
        self.state.top_k = (count > 0).then_some(count);
        self
    }

    /// [Samples](Self::sampling) among the fewest likeliest tokens whose probabilities add up to
    /// `mass`. As in transformers, this comes after the temperature and [`top_k`](Self::top_k).
    #[must_use]
    pub fn top_p(mut self, mass: f64) -> Self {
        self.state.top_p = (mass < 1.0).then_some(mass);
        self
    }

    fn advance(&mut self) -> Result<u32> {
        let id: i32 = self.step.call(&mut self.state, &self.input)?.item()?;
        self.input.ids = Tensor::new([1, 1], &[id]);
        Ok(id as u32)
    }
}

fn next_token(state: &mut State, Input { model, ids }: &Input) -> Tensor {
    let hidden = model.hidden(ids, &mut Pass::cached(DType::F32, &mut state.cache));
    let tokens = ids.dim(1);
    state.cache.advance(tokens);
    let mut logits = model.head(&hidden.slice(1, tokens - 1..tokens));
    if state.temperature > 0.0 {
        logits = logits / state.temperature;
        if let Some(count) = state.top_k {
            let (largest, _) = logits.top_k(count.min(logits.dim(-1)));
            logits = at_least(&logits, &largest.min(..));
        }
        if let Some(mass) = state.top_p {
            let (rising, _) = logits.sort(-1);
            let is_kept = rising.softmax(-1).cumsum(-1).gt(1.0 - mass);
            // The likeliest token stays, however small the mass.
            logits = at_least(&logits, &is_kept.select(rising, logits.max(..)).min(..));
        }
        // The Gumbel-max trick: the largest of the noisy logits is a draw from their softmax.
        let gumbel = -(-state.key.split().uniform(logits.shape()).log()).log();
        logits = logits + gumbel;
    }
    logits.argmax(-1)
}

/// Rules out the tokens whose logits are below `lowest`.
fn at_least(logits: &Tensor, lowest: &Tensor) -> Tensor {
    logits.ge(lowest).select(logits, f64::NEG_INFINITY)
}

impl Iterator for Generator {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        self.left = self.left.checked_sub(1)?;
        let token = self.advance();
        if token.is_err() {
            self.left = 0;
        }
        Some(token)
    }
}
