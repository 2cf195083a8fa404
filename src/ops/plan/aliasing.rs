//! Refuses a destination unless each of its elements is written once, and read by no head but its own.

use candle_core::{Result, Tensor, bail};

use super::{OperandPlan, Plan, Strides, buffer};
use crate::ops::Job;
use crate::ops::overlap::{Overlap, View};
use crate::ops::storage::Buffers;

impl Plan {
    /// All of a paged cache counts as written, since its slots may be out of the host's sight.
    #[inline]
    pub fn check_overlap(&self, jobs: &[Job], buffers: &Buffers) -> Result<()> {
        for (i, (job, operand)) in jobs.iter().zip(&self.operands).enumerate() {
            let Some(dst) = job.dst else { continue };
            let overlap = self.written(operand).overlaps_itself();
            if overlap != Overlap::No {
                return refusal(job, dst, overlap, "itself, as a broadcast view does");
            }
            if buffers.may_have_neighbours(buffer::DST[i]) {
                self.check_neighbours(i, dst, jobs, buffers)?;
            }
        }
        Ok(())
    }

    /// Checks the destination of job `i` against the other tensors in its storage.
    #[inline(never)]
    fn check_neighbours(
        &self,
        i: usize,
        dst: &Tensor,
        jobs: &[Job],
        buffers: &Buffers,
    ) -> Result<()> {
        let operand = &self.operands[i];
        let written = self.written(operand);
        let shares = |other: usize| buffers.are_shared(buffer::DST[i], other);
        let keep_apart = |other: View, tensor: &Tensor, part: &str, name: &str| {
            // Views count elements. On Metal, storages of two dtypes can wrap one buffer.
            let overlap = match tensor.dtype() == dst.dtype() {
                true => written.overlaps(&other),
                false => Overlap::Undecided,
            };
            match overlap {
                Overlap::No => Ok(()),
                _ => refusal(&jobs[i], dst, overlap, &format!("{part}{name}")),
            }
        };
        if shares(buffer::TABLE) || shares(buffer::SIN) {
            return refusal(&jobs[i], dst, Overlap::Yes, "the cosines and sines");
        }
        for (j, (job, other)) in jobs.iter().zip(&self.operands).enumerate() {
            let in_place = i == j && operand.pages.is_none() && operand.src == operand.dst;
            let in_place = operand.in_cache || (in_place && job.src.dtype() == dst.dtype());
            if !in_place && shares(buffer::SRC[j]) {
                keep_apart(self.view(other, other.src), job.src, "", job.name)?;
            }
            if let Some(other_dst) = job.dst.filter(|_| j > i && !job.is_in_place())
                && shares(buffer::DST[j])
            {
                keep_apart(
                    self.written(other),
                    other_dst,
                    "the destination of ",
                    job.name,
                )?;
            }
            if let (Some(norm), Some(given)) = (&other.norm, job.norm)
                && shares(buffer::WEIGHT[j])
            {
                let weight = View {
                    offset: norm.weight_offset,
                    dims: [1, 1, 1, 1, given.weight.elem_count()],
                    strides: [0, 0, 0, 0, norm.weight_stride],
                };
                keep_apart(weight, &given.weight, "the norm weight of ", job.name)?;
            }
            if job.slots.is_some() && shares(buffer::SLOTS[j]) {
                let slots = format!("the slots of {}", job.name);
                return refusal(&jobs[i], dst, Overlap::Undecided, &slots);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn written(&self, operand: &OperandPlan) -> View {
        let mut view = self.view(operand, operand.dst);
        if let Some(pages) = &operand.pages {
            let runs = operand.channels.head_dim / pages.run.max(1);
            view.dims = [
                pages.blocks,
                operand.heads,
                pages.block_size,
                runs,
                pages.run,
            ];
            view.strides[3] = pages.run_stride;
        }
        view
    }

    #[inline(always)]
    fn view(&self, operand: &OperandPlan, at: Strides) -> View {
        let head_dim = operand.channels.head_dim;
        View {
            offset: at.offset,
            dims: [self.batch, operand.heads, self.tokens, 1, head_dim],
            strides: [at.batch, at.head, at.token, 0, at.channel],
        }
    }
}

#[cold]
fn refusal(job: &Job, dst: &Tensor, overlap: Overlap, other: &str) -> Result<()> {
    let verdict = match overlap {
        Overlap::Yes => "does",
        _ => "may",
    };
    bail!(
        "rope: {} is written to, so it must not overlap {other}, got shape {:?} with strides {:?} \
         at offset {}, which {verdict}",
        job.destination_name(),
        dst.dims(),
        dst.stride(),
        dst.layout().start_offset(),
    )
}
