//! What each key and tensor does, where it came from, and what is said when it does nothing.

use anyhow::Result;
use candle_rope::{NoteKind, Origin, RopeConfig};
use serde_json::{Value, json};

use crate::writer::Gguf;
use crate::{assert_close, assert_refused, noted};

/// YaRN by 4 that leaves the first pair alone and slows the others, and then `keys`.
fn yarn(architecture: &str, mut keys: Value) -> Gguf {
    keys["rope.scaling.type"] = json!("yarn");
    keys["rope.scaling.factor"] = json!(4.0);
    keys["rope.scaling.original_context_length"] = json!(7);
    keys["rope.dimension_count"] = json!(8);
    Gguf::new(architecture, keys)
}

fn magnitude(mscale: f64) -> f64 {
    1.0 + 0.1 * mscale * 4f64.ln()
}

fn attention_factor(config: &RopeConfig) -> f64 {
    config.frequencies(1).unwrap().attention_factor()
}

#[test]
fn settings_name_their_keys_and_tensors() -> Result<()> {
    let gguf = Gguf::new("llama", json!({"rope.freq_base": 500000.0}));
    let config = gguf.with_factors("rope_freqs", &[1., 1., 2., 8.]).read()?;
    let source = |key| {
        let setting = config.settings().unwrap().iter().find(|s| s.key() == key);
        setting.map(|s| (s.origin(), s.source())).unwrap()
    };
    assert_eq!(source("rope_theta"), (Origin::File, "llama.rope.freq_base"));
    assert_eq!(
        source("frequency_factors"),
        (Origin::File, "rope_freqs.weight")
    );
    let formula = "llama.embedding_length / llama.attention.head_count";
    assert_eq!(source("head_dim"), (Origin::Derived, formula));
    assert_eq!(source("pairing").0, Origin::Default);
    assert_eq!(
        (config.model_type(), config.notes()),
        (Some("llama"), &[][..])
    );
    Ok(())
}

#[test]
fn factor_tensors_combine_with_any_scaling() -> Result<()> {
    let keys = json!({"rope.scaling.attn_factor": 1.5});
    let config = yarn("llama", keys)
        .with_factors("rope_freqs", &[2., 2., 2., 5.])
        .read()?;
    assert_close(
        config.frequencies(1)?.inv_freq(),
        &[0.5, 0.0125, 0.00125, 0.00005],
        "yarn",
    );
    assert_close(
        &[attention_factor(&config)],
        &[1.5 * magnitude(1.0)],
        "yarn",
    );

    let keys = json!({"rope.scaling.type": "longrope", "rope.scaling.factor": 2.0,
        "rope.scaling.original_context_length": 100, "rope.scaling.attn_factor": 1.25});
    let config = Gguf::new("llama", keys)
        .with_factors("rope_factors_short", &[1.; 4])
        .with_factors("rope_factors_long", &[4.; 4])
        .read()?;
    assert_eq!(config.frequencies(100)?.inv_freq()[0], 0.5);
    assert_eq!(config.frequencies(101)?.inv_freq()[0], 0.125);
    assert_eq!(attention_factor(&config), 1.25);
    assert_eq!(noted(&config, NoteKind::NoEffect), [""; 0]);
    Ok(())
}

#[test]
fn the_log_multiplier_means_what_it_does_in_each_architecture() -> Result<()> {
    let (whole, half) = (magnitude(1.0), magnitude(0.5));
    let cases = [
        ("deepseek2", 0.05, 1.0, half * half),
        ("deepseek2", 0.0, whole, whole * whole),
        ("deepseek32", 0.05, whole / half, whole * whole),
        ("glm-dsa", 0.1, 1.0, whole * whole),
        ("mistral3", 0.5, whole / half, 1.0),
        ("qwen2", 0.5, whole, 1.0),
    ];
    for (name, multiplier, attention, softmax) in cases {
        let config = yarn(
            name,
            json!({"rope.scaling.yarn_log_multiplier": multiplier}),
        )
        .read()?;
        let found = [attention_factor(&config), config.softmax_scale_factor()?];
        assert_close(&found, &[attention, softmax], name);
        assert_eq!(
            noted(&config, NoteKind::Departure).len(),
            usize::from(name == "glm-dsa")
        );
        assert_eq!(
            noted(&config, NoteKind::NoEffect).len(),
            usize::from(name == "qwen2")
        );
    }
    Ok(())
}

#[test]
fn grok_has_yarns_usual_magnitude_and_ramp() -> Result<()> {
    const KEY: &str = "rope.scaling.yarn_attn_factor";
    let config = yarn("grok", json!({KEY: 0.9})).read()?;
    assert_close(&[attention_factor(&config)], &[magnitude(1.0)], "grok");
    assert_eq!(noted(&config, NoteKind::NoEffect), [format!("grok.{KEY}")]);
    let other_ramp = yarn("grok", json!({"rope.scaling.yarn_ext_factor": 0.5}));
    assert_refused(other_ramp.read(), &["yarn_ext_factor", "got 0.5"]);
    Ok(())
}

#[test]
fn alpha_raises_the_base_of_hunyuan_alone() -> Result<()> {
    let read = |name| Gguf::new(name, json!({"rope.scaling.alpha": 8.0})).read();
    let slowest = read("hunyuan-dense")?.frequencies(1)?.inv_freq()[3];
    assert_close(&[slowest], &[0.001 / 8.0], "alpha");
    assert_eq!(
        noted(&read("qwen2")?, NoteKind::NoEffect),
        ["qwen2.rope.scaling.alpha"]
    );
    Ok(())
}

#[test]
fn what_has_no_effect_gets_a_note() -> Result<()> {
    let keys = json!({"rope.freq_base": 100.0, "rope.scaling.factor": 2.0, "rope.scale_linear": 3.0,
        "rope.scaling.yarn_beta_fast": 16.0, "rope.scaling.finetuned": true, "rope.novel": 1});
    let gguf = Gguf::new("qwen2", keys).with("llama.rope.freq_base", json!(5.0));
    let config = gguf.with_factors("rope_freqs", &[2.; 4]).read()?;
    let unused = [
        "llama.rope.freq_base",
        "qwen2.rope.novel",
        "qwen2.rope.scale_linear",
        "qwen2.rope.scaling.yarn_beta_fast",
        "rope_freqs.weight",
    ];
    assert_eq!(noted(&config, NoteKind::NoEffect), unused);
    assert_eq!(config.frequencies(1)?.inv_freq()[0], 0.5);
    Ok(())
}

#[test]
fn what_the_converter_drops_gets_a_reminder() -> Result<()> {
    let reminders = |name, keys| {
        let config = Gguf::new(name, keys).read().unwrap();
        noted(&config, NoteKind::Reminder).join(" ")
    };
    assert_eq!(reminders("stablelm", json!({})), "stablelm.rope.freq_base");
    assert_eq!(reminders("stablelm", json!({"rope.freq_base": 1e5})), "");
    assert_eq!(reminders("llama", json!({})), "");
    Ok(())
}

#[test]
#[rustfmt::skip]
fn bad_values_are_refused_by_name() {
    let keys = [
        ("rope.freq_base", json!(-1.0), "got -1"),
        ("rope.freq_base", json!("high"), "got \"high\""),
        ("rope.global.freq_base", json!(1e6), "llama.rope.freq_base is missing"),
        ("rope.scaling.factor", json!(-2.0), "got -2"),
        ("rope.scaling.attn_factor", json!(0.0), "got 0"),
        ("rope.scaling.type", json!(3), "got 3"),
        ("rope.dimension_count", json!(10), "got 10"),
        ("rope.dimension_count", json!(5), "even"),
        ("attention.head_count", json!(0), "got 0"),
        ("attention.head_count", json!([0, 0]), "some layer"),
        ("attention.key_length", json!(1 << 20), "16384"),
        ("embedding_length", json!(null), "missing"),
        ("block_count", json!(1 << 30), "10000"),
        ("nextn_predict_layers", json!(12), "got 12"),
    ];
    for (key, value, mention) in keys {
        assert_refused(Gguf::new("llama", json!({key: value})).read(), &[&format!("llama.{key}"), mention]);
    }
    for bad in [0.0, -1.0, f32::NAN, f32::INFINITY] {
        let gguf = Gguf::new("llama", json!({})).with_factors("rope_freqs", &[1., 1., bad, 1.]);
        assert_refused(gguf.read(), &["rope_freqs.weight[2]", "finite number above 0"]);
    }
    let with = |name, tensor, len| Gguf::new(name, json!({})).with_factors(tensor, &vec![1.; len]).read();
    assert_refused(with("llama", "rope_freqs", 3), &["rope_freqs.weight", "4 rotated pairs, got 3"]);
    assert_refused(with("phi3", "rope_factors_long", 4), &["rope_factors_short.weight", "missing"]);
    let gemma4 = Gguf::new("gemma4", json!({"attention.sliding_window_pattern": vec![false; 12]}));
    assert_refused(gemma4.read(), &["rope_freqs.weight", "missing"]);
    assert_refused(Gguf::default().read(), &["general.architecture is missing"]);
}
