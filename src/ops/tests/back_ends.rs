//! The back ends under test, behind one interface.

use std::sync::LazyLock;

use candle_core::{DType, Device, Result, Tensor};

use crate::ops::cpu::{self, Level};
#[cfg(feature = "cuda")]
use crate::ops::cuda;
#[cfg(any(feature = "cuda", feature = "metal"))]
use crate::ops::launch::Limits;
#[cfg(feature = "metal")]
use crate::ops::metal;
use crate::ops::{self, Angles, Job, PositionIds, Rotary, Table, portable};

#[derive(Debug)]
pub enum BackEnd {
    Cpu(Level),
    /// What a GPU runs if it cannot build the kernels, here on the CPU.
    Portable,
    /// A GPU, or a mock of its driver.
    #[cfg(feature = "cuda")]
    Cuda(Device, Limits),
    #[cfg(feature = "metal")]
    Metal(Device, Limits),
}

/// A build for a GPU fails here if the machine has none.
pub static ALL: LazyLock<Vec<BackEnd>> = LazyLock::new(|| {
    let levels = Level::available().into_iter();
    let all = levels.map(|(_, level)| BackEnd::Cpu(level));
    let all = all.chain([BackEnd::Portable]);
    #[cfg(feature = "cuda")]
    let all = all.chain(sizes(BackEnd::Cuda, Device::new_cuda(0), cuda::LIMITS));
    #[cfg(feature = "metal")]
    let all = all.chain(sizes(BackEnd::Metal, Device::new_metal(0), metal::LIMITS));
    let all = all.collect();
    println!("back ends: {all:?}");
    all
});

/// A GPU as it is, and planned for as if it were so small that small tensors do what large ones do.
#[cfg(any(feature = "cuda", feature = "metal"))]
fn sizes(
    back_end: fn(Device, Limits) -> BackEnd,
    device: Result<Device>,
    real: Limits,
) -> [BackEnd; 3] {
    // Threads take several heads, tokens and lanes each.
    let full = Limits {
        block_threads: 40,
        subgroup: 4,
        enough_threads: 8,
        ..real
    };
    // Everything needs the wide kernel, which goes round its grid several times.
    let exceeded = Limits {
        block_threads: 64,
        max_blocks: [2, 2, 1],
        max_index: 0,
        ..real
    };
    let device = device.unwrap();
    [real, full, exceeded].map(|limits| back_end(device.clone(), limits))
}

impl BackEnd {
    pub fn device(&self) -> &Device {
        match self {
            Self::Cpu(_) | Self::Portable => &Device::Cpu,
            #[cfg(feature = "cuda")]
            Self::Cuda(device, _) => device,
            #[cfg(feature = "metal")]
            Self::Metal(device, _) => device,
        }
    }

    pub fn supports(&self, dtype: DType) -> bool {
        dtype != DType::F64 || !self.device().is_metal()
    }

    pub fn converts(&self, from: DType, to: DType) -> bool {
        match self {
            Self::Portable => portable::converts(from, to),
            _ => self.supports(from) && self.supports(to),
        }
    }

    pub fn rotate<'a, const N: usize>(
        &self,
        rotary: &Rotary,
        table: impl Into<Table<'a>>,
        jobs: [Job; N],
    ) -> Result<[Tensor; N]> {
        ops::rotate_with(rotary, table, jobs, |plan, buffers| match self {
            Self::Cpu(level) => cpu::rotate(*level, plan, buffers),
            Self::Portable => portable::rotate(plan, buffers),
            #[cfg(feature = "cuda")]
            Self::Cuda(device, limits) => {
                cuda::rotate(device.as_cuda_device()?, limits, plan, buffers)
            }
            #[cfg(feature = "metal")]
            Self::Metal(device, limits) => {
                metal::rotate(device.as_metal_device()?, limits, plan, buffers)
            }
        })
    }

    pub fn table(&self, angles: &Angles, ids: &PositionIds, dtype: DType) -> Result<Tensor> {
        ops::table_with(
            angles,
            ids,
            dtype,
            self.device(),
            |plan, buffers| match self {
                Self::Cpu(level) => cpu::table(*level, plan, angles, buffers),
                Self::Portable => portable::table(plan, angles, buffers),
                #[cfg(feature = "cuda")]
                Self::Cuda(device, limits) => {
                    cuda::table(device.as_cuda_device()?, limits, plan, angles, buffers)
                }
                #[cfg(feature = "metal")]
                Self::Metal(device, limits) => {
                    metal::table(device.as_metal_device()?, limits, plan, angles, buffers)
                }
            },
        )
    }
}
