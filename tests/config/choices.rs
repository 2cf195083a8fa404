//! What a file cannot settle is an error that gives both answers, and each error has its kind.

use candle_rope::ErrorKind::{
    BadValue, ChoiceNeeded, Limit, NoRotation, UnknownModel, Unsupported,
};
use candle_rope::{ConfigReader, Pairing, RopeConfig, RopeParameters, Tower};
use serde_json::json;

use crate::{assert_refused, assert_same_rotation, follow_advice, model, read};

#[test]
fn two_checkpoints_of_one_config_need_their_pairing() {
    let words = [
        "Pairing::HalfSplit",
        "Pairing::Interleaved",
        "ConfigReader::pairing",
    ];
    for pairing in [Pairing::HalfSplit, Pairing::Interleaved] {
        let reader = ConfigReader::new().pairing(pairing);
        for model_type in ["csm", "csm_depth_decoder_model"] {
            let config = follow_advice(
                &model(model_type, json!({})),
                ChoiceNeeded,
                &words,
                reader.clone(),
            );
            assert_eq!(config.pairing().unwrap(), pairing);
        }
        let file = json!({"model_type": "mistral_large4"});
        assert_refused(
            ConfigReader::new().tower(Tower::Vision).read_value(&file),
            &words,
        );
        let tower = reader.tower(Tower::Vision).read_value(&file).unwrap();
        assert_eq!(tower.pairing().unwrap(), pairing);
    }
}

#[test]
fn mistral_4_needs_its_softmax_factor() {
    let file = json!({"model_type": "mistral4"});
    let words = [
        "2.2058",
        "SGLang by 1",
        "ConfigReader::softmax_scale_factor",
    ];
    for factor in [2.2058, 1.0] {
        let config = follow_advice(
            &file,
            ChoiceNeeded,
            &words,
            ConfigReader::new().softmax_scale_factor(factor),
        );
        assert_eq!(config.frequencies(1).unwrap().attention_factor(), 1.0);
        let (_, scale) = config.take_query_scale().unwrap();
        assert_eq!(scale.at(0, 8191), factor);
        assert!((scale.at(0, 8192) / factor - 1.069_314_7).abs() < 1e-7);
    }
    for bad in [0.0, f64::NAN] {
        let outcome = ConfigReader::new()
            .softmax_scale_factor(bad)
            .read_value(&file);
        assert_refused(outcome, &["softmax_scale_factor", "above 0"]);
    }
}

#[test]
fn mistral_large_4_needs_its_learned_frequencies() {
    let file = json!({"model_type": "mistral_large4_text", "qk_rope_head_dim": 4});
    let with = |alpha: &[f64]| ConfigReader::new().learned_alpha(alpha);
    let words = [
        "exp(alpha)",
        "those 2 values",
        "ConfigReader::learned_alpha",
    ];
    let [plain, learned] = [[0.0, 0.0], [0.5, -2.0]].map(|alpha| {
        follow_advice(&file, ChoiceNeeded, &words, with(&alpha))
            .frequencies(1)
            .unwrap()
    });
    for (pair, alpha) in [0.5f64, -2.0].into_iter().enumerate() {
        assert!((learned.inv_freq()[pair] / plain.inv_freq()[pair] - alpha.exp()).abs() < 1e-12);
    }
    assert_refused(
        with(&[0.0]).read_value(&file),
        &["2 rotated pairs", "got 1"],
    );
    assert_refused(
        with(&[0.0, f64::NAN]).read_value(&file),
        &["learned_alpha[1]"],
    );
}

#[test]
fn two_attention_factors_have_to_agree() {
    let file = |attn_factor: f64| {
        let yarn =
            json!({"type": "yarn", "factor": 4, "attention_factor": 1, "attn_factor": attn_factor});
        model("qwen3", json!({"rope_scaling": yarn}))
    };
    assert_eq!(read(&file(0.878_248_856)).notes(), []);
    let stated =
        ConfigReader::new().parameters(RopeParameters::default().with_attention_factor(0.569));
    let config = follow_advice(
        &file(0.5),
        ChoiceNeeded,
        &["of 1,", "0.569315", "with_attention_factor"],
        stated,
    );
    assert_eq!(config.frequencies(1).unwrap().attention_factor(), 0.569);
}

#[test]
fn step_3_5_is_read_or_refused() {
    let step = |key: &str, value| {
        let keys = json!({"layer_types": ["full_attention", "sliding_attention"], "rope_theta": [500, 60],
            "rope_scaling": {"type": "linear", "factor": 2}, key: value});
        RopeConfig::from_value(&model("step3p5", keys))
    };
    assert_eq!(
        step("use_rope_layers", json!([false, true]))
            .unwrap()
            .rotated_layers(),
        [1]
    );
    for types in [
        json!(["sliding_attention"]),
        json!(["full_attention", "sliding_attention"]),
        json!([]),
    ] {
        assert_refused(
            step("yarn_only_types", types),
            &["yarn_only_types", "an entry for each layer type"],
        );
    }
    assert_refused(step("rope_theta", json!(null)), &["rope_theta is missing"]);

    let linear = |theta| json!({"rope_type": "linear", "factor": 2, "rope_theta": theta});
    let entries = json!({"layer_types": ["full_attention", "sliding_attention"],
        "rope_parameters": {"full_attention": linear(500), "sliding_attention": linear(60)}});
    let sliding = read(&model("step3p5", entries))
        .for_layer_type("sliding_attention")
        .unwrap();
    assert_eq!(sliding.rope_type().unwrap(), "linear");
}

#[test]
fn a_value_around_a_text_tower_beats_only_a_default() {
    let theta = |tower| {
        read(&json!({"model_type": "llava", "rope_theta": 5, "text_config": tower}))
            .theta()
            .unwrap()
    };
    assert_eq!(theta(json!({})), 5.0);
    assert_eq!(theta(json!({"rope_theta": 6})), 6.0);
    assert_eq!(theta(json!({"rope_parameters": {"rope_theta": 7}})), 7.0);

    let file = json!({"model_type": "qwen2_vl", "rope_theta": 5, "vision_config": {}});
    let vision = ConfigReader::new()
        .tower(Tower::Vision)
        .read_value(&file)
        .unwrap();
    assert_eq!(vision.theta().unwrap(), 1e4);
}

#[test]
fn the_indexer_has_the_angles_of_the_attention_on_a_head_of_its_own() {
    let yarn = json!({"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1});
    let keys = json!({"qk_rope_head_dim": 16, "index_head_dim": 48, "rope_scaling": yarn});
    for (model_type, pairing, channels) in [
        ("deepseek_v32", Pairing::HalfSplit, 0..16),
        ("glm_moe_dsa", Pairing::Interleaved, 0..16),
        ("hy_v4", Pairing::Interleaved, 32..48),
    ] {
        let config = read(&model(model_type, keys.clone()));
        let indexer = config.indexer().unwrap();
        assert_eq!(
            indexer.frequencies(1).unwrap(),
            config.frequencies(1).unwrap()
        );
        assert_eq!(
            (indexer.head_dim().unwrap(), indexer.pairing().unwrap()),
            (48, pairing)
        );
        assert_eq!(indexer.rotary_channels().unwrap(), channels);
        assert_same_rotation(
            &config
                .with_pairing(Pairing::HalfSplit)
                .unwrap()
                .indexer()
                .unwrap(),
            &indexer,
        );
        assert_eq!(indexer.take_query_scale().unwrap().1.constant(), Some(1.0));
    }
    assert_eq!(
        read(&model("deepseek_v3", keys))
            .indexer()
            .unwrap_err()
            .kind(),
        NoRotation
    );
}

#[test]
fn a_server_can_match_on_the_kind() {
    for (file, kind) in [
        (model("mine", json!({})), UnknownModel),
        (json!({"hidden_size": 64, "vocab_size": 9}), UnknownModel),
        (
            model("bert", json!({"position_embedding_type": "rotary"})),
            UnknownModel,
        ),
        (model("bert", json!({})), NoRotation),
        (model("jamba", json!({})), NoRotation),
        (model("falcon", json!({"alibi": true})), NoRotation),
        (model("baichuan", json!({"hidden_size": 5120})), NoRotation),
        (model("vjepa2", json!({})), Unsupported),
        (model("csm", json!({})), ChoiceNeeded),
        (model("llama", json!({"rope_theta": -1})), BadValue),
        (json!([]), BadValue),
        (model("llama", json!({"head_dim": 1 << 20})), Limit),
        (model("llama", json!({"num_hidden_layers": 1 << 20})), Limit),
    ] {
        assert_eq!(
            RopeConfig::from_value(&file).unwrap_err().kind(),
            kind,
            "{file}"
        );
    }
    let error = RopeConfig::from_value(&model("gpt2", json!({}))).unwrap_err();
    assert_eq!(error.to_string(), r#"model_type "gpt2" does not use RoPE"#);
    let several = read(&json!({"model_type": "gemma3_text"})).frequencies(1);
    assert_eq!(several.unwrap_err().kind(), ChoiceNeeded);
}
