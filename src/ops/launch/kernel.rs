//! Chooses the quickest kernel that can run a plan.

use super::teams::Teams;
use super::{Limits, PACK_BYTES};
use crate::ops::Channels;
use crate::ops::plan::{Format, OperandPlan, Plan, Stored, Strides};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::ops) enum Variant {
    /// Rotates and copies in packs, and does nothing else.
    Packed,
    /// Also norms, fills pages, and writes to another dtype or to channels that are not adjacent.
    Fused,
    /// The same, one channel at a time, for sources with any strides.
    Strided,
    /// The same with 64-bit indices, for any size.
    Wide,
    /// Makes cosines and sines.
    Table,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::ops) struct Kernel {
    pub variant: Variant,
    pub format: Format,
    /// Whether a pack holds both channels of its pairs.
    pub interleaved: bool,
    /// Whether it reads only 16-bit cosines and sines. All but packed kernels read either kind.
    pub narrow_table: bool,
}

impl Kernel {
    /// `aligned` says whether every buffer starts at a multiple of [`PACK_BYTES`].
    pub fn choose(plan: &Plan, aligned: bool, limits: &Limits) -> Self {
        let width = pack_width(plan.format);
        let is_plain = |operand: &OperandPlan| {
            (operand.norm.is_none() && operand.pages.is_none())
                && operand.writes_packs(width)
                && operand.dst_format == Stored::Float(plan.format)
        };
        let variant = if aligned && reads_packs(plan, width) && fits(plan, width, limits) {
            let scales_narrow_table = has_narrow_table(plan) && plan.scales != [1.0; 2];
            match present(plan).all(is_plain) && !scales_narrow_table {
                true => Variant::Packed,
                false => Variant::Fused,
            }
        } else if fits(plan, 1, limits) {
            Variant::Strided
        } else {
            Variant::Wide
        };
        let interleaved = matches!(variant, Variant::Packed | Variant::Fused)
            && turning(plan).is_some_and(|operand| operand.channels.block_pairs == 1);
        Self {
            variant,
            format: plan.format,
            interleaved,
            narrow_table: variant == Variant::Packed && has_narrow_table(plan),
        }
    }

    /// The kernel that makes a table in f64, or else in f32.
    pub fn table(is_f64: bool) -> Self {
        Self {
            variant: Variant::Table,
            format: if is_f64 { Format::F64 } else { Format::F32 },
            interleaved: false,
            narrow_table: false,
        }
    }

    /// Its name in the source, such as `rope_packed_interleaved_bf16`.
    pub fn name(self) -> String {
        let pairing = if self.interleaved { "_interleaved" } else { "" };
        let table = if self.narrow_table { "_narrow" } else { "" };
        format!("rope_{:?}{pairing}{table}_{:?}", self.variant, self.format).to_lowercase()
    }

    /// The macro in `kernels/rope.cu` that defines it, with the others of its dtype.
    #[cfg(feature = "cuda")]
    pub fn group(self) -> String {
        match self.variant {
            Variant::Table => "TABLE_KERNELS".into(),
            _ => format!("{:?}_KERNELS", self.format),
        }
    }

    /// The channels that it reads at once.
    pub(super) fn width(self) -> usize {
        match self.variant {
            Variant::Packed | Variant::Fused => pack_width(self.format),
            Variant::Strided | Variant::Wide | Variant::Table => 1,
        }
    }
}

/// How an operand falls into packs of `width` channels.
impl OperandPlan {
    /// The packs of a head that are written without turning.
    pub(super) fn passing_packs(&self, width: usize) -> usize {
        let channels = self.channels.head_dim - 2 * self.channels.pairs;
        usize::from(self.writes_rest) * channels / width
    }

    /// The threads that a head can use, each with two packs.
    pub(super) fn lanes(&self, width: usize) -> usize {
        self.channels.pairs / width + self.passing_packs(width).div_ceil(2)
    }

    /// The length and the stride of the runs into which a paged cache cuts a head, if it does.
    pub(super) fn runs(&self) -> Option<(usize, usize)> {
        let pages = (self.pages).filter(|pages| pages.run < self.channels.head_dim)?;
        Some((pages.run, pages.run_stride))
    }

    /// Whether the destination takes whole packs, of as many channels whatever its dtype.
    pub(super) fn writes_packs(&self, width: usize) -> bool {
        let holds_packs = |(run, stride)| whole(width, [run, stride]);
        has_packs(self.dst, width) && self.runs().is_none_or(holds_packs)
    }

    /// The elements that the destination's indices count in.
    pub(super) fn dst_unit(&self, width: usize) -> usize {
        if self.writes_packs(width) { width } else { 1 }
    }
}

pub(super) fn present(plan: &Plan) -> impl Iterator<Item = &OperandPlan> {
    plan.operands.iter().filter(|operand| operand.heads > 0)
}

/// One of the operands that turn, all of which have the same channels.
pub(super) fn turning(plan: &Plan) -> Option<&OperandPlan> {
    present(plan).find(|operand| operand.channels.pairs > 0)
}

pub(super) fn has_narrow_table(plan: &Plan) -> bool {
    match plan.table_format {
        Format::BF16 | Format::F16 => true,
        Format::F32 | Format::F64 => false,
    }
}

fn pack_width(format: Format) -> usize {
    match format {
        Format::BF16 | Format::F16 => PACK_BYTES / 2,
        Format::F32 => PACK_BYTES / 4,
        Format::F64 => PACK_BYTES / 8,
    }
}

fn whole<const N: usize>(width: usize, values: [usize; N]) -> bool {
    values.iter().all(|value| value.is_multiple_of(width))
}

fn has_packs(at: Strides, width: usize) -> bool {
    width == 1 || (at.channel == 1 && whole(width, [at.offset, at.batch, at.head, at.token]))
}

/// Whether every run of channels, weights and table entries starts and ends with a pack.
fn reads_packs(plan: &Plan, width: usize) -> bool {
    let table_strides = [plan.table_batch_stride, plan.table_token_stride];
    let table_has_packs =
        whole(width, [plan.cos_offset, plan.sin_offset]) && whole(width, table_strides);
    present(plan).all(|operand| {
        let channels = operand.channels;
        whole(width, [channels.head_dim, channels.start, channels.pairs])
            && (channels.block_pairs == 1 || whole(width, [channels.block_pairs]))
            && (channels.pairs == 0 || table_has_packs)
            && has_packs(operand.src, width)
            && (operand.norm)
                .is_none_or(|norm| norm.weight_stride == 1 && whole(width, [norm.weight_offset]))
    })
}

/// Whether the grid has a place for every team, and every index fits in 32 bits.
fn fits(plan: &Plan, width: usize, limits: &Limits) -> bool {
    // A pipeline may turn out to have a smaller subgroup than the limits say, and so more teams.
    let teams = Teams::new(plan, width, 1).count;
    let sizes = [plan.tokens, teams, plan.batch];
    std::iter::zip(sizes, limits.max_blocks).all(|(size, most)| size <= most)
        && present(plan).all(|operand| largest_index(plan, operand, width) <= limits.max_index)
}

/// The largest that a kernel computes for an operand. Most count packs, and so reach 32 GiB or more.
fn largest_index(plan: &Plan, operand: &OperandPlan, width: usize) -> usize {
    let (batch, tokens) = (plan.batch, plan.tokens);
    let Channels {
        head_dim, pairs, ..
    } = operand.channels;
    let last_element = |at: Strides, [outer, inner, run, run_stride]: [usize; 4]| {
        let dims = [outer, operand.heads, inner, head_dim / run, run];
        last(
            at.offset,
            dims,
            [at.batch, at.head, at.token, run_stride, at.channel],
        )
    };
    let unpaged = [batch, tokens, head_dim, 0];
    let (written, slot) = operand.pages.map_or((unpaged, 0), |pages| {
        let strides = [pages.slot_batch_stride, pages.slot_token_stride];
        let slot = last(pages.slot_offset, [batch, tokens], strides);
        let shape = [pages.blocks, pages.block_size, pages.run, pages.run_stride];
        (shape, slot.max(pages.blocks * pages.block_size))
    });
    let table_strides = [plan.table_batch_stride, plan.table_token_stride, 1];
    let table_offset = plan.cos_offset.max(plan.sin_offset);
    let angle = last(table_offset, [batch, tokens, pairs], table_strides);
    let weight = (operand.norm).map_or(0, |norm| {
        last(norm.weight_offset, [head_dim], [norm.weight_stride])
    });
    let indices = [
        last_element(operand.src, unpaged) / width,
        last_element(operand.dst, written) / operand.dst_unit(width),
        // These two may be read in halves of a pack.
        angle.max(weight) / width.div_ceil(2),
        slot,
        head_dim,
    ];
    indices.into_iter().fold(0, usize::max)
}

/// The index of a view's last element.
fn last<const N: usize>(offset: usize, dims: [usize; N], strides: [usize; N]) -> usize {
    std::iter::zip(dims, strides).fold(offset, |index, (dim, stride)| {
        index.saturating_add(dim.saturating_sub(1).saturating_mul(stride))
    })
}
