//! Checks shapes, dtypes and devices, and makes the plan.

use candle_core::{DType, Result, Tensor};

use super::shapes::{compare_positions, describe, describe_layout};
use super::{Checked, Format, NormPlan, OPERANDS, Plan, Stored, in_cache};
use crate::ops::error::refuse;
use crate::ops::{Channels, Job, Norm, Rotary, Table, Window};

/// The most channels in a head, and in a norm across heads. Scratch memory grows with them, and a
/// broadcast view could claim any number.
const MAX_CHANNELS: usize = 1 << 20;

impl Plan {
    #[inline(always)]
    pub fn new<'a>(rotary: &Rotary, table: impl Into<Table<'a>>, jobs: &[Job]) -> Result<Self> {
        let table = table.into();
        if !(1..=OPERANDS).contains(&jobs.len()) {
            refuse!("rope: `run` takes 1 to 3 operands, got {}", jobs.len())
        }
        rotary.channels.check()?;
        let first = &jobs[0];
        let dtype = first.src.dtype();
        // Any other dtype of a cache is checked with the destination.
        let Some(format) = Format::of(dtype).or(first.in_cache.then_some(Format::F32)) else {
            refuse!(
                "rope: {} must be f32, bf16, f16 or f64, got {dtype:?}",
                first.name
            )
        };

        let mut whole = Self(Checked {
            format,
            operands: Default::default(),
            batch: 0,
            tokens: 0,
            table_format: format.computed_in(),
            cos_offset: 0,
            sin_offset: 0,
            table_batch_stride: 0,
            table_token_stride: 0,
            scales: [rotary.cos_scale, rotary.sin_scale],
            is_training: table.is_learned(),
        });
        let plan = &mut whole.0;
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
            check_device("", name, src, table.tensors()[0])?;
            let (dims, strides) = match job.in_cache {
                false => describe(name, src, job.heads, rotary.layout)?,
                true => {
                    let dims = in_cache::sizes(job, rotary.layout, rotary.window, table.batch())?;
                    (dims, Default::default())
                }
            };
            operand.channels = channels(job, dims[3], rotary)?;
            if std::ptr::eq(job, first) {
                (plan.batch, plan.tokens) = (dims[0], dims[2]);
            } else if (plan.batch, plan.tokens) != (dims[0], dims[2]) {
                refuse!(
                    "rope: {} and {name} must have the same batch size and token count as {}, got \
                     {:?} and {:?}",
                    first.name,
                    describe_layout(job.heads, rotary.layout),
                    first.src.dims(),
                    src.dims()
                )
            }
            let is_idle = dims[3] == 0 || (job.in_cache && !job.rotates);
            operand.heads = if is_idle { 0 } else { dims[1] };
            operand.writes_rest = job.norm.is_some() || !job.is_in_place();
            operand.src = strides;
            plan.is_training |= job.is_training();
            if let Some(norm) = job.norm {
                operand.norm = Some(check_norm(job, norm, dims[1], dims[3])?);
            }
            operand.set_destination(job, dims, rotary.layout)?;
        }
        if table.is_learned()
            && let Some(job) = jobs.iter().find(|job| job.dst.is_some())
        {
            refuse!(
                "rope: writing {} into an existing tensor records no gradient, so cos and sin must \
                 not be Vars or be computed from one; a new tensor, as from `apply`, does record it",
                job.name
            )
        }
        plan.set_table(rotary, table, first)?;
        Ok(whole)
    }
}

impl Checked {
    /// Checks that the table has a row for each token of the `first` job.
    #[inline(always)]
    fn set_table(&mut self, rotary: &Rotary, table: Table, first: &Job) -> Result<()> {
        let [cos, sin] = table.tensors();
        let (is_joined, [table_batch, rows, pairs]) = match (table, cos.dims()) {
            (Table::Joined(_), &[2, batch, rows, pairs]) => (true, [batch, rows, pairs]),
            (Table::Apart { .. }, &[rows, pairs]) => (false, [1, rows, pairs]),
            (Table::Apart { .. }, &[batch, rows, pairs]) => (false, [batch, rows, pairs]),
            (_, dims) => refuse!("rope: {dims:?} is not the shape of a table"),
        };
        // Only the GPU kernels read angles of 16 bits.
        if cos.dtype() == first.src.dtype() && !cos.device().is_cpu() {
            self.table_format = self.format;
        } else if cos.dtype() != self.table_format.dtype() {
            refuse!("rope: {} cannot take a {:?} table", first.name, cos.dtype())
        }
        let read = rotary.window.rows();
        if pairs != rotary.channels.pairs
            || read.len() > rows.saturating_sub(read.start)
            || !cos.is_contiguous()
            || !(is_joined || are_alike(cos, sin))
        {
            refuse!("rope: {rotary:?} cannot read the table {:?}", cos.layout())
        }
        let (positions, token_stride) = match rotary.window {
            Window::Tokens { count, .. } => (count, pairs),
            Window::Broadcast => (self.tokens, 0),
        };
        if positions != self.tokens || (table_batch != 1 && table_batch != self.batch) {
            let counts = [self.batch, self.tokens];
            compare_positions(first, rotary.layout, counts, [table_batch, positions])?;
        }
        let first_row = |x: &Tensor| x.layout().start_offset() + read.start * pairs;
        self.cos_offset = first_row(cos);
        self.sin_offset = first_row(sin) + usize::from(is_joined) * table_batch * rows * pairs;
        self.table_batch_stride = if table_batch == 1 { 0 } else { rows * pairs };
        self.table_token_stride = token_stride;
        Ok(())
    }
}

/// Whether `sin` can be read as the contiguous `cos` is.
#[inline(never)]
fn are_alike(cos: &Tensor, sin: &Tensor) -> bool {
    (sin.dims(), sin.dtype()) == (cos.dims(), cos.dtype())
        && sin.is_contiguous()
        && sin.device().same_device(cos.device())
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
                "rope: between 1 and head_dim / 2 pairs must rotate, got {pairs} pairs from channel \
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

#[inline(always)]
fn channels(job: &Job, head_dim: usize, rotary: &Rotary) -> Result<Channels> {
    if head_dim > MAX_CHANNELS {
        refuse!(
            "rope: a head of {} may have at most {MAX_CHANNELS} channels, got {head_dim}",
            job.name
        )
    }
    if !job.rotates {
        return Ok(Channels::copied(head_dim));
    }
    if head_dim != rotary.channels.head_dim {
        if let Some(heads) = job.heads {
            refuse!(
                "rope: the last dimension of {} must be {heads} heads of head_dim = {}, got {:?}",
                job.name,
                rotary.channels.head_dim,
                job.src.dims()
            )
        }
        refuse!(
            "rope: the last dimension of {} must be head_dim = {}, got {:?}",
            job.name,
            rotary.channels.head_dim,
            job.src.dims()
        )
    }
    Ok(rotary.channels)
}

#[inline(never)]
fn check_norm(job: &Job, norm: &Norm, heads: usize, head_dim: usize) -> Result<NormPlan> {
    let (name, weight, dtype) = (job.name, &norm.weight, job.src.dtype());
    let (len, span) = match norm.across_heads {
        true => (heads * head_dim, "all heads"),
        false => (head_dim, "a head"),
    };
    if weight.dims() != [len] {
        let advice = match (norm.across_heads, weight.dims()) {
            (false, &[given]) if given == heads * head_dim => {
                "; for one norm over all heads of a token, add `HeadNorm::across_heads`"
            }
            (true, &[given]) if given == head_dim => {
                "; for a norm over each head, leave out `HeadNorm::across_heads`"
            }
            _ => "",
        };
        refuse!(
            "rope: the norm weight of {name} must have one value for each channel of {span}, \
             [{len}], got {:?}{advice}",
            weight.dims()
        )
    }
    if len > MAX_CHANNELS {
        refuse!("rope: the norm of {name} may span at most {MAX_CHANNELS} channels, got {len}")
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
        across_heads: norm.across_heads,
        weight_is_f32: weight.dtype() == DType::F32,
        weight_offset: weight.layout().start_offset(),
        weight_stride: if len > 1 { weight.stride()[0] } else { 0 },
    })
}

/// Errors call `tensor` by `part` and then `name`. `placed` is on the rotation's device.
#[inline(always)]
pub(super) fn check_device(part: &str, name: &str, tensor: &Tensor, placed: &Tensor) -> Result<()> {
    if !tensor.device().same_device(placed.device()) {
        refuse!(
            "rope: {part}{name} must be on the rotation's device, {:?}, got {:?}",
            placed.device(),
            tensor.device()
        )
    }
    Ok(())
}
