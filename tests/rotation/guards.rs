//! Tensors that lie about themselves, sizes that would exhaust memory, and writes to the cache.

use candle_core::{CpuStorage, InplaceOp1, Layout};
use candle_rope::{Pairing, Positions, Rotation};

use super::*;

#[test]
fn storage_of_another_dtype_is_refused() -> Result<()> {
    struct Widen;

    impl InplaceOp1 for Widen {
        fn name(&self) -> &'static str {
            "widen"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
            *storage = CpuStorage::F64(vec![1.0; layout.shape().elem_count()]);
            Ok(())
        }
    }

    let swapped = |dims: &[usize], dtype| -> Result<Tensor> {
        let tensor = Tensor::zeros(dims, dtype, CPU)?;
        tensor.inplace_op1(&Widen).map(|()| tensor)
    };
    let rope = embedding(DEFAULT, CPU)?;
    let (rotation, dims) = (rope.at(0..2)?, [1, 1, 2, HEAD_DIM]);
    let (honest, liar) = (noise(&dims, 1, CPU)?, swapped(&dims, DType::F32)?);
    let mentions = ["F32 tensor", "got F64"];
    assert_refused(rotation.apply_one(&liar), &mentions);
    assert_refused(rotation.apply_one_in_place(&liar), &mentions);
    assert_refused(rotation.apply_one_into(&honest, &liar), &mentions);
    assert_refused(rope.at(&swapped(&[2], DType::U32)?), &["U32 tensor"]);
    Ok(())
}

#[test]
fn no_rotation_writes_into_its_embedding_s_cache() -> Result<()> {
    for device in &*DEVICES {
        let (rope, dynamic) = (embedding(DEFAULT, device)?, embedding(DYNAMIC, device)?);
        let ids = Tensor::new(&[5u32, 9], device)?;
        for (rope, rotation) in [
            (&rope, rope.at(&ids)?),
            (&rope, rope.at(Positions::per_row(&[3], 2))?),
            (&rope, rope.at(9000..9002)?),
            (&rope, rope.shift(3)?),
            (&rope, rope.shift(&ids)?.inverse()),
            (&dynamic, dynamic.at(9000..9002)?),
        ] {
            for table in [rope.cos(), rope.sin()] {
                let view = table.narrow(0, 4, 4)?.reshape((1, 1, 2, HEAD_DIM))?;
                assert_refused(rotation.apply_one_in_place(&view), &["cache"]);
                rotation.apply_one(&view)?;
            }
        }
        assert_eq!(distance(rope.cos(), embedding(DEFAULT, device)?.cos()), 0.0);
    }
    Ok(())
}

#[test]
fn a_wrong_count_is_refused_before_its_rows_are_made() -> Result<()> {
    // These rows would not fit in memory, so making them first would give another error.
    let (rope, q) = (
        embedding(DEFAULT, CPU)?,
        noise(&[1, 1, 1, HEAD_DIM], 1, CPU)?,
    );
    assert_refused(
        rope.apply(&q, &q, 0..1 << 52),
        &["one position for each token"],
    );
    assert_refused(
        rope.apply(&q, &q, Positions::per_row(&[0], 1 << 52)),
        &["one position for each token"],
    );
    Ok(())
}

#[test]
fn vast_broadcast_views_are_refused_unread() -> Result<()> {
    for (parameters, dtype) in [(DEFAULT, DType::F32), (DYNAMIC, DType::I64)] {
        let rope = embedding(parameters, CPU)?;
        for dims in [&[1 << 34][..], &[1 << 17, 1 << 17], &[1, 1 << 34, 1]] {
            let ids = Tensor::zeros(1, dtype, CPU)?.broadcast_as(dims)?;
            assert_refused(rope.at(&ids), &["at most 67108864 tokens"]);
        }
    }
    let cos = Tensor::zeros(1, DType::F32, CPU)?.broadcast_as((1 << 34, 8))?;
    assert_refused(
        Rotation::from_cos_sin(&cos, &cos, HEAD_DIM, Pairing::HalfSplit),
        &["at most", "17179869184"],
    );
    Ok(())
}
