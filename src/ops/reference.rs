//! The definition of the op, in scalar loops over f64: the oracle of every back end.

use candle_core::{DType, Result, Tensor};
use half::{bf16, f16};

use super::{Channels, Norm, Rotary, Window, table_dtype};

/// `x` in f64. Candle's own cast from F8E4M3 to f64 calls itself without end.
pub(super) fn widened(x: &Tensor) -> Result<Tensor> {
    match x.dtype() {
        DType::F8E4M3 => x.to_dtype(DType::F32)?.to_dtype(DType::F64),
        _ => x.to_dtype(DType::F64),
    }
}

fn values(x: &Tensor) -> Result<Vec<f64>> {
    widened(x)?.flatten_all()?.to_vec1()
}

/// Norms `x`, which is `[batch, heads, tokens, head_dim]`.
pub(super) fn norm(norm: &Norm, x: &Tensor) -> Result<Tensor> {
    let by_token = x.transpose(1, 2)?;
    let (mut out, weights) = (values(&by_token)?, values(&norm.weight)?);
    let len = x.dim(3)? * if norm.across_heads { x.dim(1)? } else { 1 };
    for span in out.chunks_mut(len) {
        let mean = span.iter().map(|x| x * x).sum::<f64>() / len as f64;
        for (c, x) in span.iter_mut().enumerate() {
            *x = *x / (mean + norm.eps).sqrt() * (weights[c] + f64::from(norm.adds_one));
        }
    }
    Tensor::from_vec(out, by_token.shape(), x.device())?.transpose(1, 2)
}

/// `cache` after each token of `x`, which is `[batch, heads, tokens, head_dim]`, has gone to its slot.
pub(super) fn fill_pages(cache: &Tensor, slots: &[i64], x: &Tensor) -> Result<Tensor> {
    let rows = |x: &Tensor| widened(x)?.flatten_to(1)?.flatten_from(1)?.to_vec2::<f64>();
    let mut places = rows(cache)?;
    for (token, &slot) in std::iter::zip(rows(&x.transpose(1, 2)?)?, slots) {
        if let Some(place) = usize::try_from(slot)
            .ok()
            .and_then(|slot| places.get_mut(slot))
        {
            *place = token;
        }
    }
    Tensor::from_vec(places.concat(), cache.shape(), cache.device())
}

/// Rotates `x`, which is `[batch, heads, tokens, head_dim]` whatever `rotary.layout` says.
pub(super) fn rotate(rotary: &Rotary, table: &Tensor, x: &Tensor) -> Result<Tensor> {
    let Channels {
        start,
        pairs,
        block_pairs,
        head_dim,
    } = rotary.channels;
    let ((_, heads, tokens, _), (_, table_batch, rows, _)) = (x.dims4()?, table.dims4()?);
    let (mut out, angles) = (values(x)?, values(table)?);
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    for (i, head) in out.chunks_mut(head_dim).enumerate() {
        let (batch, token) = (i / (heads * tokens), i % tokens);
        let row = match rotary.window {
            Window::Tokens { first, .. } => first + token,
            Window::Broadcast => 0,
        };
        for pair in 0..pairs {
            let angle = (batch % table_batch * rows + row) * pairs + pair;
            let (cos, sin) = (
                cosines[angle] * rotary.cos_scale,
                sines[angle] * rotary.sin_scale,
            );
            let a = start + pair / block_pairs * 2 * block_pairs + pair % block_pairs;
            let b = a + block_pairs;
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[b] * cos + head[a] * sin);
        }
    }
    Tensor::from_vec(out, x.shape(), x.device())
}

/// What a destination of `dtype` holds for `value`, a result of an operand of the dtype `source`.
///
/// Only F8E4M3 has a `scale`. Nothing here uses Candle's casts, which round an f64 twice.
pub(super) fn stored(value: f64, source: DType, dtype: DType, scale: Option<f32>) -> f64 {
    // The bits after the point, the smallest normal value and the largest value.
    let (digits, smallest_normal, largest): (_, f64, f64) = match dtype {
        DType::F64 => return value,
        DType::F32 => (23, f32::MIN_POSITIVE.into(), f32::MAX.into()),
        DType::BF16 => (7, bf16::MIN_POSITIVE.into(), bf16::MAX.into()),
        DType::F16 => (10, f16::MIN_POSITIVE.into(), f16::MAX.into()),
        DType::F8E4M3 => (3, 1.0 / 64.0, 448.0),
        _ => panic!("a destination cannot be {dtype:?}"),
    };
    // The division is a part of the arithmetic, so it has that type's precision.
    let value = scale.map_or(value, |scale| {
        stored(value / f64::from(scale), source, table_dtype(source), None).clamp(-largest, largest)
    });
    let power_of_two = f64::from_bits(value.to_bits() & f64::INFINITY.to_bits());
    let step = power_of_two.clamp(smallest_normal, f64::MAX) / f64::from(1 << digits);
    match (value / step).round_ties_even() * step {
        rounded if rounded.abs() > largest => f64::INFINITY.copysign(value),
        rounded => rounded,
    }
}
