//! Tensors that lie about themselves, and sizes that would exhaust memory.

use candle_core::{CpuStorage, InplaceOp1, Layout};
use candle_rope::{Destination, HeadLayout, HeadNorm, Operand, Pairing, Positions, Rotation};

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
    assert_refused(rope.at(&swapped(&[2], DType::U32)?), &["U32", "F64"]);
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

#[test]
fn vast_heads_into_a_cache_with_no_blocks_are_refused() -> Result<()> {
    let rotation = embedding(DEFAULT, CPU)?
        .at(0..1)?
        .with_layout(HeadLayout::TokensFirst);
    let (one, slots) = (
        Tensor::ones(1, DType::F32, CPU)?,
        Tensor::new(&[-1i64], CPU)?,
    );
    let run = |heads: usize, dim: usize, dtype, norm: Option<HeadNorm>| {
        let (v, cache) = (
            one.broadcast_as((1, heads, dim))?,
            Tensor::zeros((0, 1, heads, dim), dtype, CPU)?,
        );
        let v = Operand::copied(&v).to(Destination::paged(&cache, &slots));
        rotation.run([norm.as_ref().map_or(v, |norm| v.with_norm(norm))])
    };
    for dtype in [DType::F32, DType::F16] {
        let mentions = ["at most 1048576 channels", "1099511627776"];
        assert_refused(run(1, 1 << 40, dtype, None), &mentions);
        let norm = HeadNorm::rms(&one.broadcast_as(1 << 40)?, 1e-6)?.across_heads();
        assert_refused(run(1 << 36, 16, dtype, Some(norm)), &mentions);
        // Nothing is written, so nothing has to be done for each head.
        run(1 << 36, 16, dtype, None)?;
        run(1, 1 << 20, dtype, None)?;
    }
    Ok(())
}
