//! Checks the arguments of a rotation once, for every back end.

use candle_core::{DType, Result, Tensor, bail};

use super::overlap::{Overlap, View};
use super::{Channels, Job, Turn, Window, table_dtype};
use crate::HeadLayout;

/// Where each buffer stands in [`Buffers`](super::storage::Buffers) and in a kernel's arguments.
pub(super) mod slot {
    pub const SRC: [usize; 2] = [0, 2];
    pub const DST: [usize; 2] = [1, 3];
    pub const TABLE: usize = 4;
    pub const COUNT: usize = 5;
}

/// Where a tensor's elements are, in elements.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub(super) struct Strides {
    pub offset: usize,
    pub batch: usize,
    pub head: usize,
    pub token: usize,
    pub channel: usize,
}

/// q or k. An absent k has no heads.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(super) struct Operand {
    pub heads: usize,
    /// 1 when the channels that do not turn must be copied, 0 in place.
    pub copies: usize,
    pub src: Strides,
    pub dst: Strides,
}

/// A checked rotation. `kernels/rope.h` declares the same struct.
///
/// Every index that it describes lies inside the layout of the tensor it came from.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Plan {
    pub operands: [Operand; 2],
    pub batch: usize,
    pub tokens: usize,
    pub head_dim: usize,
    pub start: usize,
    pub pairs: usize,
    pub block_pairs: usize,
    pub cos_offset: usize,
    pub sin_offset: usize,
    pub table_batch_stride: usize,
    pub table_token_stride: usize,
    /// What the cosine and the sine are multiplied by.
    pub scale_f64: [f64; 2],
    /// The same, for kernels that have no f64.
    pub scale_f32: [f32; 2],
}

impl Plan {
    pub fn new(turn: &Turn, table: &Tensor, jobs: &[Job]) -> Result<Self> {
        let Channels {
            head_dim,
            start,
            pairs,
            block_pairs,
        } = turn.channels;
        turn.channels.check()?;

        let first = &jobs[0];
        let mut batch_and_tokens = None;
        let mut operands = [Operand::default(); 2];
        for (operand, job) in operands.iter_mut().zip(jobs) {
            let (name, src) = (job.name, job.src);
            check_placement(name, src, first.src.dtype(), table)?;
            let (dims, strides) = describe(name, src, turn.layout)?;
            if dims[3] != head_dim {
                bail!(
                    "rope: the last dimension of {name} must be head_dim = {head_dim}, got {:?}",
                    src.dims()
                )
            }
            if *batch_and_tokens.get_or_insert((dims[0], dims[2])) != (dims[0], dims[2]) {
                bail!(
                    "rope: q and k must have the same batch size and token count as {}, got {:?} \
                     and {:?}",
                    describe_layout(turn.layout),
                    first.src.dims(),
                    src.dims()
                )
            }
            *operand = Operand {
                heads: dims[1],
                copies: usize::from(!job.dst.is_some_and(|dst| dst.id() == src.id())),
                src: strides,
                dst: destination(job, (dims, strides), turn.layout, table)?,
            };
        }

        let (batch, tokens) = batch_and_tokens.unwrap_or_default();
        let (planes, table_batch, rows, table_pairs) = table.dims4()?;
        let (first_row, rows_read, table_token_stride) = match turn.window {
            Window::Tokens { first, count } => (first, count, pairs),
            Window::Broadcast => (0, 1, 0),
        };
        if (planes, table_pairs) != (2, pairs)
            || rows_read > rows.saturating_sub(first_row)
            || table.dtype() != table_dtype(first.src.dtype())
            || !table.is_contiguous()
        {
            bail!("rope: {turn:?} cannot read the table {:?}", table.layout())
        }
        if matches!(turn.window, Window::Tokens { count, .. } if count != tokens) {
            bail!(
                "rope: there must be one position for each token, got {rows_read} positions, and \
                 {tokens} tokens in {} {:?} read as {}",
                first.name,
                first.src.dims(),
                describe_layout(turn.layout)
            )
        }
        if table_batch != 1 && table_batch != batch {
            bail!(
                "rope: the positions must have 1 row or one for each of the {batch} in the batch \
                 of {}, got {table_batch}",
                first.name
            )
        }
        let cos_offset = table.layout().start_offset() + first_row * pairs;
        Ok(Self {
            operands,
            batch,
            tokens,
            head_dim,
            start,
            pairs,
            block_pairs,
            cos_offset,
            sin_offset: cos_offset + table_batch * rows * pairs,
            table_batch_stride: if table_batch == 1 { 0 } else { rows * pairs },
            table_token_stride,
            scale_f64: [turn.cos_scale, turn.sin_scale],
            scale_f32: [turn.cos_scale as f32, turn.sin_scale as f32],
        })
    }

    /// The heads of q and k together.
    pub fn heads(&self) -> usize {
        self.operands[0]
            .heads
            .saturating_add(self.operands[1].heads)
    }

    pub fn is_empty(&self) -> bool {
        self.batch == 0 || self.tokens == 0 || self.heads() == 0
    }

    /// Refuses a destination unless each of its elements is written once, and read by no pair but
    /// its own. `are_shared` says whether two slots are one storage.
    pub fn check_overlap(
        &self,
        jobs: &[Job],
        are_shared: impl Fn(usize, usize) -> bool,
    ) -> Result<()> {
        for (i, (job, operand)) in jobs.iter().zip(&self.operands).enumerate() {
            let Some(dst) = job.dst else { continue };
            let refuse = |overlap: Overlap, other: &str| match overlap {
                Overlap::No => Ok(()),
                Overlap::Yes | Overlap::Undecided => bail!(
                    "rope: {} is written to, so it must not overlap {other}, got shape {:?} with \
                     strides {:?} at offset {}, which {}",
                    destination_name(job),
                    dst.dims(),
                    dst.stride(),
                    dst.layout().start_offset(),
                    if overlap == Overlap::Yes {
                        "does"
                    } else {
                        "may"
                    }
                ),
            };
            let written = self.view(operand, operand.dst);
            refuse(
                written.overlaps_itself(),
                "itself, as a broadcast view does",
            )?;
            if are_shared(slot::DST[i], slot::TABLE) {
                refuse(Overlap::Yes, "the cos/sin cache")?;
            }
            for (j, (other_job, other)) in jobs.iter().zip(&self.operands).enumerate() {
                let in_place = i == j && operand.src == operand.dst;
                if !in_place && are_shared(slot::DST[i], slot::SRC[j]) {
                    refuse(
                        written.overlaps(&self.view(other, other.src)),
                        other_job.name,
                    )?;
                }
                if j > i && are_shared(slot::DST[i], slot::DST[j]) && other.copies == 1 {
                    refuse(
                        written.overlaps(&self.view(other, other.dst)),
                        other_job.name,
                    )?;
                }
            }
        }
        Ok(())
    }

    fn view(&self, operand: &Operand, strides: Strides) -> View {
        View {
            offset: strides.offset,
            dims: [self.batch, operand.heads, self.tokens, self.head_dim],
            strides: [strides.batch, strides.head, strides.token, strides.channel],
        }
    }
}

impl Channels {
    pub fn check(&self) -> Result<()> {
        let Self {
            head_dim,
            start,
            pairs,
            block_pairs,
        } = *self;
        if pairs == 0 || pairs > head_dim.saturating_sub(start) / 2 {
            bail!(
                "rope: between 1 and head_dim / 2 pairs must turn, got {pairs} pairs from channel \
                 {start} of head_dim {head_dim}"
            )
        }
        if !pairs.is_multiple_of(block_pairs) {
            bail!("rope: {pairs} pairs must divide into equal blocks, got blocks of {block_pairs}")
        }
        Ok(())
    }
}

pub(crate) fn token_count(name: &str, tensor: &Tensor, layout: HeadLayout) -> Result<usize> {
    let ([_, _, tokens, _], _) = describe(name, tensor, layout)?;
    Ok(tokens)
}

fn describe_layout(layout: HeadLayout) -> &'static str {
    match layout {
        HeadLayout::HeadsFirst => "[batch, heads, tokens, head_dim]",
        HeadLayout::TokensFirst => "[batch, tokens, heads, head_dim] or [tokens, heads, head_dim]",
    }
}

/// A tensor's sizes as `[batch, heads, tokens, head_dim]`, and its strides.
#[inline(always)]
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
        bail!(
            "rope: {name} must be {} under HeadLayout::{layout:?}, got {:?}",
            describe_layout(layout),
            tensor.dims()
        )
    };
    let count = dims
        .iter()
        .try_fold(1usize, |n, &dim| n.checked_mul(dim.max(1)));
    if count.is_none() {
        bail!("rope: {name} has too many elements to count: {dims:?}")
    }
    Ok((
        dims,
        Strides::new(tensor.layout().start_offset(), dims, strides),
    ))
}

impl Strides {
    /// Zeroes the stride of each dimension of size 1, which is arbitrary, so that it cannot spoil a
    /// comparison or an alignment check.
    fn new(offset: usize, dims: [usize; 4], strides: [usize; 4]) -> Self {
        let stride = |i: usize| if dims[i] > 1 { strides[i] } else { 0 };
        Self {
            offset,
            batch: stride(0),
            head: stride(1),
            token: stride(2),
            channel: stride(3),
        }
    }
}

fn check_placement(name: &str, tensor: &Tensor, dtype: DType, table: &Tensor) -> Result<()> {
    let got = tensor.dtype();
    if !matches!(got, DType::F32 | DType::BF16 | DType::F16 | DType::F64) {
        bail!("rope: {name} must be f32, bf16, f16 or f64, got {got:?}")
    }
    if got != dtype {
        bail!("rope: {name} must have the dtype of the first argument, {dtype:?}, got {got:?}")
    }
    if !tensor.device().same_device(table.device()) {
        bail!(
            "rope: {name} must be on the rotation's device, {:?}, got {:?}",
            table.device(),
            tensor.device()
        )
    }
    Ok(())
}

fn destination_name(job: &Job) -> &'static str {
    match job.dst {
        Some(dst) if dst.id() == job.src.id() => job.name,
        _ => "the destination",
    }
}

/// The strides of a job's result: contiguous ones for a new tensor.
#[inline]
fn destination(
    job: &Job,
    (dims, source): ([usize; 4], Strides),
    layout: HeadLayout,
    table: &Tensor,
) -> Result<Strides> {
    let Some(dst) = job.dst else {
        let [_, heads, tokens, dim] = dims;
        let (head, token) = match layout {
            HeadLayout::HeadsFirst => (tokens * dim, dim),
            HeadLayout::TokensFirst => (dim, heads * dim),
        };
        return Ok(Strides::new(
            0,
            dims,
            [heads * tokens * dim, head, token, 1],
        ));
    };
    let name = destination_name(job);
    for (name, tensor) in [(job.name, job.src), (name, dst)] {
        if tensor.track_op() {
            bail!(
                "rope: writing into an existing tensor records no gradient, so {name} must not be \
                 a Var or be computed from one; use `apply`, which does"
            )
        }
    }
    if dst.id() == job.src.id() {
        return Ok(source);
    }
    check_placement(name, dst, job.src.dtype(), table)?;
    if dst.dims() != job.src.dims() {
        bail!(
            "rope: {name} must have the shape of {}, {:?}, got {:?}",
            job.name,
            job.src.dims(),
            dst.dims()
        )
    }
    Ok(describe(name, dst, layout)?.1)
}
