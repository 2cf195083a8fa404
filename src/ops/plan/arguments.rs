//! Checks shapes, dtypes and devices, and makes the plan.

use candle_core::{DType, Result, Tensor};

use super::{Format, NormPlan, OPERANDS, OperandPlan, Pages, Plan, Stored, Strides};
use crate::HeadLayout;
use crate::ops::error::refuse;
use crate::ops::{Channels, Job, Norm, Turn, Window, table_dtype};

impl Plan {
    #[inline]
    pub fn new(turn: &Turn, table: &Tensor, jobs: &[Job]) -> Result<Self> {
        if !(1..=OPERANDS).contains(&jobs.len()) {
            refuse!("rope: `run` takes 1 to 3 operands, got {}", jobs.len())
        }
        turn.channels.check()?;
        let first = &jobs[0];
        let dtype = first.src.dtype();
        let Some(format) = Format::of(dtype) else {
            refuse!(
                "rope: {} must be f32, bf16, f16 or f64, got {dtype:?}",
                first.name
            )
        };

        let mut plan = Self {
            format,
            operands: Default::default(),
            batch: 0,
            tokens: 0,
            table_format: match format {
                Format::F64 => Format::F64,
                Format::F32 | Format::BF16 | Format::F16 => Format::F32,
            },
            cos_offset: 0,
            sin_offset: 0,
            table_batch_stride: 0,
            table_token_stride: 0,
            scales: [turn.cos_scale, turn.sin_scale],
        };
        for operand in &mut plan.operands {
            operand.dst_format = Stored::Float(format);
        }
        for (operand, job) in plan.operands.iter_mut().zip(jobs) {
            let (name, src) = (job.name, job.src);
            if src.dtype() != dtype {
                refuse!(
                    "rope: {name} must have the dtype of {}, {dtype:?}, got {:?}",
                    first.name,
                    src.dtype()
                )
            }
            check_device("", name, src, table)?;
            let (dims, strides) = describe(name, src, turn.layout)?;
            operand.channels = channels(job, dims[3], turn)?;
            if std::ptr::eq(job, first) {
                (plan.batch, plan.tokens) = (dims[0], dims[2]);
            } else if (plan.batch, plan.tokens) != (dims[0], dims[2]) {
                refuse!(
                    "rope: {} and {name} must have the same batch size and token count as {}, got \
                     {:?} and {:?}",
                    first.name,
                    describe_layout(turn.layout),
                    first.src.dims(),
                    src.dims()
                )
            }
            operand.heads = if dims[3] == 0 { 0 } else { dims[1] };
            operand.writes_rest = job.norm.is_some() || !job.is_in_place();
            operand.src = strides;
            if let Some(norm) = job.norm {
                operand.norm = Some(check_norm(job, norm, dims[3])?);
            }
            operand.set_destination(job, dims, turn.layout)?;
        }
        plan.set_table(turn, table, first)?;
        Ok(plan)
    }

    /// Checks that the table has a row for each token of the `first` job.
    #[inline(always)]
    fn set_table(&mut self, turn: &Turn, table: &Tensor, first: &Job) -> Result<()> {
        let (batch, tokens, pairs) = (self.batch, self.tokens, turn.channels.pairs);
        let &[planes, table_batch, rows, table_pairs] = table.dims() else {
            refuse!(
                "rope: a table must have 4 dimensions, got {:?}",
                table.dims()
            )
        };
        let (first_row, rows_read, positions, table_token_stride) = match turn.window {
            Window::Tokens { first, count } => (first, count, count, pairs),
            Window::Broadcast => (0, 1, tokens, 0),
        };
        if (planes, table_pairs) != (2, pairs)
            || rows_read > rows.saturating_sub(first_row)
            || table.dtype() != table_dtype(first.src.dtype())
            || !table.is_contiguous()
        {
            refuse!("rope: {turn:?} cannot read the table {:?}", table.layout())
        }
        if positions != tokens || (table_batch != 1 && table_batch != batch) {
            check_positions(first.name, first.src, turn.layout, [table_batch, positions])?;
        }
        self.cos_offset = table.layout().start_offset() + first_row * pairs;
        self.sin_offset = self.cos_offset + table_batch * rows * pairs;
        self.table_batch_stride = if table_batch == 1 { 0 } else { rows * pairs };
        self.table_token_stride = table_token_stride;
        Ok(())
    }
}

impl OperandPlan {
    /// Sets `dst` and `pages` for a source whose sizes are `dims`. A new tensor is contiguous.
    #[inline(always)]
    fn set_destination(&mut self, job: &Job, dims: [usize; 4], layout: HeadLayout) -> Result<()> {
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
        if dst.dtype() != job.src.dtype() || job.scale.is_some() {
            self.dst_format = stored(job, dst.dtype())?;
        }
        if job.is_in_place() {
            self.dst = self.src;
            return Ok(());
        }
        let (name, src) = (job.name, job.src);
        check_untracked("the destination of ", name, dst)?;
        check_device("the destination of ", name, dst, src)?;
        if let Some(slots) = job.slots {
            return self.set_pages(job, dims, dst, slots);
        } else if dst.dims().iter().eq(src.dims()) {
            self.dst = describe(name, dst, layout)?.1;
        } else {
            refuse!(
                "rope: the destination must have the shape of {name}, {:?}, got {:?}",
                src.dims(),
                dst.dims()
            )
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
    ) -> Result<()> {
        check_device("the slots of ", job.name, slots, job.src)?;
        check_countable("the paged cache", cache.dims())?;
        let (pages, strides) = Pages::new(job.name, dims, cache, slots)?;
        (self.pages, self.dst) = (Some(pages), strides);
        Ok(())
    }
}

impl Channels {
    #[inline]
    pub fn check(&self) -> Result<()> {
        let Self {
            head_dim,
            start,
            pairs,
            block_pairs,
        } = *self;
        if pairs == 0 || pairs > head_dim.saturating_sub(start) / 2 {
            refuse!(
                "rope: between 1 and head_dim / 2 pairs must turn, got {pairs} pairs from channel \
                 {start} of head_dim {head_dim}"
            )
        }
        if !pairs.is_multiple_of(block_pairs) {
            refuse!(
                "rope: {pairs} pairs must divide into equal blocks, got blocks of {block_pairs}"
            )
        }
        Ok(())
    }
}

pub(crate) fn token_count(name: &str, tensor: &Tensor, layout: HeadLayout) -> Result<usize> {
    let ([_, _, tokens, _], _) = describe(name, tensor, layout)?;
    Ok(tokens)
}

/// Refuses `rows` rows of `positions` positions unless they fit the tokens of `tensor`.
#[inline(never)]
pub(crate) fn check_positions(
    name: &str,
    tensor: &Tensor,
    layout: HeadLayout,
    [rows, positions]: [usize; 2],
) -> Result<()> {
    let ([batch, _, tokens, _], _) = describe(name, tensor, layout)?;
    if positions != tokens {
        refuse!(
            "rope: there must be one position for each token, got {positions} positions, and \
             {tokens} tokens in {name} {:?} read as {}",
            tensor.dims(),
            describe_layout(layout)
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
fn channels(job: &Job, head_dim: usize, turn: &Turn) -> Result<Channels> {
    if !job.turns {
        return Ok(Channels {
            head_dim,
            start: 0,
            pairs: 0,
            block_pairs: 1,
        });
    }
    if head_dim != turn.channels.head_dim {
        refuse!(
            "rope: the last dimension of {} must be head_dim = {}, got {:?}",
            job.name,
            turn.channels.head_dim,
            job.src.dims()
        )
    }
    Ok(turn.channels)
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

#[inline(never)]
fn check_norm(job: &Job, norm: &Norm, head_dim: usize) -> Result<NormPlan> {
    let (name, weight, dtype) = (job.name, &norm.weight, job.src.dtype());
    if weight.dims() != [head_dim] {
        refuse!(
            "rope: the norm weight of {name} must have one value for each channel of a head, \
             [{head_dim}], got {:?}",
            weight.dims()
        )
    }
    if weight.dtype() != DType::F32 && weight.dtype() != dtype {
        refuse!(
            "rope: the norm weight of {name} must be f32 or have its dtype, {dtype:?}, got {:?}",
            weight.dtype()
        )
    }
    check_device("the norm weight of ", name, weight, job.src)?;
    Ok(NormPlan {
        eps: norm.eps,
        adds_one: norm.adds_one,
        weight_is_f32: weight.dtype() == DType::F32,
        weight_offset: weight.layout().start_offset(),
        weight_stride: if head_dim > 1 { weight.stride()[0] } else { 0 },
    })
}

fn describe_layout(layout: HeadLayout) -> &'static str {
    match layout {
        HeadLayout::HeadsFirst => "[batch, heads, tokens, head_dim]",
        HeadLayout::TokensFirst => "[batch, tokens, heads, head_dim] or [tokens, heads, head_dim]",
    }
}

/// A tensor's sizes as `[batch, heads, tokens, head_dim]`, and its strides.
#[inline(never)]
fn describe(name: &str, tensor: &Tensor, layout: HeadLayout) -> Result<([usize; 4], Strides)> {
    let reorder = |values: &[usize], missing_batch| match (layout, values) {
        (HeadLayout::HeadsFirst, &[b, h, t, d]) | (HeadLayout::TokensFirst, &[b, t, h, d]) => {
            Some([b, h, t, d])
        }
        (HeadLayout::TokensFirst, &[t, h, d]) => Some([missing_batch, h, t, d]),
        _ => None,
    };
    let (Some(dims), Some(strides)) = (reorder(tensor.dims(), 1), reorder(tensor.stride(), 0))
    else {
        refuse!(
            "rope: {name} must be {} under HeadLayout::{layout:?}, got {:?}",
            describe_layout(layout),
            tensor.dims()
        )
    };
    check_countable(name, &dims)?;
    let offset = tensor.layout().start_offset();
    Ok((dims, Strides::new(offset, dims, strides)))
}

#[inline(always)]
fn check_countable(name: &str, dims: &[usize]) -> Result<()> {
    let times = |count: usize, &dim: &usize| count.checked_mul(dim.max(1));
    if dims.iter().try_fold(1, times).is_none() {
        refuse!("rope: {name} has too many elements to count: {dims:?}")
    }
    Ok(())
}

/// Errors call `tensor` by `part` and then `name`. `placed` is on the rotation's device.
#[inline(always)]
fn check_device(part: &str, name: &str, tensor: &Tensor, placed: &Tensor) -> Result<()> {
    if !tensor.device().same_device(placed.device()) {
        refuse!(
            "rope: {part}{name} must be on the rotation's device, {:?}, got {:?}",
            placed.device(),
            tensor.device()
        )
    }
    Ok(())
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
