//! Tables from every back end against f64 trigonometry.

use candle_core::{DType, Device, Result, Tensor};
use proptest::prelude::*;

use super::back_ends::ALL;
use super::cases;
use crate::ops::{Angles, PositionIds};

/// Checks a table whose token at `(axis, row)` is at `position(axis, row)`.
fn check(
    radians: &[f64],
    axes: &[usize],
    ids: impl Fn(&Device) -> Result<PositionIds>,
    position: impl Fn(usize, usize) -> f64,
) -> Result<()> {
    let angles = Angles::new(radians, axes);
    for (dtype, allowed) in [(DType::F32, 2e-7), (DType::F64, 1e-15)] {
        for back_end in ALL.iter().filter(|back_end| back_end.supports(dtype)) {
            let table = back_end.table(&angles, &ids(back_end.device())?, dtype)?;
            let table = table.to_device(&Device::Cpu)?.to_dtype(DType::F64)?;
            let table = table.flatten(1, 2)?.to_vec3::<f64>()?;
            assert!(!table[0].is_empty());
            for (row, (cos, sin)) in table[0].iter().zip(&table[1]).enumerate() {
                for (pair, (radians, &axis)) in radians.iter().zip(axes).enumerate() {
                    let angle = position(axis, row) * radians;
                    let error = (cos[pair] - angle.cos()).hypot(sin[pair] - angle.sin());
                    assert!(
                        error <= allowed,
                        "{back_end:?} is off by {error:e} at angle {angle}"
                    );
                }
            }
        }
    }
    Ok(())
}

fn geometric(pairs: usize) -> Vec<f64> {
    (0..pairs)
        .map(|pair| 5e5f64.powf(-(pair as f64) / pairs as f64))
        .collect()
}

proptest! {
    #![proptest_config(cases(40))]

    #[test]
    fn ranges_are_exact(start in -(1i64 << 24)..1 << 24, tokens in 1..20usize, pairs in 1..300usize) {
        let ids = |_: &Device| Ok(PositionIds::Range { start, tokens });
        check(&geometric(pairs), &vec![0; pairs], ids, |_, row| start as f64 + row as f64).unwrap();
    }

    #[test]
    fn offsets_count_up_in_each_row(offsets in prop::collection::vec(0i64..1 << 24, 1..4), tokens in 1..5usize) {
        let ids = |device: &Device| Ok(PositionIds::Offsets { offsets: Tensor::new(&offsets[..], device)?, tokens });
        let position = |_, row: usize| (offsets[row / tokens] as usize + row % tokens) as f64;
        check(&geometric(8), &[0; 8], ids, position).unwrap();
    }

    #[test]
    fn each_pair_follows_its_axis(
        values in prop::collection::vec(-(1i64 << 24)..1 << 24, 3 * 2 * 6),
        axes in prop::collection::vec(0..3usize, 1..150),
        dtype in prop::sample::select(&[DType::U32, DType::I32, DType::I64][..]),
    ) {
        let unsigned = dtype == DType::U32;
        let values: Vec<_> = values.iter().map(|&id| if unsigned { id.abs() } else { id }).collect();
        // Stored as [tokens, batch, axes], behind a token that is not used.
        let ids = |device: &Device| {
            let stored = Tensor::from_slice(&values, (6, 2, 3), &Device::Cpu)?;
            let stored = stored.to_dtype(dtype)?;
            Ok(PositionIds::Tensor(stored.to_device(device)?.narrow(0, 1, 5)?.permute((2, 1, 0))?))
        };
        let position = |axis, row: usize| values[(row % 5 + 1) * 6 + row / 5 * 3 + axis] as f64;
        check(&geometric(axes.len()), &axes, ids, position).unwrap();
    }

    #[test]
    fn fractional_ids_are_exact(
        values in prop::collection::vec(prop_oneof![-1f32..1.0, -1e-3f32..1e-3, -1e5f32..1e5], 1..30),
    ) {
        let radians = [std::f64::consts::TAU, 20.0, 1.0, -0.3, 1e-4, 0.0];
        let ids = |device: &Device| Ok(PositionIds::Tensor(Tensor::new(&values[..], device)?));
        check(&radians, &[0; 6], ids, |_, row| values[row].into()).unwrap();
    }
}

#[test]
fn tables_large_enough_for_threads() -> Result<()> {
    let tokens = crate::ops::cpu::PARALLEL_BYTES / (2 * 64 * 4) + 3;
    let start = (1 << 24) - tokens as i64;
    let ids = |_: &Device| Ok(PositionIds::Range { start, tokens });
    check(&geometric(64), &[0; 64], ids, |_, row| {
        start as f64 + row as f64
    })
}

#[test]
fn each_segment_has_its_own_frequencies_and_scale() -> Result<()> {
    // More pairs than one launch takes, and segments that end inside a row, with one and after two.
    let (pairs, tokens) = (130, 3);
    let segments = [
        (2, 1.0, 1.0),
        (4, 0.5, 1.25),
        (7, 0.25, 1.0),
        (2, 0.125, 0.75),
    ];
    let radians = |slowing: f64| Vec::from_iter(geometric(pairs).iter().map(|x| x * slowing));
    let parts = segments.map(|(_, slowing, _)| Angles::new(&radians(slowing), &vec![0; pairs]));
    let mixed = std::iter::zip(segments, &parts).map(|(x, angles)| (x.0, angles, x.2));
    let angles = parts[0].mixed(mixed);
    let rows = segments.iter().flat_map(|segment| vec![segment; segment.0]);
    let wanted = rows.enumerate().flat_map(|(row, &(_, slowing, scale))| {
        let position = (100 * (row / tokens) + row % tokens) as f64;
        (radians(slowing).into_iter()).map(move |radians| (scale, (position * radians).sin_cos()))
    });
    let wanted = Vec::from_iter(wanted);
    for (dtype, allowed) in [(DType::F32, 3e-7), (DType::F64, 1e-15)] {
        for back_end in ALL.iter().filter(|back_end| back_end.supports(dtype)) {
            let offsets = Tensor::new(&[0i64, 100, 200, 300, 400], back_end.device())?;
            let table =
                back_end.table(&angles, &PositionIds::Offsets { offsets, tokens }, dtype)?;
            let table = table.to_device(&Device::Cpu)?.to_dtype(DType::F64)?;
            let table = table.flatten_from(1)?.to_vec2::<f64>()?;
            for (index, (scale, (sin, cos))) in wanted.iter().enumerate() {
                let error = (table[0][index] - scale * cos).hypot(table[1][index] - scale * sin);
                assert!(
                    error <= allowed,
                    "{back_end:?} is off by {error:e} at {index}"
                );
            }
        }
    }
    Ok(())
}
