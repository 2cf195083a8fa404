//! `llama` on GGUF files, against what transformers makes of the models that they were made from.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::Device;
use candle_core::quantized::gguf_file::{self, Content, Value};
use candle_core::quantized::{GgmlDType, QTensor};

use crate::common;
use crate::support::{Model, REPLAY, fixture, read_json};

type Metadata = HashMap<String, Value>;
type Weights = HashMap<String, QTensor>;

/// The files of the case `source`, with `gguf` in place of its config and its weights.
fn converted(gguf: &Path, source: &Path) -> Result<Model> {
    let mut model = Model::of_case("llama", source)?;
    model.remove("config.json")?;
    model.remove("model.safetensors")?;
    model.write("model.gguf", fs::read(gguf)?)?;
    model.name = "model.gguf";
    Ok(model)
}

fn tiny(name: &str) -> Result<Model> {
    let gguf = common::fixtures().join(format!("tiny_gguf/{name}.gguf"));
    converted(&gguf, &fixture(name))
}

fn load(model: &Model) -> Result<(Metadata, Weights)> {
    let mut file = File::open(model.path("model.gguf"))?;
    let content = Content::read(&mut file)?;
    let read = |name: &String| Ok((name.clone(), content.tensor(&mut file, name, &Device::Cpu)?));
    let weights = content
        .tensor_infos
        .keys()
        .map(read)
        .collect::<Result<_>>()?;
    Ok((content.metadata, weights))
}

fn save(path: &Path, metadata: &Metadata, weights: &Weights) -> Result<()> {
    let metadata: Vec<_> = metadata
        .iter()
        .map(|(key, value)| (&**key, value))
        .collect();
    let weights: Vec<_> = weights
        .iter()
        .map(|(name, weight)| (&**name, weight))
        .collect();
    Ok(gguf_file::write(
        &mut File::create(path)?,
        &metadata,
        &weights,
    )?)
}

fn edit(model: &Model, change: impl FnOnce(&mut Metadata, &mut Weights)) -> Result<()> {
    let (mut metadata, mut weights) = load(model)?;
    change(&mut metadata, &mut weights);
    save(&model.path("model.gguf"), &metadata, &weights)
}

fn set(model: &Model, key: &str, value: Value) -> Result<()> {
    edit(model, |metadata, _| {
        drop(metadata.insert(key.into(), value))
    })
}

/// The tiny Llama with no scaling, for which a chat is recorded.
fn chatty() -> Result<Model> {
    let gguf = common::fixtures().join("tiny_gguf/llama_llama3.gguf");
    let model = converted(&gguf, &fixture("llama"))?;
    edit(&model, |_, weights| {
        drop(weights.remove("rope_freqs.weight"))
    })?;
    Ok(model)
}

#[test]
fn replay_meets_every_case() -> Result<()> {
    for name in ["llama_llama3", "ministral3", "qwen2", "qwen3", "smollm3"] {
        tiny(name)?.check_replay(&[]).context(name)?;
    }
    if let Some(root) = common::conformance() {
        for entry in root.join("tiny_gguf").read_dir()? {
            let case = entry?.path();
            let source = case.join(
                read_json(case.join("case.json"))?["source"]
                    .as_str()
                    .unwrap(),
            );
            let model = converted(&case.join("model.gguf"), &source)?;
            model
                .check_replay(&[])
                .with_context(|| format!("{case:?}"))?;
        }
    }
    Ok(())
}

#[test]
fn quantized_weights_stay_close_and_need_the_factor_tensor() -> Result<()> {
    let model = tiny("llama_llama3")?;
    edit(&model, |_, weights| {
        for weight in weights.values_mut() {
            if matches!(weight.shape().dims(), [_, 32 | 64]) {
                let plain = weight.dequantize(&Device::Cpu).unwrap();
                *weight = QTensor::quantize(&plain, GgmlDType::Q8_0).unwrap();
            }
        }
    })?;
    let error = model.replay_error(&[])?;
    assert!((1e-3..0.2).contains(&error), "{error}");
    let unscaled = model.replay_error(&["--rope", r#"{"rope_type": "default"}"#])?;
    assert!(unscaled > 5. * error, "{unscaled}");
    Ok(())
}

#[test]
fn a_split_model_needs_all_its_parts() -> Result<()> {
    let mut model = tiny("llama_llama3")?;
    let (mut metadata, weights) = load(&model)?;
    let (first, second) = weights
        .into_iter()
        .partition(|(name, _)| name.starts_with("blk.0"));
    let place = |no| {
        [
            ("split.no".into(), Value::U16(no)),
            ("split.count".into(), Value::U16(2)),
        ]
    };
    metadata.extend(place(0));
    model.name = "a-00001-of-00002.gguf";
    save(&model.path(model.name), &metadata, &first)?;
    model.assert_refuses(REPLAY, &["-00002-of-00002.gguf", "one folder"]);
    save(
        &model.path("a-00002-of-00002.gguf"),
        &place(1).into(),
        &second,
    )?;
    model.check_replay(&[])
}

#[test]
fn answers_with_the_tokenizer_and_template_of_the_file() -> Result<()> {
    let model = chatty()?;
    model.remove("tokenizer.json")?;
    for pre in ["qwen2", "llama-bpe", "smollm", "gpt-2"] {
        set(&model, "tokenizer.ggml.pre", Value::String(pre.into()))?;
        model.check_chat(&[])?;
        // Only Llama 3 starts with a token of its own, and none adds a space.
        assert_eq!(
            model.prompt_len("abc", &["--raw"])?,
            3 + usize::from(pre == "llama-bpe")
        );
    }
    Ok(())
}

#[test]
fn another_tokenizer_comes_from_a_flag() -> Result<()> {
    let model = chatty()?;
    set(
        &model,
        "tokenizer.ggml.model",
        Value::String("llama".into()),
    )?;
    model.assert_refuses(&[], &["tokenizer.ggml.model", "--tokenizer"]);
    model.check_chat(&["--tokenizer", "tokenizer.json"])?;
    edit(&model, |metadata, _| {
        drop(metadata.remove("tokenizer.chat_template"))
    })?;
    model.check_chat(&["--tokenizer", "."])
}

#[test]
fn refuses_what_it_cannot_run() -> Result<()> {
    let cases = [
        ("qwen3.expert_count", Value::U32(8), "got 8"),
        ("qwen3.attention.sliding_window", Value::U32(16), "got 24"),
        ("qwen3.attention.head_count_kv", Value::U32(3), "got 3"),
        ("qwen3.feed_forward_length", Value::U32(25), "[25, 32]"),
        ("qwen3.block_count", Value::U32(3), "blk.2"),
    ];
    for (key, value, mention) in cases {
        let model = tiny("qwen3")?;
        set(&model, key, value)?;
        model.assert_refuses(REPLAY, &[mention]);
    }
    let model = tiny("qwen3")?;
    model.assert_refuses(&["--dtype", "f16"], &["--dtype", "GGUF", "got f16"]);
    let whole = fs::read(model.path("model.gguf"))?;
    model.write("model.gguf", &whole[..whole.len() / 2])?;
    model.assert_refuses(REPLAY, &["truncated"]);
    model.write(
        "model.gguf",
        fs::read(common::fixtures().join("gguf/gemma3.gguf"))?,
    )?;
    model.assert_refuses(REPLAY, &["general.architecture", "gemma3"]);
    model.remove("model.gguf")?;
    model.assert_refuses(REPLAY, &["cannot read", "model.gguf"]);
    Ok(())
}
