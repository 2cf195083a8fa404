//! The fused backward pass.

use candle_core::Var;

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
        let turned = embedding(YARN, device)?.at(3..8)?.apply_one(&x)?;
        let loss = (turned * noise(x.dims(), 2, device)?)?.sum_all()?;
        Ok(loss.backward()?.get(&x).unwrap().clone())
    };
    assert!(distance(&gradient(&DEVICES[1])?, &gradient(CPU)?) < 1e-6);
    Ok(())
}
