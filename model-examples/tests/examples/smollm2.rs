//! `llama` on the published SmolLM2-135M-Instruct. These tests download 270 MB, and want `--release`.

use anyhow::{Context, Result, ensure};
use candle_core::{Device, IndexOp, Tensor};
use hf_hub::{HFClientSync, split_id};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::common;
use crate::support::{Model, Tensors, distance, fixture, prefilled_tokens, read_json};

#[derive(Deserialize)]
struct Recording {
    model: String,
    atol: f32,
    prompt: String,
    input_ids: Vec<u32>,
    cases: std::collections::BTreeMap<String, Case>,
}

#[derive(Deserialize)]
struct Case {
    overrides: Value,
    top_ids: Vec<u32>,
    top_logits: Vec<f32>,
    greedy_ids: Vec<u32>,
    greedy_text: String,
}

/// A copy of the model that a test may change.
fn published(id: &str) -> Result<Model> {
    // The example does the download, so that a failure cannot spoil the cache.
    default_answer(&["--model", id, "--raw", "--prompt", "A", "--max-tokens", "1"])?;
    let (owner, name) = split_id(id);
    let (repository, model) = (
        HFClientSync::new()?.model(owner, name),
        Model::empty("llama")?,
    );
    for file in ["config.json", "model.safetensors", "tokenizer.json"] {
        let request = repository.download_file().filename(file);
        model.copy(&request.local_files_only(true).send()?)?;
    }
    Ok(model)
}

/// The README's first command, with further flags.
fn default_answer(flags: &[&str]) -> Result<String> {
    let output = common::example("llama").arg("--cpu").args(flags).output()?;
    ensure!(output.status.success(), String::from_utf8(output.stderr)?);
    Ok(String::from_utf8(output.stdout)?)
}

#[test]
#[ignore = "downloads a model"]
fn smollm2_meets_transformers_under_every_scaling() -> Result<()> {
    let conformance = common::conformance().map(|root| root.join("smollm2.json"));
    for path in [Some(fixture("smollm2.json")), conformance]
        .into_iter()
        .flatten()
    {
        let recording: Recording = serde_json::from_value(read_json(&path)?)?;
        assert_eq!(recording.cases.len(), 6);
        let model = published(&recording.model)?;
        let mut config = read_json(model.path("config.json"))?;
        let keys = config.as_object_mut().unwrap();
        keys.retain(|key, _| key != "rope_theta" && key != "rope_scaling");
        for (name, case) in &recording.cases {
            model.write("config.json", json!(keys).to_string())?;
            model.set("config.json", &case.overrides)?;
            check(&model, &recording, case).with_context(|| format!("{name} in {path:?}"))?;
        }
    }
    Ok(())
}

fn check(model: &Model, recording: &Recording, case: &Case) -> Result<()> {
    let list = |ids: &[u32]| Tensor::new(ids, &Device::Cpu);
    let steps = case.greedy_ids.len();
    let input = Tensors::from([
        (
            "input_ids".into(),
            list(&recording.input_ids)?.unsqueeze(0)?,
        ),
        (
            "decode_ids".into(),
            list(&case.greedy_ids[..steps - 1])?.unsqueeze(0)?,
        ),
    ]);
    candle_core::safetensors::save(&input, model.path("input.safetensors"))?;
    let output = model.replay(&[])?;

    let last = output["prompt_logits"].i((0, recording.input_ids.len() - 1..))?;
    let top = last.i(0)?.index_select(&list(&case.top_ids)?, 0)?;
    let error = distance(&top, &Tensor::new(&case.top_logits[..], &Device::Cpu)?)?;
    println!(
        "{}: top logits within {error:.1e}",
        case.overrides["rope_parameters"]["rope_type"]
    );
    ensure!(error <= recording.atol, "the top logits are {error} away");

    let greedy = Tensor::cat(&[last, output["decode_logits"].i(0)?], 0)?.argmax(1)?;
    ensure!(
        greedy.to_vec1::<u32>()? == case.greedy_ids,
        "the greedy tokens are {greedy}"
    );

    let max_tokens = steps.to_string();
    let (text, _) = model.run(&[
        "--raw",
        "--prompt",
        &recording.prompt,
        "--max-tokens",
        &max_tokens,
    ])?;
    ensure!(
        text == format!("{}\n", case.greedy_text),
        "the text is {text:?}"
    );
    Ok(())
}

#[test]
#[ignore = "downloads a model"]
fn smollm2_is_the_default_and_answers_under_every_rope_type_of_a_decoder() -> Result<()> {
    let answer = default_answer(&[])?;
    assert!(answer.contains("light"), "{answer}");
    // The model was not trained under these, so each is mild.
    for rope in [
        json!({"rope_type": "default"}),
        json!({"rope_type": "linear", "factor": 1.1}),
        json!({"rope_type": "dynamic", "factor": 2}),
        json!({"rope_type": "dynamic", "alpha": 2}),
        json!({"rope_type": "gte_ntk", "factor": 2}),
        json!({"rope_type": "stepped_ntk", "original_max_position_embeddings": 2048}),
        json!({"rope_type": "yarn", "factor": 2}),
        json!({"rope_type": "llama3", "factor": 2, "low_freq_factor": 1, "high_freq_factor": 4}),
        longrope(4096),
        json!({"rope_type": "proportional", "partial_rotary_factor": 0.875}),
    ] {
        let (rope, question) = (rope.to_string(), "What is the capital of France?");
        let answer = default_answer(&["--rope", &rope, "--prompt", question, "--max-tokens", "10"]);
        let answer = answer.context(rope.clone())?;
        assert!(answer.contains("Paris"), "{rope}: {answer}");
    }
    Ok(())
}

fn longrope(trained_len: usize) -> Value {
    let long: Vec<_> = (0..32).map(|pair| 1. + f64::from(pair) / 8.).collect();
    json!({"rope_type": "longrope", "original_max_position_embeddings": trained_len, "factor": 2,
        "short_factor": vec![1; 32], "long_factor": long})
}

#[test]
#[ignore = "downloads a model"]
fn smollm2_has_one_perplexity_whether_it_decodes_past_the_trained_length_or_not() -> Result<()> {
    let recording: Recording = serde_json::from_value(read_json(fixture("smollm2.json"))?)?;
    let model = published(&recording.model)?;
    model.set("config.json", &json!({ "max_position_embeddings": 32 }))?;
    assert!(recording.input_ids.len() > 40);
    for rope in [json!({"rope_type": "dynamic", "factor": 2}), longrope(32)] {
        model.check_perplexity_of_decoding(
            &recording.prompt,
            24,
            &["--rope", &rope.to_string()],
        )?;
    }
    Ok(())
}

/// The text has spaces before digits, where tokenizer.json alone and transformers 5 disagree.
#[test]
#[ignore = "downloads a model"]
fn smollm2_splits_words_as_transformers_does() -> Result<()> {
    let recording = read_json(fixture("smollm2.json"))?;
    let text = recording["numbered_list"]["text"].as_str().unwrap();
    let flags = ["--cpu", "--raw", "--max-tokens", "1", "--prompt", text];
    let stderr = String::from_utf8(common::example("llama").args(flags).output()?.stderr)?;
    assert_eq!(
        recording["numbered_list"]["tokens"],
        prefilled_tokens(&stderr)
    );
    Ok(())
}
