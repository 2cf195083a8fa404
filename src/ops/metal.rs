//! Encodes `kernels/rope.metal` on Candle's command encoder. Nothing here waits for the device.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Mutex, PoisonError};

use candle_core::{MetalDevice, MetalError, Result, Storage};
use candle_metal_kernels::MetalKernelError;
use candle_metal_kernels::metal::{ComputeCommandEncoder, ComputePipeline, Library};
use objc2_metal::{MTLCompileOptions, MTLSize};

use super::launch::{BLOCK, Capacity, Launch, RowsLaunch};
use super::plan::{self, Plan};
use super::rows::{self, Angles, RowsPlan};
use super::storage::{Buffers, Held};

const SOURCE: &str = concat!(
    include_str!("../../kernels/rope.h"),
    include_str!("../../kernels/rope.metal")
);

pub(super) fn rotate(device: &MetalDevice, plan: &Plan, buffers: &Buffers) -> Result<()> {
    let dtype = buffers.get(plan::slot::SRC[0])?.dtype();
    // Buffers are bound from their first byte, which Metal aligns to more than a pack.
    let (kernel, launch) = Launch::new(plan, dtype, true, Capacity::GPU);
    run(
        device,
        kernel,
        buffers,
        plan::slot::COUNT,
        &launch,
        launch.threads,
    )
}

pub(super) fn rows(
    device: &MetalDevice,
    plan: &RowsPlan,
    angles: &Angles,
    buffers: &Buffers,
) -> Result<()> {
    let kernel = RowsLaunch::kernel(buffers.get(rows::slot::TABLE)?.dtype());
    RowsLaunch::all(plan, angles, Capacity::GPU).try_for_each(|launch| {
        run(
            device,
            kernel,
            buffers,
            rows::slot::COUNT,
            &launch,
            launch.threads,
        )
    })
}

/// Binds each slot at its own number, and `arguments` after them.
fn run<T>(
    device: &MetalDevice,
    kernel: &'static str,
    buffers: &Buffers,
    slots: usize,
    arguments: &T,
    threads: usize,
) -> Result<()> {
    let pipeline = pipeline(device, kernel).map_err(MetalError::from)?;
    // This holds the device's mutex, so no Candle op may run before it is dropped.
    let guard = device.command_encoder()?;
    let encoder: &ComputeCommandEncoder = guard.as_ref();
    encoder.set_compute_pipeline_state(&pipeline);
    for slot in 0..slots {
        // Metal wants every argument bound, so a slot that is never touched repeats slot 0.
        let held = buffers.held[buffers.owner[slot]]
            .as_ref()
            .or(buffers.held[0].as_ref());
        let Some(held) = held else { continue };
        let Storage::Metal(storage) = &**held else {
            continue;
        };
        // Candle places its barriers by these two calls, so whatever is written is an output.
        match held {
            Held::Read(_) => encoder.set_input_buffer(slot, Some(storage.buffer()), 0),
            _ => encoder.set_output_buffer(slot, Some(storage.buffer()), 0),
        }
    }
    encoder.set_bytes(slots, arguments);
    let line = |width| MTLSize {
        width,
        height: 1,
        depth: 1,
    };
    let group = BLOCK.min(pipeline.max_total_threads_per_threadgroup());
    encoder.dispatch_threads(line(threads), line(group));
    Ok(())
}

/// Compiles the source once for each GPU, and each of its kernels on first use.
fn pipeline(
    device: &MetalDevice,
    kernel: &'static str,
) -> std::result::Result<ComputePipeline, MetalKernelError> {
    type Compiled = (Library, BTreeMap<&'static str, ComputePipeline>);
    static COMPILED: Mutex<BTreeMap<u64, Compiled>> = Mutex::new(BTreeMap::new());

    let device = device.device();
    let mut compiled = COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
    let (library, pipelines) = match compiled.entry(device.registry_id()) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => {
            let options = MTLCompileOptions::new();
            #[allow(deprecated, reason = "its replacement needs macOS 15")]
            options.setFastMathEnabled(false);
            entry.insert((
                device.new_library_with_source(SOURCE, Some(&options))?,
                BTreeMap::new(),
            ))
        }
    };
    if let Some(pipeline) = pipelines.get(kernel) {
        return Ok(pipeline.clone());
    }
    let function = library.get_function(kernel, None)?;
    let pipeline = device.new_compute_pipeline_state_with_function(&function)?;
    pipelines.insert(kernel, pipeline.clone());
    Ok(pipeline)
}
