//! Ids for padded batches of text.

use candle_core::{Result, Tensor};

use super::kinds::Kind;
use super::spans::Spans;
use super::walk::Batch;
use crate::positions::host::Matrix;
use crate::positions::recipe::IdForm;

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
    let kinds = mask.values.iter().map(Kind::of_mask).collect();
    let batch = Batch::of_rows(kinds, mask.rows, mask.columns);
    let positions = batch.number(IdForm::whole(1), Spans::default(), "text")?;
    positions.ids().squeeze(0)
}
