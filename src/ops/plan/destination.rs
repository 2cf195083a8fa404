//! Checks where an operand's result goes.

use candle_core::{DType, Result, Tensor};

use super::arguments::check_device;
use super::shapes::{check_countable, describe, describe_layout};
use super::{Format, OperandPlan, Pages, Stored, Strides};
use crate::HeadLayout;
use crate::ops::Job;
use crate::ops::error::refuse;

impl OperandPlan {
    /// Describes the destination for a source whose sizes are `dims`. A new tensor is contiguous.
    #[inline(always)]
    pub(super) fn set_destination(
        &mut self,
        job: &Job,
        dims: [usize; 4],
        layout: HeadLayout,
    ) -> Result<()> {
        let Some(dst) = job.dst else {
            let [_, heads, tokens, dim] = dims;
            let (head, token) = match layout {
                HeadLayout::HeadsFirst => (tokens * dim, dim),
                HeadLayout::TokensFirst => (dim, heads * dim),
            };
            self.dst = Strides::new(0, dims, [heads * tokens * dim, head, token, 1]);
            return Ok(());
        };
        check_untracked("", job.name, job.src)?;
        if let Some(norm) = job.norm {
            check_untracked("the norm weight of ", job.name, &norm.weight)?;
        }
        if dst.dtype() != job.src.dtype() || job.scale.is_some() || job.in_cache {
            self.dst_format = stored(job, dst.dtype())?;
        }
        if job.is_in_place() && !job.in_cache {
            self.dst = self.src;
            return Ok(());
        }
        check_untracked("the destination of ", job.name, dst)?;
        check_device("the destination of ", job.name, dst, job.src)?;
        self.dst = match (job.slots, job.offset) {
            (Some(slots), _) => self.set_pages(job, dims, dst, slots)?,
            (None, Some(offset)) => rows_from(offset, job, dims, dst, layout)?,
            (None, None) => view(job, dims, dst, layout)?,
        };
        if job.in_cache {
            self.src = self.dst;
            self.in_cache = self.pages.is_some() || job.scale.is_some();
        }
        Ok(())
    }

    #[inline(never)]
    fn set_pages(
        &mut self,
        job: &Job,
        dims: [usize; 4],
        cache: &Tensor,
        slots: &Tensor,
    ) -> Result<Strides> {
        if !slots.device().same_device(cache.device()) {
            refuse!(
                "rope: the slots of {} must be on the rotation's device, {:?}, got {:?}; upload \
                 slots from the host with `SlotMapping::new`, and pass them to `Destination::mapped`",
                job.name,
                cache.device(),
                slots.device()
            )
        }
        check_countable("the paged cache", cache.dims())?;
        let (pages, strides) = Pages::new(job, dims, cache, slots)?;
        self.pages = Some(pages);
        Ok(strides)
    }
}

/// The strides of a destination that has the source's shape, or that of its new tensor.
#[inline(always)]
fn view(job: &Job, dims: [usize; 4], dst: &Tensor, layout: HeadLayout) -> Result<Strides> {
    let (name, src) = (job.name, job.src);
    if dst.dims().iter().eq(src.dims()) {
        return Ok(describe(name, dst, job.heads, layout)?.1);
    }
    let Some(heads) = job.heads else {
        refuse!(
            "rope: the destination must have the shape of {name}, {:?}, got {:?}",
            src.dims(),
            dst.dims()
        )
    };
    match describe(name, dst, None, layout) {
        Ok((split, strides)) if split == dims => Ok(strides),
        _ => refuse!(
            "rope: the destination must have the shape of {name}, {:?}, or hold its {heads} heads \
             as {}, got {:?}",
            src.dims(),
            describe_layout(None, layout),
            dst.dims()
        ),
    }
}

/// The strides of the source's tokens in `cache`, where the first is token `offset`.
#[inline(always)]
fn rows_from(
    offset: usize,
    job: &Job,
    [batch, heads, tokens, head_dim]: [usize; 4],
    cache: &Tensor,
    layout: HeadLayout,
) -> Result<Strides> {
    let (capacity, mut at) = match describe("a cache", cache, None, layout) {
        Ok(([b, h, capacity, d], at)) if (b, h, d) == (batch, heads, head_dim) => (capacity, at),
        _ => refuse!(
            "rope: the cache of {} must be {} with batch = {batch}, heads = {heads} and head_dim = \
             {head_dim}, got {:?}",
            job.name,
            describe_layout(None, layout),
            cache.dims()
        ),
    };
    if offset.checked_add(tokens).is_none_or(|end| end > capacity) {
        refuse!(
            "rope: the tokens of {} must fit in its cache of {capacity} tokens, got {tokens} from \
             offset {offset}",
            job.name
        )
    }
    // This wraps only for a cache that reaches past its storage, which is refused once it is locked.
    at.offset = at.offset.wrapping_add(offset.wrapping_mul(at.token));
    if tokens <= 1 {
        at.token = 0;
    }
    Ok(at)
}

/// How a destination of `dtype` takes the result of `job`.
#[inline(never)]
fn stored(job: &Job, dtype: DType) -> Result<Stored> {
    let name = job.name;
    match (Format::of(dtype), job.scale) {
        (Some(format), None) => Ok(Stored::Float(format)),
        (Some(_), Some(scale)) => refuse!(
            "rope: only an F8E4M3 destination takes a scale, got {scale} for the destination of \
             {name}, which is {dtype:?}"
        ),
        (None, _) if dtype != DType::F8E4M3 => refuse!(
            "rope: the destination of {name} must be f32, bf16, f16, f64 or F8E4M3, got {dtype:?}"
        ),
        (None, Some(scale)) if scale.is_finite() && scale > 0.0 => Ok(Stored::F8E4M3 { scale }),
        (None, Some(scale)) => refuse!(
            "rope: the scale of the destination of {name} must be finite and positive, got {scale}"
        ),
        (None, None) => refuse!(
            "rope: the destination of {name} is F8E4M3, so it needs a scale from \
             `Destination::with_scale`, got none"
        ),
    }
}

#[inline(always)]
fn check_untracked(part: &str, name: &str, tensor: &Tensor) -> Result<()> {
    if tensor.track_op() {
        refuse!(
            "rope: writing into an existing tensor records no gradient, so {part}{name} must not \
             be a Var or be computed from one; a new tensor, as from `apply`, does record it"
        )
    }
    Ok(())
}
