//! Gradients through the public calls.

use candle_core::Var;
use candle_rope::{HeadNorm, Operand, Pairing, Rotation};

use super::*;

#[test]
fn gradients_match_finite_differences() -> Result<()> {
    let wide = |dims: &[usize], seed| noise(dims, seed, CPU)?.to_dtype(DType::F64);
    for parameters in FIXED {
        let rope = embedding(parameters, CPU)?;
        // One projection holds q and k, token-major, so the inputs are strided views.
        let weights = wide(&[1, 2, 2, HEAD_DIM], 2)?;
        let loss = |qk: &Tensor| {
            let heads = qk.transpose(1, 2)?;
            let (q, k) = rope.apply(&heads.narrow(1, 0, 2)?, &heads.narrow(1, 2, 1)?, 255)?;
            (q.broadcast_mul(&k.sqr()?)? * &weights)?.sum_all()
        };
        let qk = Var::from_tensor(&wide(&[1, 2, 3, HEAD_DIM], 1)?)?;
        let gradient = values(loss(&qk)?.backward()?.get(&qk).unwrap());

        for (index, gradient) in gradient.into_iter().enumerate() {
            let nudged = |step: f64| {
                let mut values = values(&qk);
                values[index] += step;
                loss(&Tensor::from_vec(values, qk.shape(), CPU)?)?.to_scalar::<f64>()
            };
            let slope = (nudged(1e-6)? - nudged(-1e-6)?) / 2e-6;
            assert!(
                (gradient - slope).abs() < 1e-8,
                "{parameters}: {gradient} for {slope}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_norm_s_input_and_weight_get_the_gradients_of_finite_differences() -> Result<()> {
    let wide = |dims: &[usize], seed| noise(dims, seed, CPU)?.to_dtype(DType::F64);
    let mix = wide(&[1, 1, 2, HEAD_DIM], 3)?;
    for (parameters, heads_in_norm) in [(YARN, 1), (FIXED[4], 1), (YARN, 2), (FIXED[4], 2)] {
        let rotation = embedding(parameters, CPU)?.at(7..9)?;
        let loss = |[x, weight]: [&Tensor; 2]| {
            let x = x.transpose(1, 2)?;
            let plain = match heads_in_norm {
                1 => HeadNorm::rms(weight, 0.1)?,
                _ => HeadNorm::rms(weight, 0.1)?.across_heads(),
            };
            let offset = plain.clone().with_unit_offset();
            let [q, k, v] = rotation.run([
                Operand::rotated(&x).with_norm(&plain),
                Operand::copied(&x).with_norm(&offset),
                Operand::copied(&x),
            ])?;
            ((q * k)? + v.sqr()?)?.broadcast_mul(&mix)?.sum_all()
        };
        let inputs = [
            wide(&[1, 2, 2, HEAD_DIM], 1)?,
            wide(&[heads_in_norm * HEAD_DIM], 2)?,
        ];
        // One at a time, so that each is enough to have the call tracked.
        for (which, input) in inputs.iter().enumerate() {
            let with = |changed: &Tensor| {
                let mut inputs = inputs.each_ref();
                inputs[which] = changed;
                loss(inputs)
            };
            let var = Var::from_tensor(input)?;
            let gradient = values(with(&var)?.backward()?.get(&var).unwrap());
            for (index, gradient) in gradient.into_iter().enumerate() {
                let nudged = |step: f64| {
                    let mut values = values(input);
                    values[index] += step;
                    with(&Tensor::from_vec(values, input.shape(), CPU)?)?.to_scalar::<f64>()
                };
                let slope = (nudged(1e-6)? - nudged(-1e-6)?) / 2e-6;
                assert!((gradient - slope).abs() < 1e-7, "{gradient} for {slope}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_norm_follows_an_f32_weight_that_is_trained_on_bf16_inputs() -> Result<()> {
    let rotation = embedding(DEFAULT, CPU)?.at(3..5)?;
    let x = Var::from_tensor(&noise(&[1, 1, 2, HEAD_DIM], 1, CPU)?.to_dtype(DType::BF16)?)?;
    let weight = Var::ones(HEAD_DIM, DType::F32, CPU)?;
    let norm = HeadNorm::rms(&weight, 1e-6)?;
    let [before] = rotation.run([Operand::rotated(&x).with_norm(&norm)])?;
    let gradients = before.sum_all()?.backward()?;
    let dtypes = [&x, &weight].map(|var| gradients.get(var).unwrap().dtype());
    assert_eq!(dtypes, [DType::BF16, DType::F32]);

    weight.set(&(weight.as_tensor() * 2.0)?)?;
    let [after] = rotation.run([Operand::rotated(&x).with_norm(&norm)])?;
    assert_eq!(distance(&after, &(before * 2.0)?), 0.0);
    Ok(())
}

#[test]
fn every_dtype_gets_a_gradient_even_when_only_k_is_tracked() -> Result<()> {
    let rope = embedding(YARN, CPU)?;
    let rotation = rope.at(3..5)?;
    let weights = noise(&[1, 1, 2, HEAD_DIM], 2, CPU)?;
    let wanted = (rotation.inverse().apply_one(&weights)? * rope.attention_factor().powi(2))?;
    for (dtype, allowed) in [
        (DType::F32, 1e-6),
        (DType::F16, 2e-3),
        (DType::BF16, 1.6e-2),
    ] {
        let q = noise(&[1, 1, 2, HEAD_DIM], 1, CPU)?.to_dtype(dtype)?;
        let k = Var::from_tensor(&q)?;
        let (new_q, new_k) = rotation.apply(&q, &k)?;
        assert!(!new_q.track_op());
        let gradients = (new_k * weights.to_dtype(dtype)?)?.sum_all()?.backward()?;
        assert!(
            distance(gradients.get(&k).unwrap(), &wanted) < allowed,
            "{dtype:?}"
        );
    }
    Ok(())
}

#[test]
fn tracked_inputs_give_tracked_outputs_with_the_same_bits() -> Result<()> {
    for device in &*DEVICES {
        let rotation = embedding(YARN, device)?.at(3..5)?;
        let x = noise(&[1, 1, 2, HEAD_DIM], 1, device)?;
        let var = Var::from_vec(
            noise(&[2 * HEAD_DIM], 1, CPU)?.to_vec1::<f32>()?,
            x.shape(),
            device,
        )?;
        let tracked = rotation.apply_one(&var)?;
        assert!(tracked.track_op());
        assert_eq!(distance(&tracked, &rotation.apply_one(&x)?), 0.0);
    }
    Ok(())
}

#[test]
#[cfg(any(feature = "cuda", feature = "metal"))]
#[ignore = "needs Candle's own kernels, and so a real GPU"]
fn gpu_gradients_are_the_cpu_s() -> Result<()> {
    let gradient = |device: &Device| -> Result<Tensor> {
        let x = Var::from_tensor(&noise(&[2, 3, 5, HEAD_DIM], 1, device)?)?;
        let rotated = embedding(YARN, device)?.at(3..8)?.apply_one(&x)?;
        let loss = (rotated * noise(x.dims(), 2, device)?)?.sum_all()?;
        Ok(loss.backward()?.get(&x).unwrap().clone())
    };
    assert!(distance(&gradient(&DEVICES[1])?, &gradient(CPU)?) < 1e-6);
    Ok(())
}

#[test]
#[cfg(any(feature = "cuda", feature = "metal"))]
#[ignore = "needs Candle's own kernels, and so a real GPU"]
fn gpu_gradients_of_norms_and_learned_angles_are_the_cpu_s() -> Result<()> {
    let gradients = |device: &Device| -> Result<Vec<Tensor>> {
        let var = |dims: &[usize], seed| Var::from_tensor(&noise(dims, seed, device)?);
        let x = var(&[2, 3, 5, HEAD_DIM], 1)?;
        let (each, across) = (var(&[HEAD_DIM], 2)?, var(&[3 * HEAD_DIM], 3)?);
        let (cos, sin) = (var(&[5, HEAD_DIM / 2], 4)?, var(&[5, HEAD_DIM / 2], 5)?);
        let [q, k] = Rotation::from_cos_sin(&cos, &sin, HEAD_DIM, Pairing::HalfSplit)?.run([
            Operand::rotated(&x).with_norm(&HeadNorm::rms(&each, 1e-6)?),
            Operand::rotated(&x).with_norm(&HeadNorm::rms(&across, 1e-6)?.across_heads()),
        ])?;
        let v = candle_rope::rotary_emb::rope_i(&x, &cos, &sin)?;
        let found = (((q + k)? + v)? * noise(x.dims(), 6, device)?)?.backward()?;
        Ok([x, each, across, cos, sin]
            .map(|var| found.get(&var).unwrap().clone())
            .into())
    };
    for (got, wanted) in std::iter::zip(gradients(&DEVICES[1])?, gradients(CPU)?) {
        assert!(distance(&got, &wanted) < 2e-5);
    }
    Ok(())
}

#[test]
fn an_empty_batch_gives_every_variable_a_gradient_of_zeros() -> Result<()> {
    let var = |dims: &[usize]| Var::ones(dims, DType::F32, CPU);
    let (x, weight) = (var(&[0, 2, 3, HEAD_DIM])?, var(&[HEAD_DIM])?);
    let (cos, sin) = (var(&[3, 4])?, var(&[3, 4])?);
    let rotation = Rotation::from_cos_sin(&cos, &sin, HEAD_DIM, Pairing::HalfSplit)?;
    let norm = HeadNorm::rms(&weight, 1e-6)?;
    let [y] = rotation.run([Operand::rotated(&x).with_norm(&norm)])?;
    let gradients = y.backward()?;
    for var in [&weight, &cos, &sin] {
        assert_eq!(
            distance(gradients.get(var).unwrap(), &var.zeros_like()?),
            0.0
        );
    }
    assert_eq!(gradients.get(&x).unwrap().dims(), x.dims());
    Ok(())
}

/// The vector code rounds to bf16 with no case for NaN, so a payload could carry into the sign.
#[test]
fn a_nan_in_an_f32_weight_is_a_nan_in_a_bf16_gradient() -> Result<()> {
    let x = Var::from_tensor(&noise(&[1, 1, 2, HEAD_DIM], 1, CPU)?.to_dtype(DType::BF16)?)?;
    let weight = Tensor::full(f32::from_bits(0x7fff_ffff), HEAD_DIM, CPU)?;
    let norm = HeadNorm::rms(&weight, 1e-6)?;
    let [y] = embedding(DEFAULT, CPU)?
        .at(3..5)?
        .run([Operand::rotated(&x).with_norm(&norm)])?;
    assert!(
        values(y.backward()?.get(&x).unwrap())
            .iter()
            .all(|x| x.is_nan())
    );
    Ok(())
}

#[test]
fn a_backward_pass_allocates_only_its_results_and_rows_of_partial_sums() -> Result<()> {
    const TOKENS: usize = 256;
    let var = |dims: &[usize]| Var::ones(dims, DType::F32, CPU);
    let x = var(&[1, 16, TOKENS, HEAD_DIM])?;
    let allocated = |y: Tensor| super::allocations::bytes_allocated(|| y.backward().map(drop));
    let rotation = embedding(DEFAULT, CPU)?.at(0..TOKENS)?;
    // This has the gradient of x, and all that Candle allocates for it.
    let fixed = allocated(rotation.apply_one(&x)?)?;

    let norm = HeadNorm::rms(var(&[HEAD_DIM])?.as_tensor(), 1e-6)?;
    let [normed] = rotation.run([Operand::rotated(&x).with_norm(&norm)])?;
    let (rows, bookkeeping) = (TOKENS / 16 * HEAD_DIM * 4, 4096);
    assert!(allocated(normed)? <= fixed + rows + bookkeeping);

    // For each gradient, Candle makes a tensor of zeros and a sum.
    let (cos, sin) = (var(&[TOKENS, HEAD_DIM / 2])?, var(&[TOKENS, HEAD_DIM / 2])?);
    let angles = 3 * 4 * (cos.elem_count() + sin.elem_count());
    let learned = candle_rope::rotary_emb::rope(&x, &cos, &sin)?;
    assert!(allocated(learned)? <= fixed + angles + bookkeeping);
    Ok(())
}
