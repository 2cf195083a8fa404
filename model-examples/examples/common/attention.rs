//! Scaled dot-product attention with grouped queries, in bounded memory.

use candle_core::{D, DType, Result, Tensor};

/// Which keys a query sees.
#[derive(Clone, Copy, PartialEq)]
pub enum Mask {
    /// The queries are the last tokens, and none sees a later one.
    Causal,
    #[allow(dead_code, reason = "only the vision tower uses it")]
    None,
}

/// Attends `q` `[1, heads, queries, dim]` to `k` and `v` `[1, kv_heads, keys, dim]`, and returns
/// `[1, queries, heads * dim]`.
pub fn attend(q: &Tensor, k: &Tensor, v: &Tensor, mask: Mask) -> Result<Tensor> {
    let (_, heads, queries, dim) = q.dims4()?;
    let keys = k.dim(2)?;
    // A CPU wants scores that stay in its cache, and a GPU wants few launches.
    let max_scores: usize = if q.device().is_cpu() {
        1 << 21
    } else {
        1 << 27
    };
    let block = (max_scores / (heads * keys)).max(32);

    // Qwen2's scores run into the thousands, where bf16 and f16 cannot tell close keys apart.
    let q = (q.to_dtype(DType::F32)? / (dim as f64).sqrt())?;
    let k = k.to_dtype(DType::F32)?;
    let mut outputs = Vec::new();
    for start in (0..queries).step_by(block) {
        let end = queries.min(start + block);
        let visible = match mask {
            Mask::Causal => keys - queries + end,
            Mask::None => keys,
        };
        let q = q.narrow(2, start, end - start)?;
        outputs.push(attend_block(
            &q,
            &k.narrow(2, 0, visible)?,
            &v.narrow(2, 0, visible)?,
            mask,
        )?);
    }
    Tensor::cat(&outputs, 2)?
        .transpose(1, 2)?
        .reshape((1, queries, heads * dim))
}

fn attend_block(q: &Tensor, k: &Tensor, v: &Tensor, mask: Mask) -> Result<Tensor> {
    let (_, heads, queries, dim) = q.dims4()?;
    let (_, kv_heads, keys, _) = k.dims4()?;
    // The heads that share a key head become rows of one matrix, so k and v are never repeated.
    let grouped = q.reshape((1, kv_heads, heads / kv_heads * queries, dim))?;
    let scores = grouped.matmul(&k.t()?)?;
    if mask == Mask::Causal && queries > 1 {
        hide_later_keys(&scores.reshape((heads, queries, keys))?)?;
    }
    let weights = candle_nn::ops::softmax_last_dim(&scores)?.to_dtype(v.dtype())?;
    weights.matmul(v)?.reshape(q.shape())
}

/// Masks `scores` `[heads, queries, keys]` in place. Only the last square can hold later keys.
fn hide_later_keys(scores: &Tensor) -> Result<()> {
    let (_, queries, keys) = scores.dims3()?;
    let bias = |i| {
        if i % queries > i / queries {
            f32::NEG_INFINITY
        } else {
            0.
        }
    };
    let bias = Tensor::from_iter((0..queries * queries).map(bias), scores.device())?;
    let square = scores.narrow(D::Minus1, keys - queries, queries)?;
    let square = square.broadcast_add(&bias.reshape((queries, queries))?)?;
    scores.slice_set(&square, D::Minus1, keys - queries)
}
