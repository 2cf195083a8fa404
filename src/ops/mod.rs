//! The two fused ops: [`rotate`], and [`table`](fn@table), which makes its cosines and sines.
//!
//! Both check their arguments into a plan, lock the storage and hand the two to one back end.
//! Nothing here knows of configs or rope types, and nothing elsewhere touches storage.

mod autograd;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod cuda_memory;
mod error;
#[cfg(any(test, feature = "cuda", feature = "metal"))]
mod fallback;
mod job;
#[cfg(any(feature = "cuda", feature = "metal"))]
mod launch;
mod learned;
mod lock;
#[cfg(feature = "metal")]
mod metal;
mod output;
mod overlap;
mod path;
mod plan;
mod portable;
#[cfg(test)]
mod reference;
mod storage;
mod stream;
mod table;
#[cfg(test)]
mod tests;

use candle_core::{DType, Device, Result, Shape, Tensor, bail};

pub(crate) use job::{Channels, Job, Norm, Table, Turn, Window, table_dtype};
use output::Output;
pub use path::KernelPath;
use plan::{Format, Plan, buffer};
pub(crate) use plan::{check_positions, counts, protect_cache};
use storage::Buffers;
pub(crate) use stream::{check_upload, share_with_threads};
use table::TablePlan;
pub(crate) use table::{Angles, Ids};

/// Norms, rotates and stores up to three tensors in one launch, and returns each job's destination.
#[inline]
pub(crate) fn rotate<'a, const N: usize>(
    turn: &Turn,
    table: impl Into<Table<'a>>,
    jobs: [Job; N],
) -> Result<[Tensor; N]> {
    let table = table.into();
    if table.is_learned() {
        let results = learned::rotate(turn, table, &jobs)?;
        return Ok(std::array::from_fn(|i| results[i].clone()));
    }
    let mut new = [const { None }; N];
    check_and_run(turn, table, &jobs, &mut new)?;
    // SAFETY: the back end has succeeded.
    unsafe { outputs(turn, table, &jobs, &mut new) }
}

/// [`rotate`] for jobs that all have destinations, which spares one token the cost of returning them.
#[inline]
pub(crate) fn write<const N: usize>(turn: &Turn, table: &Tensor, jobs: [Job; N]) -> Result<()> {
    check_and_run(turn, table.into(), &jobs, &mut [const { None }; N])
}

/// [`rotate`] on a back end of the test's choice.
#[cfg(test)]
fn rotate_with<'a, const N: usize>(
    turn: &Turn,
    table: impl Into<Table<'a>>,
    jobs: [Job; N],
    back_end: impl FnOnce(&Plan, &mut Buffers) -> Result<()>,
) -> Result<[Tensor; N]> {
    let mut new = [const { None }; N];
    let table = table.into();
    check_and_run_with(turn, table, &jobs, &mut new, back_end)?;
    // SAFETY: the back end has succeeded.
    unsafe { outputs(turn, table, &jobs, &mut new) }
}

/// Leaves in `new` the storage of each job that has no destination.
///
/// What every call runs is inlined here, and what few calls run is not, because between a model's
/// matmuls each further line of code is a miss in the cache.
fn check_and_run(
    turn: &Turn,
    table: Table,
    jobs: &[Job],
    new: &mut [Option<Output>],
) -> Result<()> {
    check_and_run_with(turn, table, jobs, new, |plan, buffers| {
        match table.tensors()[0].device() {
            Device::Cpu => cpu::rotate(cpu::Level::best()?, plan, buffers),
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => cuda::rotate(device, &cuda::LIMITS, plan, buffers),
            #[cfg(feature = "metal")]
            Device::Metal(device) => metal::rotate(device, &metal::LIMITS, plan, buffers),
            device => missing_back_end(device),
        }
    })
}

#[inline(always)]
fn check_and_run_with(
    turn: &Turn,
    table: Table,
    jobs: &[Job],
    new: &mut [Option<Output>],
    back_end: impl FnOnce(&Plan, &mut Buffers) -> Result<()>,
) -> Result<()> {
    let plan = Plan::new(turn, table, jobs)?;
    let mut buffers = Buffers::new();
    buffers.read(buffer::TABLE, table.tensors()[0]);
    match table {
        Table::Joined(_) => buffers.reread(buffer::SIN, buffer::TABLE),
        Table::Apart { sin, .. } => buffers.read(buffer::SIN, sin),
    }
    for (i, (job, new)) in jobs.iter().zip(new).enumerate() {
        let src = job.src;
        buffers.read(buffer::SRC[i], src);
        match job.dst {
            Some(_) if job.is_in_place() => buffers.overwrite(buffer::DST[i], buffer::SRC[i]),
            Some(dst) => buffers.write(buffer::DST[i], dst),
            None => {
                let shape = plan.new_shape(i, job, turn.layout);
                let output = Output::new(shape, plan.format, src.device())?;
                buffers.fill(buffer::DST[i], new.insert(output));
            }
        }
        if let Some(norm) = job.norm {
            buffers.read(buffer::WEIGHT[i], &norm.weight);
        }
        if let Some(slots) = job.slots {
            buffers.read(buffer::SLOTS[i], slots);
        }
    }
    buffers.lock()?;
    if plan.is_empty() {
        return Ok(());
    }
    plan.check_overlap(jobs, &buffers)?;
    back_end(&plan, &mut buffers)
}

/// # Safety
///
/// A back end must have written all of `new`.
#[inline]
unsafe fn outputs<const N: usize>(
    turn: &Turn,
    table: Table,
    jobs: &[Job; N],
    new: &mut [Option<Output>; N],
) -> Result<[Tensor; N]> {
    let mut status = Ok(());
    let outputs = std::array::from_fn(|i| {
        let job = &jobs[i];
        // SAFETY: the caller's contract.
        let written = new[i].take().map(|new| unsafe { new.assume_written() });
        let made = written.map(|written| autograd::output(job, written, turn, table));
        let made = made.and_then(|made| made.map_err(|error| status = Err(error)).ok());
        made.unwrap_or_else(|| job.dst.unwrap_or(job.src).clone())
    });
    status.map(|()| outputs)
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
    let Some(format @ (Format::F32 | Format::F64)) = Format::of(dtype) else {
        bail!("rope: a table must be f32 or f64, got {dtype:?}")
    };
    let plan = TablePlan::new(angles, ids, device)?;
    let dims = [2, plan.batch, plan.tokens, plan.pairs];

    let mut table = Output::new(Shape::from(&dims), format, device)?;
    let mut buffers = Buffers::new();
    buffers.fill(table::buffer::TABLE, &mut table);
    if let Some(tensor) = ids.tensor() {
        buffers.read(table::buffer::IDS, tensor);
    }
    buffers.lock()?;
    if !dims.contains(&0) {
        back_end(&plan, &mut buffers)?;
    }
    drop(buffers);
    // SAFETY: the back end has succeeded, or there is no element.
    Ok(output::into_tensor(unsafe { table.assume_written() }))
}

/// Candle can have a GPU back end switched on while this crate does not.
#[cold]
fn missing_back_end(device: &Device) -> Result<()> {
    let feature = if device.is_cuda() { "cuda" } else { "metal" };
    bail!(
        "rope: tensors on {:?} need candle-rope's `{feature}` feature",
        device.location()
    )
}
