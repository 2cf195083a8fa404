//! Reads a tensor's shape under the layout that the caller states.

use candle_core::{Error, Result, Tensor};

use super::{Strides, in_cache};
use crate::HeadLayout;
use crate::ops::error::{refusal, refuse};
use crate::ops::{Job, Window};

/// A tensor's sizes as `[batch, heads, tokens, head_dim]`, and its strides. With `heads`, it is flat.
#[inline(never)]
pub(super) fn describe(
    name: &str,
    tensor: &Tensor,
    heads: Option<usize>,
    layout: HeadLayout,
) -> Result<([usize; 4], Strides)> {
    let reorder = |values: &[usize], absent| match (heads, layout, values) {
        (None, HeadLayout::HeadsFirst, &[b, h, t, d])
        | (None, HeadLayout::TokensFirst, &[b, t, h, d]) => Some([b, h, t, d]),
        (None, HeadLayout::TokensFirst, &[t, h, d]) => Some([absent, h, t, d]),
        (Some(_), _, &[b, t, d]) => Some([b, absent, t, d]),
        (Some(_), _, &[t, d]) => Some([absent, absent, t, d]),
        _ => None,
    };
    let (Some(mut dims), Some(mut strides)) =
        (reorder(tensor.dims(), 1), reorder(tensor.stride(), 0))
    else {
        return Err(wrong_rank(name, tensor, heads, layout));
    };
    check_countable(name, &dims)?;
    if let Some(heads) = heads {
        if heads == 0 || dims[3] % heads != 0 {
            refuse!(
                "rope: the last dimension of {name} must divide into a positive number of heads, \
                 got {heads} heads for {:?}",
                tensor.dims()
            )
        }
        (dims[1], dims[3]) = (heads, dims[3] / heads);
        strides[1] = strides[3].wrapping_mul(dims[3]);
        // Any number of heads divides a width of 0.
        if dims[3] == 0 {
            check_countable(name, &dims)?;
        }
    }
    let offset = tensor.layout().start_offset();
    Ok((dims, Strides::new(offset, dims, strides)))
}

#[cold]
fn wrong_rank(name: &str, tensor: &Tensor, heads: Option<usize>, layout: HeadLayout) -> Error {
    let (wanted, got) = (describe_layout(heads, layout), tensor.dims());
    let flat = match got.len() {
        2 | 3 => {
            "; a projection whose heads are not yet split goes to `run`, with `Operand::with_heads`"
        }
        _ => "",
    };
    match heads {
        Some(_) => refusal(format_args!(
            "rope: {name} must be {wanted} under `with_heads`, got {got:?}"
        )),
        None => refusal(format_args!(
            "rope: {name} must be {wanted} under HeadLayout::{layout:?}, got {got:?}{flat}"
        )),
    }
}

pub(super) fn describe_layout(heads: Option<usize>, layout: HeadLayout) -> &'static str {
    match (heads, layout) {
        (Some(_), _) => "[batch, tokens, heads * head_dim] or [tokens, heads * head_dim]",
        (None, HeadLayout::HeadsFirst) => "[batch, heads, tokens, head_dim]",
        (None, HeadLayout::TokensFirst) => {
            "[batch, tokens, heads, head_dim] or [tokens, heads, head_dim]"
        }
    }
}

/// The batch size and the token count of a job.
pub(crate) fn counts(job: &Job, layout: HeadLayout) -> Result<[usize; 2]> {
    let [batch, _, tokens, _] = match job.in_cache {
        true => in_cache::sizes(job, layout, Window::Broadcast, 1)?,
        false => describe(job.name, job.src, job.heads, layout)?.0,
    };
    Ok([batch, tokens])
}

/// Refuses `rows` rows of `positions` positions unless they fit the tokens of `job`.
#[inline(never)]
pub(crate) fn check_positions(
    job: &Job,
    layout: HeadLayout,
    [rows, positions]: [usize; 2],
) -> Result<()> {
    compare_positions(job, layout, counts(job, layout)?, [rows, positions])
}

/// The same for a job whose batch size and token count are known.
#[inline(never)]
pub(super) fn compare_positions(
    job: &Job,
    layout: HeadLayout,
    [batch, tokens]: [usize; 2],
    [rows, positions]: [usize; 2],
) -> Result<()> {
    let name = job.name;
    if positions != tokens {
        if let (true, Some(slots)) = (job.in_cache, job.slots) {
            refuse!(
                "rope: there must be one position for each slot, got {rows} rows of {positions} \
                 positions, and slots {:?}",
                slots.dims()
            )
        }
        refuse!(
            "rope: there must be one position for each token, got {positions} positions, and \
             {tokens} tokens in {name} {:?} read as {}",
            job.src.dims(),
            describe_layout(job.heads, layout)
        )
    }
    if rows != 1 && rows != batch {
        refuse!(
            "rope: the positions must have 1 row or one for each of the {batch} in the batch of \
             {name}, got {rows}"
        )
    }
    Ok(())
}

#[inline(always)]
pub(super) fn check_countable(name: &str, dims: &[usize]) -> Result<()> {
    let times = |count: usize, &dim: &usize| count.checked_mul(dim.max(1));
    if dims.iter().try_fold(1, times).is_none() {
        refuse!("rope: {name} has too many elements to count: {dims:?}")
    }
    Ok(())
}
