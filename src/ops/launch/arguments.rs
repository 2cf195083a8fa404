//! The arguments of a rotation kernel. `kernels/arguments.h` declares the same structs.
//!
//! Offsets, strides and channel numbers count packs, which are single channels for the strided and
//! wide kernels. A real number is sent as the bits of the type that the kernel computes in.

use candle_core::DType;

use super::packs::{has_narrow_table, rotating};
use super::teams::{Partition, Teams};
use super::{Grid, Kernel, Limits, Variant};
use crate::ops::plan::{self, Format, NormPlan, OPERANDS, OperandPlan, Plan, Stored};
use crate::ops::table::IdKind;

/// The type that a kernel computes its indices in: u64 for [`Variant::Wide`], and otherwise u32.
pub(in crate::ops) trait Index: Copy + Default {
    /// [`Kernel::choose`] has seen to it that every value that is used fits.
    fn of(value: usize) -> Self;
}

impl Index for u32 {
    fn of(value: usize) -> Self {
        value as Self
    }
}

impl Index for u64 {
    fn of(value: usize) -> Self {
        value as Self
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(super) struct Strides<I> {
    pub offset: I,
    pub batch: I,
    pub head: I,
    pub token: I,
    pub channel: I,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum WeightKind {
    /// In the format of the operand.
    Stored = 1,
    F32 = 2,
}

/// The dtype of a destination.
#[derive(Clone, Copy, Debug)]
pub(super) enum Conversion {
    Same = 0,
    F32 = 1,
    BF16 = 2,
    F16 = 3,
    F64 = 4,
    F8E4M3 = 5,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(super) struct Norm<I> {
    pub epsilon: u64,
    pub inverse_dim: u64,
    /// What is added to each weight.
    pub weight_bias: u64,
    /// A [`WeightKind`], or 0 for no norm. This and the next two describe the weight.
    pub kind: I,
    pub offset: I,
    pub stride: I,
    /// The packs of a head under a norm across heads, whose weight runs through them all, or else 0.
    pub head_packs: I,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(super) struct Pages<I> {
    /// An [`IdKind`], which is 0 for no pages. This and the next three describe the slots.
    pub kind: I,
    pub offset: I,
    pub batch_stride: I,
    pub token_stride: I,
    /// The first slot that is out of range.
    pub capacity: I,
    pub block_size: I,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(super) struct OperandArgs<I> {
    /// What a value is divided by before it is stored as fp8.
    pub dst_scale: u64,
    /// 1 if the source is the destination, and is found by its slots and read in its dtype.
    pub in_cache: I,
    /// A team is the threads that share a piece of a head, which has `1 << piece_bits` pieces. Team
    /// `t` of an operand takes every `head_step`th head from head `t >> piece_bits`.
    pub first_team: I,
    pub heads: I,
    pub head_step: I,
    pub piece_bits: I,
    /// If this is more than 1, a team takes that many heads, with `1 << lane_bits` threads for each.
    pub team_heads: I,
    pub lane_bits: I,
    /// Each lane takes two packs of a head. The first lanes rotate theirs, and the rest pass them on.
    pub lanes: I,
    pub rotating_lanes: I,
    pub passing_packs: I,
    pub src: Strides<I>,
    pub dst: Strides<I>,
    /// 1 if the destination is written one channel at a time. Its strides and runs then count
    /// channels.
    pub scatters: I,
    /// A head of the destination lies in runs of this length, or in one run if this is 0.
    pub run: I,
    pub run_stride: I,
    /// A [`Conversion`].
    pub conversion: I,
    pub norm: Norm<I>,
    pub pages: Pages<I>,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(in crate::ops) struct Launch<I> {
    pub(super) cos_scale: u64,
    pub(super) sin_scale: u64,
    pub(super) batch: I,
    pub(super) teams: I,
    pub(super) tokens: I,
    /// The first pack that rotates.
    pub(super) start: I,
    /// From the first pack of a lane that rotates to its second.
    pub(super) span: I,
    /// 1 if the cosines and sines have the 16-bit dtype of the operands.
    pub(super) table_is_narrow: I,
    /// These four count halves of a pack.
    pub(super) cos_offset: I,
    pub(super) sin_offset: I,
    pub(super) table_batch_stride: I,
    pub(super) table_token_stride: I,
    pub(super) operands: [OperandArgs<I>; OPERANDS],
}

impl<I: Index> Launch<I> {
    /// The arguments and the threads for the kernel that was chosen for `plan`, or `None` if there
    /// is nothing to write, as when a tensor is copied onto itself.
    pub fn new(plan: &Plan, kernel: Kernel, limits: &Limits) -> Option<(Self, Grid)> {
        let width = kernel.width();
        let Teams {
            threads,
            partitions,
            count,
        } = Teams::new(plan, width, limits.subgroup);
        if count == 0 {
            return None;
        }
        let visits = match kernel.variant {
            Variant::Packed => {
                limits.visits(plan.batch * plan.tokens * count * threads, limits.max_heads)
            }
            _ => 1,
        };
        let mut teams = 0;
        let operands = std::array::from_fn(|i| {
            let (mut partition, first_team) = (partitions[i], teams);
            partition.groups = partition.groups.div_ceil(visits);
            teams += partition.groups * partition.pieces;
            OperandArgs::new(&plan.operands[i], kernel, first_team, partition, threads)
        });

        let channels = rotating(plan).map(|operand| operand.channels);
        let channels = channels.unwrap_or_default();
        let span = match kernel.interleaved {
            true => channels.pairs,
            false => channels.block_pairs,
        };
        let halves = |entries: usize| I::of(entries / width.div_ceil(2));
        let launch = Self {
            cos_scale: real(plan.scales[0], kernel),
            sin_scale: real(plan.scales[1], kernel),
            batch: I::of(plan.batch),
            teams: I::of(teams),
            tokens: I::of(plan.tokens),
            start: I::of(channels.start / width),
            span: I::of(span / width),
            table_is_narrow: I::of(has_narrow_table(plan).into()),
            cos_offset: halves(plan.cos_offset),
            sin_offset: halves(plan.sin_offset),
            table_batch_stride: halves(plan.table_batch_stride),
            table_token_stride: halves(plan.table_token_stride),
            operands,
        };
        let grid = Grid::new(threads, [plan.batch, teams, plan.tokens], limits);
        Some((launch, grid))
    }
}

impl<I: Index> OperandArgs<I> {
    fn new(
        plan: &OperandPlan,
        kernel: Kernel,
        first_team: usize,
        partition: Partition,
        threads: usize,
    ) -> Self {
        let width = kernel.width();
        let unit = plan.dst_unit(width);
        let mut dst = Strides::new(plan.dst, unit);
        let (run, run_stride) = match plan.runs() {
            // Runs of one pack are evenly spaced packs, and spare the kernel a division.
            Some((run, stride)) if run == unit => {
                dst.channel = I::of(stride / unit);
                (0, 0)
            }
            runs => runs.unwrap_or_default(),
        };
        let (conversion, dst_scale) = match plan.dst_format {
            Stored::Float(format) if format == kernel.format => (Conversion::Same, 1.0),
            Stored::Float(Format::F32) => (Conversion::F32, 1.0),
            Stored::Float(Format::BF16) => (Conversion::BF16, 1.0),
            Stored::Float(Format::F16) => (Conversion::F16, 1.0),
            Stored::Float(Format::F64) => (Conversion::F64, 1.0),
            Stored::F8E4M3 { scale } => (Conversion::F8E4M3, scale),
        };
        let norm = |norm| Norm::new(norm, plan, kernel);
        Self {
            dst_scale: real(dst_scale.into(), kernel),
            in_cache: I::of(plan.in_cache.into()),
            first_team: I::of(first_team),
            heads: I::of(plan.heads),
            head_step: I::of(partition.groups),
            piece_bits: I::of(partition.pieces.ilog2() as usize),
            team_heads: I::of(partition.team_heads),
            lane_bits: I::of((threads / partition.team_heads).ilog2() as usize),
            lanes: I::of(plan.lanes(width)),
            rotating_lanes: I::of(plan.channels.pairs / width),
            passing_packs: I::of(plan.passing_packs(width)),
            src: Strides::new(plan.src, width),
            dst,
            scatters: I::of((unit != width).into()),
            run: I::of(run / unit),
            run_stride: I::of(run_stride / unit),
            conversion: I::of(conversion as usize),
            norm: plan.norm.map(norm).unwrap_or_default(),
            pages: plan.pages.map(Pages::new).unwrap_or_default(),
        }
    }
}

impl<I: Index> Strides<I> {
    fn new(at: plan::Strides, width: usize) -> Self {
        Self {
            offset: I::of(at.offset / width),
            batch: I::of(at.batch / width),
            head: I::of(at.head / width),
            token: I::of(at.token / width),
            // Adjacent channels make adjacent packs.
            channel: I::of(at.channel),
        }
    }
}

impl<I: Index> Norm<I> {
    fn new(norm: NormPlan, operand: &OperandPlan, kernel: Kernel) -> Self {
        let head_dim = operand.channels.head_dim;
        let kind = match norm.weight_is_f32 {
            true => WeightKind::F32,
            false => WeightKind::Stored,
        };
        Self {
            epsilon: real(norm.eps, kernel),
            inverse_dim: real(1.0 / (head_dim * norm.heads(operand)) as f64, kernel),
            // Adding -0 changes no number, while adding 0 changes -0.
            weight_bias: real(if norm.adds_one { 1.0 } else { -0.0 }, kernel),
            kind: I::of(kind as usize),
            offset: I::of(norm.weight_offset / kernel.width()),
            stride: I::of(norm.weight_stride),
            head_packs: I::of(usize::from(norm.across_heads) * head_dim / kernel.width()),
        }
    }
}

impl<I: Index> Pages<I> {
    fn new(pages: plan::Pages) -> Self {
        let kind = match pages.slot_dtype {
            DType::U32 => IdKind::U32,
            DType::I32 => IdKind::I32,
            DType::I64 => IdKind::I64,
            other => unreachable!("a plan has no slots of {other:?}"),
        };
        Self {
            kind: I::of(kind as usize),
            offset: I::of(pages.slot_offset),
            batch_stride: I::of(pages.slot_batch_stride),
            token_stride: I::of(pages.slot_token_stride),
            capacity: I::of(pages.blocks * pages.block_size),
            block_size: I::of(pages.block_size),
        }
    }
}

fn real(value: f64, kernel: Kernel) -> u64 {
    match kernel.format {
        Format::F64 => value.to_bits(),
        Format::F32 | Format::BF16 | Format::F16 => (value as f32).to_bits().into(),
    }
}
