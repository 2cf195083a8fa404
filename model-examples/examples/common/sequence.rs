//! One sequence passing through the decoder: its caches, and the positions of each forward pass.

use anyhow::Result;
use candle_core::{D, Tensor};
use candle_rope::Positions;

use super::decoder::{Decoder, Rope};
use super::kv_cache::KvCache;
use super::progress::Progress;

/// Tokens in one forward pass of a long prompt.
const CHUNK: usize = 512;

pub struct Prompt {
    /// `[1, tokens, hidden]`.
    pub embeddings: Tensor,
    /// i64 on the CPU: `[tokens]` for text, or `[3, 1, tokens]` for MRoPE.
    pub position_ids: Tensor,
}

pub struct Sequence<'a> {
    decoder: &'a Decoder,
    rope: &'a Rope,
    caches: Vec<KvCache>,
    tokens: usize,
    next_position: usize,
    final_len: usize,
}

impl<'a> Sequence<'a> {
    /// Runs the prompt, and hands the hidden states of each chunk to `on_chunk`. At most `steps`
    /// tokens may follow.
    pub fn prefill(
        decoder: &'a Decoder,
        rope: &'a Rope,
        prompt: &Prompt,
        steps: usize,
        mut on_chunk: impl FnMut(Tensor) -> Result<()>,
    ) -> Result<Self> {
        let tokens = prompt.embeddings.dim(1)?;
        decoder.check_length(tokens)?;
        let next_position = prompt.position_ids.max_all()?.to_scalar::<i64>()? as usize + 1;
        // Where frequencies depend on length, every token gets those of the final length. Keys in the
        // cache would go stale if they changed on the way.
        let final_len = next_position.saturating_add(steps);

        let mut caches = decoder.new_caches()?;
        let progress = Progress::new("prefill", tokens);
        for start in (0..tokens).step_by(CHUNK) {
            let len = CHUNK.min(tokens - start);
            let ids = prompt.position_ids.narrow(D::Minus1, start, len)?;
            let positions = Positions::from(&ids).with_seq_len(final_len);
            let x = prompt.embeddings.narrow(1, start, len)?;
            on_chunk(decoder.forward(&x, rope, positions, &mut caches)?)?;
            progress.advance(len);
        }
        Ok(Self {
            decoder,
            rope,
            caches,
            tokens,
            next_position,
            final_len,
        })
    }

    /// Runs one more token and returns its logits, `[1, 1, vocab]`.
    pub fn step(&mut self, token: u32) -> Result<Tensor> {
        self.tokens += 1;
        self.decoder.check_length(self.tokens)?;
        // Generated tokens are text, which under MRoPE has the same position on every axis.
        let position = Positions::from(self.next_position..self.next_position + 1);
        let position = position.with_seq_len(self.final_len);
        self.next_position += 1;
        let x = self.decoder.embed(&[token])?;
        let hidden = self
            .decoder
            .forward(&x, self.rope, position, &mut self.caches)?;
        Ok(self.decoder.logits(&hidden)?)
    }
}
