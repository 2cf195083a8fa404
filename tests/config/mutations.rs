//! Whatever is done to a valid config, the result is a finite rotation or an error, and a value
//! that it states is used, refused or reported.

use std::cell::Cell;
use std::sync::LazyLock;

use candle_rope::{ConfigReader, RopeConfig, Tower};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::fixture;

/// Keys that the configs may lack, and that are added as well as changed.
const FURTHER_KEYS: &str = "rope_type type rope_theta factor alpha beta_fast mscale mscale_all_dim \
    attention_factor partial_rotary_factor original_max_position_embeddings short_mscale \
    max_position_embeddings mrope_section rope_scaling rope_parameters full_attention rotary_dim \
    head_dim hidden_size num_attention_heads num_hidden_layers layer_types no_rope_layers \
    layer_rope_theta sliding_window_pattern first_k_dense_replace per_layer_config text_config \
    llm_config _class_name architectures axes_dims dim n_heads yarn rope_ratio use_mla attn_factor \
    llama_4_scaling_beta attn_scale floor_scale seq_length";

/// These are few, but have by far the most keys to break.
fn rotation_cases() -> Vec<Value> {
    [fixture("rotations.jsonl"), fixture("own_code.jsonl")].concat()
}

static CONFIGS: LazyLock<Vec<Value>> = LazyLock::new(|| {
    let often = std::iter::repeat_n(rotation_cases(), 10).flatten();
    let all = often.chain(fixture("families.jsonl"));
    all.map(|mut case| case["config"].take()).collect()
});

#[derive(Clone, Debug)]
struct Edit {
    object: Index,
    key: Index,
    /// `None` deletes the key.
    value: Option<Value>,
}

fn edit() -> impl Strategy<Value = Edit> {
    let odd = json!([
        null, true, -1, 0, 1, 2, 3, 7, 0.5, 1.000001, 1e-7, 1e-300, 1e15, 1e308, "", "NaN", "yarn",
        "dynamic", "longrope", "proportional", "axial", "gemma3", "cohere2_moe", [], [0], [1, 2, 3],
        [1e300], ["full_attention"], {}, {"0": {"head_dim": 2}}, {"full_attention": null},
        {"rope_type": "dynamic", "factor": 1e308}, {"type": "yarn", "factor": null}
    ]);
    let value = proptest::option::weighted(0.8, select(odd.as_array().unwrap().clone()));
    (any::<Index>(), any::<Index>(), value).prop_map(|(object, key, value)| Edit {
        object,
        key,
        value,
    })
}

fn object_pointers(value: &Value, pointer: String, found: &mut Vec<String>) {
    if let Value::Object(object) = value {
        for (key, inner) in object {
            object_pointers(inner, format!("{pointer}/{key}"), found);
        }
        found.push(pointer);
    }
}

fn apply(config: &mut Value, edit: Edit) {
    let mut pointers = Vec::new();
    object_pointers(config, String::new(), &mut pointers);
    let object = config
        .pointer_mut(edit.object.get::<String>(&pointers))
        .unwrap();
    let object = object.as_object_mut().unwrap();
    let present = object.keys().map(String::as_str).cycle().take(30);
    let keys: Vec<_> = present.chain(FURTHER_KEYS.split_whitespace()).collect();
    let key = edit.key.get(&keys).to_string();
    match edit.value {
        Some(value) => object.insert(key, value),
        None => object.remove(&key),
    };
}

fn assert_finite(part: RopeConfig) -> anyhow::Result<()> {
    let head_dim = part.head_dim()?;
    assert!(part.rotary_channels()?.end <= head_dim);
    assert!(part.softmax_scale_factor()?.is_finite());
    for seq_len in [0, 1, 5000, usize::MAX] {
        let frequencies = part.frequencies(seq_len)?;
        assert!(
            frequencies
                .inv_freq()
                .iter()
                .all(|f| f.is_finite() && *f >= 0.0)
        );
        assert!(frequencies.attention_factor().is_normal());
    }
    let (_, scale) = part.clone().take_query_scale()?;
    for (layer, position) in [(0, 0), (3, usize::MAX)] {
        assert!(scale.at(layer, position).is_normal());
    }
    #[cfg(feature = "candle")]
    assert_finite_result(part)?;
    Ok(())
}

#[cfg(feature = "candle")]
fn assert_finite_result(part: RopeConfig) -> anyhow::Result<()> {
    use candle_core::{DType, Device, Tensor};

    let head_dim = part.head_dim()?;
    // Two positions keep the cache, and so the test, small.
    let Ok(part) = part.with_max_position_embeddings(2) else {
        return Ok(());
    };
    let rope = candle_rope::RotaryEmbedding::new(&part.take_query_scale()?.0, &Device::Cpu)?;
    let ids = Tensor::full(
        u32::MAX,
        (rope.frequencies().axis_count(), 1, 1),
        &Device::Cpu,
    )?;
    let x = Tensor::ones((1, 1, 1, head_dim), DType::F32, &Device::Cpu)?;
    assert!(
        rope.at(candle_rope::Positions::from(&ids).with_seq_len(usize::MAX))?
            .apply_one(&x)?
            .sum_all()?
            .to_scalar::<f32>()?
            .is_finite()
    );
    Ok(())
}

#[test]
fn a_changed_config_is_finite_or_refused() {
    let cases = 3000;
    let mut runner = TestRunner::new(ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    });
    let accepted = Cell::new(0);
    let changes = (any::<Index>(), proptest::collection::vec(edit(), 1..4));
    let outcome = runner.run(&changes, |(config, edits)| {
        let mut config = config.get(&CONFIGS).clone();
        edits.into_iter().for_each(|edit| apply(&mut config, edit));
        for tower in [Tower::Text, Tower::Vision] {
            if let Ok(resolved) = ConfigReader::new().tower(tower).read(config.to_string()) {
                accepted.set(accepted.get() + 1);
                let outcome = resolved.split().into_iter().try_for_each(assert_finite);
                prop_assert!(outcome.is_ok(), "{config}: {outcome:?}");
            }
        }
        Ok(())
    });
    outcome.unwrap();
    // Most edits break a config, but a reader that refused them all would prove nothing.
    assert!(
        accepted.get() > cases / 6,
        "only {} were accepted",
        accepted.get()
    );
}

/// Two values for each key that are too far apart to give one rotation.
fn rival_values() -> Value {
    json!({
        "rope_theta": [7e3, 9e5], "partial_rotary_factor": [0.25, 0.5], "rotary_dim": [8, 16],
        "rope_interleaved": [false, true], "rope_unheard_of": [3, 5]
    })
}

/// The same for keys that belong in `rope_parameters` or `rope_scaling`.
fn rival_parameters() -> Value {
    json!({
        "factor": [3, 5], "alpha": [3, 5], "attention_factor": [3, 5], "short_mscale": [3, 5],
        "mscale": [3, 5], "mscale_all_dim": [3, 5], "beta_fast": [2, 900], "beta_slow": [0.01, 9],
        "low_freq_factor": [0.01, 1.5], "high_freq_factor": [2, 900], "factr": [3, 5],
        "original_max_position_embeddings": [40, 9000]
    })
}

/// The objects of a config that belong to a tower, or to its parameters.
fn objects_of(tower: Tower, config: &Value) -> Vec<String> {
    let is_there = |pointer: &&str| config.pointer(pointer).is_some();
    let places: &[&str] = match tower {
        Tower::Vision => &["/vision_config"],
        _ => &["/text_config", ""],
    };
    let Some(own) = places.iter().copied().find(is_there) else {
        return Vec::new();
    };
    let mut pointers = vec![own.to_owned()];
    for key in ["rope_parameters", "rope_scaling"] {
        let pointer = format!("{own}/{key}");
        if let Some(parameters) = config.pointer(&pointer) {
            object_pointers(parameters, pointer, &mut pointers);
        }
    }
    pointers
}

/// All that a config's rotation shows of itself, or `None` if `key` is refused or has a note.
fn silent_rotation(tower: Tower, config: &Value, key: &str) -> Option<impl PartialEq + use<>> {
    let config = ConfigReader::new().tower(tower).read_value(config).ok()?;
    let mut noted = config.notes().iter().flat_map(|note| note.key().split('.'));
    if noted.any(|part| part == key) {
        return None;
    }
    let describe = |part: &RopeConfig| {
        (
            [1, 5000, 1 << 20].map(|seq_len| part.frequencies(seq_len).unwrap()),
            (part.rotary_channels().unwrap(), part.pairing().unwrap()),
            (part.softmax_scale_factor().unwrap(), part.rotated_layers()),
        )
    };
    // DeepSeek V4 has this type even where no layer is of it.
    let parts = config
        .split()
        .into_iter()
        .chain(config.for_layer_type("main"));
    Some(parts.map(|part| describe(&part)).collect::<Vec<_>>())
}

#[test]
fn two_values_of_a_key_never_give_one_rotation_in_silence() {
    let (mut used, mut dropped) = (0, Vec::new());
    for case in rotation_cases() {
        let tower = match case["tower"].as_str() {
            Some("vision") => Tower::Vision,
            _ => Tower::Text,
        };
        for pointer in objects_of(tower, &case["config"]) {
            let parameters = pointer.contains("/rope_").then(rival_parameters);
            let object = case["config"].pointer(&pointer).unwrap();
            let is_dynamic = object["rope_type"] == "dynamic" || object["type"] == "dynamic";
            let tables = [Some(rival_values()), parameters];
            let rivals = tables.iter().flatten().filter_map(Value::as_object);
            for (key, values) in rivals.flatten() {
                let rotation = |value: &Value| {
                    let mut config = case["config"].clone();
                    config.pointer_mut(&pointer).unwrap()[key] = value.clone();
                    silent_rotation(tower, &config, key)
                };
                match rotation(&values[0]).and_then(|a| Some(a == rotation(&values[1])?)) {
                    // transformers' manual shows this key under `dynamic`, where its code ignores it.
                    Some(true) if key == "original_max_position_embeddings" && is_dynamic => {}
                    Some(true) => dropped.push(format!("{}: {pointer}/{key}", case["name"])),
                    Some(false) => used += 1,
                    None => {}
                }
            }
        }
    }
    // This model's factor is 1, and mscale multiplies the logarithm of that.
    assert_eq!(
        dropped,
        [r#""untyped-minicpm3": /rope_scaling/mscale_all_dim"#]
    );
    // A reader that had a note for every key would prove nothing.
    assert!(used > 400, "only {used} values were used");
}
