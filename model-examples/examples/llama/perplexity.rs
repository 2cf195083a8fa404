//! `--perplexity`: how well the model predicts a text, band by band.

use std::io::Write;
use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::Tensor;

use crate::common::decoder::{Decoder, Rope};
use crate::common::generate::report_speed;
use crate::common::program::tell;
use crate::common::sequence::Sequence;
use crate::text_prompt;

const BAND: usize = 2048;

/// Lets each of the first `max_tokens` tokens predict the next, and prints each band's perplexity.
pub fn report(
    decoder: &Decoder,
    rope: &Rope,
    tokens: &[u32],
    max_tokens: Option<NonZeroUsize>,
) -> Result<()> {
    let found = tokens.len();
    ensure!(
        found >= 2,
        "the --perplexity file must have at least 2 tokens, got {found}"
    );
    let len = max_tokens.map_or(usize::MAX, usize::from).min(found - 1);
    if max_tokens.is_some_and(|wanted| wanted.get() > len) {
        tell(format!(
            "note: the file has {found} tokens, so only {len} can be scored"
        ));
    }

    let started = Instant::now();
    let mut losses = Vec::with_capacity(len);
    Sequence::prefill(
        decoder,
        rope,
        &text_prompt(decoder, &tokens[..len])?,
        0,
        |hidden| {
            let logits = decoder.logits(&hidden)?.squeeze(0)?;
            let targets = &tokens[losses.len() + 1..][..logits.dim(0)?];
            let targets = Tensor::new(targets, &decoder.device)?.unsqueeze(1)?;
            let chosen = logits.gather(&targets, 1)?.squeeze(1)?;
            losses.extend((logits.log_sum_exp(1)? - chosen)?.to_vec1::<f32>()?);
            Ok(())
        },
    )?;

    let mut stdout = std::io::stdout().lock();
    writeln!(stdout, "tokens up to  perplexity")?;
    for (index, band) in losses.chunks(BAND).enumerate() {
        let mean = band.iter().copied().map(f64::from).sum::<f64>() / band.len() as f64;
        writeln!(
            stdout,
            "{:>12}  {:>10.2}",
            index * BAND + band.len(),
            mean.exp()
        )?;
    }
    report_speed("prefill", len, started.elapsed());
    Ok(())
}
