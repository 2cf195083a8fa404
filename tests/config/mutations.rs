//! Whatever is done to a valid config, the result is a finite rotation or an error.

use std::cell::Cell;
use std::sync::LazyLock;

use candle_core::{DType, Device, Tensor};
use candle_rope::{ConfigReader, RopeConfig, RotaryEmbedding, Tower};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::common;

/// Keys that the configs may lack, and that are added as well as changed.
const FURTHER_KEYS: &str = "rope_type type rope_theta factor alpha beta_fast mscale mscale_all_dim \
    attention_factor partial_rotary_factor original_max_position_embeddings short_mscale \
    max_position_embeddings mrope_section rope_scaling rope_parameters full_attention rotary_dim \
    head_dim hidden_size num_attention_heads num_hidden_layers layer_types no_rope_layers \
    layer_rope_theta sliding_window_pattern first_k_dense_replace per_layer_config text_config \
    llm_config _class_name architectures axes_dims dim n_heads yarn rope_ratio use_mla";

static CONFIGS: LazyLock<Vec<Value>> = LazyLock::new(|| {
    let read = |name| std::fs::read_to_string(common::fixtures().join(name)).unwrap();
    // Rotation cases are few, but have by far the most keys to break.
    let lines =
        (read("rotations.jsonl") + &read("own_code.jsonl")).repeat(10) + &read("families.jsonl");
    let config = |line| serde_json::from_str::<Value>(line).unwrap()["config"].take();
    lines.lines().map(config).collect()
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

fn assert_finite(part: RopeConfig) -> candle_core::Result<()> {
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
    // Two positions keep the cache, and so the test, small.
    let Ok(part) = part.with_max_position_embeddings(2) else {
        return Ok(());
    };
    let rope = RotaryEmbedding::new(&part, &Device::Cpu)?;
    let ids = Tensor::full(
        u32::MAX,
        (rope.frequencies().axis_count(), 1, 1),
        &Device::Cpu,
    )?;
    let x = Tensor::ones((1, 1, 1, head_dim), DType::F32, &Device::Cpu)?;
    assert!(
        rope.at(&ids)?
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
                resolved.split().into_iter().try_for_each(assert_finite)?;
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
