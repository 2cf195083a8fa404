//! `llama` on tiny random-weight models, against transformers.

use anyhow::{Context, Result};
use candle_core::DType;
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use serde_json::json;

use crate::common;
use crate::support::{Model, REPLAY, case_roots, fixture, read_json, read_tensors};

#[test]
fn replay_meets_every_case() -> Result<()> {
    let kin =
        common::conformance().map(|root| ["tiny_decoders", "tiny_defaults"].map(|x| root.join(x)));
    for root in case_roots().chain(kin.into_iter().flatten()) {
        let mut checked = 0;
        for entry in root.read_dir()? {
            let entry = entry?;
            let name = entry.file_name().into_string().unwrap();
            if entry.path().is_dir() && !name.contains("_vl") {
                let model = Model::of_case("llama", &entry.path())?;
                model
                    .check_replay(&[])
                    .with_context(|| format!("{:?}", entry.path()))?;
                checked += 1;
            }
        }
        assert!(checked > 0, "no cases in {root:?}");
    }
    Ok(())
}

#[test]
fn rope_flag_replaces_the_scaling_and_keeps_theta() -> Result<()> {
    let model = Model::of_case("llama", &fixture("llama_yarn"))?;
    let yarn = read_json(model.path("config.json"))?["rope_scaling"].to_string();
    model.copy(&fixture("llama_linear/config.json"))?;
    assert!(model.replay_error(&[])? > 0.1);
    model.check_replay(&["--rope", &yarn])
}

#[test]
fn replay_needs_no_decode_ids() -> Result<()> {
    let model = Model::tiny("llama")?;
    model.edit_tensors("input.safetensors", |input| {
        drop(input.remove("decode_ids"))
    })?;
    let output = model.replay(&[])?;
    assert_eq!(output["prompt_logits"].dims(), [1, 24, 46]);
    assert_eq!(output["decode_logits"].dims(), [1, 0, 46]);
    Ok(())
}

#[test]
fn replay_takes_a_bool_mask() -> Result<()> {
    let model = Model::tiny("llama")?;
    let input = read_tensors(model.path("input.safetensors"))?;
    let stored = safetensors::serialize(&input, None)?;
    let mut views = SafeTensors::deserialize(&stored)?.tensors();
    let mask = TensorView::new(Dtype::BOOL, vec![1, 24], &[1; 24])?;
    views.push(("attention_mask".into(), mask));
    model.write("input.safetensors", safetensors::serialize(views, None)?)?;
    model.check_replay(&[])
}

#[test]
fn f16_is_close_and_still_writes_f32() -> Result<()> {
    let model = Model::tiny("llama")?;
    assert_eq!(
        model.replay(&["--dtype", "f16"])?["decode_logits"].dtype(),
        DType::F32
    );
    let error = model.replay_error(&["--dtype", "f16"])?;
    assert!((1e-4..0.05).contains(&error), "{error}");
    Ok(())
}

#[test]
fn reads_a_config_as_people_save_it() -> Result<()> {
    let model = Model::tiny("llama")?;
    model.set(
        "config.json",
        &json!({ "hidden_size": 32.0, "max_position_embeddings": 64.0 }),
    )?;
    let config = std::fs::read_to_string(model.path("config.json"))?;
    let odd_keys = "\u{feff}{\"time_step_limit\": [0.0, Infinity], \"loss\": NaN, ";
    model.write("config.json", config.replacen('{', odd_keys, 1))?;
    for unlimited in ["Infinity", "1000000000000000019884624838656"] {
        let keys = format!(r#"{{"model_max_length": {unlimited}, "eos_token_id": 41.0}}"#);
        model.write("generation_config.json", keys)?;
        model.check_chat(&[])?;
    }
    model.check_replay(&[])
}

#[test]
fn answers_through_the_chat_template_wherever_it_is_kept() -> Result<()> {
    let model = Model::tiny("llama")?;
    model.check_chat(&[])?;
    let template = std::fs::read_to_string(model.path("chat_template.jinja"))?;
    model.remove("chat_template.jinja")?;
    let named =
        json!([{ "name": "tools", "template": "" }, { "name": "default", "template": template }]);
    for stored in [json!(template), named] {
        model.set("tokenizer_config.json", &json!({ "chat_template": stored }))?;
        model.check_chat(&[])?;
    }
    Ok(())
}

#[test]
fn special_tokens_in_a_prompt_are_text_unless_it_is_raw() -> Result<()> {
    let model = Model::tiny("llama")?;
    // The tokenizer has one token for each character.
    assert_eq!(
        model.prompt_len("<|im_end|>", &[])?,
        model.prompt_len("abcdefghij", &[])?
    );
    assert_eq!(model.prompt_len("<|im_end|>", &["--raw"])?, 1);
    Ok(())
}

#[test]
fn a_model_without_a_template_continues_the_prompt() -> Result<()> {
    let model = Model::tiny("llama")?;
    model.remove("chat_template.jinja")?;
    assert_eq!(model.prompt_len("abc", &[])?, 3);
    Ok(())
}

#[test]
fn any_end_token_stops_the_answer() -> Result<()> {
    let model = Model::tiny("llama")?;
    let chat = read_json(model.path("chat.json"))?;
    let answer = chat["answer"].as_str().unwrap();
    let (third, stop) = answer.char_indices().nth(2).unwrap();
    let stop_id = &read_json(model.path("tokenizer.json"))?["model"]["vocab"][stop.to_string()];
    model.write(
        "generation_config.json",
        json!({ "eos_token_id": [stop_id] }).to_string(),
    )?;
    let prompt = chat["prompt"].as_str().unwrap();
    let (stdout, _) = model.run(&["--prompt", prompt, "--max-tokens", "1000000000000"])?;
    assert_eq!(stdout.trim_end(), &answer[..third]);
    Ok(())
}

#[test]
fn perplexity_in_chunks_equals_one_pass_in_transformers() -> Result<()> {
    let model = Model::tiny("llama")?;
    let case = read_json(model.path("perplexity.json"))?;
    model.write("text.txt", case["text"].as_str().unwrap())?;
    let (rope, max_tokens) = (case["rope"].to_string(), case["max_tokens"].to_string());
    let (stdout, _) = model.run(&[
        "--perplexity",
        "text.txt",
        "--rope",
        &rope,
        "--max-tokens",
        &max_tokens,
    ])?;

    let band = |index: usize| format!("{:.2}", case["bands"][index].as_f64().unwrap());
    let found: Vec<_> = stdout
        .lines()
        .skip(1)
        .flat_map(str::split_whitespace)
        .collect();
    assert_eq!(found, ["2048", &band(0), &max_tokens, &band(1)]);
    Ok(())
}

/// The tiny Llama under each rope type that depends on length, with a trained length of 16.
fn crossing_models() -> Result<Vec<Model>> {
    let with_tokenizer = |case: &str| {
        let model = Model::tiny("llama")?;
        model.copy(&fixture(case).join("config.json"))?;
        Ok(model)
    };
    let cases = ["llama_dynamic_crossing", "llama_longrope_crossing"];
    cases.into_iter().map(with_tokenizer).collect()
}

#[test]
fn perplexity_and_decoding_agree_past_the_trained_length() -> Result<()> {
    for model in crossing_models()? {
        model.check_perplexity_of_decoding(
            "the quick brown fox jumps over the lazy dog",
            8,
            &[],
        )?;
    }
    Ok(())
}

#[test]
fn an_answer_has_the_frequencies_of_its_final_length() -> Result<()> {
    const PROMPT: &str = "once upon";
    for model in crossing_models()? {
        // With no stop, and a character for each token that the model can choose.
        model.edit_tensors("model.safetensors", |weights| {
            let head = weights.get_mut("lm_head.weight").unwrap();
            *head = head
                .narrow(0, 0, 26)
                .unwrap()
                .pad_with_zeros(0, 0, 20)
                .unwrap();
        })?;
        // The first ends at the trained length, and the second is one token past it.
        for count in [8, 9, 30] {
            let flags = [
                "--raw",
                "--prompt",
                PROMPT,
                "--max-tokens",
                &count.to_string(),
            ];
            let ids = model.encode(&format!("{PROMPT}{}", model.run(&flags)?.0.trim_end()))?;
            assert_eq!(ids.len(), PROMPT.len() + count);
            let logits = model.logits_of(&ids[..ids.len() - 1], ids.len() - 1, &[])?;
            let greedy = logits.argmax(1)?.to_vec1::<u32>()?;
            assert_eq!(greedy[PROMPT.len() - 1..], ids[PROMPT.len()..]);
        }
    }
    Ok(())
}

#[test]
fn a_sliding_window_is_refused_only_once_it_would_matter() -> Result<()> {
    // The prompt has 24 tokens, and 4 more are decoded.
    let mistral = Model::of_case("llama", &fixture("mistral"))?;
    for (window, got) in [(23, "got 24"), (27, "got 28")] {
        mistral.set("config.json", &json!({ "sliding_window": window }))?;
        mistral.assert_refuses(REPLAY, &["sliding_window", got]);
    }

    let qwen = Model::of_case("llama", &fixture("qwen2"))?;
    let keys = json!({ "sliding_window": 8, "use_sliding_window": true, "max_window_layers": 2 });
    qwen.set("config.json", &keys)?;
    qwen.check_replay(&[])?;
    qwen.set("config.json", &json!({ "max_window_layers": 1 }))?;
    qwen.assert_refuses(REPLAY, &["sliding_window of 8"]);

    for name in ["ministral3", "smollm3"] {
        let model = Model::of_case("llama", &fixture(name))?;
        model.set(
            "config.json",
            &json!({ "sliding_window": 8, "use_sliding_window": true }),
        )?;
        model.assert_refuses(REPLAY, &["sliding_window of 8"]);
    }
    Ok(())
}

#[test]
fn bench_times_two_steps_that_agree() -> Result<()> {
    for name in ["qwen3", "smollm3"] {
        let (stdout, _) = Model::of_case("llama", &fixture(name))?.run(&["--bench"])?;
        assert_eq!(stdout.matches("candle-nn").count(), 2, "{stdout}");
        let gap: f64 = stdout.split_whitespace().last().unwrap().parse()?;
        assert!(gap < 2e-4, "{stdout}");
    }
    Ok(())
}
