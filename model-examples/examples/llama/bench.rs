//! `--bench`: the step before attention inside the whole model, with this crate and with candle-nn.

use std::cell::Cell;
use std::io::Write;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::ensure;
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::rotary_emb::{rope, rope_i};
use candle_rope::{HeadNorm, Pairing, Positions, RopeConfig};

use crate::common::decoder::{BeforeAttention, Decoder, Rope};
use crate::common::kv_cache::KvCache;
use crate::common::progress::Progress;

const PROMPT: usize = 256;
const STEPS: usize = 32;
const ROUNDS: usize = 6;

/// The quickest way to write the step with candle-nn.
struct CandleNn<'a> {
    is_rotated: &'a [bool],
    cos: Tensor,
    sin: Tensor,
    pairing: Pairing,
}

impl<'a> CandleNn<'a> {
    fn new(config: &RopeConfig, is_rotated: &'a [bool], dtype: DType) -> Result<Self> {
        let (len, cpu) = (PROMPT + STEPS, &Device::Cpu);
        let frequencies = config.frequencies(len)?;
        let positions = Tensor::arange(0., len as f64, cpu)?.unsqueeze(1)?;
        let angles = positions.broadcast_mul(&Tensor::new(frequencies.inv_freq(), cpu)?)?;
        let scaled = |table: Tensor| (table * frequencies.attention_factor())?.to_dtype(dtype);
        Ok(Self {
            is_rotated,
            cos: scaled(angles.cos()?)?,
            sin: scaled(angles.sin()?)?,
            pairing: config.pairing()?,
        })
    }

    fn at(&self, positions: Range<usize>) -> Result<Self> {
        let rows = |table: &Tensor| table.narrow(0, positions.start, positions.len());
        Ok(Self {
            is_rotated: self.is_rotated,
            cos: rows(&self.cos)?,
            sin: rows(&self.sin)?,
            pairing: self.pairing,
        })
    }
}

impl BeforeAttention for CandleNn<'_> {
    fn prepare(
        &self,
        layer: usize,
        [q, k, v]: [Tensor; 3],
        norms: Option<&[HeadNorm; 2]>,
        cache: &mut KvCache,
    ) -> Result<Tensor> {
        let (tokens, head_dim) = (q.dim(1)?, cache.head_dim()?);
        let heads = |x: Tensor, norm: Option<&HeadNorm>| {
            let mut x = x.reshape((1, tokens, (), head_dim))?;
            if let Some(norm) = norm {
                x = candle_nn::ops::rms_norm(&x, norm.weight(), norm.eps() as f32)?;
            }
            x.transpose(1, 2)?.contiguous()
        };
        let rotate = |x: Tensor| match self.pairing {
            _ if !self.is_rotated[layer] => Ok(x),
            Pairing::Interleaved => rope_i(&x, &self.cos, &self.sin),
            _ => rope(&x, &self.cos, &self.sin),
        };
        let q = rotate(heads(q, norms.map(|[q_norm, _]| q_norm))?)?;
        let k = rotate(heads(k, norms.map(|[_, k_norm]| k_norm))?)?;
        let start = cache.grow(tokens)?;
        cache.keys.slice_set(&k, 2, start)?;
        cache.values.slice_set(&heads(v, None)?, 2, start)?;
        Ok(q)
    }
}

/// Adds up the time that a step takes in all layers.
struct Timed<S>(S, Cell<Duration>);

impl<S: BeforeAttention> BeforeAttention for Timed<S> {
    fn prepare(
        &self,
        layer: usize,
        qkv: [Tensor; 3],
        norms: Option<&[HeadNorm; 2]>,
        cache: &mut KvCache,
    ) -> Result<Tensor> {
        let started = Instant::now();
        let q = self.0.prepare(layer, qkv, norms, cache);
        self.1.set(self.1.get() + started.elapsed());
        q
    }
}

/// One forward pass.
struct Sample {
    logits: Tensor,
    micros_per_layer: f64,
    tokens_per_second: f64,
}

fn sample<S: BeforeAttention>(
    (decoder, rope): (&Decoder, &Rope),
    tokens: &[u32],
    positions: &Positions,
    caches: &mut [KvCache],
    make_step: impl FnOnce() -> Result<S>,
) -> Result<Sample> {
    let started = Instant::now();
    // Looking up the angles counts as part of the step.
    let step = Timed(make_step()?, Cell::new(started.elapsed()));
    let hidden = decoder.forward_with(
        &decoder.embed(tokens)?,
        &step,
        (&rope.scale, positions),
        caches,
    )?;
    Ok(Sample {
        logits: decoder.logits(&hidden.narrow(1, tokens.len() - 1, 1)?)?,
        micros_per_layer: step.1.get().as_secs_f64() * 1e6 / caches.len() as f64,
        tokens_per_second: tokens.len() as f64 / started.elapsed().as_secs_f64(),
    })
}

/// Runs every forward pass both ways in turn, and prints the medians.
pub fn report(decoder: &Decoder, rope: &Rope, config: &RopeConfig) -> anyhow::Result<()> {
    ensure!(
        decoder.device.is_cpu(),
        "--bench times the CPU, so it needs --cpu"
    );
    let tokens: Vec<u32> = (3..40).cycle().take(PROMPT + STEPS).collect();
    // Both sides then read the rows of the final length from a table that is already made.
    let (model, ours) = ((decoder, rope), rope.layers.pinned(tokens.len())?);
    let is_rotated: Vec<_> = ours.iter().map(|layer| layer.is_some()).collect();
    let theirs = CandleNn::new(config, &is_rotated, decoder.embed(&tokens)?.dtype())?;

    let (mut prefill, mut decode) = (Vec::new(), Vec::new());
    let progress = Progress::new("bench", ROUNDS);
    for round in 0..ROUNDS {
        // Where a cache lies in memory moves the time, so neither is always allocated first.
        let mut caches = [decoder.new_caches()?, decoder.new_caches()?];
        caches.rotate_left(round % 2);
        let [mut our_caches, mut their_caches] = caches;
        let steps = (PROMPT..tokens.len()).map(|position| position..position + 1);
        for (pass, range) in std::iter::once(0..PROMPT).chain(steps).enumerate() {
            let (ids, at) = (&tokens[range.clone()], &Positions::from(range.clone()));
            let mut with_ours =
                || sample(model, ids, at, &mut our_caches, || ours.at(range.clone()));
            let mut with_theirs = || {
                sample(model, ids, at, &mut their_caches, || {
                    theirs.at(range.clone())
                })
            };
            // Neither always goes second, when the weights are warmer.
            let pair = if (round + pass) % 2 == 0 {
                [with_ours()?, with_theirs()?]
            } else {
                let first = with_theirs()?;
                [with_ours()?, first]
            };
            match pass {
                0 => prefill.push(pair),
                _ => decode.push(pair),
            }
        }
        progress.advance(1);
    }
    drop(progress);

    let mut stdout = std::io::stdout().lock();
    writeln!(stdout, "phase    step         µs per layer  model tokens/s")?;
    for (phase, pairs) in [("prefill", &prefill), ("decode", &decode)] {
        for (index, name) in ["candle-rope", "candle-nn"].into_iter().enumerate() {
            let micros = median(pairs.iter().map(|pair| pair[index].micros_per_layer));
            let speed = median(pairs.iter().map(|pair| pair[index].tokens_per_second));
            writeln!(stdout, "{phase:<8} {name:<12} {micros:>12.2} {speed:>15.1}")?;
        }
    }
    let [ours, theirs] = &decode[decode.len() - 1];
    let gap = (&ours.logits - &theirs.logits)?.abs()?.max_all()?;
    writeln!(
        stdout,
        "the last logits differ by {:.1e}",
        gap.to_scalar::<f32>()?
    )?;
    Ok(())
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
