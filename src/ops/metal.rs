//! Encodes `kernels/rope.metal` on Candle's command encoder. Nothing here waits for the device.

use candle_core::{DType, MetalDevice, Result, Storage, bail};
use candle_metal_kernels::metal::{ComputeCommandEncoder, ComputePipeline, Library};
use objc2_metal::{MTLCompileOptions, MTLComputePipelineState, MTLDevice, MTLGPUFamily, MTLSize};

use super::launch::{
    BUFFER_ORDER, Cache, Compiled, Grid, HEADERS, Kernel, Kernels, Launch, Limits, Rejection,
    TableLaunch, Variant,
};
use super::plan::{OPERANDS, Plan};
use super::portable;
use super::storage::{Buffers, Held};
use super::table::{Angles, TablePlan, buffer};

const SOURCE: &str = include_str!("../../kernels/rope.metal");

static PIPELINES: Kernels<Pipeline> = Kernels::new();

pub(super) const LIMITS: Limits = Limits {
    block_threads: 256,
    subgroup: 32,
    max_blocks: Limits::MAX_BLOCKS,
    max_index: i32::MAX as usize,
    // Apple's GPUs run fewer threads at once than NVIDIA's, and take longer over each one's set-up.
    enough_threads: 1 << 16,
    max_heads: 4,
};

pub(super) fn rotate(
    device: &MetalDevice,
    limits: &Limits,
    plan: &Plan,
    buffers: &mut Buffers,
) -> Result<()> {
    // Candle lets such a tensor be made, though no kernel can compute its values.
    if (buffers.held.iter().flatten()).any(|held| held.dtype() == DType::F64) {
        bail!("rope: Metal has no f64, so a destination there must have another dtype, got F64")
    }
    // Buffers are bound from their first byte, which Metal aligns to more than a pack.
    let kernel = Kernel::choose(plan, true, limits);
    let pipeline = match Pipeline::get(device, kernel)? {
        Ok(pipeline) => pipeline,
        Err(why) => return portable::rotate(plan, buffers).map_err(|error| why.explain(error)),
    };
    let limits = &pipeline.within(limits);
    let order = match kernel.variant {
        // The cosines, the sines, the sources and the destinations.
        Variant::Packed => &BUFFER_ORDER[..2 + 2 * OPERANDS],
        _ => &BUFFER_ORDER,
    };
    match kernel.variant {
        Variant::Wide => pipeline.run(
            device,
            Launch::<u64>::new(plan, kernel, limits),
            buffers,
            order,
        ),
        _ => pipeline.run(
            device,
            Launch::<u32>::new(plan, kernel, limits),
            buffers,
            order,
        ),
    }
}

pub(super) fn table(
    device: &MetalDevice,
    limits: &Limits,
    plan: &TablePlan,
    angles: &Angles,
    buffers: &mut Buffers,
) -> Result<()> {
    let pipeline = match Pipeline::get(device, Kernel::table(false))? {
        Ok(pipeline) => pipeline,
        Err(why) => {
            return portable::table(plan, angles, buffers).map_err(|error| why.explain(error));
        }
    };
    let limits = &pipeline.within(limits);
    let launches = TableLaunch::all(plan, angles, limits);
    pipeline.run(device, launches, buffers, &[buffer::TABLE, buffer::IDS])
}

/// Why this GPU takes the portable path, if it does.
pub(super) fn rejection(device: &MetalDevice) -> Result<Option<String>> {
    Pipeline::get(device, Kernel::table(false))?;
    Ok(PIPELINES.rejection(device.registry_id()))
}

/// Whether threads can exchange values with `simd_shuffle_xor`. Those of an Apple5 GPU, such as a
/// virtual machine's, cannot. There one thread norms a whole head.
fn can_shuffle(device: &MetalDevice) -> bool {
    let gpu = device.metal_device().as_ref();
    gpu.supportsFamily(MTLGPUFamily::Apple6) || gpu.supportsFamily(MTLGPUFamily::Metal3)
}

fn compile(device: &MetalDevice) -> Compiled<Library> {
    let options = MTLCompileOptions::new();
    #[allow(deprecated, reason = "its replacement needs macOS 15")]
    options.setFastMathEnabled(false);
    let setting = match can_shuffle(device) {
        true => "",
        false => "#define ROPE_NO_SHUFFLE\n",
    };
    (device.new_library_with_source(&[setting, HEADERS, SOURCE].concat(), Some(&options)))
        .map_err(|error| Rejection(format!("Metal rejected the kernels: {error}")))
}

/// A compiled kernel, with limits of its own that depend on the GPU and on the registers it uses.
pub(super) struct Pipeline {
    state: ComputePipeline,
    max_threads: usize,
    subgroup: usize,
}

impl Pipeline {
    /// Compiles the source once for each GPU, and each of its kernels on first use.
    pub fn get(device: &MetalDevice, kernel: Kernel) -> Result<&'static Compiled<Self>> {
        static LIBRARIES: Cache<u64, Compiled<Library>> = Cache::new();

        let gpu = device.registry_id();
        PIPELINES.get(gpu, kernel, || {
            let library = LIBRARIES.get(gpu, || Ok(compile(device)))?;
            let library = library.as_ref().map_err(Rejection::clone);
            Ok(library.and_then(|library| Self::new(device, library, &kernel.name())))
        })
    }

    fn new(device: &MetalDevice, library: &Library, name: &str) -> Compiled<Self> {
        let state = (library.get_function(name, None))
            .and_then(|function| device.new_compute_pipeline_state_with_function(&function))
            .map_err(|error| Rejection(format!("Metal rejected the kernel {name}: {error}")))?;
        Ok(Self {
            max_threads: state.max_total_threads_per_threadgroup(),
            subgroup: match can_shuffle(device) {
                true => state.as_ref().threadExecutionWidth(),
                false => 1,
            },
            state,
        })
    }

    fn within(&self, limits: &Limits) -> Limits {
        Limits {
            block_threads: limits.block_threads.min(self.max_threads),
            subgroup: limits.subgroup.min(self.subgroup),
            ..*limits
        }
    }

    /// Binds each launch as buffer 0, and then the buffers in `order`, whose first is the table.
    fn run<T>(
        &self,
        device: &MetalDevice,
        launches: impl IntoIterator<Item = (T, Grid)>,
        buffers: &Buffers,
        order: &[usize],
    ) -> Result<()> {
        let held = |buffer: usize| buffers.held[buffers.owner[buffer]].as_ref();
        for (launch, grid) in launches {
            // This holds the device's mutex, so no Candle op may run before it is dropped.
            let guard = device.command_encoder()?;
            let encoder: &ComputeCommandEncoder = guard.as_ref();
            encoder.set_compute_pipeline_state(&self.state);
            encoder.set_bytes(0, &launch);
            for (index, &buffer) in (1..).zip(order) {
                // Metal wants every argument bound, so the table stands in for one that is unused.
                let held = held(buffer).or(held(order[0]));
                let Some(Storage::Metal(storage)) = held.map(|held| &**held) else {
                    bail!("rope: buffer {buffer} is not on a Metal device")
                };
                // Candle places its barriers by these two calls, so what is written is an output.
                match held {
                    Some(Held::Read(_)) => {
                        encoder.set_input_buffer(index, Some(storage.buffer()), 0)
                    }
                    _ => encoder.set_output_buffer(index, Some(storage.buffer()), 0),
                }
            }
            encoder.dispatch_thread_groups(size(grid.blocks), size(grid.block));
        }
        Ok(())
    }
}

fn size([width, height, depth]: [usize; 3]) -> MTLSize {
    MTLSize {
        width,
        height,
        depth,
    }
}
