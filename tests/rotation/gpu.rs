//! What differs on a GPU, where slots are never read back and memory is not the host's.

use candle_rope::{Destination, HeadLayout, HeadNorm, KernelPath, Operand, Positions};

use super::*;

#[test]
fn a_slot_outside_the_cache_skips_its_token() -> Result<()> {
    let device = &DEVICES[1];
    let rope = embedding(YARN, device)?.with_layout(HeadLayout::TokensFirst);
    let rotation = rope.at(5..11)?;
    let norm = HeadNorm::rms(&noise(&[HEAD_DIM], 1, device)?, 1e-6)?;
    let k = noise(&[6, 3, HEAD_DIM], 2, device)?;
    let operand = || Operand::rotated(&k).with_norm(&norm);
    let [rotated] = rotation.run([operand()])?;
    let rotated = rotated.to_device(CPU)?;

    // Only tokens 1 and 4 have a place. Cut to 32 bits, two of the others would be in range.
    for slots in [
        Tensor::new(&[8, 7, u32::MAX, 9, 2, 1 << 31], device)?,
        Tensor::new(&[8, 7, -1, i32::MAX, 2, i32::MIN], device)?,
        Tensor::new(&[8, 7, (1 << 32) + 1, i64::MAX, 2, i64::MIN], device)?,
    ] {
        // The cache is the middle two of four blocks, so that a write beside it shows.
        let memory = noise(&[4, 4, 3, HEAD_DIM], 3, device)?;
        let wanted = memory.to_device(CPU)?.flatten_to(1)?;
        for (token, slot) in [(1, 7), (4, 2)] {
            wanted.slice_set(&rotated.narrow(0, token, 1)?, 0, 4 + slot)?;
        }
        let (cache, no_blocks) = (memory.narrow(0, 1, 2)?, memory.narrow(0, 0, 0)?);
        for cache in [cache, no_blocks] {
            rotation.run([operand().to(Destination::paged(&cache, &slots))])?;
        }
        let difference = distance(&memory.flatten_to(1)?, &wanted);
        assert_eq!(difference, 0.0, "a bad slot was not skipped");
    }
    Ok(())
}

#[test]
fn the_kernels_are_in_use() -> Result<()> {
    let device = &DEVICES[1];
    let x = noise(&[1, 2, 1, HEAD_DIM], 1, device)?;
    embedding(DEFAULT, device)?.apply(&x, &x, 3)?;
    assert_eq!(KernelPath::of(device)?, KernelPath::Fused);
    Ok(())
}

/// Only calls that need none of Candle's own kernels, so that this runs on a mock.
#[test]
#[ignore = "needs a compiler that rejects the source with the words of ROPE_REJECTION"]
fn a_rejected_source_takes_the_portable_path_and_says_why() -> Result<()> {
    let (device, words) = (&DEVICES[1], std::env::var("ROPE_REJECTION").unwrap());
    let KernelPath::Portable { reason, .. } = KernelPath::of(device)? else {
        panic!("the source was not rejected")
    };
    assert!(reason.contains(&words), "{reason}");

    let rope = embedding(YARN, device)?;
    let (rotation, x) = (rope.at(3..4)?, noise(&[1, 1, 1, HEAD_DIM], 1, device)?);
    let [copy] = rotation.run([Operand::copied(&x)])?;
    assert_eq!(values(&copy), values(&x));

    let other = noise(x.dims(), 2, device)?;
    let before = values(&other);
    let fp8 = Tensor::zeros(x.shape(), DType::F8E4M3, CPU)?.to_device(device)?;
    let outcome = rotation.run([
        Operand::copied(&x).to(Destination::view(&other)),
        Operand::rotated(&x).to(Destination::view(&fp8).with_scale(1.0)),
    ]);
    assert_refused(outcome, &["portable path", "F32 to F8E4M3", &words]);
    assert_eq!(values(&other), before);
    Ok(())
}

/// Whichever thread first brings f64 makes that table, on a stream of its own.
#[test]
#[cfg(feature = "cuda")]
fn the_f64_table_is_finished_before_another_thread_reads_it() -> Result<()> {
    let device = &DEVICES[1];
    let rotation = embedding(DEFAULT, device)?.at(3..7)?;
    let x = noise(&[1, 2, 4, HEAD_DIM], 1, CPU)?.to_dtype(DType::F64)?;
    let wanted = embedding(DEFAULT, CPU)?.at(3..7)?.apply_one(&x)?;
    let rotate = || rotation.apply_one(&x.to_device(device)?);
    let first = rotate()?;
    let second = std::thread::scope(|scope| scope.spawn(|| rotate()?.to_device(CPU)).join());
    assert!(distance(&second.unwrap()?, &wanted) < 1e-14);
    assert!(distance(&first, &wanted) < 1e-14);
    Ok(())
}

#[test]
fn no_tokens_ask_for_no_empty_buffer() -> Result<()> {
    let device = &DEVICES[1];
    let rope = embedding(DEFAULT, device)?;
    let no_ids = Tensor::zeros(0, DType::U32, CPU)?;
    let x = noise(&[1, 2, 1, HEAD_DIM], 1, device)?;
    for (positions, x) in [
        (Positions::per_row(&[], 1), x.narrow(0, 0, 0)?),
        (Positions::from(&no_ids), x.narrow(2, 0, 0)?),
        (Positions::from(300..300), x.narrow(2, 0, 0)?),
    ] {
        assert_eq!(rope.at(positions)?.apply_one(&x)?.dims(), x.dims());
    }
    Ok(())
}

#[test]
fn more_batch_rows_than_a_grid_has() -> Result<()> {
    let offsets = Vec::from_iter(0..65537);
    let rotated = |device: &Device| {
        let rotation = embedding(DEFAULT, device)?.at(Positions::per_row(&offsets, 1))?;
        let x = noise(&[1, 1, 1, HEAD_DIM], 1, device)?;
        rotation.apply_one(&x.broadcast_as((offsets.len(), 1, 1, HEAD_DIM))?)
    };
    assert!(distance(&rotated(&DEVICES[1])?, &rotated(CPU)?) < 1e-6);
    Ok(())
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "takes 9 GiB, which Candle would round up to 16 on Metal"]
fn channels_more_than_two_to_the_32_elements_apart() -> Result<()> {
    let device = &DEVICES[1];
    let rotation = embedding(DEFAULT, device)?.at(3..4)?;
    let x = (noise(&[1, 1, 1, HEAD_DIM], 1, CPU)?.to_dtype(DType::BF16)?).to_device(device)?;
    let memory = Tensor::zeros((1, 1, HEAD_DIM, (1 << 32) / 15 + 1), DType::BF16, device)?;
    let spread = memory.narrow(3, 0, 1)?.transpose(2, 3)?;
    rotation.apply_one_into(&x, &spread)?;

    let [gathered] = rotation.run([Operand::copied(&spread)])?;
    let wanted = values(&rotation.apply_one(&x)?);
    assert_eq!(values(&gathered), wanted);
    // Cut to 32 bits, the index of the last channel would be under 16 in both calls.
    let [start] = rotation.run([Operand::copied(&memory.narrow(2, 0, 1)?.narrow(3, 1, 16)?)])?;
    assert_eq!(values(&start), [0.0; 16]);
    Ok(())
}
