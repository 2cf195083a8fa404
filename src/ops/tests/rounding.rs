//! Destinations of another dtype, at every value and every tie of each narrow type.

use candle_core::{DType, Device, Result, Tensor};
use half::{bf16, f16};

use super::back_ends::{ALL, BackEnd};
use super::samples::{DTYPES, values};
use crate::HeadLayout;
use crate::ops::{Channels, Job, Rotary, Window, reference, table_dtype};

const CPU: &Device = &Device::Cpu;
const FP8: DType = DType::F8E4M3;

/// Its heads are whole vectors and a remainder, and some of their channels do not rotate.
const TURN: Rotary = Rotary {
    channels: Channels {
        head_dim: 70,
        start: 0,
        pairs: 32,
        block_pairs: 32,
    },
    layout: HeadLayout::HeadsFirst,
    window: Window::Broadcast,
    cos_scale: 1.0,
    sin_scale: 1.0,
};

/// The values of a narrow type from zero to the largest, in the order of their bits.
fn magnitudes(dtype: DType) -> Vec<f64> {
    let f8e4m3 = |code: u16| match (i32::from(code / 8), f64::from(code % 8) / 8.0) {
        (0, fraction) => fraction * 2f64.powi(-6),
        (exponent, fraction) => (1.0 + fraction) * 2f64.powi(exponent - 7),
    };
    match dtype {
        FP8 => (0..0x7f).map(f8e4m3).collect(),
        DType::F16 => (0..0x7c00)
            .map(|code| f16::from_bits(code).into())
            .collect(),
        DType::BF16 => (0..0x7f80)
            .map(|code| bf16::from_bits(code).into())
            .collect(),
        _ => panic!("{dtype:?} has too many values to list"),
    }
}

/// Each value of `narrow`, each tie, and the two neighbours of each tie in `wide`, times `scale`.
fn around_ties(narrow: DType, wide: DType, scale: f32) -> Result<Tensor> {
    let mut magnitudes = magnitudes(narrow);
    let [.., below, largest] = magnitudes[..] else {
        unreachable!()
    };
    magnitudes.push(2.0 * largest - below);
    let mut all = vec![1e-300, 1e30, 1e300, f64::INFINITY];
    for two in magnitudes.windows(2) {
        let [value, tie] = [two[0], two[0].midpoint(two[1])].map(|x| x * f64::from(scale));
        let [down, up] = match wide {
            DType::F32 => [(tie as f32).next_down(), (tie as f32).next_up()].map(f64::from),
            _ => [tie.next_down(), tie.next_up()],
        };
        all.extend([value, down, tie, up]);
    }
    // Rounded with no care, the first would carry into the sign and the second become infinite.
    all.extend([0x7fff_ffff_ffff_ffff, 0x7ff0_0000_2000_0000].map(f64::from_bits));
    Tensor::from_iter(all.into_iter().flat_map(|x| [x, -x]), CPU)?.to_dtype(wide)
}

fn every_value(dtype: DType) -> Result<Tensor> {
    match dtype {
        DType::BF16 => Tensor::from_iter((0..=u16::MAX).map(bf16::from_bits), CPU),
        DType::F16 => Tensor::from_iter((0..=u16::MAX).map(f16::from_bits), CPU),
        _ => panic!("{dtype:?} does not have 16 bits"),
    }
}

/// Stores `x` in a tensor of `dtype`, and checks the bits. With `rotates`, it rotates by no angle.
fn check(x: &Tensor, rotates: bool, dtype: DType, scale: Option<f32>) -> Result<()> {
    let Channels {
        head_dim, pairs, ..
    } = TURN.channels;
    let padding = x.elem_count().next_multiple_of(head_dim) - x.elem_count();
    let x = x
        .pad_with_zeros(0, 0, padding)?
        .reshape((1, 1, (), head_dim))?;
    let table = Tensor::new(&[[[[1f32]]], [[[0.0]]]], CPU)?.repeat((1, 1, 1, pairs))?;
    let table = table.to_dtype(table_dtype(x.dtype()))?;
    let exact = match rotates {
        true => values(&reference::rotate(&TURN, &table, &x)?)?,
        false => values(&x)?,
    };
    let stored = |&value| reference::stored(value, x.dtype(), dtype, scale);
    let wanted: Vec<_> = exact.iter().map(stored).collect();

    let supports = |back_end: &&BackEnd| back_end.converts(x.dtype(), dtype);
    for back_end in ALL.iter().filter(supports) {
        let device = back_end.device();
        let dst = Tensor::ones(x.shape(), dtype, CPU)?.to_device(device)?;
        let x = x.to_device(device)?;
        let job = Job {
            rotates,
            scale,
            ..Job::rotated("x", &x).to(&dst)
        };
        back_end.rotate(&TURN, &table.to_device(device)?, [job])?;
        for ((got, wanted), exact) in values(&dst)?.into_iter().zip(&wanted).zip(&exact) {
            let is_same = got.to_bits() == wanted.to_bits() || (got.is_nan() && wanted.is_nan());
            // Apple's GPUs may flush subnormal f32.
            let may_flush = device.is_metal() && exact.abs() < f32::MIN_POSITIVE.into();
            assert!(
                is_same || (may_flush && got == 0.0),
                "{back_end:?} differs from the reference: {:?} {exact:e} over {scale:?} is \
                 {got:e} in {dtype:?}, for {wanted:e}",
                x.dtype()
            );
        }
    }
    Ok(())
}

#[test]
fn the_reference_takes_the_nearest_value_and_at_a_tie_the_even_one() {
    for dtype in [FP8, DType::F16, DType::BF16] {
        let stored = |x| reference::stored(x, DType::F64, dtype, (dtype == FP8).then_some(1.0));
        let magnitudes = magnitudes(dtype);
        for (code, two) in magnitudes.windows(2).enumerate() {
            let tie = two[0].midpoint(two[1]);
            assert_eq!(
                [two[0], tie.next_down(), tie, tie.next_up(), -two[1]].map(stored),
                [two[0], two[0], two[code % 2], two[1], -two[1]]
            );
        }
        let beyond = if dtype == FP8 { 448.0 } else { f64::INFINITY };
        assert_eq!([1e300, f64::NEG_INFINITY].map(stored), [beyond, -beyond]);
        assert!(stored(f64::NAN).is_nan());
    }
}

#[test]
fn every_fp8_value_and_tie_is_rounded_once() -> Result<()> {
    // Multiplying by the reciprocal of any but the first two would miss some ties.
    for scale in [1.0, 0.125, 0.3, 7.0, 1e-20] {
        for (wide, rotates) in [DType::F32, DType::F64]
            .into_iter()
            .flat_map(|d| [(d, false), (d, true)])
        {
            check(&around_ties(FP8, wide, scale)?, rotates, FP8, Some(scale))?;
        }
    }
    Ok(())
}

#[test]
fn every_sixteen_bit_value_and_tie_is_rounded_once() -> Result<()> {
    for narrow in [DType::F16, DType::BF16] {
        for wide in [DType::F32, DType::F64] {
            check(&around_ties(narrow, wide, 1.0)?, false, narrow, None)?;
        }
    }
    Ok(())
}

#[test]
fn every_sixteen_bit_value_goes_into_every_other_dtype() -> Result<()> {
    for source in [DType::F16, DType::BF16] {
        let x = every_value(source)?;
        for dtype in DTYPES.into_iter().filter(|&dtype| dtype != source) {
            check(&x, false, dtype, None)?;
        }
        check(&x, false, FP8, Some(0.3))?;
    }
    Ok(())
}
