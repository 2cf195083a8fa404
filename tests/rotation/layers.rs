//! Layers that are not rotated, and models that do not count their layers or have draft ones.

use candle_rope::{Destination, HeadNorm, LayerEmbeddings, Operand, RopeParameters};

use super::*;

/// Its last layer is not rotated.
const SMOLLM3: &str = r#"{"model_type": "smollm3", "num_hidden_layers": 4, "head_dim": 16,
    "hidden_size": 32, "num_attention_heads": 2}"#;

#[test]
fn an_unrotated_layer_does_the_rest_of_its_work() -> Result<()> {
    let config = RopeConfig::from_json(SMOLLM3)?;
    for device in &*DEVICES {
        assert_refused(RotaryEmbedding::new(&config, device), &["LayerEmbeddings"]);
        let rotations = LayerEmbeddings::new(&config, device)?.at(5..8)?;
        assert_eq!(rotations.iter().len(), 4);
        assert_refused(rotations.get(4), &["below 4", "got 4"]);

        let norm = HeadNorm::rms(&noise(&[HEAD_DIM], 1, device)?, 1e-6)?;
        let x = noise(&[2, 3, 2, HEAD_DIM], 2, device)?.transpose(1, 2)?;
        let [normed] = rotations[0].run([Operand::copied(&x).with_norm(&norm)])?;
        for (layer, rotation) in rotations.iter().enumerate() {
            let cache = noise(&[2, 2, 9, HEAD_DIM], 3, device)?;
            let k = Operand::rotated(&x).with_norm(&norm);
            let [q, _] = rotation.run([Operand::rotated(&x), k.to(Destination::at(&cache, 5))])?;
            let keys = cache.to_device(CPU)?.narrow(2, 5, 3)?;
            assert_eq!(distance(&q, &x) == 0.0, layer == 3);
            assert_eq!(distance(&keys, &normed) == 0.0, layer == 3);
        }
    }
    Ok(())
}

#[test]
fn every_layer_shifts_with_one_call() -> Result<()> {
    for device in &*DEVICES {
        let ropes = LayerEmbeddings::new(&RopeConfig::from_json(SMOLLM3)?, device)?;
        let (before, after, shifts) = (ropes.at(40..43)?, ropes.at(10..13)?, ropes.shift(-30)?);
        let k = noise(&[1, 3, 2, HEAD_DIM], 1, device)?.transpose(1, 2)?;
        for layer in 0..4 {
            let (keys, wanted) = (before[layer].apply_one(&k)?, after[layer].apply_one(&k)?);
            assert!(distance(&shifts[layer].apply_one(&keys)?, &wanted) < 1e-6);
            shifts[layer].apply_in_cache(Destination::view(&keys))?;
            assert!(distance(&keys, &wanted) < 1e-6);
        }
    }
    Ok(())
}

#[test]
fn a_config_made_in_code_serves_any_layer() -> Result<()> {
    let parameters: RopeParameters = serde_json::from_str(r#"{"rope_theta": 1e4}"#).unwrap();
    let rotations = LayerEmbeddings::new(&RopeConfig::new(HEAD_DIM, parameters)?, CPU)?.at(5..8)?;
    let x = noise(&[1, 2, 3, HEAD_DIM], 1, CPU)?;
    let wanted = embedding(DEFAULT, CPU)?.at(5..8)?.apply_one(&x)?;
    for layer in [0, 200] {
        assert_eq!(distance(&rotations[layer].apply_one(&x)?, &wanted), 0.0);
    }
    Ok(())
}

#[test]
fn a_draft_layer_follows_the_others() -> Result<()> {
    let json = r#"{"model_type": "deepseek_v3", "num_hidden_layers": 3, "qk_rope_head_dim": 16,
        "num_nextn_predict_layers": 1}"#;
    let ropes = LayerEmbeddings::new(&RopeConfig::from_json(json)?, CPU)?;
    let (rotations, x) = (ropes.at(5..8)?, noise(&[1, 2, 3, HEAD_DIM], 1, CPU)?);
    let wanted = rotations[0].apply_one(&x)?;
    assert_eq!(distance(&rotations[3].apply_one(&x)?, &wanted), 0.0);
    assert_eq!(ropes.iter().len(), 3);
    assert_refused(ropes.get(4), &["below 4"]);
    Ok(())
}
