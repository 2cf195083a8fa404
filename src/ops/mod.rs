//! The two fused ops: [`rotate`], and [`table`](fn@table), which makes its cosines and sines.
//!
//! Both check their arguments into a plan, lock the storage and hand the two to one back end.
//! Nothing here knows of configs or rope types, and nothing elsewhere touches storage.

mod autograd;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod job;
#[cfg(any(feature = "cuda", feature = "metal"))]
mod launch;
#[cfg(feature = "metal")]
mod metal;
mod overlap;
mod plan;
#[cfg(test)]
mod reference;
mod storage;
mod table;
#[cfg(test)]
mod tests;

use candle_core::{DType, Device, Result, Tensor, bail};

pub(crate) use job::{Channels, Job, Norm, Turn, Window, table_dtype};
use plan::{Plan, buffer};
pub(crate) use plan::{check_positions, protect_cache, token_count};
use storage::{Access, BUFFERS, Buffers};
use table::TablePlan;
pub(crate) use table::{Angles, Ids};

/// Norms, rotates and stores up to three tensors in one launch, and returns each job's destination.
///
/// `table` is contiguous `[2, batch or 1, rows, pairs]`: cosines, then sines.
pub(crate) fn rotate<const N: usize>(
    turn: &Turn,
    table: &Tensor,
    jobs: [Job; N],
) -> Result<[Tensor; N]> {
    rotate_with(turn, table, jobs, |plan, buffers| match table.device() {
        Device::Cpu => cpu::rotate(cpu::Level::best()?, plan, buffers),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::rotate(device, &cuda::LIMITS, plan, buffers),
        #[cfg(feature = "metal")]
        Device::Metal(device) => metal::rotate(device, &metal::LIMITS, plan, buffers),
        device => missing_back_end(device),
    })
}

fn rotate_with<const N: usize>(
    turn: &Turn,
    table: &Tensor,
    jobs: [Job; N],
    back_end: impl FnOnce(&Plan, &mut Buffers) -> Result<()>,
) -> Result<[Tensor; N]> {
    let plan = Plan::new(turn, table, &jobs)?;

    let mut new = [const { None }; N];
    let mut accesses = [const { Access::Unused }; BUFFERS];
    accesses[buffer::TABLE] = Access::Read(table);
    for (i, (job, new)) in jobs.iter().zip(&mut new).enumerate() {
        let src = job.src;
        accesses[buffer::SRC[i]] = Access::Read(src);
        accesses[buffer::DST[i]] = match job.dst {
            Some(dst) => Access::Write(dst),
            None => {
                // SAFETY: it becomes a tensor only after the back end has written every element.
                let storage = unsafe { storage::allocate(src.dims(), src.dtype(), src.device())? };
                Access::New(new.insert(storage))
            }
        };
        if let Some(norm) = job.norm {
            accesses[buffer::WEIGHT[i]] = Access::Read(&norm.weight);
        }
        if let Some(slots) = job.slots {
            accesses[buffer::SLOTS[i]] = Access::Read(slots);
        }
    }
    let mut buffers = Buffers::lock(accesses)?;
    if !plan.is_empty() {
        plan.check_overlap(&jobs, &buffers)?;
        back_end(&plan, &mut buffers)?;
    }
    drop(buffers);

    let mut outputs = std::array::from_fn(|i| jobs[i].dst.unwrap_or(jobs[i].src).clone());
    for (i, new) in new.iter_mut().enumerate() {
        if let Some(storage) = new.take() {
            outputs[i] = autograd::output(&jobs[i], storage, turn, table)?;
        }
    }
    Ok(outputs)
}

/// Makes the table `[2, batch, tokens, pairs]` of `ids`, in f32 or f64, without reading them back.
pub(crate) fn table(angles: &Angles, ids: &Ids, dtype: DType, device: &Device) -> Result<Tensor> {
    table_with(angles, ids, dtype, device, |plan, buffers| match device {
        Device::Cpu => cpu::table(cpu::Level::best()?, plan, angles, buffers),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::table(device, &cuda::LIMITS, plan, angles, buffers),
        #[cfg(feature = "metal")]
        Device::Metal(device) => metal::table(device, &metal::LIMITS, plan, angles, buffers),
        device => missing_back_end(device),
    })
}

fn table_with(
    angles: &Angles,
    ids: &Ids,
    dtype: DType,
    device: &Device,
    back_end: impl FnOnce(&TablePlan, &mut Buffers) -> Result<()>,
) -> Result<Tensor> {
    if !matches!(dtype, DType::F32 | DType::F64) {
        bail!("rope: a table must be f32 or f64, got {dtype:?}")
    }
    let plan = TablePlan::new(angles, ids, device)?;
    let dims = [2, plan.batch, plan.tokens, plan.pairs];

    // SAFETY: it becomes a tensor only after the back end has written every element.
    let mut table = unsafe { storage::allocate(&dims, dtype, device)? };
    let mut accesses = [const { Access::Unused }; BUFFERS];
    accesses[table::buffer::TABLE] = Access::New(&mut table);
    if let Some(tensor) = ids.tensor() {
        accesses[table::buffer::IDS] = Access::Read(tensor);
    }
    let mut buffers = Buffers::lock(accesses)?;
    if !dims.contains(&0) {
        back_end(&plan, &mut buffers)?;
    }
    drop(buffers);
    Ok(storage::into_tensor(table, &dims))
}

/// Candle can have a GPU back end switched on while this crate does not.
fn missing_back_end(device: &Device) -> Result<()> {
    let feature = if device.is_cuda() { "cuda" } else { "metal" };
    bail!(
        "rope: tensors on {:?} need candle-rope's `{feature}` feature",
        device.location()
    )
}
