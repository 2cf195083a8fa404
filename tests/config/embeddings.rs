//! What the constructors make of a config, and what they refuse.

use candle_core::{DType, Device, Result, Tensor};
use candle_rope::{
    Direction, HeadLayout, LayerEmbeddings, Pairing, RopeConfig, RopeParameters, RotaryEmbedding,
    RotarySlice,
};
use serde_json::json;

use crate::layers::gemma3;
use crate::{assert_refused, model, read};

const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";

fn embeddings(config: &RopeConfig) -> LayerEmbeddings {
    LayerEmbeddings::new(config, &Device::Cpu).unwrap()
}

fn share_an_embedding(layers: &LayerEmbeddings, pair: [usize; 2]) -> bool {
    let [a, b] = pair.map(|layer| layers.get(layer).unwrap().unwrap());
    std::ptr::eq(a, b)
}

#[test]
fn layers_that_rotate_alike_share_an_embedding() {
    let layers = embeddings(&gemma3());
    assert!(share_an_embedding(&layers, [5, 11]) && !share_an_embedding(&layers, [5, 4]));
    assert_refused(layers.get(12), &["below 12", "got 12"]);

    let qwen = read(&model("qwen2", json!({"layer_types": [FULL, SLIDING]})));
    assert!(share_an_embedding(&embeddings(&qwen), [0, 1]));
}

#[test]
fn a_pin_a_layout_and_positions_reach_every_layer() -> Result<()> {
    let config = gemma3().with_parameters(RopeParameters::dynamic(2.0))?;
    let layers = embeddings(&config)
        .with_layout(HeadLayout::TokensFirst)
        .pinned(500)?;
    assert!(share_an_embedding(&layers, [5, 11]));

    let x = Tensor::ones((3, 1, 256), DType::F32, &Device::Cpu)?;
    let rotations = layers.at(7..10)?;
    assert_eq!(rotations.iter().len(), 12);
    for (layer, layer_type) in [(4, SLIDING), (5, FULL)] {
        let alone = RotaryEmbedding::new(&config.for_layer_type(layer_type)?, &Device::Cpu)?;
        let alone = alone.pinned(500)?.with_layout(HeadLayout::TokensFirst);
        assert_eq!(
            rotations[layer].apply_one(&x)?.to_vec3::<f32>()?,
            alone.at(7..10)?.apply_one(&x)?.to_vec3::<f32>()?
        );
    }
    Ok(())
}

#[test]
fn layers_that_differ_have_to_be_listed() -> Result<()> {
    let parameters = RopeParameters::default()
        .with_layer_type("local", Some(RopeParameters::default().with_theta(100.0)))
        .with_layer_type("global", None);
    let config = RopeConfig::new(8, parameters)?;
    assert_refused(
        LayerEmbeddings::new(&config, &Device::Cpu),
        &["with_layer_types"],
    );
    let layers = embeddings(&config.with_layer_types(&["local", "global"])?);
    assert!(layers.get(0)?.is_some() && layers.get(1)?.is_none());
    Ok(())
}

#[test]
fn every_convention_can_be_overridden() -> Result<()> {
    let config = read(&model("llama", json!({})))
        .with_head_dim(4)?
        .with_parameters(RopeParameters::default().with_partial_rotary_factor(0.5))?
        .with_pairing(Pairing::Interleaved)?
        .with_direction(Direction::Clockwise)?
        .with_rotary_slice(RotarySlice::Trailing)?
        .with_max_position_embeddings(16)?;
    assert_eq!(config.max_position_embeddings()?, Some(16));
    assert_eq!(config.pairing()?, Pairing::Interleaved);
    let x = Tensor::new(&[[[[5f64, 6.0, 1.0, 0.0]]]], &Device::Cpu)?;
    let turned = RotaryEmbedding::new(&config, &Device::Cpu)?
        .at(1..2)?
        .apply_one(&x)?;
    let turned = turned.flatten_all()?.to_vec1::<f64>()?;
    for (ours, expected) in turned.iter().zip([5.0, 6.0, 1f64.cos(), -1f64.sin()]) {
        assert!((ours - expected).abs() < 1e-12, "{turned:?}");
    }
    Ok(())
}

#[test]
fn filled_rows_are_those_of_the_embedding() -> Result<()> {
    let yarn = RopeParameters::yarn(4.0).with_original_max_position_embeddings(16);
    let config = RopeConfig::new(8, yarn)?.with_direction(Direction::Clockwise)?;
    let (mut cos, mut sin) = ([0.0; 4], [0.0; 4]);
    config.fill_cos_sin([100_000], 100_001, &mut cos, &mut sin)?;

    // The pair (1, 0) turns into (cos, sin).
    let x = Tensor::new(&[[[[1f32, 1., 1., 1., 0., 0., 0., 0.]]]], &Device::Cpu)?;
    let rotation = RotaryEmbedding::new(&config, &Device::Cpu)?.at(100_000..100_001)?;
    let rotated = rotation.apply_one(&x)?.flatten_all()?.to_vec1::<f32>()?;
    for (filled, rotated) in cos.iter().chain(&sin).zip(rotated) {
        assert!((filled - rotated).abs() < 1e-6, "{filled} {rotated}");
    }
    Ok(())
}
