//! Reading a file into the caller's own type as well.

use candle_rope::{ConfigReader, Pairing, RopeConfig, RopeParameters, Tower};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{assert_refused, model, read};

#[derive(Debug, Deserialize, PartialEq)]
struct Config {
    hidden_size: usize,
    rope_theta: f32,
    seed: Option<u64>,
    #[serde(default)]
    windows: Vec<usize>,
}

#[test]
fn one_parse_gives_both_and_neither_loses_a_key() {
    let json =
        "\u{feff}{\"model_type\": \"qwen2\", \"hidden_size\": 896.0, \"num_attention_heads\": 14,
        \"rope_theta\": 1000000, \"seed\": 18446744073709551615, \"limit\": Infinity}";
    let (own, rope) = RopeConfig::parse::<Config>(json).unwrap();
    let expected = Config {
        hidden_size: 896,
        rope_theta: 1e6,
        seed: Some(u64::MAX),
        windows: Vec::new(),
    };
    assert_eq!(own, expected);
    assert_eq!((rope.head_dim().unwrap(), rope.theta().unwrap()), (64, 1e6));
    assert_eq!(rope, RopeConfig::from_json(json).unwrap());
}

#[test]
fn an_error_in_the_own_type_names_the_key() {
    let file = model("llama", json!({"rope_theta": 5, "windows": [1, "two"]}));
    let outcome = RopeConfig::parse::<Config>(file.to_string());
    assert_refused(outcome, &["Config", "windows[1]", "two"]);
}

#[test]
fn a_value_serves_both_towers() {
    let (file, text) = RopeConfig::parse::<Value>(r#"{"model_type": "qwen2_vl"}"#).unwrap();
    let vision = ConfigReader::new().tower(Tower::Vision).read_value(&file);
    assert_eq!(text, RopeConfig::from_value(&file).unwrap());
    assert_eq!(vision.unwrap().rope_type().unwrap(), "axial");
}

#[test]
fn a_value_has_the_limits_of_a_file() {
    let nested = |depth| {
        let inner = (0..depth).fold(json!(1), |inner, _| json!([inner]));
        RopeConfig::from_value(&model("llama", json!({"a": inner})))
    };
    assert!(nested(63).is_ok());
    assert_refused(nested(64), &["64 levels"]);
    assert_refused(RopeConfig::from_value(&json!([1])), &["JSON object", "[1]"]);
}

#[test]
fn configs_are_equal_if_they_rotate_alike() {
    let llama = || read(&model("llama", json!({})));
    let stated = read(&model(
        "llama",
        json!({"rope_scaling": {"type": "linear", "factor": 2}}),
    ));
    assert_eq!(
        stated,
        llama()
            .with_parameters(RopeParameters::linear(2.0))
            .unwrap()
    );
    let others = [
        stated,
        llama().with_pairing(Pairing::Interleaved).unwrap(),
        read(&model("llama", json!({"rope_theta": 500}))),
        read(&model("llama", json!({"num_hidden_layers": 2}))),
    ];
    for other in others {
        assert_ne!(other, llama());
    }
}
