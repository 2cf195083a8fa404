//! Rotates q and k as a model would, and builds its position ids, to compare a port with tensors
//! saved from Python.
//!
//! ```sh
//! cargo run --example rotate -- --config config.json --input in.safetensors --output out.safetensors
//! ```

#[path = "../common/config_flags.rs"]
mod config_flags;
#[path = "../common/gguf_files.rs"]
mod gguf_files;
mod ids;
#[path = "../common/numbering_flag.rs"]
mod numbering_flag;
#[path = "../common/program.rs"]
mod program;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor, safetensors};
use candle_rope::positions::Numbering;
use candle_rope::{LayerEmbeddings, Positions, RopeConfig, RotaryEmbedding};
use clap::Parser;
use config_flags::{ConfigFile, ConfigFlags, HINTS};
use ids::Tensors;
use numbering_flag::NumberingFlag;

/// Rotates the q and k of a safetensors file as a model would.
#[derive(Parser)]
struct Args {
    /// The model's config.json or .gguf file
    #[arg(long)]
    config: PathBuf,

    /// Holds q and k as [batch, heads, tokens, head_dim], position_ids as [batch, tokens] or
    /// [axes, batch, tokens], and k_position_ids if k has positions of its own. Without
    /// position_ids, they are built from a processor's tensors, and q and k are optional
    #[arg(long, value_name = "IN")]
    input: PathBuf,

    /// Where to save the rotated q and k, and any ids that were built
    #[arg(long, value_name = "OUT")]
    output: PathBuf,

    /// The layers to imitate, such as full_attention, in a model whose layers differ
    #[arg(long)]
    layer_type: Option<String>,

    /// The layer to imitate, counted from 0. One that is not rotated gives back q and k
    #[arg(long, value_name = "N", conflicts_with = "layer_type")]
    layer: Option<usize>,

    #[command(flatten)]
    flags: ConfigFlags,

    #[command(flatten)]
    numbering: NumberingFlag,

    #[command(flatten)]
    device: program::DeviceFlag,
}

fn main() -> ExitCode {
    let of_layers = ("for_layer_type", "--layer-type or --layer");
    let hints = [&HINTS[..], &[of_layers, numbering_flag::HINT]].concat();
    program::exit(run(&Args::parse()), &hints)
}

fn run(args: &Args) -> Result<()> {
    let file = ConfigFile::open(&args.config)?;
    let reader = args.numbering.apply(args.flags.reader()?)?;
    let path = args.input.display();
    let input = safetensors::load(&args.input, &Device::Cpu);
    let input = input.with_context(|| format!("cannot read {path}"));
    let has = |name: &str| input.as_ref().is_ok_and(|input| input.contains_key(name));
    // An empty input asks for nothing, so a fault of the config is the one to report.
    let has_tensors = input.as_ref().is_ok_and(|input| !input.is_empty());
    let wants_only_ids = has_tensors && !["position_ids", "q", "k"].into_iter().any(has);
    let build_ids = |numbering: candle_core::Result<Numbering>, input: &Tensors| {
        let built = (numbering.map_err(Into::into)).and_then(|rule| ids::build(&rule, input));
        built.with_context(|| {
            format!("{path} has no tensor named position_ids, and none can be built")
        })
    };

    let mut config = match (file.read(&reader), &file) {
        (Err(why), ConfigFile::Json(json)) if wants_only_ids => {
            save(args, &build_ids(reader.read_numbering(json), &input?)?)?;
            let why = why.to_string();
            let why = why.lines().next().unwrap_or_default();
            program::tell(format!(
                "note: this config gives ids, but no rotation: {why}"
            ));
            return Ok(());
        }
        (config, _) => config?,
    };
    if let Some(layer_type) = &args.layer_type {
        config = config.for_layer_type(layer_type)?;
    }
    let (mut input, mut output, mut names) = (input?, Tensors::new(), vec!["q", "k"]);
    if has_tensors && !input.contains_key("position_ids") {
        output = build_ids(config.numbering(), &input)?;
        input.extend(output.clone());
        names.retain(|name| input.contains_key(*name));
    }
    if !wants_only_ids {
        output.extend(rotate(args, &config, &input, &names)?);
    }
    save(args, &output)?;
    for note in config.notes() {
        program::tell(format!("note: {note}"));
    }
    Ok(())
}

fn save(args: &Args, output: &Tensors) -> Result<()> {
    safetensors::save(output, &args.output)
        .with_context(|| format!("cannot write {}", args.output.display()))
}

fn rotate(args: &Args, config: &RopeConfig, input: &Tensors, names: &[&str]) -> Result<Tensors> {
    let device = args.device.open()?;
    let rope = match args.layer {
        Some(layer) => LayerEmbeddings::new(config, &device)?.get(layer)?.cloned(),
        None => Some(RotaryEmbedding::new(config, &device)?),
    };
    let tensor = |name: &str| {
        let (path, tensor) = (args.input.display(), input.get(name));
        tensor.with_context(|| format!("{path} has no tensor named {name}"))
    };
    let q_ids = "position_ids";
    let k_ids = Some("k_position_ids").filter(|name| input.contains_key(*name));
    let k_ids = k_ids.unwrap_or(q_ids);
    // One length for both, or dynamic scaling would give q and k different frequencies.
    let seq_len = seq_len(tensor(q_ids)?)?.max(seq_len(tensor(k_ids)?)?);

    let mut rotated = Tensors::new();
    for &name in names {
        let Some(rope) = &rope else {
            rotated.insert(name.into(), tensor(name)?.clone());
            continue;
        };
        let ids_name = if name == "q" { q_ids } else { k_ids };
        let ids = supported_ids(tensor(ids_name)?)?.to_device(&device)?;
        let rotation = rope.at(Positions::from(&ids).with_seq_len(seq_len));
        let rotation = rotation.context(ids_name)?;
        let x = tensor(name)?.to_device(&device)?;
        rotated.insert(
            name.into(),
            rotation.apply_one(&x).context(name.to_owned())?,
        );
    }
    Ok(rotated)
}

/// Python code keeps ids in many integer types, all of which fit an `i64`.
fn supported_ids(ids: &Tensor) -> candle_core::Result<Tensor> {
    match ids.dtype() {
        dtype if dtype.is_int() => ids.to_dtype(DType::I64),
        _ => Ok(ids.clone()),
    }
}

/// One more than the largest id of any axis and row.
fn seq_len(ids: &Tensor) -> Result<usize> {
    Ok((ids::numbers(ids)?.into_iter().fold(0.0, f64::max) + 1.0) as usize)
}
