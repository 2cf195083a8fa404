//! A key that is not read is an error where the rotation may be wrong without it.

use candle_rope::ErrorKind::{BadValue, ChoiceNeeded, NoRotation, UnknownModel, Unsupported};
use candle_rope::NoteKind::NoEffect;
use candle_rope::{ConfigReader, Pairing, RopeConfig, RopeParameters};
use serde_json::json;

use crate::{assert_refused, assert_same_rotation, follow_advice, model, noted, read};

#[test]
fn each_kind_is_refused_until_it_is_waved_through() {
    let yarn = json!({"type": "yarn", "factor": 4});
    let within = |key: &str, value| {
        let mut scaling = json!({"type": "default"});
        scaling[key] = value;
        json!({"rope_scaling": scaling})
    };
    let cases = [
        (
            within("beta_fats", json!(8)),
            "rope_scaling.beta_fats",
            BadValue,
        ),
        (
            within("extrapolation_factor", json!(0.5)),
            "rope_scaling.extrapolation_factor",
            BadValue,
        ),
        (json!({"rope_thetta": 5}), "rope_thetta", BadValue),
        (
            json!({"rope_tetha": 5, "rope_theta": 1e4}),
            "rope_tetha",
            BadValue,
        ),
        (json!({"RopeTheta": 5}), "RopeTheta", BadValue),
        (json!({"roep_scaling": yarn}), "roep_scaling", BadValue),
        (json!({"rope_paramters": yarn}), "rope_paramters", BadValue),
        (
            json!({"partial_rotory_factor": 0.5}),
            "partial_rotory_factor",
            BadValue,
        ),
        (json!({"alibi": true}), "alibi", NoRotation),
        (
            json!({"use_scaled_rope": true}),
            "use_scaled_rope",
            ChoiceNeeded,
        ),
        (
            json!({"no_rope_layer_interval": 4}),
            "no_rope_layer_interval",
            Unsupported,
        ),
        (json!({"alibi": 1}), "alibi", NoRotation),
        (json!({"use_rope": 0}), "use_rope", NoRotation),
        (
            json!({"position_embedding": "ALIBI"}),
            "position_embedding",
            NoRotation,
        ),
        (
            json!({"position_embedding_type": "long_rope"}),
            "position_embedding_type",
            ChoiceNeeded,
        ),
        (
            json!({"position_embedding_base": 5}),
            "position_embedding_base",
            ChoiceNeeded,
        ),
        (
            json!({"rope_params": {"rope_theta": 5}}),
            "rope_params",
            ChoiceNeeded,
        ),
        (
            json!({"rope_scaling_factor": 4}),
            "rope_scaling_factor",
            ChoiceNeeded,
        ),
        (
            json!({"rope_scaling_type": "linear"}),
            "rope_scaling_type",
            ChoiceNeeded,
        ),
        (
            json!({"partial_rotary": 0.5}),
            "partial_rotary",
            ChoiceNeeded,
        ),
        (json!({"use_rope": false}), "use_rope", NoRotation),
        (
            json!({"position_embedding_type": "alibi"}),
            "position_embedding_type",
            NoRotation,
        ),
        (
            json!({"use_rope_layers": [true, false]}),
            "use_rope_layers",
            Unsupported,
        ),
        (
            json!({"rope_interleaved": true}),
            "rope_interleaved",
            ChoiceNeeded,
        ),
        (json!({"rotary_base": 5}), "rotary_base", ChoiceNeeded),
        (json!({"rotary_pct": 0.5}), "rotary_pct", ChoiceNeeded),
        (json!({"rotary_dim": 8}), "rotary_dim", ChoiceNeeded),
        (
            json!({"rotary_scaling": yarn}),
            "rotary_scaling",
            ChoiceNeeded,
        ),
        (json!({"rope_type": "yarn"}), "rope_type", ChoiceNeeded),
    ];
    for (keys, path, kind) in cases {
        let file = model("llama", keys);
        let advice = format!("give \"{path}\" to ConfigReader::ignore_key");
        let config = follow_advice(
            &file,
            kind,
            &[&advice],
            ConfigReader::new().ignore_key(path),
        );
        assert_same_rotation(&config, &read(&model("llama", json!({}))));
        assert_eq!(noted(&config, NoEffect), [path]);
        let (_, name) = path.split_once('_').unwrap_or_default();
        assert!(
            ConfigReader::new()
                .ignore_key(name)
                .read_value(&file)
                .is_err(),
            "{path}"
        );
    }
}

#[test]
fn a_key_is_waved_through_by_its_name_alone_and_in_later_overrides() {
    let file = json!({"model_type": "llava", "text_config": {"rope_scaling": {"type": "linear", "factor": 2, "run": 7}}});
    let config = ConfigReader::new()
        .ignore_key("run")
        .read_value(&file)
        .unwrap();
    let misspelt = r#"{"run": 7}"#.parse().unwrap();
    assert_refused(
        config.clone().with_parameters(misspelt),
        &["the override run"],
    );
    assert_eq!(config.with_head_dim(8).unwrap().head_dim().unwrap(), 8);
}

#[test]
fn a_misspelling_names_the_key_that_was_meant() {
    let entry = json!({"rope_parameters": {"ful_attention": {"rope_theta": 5}}});
    for (file, meant) in [
        (
            model("llama", json!({"rope_scalling": {}})),
            "rope_scaling?",
        ),
        (
            model("gpt_neox", json!({"rotary_emb_bsae": 5})),
            "rotary_emb_base?",
        ),
        (
            model("modernbert", json!({"local_rope_teta": 5})),
            "local_rope_theta?",
        ),
        (model("gemma3_text", entry), "full_attention?"),
    ] {
        assert_refused(RopeConfig::from_value(&file), &["did you mean", meant]);
    }
}

#[test]
fn widely_used_keys_pass_with_no_note() {
    let yarn = json!({"type": "yarn", "factor": 4, "finetuned": true, "_comment": "long"});
    let unset = json!({"type": "yarn", "factor": 4, "mscale": 1, "mscale_all_dim": 0});
    let dynamic = json!({"type": "dynamic", "factor": 2, "original_max_position_embeddings": 64});
    for (model_type, keys) in [
        (
            "llama",
            json!({"rope_scaling": yarn, "alibi": false, "rope_interleaved": false}),
        ),
        ("llama", json!({"rope_scaling": unset})),
        (
            "llama",
            json!({"use_rope": 1, "alibi": 0, "rope_scaling_factor": 1.0, "rope_params": {"theta": 1e4}}),
        ),
        (
            "llama",
            json!({"rope_scaling": yarn, "rope_scaling_factor": 4}),
        ),
        ("llama", json!({"rope_scaling": dynamic})),
        (
            "llama",
            json!({"global_head_dim": 32, "rope_mode": "3d", "is_neox_style": true}),
        ),
        (
            "llama",
            json!({"is_llama_config": true, "rope_interleaved": true}),
        ),
        ("glm_moe_dsa", json!({"indexer_rope_interleave": true})),
        (
            "step3p5",
            json!({"rope_theta": 5, "use_rope_layers": [], "yarn_only_types": ["full_attention"]}),
        ),
    ] {
        assert_eq!(read(&model(model_type, keys)).notes(), []);
    }
}

#[test]
fn a_key_of_its_own_is_no_misspelling() {
    for key in [
        "vit_rope_theta",
        "rope_theta_2d",
        "rope_scale",
        "rotary_pos",
    ] {
        assert_eq!(
            noted(&read(&model("llama", json!({key: 5}))), NoEffect),
            [key]
        );
    }
}

#[test]
fn tensorrt_llms_advice_leads_to_its_rotation() {
    let scaling = json!({"rope_type": "linear", "factor": 4});
    let mut file = json!({"architecture": "LlamaForCausalLM", "hidden_size": 128, "num_attention_heads": 4,
        "position_embedding_type": "rope_gpt_neox", "rotary_base": 3e5, "rotary_scaling": scaling});
    assert_eq!(
        RopeConfig::from_value(&file).unwrap_err().kind(),
        UnknownModel
    );
    file["model_type"] = json!("llama");

    let base = ConfigReader::new().parameters(RopeParameters::default().with_theta(3e5));
    assert_refused(
        base.read_value(&file),
        &["rotary_scaling", "ConfigReader::parameters"],
    );
    let stated = base.parameters(RopeParameters::linear(4.0));
    let config = follow_advice(&file, ChoiceNeeded, &["rotary_base", "with_theta"], stated);
    assert_eq!(
        config,
        read(&model(
            "llama",
            json!({"rope_theta": 3e5, "rope_scaling": scaling})
        ))
    );
}

#[test]
fn a_contradicting_key_loses_to_what_the_caller_states() {
    let file = model("cohere", json!({"rope_interleaved": false}));
    let stated = ConfigReader::new().pairing(Pairing::HalfSplit);
    let config = follow_advice(&file, ChoiceNeeded, &["ConfigReader::pairing"], stated);
    assert_eq!(config.pairing().unwrap(), Pairing::HalfSplit);

    let file = model("llama", json!({"rotary_pct": 0.5}));
    let half =
        ConfigReader::new().parameters(RopeParameters::default().with_partial_rotary_factor(0.5));
    let config = follow_advice(&file, ChoiceNeeded, &["with_partial_rotary_factor"], half);
    assert_eq!(config.rotary_channels().unwrap(), 0..16);
}

#[test]
fn a_scaling_outside_the_text_tower_is_not_lost() {
    let linear = json!({"type": "linear", "factor": 2});
    for key in ["rope_scaling", "rope_parameters"] {
        let mut file = json!({"model_type": "llava", key: linear, "text_config": {}});
        assert_refused(
            RopeConfig::from_value(&file),
            &[key, "outside text_config", "move it"],
        );
        file["text_config"][key] = file[key].take();
        assert_eq!(read(&file).rope_type().unwrap(), "linear");
    }
}

#[test]
fn a_base_outside_the_text_tower_is_not_lost() {
    let parameters = json!({"rope_type": "default", "rope_theta": 25000});
    for file in [
        json!({"model_type": "fuyu", "rope_parameters": parameters, "text_config": {}}),
        json!({"model_type": "fuyu", "rope_theta": 25000, "text_config": {"rope_theta": null}}),
        json!({"model_type": "gemma3", "rope_local_base_freq": 25000, "text_config": {"num_hidden_layers": 2}}),
    ] {
        let config = read(&file);
        assert_eq!(config.theta().unwrap(), 25000.0, "{file}");
        assert!(noted(&config, NoEffect).is_empty(), "{file}");
    }
    // These are for the timestamps of its audio.
    let music =
        json!({"model_type": "musicflamingo", "rope_parameters": parameters, "text_config": {}});
    assert_eq!(read(&music).theta().unwrap(), 1e4);
    let misspelt = json!({"model_type": "fuyu", "rope_thetta": 25000, "text_config": {}});
    assert_refused(
        RopeConfig::from_value(&misspelt),
        &["did you mean rope_theta?"],
    );
}

#[test]
fn a_later_qwen_under_tensorrt_llms_type_is_not_read_as_the_first() {
    let mut file = model("qwen", json!({"qwen_type": "qwen2", "seq_length": 64}));
    assert_refused(
        RopeConfig::from_value(&file),
        &["qwen_type", "make it the model_type"],
    );
    file["model_type"] = file["qwen_type"].clone();
    assert_eq!(read(&file).rope_type().unwrap(), "default");
}

#[test]
fn a_fork_of_a_diffusion_transformer_is_refused() {
    let file = json!({"_class_name": "WanTransformer3DModel", "rope_stretch": 2});
    follow_advice(
        &file,
        Unsupported,
        &["rope_stretch"],
        ConfigReader::new().ignore_key("rope_stretch"),
    );
}

#[test]
fn stating_the_rotation_of_a_params_json_does_not_lose_its_scaling() {
    let clean = json!({"dim": 128, "n_heads": 4, "rope_theta": 5e5, "use_scaled_rope": true});
    let mut file = clean.clone();
    file["trained_by"] = json!("me");
    let waving = ConfigReader::new().ignore_key("trained_by");
    let config = follow_advice(&file, UnknownModel, &["trained_by", "ignore_key"], waving);
    assert_same_rotation(&config, &read(&clean));

    let whole = RopeParameters::default().with_partial_rotary_factor(1.0);
    let stated = ConfigReader::new()
        .pairing(Pairing::Interleaved)
        .parameters(whole);
    assert_refused(stated.read_value(&file), &["use_scaled_rope", "scaling"]);
}

#[test]
fn an_unknown_file_is_not_told_what_its_model_does() {
    let nested = json!({"model": {"decoder": {"head_size": 32}}});
    assert_refused(
        RopeConfig::from_value(&nested),
        &["no model_type", "if model.decoder is"],
    );
    for (has_rope, kind) in [(false, NoRotation), (true, UnknownModel)] {
        let mpt = json!({"model_type": "mpt", "attn_config": {"rope": has_rope}});
        assert_eq!(RopeConfig::from_value(&mpt).unwrap_err().kind(), kind);
    }
}
