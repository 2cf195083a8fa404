//! How a plan falls into packs, which are what a kernel moves in one access.

use super::PACK_BYTES;
use crate::ops::plan::{Format, OperandPlan, Plan, Strides};

/// How an operand falls into packs of `width` channels.
impl OperandPlan {
    /// The packs of a head that are written without rotating.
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

/// One of the operands that rotate, all of which have the same channels.
pub(super) fn rotating(plan: &Plan) -> Option<&OperandPlan> {
    present(plan).find(|operand| operand.channels.pairs > 0)
}

pub(super) fn has_narrow_table(plan: &Plan) -> bool {
    match plan.table_format {
        Format::BF16 | Format::F16 => true,
        Format::F32 | Format::F64 => false,
    }
}

pub(super) fn pack_width(format: Format) -> usize {
    match format {
        Format::BF16 | Format::F16 => PACK_BYTES / 2,
        Format::F32 => PACK_BYTES / 4,
        Format::F64 => PACK_BYTES / 8,
    }
}

pub(super) fn whole<const N: usize>(width: usize, values: [usize; N]) -> bool {
    values.iter().all(|value| value.is_multiple_of(width))
}

pub(super) fn has_packs(at: Strides, width: usize) -> bool {
    width == 1 || (at.channel == 1 && whole(width, [at.offset, at.batch, at.head, at.token]))
}
