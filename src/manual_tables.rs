//! Holds the manual's tables of models and keys to the tables in the code.

use std::collections::BTreeSet;

use crate::RopeConfig;
use crate::config::{ROPE_TYPES, limits};
use crate::models::{self, Known};

const CONFIGS: &str = include_str!("../docs/configs.md");
const GGUF: &str = include_str!("../docs/gguf.md");
const MODELS: &str = include_str!("../docs/models.md");

/// The cells of the first table under a heading.
fn table<'a>(page: &'a str, heading: &str) -> Vec<Vec<&'a str>> {
    let lines = page
        .lines()
        .skip_while(|line| line.strip_prefix("## ") != Some(heading));
    let rows = lines
        .skip_while(|line| !line.starts_with('|'))
        .take_while(|line| line.starts_with('|'));
    let cells = |row: &'a str| row.split('|').skip(1).map(str::trim).collect();
    let table: Vec<_> = rows.skip(2).map(cells).collect();
    assert!(!table.is_empty(), "there is no table under {heading}");
    table
}

fn code_in(cell: &str) -> impl Iterator<Item = &str> {
    cell.split('`').skip(1).step_by(2)
}

/// The names in one column of a table in the page on models.
fn names(heading: &str, column: usize) -> BTreeSet<&'static str> {
    let rows = table(MODELS, heading).into_iter();
    rows.flat_map(|row| code_in(row[column])).collect()
}

#[test]
fn the_refused_models_are_those_of_the_code() {
    let refused = models::all().filter(|(_, known)| matches!(known, Known::Refused(_)));
    // Another page lists the diffusion transformers.
    let diffusion = models::diffusion::REFUSED.iter();
    let elsewhere: Vec<_> = diffusion
        .flat_map(|(names, _)| names.split_whitespace())
        .collect();
    let refused = refused
        .map(|(name, _)| name)
        .filter(|name| !elsewhere.contains(name));
    assert_eq!(names("Refused", 0), refused.collect());
}

#[test]
fn every_model_and_format_with_its_own_code_is_listed() {
    let listed = names("Models with code of their own", 0);
    let formats = names("Files with no `model_type`", 1);
    for (name, known) in models::all() {
        if matches!(known, Known::Family(row) if row.has_own_code && !row.is_only_tower) {
            assert!(listed.contains(name) || formats.contains(name), "{name}");
        }
    }
    let conditions = ["architectures", "use_mla: false"];
    for name in listed.iter().filter(|name| !conditions.contains(name)) {
        assert!(RopeConfig::supports_model_type(name), "{name}");
    }
}

#[test]
fn each_rope_type_has_the_keys_that_it_reads() {
    let rows = table(CONFIGS, "Rope types");
    assert_eq!(rows.len(), ROPE_TYPES.len());
    for (row, rope_type) in rows.iter().zip(ROPE_TYPES) {
        assert_eq!(code_in(row[0]).next(), Some(rope_type.name()));
        let in_full = |key| {
            if key == "L" {
                "original_max_position_embeddings"
            } else {
                key
            }
        };
        let listed: BTreeSet<_> = code_in(row[1])
            .chain(code_in(row[2]))
            .map(in_full)
            .collect();
        assert_eq!(listed, rope_type.keys().collect(), "{}", rope_type.name());
    }
}

#[test]
fn the_limits_are_those_of_the_code() {
    let rows = table(CONFIGS, "Files and limits");
    for (name, limit) in [
        ("File size", limits::MAX_BYTES >> 20),
        ("Nesting", limits::MAX_DEPTH),
        ("Values", limits::MAX_VALUES),
        ("Lists and objects", limits::MAX_COLLECTIONS),
        ("`head_dim`", limits::MAX_HEAD_DIM),
        ("Layers", limits::MAX_LAYERS),
        ("Kinds of layer", limits::MAX_CLASSES),
        ("Keys in", limits::MAX_PARAMETERS),
        ("Keys repeated", limits::MAX_CONFLICTS),
        ("Rope and size keys in objects", limits::MAX_UNREAD),
        ("Rope and size keys, in all", limits::MAX_ROPE_KEYS),
    ] {
        let row = rows
            .iter()
            .find(|row| row[0].starts_with(name))
            .expect(name);
        assert_eq!(
            row[1].replace(|c: char| !c.is_ascii_digit(), ""),
            limit.to_string(),
            "{name}"
        );
    }
}

#[test]
fn the_gguf_architectures_are_those_of_the_code() {
    assert!(GGUF.contains(&format!(
        "The crate reads {} of them",
        models::gguf::count()
    )));
    for row in table(GGUF, "Ollama's files") {
        code_in(row[0])
            .for_each(|name| assert!(RopeConfig::supports_gguf_architecture(name), "{name}"));
    }
}
