//! What only CUDA has: graphs.

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaGraph, sys};
use candle_core::{CudaDevice, CudaStorage, InplaceOp1, Layout};
use candle_rope::Positions;

use super::*;

fn capturable_device() -> Result<Device> {
    let device = Device::new_cuda_with_stream(0)?;
    // SAFETY: this device's tensors are used on its one stream alone.
    unsafe { device.as_cuda_device()?.disable_event_tracking() };
    Ok(device)
}

fn capture(device: &CudaDevice, step: impl Fn() -> Result<()>) -> Result<CudaGraph> {
    // Kernels are compiled and loaded on first use, which a capture does not allow.
    step()?;
    let stream = device.cuda_stream();
    stream
        .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        .w()?;
    step()?;
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    Ok(stream.end_capture(flags).w()?.unwrap())
}

/// Uploads ids into the buffer that a graph reads.
struct Overwrite([u32; 2]);

impl InplaceOp1 for Overwrite {
    fn name(&self) -> &'static str {
        "overwrite"
    }

    fn cpu_fwd(&self, _: &mut candle_core::CpuStorage, _: &Layout) -> Result<()> {
        candle_core::bail!("the ids are on the GPU")
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
        let device = storage.device.clone();
        device.memcpy_htod(&self.0[..], storage.as_cuda_slice_mut::<u32>()?)
    }
}

#[test]
fn a_captured_decode_step_replays_at_new_positions() -> Result<()> {
    let device = capturable_device()?;
    for parameters in [YARN, DYNAMIC] {
        let rope = embedding(parameters, &device)?;
        let dims = [2, 2, 1, HEAD_DIM];
        let (k, slot) = (noise(&dims, 1, &device)?, noise(&dims, 2, &device)?);
        let ids = Tensor::new(&[[0u32], [0]], &device)?;
        let graph = capture(device.as_cuda_device()?, || {
            let rotation = rope.at(Positions::from(&ids).with_seq_len(4096))?;
            rotation.apply_into(&k, &k, &slot).map(drop)
        })?;
        for positions in [[5, 300], [4095, 6]] {
            ids.inplace_op1(&Overwrite(positions))?;
            graph.launch().w()?;
            let offsets = positions.map(|position| position as usize);
            let wanted = rope
                .pinned(4096)?
                .at(Positions::per_row(&offsets, 1))?
                .apply_one(&k)?;
            assert_eq!(distance(&slot, &wanted), 0.0);
        }
    }
    Ok(())
}

#[test]
fn q_and_k_of_one_token_take_one_launch() -> Result<()> {
    let device = capturable_device()?;
    let rope = embedding(YARN, &device)?;
    let (q, k) = (
        noise(&[1, 4, 1, HEAD_DIM], 1, &device)?,
        noise(&[1, 1, 1, HEAD_DIM], 2, &device)?,
    );
    let graph = capture(device.as_cuda_device()?, || {
        rope.at(7..8)?.apply_in_place(&q, &k)
    })?;
    let mut nodes = 0;
    // SAFETY: the graph is alive, and with no array the call writes only the count.
    unsafe { sys::cuGraphGetNodes(graph.cu_graph(), std::ptr::null_mut(), &mut nodes) }
        .result()
        .w()?;
    assert_eq!(nodes, 1);
    Ok(())
}
