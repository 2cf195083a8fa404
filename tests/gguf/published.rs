//! GGUF files as Ollama and others publish them, against the `config.json` of the same model.

use std::io::Cursor;

use anyhow::Result;
use candle_rope::{ConfigReader, NoteKind, Pairing, RopeConfig};
use serde_json::{Value, json};

use crate::writer::Gguf;
use crate::{assert_close, assert_refused, noted, of_layer};

fn merged(parts: &[&Value]) -> Value {
    let keys = parts
        .iter()
        .flat_map(|part| part.as_object().unwrap().clone());
    Value::Object(keys.collect())
}

/// Every layer of the file rotates as in a config of the writer's sizes with these keys.
#[track_caller]
fn assert_like(file: &Gguf, keys: Value) -> RopeConfig {
    let sizes = json!({"head_dim": 8, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 12});
    let ours = file.read().unwrap();
    let theirs = RopeConfig::from_value(&merged(&[&sizes, &keys])).unwrap();
    assert_eq!(ours.rotated_layers(), theirs.rotated_layers(), "{keys}");
    for layer in theirs.rotated_layers() {
        let [ours, theirs] =
            [&ours, &theirs].map(|c| of_layer(c, layer).unwrap().frequencies(1).unwrap());
        let what = format!("layer {layer} of {keys}");
        assert_close(ours.inv_freq(), theirs.inv_freq(), &what);
        assert_close(
            &[ours.attention_factor()],
            &[theirs.attention_factor()],
            &what,
        );
        assert_eq!(ours.axes(), theirs.axes(), "{what}");
    }
    assert_eq!(noted(&ours, NoteKind::NoEffect), [""; 0]);
    ours
}

/// YaRN by 8, with further keys, in a GGUF file and in a config.
fn yarn(in_file: Value, in_config: Value) -> (Value, Value) {
    let file = json!({"rope.freq_base": 5e5, "rope.scaling.type": "yarn", "rope.scaling.factor": 8.0,
        "rope.scaling.original_context_length": 512});
    let config = json!({"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 512});
    (merged(&[&file, &in_file]), merged(&[&config, &in_config]))
}

#[test]
fn ollamas_gemma_3_has_the_bases_and_the_factor_that_it_leaves_out() {
    let file = |keys: Value| {
        Gguf::new(
            "gemma3",
            merged(&[&json!({"attention.sliding_window": 8}), &keys]),
        )
    };
    let linear = json!({"type": "linear", "factor": 8});
    let large = assert_like(
        &file(json!({"context_length": 131_072})),
        json!({"model_type": "gemma3_text", "rope_scaling": linear}),
    );
    assert_eq!(
        noted(&large, NoteKind::Departure),
        ["gemma3.rope.freq_base", "gemma3.rope.scaling.factor"]
    );
    let deep =
        json!({"model_type": "gemma3_text", "rope_scaling": linear, "num_hidden_layers": 34});
    assert_like(&file(json!({"block_count": 34})), deep);
    assert_like(
        &file(json!({"rope.global.freq_base": 5e5, "rope.local.freq_base": 2e4})),
        json!({"model_type": "gemma3_text", "rope_theta": 5e5, "rope_local_base_freq": 2e4}),
    );

    let converted = file(
        json!({"context_length": 131_072, "rope.freq_base": 1e6, "attention.layer_norm_rms_epsilon": 1e-6}),
    );
    assert_like(&converted, json!({"model_type": "gemma3_text"}));
    for ollamas in [
        converted
            .clone()
            .with("gemma3.mm.tokens_per_image", json!(256)),
        converted.with_factors("v.post_ln", &[1.]),
    ] {
        assert_like(
            &ollamas,
            json!({"model_type": "gemma3_text", "rope_scaling": linear}),
        );
    }
}

#[test]
fn yarn_has_the_models_own_ramp_and_magnitude() {
    let magnitude = 1.0 + 0.1 * 8f64.ln();
    let repeated = json!({"rope.scaling.attn_factor": magnitude, "attention.sliding_window": 8});
    let neutral =
        |ramp| json!({"rope.scaling.yarn_attn_factor": 1.0, "rope.scaling.yarn_ext_factor": ramp});
    let mscales = |all_dim| {
        yarn(
            json!({"rope.scaling.beta_fast": 4.0, "rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": all_dim}),
            json!({"beta_fast": 4, "mscale": 1, "mscale_all_dim": all_dim}),
        )
    };
    let untruncated = || json!({"truncate": false});
    let cases = [
        (
            "gptoss",
            "gpt_oss",
            yarn(json!({"rope.scaling.type": null}), untruncated()),
            true,
        ),
        ("gpt-oss", "gpt_oss", yarn(json!({}), untruncated()), true),
        (
            "gpt-oss",
            "gpt_oss",
            yarn(json!({"rope.scaling.yarn_truncate": true}), json!({})),
            false,
        ),
        ("olmo3", "olmo3", yarn(repeated.clone(), json!({})), true),
        ("olmo2", "olmo3", yarn(repeated, json!({})), true),
        (
            "qwen2",
            "qwen2",
            yarn(
                json!({"rope.scaling.attn_factor": 2.0}),
                json!({"attention_factor": 2.0 * magnitude}),
            ),
            false,
        ),
        ("qwen2", "qwen2", yarn(neutral(1.0), json!({})), false),
        ("qwen3", "qwen3", yarn(neutral(-1.0), json!({})), false),
        (
            "laguna",
            "llama",
            yarn(json!({"rope.scaling.yarn_attn_factor": 1.0}), json!({})),
            false,
        ),
        ("mistral3", "llama", mscales(0.0), false),
        ("mistral3", "llama", mscales(1.0), false),
    ];
    for (architecture, model_type, (keys, scaling), departs) in cases {
        let source = json!({"model_type": model_type, "rope_theta": 5e5, "rope_scaling": scaling});
        let config = assert_like(&Gguf::new(architecture, keys), source);
        assert_eq!(
            noted(&config, NoteKind::Departure).len(),
            usize::from(departs),
            "{architecture}"
        );
    }
}

#[test]
fn ollamas_names_and_keys_are_read() {
    let sections = |model_type| json!({"model_type": model_type, "rope_theta": 1e4, "rope_scaling": {"mrope_section": [2, 1, 1]}});
    let laguna = json!({"attention.sliding_window": 8, "rope.freq_base": 5e5, "rope.partial_rotary_factor": 0.75,
        "rope.swa.freq_base": 2e4, "rope.swa.dimension_count": 8, "rope.swa.partial_rotary_factor": 1.0,
        "rope.swa.scaling.type": "linear", "rope.swa.scaling.factor": 1.0});
    let layer_types = [
        "full_attention",
        "sliding_attention",
        "sliding_attention",
        "sliding_attention",
    ]
    .repeat(3);
    let cases = [
        (
            "qwen25vl",
            json!({"rope.mrope_section": [2, 1, 1], "vision.rope.freq_base": 5.0}),
            sections("qwen2_vl_text"),
            Pairing::HalfSplit,
        ),
        (
            "glmocr",
            json!({"rope.mrope_section": [2, 1, 1], "rope.partial_rotary_factor": 1.0}),
            sections("glm_ocr_text"),
            Pairing::HalfSplit,
        ),
        (
            "qwen3vl",
            json!({"attention.key_length": 128}),
            json!({"model_type": "qwen3_vl_text", "head_dim": 128, "rope_theta": 1e4}),
            Pairing::HalfSplit,
        ),
        (
            "mllama",
            json!({"attention.cross_attention_layers": [3, 8]}),
            json!({"model_type": "mllama_text_model", "rope_theta": 1e4}),
            Pairing::Interleaved,
        ),
        (
            "glm4moelite",
            json!({"rope.dimension_count": 6}),
            json!({"model_type": "deepseek_v2", "qk_rope_head_dim": 6}),
            Pairing::Interleaved,
        ),
        (
            "deepseekocr",
            json!({}),
            json!({"model_type": "llama"}),
            Pairing::HalfSplit,
        ),
        (
            "bitnet-b1.58",
            json!({}),
            json!({"model_type": "llama"}),
            Pairing::HalfSplit,
        ),
        (
            "laguna",
            laguna.clone(),
            json!({"model_type": "laguna", "layer_types": layer_types, "rope_parameters": {
            "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.75}, "sliding_attention": {"rope_theta": 2e4}}}),
            Pairing::HalfSplit,
        ),
    ];
    for (architecture, keys, source, pairing) in cases {
        let config = assert_like(&Gguf::new(architecture, keys), source);
        assert_eq!(
            config.split()[0].pairing().unwrap(),
            pairing,
            "{architecture}"
        );
    }
    let scaled = Gguf::new("laguna", laguna).with("laguna.rope.swa.scaling.factor", json!(2.0));
    assert_refused(scaled.read(), &["rope.swa.scaling.factor", "got 2"]);
    assert_refused(
        Gguf::new("qwen3vl", json!({})).read(),
        &["dimension_sections"],
    );
}

#[test]
fn blocks_that_are_not_ordinary_layers() -> Result<()> {
    let drafts = json!({"block_count": 2, "nextn_predict_layers": 2, "attention.sliding_window_pattern": [true, false]});
    let assistant = Gguf::new("gemma4-assistant", drafts).with_factors("rope_freqs", &[1.; 4]);
    assert_eq!(assistant.read()?.rotated_layers(), [0, 1]);
    for architecture in ["lfm2", "modern-bert"] {
        let file = Gguf::new(
            architecture,
            json!({"block_count": 4, "decision.block_count": 2}),
        );
        assert_eq!(file.read()?.rotated_layers(), [0, 1]);
    }
    let deci = Gguf::new(
        "deci",
        json!({"block_count": 3, "attention.head_count_kv": [2, 0, 2]}),
    );
    assert_eq!(deci.read()?.rotated_layers(), [0, 2]);
    Ok(())
}

#[test]
fn a_file_with_no_rotation_says_what_it_is_and_what_to_pass() {
    let named = |name| Gguf::default().with("general.architecture", json!(name));
    let adapter = Gguf::new("llama", json!({})).with("general.type", json!("adapter"));
    for (file, what) in [
        (named("flux"), "diffusion model"),
        (named("my_dit"), "no sizes"),
        (Gguf::new("clip", json!({})), "projector"),
        (Gguf::default(), "general.architecture is missing"),
        (adapter, "adapter"),
    ] {
        assert_refused(file.read(), &[what, "config.json"]);
        assert_refused(
            file.read_with(ConfigReader::new().pairing(Pairing::HalfSplit)),
            &[what],
        );
    }
}

#[test]
fn parts_must_be_whole_and_agree() {
    let read = |parts: [Vec<u8>; 2]| ConfigReader::new().read_gguf_parts(parts.map(Cursor::new));
    let first = Gguf::new("llama", json!({}))
        .with_factors("rope_freqs", &[2.; 4])
        .part(1, 2)
        .bytes();
    let second = |factor| {
        Gguf::default()
            .with_factors("rope_freqs", &[factor; 4])
            .part(2, 2)
            .bytes()
    };
    read([first.clone(), second(2.)]).unwrap();
    assert_refused(
        read([first.clone(), second(3.)]),
        &["rope_freqs.weight", "parts 1 and 2"],
    );
    assert_refused(
        read([first, second(2.)[..40].to_vec()]),
        &["file 2", "truncated"],
    );
}
