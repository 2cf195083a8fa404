//! Overrides work on a GGUF file as they do on a config.json.

use std::fs::File;

use anyhow::Result;
use candle_rope::{ConfigReader, NoteKind, Pairing, RopeConfig, RopeParameters};
use serde_json::json;

use crate::writer::Gguf;
use crate::{assert_refused, common, noted};

fn fastest(config: &RopeConfig) -> Vec<f64> {
    let fastest = |part: &RopeConfig| part.frequencies(1).unwrap().inv_freq()[0];
    config.split().iter().map(fastest).collect()
}

#[test]
fn an_overridden_file_equals_its_overridden_config() -> Result<()> {
    let gguf = Gguf::new("qwen2", json!({"rope.freq_base": 1e6})).read()?;
    let json = json!({"model_type": "qwen2", "head_dim": 8, "rope_theta": 1e6,
        "max_position_embeddings": 4096});
    let json = RopeConfig::from_json(json.to_string())?;
    for parameters in [RopeParameters::yarn(4.0), RopeParameters::dynamic(2.0)] {
        let [gguf, json] = [&gguf, &json].map(|c| c.clone().with_parameters(parameters.clone()));
        assert_eq!(gguf?.frequencies(9000)?, json?.frequencies(9000)?);
    }
    let changed = gguf.with_head_dim(16)?.with_pairing(Pairing::Interleaved)?;
    assert_eq!(
        (changed.rotary_channels()?, changed.pairing()?),
        (0..16, Pairing::Interleaved)
    );
    Ok(())
}

#[test]
fn a_stretch_keeps_the_factor_tensor_and_another_type_replaces_it() -> Result<()> {
    let config = Gguf::new("llama", json!({}))
        .with_factors("rope_freqs", &[2.; 4])
        .read()?;
    let stretched = config
        .clone()
        .with_parameters(RopeParameters::linear(4.0))?;
    assert_eq!(fastest(&stretched), [0.125]);
    assert_eq!(noted(&stretched, NoteKind::Reminder), ["rope_freqs.weight"]);
    let plain = config.with_parameters(r#"{"rope_type": "default"}"#.parse()?)?;
    assert_eq!(fastest(&plain), [1.0]);
    assert_eq!(noted(&plain, NoteKind::NoEffect), ["rope_freqs.weight"]);
    Ok(())
}

#[test]
fn another_type_drops_the_factors_of_the_old_one() -> Result<()> {
    for name in ["deepseek2_lite", "phi3"] {
        let file = File::open(common::fixtures().join(format!("gguf/{name}.gguf")))?;
        let config = RopeConfig::from_gguf(file)?.with_parameters(RopeParameters::linear(2.0))?;
        assert_eq!(fastest(&config), [0.5]);
        assert_eq!(config.frequencies(1)?.attention_factor(), 1.0);
        assert_eq!(config.softmax_scale_factor()?, 1.0);
    }
    Ok(())
}

#[test]
fn layer_types_take_their_own_parameters() -> Result<()> {
    let config = Gguf::new("gemma3", json!({"attention.sliding_window": 8})).read()?;
    let with = |parameters| config.clone().with_parameters(parameters);
    let of_type = |name, parameters| RopeParameters::default().with_layer_type(name, parameters);
    let linear = || RopeParameters::linear(2.0);
    assert_eq!(fastest(&with(linear())?), [1.0, 0.5]);
    assert_eq!(
        fastest(&with(of_type("sliding_attention", Some(linear())))?),
        [0.5, 1.0]
    );
    assert_eq!(
        with(of_type("sliding_attention", None))?.rotated_layers(),
        [5, 11]
    );
    let misspelt = with(of_type("ful_attention", Some(linear())));
    assert_refused(
        misspelt,
        &["ful_attention", "full_attention, sliding_attention"],
    );

    let retyped = config
        .clone()
        .with_layer_types(&["full_attention", "sliding_attention"])?;
    assert_eq!(
        retyped.for_layer_type("full_attention")?.rotated_layers(),
        [0]
    );
    assert_refused(
        config.with_layer_types(&["other"]),
        &["layer_types", "other"],
    );
    Ok(())
}

#[test]
fn a_reader_completes_a_file_that_is_refused_alone() -> Result<()> {
    let gguf = Gguf::new(
        "llama",
        json!({"embedding_length": null, "rope.global.freq_base": 16.0}),
    );
    let reader = ConfigReader::new().head_dim(4);
    let config = gguf.read_with(reader.parameters(r#"{"rope_theta": 16}"#.parse()?))?;
    assert_eq!(config.frequencies(1)?.inv_freq(), [1.0, 0.25]);
    Ok(())
}
