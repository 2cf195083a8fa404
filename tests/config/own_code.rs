//! The keys by which models that transformers lacks vary. `conformance` measures the usual files.

use candle_rope::{ConfigReader, Pairing, RopeConfig, RopeParameters, Tower};
use serde_json::{Value, json};

use crate::{assert_refused, assert_same_rotation, model, read};

fn interleaved(head_dim: usize, parameters: RopeParameters) -> RopeConfig {
    let config = RopeConfig::new(head_dim, parameters).unwrap();
    config.with_pairing(Pairing::Interleaved).unwrap()
}

#[test]
fn qwen_steps_its_base_at_each_doubling() {
    let qwen = |ntk| json!({"model_type": "qwen", "seq_length": 100, "use_dynamic_ntk": ntk});
    let at = |ntk, seq_len| read(&qwen(ntk)).frequencies(seq_len).unwrap();
    for (seq_len, alpha) in [
        (1, 1.),
        (100, 1.),
        (101, 3.),
        (200, 3.),
        (201, 7.),
        (801, 31.),
    ] {
        let fixed = RopeConfig::new(128, RopeParameters::ntk(alpha)).unwrap();
        assert_eq!(
            at(true, seq_len),
            fixed.frequencies(1).unwrap(),
            "{seq_len}"
        );
    }
    assert_eq!(at(false, 801), at(true, 1));
}

#[test]
fn own_keys_reach_the_parameters() {
    let half = |parameters| RopeConfig::new(32, parameters).unwrap();
    let rotary = json!({"type": "dynamic", "base": 500});
    let scout = RopeParameters::llama3(16., 1., 1.).with_original_max_position_embeddings(8192);
    let yarn = RopeParameters::yarn(4.).with_original_max_position_embeddings(512);
    let mistral_yarn = json!({"factor": 4, "original_max_position_embeddings": 512, "beta": 8});
    let cases = [
        (
            model(
                "phi3small",
                json!({"rope_embedding_base": 500, "rope_position_scale": 0.25}),
            ),
            half(RopeParameters::linear(4.).with_theta(500.)),
        ),
        (
            model(
                "internlm",
                json!({"rotary": rotary, "max_position_embeddings": 64}),
            ),
            half(
                RopeParameters::dynamic(1.)
                    .with_theta(500.)
                    .with_original_max_position_embeddings(64),
            ),
        ),
        (
            model(
                "bailing_moe",
                json!({"rope_theta": 1e4, "rotary_dim": 8, "partial_rotary_factor": 0.5}),
            ),
            half(RopeParameters::default().with_partial_rotary_factor(0.25)),
        ),
        (
            json!({"dim": 128, "n_heads": 4, "rope_theta": 5e5, "use_scaled_rope": true, "moe_args": {}}),
            interleaved(32, scout.with_theta(5e5)),
        ),
        (
            json!({"dim": 128, "n_heads": 4, "use_scaled_rope": false}),
            interleaved(32, RopeParameters::default()),
        ),
        (
            json!({"dim": 128, "n_heads": 4, "head_dim": 16, "yarn": mistral_yarn}),
            interleaved(16, yarn.with_betas(8., 1.).with_theta(1e6)),
        ),
        (
            json!({"dim": 128, "n_heads": 4, "qk_rope_head_dim": 16, "max_seq_len": 4096}),
            interleaved(16, RopeParameters::default()),
        ),
        (
            json!({"_class_name": "FluxTransformer2DModel"}),
            interleaved(128, RopeParameters::axial_blocks(&[16, 56, 56])),
        ),
    ];
    for (file, expected) in cases {
        assert_same_rotation(&read(&file), &expected);
    }
}

#[test]
fn llama_4_and_ling_have_layers_that_differ() {
    let scout = json!({"dim": 128, "n_heads": 4, "n_layers": 6, "nope_layer_interval": 3});
    assert_eq!(read(&scout).rotated_layers(), [0, 1, 3, 4]);

    let keys = json!({"architectures": ["BailingMoeV2_5ForCausalLM"], "num_hidden_layers": 5, "layer_group_size": 2});
    let full = read(&model("bailing_hybrid", keys))
        .for_layer_type("full_attention")
        .unwrap();
    assert_eq!(full.rotated_layers(), [1, 3, 4]);
    assert_eq!(
        (full.head_dim().unwrap(), full.pairing().unwrap()),
        (64, Pairing::Interleaved)
    );
}

#[test]
fn any_number_of_axes_may_have_unequal_blocks() {
    let file = json!({"_class_name": "Flux2Transformer2DModel", "attention_head_dim": 14,
        "axes_dims_rope": [2, 4, 2, 4, 2], "rope_theta": 100});
    for tower in [Tower::Text, Tower::Vision] {
        let config = ConfigReader::new().tower(tower).read_value(&file).unwrap();
        let frequencies = config.frequencies(1).unwrap();
        assert_eq!(frequencies.axes(), [0, 1, 1, 2, 3, 3, 4]);
        assert_eq!(frequencies.inv_freq(), [1., 1., 0.1, 1., 1., 0.1, 1.]);
    }
}

#[test]
fn variants_that_rotate_otherwise_are_refused() {
    let flux = |axes| json!({"_class_name": "FluxTransformer2DModel", "axes_dims_rope": axes});
    let mixed = json!({"rope_scaling": {"type": "ntk", "factor": 2, "mixed_b": 0.6}});
    let cases: [(Value, &[&str]); 12] = [
        (
            model("chatglm", json!({"position_encoding_2d": true})),
            &["position_encoding_2d", "first ChatGLM"],
        ),
        (
            model("chatglm", json!({"rope_ratio": -1})),
            &["rope_ratio", "got -1"],
        ),
        (
            model("baichuan", json!({"hidden_size": 5120})),
            &["hidden_size = 5120", "ALiBi"],
        ),
        (
            model("nomic_bert", json!({"rotary_emb_scale_base": 512})),
            &["rotary_emb_scale_base", "xPos"],
        ),
        (model("new", mixed), &["rope_scaling.mixed_b"]),
        (
            model("deepseek_v2", json!({"use_mla": "no"})),
            &["use_mla", "true or false"],
        ),
        (
            model("molmo", json!({})),
            &["rope_theta is missing", "with_theta"],
        ),
        (
            json!({"model_type": "phi-msft", "n_embd": 64}),
            &["n_head is missing"],
        ),
        (
            json!({"dim": 8, "n_heads": 2, "head_dim": 4, "sliding_window": 4096}),
            &["rope_theta is missing"],
        ),
        (
            model("nomic_bert", json!({"img_size": 224})),
            &["img_size", "vision"],
        ),
        (
            flux([16, 56, 54]),
            &["axes_dims_rope", "128 channels", "[16,56,54]"],
        ),
        (flux([15, 57, 56]), &["axes_dims_rope[0]", "even", "15"]),
    ];
    for (file, words) in cases {
        assert_refused(RopeConfig::from_value(&file), words);
    }
}

#[test]
fn a_params_json_may_state_its_head_and_its_factor() {
    let small = json!({"dim": 3072, "n_layers": 28, "n_heads": 24, "rope_theta": 5e5, "use_scaled_rope": true});
    let expected = read(&small).frequencies(1).unwrap();
    for keys in [
        json!({"head_dim": 128, "model_parallel": 1}),
        json!({"n_layers": 2, "rope_scale_factor": 32}),
    ] {
        let mut file = small.clone();
        file.as_object_mut()
            .unwrap()
            .extend(keys.as_object().unwrap().clone());
        assert_eq!(read(&file).frequencies(1).unwrap(), expected, "{keys}");
    }
}

#[test]
fn the_number_of_layers_and_the_base_count_under_either_key() {
    let glm = json!({"model_type": "chatglm", "kv_channels": 32, "rope_ratio": 16, "num_hidden_layers": 40});
    assert_eq!(read(&glm).theta().unwrap(), 1.6e5);
    let step = json!({"model_type": "step3p5", "rope_parameters": {"rope_type": "default"}});
    crate::assert_refused(RopeConfig::from_value(&step), &["rope_theta is missing"]);
}
