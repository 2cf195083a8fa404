//! `RopeConfig` from GGUF files, through the library and through `rotate`.

mod architectures;
mod cases;
#[path = "../common/mod.rs"]
mod common;
mod files;
mod overrides;
mod published;
mod scales;
#[cfg(feature = "candle")]
mod tensors;
mod values;
mod writer;

use candle_rope::{NoteKind, Result, RopeConfig};

#[track_caller]
fn assert_refused(outcome: Result<RopeConfig>, mentions: &[&str]) {
    let message = outcome.expect_err(mentions[0]).to_string();
    let line = message.lines().next().unwrap();
    for text in mentions {
        assert!(line.contains(text), "{text:?} is not in {line:?}");
    }
}

/// The keys that have a note of this kind.
fn noted(config: &RopeConfig, kind: NoteKind) -> Vec<&str> {
    let notes = config.notes().iter().filter(|note| note.kind() == kind);
    notes.map(|note| note.key()).collect()
}

/// The part of the config that a layer has, if it is rotated.
fn of_layer(config: &RopeConfig, layer: usize) -> Option<RopeConfig> {
    let mut parts = config.split().into_iter();
    parts.find(|part| part.rotated_layers().contains(&layer))
}

/// Files and llama.cpp hold f32, which this tolerance allows for.
#[track_caller]
fn assert_close(ours: &[f64], theirs: &[f64], what: &str) {
    assert_eq!(ours.len(), theirs.len(), "{what}");
    for (index, (ours, theirs)) in ours.iter().zip(theirs).enumerate() {
        // Gemma 4 stops a pair by dividing it by 1e30.
        let is_close = (ours - theirs).abs() <= 5e-6 * theirs.abs() + 1e-30;
        assert!(is_close, "{what}[{index}] is {ours}, expected {theirs}");
    }
}
