//! Destinations whose dtype is not their operand's.

use candle_rope::{Destination, Operand};

use super::*;

#[test]
fn a_missing_or_bad_scale_is_refused_before_anything_is_written() -> Result<()> {
    let rotation = embedding(DEFAULT, CPU)?.at(3..5)?;
    let (q, k) = (
        noise(&[1, 2, 2, HEAD_DIM], 1, CPU)?,
        noise(&[1, 2, 2, HEAD_DIM], 2, CPU)?,
    );
    let (before, slots) = (values(&q), Tensor::new(&[0u32, 1], CPU)?);
    for (dtype, scale, mentions) in [
        (DType::F8E4M3, None, ["F8E4M3", "with_scale"]),
        (DType::F8E4M3, Some(0.0), ["finite and positive", "got 0"]),
        (DType::F8E4M3, Some(-1.0), ["finite and positive", "got -1"]),
        (
            DType::F8E4M3,
            Some(f32::NAN),
            ["finite and positive", "got NaN"],
        ),
        (
            DType::F8E4M3,
            Some(f32::INFINITY),
            ["finite and positive", "got inf"],
        ),
        (DType::F16, Some(1.0), ["only an F8E4M3", "F16"]),
        (DType::F32, Some(0.5), ["only an F8E4M3", "got 0.5"]),
        (DType::U8, None, ["must be f32", "U8"]),
        (DType::U8, Some(1.0), ["must be f32", "U8"]),
    ] {
        let cache = Tensor::zeros(k.shape(), dtype, CPU)?;
        for to in [
            Destination::view(&cache),
            Destination::at(&cache, 0),
            Destination::paged(&cache, &slots),
        ] {
            let to = scale.map_or(to, |scale| to.with_scale(scale));
            let operands = [
                Operand::rotated(&q).to(Destination::view(&q)),
                Operand::rotated(&k).to(to),
            ];
            assert_refused(rotation.run(operands), &mentions);
        }
    }
    let in_place = Operand::rotated(&q).to(Destination::view(&q).with_scale(2.0));
    assert_refused(rotation.run([in_place]), &["only an F8E4M3"]);
    assert_eq!(values(&q), before);
    Ok(())
}

#[test]
fn a_narrow_operand_cannot_write_into_the_f32_cache_of_angles() -> Result<()> {
    let rope = embedding(DEFAULT, CPU)?;
    let k = noise(&[1, 1, 1, HEAD_DIM], 1, CPU)?.to_dtype(DType::BF16)?;
    let angles = rope.cos().narrow(0, 4, 2)?.reshape(k.shape())?;
    for position in [0, 1000] {
        let rotation = rope.at(position..position + 1)?;
        assert_refused(rotation.apply_one_into(&k, &angles), &["cos/sin cache"]);
    }
    Ok(())
}
