//! Ids for padded batches of text.

use candle_core::{Device, Result, Tensor};

use super::host::Matrix;

/// Numbers the real tokens of each row from 0, wherever the padding is.
///
/// `attention_mask` is `[batch, tokens]` in any dtype, with 1 for a token and 0 for padding. The
/// ids are i64 of the same shape. Padding gets id 0, as it does in transformers.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_rope::positions::from_attention_mask;
///
/// let mask = Tensor::new(&[[0u8, 0, 1, 1], [1, 1, 1, 0]], &Device::Cpu)?;
/// let ids = from_attention_mask(&mask)?;
/// assert_eq!(ids.to_vec2::<i64>()?, [[0, 0, 0, 1], [0, 1, 2, 0]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn from_attention_mask(attention_mask: &Tensor) -> Result<Tensor> {
    let mask = Matrix::per_token(attention_mask, "attention_mask", 1)?;
    let mut ids = Vec::with_capacity(mask.values.len());
    for row in 0..mask.rows {
        let mut next = 0;
        for &kept in mask.row(row) {
            ids.push(if kept == 1 { next } else { 0 });
            next += i64::from(kept);
        }
    }
    Tensor::from_vec(ids, attention_mask.shape(), &Device::Cpu)
}
