//! Rotates by angles that are being trained, in tensor ops that record their gradient too.

use candle_core::{Result, Tensor};

use super::plan::Plan;
use super::{Job, Table, Turn, portable};
use crate::HeadLayout;

/// Leaves the tensor of each job in `new`. The check refuses a job that has a destination.
#[cold]
pub(super) fn rotate(
    turn: &Turn,
    table: Table,
    jobs: &[Job],
    new: &mut [Option<Tensor>],
) -> Result<()> {
    Plan::new(turn, table, jobs)?;
    let rows = turn.window.rows();
    let table = table
        .joined(turn.window)?
        .narrow(2, rows.start, rows.len())?;
    let cos = (table.get(0)? * turn.cos_scale)?;
    let sin = (table.get(1)? * turn.sin_scale)?;
    let rotate_one = |job: &Job| {
        let src = job.split_source(turn.layout)?;
        if src.elem_count() == 0 {
            return src.contiguous();
        }
        let mut x = src.to_dtype(table.dtype())?;
        if let Some(norm) = job.norm {
            let weight = norm.weight.to_dtype(table.dtype())?;
            x = portable::norm(&x, &weight, norm.eps, norm.adds_one)?;
        }
        if job.turns {
            let turned = |x: &Tensor| portable::turn(x, &cos, &sin, turn.channels);
            x = match (turn.layout, x.rank()) {
                (HeadLayout::HeadsFirst, _) => turned(&x)?,
                (_, 3) => turned(&x.unsqueeze(0)?.transpose(1, 2)?)?
                    .transpose(1, 2)?
                    .squeeze(0)?,
                (_, _) => turned(&x.transpose(1, 2)?)?.transpose(1, 2)?,
            };
        }
        // A new tensor even if nothing was done to it.
        x.to_dtype(src.dtype())?.force_contiguous()
    };
    for (job, new) in jobs.iter().zip(new) {
        *new = Some(rotate_one(job)?);
    }
    Ok(())
}
