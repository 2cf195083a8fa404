//! Shows what a config.json or a GGUF file says of the rotation, and where each value came from.
//!
//! ```sh
//! cargo run --example inspect -- config.json --plot wavelengths.svg
//! ```

#[path = "../common/checkpoint.rs"]
#[expect(dead_code, reason = "inspect reads no weights")]
mod checkpoint;
#[path = "../../../examples/common/config_flags.rs"]
mod config_flags;
#[path = "../../../examples/common/gguf_files.rs"]
mod gguf_files;
#[path = "../common/hub.rs"]
mod hub;
#[path = "../../../examples/common/numbering_flag.rs"]
mod numbering_flag;
mod plot;
#[path = "../../../examples/common/program.rs"]
#[expect(dead_code, reason = "inspect computes nothing on a device")]
mod program;
#[path = "../common/progress.rs"]
#[expect(dead_code, reason = "inspect only downloads")]
mod progress;
mod report;
#[path = "../common/settings.rs"]
#[expect(dead_code, reason = "only `checkpoint` names it")]
mod settings;

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use candle_rope::{ConfigReader, Tower};
use checkpoint::Checkpoint;
use clap::Parser;
use config_flags::{ConfigFile, ConfigFlags, HINTS};
use numbering_flag::NumberingFlag;
use report::{Report, TowerReport};

/// Shows the rotation and the rule for ids of each tower of a model, and where each value came from.
#[derive(Parser)]
struct Args {
    /// A config file, a .gguf file, a model's folder, or an id on the Hugging Face hub
    model: PathBuf,

    /// Print JSON, with the frequency and axis of every pair
    #[arg(long)]
    json: bool,

    /// The sequence length, on which some scalings and the scale on q depend
    #[arg(long, value_name = "N", default_value = "1")]
    seq_len: NonZeroUsize,

    /// Draw the wavelength of each pair before and after scaling
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,

    #[command(flatten)]
    flags: ConfigFlags,

    #[command(flatten)]
    numbering: NumberingFlag,
}

fn main() -> ExitCode {
    program::exit(run(&Args::parse()), &HINTS)
}

fn run(args: &Args) -> Result<()> {
    let (file, seq_len) = (ConfigFile::open(&locate(&args.model)?)?, args.seq_len.get());
    let config = file.read(&args.numbering.apply(args.flags.reader()?)?)?;
    let mut report = Report {
        seq_len,
        towers: vec![TowerReport::new(&config, seq_len)?],
        vision_not_shown: None,
    };
    if args.flags.tower.is_none()
        && matches!(file, ConfigFile::Json(_))
        && config.tower() == Tower::Text
    {
        let reader = ConfigReader::new().tower(Tower::Vision);
        let reader = args
            .flags
            .ignored_keys
            .iter()
            .fold(reader, ConfigReader::ignore_key);
        match file.read(&reader) {
            Ok(vision) => report.towers.push(TowerReport::new(&vision, seq_len)?),
            Err(why) => report.vision_not_shown = why.to_string().lines().next().map(Into::into),
        }
    }
    if let Some(path) = &args.plot {
        let svg = plot::draw(&report)?;
        std::fs::write(path, svg).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let text = match args.json {
        true => serde_json::to_string_pretty(&report)? + "\n",
        false => report.to_string(),
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

/// The file to read, which is downloaded if the model is on the hub.
fn locate(model: &Path) -> Result<PathBuf> {
    let is_named_as_file = (model.extension()).is_some_and(|end| end == "json" || end == "gguf");
    let is_file = !model.is_dir() && (model.exists() || is_named_as_file);
    let Some(name) = model.to_str().filter(|_| !is_file) else {
        return Ok(model.to_owned());
    };
    let checkpoint = Checkpoint::open("a model that is not a file", name)?;
    // Meta's and Mistral's own releases have the second.
    for file in ["config.json", "params.json"] {
        if let Some(path) = checkpoint.find(file)? {
            return Ok(path);
        }
    }
    checkpoint.path("config.json")
}
