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
    #[cfg(target_os = "linux")]
    MetalOnHost(ops::launch::Capacity),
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
    #[cfg(target_os = "linux")]
    all.extend(metal_on_host::capacities().map(BackEnd::MetalOnHost));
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
            #[cfg(target_os = "linux")]
            Self::MetalOnHost(capacity) => ops::rotate_with(turn, table, jobs, |plan, buffers| {
                metal_on_host::rotate(*capacity, plan, buffers)
            }),
        }
    }

    pub fn rows(&self, angles: &Angles, ids: &Ids, dtype: DType) -> Result<Tensor> {
        match self {
            Self::Cpu(level) => {
                ops::rows_with(angles, ids, dtype, &Device::Cpu, |plan, buffers| {
                    cpu::rows(*level, plan, angles, buffers)
                })
            }
            Self::Device(device) => ops::rows(angles, ids, dtype, device),
            #[cfg(target_os = "linux")]
            Self::MetalOnHost(capacity) => {
                ops::rows_with(angles, ids, dtype, &Device::Cpu, |plan, buffers| {
                    metal_on_host::rows(*capacity, plan, angles, buffers)
                })
            }
        }
    }
}

/// Runs `rope.metal` on CPU storage, when it has been built as C++ and preloaded.
#[cfg(target_os = "linux")]
mod metal_on_host {
    use std::ffi::{CString, c_void};
    use std::mem::transmute;

    use candle_core::{DType, Result};

    use crate::ops::cpu::addresses;
    use crate::ops::launch::{Capacity, Launch, PACK_BYTES, RowsLaunch};
    use crate::ops::plan::{Plan, slot};
    use crate::ops::rows::{Angles, RowsPlan};
    use crate::ops::storage::Buffers;

    type Buffer = *mut u8;
    type Rotate = unsafe extern "C" fn(Buffer, Buffer, Buffer, Buffer, Buffer, &Launch, u32);
    type Rows = unsafe extern "C" fn(Buffer, Buffer, &RowsLaunch, u32);

    /// A real GPU's, and one so small that threads visit many heads and take several turns.
    pub fn capacities() -> impl Iterator<Item = Capacity> {
        let loaded = symbol("metal_on_host").is_some();
        let tiny = Capacity {
            enough_threads: 32,
            max_threads: 1,
        };
        [Capacity::GPU, tiny].into_iter().filter(move |_| loaded)
    }

    fn symbol(name: &str) -> Option<*mut c_void> {
        let name = CString::new(name).unwrap();
        // SAFETY: the name ends in a zero byte.
        Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }).filter(|at| !at.is_null())
    }

    pub fn rotate(capacity: Capacity, plan: &Plan, buffers: &mut Buffers) -> Result<()> {
        let dtype = buffers.get(slot::SRC[0])?.dtype();
        let addresses = addresses(buffers);
        let at: [Buffer; slot::COUNT] = std::array::from_fn(|slot| addresses.of(slot));
        let aligned = at
            .iter()
            .all(|address| address.addr().is_multiple_of(PACK_BYTES));
        let (name, launch) = Launch::new(plan, dtype, aligned, capacity);
        // SAFETY: this is the kernel's signature, and the plan was checked against these buffers.
        unsafe {
            let kernel = transmute::<*mut c_void, Rotate>(symbol(name).unwrap());
            for index in 0..launch.threads as u32 {
                kernel(at[0], at[1], at[2], at[3], at[4], &launch, index);
            }
        }
        Ok(())
    }

    pub fn rows(
        capacity: Capacity,
        plan: &RowsPlan,
        angles: &Angles,
        buffers: &mut Buffers,
    ) -> Result<()> {
        let addresses = addresses(buffers);
        let kernel = symbol(RowsLaunch::kernel(DType::F32)).unwrap();
        for launch in RowsLaunch::all(plan, angles, capacity) {
            // SAFETY: this is the kernel's signature, and the plan was checked against the buffers.
            unsafe {
                let kernel = transmute::<*mut c_void, Rows>(kernel);
                for index in 0..launch.threads as u32 {
                    kernel(addresses.of(0), addresses.of(1), &launch, index);
                }
            }
        }
        Ok(())
    }
}
