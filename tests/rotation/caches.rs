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
fn one_call_fills_caches_of_two_other_dtypes() -> Result<()> {
    let rotation = embedding(YARN, CPU)?.at(3..6)?;
    let k = (noise(&[1, 3, 2 * HEAD_DIM], 1, CPU)? * 100.0)?;
    let operand = Operand::rotated(&k).with_heads(2);
    let cache = |dtype| Tensor::zeros((1, 2, 8, HEAD_DIM), dtype, CPU);
    let (half, fp8) = (cache(DType::F16)?, cache(DType::F8E4M3)?);
    let [exact, ..] = rotation.run([
        operand,
        operand.to(Destination::at(&half, 4)),
        operand.to(Destination::at(&fp8, 4).with_scale(0.125)),
    ])?;
    let scaled = (&exact * 8.0)?.clamp(-448f32, 448f32)?;
    for (cache, wanted) in [(half, exact), (fp8, scaled)] {
        let wanted = wanted.to_dtype(cache.dtype())?.to_dtype(DType::F32)?;
        let wanted = wanted.pad_with_zeros(2, 4, 1)?;
        assert_eq!(distance(&cache.to_dtype(DType::F32)?, &wanted), 0.0);
    }
    Ok(())
}
