//! The scale on q, and the models on which the shortest program has to be right or to fail.

use candle_rope::{HeadLayout, LayerEmbeddings, Positions, QueryScale};

use super::*;

const DEEPSEEK: &str = r#"{"model_type": "deepseek_v3", "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32, "rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1,
    "mscale_all_dim": 1, "original_max_position_embeddings": 64}}"#;
const MINISTRAL: &str = r#"{"model_type": "ministral3", "head_dim": 16, "rope_parameters": {
    "rope_type": "yarn", "rope_theta": 1e4, "factor": 4, "llama_4_scaling_beta": 0.1,
    "original_max_position_embeddings": 64}}"#;
const LLAMA4: &str = r#"{"model_type": "llama4_text", "head_dim": 16, "num_hidden_layers": 4,
    "attn_temperature_tuning": true, "floor_scale": 64, "attn_scale": 0.1}"#;

fn scale_of(json: &str) -> Result<QueryScale> {
    Ok(RopeConfig::from_json(json)?.take_query_scale()?.1)
}

#[test]
fn a_scale_must_be_taken() -> Result<()> {
    for json in [DEEPSEEK, MINISTRAL, LLAMA4] {
        let config = RopeConfig::from_json(json)?;
        assert_refused(LayerEmbeddings::new(&config, CPU), &["take_query_scale"]);
        assert!(RotaryEmbedding::new(&config, CPU).is_err());
        let (config, _) = config.take_query_scale()?;
        LayerEmbeddings::new(&config, CPU)?;
        assert_eq!(RotaryEmbedding::new(&config, CPU).is_ok(), json != LLAMA4);
    }
    Ok(())
}

#[test]
fn each_token_gets_its_own_scale_in_any_form_and_layout() -> Result<()> {
    let grown = 1.0 + 0.1 * 2f64.ln();
    let q = noise(&[2, 3, 3, HEAD_DIM], 1, CPU)?;
    let ids = Tensor::new(&[[62u32, 63, 64], [0, 1, 2]], CPU)?;
    for (json, layer, row) in [
        (MINISTRAL, 0, [1.0, 1.0, grown]),
        (LLAMA4, 3, [1.0, grown, grown]),
        (LLAMA4, 2, [1.0; 3]),
    ] {
        let scale = scale_of(json)?;
        let scales = Tensor::new(&[row, [1.0; 3]], CPU)?.to_dtype(DType::F32)?;
        let wanted = q.broadcast_mul(&scales.reshape((2, 3, 1, 1))?)?;
        for positions in [Positions::from(&ids), Positions::per_row(&[62, 0], 3)] {
            let got = scale.apply(&q.transpose(1, 2)?, layer, positions.clone())?;
            assert_eq!(distance(&got.transpose(1, 2)?, &wanted), 0.0);
            assert_eq!(
                distance(&scale.values(layer, positions, CPU)?, &scales),
                0.0
            );
        }
        let scale = scale.with_layout(HeadLayout::TokensFirst);
        assert_eq!(distance(&scale.apply(&q, layer, &ids)?, &wanted), 0.0);
        let packed = scale.apply(&q.get(0)?, layer, 62..65)?;
        assert_eq!(distance(&packed, &wanted.get(0)?), 0.0);
    }
    Ok(())
}

#[test]
fn a_scale_of_one_makes_no_tensor() -> Result<()> {
    let q = noise(&[1, 2, 3, HEAD_DIM], 1, CPU)?;
    for json in [r#"{"model_type": "llama"}"#, MINISTRAL] {
        assert_eq!(scale_of(json)?.apply(&q, 0, 61..64)?.id(), q.id());
    }
    assert_refused(scale_of(MINISTRAL)?.apply(&q, 0, 61..63), &["q", "tokens"]);
    Ok(())
}

#[test]
fn latent_attention_scales_more_than_it_rotates() -> Result<()> {
    let (scale, q) = (scale_of(DEEPSEEK)?, noise(&[1, 2, 3, 48], 1, CPU)?);
    assert_refused(
        scale.apply(&q.narrow(3, 32, 16)?, 0, 0..3),
        &["whole", "constant()"],
    );

    let factor = (1.0 + 0.1 * 40f64.ln()).powi(2);
    assert!((scale.constant().unwrap() - factor).abs() < 1e-12);
    // In bf16, the factor itself is not rounded.
    let q = q.to_dtype(DType::BF16)?;
    let wanted = (q.to_dtype(DType::F64)? * factor)?.to_dtype(DType::BF16)?;
    assert_eq!(distance(&scale.apply(&q, 0, 0..3)?, &wanted), 0.0);
    Ok(())
}

#[test]
#[cfg(any(feature = "cuda", feature = "metal"))]
#[ignore = "needs Candle's own GPU kernels, which a mock cannot run"]
fn ids_on_a_real_gpu_give_the_scale_of_the_host() -> Result<()> {
    let (device, scale) = (&DEVICES[1], scale_of(LLAMA4)?);
    let q = noise(&[1, 3, 2, HEAD_DIM], 1, device)?.transpose(1, 2)?;
    let wanted = scale.apply(&q.to_device(CPU)?, 3, 62..65)?;
    assert!(distance(&scale.apply(&q, 3, 62..65)?, &wanted) < 1e-6);
    let ids = Tensor::new(&[62i32, 63, 64], device)?;
    assert_refused(scale.apply(&q, 3, &ids), &["u32, i64 or f32", "I32"]);
    for dtype in [DType::U32, DType::I64, DType::F32] {
        let ids = Tensor::arange(62u32, 65, CPU)?
            .to_dtype(dtype)?
            .to_device(device)?;
        assert!(
            distance(&scale.apply(&q, 3, &ids)?, &wanted) < 1e-6,
            "{dtype:?}"
        );
    }
    Ok(())
}
