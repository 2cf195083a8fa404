//! Bad input gets an error that says what was wrong, and changes nothing.

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, Storage, Var};
use candle_rope::{Frequencies, HeadLayout, Pairing, Positions, Rotation};

use super::*;

fn heads(dims: &[usize]) -> Tensor {
    noise(dims, 1, CPU).unwrap()
}

#[test]
fn shapes_and_dtypes() -> Result<()> {
    let rope = embedding(DEFAULT, CPU)?;
    let q = heads(&[2, 4, 3, HEAD_DIM]);
    assert_refused(
        rope.apply(&q, &heads(&[2, 1, 3, 8]), 0),
        &["k", "head_dim = 16", "[2, 1, 3, 8]"],
    );
    assert_refused(
        rope.apply(&q, &heads(&[2, 1, 4, HEAD_DIM]), 0),
        &["token count", "[2, 1, 4, 16]"],
    );
    assert_refused(
        rope.apply(&q, &heads(&[1, 1, 3, HEAD_DIM]), 0),
        &["batch size"],
    );
    assert_refused(
        rope.apply(&q.get(0)?, &q, 0),
        &["q must be [batch, heads", "[4, 3, 16]"],
    );
    assert_refused(
        rope.apply(&q, &q.to_dtype(DType::BF16)?, 0),
        &["k", "F32", "BF16"],
    );
    assert_refused(rope.at(0..3)?.apply_one(&q.to_dtype(DType::U32)?), &["U32"]);
    assert_refused(rope.at(0..1)?.apply_one(&q), &["1 positions", "3 tokens"]);
    assert_refused(
        rope.at(Positions::per_row(&[0; 3], 3))?.apply_one(&q),
        &["2 in the batch", "got 3"],
    );
    assert_refused(
        rope.at(0..3)?
            .with_layout(HeadLayout::TokensFirst)
            .apply_one(&q),
        &["4 tokens"],
    );
    assert_refused(
        rope.at(0..3)?
            .apply_one_into(&q, &heads(&[2, 4, 4, HEAD_DIM])),
        &["destination"],
    );
    Ok(())
}

#[test]
fn positions() -> Result<()> {
    let (rope, mrope) = (embedding(DEFAULT, CPU)?, embedding(MROPE, CPU)?);
    let ids = |dims: &[usize], dtype| Tensor::zeros(dims, dtype, CPU).unwrap();
    let (start, end) = (5, 2);
    assert_refused(rope.at(start..end), &["5..2"]);
    assert_refused(rope.at(usize::MAX - 1..usize::MAX), &["i64"]);
    assert_refused(rope.at(Positions::per_row(&[usize::MAX], 2)), &["i64"]);
    assert_refused(rope.at(0..1 << 62), &["fit in memory"]);
    assert_refused(rope.at(0..1 << 52), &["fit in memory"]);
    assert_refused(
        rope.at(&ids(&[3], DType::BF16)),
        &["u32, i64 or f32", "BF16"],
    );
    assert_refused(rope.at(&ids(&[], DType::U32)), &["[tokens]", "got []"]);
    assert_refused(
        rope.at(&ids(&[3, 1, 2], DType::U32)),
        &["axes = 1", "axes = 3"],
    );
    assert_refused(
        mrope.at(&ids(&[2, 1, 2], DType::U32)),
        &["axes = 3", "axes = 2"],
    );
    assert_refused(
        rope.at(&Tensor::new(&[1.0, f32::NAN], CPU)?),
        &["finite", "NaN"],
    );
    assert_refused(rope.at(Var::new(&[1f32], CPU)?.as_tensor()), &["detach"]);
    let (by_axis, q) = (ids(&[3, 5], DType::U32), heads(&[1, 2, 5, HEAD_DIM]));
    let mentions = ["got [3, 5]", "need a batch dimension, as [3, 1, 5]"];
    assert_refused(mrope.apply(&q, &q, &by_axis), &mentions);
    assert_refused(mrope.at(&by_axis)?.apply_one(&q), &mentions);
    assert_refused(rope.at(&by_axis)?.apply_one(&q), &["1 row", "got 3"]);
    assert_refused(rope.pinned(0), &["at least 1"]);
    assert_refused(embedding(DYNAMIC, CPU)?.shift(1), &["pinned"]);

    let json = r#"{"head_dim": 16, "rope_parameters": {"rope_type": "axial"}}"#;
    let axial = RotaryEmbedding::new(&RopeConfig::from_json(json)?, CPU)?;
    assert_refused(
        axial.at(&ids(&[2, 5], DType::U32)),
        &["axes = 2", "axes = 1"],
    );
    Ok(())
}

#[test]
fn own_tables_and_frequencies() -> Result<()> {
    let table = heads(&[3, 8]);
    let rotation =
        |cos: &Tensor, head_dim, pairing| Rotation::from_cos_sin(cos, &table, head_dim, pairing);
    assert_refused(
        rotation(&table, 8, Pairing::HalfSplit),
        &["8 pairs", "head_dim 8"],
    );
    assert_refused(
        rotation(&heads(&[3, 4]), 16, Pairing::HalfSplit),
        &["[3, 4]", "[3, 8]"],
    );
    assert_refused(
        rotation(&heads(&[8]), 16, Pairing::HalfSplit),
        &["[tokens, pairs]"],
    );
    assert_refused(
        rotation(&table, 16, Pairing::HalfSplitPerAxis),
        &["HalfSplitPerAxis"],
    );
    assert_refused(
        rotation(&(&table * f64::NAN)?, 16, Pairing::HalfSplit),
        &["finite"],
    );
    let learned = rotation(
        Var::from_tensor(&table)?.as_tensor(),
        16,
        Pairing::HalfSplit,
    )?;
    assert_refused(
        learned.apply_one_in_place(&heads(&[1, 2, 3, 16])),
        &["cos and sin", "Var"],
    );

    let uneven = Frequencies::new(vec![1.0; 3])?.with_axes(vec![0, 0, 1])?;
    let embed = |head_dim, pairing| {
        RotaryEmbedding::from_frequencies(uneven.clone(), head_dim, pairing, CPU)
    };
    assert_refused(embed(6, Pairing::HalfSplitPerAxis), &["2 axes", "got 3"]);
    assert_refused(embed(4, Pairing::HalfSplit), &["3 pairs", "head_dim 4"]);
    Ok(())
}

#[test]
fn a_refused_write_leaves_both_tensors_as_they_were() -> Result<()> {
    for device in &*DEVICES {
        let rope = embedding(DEFAULT, device)?;
        let rotation = rope.at(1..4)?;
        let dims = [1, 4, 3, HEAD_DIM];
        let (q, untouched) = (noise(&dims, 1, device)?, noise(&dims, 1, device)?);
        let var = Var::from_vec(vec![1f32; q.elem_count()], &dims[..], device)?;
        for (k, mentions) in [
            (q.clone(), "overlap"),
            (q.narrow(1, 3, 1)?, "overlap"),
            (
                noise(&[HEAD_DIM], 2, device)?.broadcast_as(&dims[..])?,
                "broadcast",
            ),
            (var.as_tensor().clone(), "Var"),
            (var.narrow(1, 0, 1)?, "Var"),
        ] {
            assert_refused(rotation.apply_in_place(&q, &k), &[mentions]);
            assert_refused(rotation.apply_in_place(&k, &q), &[mentions]);
        }
        assert_refused(
            rotation.apply_into(&q, &untouched, &q),
            &["destination", "overlap q"],
        );
        assert_refused(
            rotation.apply_into(&untouched, &var, &q),
            &["k must not be a Var"],
        );
        assert_eq!(distance(&q, &untouched), 0.0);
    }
    Ok(())
}

#[test]
fn sizes_that_memory_does_not_back() -> Result<()> {
    let shift = embedding(DEFAULT, CPU)?.shift(1)?;
    let storage = Storage::Cpu(CpuStorage::F32(vec![0.0; 31]));
    let short = Tensor::from_storage(storage, (1, 1, 2, HEAD_DIM), BackpropOp::none(), false);
    assert_refused(shift.apply_one(&short), &["31 elements"]);
    let vast = |size| heads(&[HEAD_DIM]).broadcast_as((size, size, size, HEAD_DIM));
    assert_refused(shift.apply_one(&vast(1 << 18)?), &["fit in memory"]);
    assert_refused(shift.apply_one(&vast(1 << 30)?), &["too many elements"]);
    Ok(())
}

#[test]
#[cfg(any(feature = "cuda", feature = "metal"))]
fn mixed_devices() -> Result<()> {
    let on_cpu = heads(&[1, 1, 1, HEAD_DIM]);
    let on_gpu = on_cpu.to_device(&DEVICES[1])?;
    assert_refused(
        embedding(DEFAULT, CPU)?.apply(&on_gpu, &on_gpu, 0),
        &["q", "device", "Cpu"],
    );
    assert_refused(
        embedding(DEFAULT, &DEVICES[1])?.apply(&on_gpu, &on_cpu, 0),
        &["k", "got Cpu"],
    );
    let ids = Tensor::new(&[1u32], &DEVICES[1])?;
    assert_refused(
        embedding(DEFAULT, CPU)?.at(&ids),
        &["position ids", "device"],
    );
    Ok(())
}
