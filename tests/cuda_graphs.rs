//! Capturing the op in a CUDA graph.
//!
//! Making or dropping a device is illegal while any thread captures. So these tests have a process
//! to themselves, and take turns with one device that is never dropped.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaGraph, sys};
use candle_core::{CpuStorage, CudaStorage, Device, InplaceOp1, Layout, Result, Tensor, bail};
use candle_rope::{Destination, HeadNorm, Operand, Positions, RopeConfig, RotaryEmbedding};

const HEAD_DIM: usize = 16;

fn take_device() -> MutexGuard<'static, Device> {
    static DEVICE: LazyLock<Mutex<Device>> = LazyLock::new(|| {
        let device = Device::new_cuda_with_stream(0).unwrap();
        // SAFETY: this device's tensors are used on its one stream alone.
        unsafe { device.as_cuda_device().unwrap().disable_event_tracking() };
        Mutex::new(device)
    });
    DEVICE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn embedding(rope_type: &str, device: &Device) -> Result<RotaryEmbedding> {
    let json = format!(
        r#"{{"head_dim": {HEAD_DIM}, "max_position_embeddings": 256,
            "rope_scaling": {{"rope_type": "{rope_type}", "factor": 4}}}}"#
    );
    RotaryEmbedding::new(&RopeConfig::from_json(&json)?, device)
}

/// Made on the CPU, so that the device needs no kernel but ours.
fn wave(dims: &[usize], device: &Device) -> Result<Tensor> {
    Tensor::arange(0f32, dims.iter().product::<usize>() as f32, &Device::Cpu)?
        .sin()?
        .reshape(dims)?
        .to_device(device)
}

fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.to_device(&Device::Cpu)?.flatten_all()?.to_vec1()
}

fn capture(device: &Device, step: impl Fn() -> Result<()>) -> Result<CudaGraph> {
    // Kernels are compiled and loaded on first use, which must not be during a capture.
    step()?;
    let stream = device.as_cuda_device()?.cuda_stream();
    stream
        .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        .w()?;
    // Whatever the step does, the capture ends, or it would break the next test.
    let stepped = step();
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).w();
    stepped?;
    Ok(graph?.unwrap())
}

/// Uploads ids or slots into the buffer that a graph reads.
struct Overwrite([i32; 2]);

impl InplaceOp1 for Overwrite {
    fn name(&self) -> &'static str {
        "overwrite"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> Result<()> {
        bail!("the ids are on the GPU")
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
        let device = storage.device.clone();
        device.memcpy_htod(&self.0[..], storage.as_cuda_slice_mut::<i32>()?)
    }
}

#[test]
fn a_captured_decode_step_replays_at_new_positions_and_slots() -> Result<()> {
    let device = &*take_device();
    for rope_type in ["yarn", "dynamic"] {
        let rope = embedding(rope_type, device)?;
        let norm = HeadNorm::rms(&wave(&[HEAD_DIM], device)?, 1e-6)?;
        let k = wave(&[2, 3, 1, HEAD_DIM], device)?;
        let operand = || Operand::rotated(&k).with_norm(&norm);
        let cache = wave(&[2, 4, 3, HEAD_DIM], device)?;
        let ids = Tensor::new(&[[0i32], [0]], device)?;
        let slots = Tensor::new(&[-1i32, -1], device)?;
        let mut wanted = values(&cache)?;
        let graph = capture(device, || {
            let rotation = rope.at(Positions::from(&ids).with_seq_len(4096))?;
            let job = operand().to(Destination::paged(&cache, &slots));
            rotation.run([job]).map(drop)
        })?;

        for (positions, places) in [([5, 300], [6, 1]), ([4095, 6], [-1, 7])] {
            ids.inplace_op1(&Overwrite(positions))?;
            slots.inplace_op1(&Overwrite(places))?;
            graph.launch().w()?;

            let offsets = positions.map(|position| position as usize);
            let rotation = rope.pinned(4096)?.at(Positions::per_row(&offsets, 1))?;
            let [rotated] = rotation.run([operand()])?;
            for (token, place) in values(&rotated)?.chunks(3 * HEAD_DIM).zip(places) {
                if let Ok(place) = usize::try_from(place) {
                    wanted[place * token.len()..][..token.len()].copy_from_slice(token);
                }
            }
            assert_eq!(values(&cache)?, wanted);
        }
    }
    Ok(())
}

#[test]
fn a_token_takes_one_launch_with_or_without_norms_and_pages() -> Result<()> {
    let device = &*take_device();
    let rope = embedding("yarn", device)?;
    let token = |heads| wave(&[1, heads, 1, HEAD_DIM], device);
    let cache = || wave(&[2, 4, 2, HEAD_DIM], device);
    let (q, k, v, keys, values) = (token(4)?, token(2)?, token(2)?, cache()?, cache()?);
    let norm = HeadNorm::rms(&wave(&[HEAD_DIM], device)?, 1e-6)?;
    let slots = Tensor::new(&[5u32], device)?;

    let plain = capture(device, || rope.at(7..8)?.apply_in_place(&q, &k))?;
    let fused = capture(device, || {
        let normed = |x| Operand::rotated(x).with_norm(&norm);
        let operands = [
            normed(&q).to(Destination::view(&q)),
            normed(&k).to(Destination::paged(&keys, &slots)),
            Operand::copied(&v).to(Destination::paged(&values, &slots)),
        ];
        rope.at(7..8)?.run(operands).map(drop)
    })?;
    for graph in [plain, fused] {
        let mut nodes = 0;
        // SAFETY: the graph is alive, and with no array the call writes only the count.
        unsafe { sys::cuGraphGetNodes(graph.cu_graph(), std::ptr::null_mut(), &mut nodes) }
            .result()
            .w()?;
        assert_eq!(nodes, 1);
    }
    Ok(())
}

/// A graph would keep the address of the host's values, which are freed before it replays.
#[test]
fn positions_on_the_host_are_refused_in_a_capture() -> Result<()> {
    let device = &*take_device();
    let rope = embedding("yarn", device)?;
    let ids = Tensor::new(&[[5i64], [9]], &Device::Cpu)?;
    for outcome in [
        capture(device, || rope.at(&ids).map(drop)),
        capture(device, || rope.at(Positions::per_row(&[5, 9], 1)).map(drop)),
        capture(device, || rope.shift(&ids).map(drop)),
    ] {
        let message = outcome.err().expect("it was captured").to_string();
        assert!(message.contains("to upload from the host"), "{message}");
    }
    Ok(())
}

#[test]
fn an_f64_step_is_captured_without_waiting_for_its_table() -> Result<()> {
    let device = &*take_device();
    let rope = embedding("yarn", device)?;
    let x = wave(&[2, 1, 1, HEAD_DIM], &Device::Cpu)?.to_dtype(candle_core::DType::F64)?;
    let (x, rotated) = (x.to_device(device)?, x.to_device(device)?);
    let ids = Tensor::new(&[[0i32], [0]], device)?;
    let graph = capture(device, || rope.at(&ids)?.apply_one_into(&x, &rotated))?;
    ids.inplace_op1(&Overwrite([5, 300]))?;
    graph.launch().w()?;

    let read = |x: &Tensor| x.to_device(&Device::Cpu)?.flatten_all()?.to_vec1::<f64>();
    assert_eq!(read(&rotated)?, read(&rope.at(&ids)?.apply_one(&x)?)?);
    Ok(())
}
