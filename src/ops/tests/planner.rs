//! GPU launch shapes for tensors too large to make in a test.

use candle_core::{DType, Device, Result, Tensor};

use crate::HeadLayout;
use crate::ops::launch::{BLOCK, Capacity, Launch};
use crate::ops::plan::Plan;
use crate::ops::{Channels, Job, Turn, Window};

/// A plan for 32 + 8 heads of 128 in bf16, whose tokens all view the same memory.
fn plan(tokens: usize, first_channel: usize) -> Result<Plan> {
    let turn = Turn {
        channels: Channels {
            head_dim: 128,
            start: 0,
            pairs: 64,
            block_pairs: 64,
        },
        layout: HeadLayout::HeadsFirst,
        window: Window::Broadcast,
        cos_scale: 1.0,
        sin_scale: 1.0,
    };
    let table = Tensor::zeros((2, 1, 1, 64), DType::F32, &Device::Cpu)?;
    let head = Tensor::zeros(256, DType::BF16, &Device::Cpu)?.narrow(0, first_channel, 128)?;
    let (q, k) = (
        head.broadcast_as((1, 32, tokens, 128))?,
        head.broadcast_as((1, 8, tokens, 128))?,
    );
    Plan::new(
        &turn,
        &table,
        &[&q, &k].map(|src| Job {
            name: "x",
            src,
            dst: None,
        }),
    )
}

#[test]
fn a_thread_takes_more_heads_only_when_the_gpu_is_full() -> Result<()> {
    for (tokens, heads_per_thread) in [(1, 1), (512, 1), (8192, 5), (65536, 8)] {
        let (_, launch) = Launch::new(&plan(tokens, 0)?, DType::BF16, true, Capacity::GPU);
        assert_eq!(
            launch.head_groups * heads_per_thread,
            40,
            "at {tokens} tokens"
        );
        assert_eq!(launch.work, tokens * launch.head_groups * 8);
        assert!((launch.work..launch.work + BLOCK).contains(&launch.threads));
    }
    Ok(())
}

#[test]
fn no_shape_exceeds_a_launch_limit() -> Result<()> {
    let (_, launch) = Launch::new(&plan(1 << 40, 0)?, DType::BF16, true, Capacity::GPU);
    assert_eq!(launch.work, (1 << 40) * 5 * 8);
    assert!(i32::try_from(launch.threads).is_ok() && launch.threads.is_multiple_of(BLOCK));
    Ok(())
}

#[test]
fn packed_kernels_need_everything_aligned() -> Result<()> {
    for (first_channel, aligned, wanted) in [
        (0, true, "rope_packed_bf16"),
        (8, true, "rope_packed_bf16"),
        (4, true, "rope_strided_bf16"),
        (0, false, "rope_strided_bf16"),
    ] {
        let (kernel, _) = Launch::new(
            &plan(3, first_channel)?,
            DType::BF16,
            aligned,
            Capacity::GPU,
        );
        assert_eq!(kernel, wanted);
    }
    Ok(())
}
