//! Reading configs: files as people save them, overrides, notes, layers and limits.

mod advice;
mod choices;
#[path = "../common/mod.rs"]
mod common;
mod dialects;
#[cfg(feature = "candle")]
mod embeddings;
mod files;
mod in_code;
mod layers;
mod mutations;
mod notes;
mod overrides;
mod own_code;
mod own_type;
mod query_scale;
mod record;
mod refusals;
mod rows;
mod towers;
mod unread;
mod untyped;

use std::fmt::{Debug, Display};

use candle_rope::{ConfigReader, Error, ErrorKind, NoteKind, Origin, RopeConfig};
use serde_json::{Value, json};

/// A config of this type with heads of 32 channels, and further keys.
fn model(model_type: &str, keys: Value) -> Value {
    let mut config =
        json!({"model_type": model_type, "hidden_size": 128, "num_attention_heads": 4});
    let (Value::Object(base), Value::Object(keys)) = (&mut config, keys) else {
        panic!("keys must be an object");
    };
    base.extend(keys);
    config
}

#[track_caller]
fn read(config: &Value) -> RopeConfig {
    RopeConfig::from_json(config.to_string()).unwrap()
}

/// Asserts a failure whose message, without any backtrace, holds each of `words`.
#[track_caller]
fn assert_refused<T: Debug, E: Display>(outcome: Result<T, E>, words: &[&str]) {
    let error = outcome.unwrap_err().to_string();
    let message = error.lines().next().unwrap();
    for word in words {
        assert!(message.contains(word), "{word:?} is not in {message:?}");
    }
}

/// Asserts that a file is refused with this kind and these words, and reads it with `advised`.
#[track_caller]
fn follow_advice(
    file: &Value,
    kind: ErrorKind,
    words: &[&str],
    advised: ConfigReader,
) -> RopeConfig {
    let outcome = RopeConfig::from_value(file);
    assert_eq!(outcome.as_ref().map_err(Error::kind), Err(kind), "{file}");
    assert_refused(outcome, words);
    advised.read_value(file).unwrap()
}

/// The lines of a fixture.
fn fixture(name: &str) -> Vec<Value> {
    let lines = std::fs::read_to_string(common::fixtures().join(name)).unwrap();
    let case = |line| serde_json::from_str(line).unwrap();
    lines.lines().map(case).collect()
}

#[track_caller]
fn setting(config: &RopeConfig, key: &str) -> (Value, Origin) {
    let settings = config.settings().unwrap();
    let setting = settings
        .iter()
        .find(|setting| setting.key() == key)
        .unwrap();
    (setting.value().clone(), setting.origin())
}

fn noted(config: &RopeConfig, kind: NoteKind) -> Vec<&str> {
    let notes = config.notes().iter().filter(|note| note.kind() == kind);
    notes.map(|note| note.key()).collect()
}

#[track_caller]
fn assert_same_rotation(a: &RopeConfig, b: &RopeConfig) {
    for seq_len in [1, 1 << 20] {
        assert_eq!(
            a.frequencies(seq_len).unwrap(),
            b.frequencies(seq_len).unwrap()
        );
    }
    assert_eq!(a.rotary_channels().unwrap(), b.rotary_channels().unwrap());
    assert_eq!(a.pairing().unwrap(), b.pairing().unwrap());
}
