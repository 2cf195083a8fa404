//! The table of diffusion models, against the census of diffusers and its own forward passes.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_rope::positions::{Grid, Input};
use candle_rope::{ErrorKind, RopeConfig, RotaryEmbedding};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cases::lines;

/// The recording script's number of text tokens.
const TEXT_TOKENS: usize = 3;

/// `keys` are what attention saw, where each key was [`probe`] before the rotation.
#[derive(Deserialize)]
struct Case {
    config: Value,
    grids: Option<Vec<[usize; 3]>>,
    first_frame: Option<usize>,
    fps: Option<f32>,
    /// For a model that has no rule for ids.
    ids: Option<Vec<Vec<f32>>>,
    keys: Vec<Vec<f32>>,
    atol: f32,
}

fn probe(channels: usize) -> Result<Tensor> {
    let value = |channel| (channel * 7 % 11 + 1) as f32 / 8.;
    Ok(Tensor::from_iter((0..channels).map(value), &Device::Cpu)?)
}

fn class_of(config: &Value) -> &str {
    config["_class_name"].as_str().unwrap()
}

/// Fails with the class and the error of each config that does not pass.
fn check_all<'a, T: 'a>(
    items: impl IntoIterator<Item = (&'a Value, T)>,
    check: impl Fn(T) -> Result<()>,
) {
    let failure = |(config, item)| Some(format!("{}: {:#}", class_of(config), check(item).err()?));
    let failures: Vec<_> = items.into_iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn ids(case: &Case, config: &RopeConfig) -> Result<Tensor> {
    if let Some(ids) = &case.ids {
        let refusal = config.numbering().err().context("its rule has no case")?;
        ensure!(refusal.kind() == ErrorKind::Unsupported, refusal);
        return Ok(Tensor::new(ids.clone(), &Device::Cpu)?.unsqueeze(1)?);
    }
    let mut numbering = config.numbering()?;
    if numbering.input() == Input::Prompt {
        let prompt = numbering.prompt(&crate::row(&vec![0; case.keys.len()]));
        return Ok(prompt.positions()?.ids().clone());
    }
    if let Some(frame) = case.first_frame {
        numbering = numbering.with_first_frame(frame)?;
    }
    if let Some(fps) = case.fps {
        numbering = numbering.with_fps(fps)?;
    }
    let grids = case.grids.iter().flatten();
    let grids: Vec<_> = grids.map(|&[t, h, w]| Grid::video(t, h, w)).collect();
    Ok(numbering.latents(&grids, TEXT_TOKENS)?.ids().clone())
}

fn check(case: &Case) -> Result<()> {
    let config = RopeConfig::from_value(&case.config)?;
    ensure!(config.notes().is_empty(), "{:?}", config.notes());
    let ids = ids(case, &config)?;
    let (tokens, head_dim) = (ids.dim(2)?, config.head_dim()?);
    let keys = probe(head_dim)?.broadcast_as((1, 1, tokens, head_dim))?;
    let rotation = RotaryEmbedding::new(&config, &Device::Cpu)?.at(&ids)?;
    let found = rotation.apply_one(&keys)?.reshape((tokens, head_dim))?;
    let mut expected = Tensor::new(case.keys.clone(), &Device::Cpu)?;
    // PRX puts the text's keys in front only after the rotation.
    if class_of(&case.config) == "PRXTransformer2DModel" {
        expected = expected.narrow(0, TEXT_TOKENS, tokens)?;
    }
    let errors = (found - expected)?.abs()?.max(1)?.to_vec1::<f32>()?;
    ensure!(
        errors.iter().all(|&error| error <= case.atol),
        "the tokens are off by {errors:?}"
    );
    Ok(())
}

#[test]
fn each_class_rotates_and_numbers_as_in_diffusers() -> Result<()> {
    let cases = Vec::<Case>::deserialize(Value::from(lines("diffusers/rotations.jsonl")?))?;
    check_all(cases.iter().map(|case| (&case.config, case)), check);
    Ok(())
}

#[test]
fn each_class_that_mentions_rope_has_a_case_or_is_refused_by_name() -> Result<()> {
    let cases = lines("diffusers/rotations.jsonl")?;
    let recorded: BTreeSet<_> = cases.iter().map(|case| class_of(&case["config"])).collect();
    let census = lines("diffusers/census.jsonl")?;
    check_all(census.iter().map(|config| (config, config)), |config| {
        let class = class_of(config);
        if !recorded.contains(class) {
            let error = RopeConfig::from_value(config)
                .err()
                .context("its row has no case")?;
            let by_name = format!("{class:?} is not supported");
            ensure!(error.to_string().contains(&by_name), error);
        }
        Ok(())
    });
    Ok(())
}

/// The cases state every size, so this holds the rows' defaults to those of the classes.
#[test]
fn a_class_name_alone_gives_the_defaults_of_diffusers() -> Result<()> {
    let read = |config: &Value| -> Result<_> {
        let config = RopeConfig::from_value(config)?;
        let settings = config
            .numbering()
            .map(|numbering| numbering.settings().to_vec());
        // One default stands for both sides of a pair.
        let first = |value: &Value| value.get(0).unwrap_or(value).clone();
        let ids: Vec<_> = settings
            .iter()
            .flatten()
            .filter_map(|s| first(s.value()).as_u64())
            .collect();
        let lengths = [1, 5000].map(|seq_len| config.frequencies(seq_len));
        Ok((config.head_dim()?, lengths, ids))
    };
    let census = lines("diffusers/census.jsonl")?;
    check_all(
        census.iter().map(|config| (config, config.clone())),
        |mut saved| {
            let class = class_of(&saved).to_owned();
            let needed = match class.as_str() {
                "CogVideoXTransformer3DModel" | "ConsisIDTransformer3DModel" => {
                    json!({"use_rotary_positional_embeddings": true})
                }
                "HiDreamImageTransformer2DModel" => json!({"axes_dims_rope": [64, 32, 32]}),
                "OmniGenTransformer2DModel" => {
                    json!({"rope_scaling": {"short_factor": vec![1; 48], "long_factor": vec![2; 48]}})
                }
                "HunyuanDiT2DModel"
                | "HunyuanDiT2DControlNetModel"
                | "EasyAnimateTransformer3DModel" => json!({"patch_size": 2}),
                _ => json!({}),
            };
            let mut bare = json!({"_class_name": class});
            for (key, value) in needed.as_object().unwrap() {
                (bare[key], saved[key]) = (value.clone(), value.clone());
            }
            if RopeConfig::supports_model_type(&class) {
                let (bare, saved) = (read(&bare)?, read(&saved)?);
                ensure!(bare == saved, "{bare:?}\nis not\n{saved:?}");
            }
            Ok(())
        },
    );
    Ok(())
}

#[test]
fn each_other_denoiser_is_said_to_have_no_rotation() -> Result<()> {
    let mut others = lines("diffusers/without_rope.jsonl")?;
    // ACE-Step has a class of this name too, which is refused for a reason of its own.
    others.retain(|config| class_of(config) != "Transformer2DModel");
    check_all(others.iter().map(|config| (config, config)), |config| {
        let error = RopeConfig::from_value(config).err().context("it is read")?;
        ensure!(error.kind() == ErrorKind::NoRotation, error);
        Ok(())
    });
    Ok(())
}
