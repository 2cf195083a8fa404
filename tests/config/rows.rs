//! What a server with kernels of its own takes from a config.

use candle_rope::{Direction, Result, RopeConfig, RopeParameters};
use serde_json::json;

use crate::{assert_refused, model, read};

/// Fills no rows, and so only checks that one table serves every layer of the config.
fn one_table(config: &RopeConfig) -> Result<()> {
    config.fill_cos_sin([], 1, &mut [], &mut [])
}

fn longrope() -> Result<RopeConfig> {
    let parameters = RopeParameters::longrope(&[1., 1.], &[2., 4.]).with_attention_factor(1.5);
    RopeConfig::new(
        4,
        parameters
            .with_theta(4.)
            .with_original_max_position_embeddings(8),
    )
}

#[test]
fn rows_have_the_attention_factor_the_sign_and_the_frequencies_of_the_length() -> Result<()> {
    let config = longrope()?.with_direction(Direction::Clockwise)?;
    for (seq_len, angles) in [(8, [3., 1.5, 0., 0.]), (9, [1.5, 0.375, 0., 0.])] {
        let (mut cos, mut sin) = ([9.; 4], [9.; 4]);
        config.fill_cos_sin([3, 0], seq_len, &mut cos, &mut sin)?;
        assert_eq!(cos, angles.map(|angle: f64| (1.5 * angle.cos()) as f32));
        assert_eq!(sin, angles.map(|angle: f64| (-1.5 * angle.sin()) as f32));
    }
    Ok(())
}

#[test]
fn bad_rows_are_refused_and_nothing_is_written() -> Result<()> {
    let (config, mut cos, mut sin) = (longrope()?, [9.; 4], [9.; 4]);
    assert_refused(
        config.fill_cos_sin(0..1, 8, &mut cos, &mut sin),
        &["2 entries", "got 4 and 4"],
    );
    assert_refused(
        config.fill_cos_sin(0.., 8, &mut cos, &mut sin),
        &["2 entries"],
    );
    assert_refused(
        config.fill_cos_sin(0..2, 8, &mut cos, &mut sin[..2]),
        &["got 4 and 2"],
    );
    assert_refused(
        config.fill_cos_sin(7..9, 8, &mut cos, &mut sin),
        &["seq_len", "position 8"],
    );
    assert_eq!([cos, sin], [[9.; 4]; 2]);
    Ok(())
}

#[test]
fn lengths_share_a_key_exactly_when_they_share_frequencies() -> Result<()> {
    let qwen = read(&json!({"model_type": "qwen", "seq_length": 8}));
    let dynamic = RopeConfig::new(
        8,
        RopeParameters::dynamic(2.).with_original_max_position_embeddings(8),
    )?;
    for config in [longrope()?, qwen, dynamic, read(&model("llama", json!({})))] {
        let lengths = [1, 8, 9, 16, 17, 1000];
        for (a, b) in lengths.into_iter().flat_map(|a| lengths.map(|b| (a, b))) {
            let is_same = config.frequencies(a)? == config.frequencies(b)?;
            assert_eq!(
                config.frequency_key(a) == config.frequency_key(b),
                is_same,
                "{a} {b}"
            );
        }
    }
    Ok(())
}

#[test]
fn one_table_is_refused_where_an_attention_layer_is_not_rotated() -> Result<()> {
    let all_full =
        json!({"layer_types": ["full_attention", "full_attention"], "no_rope_layers": [1, 0]});
    let smollm3 = read(&model("smollm3", all_full));
    let cohere2 = read(&model("cohere2", json!({})));
    for config in [
        &smollm3,
        &smollm3.for_layer_type("full_attention")?,
        &cohere2,
    ] {
        assert_refused(
            one_table(config),
            &["such as layer", "LayerEmbeddings", "split"],
        );
        config.split().iter().try_for_each(one_table)?;
    }
    one_table(&cohere2.for_layer_type("sliding_attention")?)
}

#[test]
fn a_hybrid_whose_other_layers_have_no_self_attention_needs_one_table() {
    for (model_type, keys) in [
        ("qwen3_next", json!({})),
        ("lfm2", json!({"full_attn_idxs": [2]})),
        ("lfm2", json!({"layer_types": ["conv", "full_attention"]})),
        ("bamba", json!({"attn_layer_indices": [2]})),
        ("mllama_text_model", json!({})),
        ("recurrent_gemma", json!({})),
        ("zamba2", json!({"use_mem_rope": true})),
    ] {
        let config = read(&model(model_type, keys));
        assert!(
            Some(config.rotated_layers().len()) < config.layer_count(),
            "{model_type}"
        );
        one_table(&config).unwrap();
    }
}

#[test]
fn draft_layers_are_counted_where_their_rotation_is_certain() {
    let drafts = |model_type| {
        read(&model(model_type, json!({"num_nextn_predict_layers": 2}))).draft_layer_count()
    };
    assert_eq!(
        ["deepseek_v3", "qwen3_next", "gemma3_text", "smollm3"].map(drafts),
        [2, 2, 0, 0]
    );
}
