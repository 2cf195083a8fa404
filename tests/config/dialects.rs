//! Files that other engines and converters write, and what a port is reminded of.

use candle_rope::{ConfigReader, NoteKind, Pairing, RopeConfig, RopeParameters, Tower};
use serde_json::{Value, json};

use crate::{assert_refused, assert_same_rotation, model, noted, read};

fn with(mut file: Value, keys: Value) -> Value {
    let keys = keys.as_object().unwrap().clone();
    file.as_object_mut().unwrap().extend(keys);
    file
}

#[test]
fn an_added_type_does_not_change_a_makers_file() {
    let params = json!({"dim": 128, "n_heads": 4, "n_layers": 8});
    let files = [
        (
            "llama",
            with(
                params.clone(),
                json!({"rope_theta": 5e5, "use_scaled_rope": true}),
            ),
        ),
        (
            "llama4",
            with(params.clone(), json!({"nope_layer_interval": 4})),
        ),
        (
            "mistral",
            with(params.clone(), json!({"head_dim": 16, "rope_theta": 3e4})),
        ),
        (
            "mixtral",
            with(params.clone(), json!({"head_dim": 16, "moe": {}})),
        ),
        ("deepseek_v3", with(params, json!({"qk_rope_head_dim": 16}))),
        (
            "gpt_oss",
            json!({"rope_ntk_alpha": 2, "rope_scaling_factor": 8}),
        ),
        (
            "moshi",
            json!({"dim": 64, "num_heads": 4, "positional_embedding": "rope"}),
        ),
    ];
    for (model_type, file) in files {
        let typed = read(&with(file.clone(), json!({"model_type": model_type})));
        assert_eq!(typed, read(&file), "{model_type}");
        assert!(noted(&typed, NoteKind::Reminder).contains(&"model_type"));
    }
}

#[test]
fn an_added_type_settles_only_what_its_converter_does() {
    let typed = |model_type, keys| {
        with(
            json!({"model_type": model_type, "dim": 128, "n_heads": 4}),
            keys,
        )
    };
    let permuted = read(&typed("llama", json!({"rope_traditional": false})));
    assert_eq!(permuted.pairing().unwrap(), Pairing::HalfSplit);
    let first_mistral = read(&typed(
        "mistral",
        json!({"head_dim": 32, "sliding_window": 4096}),
    ));
    assert_eq!(first_mistral.theta().unwrap(), 1e4);
    for (file, cause) in [
        (typed("qwen2", json!({})), "params.json"),
        (typed("mistral3", json!({"head_dim": 32})), "params.json"),
        (
            typed("mixtral", json!({"rope_theta": 3e4})),
            "rope_theta = 30000",
        ),
        (
            typed("mistral", json!({"rope_traditional": false})),
            "rope_traditional = false",
        ),
        (typed("llama", json!({"patch_size": 16})), "patch_size"),
    ] {
        assert_refused(RopeConfig::from_value(&file), &[cause]);
    }
}

#[test]
fn a_scaling_without_a_type_is_never_run_unscaled() {
    let cases = [
        (
            "llama",
            json!({"rope_scaling": {"factor": 8}}),
            "rope_scaling.factor is 8",
        ),
        (
            "qwen2",
            json!({"rope_parameters": {"factor": 4, "rope_type": null}}),
            "factor is 4",
        ),
        (
            "gpt_oss",
            json!({"rope_scaling": {"factor": 32}}),
            "factor is 32",
        ),
        (
            "hunyuan_v1_dense",
            json!({"rope_scaling": {"alpha": 1000}}),
            "alpha is 1000",
        ),
        (
            "phi3",
            json!({"rope_scaling": {"long_factor": [2]}}),
            "long_factor is [2]",
        ),
        (
            "gemma3_text",
            json!({"rope_parameters": {"full_attention": {"factor": 8}}}),
            "full_attention.factor",
        ),
    ];
    for (model_type, keys, cause) in cases {
        assert_refused(
            RopeConfig::from_value(&model(model_type, keys)),
            &[cause, "rope_type"],
        );
    }
    let neutral = read(&model("llama", json!({"rope_scaling": {"factor": 1}})));
    assert_eq!(neutral, read(&model("llama", json!({}))));
}

#[test]
fn lists_of_layers_have_their_defaults_and_are_checked() {
    let layers = |model_type, keys| read(&model(model_type, keys)).rotated_layers();
    let zamba = layers("zamba2", json!({"use_mem_rope": true}));
    assert_eq!(zamba, [6, 12, 18, 24, 30, 36, 42, 47, 51]);
    assert_eq!(layers("bamba", json!({})), [0; 0]);
    assert_eq!(layers("lfm2", json!({"num_hidden_layers": 2})), [0, 1]);
    let both = json!({"layer_types": ["conv", "full_attention"], "full_attn_idxs": [0]});
    assert_eq!(layers("lfm2", both), [1]);
    for (model_type, keys, cause) in [
        (
            "bamba",
            json!({"attn_layer_indices": [-1]}),
            "attn_layer_indices[0]",
        ),
        ("recurrent_gemma", json!({"block_types": []}), "block_types"),
        (
            "recurrent_gemma",
            json!({"block_types": ["atention"]}),
            "atention",
        ),
    ] {
        assert_refused(RopeConfig::from_value(&model(model_type, keys)), &[cause]);
    }
}

#[test]
fn a_fraction_at_the_top_reaches_only_the_layers_that_have_one() {
    for model_type in ["gemma4_text", "lfm3", "neomme"] {
        let config = read(&model(
            model_type,
            json!({"head_dim": 32, "partial_rotary_factor": 0.5}),
        ));
        let sliding = config.for_layer_type("sliding_attention").unwrap();
        assert_eq!(sliding.rotary_channels().unwrap(), 0..32, "{model_type}");
    }
    let flat =
        json!({"partial_rotary_factor": 0.5, "rope_theta": 5e5, "rope_local_base_freq": 2e4});
    let nested = json!({"rope_parameters": {"sliding_attention": {"rope_theta": 2e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 5e5}}});
    assert_eq!(
        read(&model("gemma4_text", flat)),
        read(&model("gemma4_text", nested))
    );
}

#[test]
fn a_default_size_never_stands_in_for_one_under_another_key() {
    let vision = |file| ConfigReader::new().tower(Tower::Vision).read_value(&file);
    let sizes = json!({"vt_hidden_size": 1024, "vt_num_attention_heads": 16});
    let kimi = vision(json!({"model_type": "kimi_k25", "vision_config": sizes})).unwrap();
    assert_eq!(
        (kimi.head_dim().unwrap(), kimi.pairing().unwrap()),
        (64, Pairing::Interleaved)
    );
    let other = vision(json!({"model_type": "qwen3_vl", "vision_config": sizes}));
    assert_refused(other, &["vt_hidden_size = 1024"]);
    let llama = json!({"model_type": "llama", "hidden_size": 512, "n_head": 8});
    assert_refused(RopeConfig::from_value(&llama), &["n_head = 8"]);
}

#[test]
fn models_that_candle_has_rotate_as_their_own_code_does() {
    let plain = |theta, fraction| {
        RopeParameters::default()
            .with_theta(theta)
            .with_partial_rotary_factor(fraction)
    };
    let mistral = model("bidir_mistral", json!({"rope_theta": 3e4}));
    let cases = [
        (
            json!({"model_type": "nvembed", "text_config": mistral}),
            32,
            plain(3e4, 1.),
        ),
        (
            model("llava_mistral", json!({"rope_theta": 1e6})),
            32,
            plain(1e6, 1.),
        ),
        (model("llama_bidirec", json!({})), 32, plain(1e4, 1.)),
        (
            model("bidirectional_pplx_qwen3", json!({"rope_theta": 1e6})),
            128,
            plain(1e6, 1.),
        ),
        (
            model("stablelm_epoch", json!({"rotary_scaling_factor": 1.0})),
            32,
            plain(1e4, 0.25),
        ),
        (
            model("stablelm_epoch", json!({"rope_pct": 0.5})),
            32,
            plain(1e4, 0.5),
        ),
        (model("Yi", json!({})), 32, plain(5e6, 1.)),
        (
            json!({"model_type": "moondream1", "phi_config": {"model_type": "phi-msft"}}),
            64,
            plain(1e4, 0.5),
        ),
        (
            json!({"model_type": "moondream1", "text_config": {"model_type": "phi"}}),
            64,
            plain(1e4, 0.5),
        ),
        (
            json!({"model_type": "moondream1", "config": {}}),
            64,
            plain(1e4, 0.5),
        ),
    ];
    for (file, head_dim, parameters) in cases {
        let config = read(&file);
        assert_same_rotation(&config, &RopeConfig::new(head_dim, parameters).unwrap());
        assert_eq!(config.notes(), [], "{file}");
    }
}

#[test]
fn a_makers_file_has_the_default_layers_of_its_code() {
    assert_eq!(
        read(&json!({"dim": 64, "n_heads": 2})).layer_count(),
        Some(32)
    );
    assert_eq!(read(&json!({"rope_ntk_alpha": 1})).layer_count(), Some(36));
    let tower = json!({"text_config": {"rope_theta": 1e6}});
    let config = read(&json!({"model_type": "qwen3_asr", "thinker_config": tower}));
    assert_eq!(config.layer_count(), Some(28));
}

#[test]
fn a_file_of_too_many_values_is_refused() {
    let keys = (0..=20_000)
        .map(|i| (format!("rope_{i}"), json!(1)))
        .collect();
    assert_refused(
        RopeConfig::from_value(&model("llama", Value::Object(keys))),
        &["20000 rope and size keys"],
    );
    for (item, count, limit) in [
        ("0,", 1_000_000, "1000000 values"),
        ("{},", 250_000, "250000 lists"),
    ] {
        let file = |count| {
            format!(
                r#"{{"head_dim": 64, "_labels": [{}0]}}"#,
                item.repeat(count)
            )
        };
        assert_refused(RopeConfig::from_json(file(count)), &[limit]);
        RopeConfig::from_json(file(count - 10)).unwrap();
    }
}
