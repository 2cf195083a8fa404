//! Launches `kernels/rope.cu` on Candle's stream. Nothing here waits for the device.

mod compile;

use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::{CUresult, CUstreamCaptureStatus};
use candle_core::cuda::cudarc::driver::{
    CudaContext, CudaFunction, CudaModule, CudaStream, DeviceRepr, DriverError, LaunchConfig,
    PushKernelArg,
};
use candle_core::cuda::cudarc::nvrtc::Ptx;
use candle_core::{CudaDevice, DType, Error, Result, Storage};

use super::cuda_memory::{self, Address};
use super::launch::{
    BUFFER_ORDER, Cache, Compiled, Grid, Kernel, Kernels, Launch, Limits, PACK_BYTES, Rejection,
    TableLaunch, Variant,
};
use super::plan::Plan;
use super::portable;
use super::storage::{BUFFERS, Buffers, Held};
use super::table::{Angles, TablePlan, buffer};
pub(super) use compile::compile;

static FUNCTIONS: Kernels<CudaFunction> = Kernels::new();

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
// SAFETY: `repr(C)` integers with no padding, which a test holds to `kernels/arguments.h`.
unsafe impl DeviceRepr for Launch<u32> {}
// SAFETY: `repr(C)` integers with no padding, which a test holds to `kernels/arguments.h`.
unsafe impl DeviceRepr for Launch<u64> {}
// SAFETY: `repr(C)` numbers with no padding, which a test holds to `kernels/table.h`.
unsafe impl DeviceRepr for TableLaunch {}

pub(super) fn rotate(
    device: &CudaDevice,
    limits: &Limits,
    plan: &Plan,
    buffers: &mut Buffers,
) -> Result<()> {
    let stream = device.cuda_stream();
    let (addresses, events) = addresses(buffers, &stream);
    let addresses = BUFFER_ORDER.map(|buffer| addresses[buffer]);
    let aligned = addresses
        .iter()
        .all(|address| address.is_multiple_of(PACK_BYTES as u64));
    let kernel = Kernel::choose(plan, aligned, limits);
    let function = match function(stream.context(), kernel)? {
        Ok(function) => function,
        Err(rejection) => {
            drop(events);
            return fall_back(device, rejection, || portable::rotate(plan, buffers));
        }
    };
    // SAFETY: the launch is of the type that this kernel takes, and is made from a plan that was
    // checked against these buffers.
    unsafe {
        match kernel.variant {
            Variant::Wide => {
                let launch = Launch::<u64>::new(plan, kernel, limits);
                run(&stream, function, launch, addresses)
            }
            _ => {
                let launch = Launch::<u32>::new(plan, kernel, limits);
                run(&stream, function, launch, addresses)
            }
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
    let function = match function(stream.context(), kernel)? {
        Ok(function) => function,
        Err(rejection) => {
            return fall_back(device, rejection, || portable::table(plan, angles, buffers));
        }
    };
    let (addresses, _events) = addresses(buffers, &stream);
    let addresses = [addresses[buffer::TABLE], addresses[buffer::IDS]];
    let launches = TableLaunch::all(plan, angles, limits);
    // SAFETY: a table kernel takes these, and the plan was checked against the buffers.
    unsafe { run(&stream, function, launches, addresses) }
}

/// Why this GPU takes the portable path, if it does.
pub(super) fn rejection(device: &CudaDevice) -> Result<Option<String>> {
    let stream = device.cuda_stream();
    function(stream.context(), Kernel::table(false))?;
    Ok(FUNCTIONS.rejection(stream.context().ordinal() as u64))
}

pub(super) fn is_capturing(device: &CudaDevice) -> Result<bool> {
    let status = device.cuda_stream().capture_status().w()?;
    Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// The portable path uploads values from the host, which a graph would read again on each replay.
#[cold]
fn fall_back(
    device: &CudaDevice,
    rejection: &Rejection,
    portable: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let outcome = match is_capturing(device)? {
        true => Err(Error::msg("it cannot be captured in a CUDA graph")),
        false => portable(),
    };
    outcome.map_err(|error| rejection.explain(error))
}

/// Each buffer's device address, or 0, and the guards to keep until the launch.
fn addresses<'a>(
    buffers: &'a mut Buffers,
    stream: &'a CudaStream,
) -> ([u64; BUFFERS], [Option<Address<'a>>; BUFFERS]) {
    let owned = buffers.held.each_mut().map(|held| match held.as_mut()? {
        Held::Read(guard) => match &**guard {
            Storage::Cuda(storage) => Some(cuda_memory::to_read(storage, stream)),
            _ => None,
        },
        held => match held.writable()? {
            Storage::Cuda(storage) => Some(cuda_memory::to_write(storage, stream)),
            _ => None,
        },
    });
    let address = |owner: usize| owned[owner].as_ref().map_or(0, |(address, _)| *address);
    (buffers.owner.map(address), owned)
}

/// # Safety
///
/// `function` must take a launch and then these addresses, and stay inside their buffers.
unsafe fn run<const N: usize>(
    stream: &CudaStream,
    function: &CudaFunction,
    launches: impl IntoIterator<Item = (impl DeviceRepr, Grid)>,
    addresses: [u64; N],
) -> Result<()> {
    let addresses = Addresses(addresses);
    for (launch, grid) in launches {
        let config = LaunchConfig {
            grid_dim: grid.blocks.map(|size| size as u32).into(),
            block_dim: grid.block.map(|size| size as u32).into(),
            shared_mem_bytes: 0,
        };
        let mut builder = stream.launch_builder(function);
        // SAFETY: the function takes these two arguments, and the launch describes only indices
        // inside the buffers at the addresses.
        unsafe { builder.arg(&launch).arg(&addresses).launch(config) }.w()?;
    }
    Ok(())
}

/// Compiles each group of kernels on first use, and loads it once for each GPU. All of Candle's
/// devices on a GPU use its primary context, which the module keeps alive.
pub(super) fn function(
    context: &Arc<CudaContext>,
    kernel: Kernel,
) -> Result<&'static Compiled<CudaFunction>> {
    static IMAGES: Cache<(i32, String), Compiled<Vec<u8>>> = Cache::new();
    static MODULES: Cache<(usize, String), Compiled<Arc<CudaModule>>> = Cache::new();

    FUNCTIONS.get(context.ordinal() as u64, kernel, || {
        let group = kernel.group();
        let module = MODULES.get((context.ordinal(), group.clone()), || {
            let (major, minor) = context.compute_capability().w()?;
            let sm = 10 * major + minor;
            match IMAGES.get((sm, group.clone()), || compile(sm, &group))? {
                Ok(image) => loaded(context.load_module(Ptx::from_binary(image.clone()))),
                Err(rejection) => Ok(Err(rejection.clone())),
            }
        })?;
        // The driver may put off loading a function until it is asked for, which needs the context.
        context.bind_to_thread().w()?;
        match module {
            Ok(module) => loaded(module.load_function(&kernel.name())),
            Err(rejection) => Ok(Err(rejection.clone())),
        }
    })
}

/// Tells code that the driver will never take from a fault that may pass.
fn loaded<T>(result: std::result::Result<T, DriverError>) -> Result<Compiled<T>> {
    match result {
        Err(DriverError(
            status @ (CUresult::CUDA_ERROR_INVALID_IMAGE
            | CUresult::CUDA_ERROR_INVALID_PTX
            | CUresult::CUDA_ERROR_INVALID_SOURCE
            | CUresult::CUDA_ERROR_JIT_COMPILATION_DISABLED
            | CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND
            | CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU
            | CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION),
        )) => Ok(Err(Rejection(format!(
            "the CUDA driver rejected the kernels with {status:?}"
        )))),
        result => result.map(Ok).w(),
    }
}
