//! Launches `kernels/rope.cu` on Candle's stream. Nothing here waits for the device.

use std::sync::Arc;

use candle_core::cuda::cudarc::driver::{
    CudaFunction, CudaModule, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, LaunchConfig,
    PushKernelArg, SyncOnDrop,
};
use candle_core::cuda::cudarc::nvrtc::{self, CompileOptions, Ptx};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, CudaStorage, DType, Result, Storage, bail};

use super::launch::{
    BUFFER_ORDER, Cache, Grid, HEADERS, Kernel, Launch, Limits, PACK_BYTES, TableLaunch, Variant,
};
use super::plan::Plan;
use super::storage::{BUFFERS, Buffers, Held};
use super::table::{Angles, TablePlan, buffer};

const SOURCE: &str = include_str!("../../kernels/rope.cu");

pub(super) const LIMITS: Limits = Limits {
    block_threads: 256,
    subgroup: 32,
    max_blocks: Limits::MAX_BLOCKS,
    max_index: u32::MAX as usize,
    enough_threads: 1 << 19,
    max_heads: 1,
};

/// A struct of device addresses, as a kernel's second argument.
#[repr(C)]
struct Addresses<const N: usize>([u64; N]);

// SAFETY: plain `repr(C)` data, laid out as in the kernel's source.
unsafe impl<const N: usize> DeviceRepr for Addresses<N> {}
// SAFETY: as above.
unsafe impl DeviceRepr for Launch<u32> {}
// SAFETY: as above.
unsafe impl DeviceRepr for Launch<u64> {}
// SAFETY: as above.
unsafe impl DeviceRepr for TableLaunch {}

/// Evaluates `$body` on the slice inside a storage of a dtype that the kernels take.
macro_rules! with_slice {
    ($storage:expr, |$slice:ident| $body:expr) => {
        match $storage {
            CudaStorageSlice::F32($slice) => Some($body),
            CudaStorageSlice::BF16($slice) => Some($body),
            CudaStorageSlice::F16($slice) => Some($body),
            CudaStorageSlice::F64($slice) => Some($body),
            CudaStorageSlice::U32($slice) => Some($body),
            CudaStorageSlice::I32($slice) => Some($body),
            CudaStorageSlice::I64($slice) => Some($body),
            _ => None,
        }
    };
}

pub(super) fn len(storage: &CudaStorage) -> usize {
    with_slice!(&storage.slice, |slice| slice.len()).unwrap_or(0)
}

pub(super) fn rotate(
    device: &CudaDevice,
    limits: &Limits,
    plan: &Plan,
    buffers: &mut Buffers,
) -> Result<()> {
    let stream = device.cuda_stream();
    let (addresses, _events) = addresses(buffers, &stream);
    let addresses = BUFFER_ORDER.map(|buffer| addresses[buffer]);
    let aligned = addresses
        .iter()
        .all(|address| address.is_multiple_of(PACK_BYTES as u64));
    let kernel = Kernel::choose(plan, aligned, limits);
    // SAFETY: the launch is of the type that this kernel takes, and is made from a plan that was
    // checked against these buffers.
    unsafe {
        match kernel.variant {
            Variant::Wide => run(
                &stream,
                kernel,
                Launch::<u64>::new(plan, kernel, limits),
                addresses,
            ),
            _ => run(
                &stream,
                kernel,
                Launch::<u32>::new(plan, kernel, limits),
                addresses,
            ),
        }
    }
}

pub(super) fn table(
    device: &CudaDevice,
    limits: &Limits,
    plan: &TablePlan,
    angles: &Angles,
    buffers: &mut Buffers,
) -> Result<()> {
    let kernel = Kernel::table(buffers.get(buffer::TABLE)?.dtype() == DType::F64);
    let stream = device.cuda_stream();
    let (addresses, _events) = addresses(buffers, &stream);
    let addresses = [addresses[buffer::TABLE], addresses[buffer::IDS]];
    // SAFETY: a table kernel takes these, and the plan was checked against the buffers.
    unsafe {
        run(
            &stream,
            kernel,
            TableLaunch::all(plan, angles, limits),
            addresses,
        )
    }
}

/// Each buffer's device address, or 0, and guards that record cudarc's events after the launch.
fn addresses<'a>(
    buffers: &'a mut Buffers,
    stream: &'a CudaStream,
) -> ([u64; BUFFERS], [Option<(u64, SyncOnDrop<'a>)>; BUFFERS]) {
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
/// `kernel` must take a launch and then these addresses, and stay inside their buffers.
unsafe fn run<const N: usize>(
    stream: &CudaStream,
    kernel: Kernel,
    launches: impl IntoIterator<Item = (impl DeviceRepr, Grid)>,
    addresses: [u64; N],
) -> Result<()> {
    let (function, addresses) = (function(stream, kernel)?, Addresses(addresses));
    for (launch, grid) in launches {
        let config = LaunchConfig {
            grid_dim: grid.blocks.map(|size| size as u32).into(),
            block_dim: grid.block.map(|size| size as u32).into(),
            shared_mem_bytes: 0,
        };
        let mut builder = stream.launch_builder(function);
        // SAFETY: the caller's contract.
        unsafe { builder.arg(&launch).arg(&addresses).launch(config) }.w()?;
    }
    Ok(())
}

/// Compiles and loads the source once for each GPU. All of Candle's devices on a GPU use its
/// primary context, which the module keeps alive.
fn function(stream: &CudaStream, kernel: Kernel) -> Result<&'static CudaFunction> {
    static BY_ARCHITECTURE: Cache<i32, Ptx> = Cache::new();
    static MODULES: Cache<usize, Arc<CudaModule>> = Cache::new();
    static FUNCTIONS: Cache<(usize, Kernel), CudaFunction> = Cache::new();

    let context = stream.context();
    FUNCTIONS.get((context.ordinal(), kernel), || {
        let module = MODULES.get(context.ordinal(), || {
            let (major, minor) = context.compute_capability().w()?;
            let architecture = 10 * major + minor;
            let ptx = BY_ARCHITECTURE.get(architecture, || compile(architecture))?;
            context.load_module(ptx.clone()).w()
        })?;
        // The driver may put off loading a function until it is asked for, which needs the context.
        context.bind_to_thread().w()?;
        module.load_function(&kernel.name()).w()
    })
}

/// PTX for the newest architecture up to this one that the toolkit knows. The driver takes it from
/// there, so a GPU newer than the toolkit works.
pub(super) fn compile(architecture: i32) -> Result<Ptx> {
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
    nvrtc::compile_ptx_with_opts([HEADERS, SOURCE].concat(), options).w()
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
