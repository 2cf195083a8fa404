//! The definition of the op, in plain f64 tensor ops: the oracle of every back end.

use candle_core::{D, DType, Result, Tensor};

use super::{Channels, Norm, Turn, Window};

/// Norms each head of `x`.
pub(super) fn norm(norm: &Norm, x: &Tensor) -> Result<Tensor> {
    let x = x.to_dtype(DType::F64)?;
    let rms = (x.sqr()?.mean_keepdim(D::Minus1)? + norm.eps)?.sqrt()?;
    let scale = (norm.weight.to_dtype(DType::F64)? + f64::from(norm.adds_one))?;
    x.broadcast_div(&rms)?.broadcast_mul(&scale)
}

/// `cache` after each token of `x`, which is `[batch, heads, tokens, head_dim]`, has gone to its slot.
pub(super) fn fill_pages(cache: &Tensor, slots: &[i64], x: &Tensor) -> Result<Tensor> {
    let rows = |x: &Tensor| {
        x.to_dtype(DType::F64)?
            .flatten_to(1)?
            .flatten_from(1)?
            .to_vec2::<f64>()
    };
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
