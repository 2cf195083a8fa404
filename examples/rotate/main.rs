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
mod rotation;
#[path = "../common/tensor_file.rs"]
mod tensor_file;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use candle_core::safetensors;
use candle_rope::positions::Numbering;
use clap::Parser;
use config_flags::{ConfigFile, ConfigFlags, HINTS};
use ids::Tensors;
use numbering_flag::NumberingFlag;
use tensor_file::TensorFile;

/// Saving copies the ids, so this many take 1 GiB. The longest real prompts have a twentieth of it.
const MAX_SAVED_IDS: usize = 1 << 26;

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

    /// Where to save the rotated q and k, the query_scale of a decoder, and any ids that were built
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
    let of_video = ("with_fps", "a tensor named fps");
    let of_chunk = ("with_first_frame", "a tensor named first_frame");
    let hints = [
        &HINTS[..],
        &[of_layers, of_video, of_chunk, numbering_flag::HINT],
    ]
    .concat();
    program::exit(run(&Args::parse()), &hints)
}

fn run(args: &Args) -> Result<()> {
    let file = ConfigFile::open(&args.config)?;
    let reader = args.numbering.apply(args.flags.reader()?)?;
    let path = args.input.display();
    let input = TensorFile::read(&args.input);
    let input = input.with_context(|| format!("cannot read {path}"));
    let has = |name: &str| input.as_ref().is_ok_and(|input| input.has(name));
    // An empty input asks for nothing, so a fault of the config is the one to report.
    let has_tensors = input.as_ref().is_ok_and(|input| !input.is_empty());
    let wants_only_ids = has_tensors && !["position_ids", "q", "k"].into_iter().any(has);
    let build_ids = |numbering: candle_rope::Result<Numbering>, input: &TensorFile| {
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
    let (input, mut output) = (input?, Tensors::new());
    let builds_ids = has_tensors && !input.has("position_ids");
    if builds_ids {
        output = build_ids(config.numbering(), &input)?;
    }
    if !wants_only_ids || args.layer.is_some() {
        let tensor = |name: &str| {
            let tensor = input.get(name)?;
            tensor.with_context(|| format!("{path} has no tensor named {name}"))
        };
        let layer = rotation::Layer::new(&config, args.layer, &args.device.open()?)?;
        let q_ids = match builds_ids {
            true => output["position_ids"].clone(),
            false => tensor("position_ids")?,
        };
        let q_ids = ("position_ids", q_ids);
        let k_ids = input.get("k_position_ids")?;
        let k_ids = k_ids.map_or(q_ids.clone(), |ids| ("k_position_ids", ids));
        let mut operands = Vec::new();
        for (name, ids) in [("q", &q_ids), ("k", &k_ids)] {
            if !builds_ids || input.has(name) {
                operands.push((name, tensor(name)?, ids));
            }
        }
        output.extend(layer.rotate(&operands)?);
        let scale = layer.query_scale(&q_ids.1).context(q_ids.0)?;
        output.extend(scale.map(|scale| ("query_scale".into(), scale)));
    }
    save(args, &output)?;
    for note in config.notes() {
        program::tell(format!("note: {note}"));
    }
    Ok(())
}

fn save(args: &Args, output: &Tensors) -> Result<()> {
    let ids = output.get("position_ids").map_or(0, |ids| ids.elem_count());
    ensure!(
        ids <= MAX_SAVED_IDS,
        "at most {MAX_SAVED_IDS} position ids can be saved, got {ids}"
    );
    safetensors::save(output, &args.output)
        .with_context(|| format!("cannot write {}", args.output.display()))
}
