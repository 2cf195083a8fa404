//! Greedy generation, streamed to stdout.

use std::io::Write;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use candle_core::Tensor;

use super::chat::Chat;
use super::decoder::{Decoder, Rope};
use super::program::tell;
use super::sequence::{Prompt, Sequence};

const DEFAULT_MAX_TOKENS: usize = 256;

pub fn generate(
    decoder: &Decoder,
    rope: &Rope,
    chat: &Chat,
    prompt: &Prompt,
    max_tokens: Option<NonZeroUsize>,
) -> Result<()> {
    let max_tokens = max_tokens.map_or(DEFAULT_MAX_TOKENS, usize::from);
    let started = Instant::now();
    let mut last_hidden = None;
    // The last token is only printed, so it takes no step.
    let mut sequence = Sequence::prefill(decoder, rope, prompt, max_tokens - 1, |hidden| {
        last_hidden = Some(hidden.narrow(1, hidden.dim(1)? - 1, 1)?);
        Ok(())
    })?;
    let mut token = most_likely(&decoder.logits(&last_hidden.context("the prompt is empty")?)?)?;
    let prefill_time = started.elapsed();

    let started = Instant::now();
    let mut stdout = std::io::stdout().lock();
    let skip_special_tokens = true;
    let mut text = chat.tokenizer.decode_stream(skip_special_tokens);
    let mut steps = 0;
    while !chat.stop_tokens.contains(&token) {
        if let Some(piece) = text.step(token).map_err(|error| anyhow!(error))? {
            write!(stdout, "{piece}")?;
            stdout.flush()?;
        }
        if steps + 1 == max_tokens {
            break;
        }
        token = most_likely(&sequence.step(token)?)?;
        steps += 1;
    }
    writeln!(stdout)?;

    report_speed("prefill", prompt.embeddings.dim(1)?, prefill_time);
    report_speed("decode", steps, started.elapsed());
    Ok(())
}

fn most_likely(logits: &Tensor) -> Result<u32> {
    Ok(logits.flatten_all()?.argmax(0)?.to_scalar()?)
}

pub fn report_speed(phase: &str, tokens: usize, time: Duration) {
    let speed = tokens as f64 / time.as_secs_f64();
    tell(format!("{phase}: {tokens} tokens, {speed:.1} tokens/s"));
}
