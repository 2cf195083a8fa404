//! The back ends under test, behind one interface.

use std::sync::LazyLock;

use candle_core::{DType, Device, Result, Tensor};

use crate::ops::cpu::{self, Level};
use crate::ops::{self, Angles, Ids, Job, Turn};

#[derive(Debug)]
pub enum BackEnd {
    Cpu(Level),
    /// Through the crate's own dispatch: a GPU, or a driver that stands in for one.
    Device(Device),
}

pub static ALL: LazyLock<Vec<BackEnd>> = LazyLock::new(|| {
    let levels = Level::available().into_iter();
    let mut all: Vec<_> = levels.map(|(_, level)| BackEnd::Cpu(level)).collect();
    if cfg!(feature = "cuda") {
        all.push(BackEnd::Device(Device::new_cuda(0).unwrap()));
    }
    if cfg!(feature = "metal") {
        all.push(BackEnd::Device(Device::new_metal(0).unwrap()));
    }
    println!("back ends: {all:?}");
    all
});

impl BackEnd {
    pub fn device(&self) -> &Device {
        match self {
            Self::Device(device) => device,
            _ => &Device::Cpu,
        }
    }

    pub fn supports(&self, dtype: DType) -> bool {
        dtype != DType::F64 || matches!(self, Self::Cpu(_)) || self.device().is_cuda()
    }

    pub fn rotate<const N: usize>(
        &self,
        turn: &Turn,
        table: &Tensor,
        jobs: [Job; N],
    ) -> Result<[Tensor; N]> {
        match self {
            Self::Cpu(level) => ops::rotate_with(turn, table, jobs, |plan, buffers| {
                cpu::rotate(*level, plan, buffers)
            }),
            Self::Device(_) => ops::rotate(turn, table, jobs),
        }
    }

    pub fn table(&self, angles: &Angles, ids: &Ids, dtype: DType) -> Result<Tensor> {
        match self {
            Self::Cpu(level) => {
                ops::table_with(angles, ids, dtype, &Device::Cpu, |plan, buffers| {
                    cpu::table(*level, plan, angles, buffers)
                })
            }
            Self::Device(device) => ops::table(angles, ids, dtype, device),
        }
    }
}
