//! The shapes of a server's calls, and values that random cases do not reach.

use super::case::OperandCase;
use super::*;
use crate::ops::Channels;
use crate::ops::tests::samples::DTYPES;

/// Tokens that fill a tile of the CPU and a block of a cache, and begin another of each.
pub const MORE_THAN_A_BAND: usize = if cfg!(target_family = "wasm") { 67 } else { 19 };

/// q into a new tensor, and k and v into vLLM's caches.
pub fn served(dtype: DType, head_dim: usize, heads: usize, tokens: usize) -> Case {
    let paged = |order: [usize; 5], x| {
        Target::Pages(Pages {
            block_size: 16,
            order: order.to_vec(),
            x,
            slot_dtype: DType::I64,
            is_shuffled: false,
            slots_are_flat: true,
        })
    };
    let operand = |heads, copied: Option<usize>, target| OperandCase {
        heads,
        copied,
        is_flat: false,
        memory: Memory {
            order: vec![0, 2, 1, 3],
            margins: vec![0; 4],
        },
        weight: copied.is_none().then_some(Weight {
            is_f32: false,
            adds_one: false,
            across_heads: false,
            offset: 0,
            stride: 1,
        }),
        target,
        stored: None,
    };
    let x = 16 / dtype.size_in_bytes();
    Case {
        dtype,
        channels: Channels {
            head_dim,
            start: 0,
            pairs: head_dim / 2,
            block_pairs: head_dim / 2,
        },
        layout: HeadLayout::HeadsFirst,
        batch: 1,
        tokens,
        operands: [
            operand(heads, None, Target::New),
            operand(2, None, paged([0, 2, 3, 1, 4], Some(x))),
            operand(2, Some(head_dim), paged([0, 2, 3, 4, 1], None)),
        ],
        angles_are_apart: false,
    }
}

#[test]
fn normed_heads_of_any_size_go_into_the_caches_of_vllm() -> Result<()> {
    for dtype in DTYPES {
        for head_dim in [64, 80, 128, 256, 1200] {
            served(dtype, head_dim, 3, 3).run()?;
        }
    }
    served(DType::BF16, 8, 35, MORE_THAN_A_BAND).run()
}

#[test]
fn a_norm_across_heads_spans_any_number_of_tiles() -> Result<()> {
    let check = |dtype, head_dim, heads, tokens| {
        let mut case = served(dtype, head_dim, heads, tokens);
        let weights = case.operands.iter_mut().filter_map(|x| x.weight.as_mut());
        weights.for_each(|weight| weight.across_heads = true);
        case.run()?;
        // In place, the first tile must not change the mean of the last.
        case.operands[0].target = Target::InPlace;
        case.operands[1].heads = heads;
        with_caches(case, DType::F16).run()
    };
    for dtype in DTYPES {
        check(dtype, 128, 12, 2)?;
    }
    // More weights than fit on the stack.
    check(DType::F32, 128, 40, 1)?;
    check(DType::BF16, 8, 35, MORE_THAN_A_BAND)
}

/// The same with caches of another dtype. vLLM packs 16 bytes of keys, whatever their dtype.
pub fn with_caches(mut case: Case, dtype: DType) -> Case {
    let scale = (dtype == DType::F8E4M3).then_some(0.02);
    let [_, k, v] = &mut case.operands;
    [k.stored, v.stored] = [Some(Stored { dtype, scale }); 2];
    if let Target::Pages(keys) = &mut k.target {
        keys.x = Some(16 / dtype.size_in_bytes());
    }
    case
}

#[test]
fn every_dtype_goes_into_the_caches_of_vllm_in_every_other() -> Result<()> {
    for dtype in DTYPES {
        for cache in DTYPES.into_iter().chain([DType::F8E4M3]) {
            with_caches(served(dtype, 128, 1, 3), cache).run()?;
        }
    }
    // More heads than one tile holds, and then heads too large for scratch memory on the stack.
    let mut many = served(DType::BF16, 32, 1, MORE_THAN_A_BAND);
    many.operands[1].heads = 35;
    with_caches(many, DType::F8E4M3).run()?;
    with_caches(served(DType::BF16, 1200, 1, 9), DType::F8E4M3).run()
}

#[test]
fn normed_inputs_large_enough_for_threads() -> Result<()> {
    let tokens = crate::ops::cpu::PARALLEL_BYTES / (8 * 128 * 8) + 3;
    let mut case = served(DType::F64, 128, 4, tokens);
    case.operands[2].stored = Some(Stored {
        dtype: DType::F16,
        scale: None,
    });
    case.run()
}

#[test]
fn nan_and_infinity_come_through_a_norm_as_in_the_reference() -> Result<()> {
    // Rounded to bf16 with no care, this NaN would carry into the sign and become zero.
    let specials = [
        f32::from_bits(0x7fff_ffff),
        f32::INFINITY,
        f32::NEG_INFINITY,
    ];
    for (dtype, block_pairs) in DTYPES.into_iter().flat_map(|d| [(d, 1), (d, 32)]) {
        let mut case = served(dtype, 96, 4, 1);
        (case.channels.pairs, case.channels.block_pairs) = (32, block_pairs);
        // A head with each special value, and one of zeros.
        let mut x = noise(&[4 * 96], DType::F32, 1)?.to_vec1::<f32>()?;
        (x[5], x[96 + 40], x[2 * 96 + 70]) = (f32::NAN, specials[1], specials[2]);
        x[3 * 96..].fill(0.0);
        let plain_x = noise(&[1, 4, 1, 96], dtype, 1)?;
        let special_x = Tensor::from_vec(x, plain_x.shape(), CPU)?.to_dtype(dtype)?;
        let mut weight = [0.5; 96];
        weight[8..11].copy_from_slice(&specials);
        weight[80..83].copy_from_slice(&specials);

        for (x, weight) in [(&special_x, [0.5; 96]), (&plain_x, weight)] {
            let norm = |device: &Device| {
                Tensor::new(&weight, device).map(|weight| Norm {
                    weight,
                    eps: 1e-6,
                    adds_one: true,
                    across_heads: false,
                })
            };
            let (rotary, table) = (case.rotary(), case.table()?);
            let wanted = reference::rotate(&rotary, &table, &reference::norm(&norm(CPU)?, x)?)?;
            let wanted = bounds(&wanted, dtype, case.stored(0), false)?;
            for back_end in ALL.iter().filter(|back_end| back_end.supports(dtype)) {
                let device = back_end.device();
                let (x, norm) = (x.to_device(device)?, norm(device)?);
                let job = Job {
                    norm: Some(&norm),
                    ..Job::rotated("x", &x)
                };
                let [got] = back_end.rotate(&rotary, &table.to_device(device)?, [job])?;
                assert_within(back_end, &got, &wanted)?;
            }
        }
    }
    Ok(())
}
