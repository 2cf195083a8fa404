//! Shows what a config.json means, and where each value came from.
//!
//! ```sh
//! cargo run --example inspect -- config.json --plot wavelengths.svg
//! ```

#[path = "../common/config_flags.rs"]
mod config_flags;
mod plot;
#[path = "../common/program.rs"]
#[expect(dead_code, reason = "inspect computes nothing on a device")]
mod program;
mod report;

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use candle_rope::{ConfigReader, Tower};
use clap::Parser;
use config_flags::{ConfigFlags, read_config};
use report::{Report, TowerReport};

/// Shows the rotation of each tower and layer type of a model, and where each value came from.
#[derive(Parser)]
struct Args {
    /// The model's config.json
    config: PathBuf,

    /// Print JSON, with the frequency and axis of every pair
    #[arg(long)]
    json: bool,

    /// The sequence length, on which dynamic and longrope scaling depend
    #[arg(long, value_name = "N", default_value = "1")]
    seq_len: NonZeroUsize,

    /// Draw the wavelength of each pair before and after scaling
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,

    #[command(flatten)]
    flags: ConfigFlags,
}

fn main() -> ExitCode {
    program::exit(run(&Args::parse()))
}

fn run(args: &Args) -> Result<()> {
    let (json, seq_len) = (read_config(&args.config)?, args.seq_len.get());
    let config = args.flags.reader()?.read(&json)?;
    let mut report = Report {
        seq_len,
        towers: vec![TowerReport::new(&config, seq_len)?],
        vision_not_shown: None,
    };
    if args.flags.tower.is_none() && config.tower() == Tower::Text {
        match ConfigReader::new().tower(Tower::Vision).read(&json) {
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
