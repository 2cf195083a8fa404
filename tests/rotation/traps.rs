//! Calls that look right, and would rotate wrongly if they were not refused or mended.

use candle_rope::{HeadLayout, Pairing, Rotation};

use super::*;

#[test]
fn heads_are_not_taken_for_tokens() -> Result<()> {
    let config = RopeConfig::from_json(r#"{"num_attention_heads": 8, "head_dim": 16}"#)?;
    let rope = RotaryEmbedding::new(&config, CPU)?;
    let x = noise(&[1, 5, 8, HEAD_DIM], 1, CPU)?;
    assert_refused(
        rope.apply(&x, &x, 3),
        &["[1, 5, 8, 16]", "8 heads", "with_layout"],
    );

    let view = x.transpose(1, 2)?;
    let wanted = rope.apply(&view, &view, 3)?.0.transpose(1, 2)?;
    let stated = |layout| rope.clone().with_layout(layout).apply(&x, &x, 3);
    assert_eq!(distance(&stated(HeadLayout::TokensFirst)?.0, &wanted), 0.0);
    let eight_tokens = rope.apply(&x, &x, 3..11)?.0;
    assert_eq!(
        distance(&stated(HeadLayout::HeadsFirst)?.0, &eight_tokens),
        0.0
    );

    // Eight tokens of all the heads, or of one GPU's share.
    for heads in [8, 4, 1] {
        let x = noise(&[1, heads, 8, HEAD_DIM], 1, CPU)?;
        rope.apply(&x, &x, 3)?;
    }
    Ok(())
}

#[test]
fn an_axial_shift_names_each_axis() -> Result<()> {
    for device in &*DEVICES {
        let json = r#"{"_class_name": "WanTransformer3DModel", "attention_head_dim": 12}"#;
        let rope = RotaryEmbedding::new(&RopeConfig::from_json(json)?, device)?;
        assert_refused(rope.shift(-4), &["axial", "[3, 1, 1]", "got -4"]);

        let x = noise(&[2, 3, 1, 12], 1, device)?.transpose(1, 2)?;
        let in_frame = |frame: i64| {
            let ids = Tensor::new(&[[[frame; 3]], [[0, 0, 1]], [[0, 1, 0]]], CPU)?;
            rope.at(&ids)?.apply_one(&x)
        };
        let shift = rope.shift(&Tensor::new(&[[[-4i64]], [[0]], [[0]]], CPU)?)?;
        assert!(distance(&shift.apply_one(&in_frame(6)?)?, &in_frame(2)?) < 1e-6);
    }
    Ok(())
}

#[test]
fn ids_may_change_once_the_rotation_is_made() -> Result<()> {
    let rope = embedding(YARN, CPU)?;
    let ids = Tensor::new(&[3u32, 4], CPU)?;
    let rotation = rope.at(&ids)?;
    ids.slice_set(&Tensor::new(&[70u32, 80], CPU)?, 0, 0)?;
    for dtype in [DType::F32, DType::F64] {
        let x = noise(&[1, 2, 2, HEAD_DIM], 1, CPU)?.to_dtype(dtype)?;
        let wanted = rope.at(3..5)?.apply_one(&x)?;
        assert_eq!(distance(&rotation.apply_one(&x)?, &wanted), 0.0);
    }
    Ok(())
}

#[test]
fn the_inverse_undoes_a_scaled_table() -> Result<()> {
    let (cos, sin) = embedding(YARN, CPU)?.at(5..8)?.cos_sin(DType::F64)?;
    let uneven = (noise(cos.dims(), 2, CPU)?.to_dtype(DType::F64)? + 2.)?;
    let (cos, sin) = ((cos * &uneven)?, (sin * &uneven)?);
    let rotation = Rotation::from_cos_sin(&cos, &sin, HEAD_DIM, Pairing::HalfSplit)?;
    for (dtype, tolerance) in [(DType::F32, 1e-6), (DType::F64, 1e-14)] {
        let x = noise(&[1, 3, 2, HEAD_DIM], 1, CPU)?
            .to_dtype(dtype)?
            .transpose(1, 2)?;
        let rotated = rotation.apply_one(&x)?;
        assert!(distance(&rotation.inverse().apply_one(&rotated)?, &x) < tolerance);
        let twice = rotation.inverse().inverse();
        assert_eq!(distance(&twice.apply_one(&x)?, &rotated), 0.0);
    }

    let zero = Tensor::zeros((1, 1), DType::F32, CPU)?;
    let inverse = Rotation::from_cos_sin(&zero, &zero, 2, Pairing::HalfSplit)?.inverse();
    assert_refused(
        inverse.apply_one(&noise(&[1, 1, 1, 2], 1, CPU)?),
        &["inverse", "of 0"],
    );
    Ok(())
}

#[test]
fn a_chunk_of_an_empty_batch_is_empty() -> Result<()> {
    let chunk = |dtype| Tensor::zeros((0, 8), dtype, CPU)?.narrow(1, 4, 4);
    let x = Tensor::zeros((0, 2, 4, HEAD_DIM), DType::F32, CPU)?;
    for parameters in [DEFAULT, DYNAMIC] {
        let rope = embedding(parameters, CPU)?.pinned(9)?;
        for dtype in [DType::U32, DType::I64, DType::F32] {
            let ids = chunk(dtype)?;
            for rotation in [embedding(parameters, CPU)?.at(&ids)?, rope.shift(&ids)?] {
                assert_eq!(rotation.apply_one(&x)?.dims(), x.dims());
                assert_eq!(rotation.cos_sin(DType::BF16)?.0.elem_count(), 0);
            }
        }
    }
    let (cos, x) = (chunk(DType::F32)?, x.reshape((2, 4, 0, HEAD_DIM))?);
    let rotation = Rotation::from_cos_sin(&cos, &cos, HEAD_DIM, Pairing::HalfSplit)?;
    assert_eq!(rotation.inverse().apply_one(&x)?.dims(), x.dims());
    Ok(())
}

/// The manual quotes these two errors.
#[test]
fn many_small_shifts_are_lost_in_bf16() -> Result<()> {
    let rope = RotaryEmbedding::new(&RopeConfig::from_json(r#"{"head_dim": 128}"#)?, CPU)?;
    let k = noise(&[1, 4, 2, 128], 1, CPU)?;
    let wanted = rope.at(0..2)?.apply_one(&k)?;
    let error = |shifts: i64| -> Result<f32> {
        let keys = rope.at(1024..1026)?.apply_one(&k)?.to_dtype(DType::BF16)?;
        let shift = rope.shift(-1024 / shifts)?;
        (0..shifts).try_for_each(|_| shift.apply_one_in_place(&keys))?;
        let squares = |x: &Tensor| x.sqr()?.sum_all()?.to_scalar::<f32>();
        Ok((squares(&(keys.to_dtype(DType::F32)? - &wanted)?)? / squares(&wanted)?).sqrt())
    };
    let (many, one) = (error(1024)?, error(1)?);
    assert!(
        (0.53..0.55).contains(&many) && (0.0021..0.0023).contains(&one),
        "{many} and {one}"
    );
    Ok(())
}
