//! A scratch copy of a model, and checks of what an example does with it.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use serde_json::Value;
use tempfile::TempDir;
use tokenizers::Tokenizer;

use crate::common;

pub type Tensors = HashMap<String, Tensor>;

/// The `tiny_models` folder of the fixtures, and that of the conformance cases if there are any.
pub fn case_roots() -> impl Iterator<Item = PathBuf> {
    let roots = [Some(common::fixtures()), common::conformance()];
    roots
        .into_iter()
        .flatten()
        .map(|root| root.join("tiny_models"))
}

pub fn fixture(name: &str) -> PathBuf {
    common::fixtures().join("tiny_models").join(name)
}

pub fn read_json(path: impl AsRef<Path>) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

pub fn read_tensors(path: impl AsRef<Path>) -> Result<Tensors> {
    Ok(candle_core::safetensors::load(path, &Device::Cpu)?)
}

/// The largest difference between two tensors of one shape, or NaN if there is one.
pub fn distance(a: &Tensor, b: &Tensor) -> Result<f32> {
    let differences = (a - b)?.flatten_all()?.to_vec1::<f32>()?;
    Ok(differences
        .into_iter()
        .map(f32::abs)
        .max_by(f32::total_cmp)
        .unwrap_or(0.))
}

/// A model folder that a test may change.
pub struct Model {
    example: &'static str,
    folder: TempDir,
    /// What `--model` is given.
    pub name: &'static str,
}

impl Model {
    pub fn empty(example: &'static str) -> Result<Self> {
        Ok(Self {
            example,
            folder: TempDir::new()?,
            name: ".",
        })
    }

    /// Copies a case's files, and its weights if they belong to another case.
    pub fn of_case(example: &'static str, case: &Path) -> Result<Self> {
        let model = Self::empty(example)?;
        let weights = case.join(
            read_json(case.join("case.json"))?["weights"]
                .as_str()
                .unwrap(),
        );
        for entry in case.read_dir()? {
            model.copy(&entry?.path())?;
        }
        model.copy(&weights)?;
        Ok(model)
    }

    /// The fixture that has the example's name, which has a tokenizer.
    pub fn tiny(example: &'static str) -> Result<Self> {
        Self::of_case(example, &fixture(example))
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    pub fn copy(&self, file: &Path) -> Result<()> {
        self.write(file.file_name().unwrap().to_str().unwrap(), fs::read(file)?)
    }

    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.path(file), content)?)
    }

    pub fn remove(&self, file: &str) -> Result<()> {
        Ok(fs::remove_file(self.path(file))?)
    }

    /// Replaces top-level keys of a JSON file.
    pub fn set(&self, file: &str, keys: &Value) -> Result<()> {
        let mut json = read_json(self.path(file))?;
        json.as_object_mut()
            .unwrap()
            .extend(keys.as_object().unwrap().clone());
        self.write(file, json.to_string())
    }

    pub fn edit_tensors(&self, file: &str, edit: impl FnOnce(&mut Tensors)) -> Result<()> {
        let mut tensors = read_tensors(self.path(file))?;
        edit(&mut tensors);
        Ok(candle_core::safetensors::save(&tensors, self.path(file))?)
    }

    /// The example, run inside the folder so that `args` can name its files.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = common::example(self.example);
        command
            .current_dir(&self.folder)
            .args(["--cpu", "--model", self.name])
            .args(args);
        command
    }

    /// Expects success, and returns stdout and stderr.
    pub fn run(&self, args: &[&str]) -> Result<(String, String)> {
        let output = self.command(args).output()?;
        let stderr = String::from_utf8(output.stderr)?;
        ensure!(output.status.success(), "{args:?} failed: {stderr}");
        Ok((String::from_utf8(output.stdout)?, stderr))
    }

    #[track_caller]
    pub fn assert_refuses(&self, args: &[&str], mentions: &[&str]) {
        assert_refused(self.command(args), mentions);
    }

    pub fn replay(&self, args: &[&str]) -> Result<Tensors> {
        self.run(&[REPLAY, args].concat())?;
        read_tensors(self.path("output.safetensors"))
    }

    /// How far the logits of a replay are from those that the case expects.
    pub fn replay_error(&self, args: &[&str]) -> Result<f32> {
        let found = self.replay(args)?;
        let expected = read_tensors(self.path("expected.safetensors"))?;
        let error = |name| distance(&found[name], &expected[name]);
        Ok(std::cmp::max_by(
            error("prompt_logits")?,
            error("decode_logits")?,
            f32::total_cmp,
        ))
    }

    pub fn check_replay(&self, args: &[&str]) -> Result<()> {
        let atol = read_json(self.path("case.json"))?["atol"].as_f64().unwrap();
        let error = f64::from(self.replay_error(args)?);
        ensure!(
            error <= atol,
            "the logits are {error} away, and atol is {atol}"
        );
        Ok(())
    }

    /// Checks the prompt's length and the answer against chat.json, which transformers made.
    pub fn check_chat(&self, args: &[&str]) -> Result<()> {
        let chat = read_json(self.path("chat.json"))?;
        let (prompt, max_tokens) = (
            chat["prompt"].as_str().unwrap(),
            chat["max_tokens"].to_string(),
        );
        let flags = ["--prompt", prompt, "--max-tokens", &max_tokens];
        let (stdout, stderr) = self.run(&[&flags, args].concat())?;
        assert_eq!(stdout, format!("{}\n", chat["answer"].as_str().unwrap()));
        assert_eq!(chat["prompt_tokens"], prefilled_tokens(&stderr));
        Ok(())
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let tokenizer = Tokenizer::from_file(self.path("tokenizer.json"));
        let encoding = tokenizer.and_then(|tokenizer| tokenizer.encode(text, true));
        Ok(encoding.map_err(anyhow::Error::msg)?.get_ids().to_vec())
    }

    /// The logits of `ids` as `[tokens, vocab]`. Those after `prompt_len` are decoded one by one.
    pub fn logits_of(&self, ids: &[u32], prompt_len: usize, args: &[&str]) -> Result<Tensor> {
        let row = |ids: &[u32]| Tensor::from_slice(ids, (1, ids.len()), &Device::Cpu);
        let (prompt, steps) = ids.split_at(prompt_len);
        let input = HashMap::from([("input_ids", row(prompt)?), ("decode_ids", row(steps)?)]);
        candle_core::safetensors::save(&input, self.path("input.safetensors"))?;
        let output = self.replay(args)?;
        Ok(Tensor::cat(&[&output["prompt_logits"], &output["decode_logits"]], 1)?.squeeze(0)?)
    }

    /// Holds `--perplexity` to what decoding the text after `prompt_len` tokens gives.
    pub fn check_perplexity_of_decoding(
        &self,
        text: &str,
        prompt_len: usize,
        args: &[&str],
    ) -> Result<()> {
        self.write("text.txt", text)?;
        let (table, _) = self.run(&[&["--perplexity", "text.txt"], args].concat())?;
        let printed: f32 = table.split_whitespace().last().unwrap().parse()?;

        let ids = self.encode(text)?;
        let logits = self.logits_of(&ids[..ids.len() - 1], prompt_len, args)?;
        let loss = candle_nn::loss::cross_entropy(&logits, &Tensor::new(&ids[1..], &Device::Cpu)?)?;
        let decoded = loss.to_scalar::<f32>()?.exp();
        println!(
            "{} tokens: perplexity {printed}, and {decoded} by decoding",
            ids.len()
        );
        // It is printed with two decimals.
        ensure!(
            (printed - decoded).abs() <= 0.005 + 1e-4 * printed,
            "--perplexity gives {printed}, and decoding {decoded}"
        );
        Ok(())
    }

    /// The number of tokens in the templated prompt.
    pub fn prompt_len(&self, prompt: &str, args: &[&str]) -> Result<usize> {
        let (_, stderr) = self.run(&[&["--prompt", prompt, "--max-tokens", "1"], args].concat())?;
        Ok(prefilled_tokens(&stderr))
    }
}

pub const REPLAY: &[&str] = &[
    "--replay",
    "input.safetensors",
    "--output",
    "output.safetensors",
];

pub fn prefilled_tokens(stderr: &str) -> usize {
    let (_, report) = stderr.split_once("prefill: ").expect(stderr);
    report.split(' ').next().unwrap().parse().unwrap()
}

/// Expects status 1, nothing on stdout, and a last line on stderr that has all of `mentions`.
#[track_caller]
pub fn assert_refused(mut command: Command, mentions: &[&str]) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(
        (output.status.code(), &output.stdout[..]),
        (Some(1), &[][..]),
        "{stderr}"
    );
    let last_line = stderr.lines().last().unwrap_or_default();
    assert!(last_line.starts_with("error: "), "{stderr}");
    for text in mentions {
        assert!(last_line.contains(text), "{text:?} is not in {last_line:?}");
    }
}
