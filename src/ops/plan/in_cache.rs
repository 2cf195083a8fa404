//! Finds the keys that a job rotates where they lie, since it has no source to give their sizes.

use candle_core::Result;

use super::shapes::{check_countable, describe};
use crate::HeadLayout;
use crate::ops::error::refuse;
use crate::ops::{Job, Window};

/// Their sizes, as `[batch, heads, tokens, head_dim]`, under a table of `table_batch` rows.
#[inline(never)]
pub(super) fn sizes(
    job: &Job,
    layout: HeadLayout,
    window: Window,
    table_batch: usize,
) -> Result<[usize; 4]> {
    let (name, cache) = (job.name, job.src);
    let Some(slots) = job.slots else {
        let (mut dims, _) = describe(name, cache, None, layout)?;
        dims[2] = match (job.offset, window) {
            (None, _) => dims[2],
            (Some(_), Window::Tokens { count, .. }) => count,
            (Some(offset), Window::Broadcast) => dims[2].saturating_sub(offset),
        };
        return Ok(dims);
    };
    check_countable(name, cache.dims())?;
    let (heads, head_dim) = match *cache.dims() {
        [_, _, heads, head_dim] => (heads, head_dim),
        [_, _, heads, runs, run] => (heads, runs * run),
        _ => refuse!(
            "rope: a paged cache must be [blocks, block_size, heads, head_dim] or \
             [blocks, block_size, heads, head_dim / x, x], got {:?}",
            cache.dims()
        ),
    };
    let (batch, tokens) = match *slots.dims() {
        [batch, tokens] => (batch, tokens),
        [count] if table_batch > 1 && count.is_multiple_of(table_batch) => {
            (table_batch, count / table_batch)
        }
        [count] => (1, count),
        _ => refuse!(
            "rope: the slots of {name} must be [batch * tokens] or [batch, tokens], got {:?}",
            slots.dims()
        ),
    };
    let dims = [batch, heads, tokens, head_dim];
    check_countable(name, &dims)?;
    Ok(dims)
}
