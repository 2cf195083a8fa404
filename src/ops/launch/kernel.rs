//! Chooses the quickest kernel that can run a plan.

use super::Limits;
use super::packs::{has_narrow_table, has_packs, pack_width, present, rotating, whole};
use super::teams::Teams;
use crate::ops::Channels;
use crate::ops::plan::{Format, OperandPlan, Plan, Stored, Strides};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::ops) enum Variant {
    /// Rotates and copies in packs, and does nothing else.
    Packed,
    /// Also norms, reads and fills pages, and writes to another dtype or to channels that are not
    /// adjacent.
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
            && rotating(plan).is_some_and(|operand| operand.channels.block_pairs == 1);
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
            && match operand.in_cache {
                true => operand.writes_packs(width),
                false => has_packs(operand.src, width),
            }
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
        let weights = head_dim.saturating_mul(norm.heads(operand));
        last(norm.weight_offset, [weights], [norm.weight_stride]).max(weights)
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
