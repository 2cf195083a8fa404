//! Qwen2-VL on `candle-rope`: axial RoPE in `vision.rs`, and MRoPE ids in `model.rs`.
//!
//! ```text
//! cargo run --release --example qwen2_vl -- --image photo.jpg --prompt "What is this?"
//! ```

#[path = "../common/mod.rs"]
mod common;
mod files;
mod frames;
mod media;
mod model;
mod preprocess;
mod vision;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use candle_rope::positions::Grid;
use candle_rope::{RotaryEmbedding, Tower};
use clap::Parser;
use serde_json::json;

use common::chat::Chat;
use common::checkpoint::Checkpoint;
use common::cli::{CommonArgs, show_notes};
use common::decoder::Rope;
use common::generate::generate;
use common::replay::{self, Replay};
use common::settings::Settings;
use media::{Medium, Pixels};
use model::{Config, Qwen2Vl};
use preprocess::Preprocessor;
use vision::VisionTower;

/// Answers questions about images and videos with Qwen2-VL.
#[derive(Parser)]
struct Args {
    /// A folder, or an id on the Hugging Face hub. The default is a 4.4 GB download, whose weights
    /// take 8.8 GB of memory in f32 and half of that in bf16 or f16
    #[arg(
        long,
        value_name = "DIR_OR_HUB_ID",
        default_value = "Qwen/Qwen2-VL-2B-Instruct"
    )]
    model: String,

    /// A PNG or JPEG file; repeat it for several. With --replay, these replace the stored
    /// pixel_values, and the new ones are saved too
    #[arg(long = "image", value_name = "FILE")]
    images: Vec<PathBuf>,

    /// A folder with a PNG or JPEG file for each frame of a video; repeat it for several. With
    /// --replay, these replace the stored pixel_values_videos, and the new ones are saved too
    #[arg(long = "video", value_name = "FOLDER")]
    videos: Vec<PathBuf>,

    /// The message that follows the images and the videos
    #[arg(
        long,
        allow_hyphen_values = true,
        default_value = "Describe what you see."
    )]
    prompt: String,

    /// The most tokens to generate [default: 256]
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,

    /// Shrink each image and frame to this area, which saves much time on a CPU [default: the model's limit]
    #[arg(long, value_name = "N")]
    max_pixels: Option<usize>,

    #[command(flatten)]
    common: CommonArgs,
}

fn main() -> ExitCode {
    common::program::exit(run(&Args::parse()), &common::cli::HINTS)
}

fn run(args: &Args) -> Result<()> {
    let device = args.common.device.open()?;
    let dtype = args.common.dtype(&device)?;
    let checkpoint = Checkpoint::open("--model", &args.model)?;
    let config_json = checkpoint.text("config.json")?;
    let (settings, text) = Settings::of_config(&config_json, &args.common.reader(Tower::Text)?)?;
    let config = Config::read(&settings, &text)?;
    let vision = args.common.reader(Tower::Vision)?.read(&config_json)?;

    show_notes(&text);
    show_notes(&vision);
    let text_rope = Rope::new(&text, &device)?;
    let vision_rope = RotaryEmbedding::new(&vision, &device)?;
    let patches = vision.numbering()?;
    // The weights come last in each mode, so that bad input is refused before a long download.
    let load_model = || -> Result<Qwen2Vl> {
        let weights = checkpoint.weights(dtype, &device)?;
        let tower = VisionTower::load(&config.vision, vision_rope, patches, &weights)?;
        Qwen2Vl::load(&config, tower, &weights)
    };

    let (mut media, mut content) = (Vec::new(), Vec::new());
    for (medium, paths) in [(Medium::Image, &args.images), (Medium::Video, &args.videos)] {
        if !paths.is_empty() {
            let processor =
                Preprocessor::load(&checkpoint, medium, &config.vision, args.max_pixels);
            media.push(processor?.read(paths)?);
            content.extend(paths.iter().map(|_| json!({ "type": medium.name() })));
        }
    }

    if let (Some(input), Some(output)) = (&args.common.replay, &args.common.output) {
        let replay = Replay::read(input)?;
        let (tokens, all) = (replay.tokens("input_ids")?, with_stored(&media, &replay)?);
        let model = load_model()?;
        let mut tensors = replay.run(model.decoder(), &text_rope, &model.prompt(&tokens, &all)?)?;
        for pixels in media {
            tensors.insert(pixels.medium.tensor_name().into(), pixels.values);
        }
        return replay::save(&tensors, output);
    }

    let chat = Chat::load(&checkpoint, &settings)?;
    content.push(json!({ "type": "text", "text": chat.escape(&args.prompt) }));
    let tokens = config.expand_placeholders(chat.encode_message(content.into())?, &media)?;
    let model = load_model()?;
    let prompt = model.prompt(&tokens, &media)?;
    generate(model.decoder(), &text_rope, &chat, &prompt, args.max_tokens)
}

/// Adds the stored images or videos, where the command line gives none.
fn with_stored(given: &[Pixels], replay: &Replay) -> Result<Vec<Pixels>> {
    let mut all = given.to_vec();
    for medium in Medium::BOTH {
        if replay.has(medium.tensor_name()) && media::grids(given, medium).is_empty() {
            let name = format!("{}_grid_thw", medium.name());
            all.push(Pixels {
                medium,
                values: replay.tensor(medium.tensor_name())?,
                grids: Grid::from_thw(&replay.tensor(&name)?).context(name)?,
            });
        }
    }
    Ok(all)
}
