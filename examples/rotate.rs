//! Rotates q and k as a model would, to compare a port with tensors saved from Python.
//!
//! ```sh
//! cargo run --example rotate -- --config config.json --input in.safetensors --output out.safetensors
//! ```

#[path = "common/config_flags.rs"]
mod config_flags;
#[path = "common/gguf_files.rs"]
mod gguf_files;
#[path = "common/program.rs"]
mod program;

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor, safetensors};
use candle_rope::{LayerEmbeddings, Positions, RotaryEmbedding};
use clap::Parser;
use config_flags::{ConfigFile, ConfigFlags, HINTS};

/// Rotates the q and k of a safetensors file as a model would.
#[derive(Parser)]
struct Args {
    /// The model's config.json or .gguf file
    #[arg(long)]
    config: PathBuf,

    /// Holds q and k as [batch, heads, tokens, head_dim], position_ids as [batch, tokens] or
    /// [axes, batch, tokens], and k_position_ids if k has positions of its own
    #[arg(long, value_name = "IN")]
    input: PathBuf,

    /// Where to save the rotated q and k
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
    device: program::DeviceFlag,
}

fn main() -> ExitCode {
    let of_layers = ("for_layer_type", "--layer-type or --layer");
    program::exit(run(&Args::parse()), &[&HINTS[..], &[of_layers]].concat())
}

fn run(args: &Args) -> Result<()> {
    let mut config = ConfigFile::open(&args.config)?.read(&args.flags.reader()?)?;
    if let Some(layer_type) = &args.layer_type {
        config = config.for_layer_type(layer_type)?;
    }
    let device = args.device.open()?;
    let rope = match args.layer {
        Some(layer) => LayerEmbeddings::new(&config, &device)?.get(layer)?.cloned(),
        None => Some(RotaryEmbedding::new(&config, &device)?),
    };

    let input = args.input.display();
    let tensors = safetensors::load(&args.input, &Device::Cpu);
    let tensors = tensors.with_context(|| format!("cannot read {input}"))?;
    let tensor = |name: &str| {
        let tensor = tensors.get(name);
        tensor.with_context(|| format!("{input} has no tensor named {name}"))
    };
    let q_ids = "position_ids";
    let k_ids = Some("k_position_ids").filter(|name| tensors.contains_key(*name));
    let k_ids = k_ids.unwrap_or(q_ids);
    // One length for both, or dynamic scaling would give q and k different frequencies.
    let seq_len = seq_len(tensor(q_ids)?)?.max(seq_len(tensor(k_ids)?)?);

    let mut rotated = HashMap::new();
    for (name, ids_name) in [("q", q_ids), ("k", k_ids)] {
        let Some(rope) = &rope else {
            rotated.insert(name, tensor(name)?.clone());
            continue;
        };
        let ids = supported_ids(tensor(ids_name)?)?.to_device(&device)?;
        let rotation = rope.at(Positions::from(&ids).with_seq_len(seq_len));
        let rotation = rotation.context(ids_name)?;
        let x = tensor(name)?.to_device(&device)?;
        rotated.insert(name, rotation.apply_one(&x).context(name)?);
    }
    safetensors::save(&rotated, &args.output)
        .with_context(|| format!("cannot write {}", args.output.display()))?;
    for note in config.notes() {
        program::tell(format!("note: {note}"));
    }
    Ok(())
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
    let ids = ids.to_dtype(DType::F64)?.flatten_all()?.to_vec1::<f64>()?;
    Ok((ids.into_iter().fold(0.0, f64::max) + 1.0) as usize)
}
