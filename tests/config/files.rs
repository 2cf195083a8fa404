//! Files as they are really saved, and files beyond the limits.

use candle_rope::{ConfigReader, NoteKind, RopeConfig};
use serde_json::json;

use crate::{assert_refused, assert_same_rotation, model, noted, read, setting};

const CLEAN: &str = r#"{
  "model_type": "llama",
  "head_dim": 32,
  "rope_theta": 1e11,
  "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 8192}
}"#;

fn with_key(entry: &str) -> String {
    CLEAN.replacen('{', &format!("{{{entry},"), 1)
}

#[test]
fn other_ways_to_save_a_file_give_the_same_rotation() {
    let nulls = r#""attention_factor": null, "beta_fast": null, "mscale": null, "factor""#;
    let files = [
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace("8192", "8192.0").replace("32", "3.2e1"),
        CLEAN.replace("1e11", "100000000000"),
        CLEAN.replace(r#""factor""#, nulls),
        with_key(r#""rope_parameters": null, "partial_rotary_factor": null, "layer_types": null"#),
        with_key(r#""time_step_limit": [0.0, Infinity], "loss": NaN, "floor": -Infinity"#),
        with_key(r#""model_max_length": 1000000000000000019884624838656"#),
        with_key(r#""rope_theta": 1e11"#),
    ];
    let clean = RopeConfig::from_json(CLEAN).unwrap();
    for file in files {
        let config = RopeConfig::from_json(&file).unwrap();
        assert_same_rotation(&config, &clean);
        assert_eq!(config.notes(), [], "{file}");
    }
}

#[test]
fn a_rope_key_must_be_finite() {
    for value in [
        "NaN",
        "Infinity",
        "-Infinity",
        r#"{"__float__": "Infinity"}"#,
    ] {
        let file = CLEAN.replace("1e11", value);
        assert_refused(RopeConfig::from_json(file), &["rope_theta", "finite"]);
    }
    let unused = CLEAN.replace(r#""factor""#, r#""low_freq_factor": NaN, "factor""#);
    assert_refused(
        RopeConfig::from_json(unused),
        &["rope_scaling.low_freq_factor", "NaN"],
    );
}

#[test]
fn a_key_given_twice_is_noted_and_the_last_wins() {
    let config = RopeConfig::from_json(with_key(r#""rope_theta": 500, "vocab": 1, "vocab": 2"#));
    let config = config.unwrap();
    assert_eq!(setting(&config, "rope_theta").0, json!(100_000_000_000_u64));
    assert_eq!(noted(&config, NoteKind::NoEffect), ["rope_theta"]);
}

#[test]
fn what_is_no_config_is_refused_with_the_cause() {
    let utf16: Vec<u8> = format!("\u{feff}{CLEAN}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let cases: [(&[u8], &str); 6] = [
        (b"{\n  \"a\": 1,\n}", "line 3 column 1"),
        (b"", "invalid JSON"),
        (b"{} {}", "trailing characters"),
        (b"[1, 2]", "must be a JSON object, got [1,2]"),
        (br#"{"eos_token_id": 2}"#, "no model config"),
        (&utf16, "UTF-8"),
    ];
    for (file, cause) in cases {
        assert_refused(RopeConfig::from_json(file), &[cause]);
    }
}

#[test]
fn size_and_nesting_have_limits() {
    let mut file = CLEAN.as_bytes().to_vec();
    file.resize(ConfigReader::MAX_BYTES + 1, b' ');
    assert_refused(RopeConfig::from_json(&file), &["16 MiB"]);
    assert!(RopeConfig::from_json(&file[..ConfigReader::MAX_BYTES]).is_ok());

    let nested = |depth| {
        with_key(&format!(
            r#""a": {}{}"#,
            "[".repeat(depth),
            "]".repeat(depth)
        ))
    };
    assert!(RopeConfig::from_json(nested(63)).is_ok());
    for depth in [64, 1_000_000] {
        assert_refused(
            RopeConfig::from_json(nested(depth)),
            &["64 levels", "line 1"],
        );
    }
}

#[test]
fn heads_and_layers_have_limits() {
    let parse = |keys| RopeConfig::from_json(model("llama", keys).to_string());
    assert_eq!(
        parse(json!({"head_dim": 16384}))
            .unwrap()
            .head_dim()
            .unwrap(),
        16384
    );
    assert_refused(
        parse(json!({"head_dim": 16386})),
        &["head_dim", "16384", "16386"],
    );
    assert_refused(
        parse(json!({"hidden_size": 1e15})),
        &["hidden_size", "16384"],
    );
    assert_eq!(
        parse(json!({"num_hidden_layers": 10000}))
            .unwrap()
            .layer_count(),
        Some(10000)
    );
    assert_refused(
        parse(json!({"num_hidden_layers": 1e12})),
        &["num_hidden_layers", "10000"],
    );
    let types: Vec<_> = (0..257).map(|i| format!("type_{i}")).collect();
    assert_refused(
        parse(json!({"layer_types": types})),
        &["layer_types", "256"],
    );
}

#[test]
fn text_from_a_file_stays_short_and_on_one_line() {
    let noisy = format!("\u{1b}[2J\n{}", "x".repeat(100_000));
    let config = read(&model("llama", json!({&noisy: {"rope_theta": 1}})));
    let note = config.notes()[0].to_string();
    assert!(
        note.len() < 250 && !note.contains(char::is_control),
        "{note}"
    );
    assert_refused(
        RopeConfig::from_json(model(&noisy, json!({})).to_string()),
        &["x…", "convention"],
    );
}

#[test]
fn unread_keys_have_a_limit() {
    let blocks = |count| {
        model(
            "llama",
            json!({"blocks": vec![json!({"rope_x": 1}); count]}),
        )
    };
    assert_eq!(read(&blocks(10_000)).notes().len(), 10_000);
    assert_refused(
        RopeConfig::from_value(&blocks(10_001)),
        &["10000", "blocks[10000]"],
    );
}
