//! Keys that are rotated where they lie, and slots that come from the host.

use candle_core::{IndexOp, Var};
use candle_rope::{Destination, HeadLayout, Operand, SlotMapping};

use super::*;

const SLOTS: [i64; 6] = [9, 10, -1, 0, 7, 3];

/// Three blocks of four places and two heads, on the CPU.
fn pages(dtype: DType) -> Result<Tensor> {
    noise(&[3, 4, 2, HEAD_DIM], 1, CPU)?.to_dtype(dtype)
}

/// The same values, stored as vLLM packs keys.
fn packed(pages: &Tensor, device: &Device) -> Result<Tensor> {
    let x = 16 / pages.dtype().size_in_bytes();
    let stored = pages.reshape((3, 4, 2, (), x))?.permute((0, 2, 3, 1, 4))?;
    (stored.force_contiguous()?.to_device(device)?).permute((0, 3, 1, 2, 4))
}

/// Each slot's values, from a cache of any dtype.
fn by_slot(cache: &Tensor) -> Result<Tensor> {
    let floats = cache.to_device(CPU)?.to_dtype(DType::F32)?;
    floats.reshape((12, 2, HEAD_DIM))?.force_contiguous()
}

#[test]
fn keys_moved_by_slots_are_those_written_at_their_new_positions() -> Result<()> {
    let k = noise(&[2, 3, 2, HEAD_DIM], 2, CPU)?.transpose(1, 2)?;
    // Three roundings at most, each by half a step of values below 2.
    let dtypes = [
        (DType::F32, 1e-6),
        (DType::BF16, 0.015),
        (DType::F8E4M3, 0.22),
    ];
    for (device, (dtype, error)) in DEVICES.iter().flat_map(|d| dtypes.map(|x| (d, x))) {
        let (rope, k) = (embedding(YARN, device)?, k.to_device(device)?);
        let mapping = SlotMapping::new(&SLOTS, device)?;
        let tensor = Tensor::from_slice(&SLOTS, (2, 3), device)?;
        let ids = |ids: [i64; 6]| Tensor::from_slice(&ids, (2, 3), device);
        let old = ids([50, 51, 52, 70, 71, 72])?;
        for (shift, new) in [
            (rope.shift(-40)?, ids([10, 11, 12, 30, 31, 32])?),
            (
                rope.shift(&ids([-50, 0, 1, 9, -70, 100])?)?,
                ids([0, 51, 53, 79, 1, 172])?,
            ),
        ] {
            for from_host in [true, false] {
                let (cache, wanted) = (
                    packed(&pages(dtype)?, device)?,
                    packed(&pages(dtype)?, device)?,
                );
                let slots = |cache| {
                    let slots = match from_host {
                        true => Destination::mapped(cache, &mapping),
                        false => Destination::paged(cache, &tensor),
                    };
                    match dtype {
                        DType::F8E4M3 => slots.with_scale(1.0),
                        _ => slots,
                    }
                };
                rope.at(&old)?
                    .run([Operand::rotated(&k).to(slots(&cache))])?;
                rope.at(&new)?
                    .run([Operand::rotated(&k).to(slots(&wanted))])?;
                assert!(distance(&by_slot(&cache)?, &by_slot(&wanted)?) > 1.0);
                shift.apply_in_cache(slots(&cache))?;
                assert!(
                    distance(&by_slot(&cache)?, &by_slot(&wanted)?) < error,
                    "{dtype:?}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn a_move_from_an_offset_takes_its_positions_or_else_the_rest_of_the_cache() -> Result<()> {
    for device in &*DEVICES {
        let rope = embedding(DEFAULT, device)?;
        for (rotation, tokens) in [
            (rope.shift(-3)?, 5),
            (rope.at(7..9)?, 2),
            (rope.at(7..8)?, 1),
        ] {
            let cache = || noise(&[1, 8, 2, HEAD_DIM], 1, device)?.transpose(1, 2);
            let (got, wanted) = (cache()?, cache()?);
            rotation.apply_in_cache(Destination::at(&got, 3))?;
            rotation.apply_one_in_place(&wanted.narrow(2, 3, tokens)?)?;
            assert_eq!(distance(&got, &wanted), 0.0);
        }
    }
    Ok(())
}

#[test]
fn channels_that_are_not_rotated_keep_a_nan_s_bits() -> Result<()> {
    let partial = r#""rope_type": "default", "partial_rotary_factor": 0.5"#;
    let nan = half::bf16::from_bits(0x7f81);
    for device in &*DEVICES {
        let cache = packed(&Tensor::full(nan, (3, 4, 2, HEAD_DIM), CPU)?, device)?;
        let slots = SlotMapping::new(&SLOTS, device)?;
        (embedding(partial, device)?.shift(5)?)
            .apply_in_cache(Destination::mapped(&cache, &slots))?;
        let rest = cache.to_device(CPU)?.i((.., .., .., 1))?.flatten_all()?;
        assert!(
            rest.to_vec1::<half::bf16>()?
                .iter()
                .all(|x| x.to_bits() == nan.to_bits())
        );
    }
    Ok(())
}

#[test]
fn slots_from_the_host_are_checked_on_every_device() -> Result<()> {
    for device in &*DEVICES {
        for (slots, repeated) in [(&[3, -1, -1, 3][..], "got 3"), (&[4, 5, 6, 0, 5], "got 5")] {
            assert_refused(
                SlotMapping::new(slots, device),
                &["slot of its own", repeated],
            );
        }
        let shift = embedding(DEFAULT, device)?
            .shift(1)?
            .with_layout(HeadLayout::TokensFirst);
        let cache = pages(DType::F32)?.to_device(device)?;
        let k = noise(&[2, 2, HEAD_DIM], 2, device)?;
        let past = SlotMapping::new(&[12, 0], device)?;
        let past = Destination::mapped(&cache, &past);
        assert_refused(
            shift.run([Operand::rotated(&k).to(past)]),
            &["below 12", "got 12"],
        );
        assert_refused(shift.apply_in_cache(past), &["below 12", "got 12"]);
        for idle in [&[][..], &[-1, -1]] {
            shift.apply_in_cache(Destination::mapped(
                &cache,
                &SlotMapping::new(idle, device)?,
            ))?;
        }
        if !device.is_cpu() {
            let on_host = Tensor::new(&[1i64, 0], CPU)?;
            assert_refused(
                shift.apply_in_cache(Destination::paged(&cache, &on_host)),
                &["SlotMapping"],
            );
        }
        assert_eq!(distance(&cache, &pages(DType::F32)?), 0.0);
    }
    Ok(())
}

#[test]
fn a_bad_move_is_refused_and_changes_nothing() -> Result<()> {
    let (rope, cache) = (embedding(DEFAULT, CPU)?, pages(DType::F32)?);
    let (shift, good) = (rope.shift(1)?, Tensor::new(&SLOTS, CPU)?);
    for (slots, mentions) in [
        (Tensor::new(&[0u32, 12], CPU)?, ["below 12", "got 12"]),
        (
            Tensor::new(&[5i32, 2, 5], CPU)?,
            ["slot of its own", "got 5"],
        ),
        (good.to_dtype(DType::F32)?, ["u32, i32 or i64", "F32"]),
        (good.reshape((1, 2, 3))?, ["[batch, tokens]", "[1, 2, 3]"]),
        (
            good.i(2..3)?.broadcast_as(1 << 40)?,
            ["at most 67108864 slots", "1099511627776"],
        ),
    ] {
        assert_refused(
            shift.apply_in_cache(Destination::paged(&cache, &slots)),
            &mentions,
        );
    }
    for (cache, mentions) in [
        (cache.flatten_to(1)?, ["[blocks, block_size", "[12, 2, 16]"]),
        (cache.narrow(3, 0, 8)?, ["head_dim = 16", "[3, 4, 2, 8]"]),
        (
            cache.i(..1)?.broadcast_as(cache.shape())?,
            ["overlap", "itself"],
        ),
        (cache.to_dtype(DType::F8E4M3)?, ["F8E4M3", "with_scale"]),
        (cache.to_dtype(DType::U8)?, ["must be f32", "U8"]),
        (Var::from_tensor(&cache)?.into_inner(), ["gradient", "Var"]),
    ] {
        assert_refused(
            shift.apply_in_cache(Destination::paged(&cache, &good)),
            &mentions,
        );
    }
    let keys = Destination::paged(&cache, &good);
    assert_refused(
        shift.apply_in_cache(keys.with_scale(2.0)),
        &["only an F8E4M3"],
    );
    assert_refused(
        rope.at(0..3)?.apply_in_cache(keys),
        &["one position for each slot", "[6]"],
    );
    assert_refused(
        shift.apply_in_cache(Destination::at(&cache, 3)),
        &["must fit", "offset 3"],
    );
    assert_eq!(distance(&cache, &pages(DType::F32)?), 0.0);
    Ok(())
}

#[test]
fn packed_keys_without_their_permute_are_refused() -> Result<()> {
    // The block size equals `head_dim / x`, so the stored shape also reads as a paged cache.
    let (shift, slots) = (
        embedding(DEFAULT, CPU)?.shift(9)?,
        SlotMapping::new(&[5], CPU)?,
    );
    let stored = packed(&pages(DType::F32)?, CPU)?.permute((0, 2, 3, 1, 4))?;
    let advice = ["permute((0, 3, 1, 2, 4))", "flatten_from(3)"];
    assert_refused(
        shift.apply_in_cache(Destination::mapped(&stored, &slots)),
        &advice,
    );

    let (permuted, plain) = (stored.permute((0, 3, 1, 2, 4))?, pages(DType::F32)?);
    shift.apply_in_cache(Destination::mapped(&permuted, &slots))?;
    shift.apply_in_cache(Destination::mapped(&plain, &slots))?;
    assert_eq!(distance(&by_slot(&permuted)?, &by_slot(&plain)?), 0.0);

    let before = values(&stored);
    shift.apply_in_cache(Destination::mapped(&stored.flatten_from(3)?, &slots))?;
    assert_ne!(values(&stored), before);
    Ok(())
}
