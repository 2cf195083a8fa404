//! The op in ordinary tensor ops, which run on any device.
//!
//! Heads are `[batch, heads, tokens, head_dim]`, with any strides. Every tensor of a call has the
//! dtype of the arithmetic, so that the caller rounds once, at the end.

use candle_core::{D, Result, Tensor};

use crate::ops::Channels;

/// Rotates the pairs of each head. `cos` and `sin` are `[batch or 1, tokens or 1, pairs]`.
pub(super) fn rotate(x: &Tensor, cos: &Tensor, sin: &Tensor, channels: Channels) -> Result<Tensor> {
    let (batch, heads, tokens, head_dim) = x.dims4()?;
    let Channels {
        start,
        pairs,
        block_pairs,
        ..
    } = channels;
    let (blocks, end) = (pairs / block_pairs, start + 2 * pairs);
    let in_blocks = |angles: &Tensor| {
        let (rows, positions, _) = angles.dims3()?;
        angles.reshape((rows, 1, positions, blocks, 1, block_pairs))
    };
    let (cos, sin) = (in_blocks(cos)?, in_blocks(sin)?);

    let rotating = x.narrow(3, start, 2 * pairs)?;
    let halves = rotating.reshape((batch, heads, tokens, blocks, 2, block_pairs))?;
    let (a, b) = (halves.narrow(4, 0, 1)?, halves.narrow(4, 1, 1)?);
    let new_a = (a.broadcast_mul(&cos)? - b.broadcast_mul(&sin)?)?;
    let new_b = (b.broadcast_mul(&cos)? + a.broadcast_mul(&sin)?)?;
    let mut parts = vec![Tensor::cat(&[new_a, new_b], 4)?.reshape(rotating.shape())?];
    if start > 0 {
        parts.insert(0, x.narrow(3, 0, start)?.contiguous()?);
    }
    if end < head_dim {
        parts.push(x.narrow(3, end, head_dim - end)?.contiguous()?);
    }
    Tensor::cat(&parts, 3)
}

/// Divides each row of the last dimension by its root mean square, and multiplies it by `weight` or by `1 + weight`.
pub(super) fn norm(x: &Tensor, weight: &Tensor, eps: f64, adds_one: bool) -> Result<Tensor> {
    let rms = (x.sqr()?.mean_keepdim(D::Minus1)? + eps)?.sqrt()?;
    let unit = x.broadcast_div(&rms)?;
    match adds_one {
        true => unit.broadcast_mul(&(weight + 1.0)?),
        false => unit.broadcast_mul(weight),
    }
}
