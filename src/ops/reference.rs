//! The definition of the op, in plain f64 tensor ops: the oracle of every back end.

use candle_core::{D, DType, Result, Tensor};
use half::{bf16, f16};

use super::{Channels, Norm, Turn, Window, table_dtype};

/// `x` in f64. Candle's own cast from F8E4M3 to f64 calls itself without end.
pub(super) fn widened(x: &Tensor) -> Result<Tensor> {
    match x.dtype() {
        DType::F8E4M3 => x.to_dtype(DType::F32)?.to_dtype(DType::F64),
        _ => x.to_dtype(DType::F64),
    }
}

/// Norms each head of `x`.
pub(super) fn norm(norm: &Norm, x: &Tensor) -> Result<Tensor> {
    let x = x.to_dtype(DType::F64)?;
    let rms = (x.sqr()?.mean_keepdim(D::Minus1)? + norm.eps)?.sqrt()?;
    let scale = (norm.weight.to_dtype(DType::F64)? + f64::from(norm.adds_one))?;
    x.broadcast_div(&rms)?.broadcast_mul(&scale)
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

/// Rotates `x`, which is `[batch, heads, tokens, head_dim]` whatever `turn.layout` says.
pub(super) fn rotate(turn: &Turn, table: &Tensor, x: &Tensor) -> Result<Tensor> {
    let Channels {
        start,
        pairs,
        block_pairs,
        ..
    } = turn.channels;
    let x = x.to_dtype(DType::F64)?;
    let (batch, heads, tokens, _) = x.dims4()?;
    let blocks = pairs / block_pairs;

    let rows = match turn.window {
        Window::Tokens { first, count } => table.narrow(2, first, count)?,
        Window::Broadcast => table.narrow(2, 0, 1)?,
    };
    let (_, table_batch, row_count, _) = rows.dims4()?;
    let plane = |index: usize, scale: f64| {
        let shape = (table_batch, 1, row_count, blocks, 1, block_pairs);
        rows.get(index)?.to_dtype(DType::F64)?.reshape(shape)? * scale
    };
    let (cos, sin) = (plane(0, turn.cos_scale)?, plane(1, turn.sin_scale)?);

    let turning = x.narrow(D::Minus1, start, 2 * pairs)?;
    let halves = turning.reshape((batch, heads, tokens, blocks, 2, block_pairs))?;
    let (a, b) = (halves.narrow(4, 0, 1)?, halves.narrow(4, 1, 1)?);
    let new_a = (a.broadcast_mul(&cos)? - b.broadcast_mul(&sin)?)?;
    let new_b = (b.broadcast_mul(&cos)? + a.broadcast_mul(&sin)?)?;
    let turned = Tensor::cat(&[new_a, new_b], 4)?.reshape(turning.shape())?;

    x.slice_assign(
        &[0..batch, 0..heads, 0..tokens, start..start + 2 * pairs],
        &turned,
    )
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
