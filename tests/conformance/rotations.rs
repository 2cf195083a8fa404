//! Every rotation case, through the library and through the `rotate` example.

use anyhow::{Result, bail, ensure};
use candle_core::{DType, Device, safetensors};
use candle_rope::{ConfigReader, NoteKind, Pairing, Positions, RopeConfig, RotaryEmbedding, Tower};

use crate::cases::{self, Case, Tensors};
use crate::{check_all, common, ensure_close, ensure_equal};

#[test]
fn the_library_meets_every_case() {
    let check = |case: &Case| judge(case, through_library(case));
    check_all(&cases::all(), |case| case.name.clone(), check);
}

#[test]
fn rotate_meets_every_case() {
    let check = |case: &Case| judge(case, through_example(case));
    let mut cases = cases::all();
    cases.retain(|case| !case.expected.is_empty() || case.facts.error_mentions.is_some());
    check_all(&cases, |case| case.name.clone(), check);
}

#[test]
fn a_departure_is_noted_exactly_where_transformers_differs() {
    let mut cases = cases::all();
    cases.retain(|case| case.facts.error_mentions.is_none() && case.is_departure.is_some());
    cases.retain(|case| !is_rightly_refused(case));
    let check = |case: &Case| {
        let config = config(case)?;
        let mut departures = config
            .notes()
            .iter()
            .filter(|n| n.kind() == NoteKind::Departure);
        // Notes are about a whole file, and a case about one of its layer types or lengths.
        let elsewhere = ["legacy_olmo3.full_attention", "longrope_phimoe_short"];
        let expected = case.is_departure == Some(true)
            || elsewhere.iter().any(|name| case.name.ends_with(name));
        let departure = departures.next();
        ensure!(
            departure.is_some() == expected,
            "the departure is {departure:?}"
        );
        Ok(())
    };
    check_all(&cases, |case| case.name.clone(), check);
}

fn whole_config(case: &Case) -> candle_rope::Result<RopeConfig> {
    match case.facts.tower.as_str() {
        "vision" if case.needs_interleaving_stated() => ConfigReader::new()
            .tower(Tower::Vision)
            .pairing(Pairing::Interleaved)
            .read(&case.config),
        "vision" => ConfigReader::new().tower(Tower::Vision).read(&case.config),
        _ => RopeConfig::from_json(&case.config),
    }
}

fn config(case: &Case) -> Result<RopeConfig> {
    let config = whole_config(case)?;
    Ok(match &case.facts.layer_type {
        Some(layer_type) => config.for_layer_type(layer_type)?,
        None => config,
    })
}

fn through_library(case: &Case) -> Result<Tensors> {
    let config = config(case)?;
    if let Some(layer) = case.facts.layer {
        let (_, scale) = config.take_query_scale()?;
        let values = scale.values(layer, &case.input["position_ids"], &Device::Cpu)?;
        return Ok([("query_scale".into(), values)].into());
    }
    // Filling a long cache is most of a debug build's time, and without scaling the length changes
    // nothing else. `rotate` runs each case at its full length.
    let shortened = match config.rope_type()? {
        "default" => config.clone().with_max_position_embeddings(64)?,
        _ => config.clone(),
    };
    // A case is of the layers that rotate, and has q without its scale.
    let (rotated, _) = shortened.split().remove(0).take_query_scale()?;
    let rope = RotaryEmbedding::new(&rotated, &Device::Cpu)?;
    if let Some(expected) = case.facts.head_dim {
        ensure_equal("head_dim", config.head_dim()?, expected)?;
    }
    if case.expected.is_empty() {
        return Ok(Tensors::new());
    }
    check_frequencies(case, &config)?;
    let (q, k) = (&case.input["q"], &case.input["k"]);
    // transformers gives a whole batch the frequencies of its longest row.
    let seq_len = seq_len(case)?;
    let at = |ids| rope.at(Positions::from(ids).with_seq_len(seq_len));
    let rotation = at(&case.input["position_ids"])?;
    let (q, k) = match case.input.get("k_position_ids") {
        Some(k_ids) => (rotation.apply_one(q)?, at(k_ids)?.apply_one(k)?),
        None => rotation.apply(q, k)?,
    };
    Ok([("q".into(), q), ("k".into(), k)].into())
}

fn seq_len(case: &Case) -> Result<usize> {
    let ids = case.input["position_ids"].to_dtype(DType::F64)?;
    Ok(ids.max_all()?.to_scalar::<f64>()? as usize + 1)
}

/// Slow pairs barely move q and k, so their frequencies and axes are compared directly.
fn check_frequencies(case: &Case, config: &RopeConfig) -> Result<()> {
    let frequencies = config.frequencies(seq_len(case)?)?;
    if let Some(expected) = &case.facts.inv_freq {
        ensure_equal(
            "the number of pairs",
            frequencies.inv_freq().len(),
            expected.len(),
        )?;
        for (pair, (&ours, &theirs)) in frequencies.inv_freq().iter().zip(expected).enumerate() {
            ensure_close(&format!("inv_freq[{pair}]"), ours, theirs)?;
        }
    }
    if let Some(expected) = &case.facts.axis_of_pair {
        ensure_equal("axis_of_pair", frequencies.axes(), expected)?;
    }
    if let Some(expected) = case.facts.attention_factor {
        ensure_close("attention_factor", frequencies.attention_factor(), expected)?;
    }
    if let Some(expected) = case.facts.softmax_scale_factor {
        let (_, scale) = config.clone().take_query_scale()?;
        let layer = config.rotated_layers().first().copied().unwrap_or(0);
        ensure_close("the softmax factor", scale.at(layer, 0), expected)?;
    }
    if let Some(expected) = &case.facts.layers {
        // A layer of another type may rotate the same way, as Cohere's dense ones do.
        let parts = whole_config(case)?.split().into_iter();
        let is_alike = |part: &RopeConfig| part.settings().ok() == config.settings().ok();
        let mut alike: Vec<_> = parts
            .filter(is_alike)
            .flat_map(|part| part.rotated_layers())
            .collect();
        alike.sort_unstable();
        ensure_equal("the layers", &alike, expected)?;
    }
    Ok(())
}

fn through_example(case: &Case) -> Result<Tensors> {
    let folder = tempfile::tempdir()?;
    let [config, input, output] = ["config.json", "in", "out"].map(|name| folder.path().join(name));
    std::fs::write(&config, &case.config)?;
    safetensors::save(&case.input, &input)?;
    let mut command = common::example("rotate");
    command
        .arg("--config")
        .arg(config)
        .arg("--input")
        .arg(input)
        .arg("--output")
        .arg(&output);
    command.args(["--tower", &case.facts.tower]);
    if let Some(layer_type) = &case.facts.layer_type {
        command.args(["--layer-type", layer_type]);
    }
    command.args(case.facts.layer.map(|layer| format!("--layer={layer}")));
    command.args(
        case.needs_interleaving_stated()
            .then_some("--pairing=interleaved"),
    );
    let run = command.output()?;
    if !run.status.success() {
        let stderr = String::from_utf8(run.stderr)?;
        assert_eq!(stderr.lines().count(), 1, "{}: {stderr}", case.name);
        bail!(stderr);
    }
    Ok(safetensors::load(output, &Device::Cpu)?)
}

fn is_rightly_refused(case: &Case) -> bool {
    case.facts.may_refuse && config(case).is_err()
}

fn judge(case: &Case, outcome: Result<Tensors>) -> Result<()> {
    if let Some(word) = &case.facts.error_mentions {
        let Err(error) = outcome else {
            bail!("the config was accepted")
        };
        // A backtrace may follow, in which any word can turn up.
        let message = error.to_string().lines().next().unwrap().to_owned();
        ensure!(message.contains(word), "{word} is not in: {message}");
        return Ok(());
    }
    if outcome.is_err() && is_rightly_refused(case) {
        return Ok(());
    }
    let rotated = outcome?;
    for (name, expected) in &case.expected {
        let differences = (&rotated[name] - expected)?.abs()?;
        let differences = differences.flatten_all()?.to_vec1::<f32>()?;
        let worst = differences.into_iter().max_by(f32::total_cmp).unwrap();
        let atol = case.facts.atol;
        ensure!(
            f64::from(worst) <= atol,
            "{name} is off by {worst}, beyond {atol}"
        );
    }
    Ok(())
}
