//! Launches `kernels/rope.cu` on Candle's stream. Nothing here waits for the device.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::cuda::cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, LaunchConfig, PushKernelArg, SyncOnDrop,
};
use candle_core::cuda::cudarc::nvrtc::{self, CompileOptions};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, CudaStorage, Result, Storage, bail};

use super::launch::{BLOCK, Capacity, Launch, PACK_BYTES, RowsLaunch};
use super::plan::{self, Plan};
use super::rows::{self, Angles, RowsPlan};
use super::storage::{Buffers, Held, SLOTS};

const SOURCE: &str = concat!(
    include_str!("../../kernels/rope.h"),
    include_str!("../../kernels/rope.cu")
);
/// Candle caches modules by name alone, and a program can hold two versions of this crate.
const MODULE: &str = concat!("candle-rope-", env!("CARGO_PKG_VERSION"));

// SAFETY: plain `repr(C)` data, laid out as in the kernel's source.
unsafe impl DeviceRepr for Launch {}
// SAFETY: as above.
unsafe impl DeviceRepr for RowsLaunch {}

/// Evaluates `$body` on the slice inside a storage of a dtype that the kernels take.
macro_rules! with_slice {
    ($storage:expr, |$slice:ident| $body:expr) => {
        match $storage {
            CudaStorageSlice::F32($slice) => Some($body),
            CudaStorageSlice::BF16($slice) => Some($body),
            CudaStorageSlice::F16($slice) => Some($body),
            CudaStorageSlice::F64($slice) => Some($body),
            CudaStorageSlice::U32($slice) => Some($body),
            CudaStorageSlice::I64($slice) => Some($body),
            _ => None,
        }
    };
}

pub(super) fn len(storage: &CudaStorage) -> usize {
    with_slice!(&storage.slice, |slice| slice.len()).unwrap_or(0)
}

pub(super) fn rotate(device: &CudaDevice, plan: &Plan, buffers: &mut Buffers) -> Result<()> {
    let dtype = buffers.get(plan::slot::SRC[0])?.dtype();
    let stream = device.cuda_stream();
    let (addresses, _events) = addresses(buffers, &stream);
    let aligned = addresses
        .iter()
        .all(|address| address.is_multiple_of(PACK_BYTES as u64));
    let (kernel, launch) = Launch::new(plan, dtype, aligned, Capacity::GPU);
    // SAFETY: a rotation kernel takes these slots in order, and the plan was checked against them.
    unsafe {
        run(
            device,
            kernel,
            &addresses[..plan::slot::COUNT],
            &launch,
            launch.threads,
        )
    }
}

pub(super) fn rows(
    device: &CudaDevice,
    plan: &RowsPlan,
    angles: &Angles,
    buffers: &mut Buffers,
) -> Result<()> {
    let kernel = RowsLaunch::kernel(buffers.get(rows::slot::TABLE)?.dtype());
    let stream = device.cuda_stream();
    let (addresses, _events) = addresses(buffers, &stream);
    RowsLaunch::all(plan, angles, Capacity::GPU).try_for_each(|launch| {
        // SAFETY: a rows kernel takes these slots in order, and the plan was checked against them.
        unsafe {
            run(
                device,
                kernel,
                &addresses[..rows::slot::COUNT],
                &launch,
                launch.threads,
            )
        }
    })
}

/// Each slot's device address, or 0, and guards that record cudarc's events after the launch.
fn addresses<'a>(
    buffers: &'a mut Buffers,
    stream: &'a CudaStream,
) -> ([u64; SLOTS], [Option<(u64, SyncOnDrop<'a>)>; SLOTS]) {
    let owned = buffers.held.each_mut().map(|held| match held.as_mut()? {
        Held::Read(guard) => match &**guard {
            Storage::Cuda(storage) => with_slice!(&storage.slice, |slice| slice.device_ptr(stream)),
            _ => None,
        },
        held => match held.writable()? {
            Storage::Cuda(storage) => {
                with_slice!(&mut storage.slice, |slice| slice.device_ptr_mut(stream))
            }
            _ => None,
        },
    });
    let address = |owner: usize| owned[owner].as_ref().map_or(0, |(address, _)| *address);
    (buffers.owner.map(address), owned)
}

/// # Safety
///
/// `kernel` must take these addresses and then `arguments`, and stay inside their buffers.
unsafe fn run(
    device: &CudaDevice,
    kernel: &str,
    addresses: &[u64],
    arguments: &impl DeviceRepr,
    threads: usize,
) -> Result<()> {
    let function = device.get_or_load_custom_func(kernel, MODULE, &ptx(device)?)?;
    let mut builder = function.builder();
    for address in addresses {
        builder.arg(address);
    }
    builder.arg(arguments);
    let config = LaunchConfig {
        grid_dim: ((threads / BLOCK) as u32, 1, 1),
        block_dim: (BLOCK as u32, 1, 1),
        shared_mem_bytes: 0,
    };
    // SAFETY: the caller's contract.
    unsafe { builder.launch(config) }.w().map(drop)
}

/// The kernels for this device's architecture, compiled on first use.
fn ptx(device: &CudaDevice) -> Result<Arc<str>> {
    static COMPILED: Mutex<BTreeMap<i32, Arc<str>>> = Mutex::new(BTreeMap::new());
    let (major, minor) = device.cuda_stream().context().compute_capability().w()?;
    let architecture = 10 * major + minor;
    let mut compiled = COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(ptx) = compiled.get(&architecture) {
        return Ok(ptx.clone());
    }
    let ptx: Arc<str> = compile(architecture)?.into();
    compiled.insert(architecture, ptx.clone());
    Ok(ptx)
}

/// PTX for the newest architecture up to this one that the toolkit knows. The driver takes it from
/// there, so a GPU newer than the toolkit works.
pub(super) fn compile(architecture: i32) -> Result<String> {
    let known = toolkit_architectures()?;
    let usable = known
        .iter()
        .filter(|known| (70..=architecture).contains(known));
    let Some(target) = usable.max() else {
        bail!(
            "rope: the GPU must be sm_70 or later and known to NVRTC, {known:?}, got sm_{architecture}"
        )
    };
    let options = CompileOptions {
        options: vec![format!("--gpu-architecture=compute_{target}")],
        name: Some("rope.cu".into()),
        ..Default::default()
    };
    Ok(nvrtc::compile_ptx_with_opts(SOURCE, options).w()?.to_src())
}

fn toolkit_architectures() -> Result<Vec<i32>> {
    let check = |status: nvrtc::sys::nvrtcResult| status.result().map_err(candle_core::Error::wrap);
    let mut count = 0;
    // SAFETY: the call writes one integer.
    check(unsafe { nvrtc::sys::nvrtcGetNumSupportedArchs(&mut count) })?;
    let mut architectures = vec![0; count as usize];
    // SAFETY: the call writes `count` integers.
    check(unsafe { nvrtc::sys::nvrtcGetSupportedArchs(architectures.as_mut_ptr()) })?;
    Ok(architectures)
}
