//! A destination in a paged cache, where a tensor of slots says which place each token takes.

use candle_core::{DType, Result, Tensor};

use super::Strides;
use crate::ops::error::refuse;
use crate::ops::{Job, slots};

/// A token with slot `s` goes to place `s % block_size` of block `s / block_size`.
///
/// A back end must touch nothing for a slot that is negative, or is `blocks * block_size` or more.
#[derive(Clone, Copy, Debug)]
pub(in crate::ops) struct Pages {
    pub blocks: usize,
    pub block_size: usize,
    /// Channel `c` is at `c / run * run_stride + c % run * dst.channel`. Unless the cache packs its
    /// channels as vLLM packs keys, `run` is `head_dim` and `run_stride` is 0.
    pub run: usize,
    pub run_stride: usize,
    /// U32, I32 or I64.
    pub slot_dtype: DType,
    pub slot_offset: usize,
    pub slot_batch_stride: usize,
    pub slot_token_stride: usize,
    /// Whether the host has seen that no slot is repeated or past the cache.
    pub is_checked: bool,
}

impl Pages {
    /// Checks the shapes of the cache and the slots for `job`, whose sizes are `dims`.
    pub(super) fn new(
        job: &Job,
        [batch, heads, tokens, head_dim]: [usize; 4],
        cache: &Tensor,
        slots: &Tensor,
    ) -> Result<(Self, Strides)> {
        let (name, stride) = (job.name, cache.stride());
        let (blocks, block_size, run, run_stride, channel) = match *cache.dims() {
            [blocks, size, h, dim] if (h, dim) == (heads, head_dim) => {
                (blocks, size, dim, 0, stride[3])
            }
            [blocks, size, h, runs, run]
                if (h, runs.checked_mul(run)) == (heads, Some(head_dim)) =>
            {
                if runs == heads && runs > 1 && looks_unpermuted(cache, run) {
                    refuse!(
                        "rope: the paged cache of {name} is contiguous {:?}, which may be vLLM's \
                         [blocks, heads, head_dim / x, block_size, x]; if so, pass \
                         `cache.permute((0, 3, 1, 2, 4))`, and otherwise `cache.flatten_from(3)`",
                        cache.dims()
                    )
                }
                if run == 1 {
                    (blocks, size, head_dim, 0, stride[3])
                } else if runs == 1 || stride[4].checked_mul(run) == Some(stride[3]) {
                    (blocks, size, head_dim, 0, stride[4])
                } else {
                    (blocks, size, run, stride[3], stride[4])
                }
            }
            _ => refuse!(
                "rope: the paged cache of {name} must be [blocks, block_size, {heads}, {head_dim}] \
                 or [blocks, block_size, {heads}, {head_dim} / x, x], got {:?}",
                cache.dims()
            ),
        };
        let (slot_batch_stride, slot_token_stride) = match (slots.dims(), slots.stride()) {
            (&[count], &[stride]) if count == batch * tokens => {
                (stride.wrapping_mul(tokens), stride)
            }
            (dims, &[row, stride]) if dims == [batch, tokens] => (row, stride),
            (dims, _) => refuse!(
                "rope: {name} needs one slot for each token, as [{}] or [{batch}, {tokens}], got \
                 {dims:?}",
                batch * tokens
            ),
        };
        if !matches!(slots.dtype(), DType::U32 | DType::I32 | DType::I64) {
            refuse!(
                "rope: the slots of {name} must be u32, i32 or i64, got {:?}",
                slots.dtype()
            )
        }
        slots::check_count(batch * tokens)?;
        if let Some(mapping) = job.mapping {
            mapping.check_fits(blocks, block_size)?;
        }
        let pages = Self {
            blocks,
            block_size,
            run,
            run_stride,
            slot_dtype: slots.dtype(),
            slot_offset: slots.layout().start_offset(),
            slot_batch_stride: if batch > 1 { slot_batch_stride } else { 0 },
            slot_token_stride: if tokens > 1 { slot_token_stride } else { 0 },
            is_checked: job.mapping.is_some(),
        };
        let strides = Strides::new(
            cache.layout().start_offset(),
            [blocks, heads, block_size, head_dim],
            [stride[0], stride[2], stride[1], channel],
        );
        Ok((pages, strides))
    }
}

/// Whether a cache of five dimensions lies as vLLM stores keys. Where `block_size` is `head_dim / x`,
/// as is usual, its shape alone would pass for the permuted view.
fn looks_unpermuted(cache: &Tensor, run: usize) -> bool {
    const PACK_BYTES: usize = 16;
    cache.is_contiguous() && run * cache.dtype().size_in_bytes() == PACK_BYTES
}
