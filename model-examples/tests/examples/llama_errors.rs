//! Bad input ends `llama` with one line that says what is wrong.

use anyhow::Result;
use candle_core::{Device, Tensor};
use serde_json::json;

use crate::common;
use crate::support::{Model, REPLAY, assert_refused};

#[test]
fn flags() -> Result<()> {
    let model = Model::tiny("llama")?;
    model.assert_refuses(&["--dtype", "bf16"], &["--dtype", "CPU", "got bf16"]);
    model.assert_refuses(&["--rope", "yarn"], &["--rope"]);
    model.assert_refuses(
        &["--rope", r#"{"rope_type": "wool"}"#],
        &["rope_type", "wool"],
    );
    model.assert_refuses(&["--rope", r#"{"rope_type": "linear"}"#], &["factor"]);
    model.assert_refuses(&["--raw", "--prompt", ""], &["at least 1 token"]);
    model.assert_refuses(&["--perplexity", "absent.txt"], &["absent.txt"]);
    model.assert_refuses(&["--perplexity", "model.safetensors"], &["UTF-8"]);
    model.write("short.txt", "a")?;
    model.assert_refuses(
        &["--perplexity", "short.txt"],
        &["at least 2 tokens", "got 1"],
    );

    let mut absent = common::example("llama");
    absent.args(["--cpu", "--model", "./absent"]);
    assert_refused(absent, &["--model", "./absent"]);
    Ok(())
}

#[test]
fn configs() -> Result<()> {
    let cases = [
        (json!({ "model_type": "gemma" }), ["model_type", "gemma"]),
        (json!({ "hidden_act": "relu" }), ["hidden_act", "relu"]),
        (json!({ "vocab_size": null }), ["vocab_size", "missing"]),
        (
            json!({ "intermediate_size": "wide" }),
            ["intermediate_size", "wide"],
        ),
        (
            json!({ "num_key_value_heads": 0 }),
            ["num_key_value_heads", "got 0"],
        ),
        (
            json!({ "num_key_value_heads": 3 }),
            ["num_key_value_heads", "got 3"],
        ),
        (
            json!({ "vocab_size": 1u64 << 60 }),
            ["vocab_size", "1048576"],
        ),
        (
            json!({ "num_hidden_layers": 3 }),
            ["model.layers.2", "cannot find"],
        ),
        (
            json!({ "intermediate_size": 25 }),
            ["gate_proj", "[25, 32]"],
        ),
        (json!({ "rms_norm_eps": -1 }), ["rms_norm_eps", "got -1"]),
    ];
    for (keys, mentions) in cases {
        let model = Model::tiny("llama")?;
        model.set("config.json", &keys)?;
        model.assert_refuses(REPLAY, &mentions);
    }
    Ok(())
}

#[test]
fn a_key_that_is_not_read_can_be_waved_through() -> Result<()> {
    let model = Model::tiny("llama")?;
    model.set("config.json", &json!({ "rope_thetta": 5 }))?;
    model.assert_refuses(REPLAY, &["rope_thetta", "--ignore-key"]);
    model.check_replay(&["--ignore-key", "rope_thetta"])
}

#[test]
fn files_that_are_broken_or_absent() -> Result<()> {
    for file in ["config.json", "tokenizer.json", "model.safetensors"] {
        let model = Model::tiny("llama")?;
        model.write(file, "{")?;
        model.assert_refuses(&[], &[file]);
        model.remove(file)?;
        model.assert_refuses(&[], &["has no", file]);
    }

    let model = Model::tiny("llama")?;
    model.write(
        "chat_template.jinja",
        "{{ raise_exception('no users, please') }}",
    )?;
    model.assert_refuses(&[], &["chat template", "no users, please"]);

    model.edit_tensors("model.safetensors", |weights| {
        drop(weights.remove("lm_head.weight"))
    })?;
    model.assert_refuses(REPLAY, &["lm_head.weight"]);

    model.remove("model.safetensors")?;
    let index = json!({ "weight_map": { "lm_head.weight": "../model.safetensors" } });
    model.write("model.safetensors.index.json", index.to_string())?;
    model.assert_refuses(REPLAY, &["weight_map", "../model.safetensors"]);
    Ok(())
}

#[test]
fn replay_tensors() -> Result<()> {
    let cpu = &Device::Cpu;
    let cases = [
        (
            "input_ids",
            Tensor::new(&[[3i64, 46]], cpu)?,
            "vocab_size 46, got 46",
        ),
        ("input_ids", Tensor::new(&[[3i64], [4]], cpu)?, "[2, 1]"),
        ("input_ids", Tensor::new(&[[3f32]], cpu)?, "F32"),
        (
            "input_ids",
            Tensor::new(&[[0i64; 0]], cpu)?,
            "at least 1 token",
        ),
        ("decode_ids", Tensor::new(&[[-1i64]], cpu)?, "got -1"),
        (
            "attention_mask",
            Tensor::new(&[[0i64, 1]], cpu)?,
            "all ones",
        ),
    ];
    for (name, tensor, mention) in cases {
        let model = Model::tiny("llama")?;
        model.edit_tensors("input.safetensors", |input| {
            drop(input.insert(name.into(), tensor))
        })?;
        model.assert_refuses(REPLAY, &[mention]);
    }

    let model = Model::tiny("llama")?;
    model.assert_refuses(
        &["--replay", "input.safetensors", "--output", "a/b"],
        &["--output"],
    );
    model.assert_refuses(&["--replay", "config.json", "--output", "b"], &["--replay"]);
    model.assert_refuses(
        &["--replay", "model.safetensors", "--output", "b"],
        &["input_ids"],
    );
    Ok(())
}

#[test]
fn logits_that_are_not_numbers() -> Result<()> {
    let model = Model::tiny("llama")?;
    model.edit_tensors("model.safetensors", |weights| {
        let scale = weights.get_mut("model.norm.weight").unwrap();
        *scale = (&*scale * f64::NAN).unwrap();
    })?;
    model.write("text.txt", "abc")?;
    for args in [&[][..], REPLAY, &["--perplexity", "text.txt"]] {
        model.assert_refuses(args, &["NaN"]);
    }
    Ok(())
}
