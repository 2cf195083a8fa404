//! `inspect` on configs, GGUF files and folders.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common;
use writer::Gguf;

#[path = "../../../tests/gguf/writer.rs"]
#[allow(dead_code, reason = "these tests only write files")]
mod writer;

/// A config of this type with heads of 32 channels, and further keys.
fn model(model_type: &str, mut keys: Value) -> Value {
    keys["model_type"] = json!(model_type);
    keys["hidden_size"] = json!(128);
    keys["num_attention_heads"] = json!(4);
    keys
}

/// A folder with a `config.json`, in which the examples run.
struct Folder(TempDir);

impl Folder {
    fn new(config: &Value) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        Self(folder)
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.0.path().join(name), bytes).unwrap();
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
fn it_shows_each_layer_type_with_origins_and_notes() {
    let text = json!({"num_hidden_layers": 7, "rope_local_base_freq": 500, 
        "rope_scaling": {"rope_type": "linear", "factor": 8, "beta_fast": 16}});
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
    assert_has_line(
        &shown,
        &["note: text_config.rope_scaling.beta_fast has no effect"],
    );
}

#[test]
fn it_writes_json_for_both_towers_at_a_length() {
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
fn the_flags_that_an_error_names_work() {
    let folder = Folder::new(&model("mine", json!({})));
    let flags = [
        "--pairing",
        "rope_theta in --rope",
        "partial_rotary_factor in --rope",
    ];
    assert_has_line(&folder.run("inspect config.json").unwrap_err(), &flags);
    let rope = r#"--rope {"rope_theta":5e5,"partial_rotary_factor":0.5}"#;
    let shown = folder.run(&format!("inspect config.json --pairing interleaved {rope}"));
    assert_has_line(&shown.unwrap(), &["rotated channels", "0..16"]);
}

#[test]
fn it_shows_the_scale_on_q_of_the_layers_that_have_one() {
    let folder = Folder::new(&model("llama4_text", json!({"num_hidden_layers": 8})));
    let shown = folder.run("inspect config.json --seq-len 8192").unwrap();
    assert_has_line(&shown, &["layers 3, 7 scale q by 1.069315 at length 8192"]);
    assert_eq!(shown.matches("scale q").count(), 1);
    let plain = Folder::new(&model("llama", json!({}))).run("inspect config.json");
    assert!(!plain.unwrap().contains("scale q"));
}

#[test]
fn it_shows_each_value_of_the_rule_for_ids_or_why_there_is_none() {
    let config = json!({"model_type": "qwen2_5_vl", "vision_config": {"tokens_per_second": 2}});
    let folder = Folder::new(&config);
    let shown = folder.run("inspect config.json").unwrap();
    assert_has_line(&shown, &["2", "file: vision_config.tokens_per_second"]);
    assert_has_line(&shown, &["window_size", "model default"]);
    let report: Value = folder
        .run("inspect config.json --json")
        .unwrap()
        .parse()
        .unwrap();
    assert_eq!(report["towers"][1]["position_ids"]["input"], "patches");

    let shown = Folder::new(&json!({"model_type": "minicpmv4_7"})).run("inspect config.json");
    assert_has_line(&shown.unwrap(), &["no position ids: ", "minicpmv4_7"]);
}

#[test]
fn it_takes_a_gguf_file_under_any_name_or_a_folder() {
    let folder = Folder::new(&json!({"model_type": "qwen3"}));
    folder.write(
        "blob",
        &Gguf::new("smollm3", json!({"rope.freq_base": 16.0})).bytes(),
    );
    let shown = folder.run("inspect blob").unwrap();
    assert_has_line(&shown, &["file: smollm3.rope.freq_base"]);
    assert_has_line(&shown, &["layers 3, 7, 11 are not rotated"]);
    folder.write("page.gguf", b"<html>");
    assert_has_line(
        &folder.run("inspect page.gguf").unwrap_err(),
        &["must start with \"GGUF\""],
    );
    folder.write("mine.gguf", &Gguf::new("mine", json!({})).bytes());
    assert_has_line(
        &folder.run("inspect mine.gguf").unwrap_err(),
        &["--pairing"],
    );
    let shown = folder.run("inspect mine.gguf --pairing interleaved");
    assert_has_line(&shown.unwrap(), &["interleaved"]);

    assert_has_line(&folder.run("inspect .").unwrap(), &["text tower (qwen3)"]);
    fs::remove_file(folder.0.path().join("config.json")).unwrap();
    assert_has_line(
        &folder.run("inspect .").unwrap_err(),
        &["has no config.json"],
    );
    assert_has_line(
        &folder.run("inspect absent").unwrap_err(),
        &["hub id", "absent"],
    );
}

/// Writes a part of a split model, whose last part has its factors, and returns the file's name.
fn write_part(folder: &Folder, number: usize, count: usize) -> String {
    let part = match number {
        1 => Gguf::new("llama", json!({})),
        _ if number == count => Gguf::default().with_factors("rope_freqs", &[2.; 4]),
        _ => Gguf::default(),
    };
    let name = format!("a-b-{number:05}-of-{count:05}.gguf");
    folder.write(&name, &part.part(number, count).bytes());
    name
}

#[test]
fn it_finds_the_other_parts_of_a_split_model() {
    let folder = Folder::new(&json!({}));
    let first = write_part(&folder, 1, 2);
    let missing = ["-00002-of-00002.gguf", "keep all parts in one folder"];
    assert_has_line(
        &folder.run(&format!("inspect {first}")).unwrap_err(),
        &missing,
    );
    for name in [first, write_part(&folder, 2, 2)] {
        let shown = folder.run(&format!("inspect {name}")).unwrap();
        assert_has_line(&shown, &["file: rope_freqs.weight"]);
    }
}

#[test]
#[cfg_attr(not(unix), ignore = "needs a shell with ulimit")]
fn thousands_of_parts_are_read_one_at_a_time() {
    const COUNT: usize = 1762;
    let folder = Folder::new(&json!({}));
    let names: Vec<_> = (1..=COUNT)
        .map(|number| write_part(&folder, number, COUNT))
        .collect();
    let inspect = || {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"ulimit -n 256 && exec "$0" "$1""#]);
        shell
            .arg(common::example("inspect").get_program())
            .arg(&names[0]);
        let run = shell.current_dir(&folder.0).output().unwrap();
        String::from_utf8([run.stdout, run.stderr].concat()).unwrap()
    };
    assert_has_line(&inspect(), &["rope_freqs.weight"]);
    folder.write(&names[899], b"GGUF");
    assert_has_line(&inspect(), &["error: ", &names[899], "truncated"]);
}
