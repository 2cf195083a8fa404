//! The functions of `candle_nn::rotary_emb`, on this crate's op. Changing one `use` is the whole port.
//!
//! ```
//! # use candle_core::{DType, Device, Tensor};
//! use candle_rope::rotary_emb::rope; // in place of candle_nn::rotary_emb::rope
//!
//! # let angles = Tensor::ones((4096, 32), DType::F32, &Device::Cpu)?;
//! # let (cos, sin) = (angles.cos()?, angles.sin()?);
//! let q = Tensor::ones((1, 5, 8, 64), DType::F32, &Device::Cpu)?.transpose(1, 2)?;
//! let q = rope(&q, &cos.narrow(0, 100, 5)?, &sin.narrow(0, 100, 5)?)?;
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! `cos` and `sin` are `[rows, head_dim / 2]` or `[batch, rows, head_dim / 2]`, in the dtype and on
//! the device of `xs`. Token `t` reads row `t`, so they may have more rows than there are tokens.
//! The result is a new contiguous tensor.
//!
//! These differ from candle-nn's in four ways:
//!
//! - Any tensor may have any strides, so a model can drop its calls of `contiguous`.
//! - Gradients reach `xs`, `cos` and `sin`.
//! - bf16 and f16 are computed in f32 and rounded once, so their last bit is more often right.
//! - Each sequence of a batch reads its own rows of a longer table. In candle-nn 0.11.1, all but the
//!   first read other rows.

use candle_core::{D, Result, Tensor, bail};

use crate::ops::{self, Job, Rotary, Table, Window, table_dtype};
use crate::rotation::{channels, check_angle_count};
use crate::{HeadLayout, Pairing};

/// Rotates `[batch, heads, tokens, head_dim]`, pairing channel `i` with `i + head_dim / 2`.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(xs, cos, sin, Pairing::HalfSplit, HeadLayout::HeadsFirst)
}

/// Rotates `[batch, heads, tokens, head_dim]`, pairing channel `2 * i` with `2 * i + 1`.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(xs, cos, sin, Pairing::Interleaved, HeadLayout::HeadsFirst)
}

/// Rotates `[batch, tokens, heads, head_dim]`, with the pairs of [`rope`].
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(xs, cos, sin, Pairing::HalfSplit, HeadLayout::TokensFirst)
}

fn rotate(
    xs: &Tensor,
    cos: &Tensor,
    sin: &Tensor,
    pairing: Pairing,
    layout: HeadLayout,
) -> Result<Tensor> {
    let sizes @ [batch, tokens, head_dim] = match (layout, xs.dims()) {
        (HeadLayout::HeadsFirst, &[batch, _, tokens, head_dim])
        | (HeadLayout::TokensFirst, &[batch, tokens, _, head_dim]) => [batch, tokens, head_dim],
        (_, dims) => bail!("rope: xs must have 4 dimensions, got {dims:?}"),
    };
    check_angles("cos", cos, xs, sizes)?;
    check_angles("sin", sin, xs, sizes)?;
    if xs.dims().contains(&0) {
        return xs.contiguous();
    }
    let rotary = Rotary {
        channels: channels(head_dim, 0, head_dim / 2, pairing, 1)?,
        layout,
        window: Window::Tokens {
            first: 0,
            count: tokens,
        },
        cos_scale: 1.0,
        sin_scale: 1.0,
    };
    let run = |cos: &Tensor, sin: &Tensor| {
        ops::rotate(&rotary, Table::Apart { cos, sin }, [Job::rotated("xs", xs)]).map(|[xs]| xs)
    };
    let wide = table_dtype(xs.dtype());
    let is_readable = xs.dtype() == wide || !xs.device().is_cpu();
    if is_readable && cos.dims() == sin.dims() && cos.is_contiguous() && sin.is_contiguous() {
        return run(cos, sin);
    }
    let copy_rows = |angles: &Tensor| {
        let mut rows = angles.narrow(D::Minus2, 0, tokens)?;
        if cos.rank() != sin.rank() {
            rows = rows.broadcast_as((batch, tokens, head_dim / 2))?;
        }
        check_angle_count(&rows)?;
        rows.to_dtype(wide)?.contiguous()
    };
    run(&copy_rows(cos)?, &copy_rows(sin)?)
}

fn check_angles(name: &str, angles: &Tensor, xs: &Tensor, sizes: [usize; 3]) -> Result<()> {
    let [batch, tokens, head_dim] = sizes;
    let fits = |rows, pairs| rows >= tokens && head_dim % 2 == 0 && pairs == head_dim / 2;
    match *angles.dims() {
        [rows, pairs] if fits(rows, pairs) => {}
        [own_batch, rows, pairs] if own_batch == batch && fits(rows, pairs) => {}
        _ => bail!(
            "rope: {name} must be [rows, head_dim / 2] or [batch, rows, head_dim / 2], with at \
             least {tokens} rows and an even head_dim, got {:?} for xs {:?}",
            angles.dims(),
            xs.dims()
        ),
    }
    if angles.dtype() != xs.dtype() || !angles.device().same_device(xs.device()) {
        bail!(
            "rope: {name} must have the dtype and device of xs, {:?} on {:?}, got {:?} on {:?}",
            xs.dtype(),
            xs.device(),
            angles.dtype(),
            angles.device()
        )
    }
    Ok(())
}
