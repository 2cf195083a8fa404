//! Ids from a config and a processor's tensors alone, against transformers and diffusers. They are
//! built by `rotate`, which only hands its tensors to the library.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor, safetensors};
use candle_rope::{ConfigReader, Tower};
use serde::Deserialize;
use serde_json::Value;

use crate::common;

pub type Tensors = HashMap<String, Tensor>;

#[derive(Deserialize)]
struct Fixture {
    name: String,
    config: Value,
    tower: String,
    atol: f64,
    input: HashMap<String, Stored>,
    expected: HashMap<String, Stored>,
}

#[derive(Deserialize)]
struct Stored {
    shape: Vec<usize>,
    is_float: bool,
    values: Vec<f64>,
}

fn tensors(stored: HashMap<String, Stored>) -> Result<Tensors> {
    let tensor = |(name, x): (String, Stored)| {
        let dtype = if x.is_float { DType::F32 } else { DType::I64 };
        let tensor = Tensor::from_vec(x.values, x.shape, &Device::Cpu)?;
        Ok((name, tensor.to_dtype(dtype)?))
    };
    stored.into_iter().map(tensor).collect()
}

/// What `rotate` writes, or its error.
pub fn rotate(config: &Value, input: &Tensors, flags: &[&str]) -> Result<Tensors> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("config.json"), config.to_string())?;
    safetensors::save(input, folder.path().join("in"))?;
    let run = common::example("rotate")
        .args("--cpu --config config.json --input in --output out".split(' '))
        .args(flags)
        .current_dir(&folder)
        .output()?;
    ensure!(run.status.success(), String::from_utf8(run.stderr)?);
    Ok(safetensors::load(folder.path().join("out"), &Device::Cpu)?)
}

fn compare(found: &Tensors, expected: &Tensors, atol: f64) -> Result<()> {
    ensure!(!expected.is_empty());
    let numbers = |x: &Tensor| x.to_dtype(DType::F64)?.flatten_all()?.to_vec1::<f64>();
    for (name, expected) in expected {
        let found = found.get(name).with_context(|| format!("no {name}"))?;
        let mut pairs = numbers(found)?.into_iter().zip(numbers(expected)?);
        ensure!(
            (found.dims(), found.dtype()) == (expected.dims(), expected.dtype())
                && pairs.all(|(a, b)| (a - b).abs() <= atol),
            "{name} is\n{found}\nand not\n{expected}"
        );
    }
    Ok(())
}

pub fn lines(file: &str) -> Result<Vec<Value>> {
    let text = fs::read_to_string(common::fixtures().join(file))?;
    let lines: Vec<_> = text.lines().map(str::parse).collect::<Result<_, _>>()?;
    ensure!(!lines.is_empty());
    Ok(lines)
}

fn check_fixtures(file: &str) -> Result<()> {
    for line in lines(file)? {
        let case = Fixture::deserialize(line)?;
        let (input, expected) = (tensors(case.input)?, tensors(case.expected)?);
        rotate(&case.config, &input, &["--tower", &case.tower])
            .and_then(|found| compare(&found, &expected, case.atol))
            .context(case.name)?;
    }
    Ok(())
}

#[test]
fn decoders_have_the_ids_of_transformers() -> Result<()> {
    check_fixtures("numbering/decoders.jsonl")
}

#[test]
fn towers_rotate_as_in_transformers() -> Result<()> {
    check_fixtures("numbering/towers.jsonl")
}

#[test]
fn diffusion_transformers_have_the_ids_of_diffusers() -> Result<()> {
    check_fixtures("numbering/diffusion.jsonl")
}

#[test]
fn every_default_is_that_of_transformers() -> Result<()> {
    for line in lines("numbering/defaults.jsonl")? {
        let tower = match line["tower"] == "text" {
            true => Tower::Text,
            false => Tower::Vision,
        };
        let config = &line["config"];
        let numbering = (ConfigReader::new()
            .tower(tower)
            .read_numbering(config.to_string()))
        .with_context(|| config.to_string())?;
        for setting in numbering.settings() {
            let key = setting.key();
            assert_eq!(*setting.value(), line["defaults"][key], "{key} of {config}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs ROPE_CONFORMANCE"]
fn further_prompts_and_towers() -> Result<()> {
    let root = common::conformance().context("ROPE_CONFORMANCE is not set")?;
    let mut failures = Vec::new();
    for group in ["prompt_ids", "tower_ids"] {
        for entry in root.join(group).read_dir()? {
            let folder = entry?.path();
            if let Err(error) = check_folder(&folder) {
                failures.push(format!("{}: {error:#}", folder.display()));
            }
        }
    }
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
}

fn check_folder(folder: &Path) -> Result<()> {
    let json = |name| -> Result<Value> { Ok(fs::read_to_string(folder.join(name))?.parse()?) };
    let load = |name| safetensors::load(folder.join(name), &Device::Cpu);
    let case = json("case.json")?;
    let flags = ["--tower", case["tower"].as_str().context("no tower")?];
    let found = rotate(&json("config.json")?, &load("input.safetensors")?, &flags)?;
    let atol = case["atol"].as_f64().context("no atol")?;
    compare(&found, &load("expected.safetensors")?, atol)
}

/// The ids of the diffusion transformers without references, which are kept by part.
#[test]
#[ignore = "needs ROPE_CONFORMANCE"]
fn further_diffusion_transformers() -> Result<()> {
    #[derive(Deserialize)]
    struct Case {
        class_name: String,
        text_tokens: i64,
        grid: [i64; 3],
        sequence_order: Vec<String>,
        /// `None` where text is not rotated, which an id of 0 gives.
        text_ids: Option<Vec<Vec<f64>>>,
        image_ids: Vec<Vec<f64>>,
        atol: Option<f64>,
    }
    let root = common::conformance().context("ROPE_CONFORMANCE is not set")?;
    for entry in root.join("diffusion_ids").read_dir()? {
        let case: Case = serde_json::from_slice(&fs::read(entry?.path())?)?;
        let zeros = vec![vec![0.; case.text_tokens as usize]; 3];
        let part = |name: &String| match name.as_str() {
            "text" => Tensor::new(case.text_ids.clone().unwrap_or(zeros.clone()), &Device::Cpu),
            _ => Tensor::new(case.image_ids.clone(), &Device::Cpu),
        };
        let parts: Vec<_> = case
            .sequence_order
            .iter()
            .map(part)
            .collect::<Result<_, _>>()?;
        let dtype = case.atol.map_or(DType::I64, |_| DType::F32);
        let ids = Tensor::cat(&parts, 1)?.unsqueeze(1)?.to_dtype(dtype)?;
        let input = Tensors::from([
            (
                "image_grid_thw".into(),
                Tensor::new(&[case.grid], &Device::Cpu)?,
            ),
            (
                "text_tokens".into(),
                Tensor::new(&[case.text_tokens], &Device::Cpu)?,
            ),
        ]);
        let config = serde_json::json!({"_class_name": case.class_name});
        let expected = Tensors::from([("position_ids".into(), ids)]);
        compare(
            &rotate(&config, &input, &[])?,
            &expected,
            case.atol.unwrap_or(0.),
        )
        .context(case.class_name)?;
    }
    Ok(())
}
