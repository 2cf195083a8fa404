//! Times the ids of a long prompt with 64 images and one long video, at three lengths.
//!
//! `cargo bench --bench ids` prints a table. With `-- --peer PYTHON`, it hands the same prompts to
//! `peer.py`, which times transformers on them and checks that its ids are ours.

use std::collections::HashMap;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor, safetensors};
use candle_rope::RopeConfig;
use candle_rope::positions::{Grid, Numbering};
use clap::Parser;

const MODELS: [&str; 2] = ["qwen2_5_vl", "qwen3_vl"];
const IMAGES: usize = 64;
const WORD: i64 = 100;
const IMAGE: i64 = 151_655;
const VIDEO: i64 = 151_656;
const TIME_FOR_EACH: Duration = Duration::from_millis(400);

#[derive(Parser)]
struct Args {
    /// A Python that has transformers
    #[arg(long, value_name = "PYTHON")]
    peer: Option<PathBuf>,

    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

type Tensors = HashMap<&'static str, Tensor>;

/// A processor's tensors. An eighth of the tokens are images, three quarters are video, and the
/// rest are text.
fn prompt(model: &str, tokens: usize) -> Result<Tensors> {
    let (image_rows, frames) = (tokens / 8 / IMAGES / 5, tokens * 3 / 4 / 240);
    let mut ids = [vec![WORD; 2], vec![IMAGE; image_rows * 5]]
        .concat()
        .repeat(IMAGES);
    let timestamp = if model == "qwen3_vl" { 8 } else { 0 };
    ids.push(WORD);
    ids.extend(
        [vec![WORD; timestamp], vec![VIDEO; 240]]
            .concat()
            .repeat(frames),
    );
    ids.resize(tokens, WORD);
    let input_ids = Tensor::from_vec(ids, (1, tokens), &Device::Cpu)?;
    let images = [[1, 2 * image_rows as i64, 10]; IMAGES];
    Ok(Tensors::from([
        ("attention_mask", input_ids.ones_like()?),
        ("input_ids", input_ids),
        ("image_grid_thw", Tensor::new(&images, &Device::Cpu)?),
        (
            "video_grid_thw",
            Tensor::new(&[[frames as i64, 24, 40]], &Device::Cpu)?,
        ),
    ]))
}

fn number(numbering: &Numbering, input: &Tensors) -> Result<Tensor> {
    let positions = (numbering.prompt(&input["input_ids"]))
        .with_attention_mask(&input["attention_mask"])
        .with_images(Grid::from_thw(&input["image_grid_thw"])?)
        .with_videos(Grid::from_thw(&input["video_grid_thw"])?)
        .with_seconds_per_frame([1.])
        .positions()?;
    Ok(positions.ids().clone())
}

fn median_milliseconds(mut call: impl FnMut() -> Result<Tensor>) -> Result<f64> {
    let (mut samples, began) = (Vec::new(), Instant::now());
    while began.elapsed() < TIME_FOR_EACH || samples.len() < 11 {
        let start = Instant::now();
        black_box(call()?);
        samples.push(start.elapsed());
    }
    samples.sort();
    Ok(1e3 * samples[samples.len() / 2].as_secs_f64())
}

fn peer_milliseconds(python: &Path, model: &str, case: &Tensors) -> Result<f64> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("case.safetensors");
    safetensors::save(case, &file)?;
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/ids/peer.py");
    let run = Command::new(python)
        .arg(script)
        .arg(model)
        .arg(file)
        .output()?;
    ensure!(run.status.success(), String::from_utf8(run.stderr)?);
    Ok(String::from_utf8(run.stdout)?.trim().parse()?)
}

fn main() -> Result<()> {
    let args = Args::parse();
    println!("model        tokens  ours, ms  growth  copy, ms  transformers, ms  ratio");
    for model in MODELS {
        let numbering = RopeConfig::from_value(&serde_json::json!({"model_type": model}))?;
        let numbering = numbering.numbering()?;
        let mut before = None;
        for tokens in [12_800, 128_000, 1_280_000] {
            let mut case = prompt(model, tokens)?;
            let ids = number(&numbering, &case)?;
            let ours = median_milliseconds(|| number(&numbering, &case))?;
            let copy = median_milliseconds(|| Ok(ids.copy()?))?;
            let growth = before
                .replace(ours)
                .map(|before| format!("{:.1}", ours / before));
            let growth = growth.unwrap_or_default();
            print!("{model:<11}{tokens:>8}{ours:>10.3}{growth:>8}{copy:>10.3}");
            if let Some(python) = args.peer.as_ref().filter(|_| tokens == 128_000) {
                case.insert("position_ids", ids);
                let peer = peer_milliseconds(python, model, &case)?;
                print!("{peer:>18.1}{:>7.1}", peer / ours);
            }
            println!();
        }
    }
    Ok(())
}
