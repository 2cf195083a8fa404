//! The two fused ops: [`rotate`], and [`rows`], which makes its cos/sin table.
//!
//! Both check their arguments into a plan, lock the storage and hand the two to one back end.
//! Nothing here knows of configs or rope types, and nothing elsewhere touches storage.

mod autograd;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(any(test, feature = "cuda", feature = "metal"))]
mod launch;
#[cfg(feature = "metal")]
mod metal;
mod overlap;
mod plan;
#[cfg(test)]
mod reference;
mod rows;
mod storage;
#[cfg(test)]
mod tests;

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::HeadLayout;
pub(crate) use plan::token_count;
use plan::{Plan, slot};
pub(crate) use rows::{Angles, Ids};
use rows::{RowsPlan, slot as rows_slot};
use storage::{Access, Buffers};

/// Which channels of a head turn, and with which partner.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Channels {
    pub head_dim: usize,
    /// The first rotated channel.
    pub start: usize,
    pub pairs: usize,
    /// The pairs come in blocks of this many, each split in halves. A block of one is a pair of
    /// neighbours, so 1 means interleaved and `pairs` means half-split.
    pub block_pairs: usize,
}

/// The rows of a table that tokens read.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Window {
    /// Token `t` reads row `first + t`.
    Tokens { first: usize, count: usize },
    /// Every token reads row 0.
    Broadcast,
}

/// All that [`rotate`] needs apart from the tensors to turn.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turn {
    pub channels: Channels,
    pub layout: HeadLayout,
    pub window: Window,
    pub cos_scale: f64,
    pub sin_scale: f64,
}

impl Turn {
    /// The turn by the opposite angle, which is also the gradient of this one.
    pub fn transposed(self) -> Self {
        Self {
            sin_scale: -self.sin_scale,
            ..self
        }
    }
}

/// A tensor to rotate, and where the result goes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Job<'a> {
    /// The argument's name, for errors.
    pub name: &'static str,
    pub src: &'a Tensor,
    /// `None` asks for a new tensor. May be `src` itself.
    pub dst: Option<&'a Tensor>,
}

/// The dtype of the table that inputs of `dtype` are rotated by.
pub(crate) fn table_dtype(dtype: DType) -> DType {
    match dtype {
        DType::F64 => DType::F64,
        _ => DType::F32,
    }
}

/// Rotates one or two tensors in one launch, and returns each job's destination.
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
        Device::Cuda(device) => cuda::rotate(device, plan, buffers),
        #[cfg(feature = "metal")]
        Device::Metal(device) => metal::rotate(device, plan, buffers),
        device => missing_back_end(device),
    })
}

fn rotate_with<const N: usize>(
    turn: &Turn,
    table: &Tensor,
    jobs: [Job; N],
    back_end: impl FnOnce(&Plan, &mut Buffers) -> Result<()>,
) -> Result<[Tensor; N]> {
    const { assert!(N == 1 || N == 2) };
    let plan = Plan::new(turn, table, &jobs)?;

    let mut new = [const { None }; N];
    let mut accesses = [const { Access::Unused }; storage::SLOTS];
    accesses[slot::TABLE] = Access::Read(table);
    for (i, (Job { src, dst, .. }, new)) in jobs.iter().zip(&mut new).enumerate() {
        accesses[slot::SRC[i]] = Access::Read(src);
        accesses[slot::DST[i]] = match dst {
            Some(dst) => Access::Write(dst),
            None => {
                Access::New(new.insert(storage::allocate(src.dims(), src.dtype(), src.device())?))
            }
        };
    }
    let mut buffers = Buffers::lock(accesses)?;
    if !plan.is_empty() {
        plan.check_overlap(&jobs, |a, b| buffers.are_shared(a, b))?;
        back_end(&plan, &mut buffers)?;
    }
    drop(buffers);

    let mut outputs = std::array::from_fn(|i| jobs[i].dst.unwrap_or(jobs[i].src).clone());
    for (i, new) in new.iter_mut().enumerate() {
        if let Some(storage) = new.take() {
            outputs[i] = autograd::output(jobs[i].src, storage, turn, table)?;
        }
    }
    Ok(outputs)
}

/// Makes the table `[2, batch, tokens, pairs]` of `ids`, in f32 or f64, without reading them back.
pub(crate) fn rows(angles: &Angles, ids: &Ids, dtype: DType, device: &Device) -> Result<Tensor> {
    rows_with(angles, ids, dtype, device, |plan, buffers| match device {
        Device::Cpu => cpu::rows(cpu::Level::best()?, plan, angles, buffers),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::rows(device, plan, angles, buffers),
        #[cfg(feature = "metal")]
        Device::Metal(device) => metal::rows(device, plan, angles, buffers),
        device => missing_back_end(device),
    })
}

fn rows_with(
    angles: &Angles,
    ids: &Ids,
    dtype: DType,
    device: &Device,
    back_end: impl FnOnce(&RowsPlan, &mut Buffers) -> Result<()>,
) -> Result<Tensor> {
    let plan = RowsPlan::new(angles, ids, device)?;
    let dims = [2, plan.batch, plan.tokens, plan.pairs];

    let mut table = storage::allocate(&dims, dtype, device)?;
    let mut accesses = [const { Access::Unused }; storage::SLOTS];
    accesses[rows_slot::TABLE] = Access::New(&mut table);
    if let Some(tensor) = ids.tensor() {
        accesses[rows_slot::IDS] = Access::Read(tensor);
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
