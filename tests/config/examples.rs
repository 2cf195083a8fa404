//! `inspect` and `rotate` as a user runs them. `conformance` checks the numbers of `rotate`.

use std::collections::HashMap;
use std::fs;

use candle_core::{DType, Device, Tensor, safetensors};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{common, model};

/// A folder with a `config.json`, in which the examples run.
struct Folder(TempDir);

impl Folder {
    fn new(config: &Value) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        Self(folder)
    }

    /// Both output streams of a run that succeeds, or the one line of one that fails.
    fn run(&self, command_line: &str) -> Result<String, String> {
        let mut words = command_line.split(' ');
        let mut command = common::example(words.next().unwrap());
        let run = command.args(words).current_dir(&self.0).output().unwrap();
        let text = String::from_utf8([run.stdout, run.stderr].concat()).unwrap();
        if run.status.success() {
            return Ok(text);
        }
        assert!(
            text.starts_with("error: ") && text.lines().count() == 1,
            "{text}"
        );
        Err(text)
    }
}

#[track_caller]
fn assert_has_line(text: &str, words: &[&str]) {
    let matches = |line: &str| words.iter().all(|word| line.contains(word));
    assert!(
        text.lines().any(matches),
        "no line has {words:?} in:\n{text}"
    );
}

#[test]
fn inspect_shows_each_layer_type_with_origins_and_notes() {
    let text = json!({"num_hidden_layers": 7, "rope_local_base_freq": 500, "rope_thetta": 1});
    let folder = Folder::new(&json!({"model_type": "gemma3", "text_config": text}));
    let shown = folder.run("inspect config.json").unwrap();
    assert_has_line(&shown, &["sliding_attention layers 0-4, 6"]);
    assert_has_line(
        &shown,
        &[
            "rope_theta",
            "500",
            "file: text_config.rope_local_base_freq",
        ],
    );
    assert_has_line(&shown, &["rope_theta", "1000000", "model default"]);
    assert_has_line(&shown, &["note: text_config.rope_thetta has no effect"]);
}

#[test]
fn inspect_writes_json_for_both_towers_at_a_length() {
    let folder = Folder::new(&json!({"model_type": "qwen2_vl"}));
    let at = |length: usize| {
        let rope = r#"--rope {"type":"dynamic","factor":2}"#;
        let shown = folder.run(&format!(
            "inspect config.json --json {rope} --seq-len {length}"
        ));
        serde_json::from_str::<Value>(&shown.unwrap()).unwrap()["towers"].take()
    };
    let slowest = |towers: &Value| towers[0]["rotations"][0]["inv_freq"][63].as_f64().unwrap();
    assert!((slowest(&at(32768)) / slowest(&at(65536)) - 3.0).abs() < 1e-9);
    assert_eq!(at(1)[1]["tower"], "vision");
    assert_eq!(at(1)[1]["rotations"][0]["head_dim"], 80);
}

#[test]
fn the_plot_has_two_dots_for_each_pair_and_keeps_names_as_text() {
    let folder = Folder::new(&model("llama", json!({"layer_types": ["<b>&\u{1}"]})));
    folder.run("inspect config.json --plot out.svg").unwrap();
    let svg = fs::read_to_string(folder.0.path().join("out.svg")).unwrap();
    let in_legend = 2;
    assert_eq!(svg.matches("<circle").count(), 2 * 16 + in_legend);
    assert!(svg.contains(r"&lt;b&gt;&amp;\u{1}") && svg.contains("context length: 2048"));
}

#[test]
fn an_unknown_model_runs_with_a_stated_convention() {
    let folder = Folder::new(&model("mine", json!({})));
    assert_has_line(
        &folder.run("inspect config.json").unwrap_err(),
        &["mine", "convention"],
    );
    let shown = folder
        .run("inspect config.json --convention cohere")
        .unwrap();
    assert_has_line(&shown, &["pairing", "interleaved"]);
    assert_has_line(
        &folder.run("inspect missing.json").unwrap_err(),
        &["missing.json"],
    );
}

#[test]
fn rotate_shows_notes_and_names_the_tensor_at_fault() {
    let folder = Folder::new(&model("llama", json!({"rope_thetta": 1})));
    let run = |shapes: &[(&str, &[usize])]| {
        let zeros = |shape| Tensor::zeros(shape, DType::F32, &Device::Cpu).unwrap();
        let tensors: HashMap<_, _> = shapes
            .iter()
            .map(|&(name, shape)| (name, zeros(shape)))
            .collect();
        safetensors::save(&tensors, folder.0.path().join("in")).unwrap();
        folder.run("rotate --config config.json --input in --output out --cpu")
    };
    let (q, ids): ((_, &[usize]), (_, &[usize])) =
        (("q", &[1, 2, 3, 32]), ("position_ids", &[1, 3]));
    assert_has_line(&run(&[q, ids]).unwrap_err(), &["no tensor named k"]);
    assert_has_line(
        &run(&[q, ids, ("k", &[1, 1, 3, 16])]).unwrap_err(),
        &["k: ", "32"],
    );
    assert_has_line(
        &run(&[q, ids, ("k", &[1, 1, 3, 32])]).unwrap(),
        &["note: rope_thetta"],
    );
}
