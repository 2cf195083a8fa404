//! Every way to give positions and to lay out heads means the same thing.

use candle_rope::{HeadLayout, Positions};

use super::*;

#[test]
fn all_forms_of_positions_give_the_same_bits() -> Result<()> {
    for (device, parameters) in DEVICES.iter().flat_map(|d| [(d, YARN), (d, MROPE)]) {
        let rope = embedding(parameters, device)?;
        let (q, k) = (
            noise(&[2, 4, 3, HEAD_DIM], 1, device)?,
            noise(&[2, 1, 3, HEAD_DIM], 2, device)?,
        );
        // Inside the cache, at its end, across its end, and far past it.
        for start in [0, 253, 255, 1_000_000] {
            let (wanted_q, wanted_k) = rope.apply(&q, &k, start)?;
            let check = |positions: Positions| -> Result<()> {
                let (got_q, got_k) = rope.apply(&q, &k, positions)?;
                assert_eq!(
                    distance(&got_q, &wanted_q) + distance(&got_k, &wanted_k),
                    0.0
                );
                Ok(())
            };
            check((start..start + 3).into())?;
            check(Positions::per_row(&[start, start], 3))?;
            let axes = rope.frequencies().axis_count();
            for dtype in [DType::U32, DType::I64, DType::F32] {
                let on_cpu =
                    Tensor::arange(start as u32, start as u32 + 3, CPU)?.to_dtype(dtype)?;
                for ids in [on_cpu.to_device(device)?, on_cpu] {
                    for shape in [&[3][..], &[1, 3], &[2, 3], &[1, 2, 3], &[axes, 1, 3]] {
                        check((&ids.broadcast_as(shape)?).into())?;
                    }
                }
            }
        }
    }
    Ok(())
}

#[test]
fn each_batch_row_has_its_own_positions() -> Result<()> {
    for device in &*DEVICES {
        let rope = embedding(DEFAULT, device)?;
        let x = noise(&[2, 2, 2, HEAD_DIM], 1, device)?;
        let ids = Tensor::new(&[[4i64, 5], [900, 901]], device)?;
        for positions in [Positions::per_row(&[4, 900], 2), (&ids).into()] {
            let got = rope.at(positions)?.apply_one(&x)?;
            for (row, start) in [(0, 4), (1, 900)] {
                let wanted = rope
                    .at(start..start + 2)?
                    .apply_one(&x.narrow(0, row, 1)?)?;
                assert_eq!(distance(&got.narrow(0, row, 1)?, &wanted), 0.0);
            }
        }
    }
    Ok(())
}

#[test]
fn the_layout_decides_when_heads_and_tokens_are_as_many() -> Result<()> {
    for device in &*DEVICES {
        let rope = embedding(DEFAULT, device)?;
        let x = noise(&[1, 3, 3, HEAD_DIM], 1, device)?;
        let wanted = rope.apply(&x, &x, 5)?.0.transpose(1, 2)?;

        let (rope, x) = (
            rope.with_layout(HeadLayout::TokensFirst),
            x.transpose(1, 2)?,
        );
        assert_eq!(distance(&rope.apply(&x, &x, 5)?.0, &wanted), 0.0);
        let packed = x.squeeze(0)?;
        assert_eq!(
            distance(&rope.apply(&packed, &packed, 5)?.1, &wanted.squeeze(0)?),
            0.0
        );
    }
    Ok(())
}

#[test]
fn empty_tensors_stay_empty() -> Result<()> {
    for (device, parameters) in DEVICES.iter().flat_map(|d| [(d, DEFAULT), (d, DYNAMIC)]) {
        let rope = embedding(parameters, device)?;
        let full = noise(&[2, 2, 2, HEAD_DIM], 1, device)?;
        for (dim, offset) in [0, 1, 2]
            .into_iter()
            .flat_map(|dim| [(dim, 0), (dim, 1000)])
        {
            let (x, rope) = (full.narrow(dim, 0, 0)?, rope.pinned(2000)?);
            let (q, k) = rope.apply(&x, &x, offset)?;
            assert_eq!((q.dims(), k.dims()), (x.dims(), x.dims()));
            rope.at(offset..offset + x.dim(2)?)?
                .apply_in_place(&x, &x)?;
        }
        let (_, k) = rope.apply(&full.narrow(1, 0, 0)?, &full, 3)?;
        assert_eq!(distance(&k, &rope.at(3..5)?.apply_one(&full)?), 0.0);
    }
    let no_ids = Tensor::zeros((2, 0), DType::I64, CPU)?;
    let x = Tensor::zeros((2, 1, 0, HEAD_DIM), DType::F64, CPU)?;
    assert_eq!(
        embedding(DYNAMIC, CPU)?.at(&no_ids)?.apply_one(&x)?.dims(),
        x.dims()
    );
    Ok(())
}

#[test]
fn one_f64_token_never_gets_the_row_of_the_call_before() -> Result<()> {
    let rope = embedding(YARN, CPU)?;
    let x = noise(&[1, 2, 1, HEAD_DIM], 1, CPU)?.to_dtype(DType::F64)?;
    for offset in [3, 3, 4, 0, 3, 1000] {
        let wanted = rope.at(offset..offset + 1)?.apply_one(&x)?;
        assert_eq!(distance(&rope.apply(&x, &x, offset)?.1, &wanted), 0.0);
    }
    Ok(())
}
