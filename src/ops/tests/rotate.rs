//! Every back end against the reference, over shapes, strides, dtypes and pairings.

use candle_core::{DType, Device, Result, Tensor};
use proptest::prelude::*;
use proptest::sample::select;

use super::back_ends::{ALL, BackEnd};
use super::cases;
use super::samples::{DTYPES, Memory, Placed, bits, channels, memory, noise, values};
use crate::HeadLayout;
use crate::ops::{Channels, Job, Rotary, Window, reference, table_dtype};

#[derive(Clone, Debug)]
struct Case {
    dtype: DType,
    rotary: Rotary,
    batch: usize,
    heads: [usize; 2],
    tokens: usize,
    table_batch: usize,
    /// Of q, k and k's destination.
    memory: [Memory; 3],
}

prop_compose! {
    fn case()(
        dtype in select(&DTYPES[..]),
        channels in channels(),
        layout in select(&[HeadLayout::HeadsFirst, HeadLayout::TokensFirst][..]),
        batch in 1..3usize,
        heads in [1..5usize, 1..3usize],
        tokens in prop_oneof![4 => 1..5usize, 1 => 15..20usize],
        first in prop::option::weighted(0.9, 0..3usize),
        shares_rows: bool,
        (cos_scale, sin_scale) in select(&[(1.0, 1.0), (1.0, -1.0), (1.1386, 1.1386)][..]),
        memory in [memory(), memory(), memory()],
    ) -> Case {
        let window = first.map_or(Window::Broadcast, |first| Window::Tokens { first, count: tokens });
        let rotary = Rotary { channels, layout, window, cos_scale, sin_scale };
        let table_batch = if shares_rows { 1 } else { batch };
        Case { dtype, rotary, batch, heads, tokens, table_batch, memory }
    }
}

impl Case {
    fn operand(&self, index: usize, device: &Device) -> Result<Placed> {
        let dims = [
            self.batch,
            self.heads[index.min(1)],
            self.tokens,
            self.rotary.channels.head_dim,
        ];
        let Placed { buffer, view } =
            self.memory[index].place(&dims, self.dtype, index as u64, device)?;
        let view = self.swap_layout(&view)?;
        Ok(Placed { buffer, view })
    }

    /// Between the case's layout and heads first, in either direction.
    fn swap_layout(&self, tensor: &Tensor) -> Result<Tensor> {
        match self.rotary.layout {
            HeadLayout::HeadsFirst => Ok(tensor.clone()),
            HeadLayout::TokensFirst => tensor.transpose(1, 2),
        }
    }

    fn table(&self) -> Result<Tensor> {
        let rows = match self.rotary.window {
            Window::Tokens { first, count } => first + count,
            Window::Broadcast => 1,
        };
        noise(
            &[2, self.table_batch, rows, self.rotary.channels.pairs],
            table_dtype(self.dtype),
            9,
        )
    }

    /// Checks one result: rounded once from the reference, and exact where nothing rotates.
    fn check_against_reference(&self, back_end: &BackEnd, x: &Tensor, got: &Tensor) -> Result<()> {
        let x = self.swap_layout(&x.to_device(&Device::Cpu)?)?;
        let wanted = values(&reference::rotate(&self.rotary, &self.table()?, &x)?)?;
        let got = values(&self.swap_layout(got)?)?;
        let (rounding, arithmetic) = match self.dtype {
            DType::BF16 => (2f64.powi(-8), 4e-7),
            DType::F16 => (2f64.powi(-11), 4e-7),
            DType::F32 => (0.0, 4e-7),
            _ => (0.0, 1e-15),
        };
        let Channels {
            head_dim,
            start,
            pairs,
            ..
        } = self.rotary.channels;
        assert_eq!(got.len(), wanted.len());
        for (i, (got, wanted)) in got.into_iter().zip(wanted).enumerate() {
            let rotates = (start..start + 2 * pairs).contains(&(i % head_dim));
            let allowed = if rotates {
                rounding * wanted.abs() + arithmetic
            } else {
                0.0
            };
            assert!(
                (got - wanted).abs() <= allowed,
                "{back_end:?} differs from the reference at {i}: {got} for {wanted}"
            );
        }
        Ok(())
    }

    /// Checks that a buffer holds `wanted` in its view, and what it began with everywhere else.
    fn check_written(&self, index: usize, written: &Placed, wanted: &Tensor) -> Result<()> {
        let mut expected = bits(&self.operand(index, &Device::Cpu)?.buffer)?;
        for (at, value) in written.view.strided_index().zip(bits(wanted)?) {
            expected[at] = value;
        }
        assert!(
            bits(&written.buffer)? == expected,
            "operand {index} was written wrongly"
        );
        Ok(())
    }

    fn run(&self) -> Result<()> {
        let mut first_on_cpu = None;
        for back_end in ALL.iter().filter(|back_end| back_end.supports(self.dtype)) {
            let device = back_end.device();
            let (rotary, table) = (&self.rotary, self.table()?.to_device(device)?);
            let [q, k, slot] = [0, 1, 2].map(|index| self.operand(index, device).unwrap());
            let job = |src, dst| Job {
                dst,
                ..Job::rotated("x", src)
            };

            let [new_q, new_k] =
                back_end.rotate(rotary, &table, [job(&q.view, None), job(&k.view, None)])?;
            assert!(new_q.is_contiguous() && new_k.is_contiguous());
            let results = (bits(&new_q)?, bits(&new_k)?);
            match &first_on_cpu {
                Some(first) if matches!(back_end, BackEnd::Cpu(_)) => {
                    assert!(
                        *first == results,
                        "{back_end:?} differs from the first level"
                    )
                }
                _ => {
                    self.check_against_reference(back_end, &q.view, &new_q)?;
                    self.check_against_reference(back_end, &k.view, &new_k)?;
                }
            }

            let jobs = [job(&q.view, None), job(&k.view, Some(&slot.view))];
            let [q_again, _] = back_end.rotate(rotary, &table, jobs)?;
            assert!(bits(&q_again)? == results.0);
            self.check_written(2, &slot, &new_k)?;
            let [k_alone] = back_end.rotate(rotary, &table, [job(&k.view, None)])?;
            assert!(bits(&k_alone)? == results.1);

            // This also shows that the calls above left q and k as they were.
            back_end.rotate(
                rotary,
                &table,
                [job(&q.view, Some(&q.view)), job(&k.view, Some(&k.view))],
            )?;
            self.check_written(0, &q, &new_q)?;
            self.check_written(1, &k, &new_k)?;
            first_on_cpu.get_or_insert(results);
        }
        Ok(())
    }
}

proptest! {
    #![proptest_config(cases(200))]

    #[test]
    fn new_in_place_and_into_agree_with_the_reference(case in case()) {
        case.run().unwrap();
    }
}

/// As a projection leaves q and k, and as a KV cache takes k.
fn model_case(
    dtype: DType,
    head_dim: usize,
    pairs: usize,
    block_pairs: usize,
    tokens: usize,
) -> Case {
    let memory = |order: [usize; 4], margins: [usize; 4]| Memory {
        order: order.to_vec(),
        margins: margins.to_vec(),
    };
    let projected = memory([0, 2, 1, 3], [0; 4]);
    Case {
        dtype,
        rotary: Rotary {
            channels: Channels {
                head_dim,
                start: 0,
                pairs,
                block_pairs,
            },
            layout: HeadLayout::HeadsFirst,
            window: Window::Tokens {
                first: 2,
                count: tokens,
            },
            cos_scale: 1.0,
            sin_scale: 1.0,
        },
        batch: 2,
        heads: [3, 1],
        tokens,
        table_batch: 2,
        memory: [
            projected.clone(),
            projected,
            memory([0, 1, 2, 3], [0, 0, 5, 0]),
        ],
    }
}

#[test]
fn head_shapes_of_real_models() -> Result<()> {
    let shapes = [
        ("Llama 3", 128, 64, 64),
        ("SmolLM2", 64, 32, 32),
        ("Gemma", 256, 128, 128),
        ("Phi-3", 96, 48, 48),
        ("Qwen2-VL vision", 80, 40, 40),
        ("Gemma 4 vision", 64, 32, 16),
        ("GPT-NeoX", 96, 12, 12),
        ("GPT-J", 256, 32, 1),
        ("Llama 4", 128, 64, 1),
        ("DeepSeek", 64, 32, 1),
    ];
    for (model, head_dim, pairs, block_pairs) in shapes {
        println!("{model}");
        for dtype in DTYPES {
            model_case(dtype, head_dim, pairs, block_pairs, 3).run()?;
        }
    }
    Ok(())
}

#[test]
fn more_heads_and_tokens_than_one_tile_holds() -> Result<()> {
    let mut case = Case {
        heads: [35, 9],
        ..model_case(DType::BF16, 8, 3, 3, 11)
    };
    case.run()?;
    case.rotary.layout = HeadLayout::TokensFirst;
    case.run()
}

#[test]
fn inputs_large_enough_for_threads() -> Result<()> {
    let tokens = crate::ops::cpu::PARALLEL_BYTES / (2 * 4 * 128 * 4) + 3;
    model_case(DType::F32, 128, 64, 64, tokens).run()
}

/// Every 16-bit value, times factors that land on ties, in the subnormals and past the largest.
#[test]
fn sixteen_bit_results_round_to_nearest_even() -> Result<()> {
    let shape = (1, 1024, 1, 64);
    let every_bf16 = Tensor::from_iter((0..=u16::MAX).map(half::bf16::from_bits), &Device::Cpu)?;
    let every_f16 = Tensor::from_iter((0..=u16::MAX).map(half::f16::from_bits), &Device::Cpu)?;
    for (x, block_pairs) in [
        (&every_bf16, 1),
        (&every_bf16, 32),
        (&every_f16, 1),
        (&every_f16, 32),
    ] {
        let x = x.reshape(shape)?;
        let mut rotary = model_case(x.dtype(), 64, 32, block_pairs, 1).rotary;
        rotary.window = Window::Broadcast;
        let table = Tensor::new(&[[[[1.5f32; 32]]], [[[0.0; 32]]]], &Device::Cpu)?;
        let exact = reference::rotate(&rotary, &table, &x)?;
        let wanted = values(&exact.to_dtype(DType::F32)?.to_dtype(x.dtype())?)?;
        // Apple's GPUs may flush subnormal f32.
        for back_end in ALL.iter().filter(|back_end| !back_end.device().is_metal()) {
            let (x, table) = (
                x.to_device(back_end.device())?,
                table.to_device(back_end.device())?,
            );
            let [got] = back_end.rotate(&rotary, &table, [Job::rotated("x", &x)])?;
            for (got, wanted) in values(&got)?.into_iter().zip(&wanted) {
                let same = got == *wanted || (got.is_nan() && wanted.is_nan());
                assert!(
                    same,
                    "{back_end:?} gives {got} for {wanted} in {:?}",
                    x.dtype()
                );
            }
        }
    }
    Ok(())
}
