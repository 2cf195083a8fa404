//! The choice of kernel and of threads, also for tensors too large to make in a test.

mod building;
mod source;

use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::{DType, Device, Result, Tensor, bail};

use super::{Cache, Grid, Kernel, Launch, Limits, Variant};
use crate::HeadLayout;
use crate::ops::plan::Plan;
use crate::ops::{Channels, Job, Norm, Rotary, Window};

const LIMITS: Limits = Limits {
    block_threads: 256,
    subgroup: 32,
    max_blocks: Limits::MAX_BLOCKS,
    max_index: u32::MAX as usize,
    enough_threads: 1 << 16,
    max_heads: 4,
};

/// Heads of 128 in bf16 that all view the same memory, from its channel `first`.
fn heads(dims: [usize; 3], first: usize) -> Result<Tensor> {
    let [batch, heads, tokens] = dims;
    let memory = Tensor::zeros(256, DType::BF16, &Device::Cpu)?;
    (memory.narrow(0, first, 128)?).broadcast_as((batch, heads, tokens, 128))
}

fn plan(block_pairs: usize, jobs: &[Job]) -> Result<Plan> {
    plan_for_heads_of(128, block_pairs, jobs)
}

fn plan_for_heads_of(head_dim: usize, block_pairs: usize, jobs: &[Job]) -> Result<Plan> {
    let rotary = Rotary {
        channels: Channels {
            head_dim,
            start: 0,
            pairs: head_dim / 2,
            block_pairs,
        },
        layout: HeadLayout::HeadsFirst,
        window: Window::Broadcast,
        cos_scale: 1.0,
        sin_scale: 1.0,
    };
    let table = Tensor::zeros((2, 1, 1, head_dim / 2), DType::F32, &Device::Cpu)?;
    Plan::new(&rotary, &table, jobs)
}

fn name(plan: &Plan) -> String {
    Kernel::choose(plan, true, &LIMITS).name()
}

#[test]
fn packs_need_everything_aligned() -> Result<()> {
    for (first, block_pairs, aligned, wanted) in [
        (0, 64, true, "rope_packed_bf16"),
        (8, 32, true, "rope_packed_bf16"),
        (0, 1, true, "rope_packed_interleaved_bf16"),
        (0, 4, true, "rope_strided_bf16"),
        (4, 1, true, "rope_strided_bf16"),
        (0, 64, false, "rope_strided_bf16"),
    ] {
        let x = heads([1, 8, 3], first)?;
        let plan = plan(block_pairs, &[Job::rotated("x", &x)])?;
        assert_eq!(Kernel::choose(&plan, aligned, &LIMITS).name(), wanted);
    }
    Ok(())
}

#[test]
fn a_norm_and_the_caches_of_vllm_leave_the_sources_packed() -> Result<()> {
    let x = heads([1, 8, 3], 0)?;
    let zeros = |dims: &[usize], dtype| Tensor::zeros(dims, dtype, &Device::Cpu);
    let norm = Norm {
        weight: zeros(&[128], DType::F32)?,
        eps: 1e-6,
        adds_one: false,
        across_heads: false,
    };
    let slots = zeros(&[3], DType::I64)?;
    let keys = zeros(&[2, 8, 16, 16, 8], DType::BF16)?.permute((0, 3, 1, 2, 4))?;
    let values = zeros(&[2, 8, 128, 16], DType::BF16)?.permute((0, 3, 1, 2))?;
    let q = Job::rotated("x", &x);
    let copied = Job {
        rotates: false,
        ..q
    };
    assert_eq!(name(&plan(64, &[q, q, copied])?), "rope_packed_bf16");

    let slots = Some(&slots);
    let jobs = [
        Job {
            norm: Some(&norm),
            ..q
        },
        Job { slots, ..q }.to(&keys),
        Job { slots, ..copied }.to(&values),
    ];
    // The keys' indices count packs, and the values' count elements.
    for (job, last) in [
        (jobs[1], keys.elem_count() / 8 - 1),
        (jobs[2], values.elem_count() - 1),
    ] {
        let plan = plan(64, &[job])?;
        let within = |max_index| {
            Kernel::choose(
                &plan,
                true,
                &Limits {
                    max_index,
                    ..LIMITS
                },
            )
            .name()
        };
        assert_eq!(
            [within(last), within(last - 1)],
            ["rope_fused_bf16", "rope_wide_bf16"]
        );
    }

    let plan = plan(64, &jobs)?;
    assert_eq!(name(&plan), "rope_fused_bf16");
    let kernel = Kernel::choose(&plan, true, &LIMITS);
    let (launch, _) = Launch::<u32>::new(&plan, kernel, &LIMITS).unwrap();
    assert_eq!(launch.operands.map(|x| x.scatters), [0, 0, 1]);
    Ok(())
}

#[test]
fn only_what_32_bits_or_the_grid_cannot_reach_is_wide() -> Result<()> {
    // The new tensor has 2^10 packs, or 2^13 channels, for each token.
    for (dims, first, wanted) in [
        ([1, 64, 1 << 22], 0, "rope_packed_bf16"),
        ([1, 64, (1 << 22) + 1], 0, "rope_wide_bf16"),
        ([1, 64, 1 << 19], 1, "rope_strided_bf16"),
        ([1, 64, (1 << 19) + 1], 1, "rope_wide_bf16"),
        ([65535, 1, 1], 0, "rope_packed_bf16"),
        ([65536, 1, 1], 0, "rope_wide_bf16"),
        ([1, 65536, 1], 0, "rope_wide_bf16"),
        ([1, 1, (1 << 24) + 1], 0, "rope_wide_bf16"),
    ] {
        let x = heads(dims, first)?;
        assert_eq!(
            name(&plan(64, &[Job::rotated("x", &x)])?),
            wanted,
            "{dims:?}"
        );
    }

    let x = heads([1 << 17, 1 << 20, 1 << 19], 0)?;
    let plan = plan(64, &[Job::rotated("x", &x)])?;
    let kernel = Kernel::choose(&plan, true, &LIMITS);
    let (launch, grid) = Launch::<u64>::new(&plan, kernel, &LIMITS).unwrap();
    assert_eq!(grid.blocks, [1 << 19, 65535, 65535]);
    assert_eq!(launch.operands[0].dst.batch, 1 << 46);
    Ok(())
}

#[test]
fn a_thread_takes_more_heads_only_when_the_gpu_is_full() -> Result<()> {
    for (tokens, max_heads, blocks, block) in [
        (1, 4, [1, 2, 1], [8, 20, 1]),
        (512, 4, [512, 1, 1], [8, 20, 1]),
        (4096, 4, [1366, 1, 1], [8, 10, 3]),
        (4096, 1, [4096, 2, 1], [8, 20, 1]),
    ] {
        let limits = Limits {
            max_heads,
            ..LIMITS
        };
        let (q, k) = (heads([1, 32, tokens], 0)?, heads([1, 8, tokens], 0)?);
        let plan = plan(64, &[Job::rotated("q", &q), Job::rotated("k", &k)])?;
        let kernel = Kernel::choose(&plan, true, &limits);
        let (_, grid) = Launch::<u32>::new(&plan, kernel, &limits).unwrap();
        assert_eq!(grid, Grid { blocks, block }, "at {tokens} tokens");
    }
    Ok(())
}

#[test]
fn fp8_keys_in_runs_of_16_are_written_in_packs() -> Result<()> {
    let x = heads([1, 8, 3], 0)?;
    let slots = Tensor::zeros(3, DType::I64, &Device::Cpu)?;
    let keys = Tensor::zeros((2, 8, 8, 16, 16), DType::F8E4M3, &Device::Cpu)?;
    let keys = keys.permute((0, 3, 1, 2, 4))?;
    let job = Job {
        slots: Some(&slots),
        scale: Some(0.5),
        ..Job::rotated("k", &x).to(&keys)
    };
    let plan = plan(64, &[job])?;
    assert_eq!(name(&plan), "rope_fused_bf16");
    let kernel = Kernel::choose(&plan, true, &LIMITS);
    let [k, ..] = Launch::<u32>::new(&plan, kernel, &LIMITS)
        .unwrap()
        .0
        .operands;
    assert_eq!((k.scatters, k.run, k.run_stride), (0, 2, 32));
    Ok(())
}

/// A GPU spends instructions on whole warps, however few of their threads have work.
#[test]
fn latent_attention_takes_about_as_many_warps_in_one_call_as_in_two() -> Result<()> {
    let limits = Limits {
        max_heads: 1,
        ..LIMITS
    };
    for (dtype, q_heads) in [(DType::BF16, 128), (DType::BF16, 16), (DType::F32, 128)] {
        let zeros = |heads, dim| Tensor::zeros((1, heads, 64, dim), dtype, &Device::Cpu);
        let (q, k, latent) = (zeros(q_heads, 64)?, zeros(1, 64)?, zeros(1, 512)?);
        let (q, k) = (Job::rotated("q", &q), Job::rotated("k", &k));
        let latent = Job {
            rotates: false,
            ..Job::rotated("latent", &latent)
        };
        let warps = |jobs: &[Job]| -> Result<usize> {
            let plan = plan_for_heads_of(64, 1, jobs)?;
            let kernel = Kernel::choose(&plan, true, &limits);
            let is_plain = jobs.iter().all(|job| job.norm.is_none());
            assert_eq!(kernel.variant == Variant::Packed, is_plain);
            let (_, Grid { blocks, block }) = Launch::<u32>::new(&plan, kernel, &limits).unwrap();
            Ok(blocks.iter().product::<usize>() * block.iter().product::<usize>().div_ceil(32))
        };
        let weight = Tensor::zeros(512, dtype, &Device::Cpu)?;
        let norm = Norm {
            weight,
            eps: 1e-6,
            adds_one: false,
            across_heads: false,
        };
        for norm in [None, Some(&norm)] {
            let latent = Job { norm, ..latent };
            let (one, two) = (warps(&[q, k, latent])?, warps(&[q, k])? + warps(&[latent])?);
            assert!(2 * one <= 3 * two, "{one} warps against {two}");
        }
    }
    Ok(())
}

#[test]
fn a_cache_makes_each_value_once_and_keeps_no_failure() {
    let (cache, made) = (Cache::new(), AtomicUsize::new(0));
    assert!(cache.get(3, || bail!("out of memory")).is_err());
    let get_all = || {
        for key in 0..50 {
            let make = || {
                made.fetch_add(1, Ordering::Relaxed);
                Ok(10 * key)
            };
            assert_eq!(*cache.get(key, make).unwrap(), 10 * key);
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(get_all))));
    assert_eq!(made.into_inner(), 50);
}
