//! Holds the settings, notes and error text of the fixtures to a record, so that a change to the
//! reader shows all that it changes. `ROPE_RECORD=1 cargo test --test config record` writes it anew.

use candle_rope::{ConfigReader, Origin, RopeConfig, Setting, Tower};
use serde_json::Value;

use crate::common;

fn setting(setting: &Setting) -> String {
    let (key, source) = (setting.key(), setting.source());
    let value = match setting.value() {
        Value::Array(items) if items.len() > 4 => format!("[{} items]", items.len()),
        value => value.to_string().replace('"', ""),
    };
    match setting.origin() {
        Origin::Default => format!("({key}={value})"),
        _ if source == key => format!("{key}={value}"),
        _ => format!("{key}={value} <- {source}"),
    }
}

fn describe(config: &RopeConfig) -> Vec<String> {
    let rotation = |part: &RopeConfig| {
        let settings: Vec<_> = part.settings().unwrap().iter().map(setting).collect();
        format!("{:?} {}", part.layer_types(), settings.join(", "))
    };
    let notes = config
        .notes()
        .iter()
        .map(|note| format!("{:?}: {note}", note.kind()));
    config.split().iter().map(rotation).chain(notes).collect()
}

#[test]
fn fixtures_read_as_recorded() {
    let read = |name| std::fs::read_to_string(common::fixtures().join(name)).unwrap();
    let mut record = String::new();
    for line in (read("rotations.jsonl") + &read("own_code.jsonl")).lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let tower = if case["tower"] == "vision" {
            Tower::Vision
        } else {
            Tower::Text
        };
        let lines = match ConfigReader::new().tower(tower).read_value(&case["config"]) {
            Ok(config) => describe(&config),
            Err(error) => error.to_string().lines().take(1).map(Into::into).collect(),
        };
        for line in lines {
            record += &format!("{}: {line}\n", case["name"].as_str().unwrap());
        }
    }
    if std::env::var_os("ROPE_RECORD").is_some() {
        std::fs::write(common::fixtures().join("record.txt"), &record).unwrap();
    }
    let recorded = read("record.txt");
    for (ours, recorded) in record.lines().zip(recorded.lines()) {
        assert_eq!(ours, recorded);
    }
    assert_eq!(record.lines().count(), recorded.lines().count());
}
