//! The two fused ops: [`rotate`], and [`table`](fn@table), which makes its cosines and sines.
//!
//! Both check their arguments into a plan, lock the storage and hand the two to one back end. Only
//! one token on the CPU has a shorter way, in `cpu/token/`.
//! Nothing here knows of configs or rope types, and nothing elsewhere touches storage.

mod autograd;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod cuda_memory;
mod error;
mod format;
mod job;
#[cfg(any(feature = "cuda", feature = "metal"))]
mod launch;
mod lock;
#[cfg(feature = "metal")]
mod metal;
mod output;
mod overlap;
mod plan;
mod portable;
#[cfg(test)]
mod reference;
mod requests;
mod slots;
mod storage;
mod stream;
mod table;
#[cfg(test)]
mod tests;

use candle_core::{DType, Device, Error, Result, Shape, Tensor, bail};

pub(crate) use job::{Channels, Job, Norm, Rotary, Table, Window, table_dtype};
use output::Output;
use plan::{Format, OPERANDS, Plan, buffer};
pub(crate) use plan::{check_positions, counts};
pub use portable::KernelPath;
use requests::Requests;
pub use slots::SlotMapping;
use storage::Buffers;
pub(crate) use stream::{check_upload, share_with_threads};
use table::TablePlan;
pub(crate) use table::{Angles, PositionIds};

/// Norms, rotates and stores up to three tensors in one launch, and returns each job's destination.
#[inline(always)]
pub(crate) fn rotate<'a, const N: usize>(
    rotary: &Rotary,
    table: impl Into<Table<'a>>,
    jobs: [Job; N],
) -> Result<[Tensor; N]> {
    let mut new = [const { None }; N];
    run(rotary, table.into(), &jobs, &mut new)?;
    Ok(results(&jobs, new))
}

/// [`rotate`] for jobs that all have destinations, which spares one token the cost of returning them.
#[inline]
pub(crate) fn write<const N: usize>(rotary: &Rotary, table: &Tensor, jobs: [Job; N]) -> Result<()> {
    run(rotary, table.into(), &jobs, &mut [const { None }; N])
}

/// [`rotate`] on a back end of the test's choice.
#[cfg(test)]
fn rotate_with<'a, const N: usize>(
    rotary: &Rotary,
    table: impl Into<Table<'a>>,
    jobs: [Job; N],
    back_end: impl FnOnce(&Plan, &mut Buffers) -> Result<()>,
) -> Result<[Tensor; N]> {
    let mut new = [const { None }; N];
    check_and_run_with(rotary, table.into(), &jobs, &mut new, back_end)?;
    Ok(results(&jobs, new))
}

/// Each job's new tensor, or else its destination.
#[inline(always)]
fn results<const N: usize>(jobs: &[Job; N], mut new: [Option<Tensor>; N]) -> [Tensor; N] {
    let existing = |job: &Job| job.dst.unwrap_or(job.src).clone();
    std::array::from_fn(|i| new[i].take().unwrap_or_else(|| existing(&jobs[i])))
}

/// Leaves in `new` the tensor of each job that has no destination.
#[inline(always)]
fn run(rotary: &Rotary, table: Table, jobs: &[Job], new: &mut [Option<Tensor>]) -> Result<()> {
    if let Ok(level) = cpu::Level::best()
        && cpu::rotate_token(level, rotary, table, jobs, new).is_some()
    {
        return Ok(());
    }
    check_and_run(rotary, table, jobs, new)
}

/// What every call runs is inlined here, and what few calls run is not, because between a model's
/// matmuls each further line of code is a miss in the cache.
#[inline(never)]
fn check_and_run(
    rotary: &Rotary,
    table: Table,
    jobs: &[Job],
    new: &mut [Option<Tensor>],
) -> Result<()> {
    check_and_run_with(rotary, table, jobs, new, |plan, buffers| {
        match table.tensors()[0].device() {
            Device::Cpu => cpu::rotate(cpu::Level::best()?, plan, buffers),
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => cuda::rotate(device, &cuda::LIMITS, plan, buffers),
            #[cfg(feature = "metal")]
            Device::Metal(device) => metal::rotate(device, &metal::LIMITS, plan, buffers),
            device => Err(missing_back_end(device)),
        }
    })
}

#[inline(always)]
fn check_and_run_with(
    rotary: &Rotary,
    table: Table,
    jobs: &[Job],
    new: &mut [Option<Tensor>],
    back_end: impl FnOnce(&Plan, &mut Buffers) -> Result<()>,
) -> Result<()> {
    let plan = Plan::new(rotary, table, jobs)?;
    let mut outputs = [const { None }; OPERANDS];
    let mut requests = Requests::new();
    requests.read(buffer::TABLE, table.tensors()[0]);
    match table {
        Table::Joined(_) => requests.reread(buffer::SIN, buffer::TABLE),
        Table::Apart { sin, .. } => requests.read(buffer::SIN, sin),
    }
    for (i, (job, output)) in jobs.iter().zip(&mut outputs).enumerate() {
        let src = job.src;
        requests.read(buffer::SRC[i], src);
        match job.dst {
            Some(_) if job.is_in_place() => requests.overwrite(buffer::DST[i], buffer::SRC[i]),
            Some(dst) => requests.write(buffer::DST[i], dst),
            None => {
                let sizes = [plan.batch, plan.tokens, plan.operands[i].channels.head_dim];
                let reserved = Output::new(
                    job.new_shape(sizes, rotary.layout),
                    plan.format,
                    src.device(),
                )?;
                requests.fill(buffer::DST[i], output.insert(reserved));
            }
        }
        if let Some(norm) = job.norm {
            requests.read(buffer::WEIGHT[i], &norm.weight);
        }
        match job.slots {
            // k and v usually share theirs, and taking a lock takes time.
            Some(slots) if i > 0 && jobs[i - 1].slots.map(Tensor::id) == Some(slots.id()) => {
                requests.reread(buffer::SLOTS[i], buffer::SLOTS[i - 1])
            }
            Some(slots) => requests.read(buffer::SLOTS[i], slots),
            None => {}
        }
    }
    requests.lock(|buffers| {
        if plan.is_empty() {
            return Ok(());
        }
        plan.check_overlap(jobs, buffers)?;
        back_end(&plan, buffers)
    })?;
    for ((job, new), output) in jobs.iter().zip(new).zip(&mut outputs) {
        if let Some(output) = output.take() {
            // SAFETY: the back end has succeeded, or there is no element.
            let written = unsafe { output.assume_written() };
            *new = Some(autograd::output(job, written, rotary, table)?);
        }
    }
    Ok(())
}

/// Makes the table `[2, batch, tokens, pairs]` of `ids`, in f32 or f64, without reading them back.
pub(crate) fn table(
    angles: &Angles,
    ids: &PositionIds,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    table_with(angles, ids, dtype, device, |plan, buffers| match device {
        Device::Cpu => cpu::table(cpu::Level::best()?, plan, angles, buffers),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::table(device, &cuda::LIMITS, plan, angles, buffers),
        #[cfg(feature = "metal")]
        Device::Metal(device) => metal::table(device, &metal::LIMITS, plan, angles, buffers),
        device => Err(missing_back_end(device)),
    })
}

fn table_with(
    angles: &Angles,
    ids: &PositionIds,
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
    let mut requests = Requests::new();
    requests.fill(table::buffer::TABLE, &mut table);
    if let Some(tensor) = ids.tensor() {
        requests.read(table::buffer::IDS, tensor);
    }
    requests.lock(|buffers| match dims.contains(&0) {
        true => Ok(()),
        false => back_end(&plan, buffers),
    })?;
    // SAFETY: the back end has succeeded, or there is no element.
    Ok(output::into_tensor(unsafe { table.assume_written() }))
}

/// Candle can have a back end switched on while this crate does not, or one that this crate lacks.
#[cold]
fn missing_back_end(device: &Device) -> Error {
    let need = match device {
        Device::Cuda(_) => "candle-rope's `cuda` feature",
        Device::Metal(_) => "candle-rope's `metal` feature",
        _ => {
            "a back end that candle-rope lacks, since it has only the CPU, CUDA and Metal; rotate on \
             one of those, or give the rows of `RopeConfig::fill_cos_sin` to a kernel of that device"
        }
    };
    error::refusal(format_args!(
        "rope: tensors on {:?} need {need}",
        device.location()
    ))
}
