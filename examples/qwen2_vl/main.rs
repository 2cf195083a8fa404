//! Qwen2-VL on `candle-rope`: axial RoPE in `vision.rs`, and MRoPE ids in `model.rs`.
//!
//! ```text
//! cargo run --release --example qwen2_vl -- --image photo.jpg --prompt "What is this?"
//! ```

#[path = "../common/mod.rs"]
mod common;
mod model;
mod preprocess;
mod vision;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use candle_rope::Tower;
use candle_rope::positions::Grid;
use clap::Parser;
use serde_json::json;

use common::chat::Chat;
use common::checkpoint::Checkpoint;
use common::cli::{CommonArgs, embedding};
use common::generate::generate;
use common::replay::{self, Replay};
use common::settings::Settings;
use model::{Config, Qwen2Vl};
use preprocess::{Images, Preprocessor};

/// Answers questions about images with Qwen2-VL.
#[derive(Parser)]
struct Args {
    /// A folder, or an id on the Hugging Face hub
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

    /// The message that follows the images
    #[arg(
        long,
        allow_hyphen_values = true,
        default_value = "Describe what you see."
    )]
    prompt: String,

    /// The most tokens to generate [default: 256]
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,

    /// Shrink each image to this area, which saves much time on a CPU [default: the model's limit]
    #[arg(long, value_name = "N")]
    max_pixels: Option<usize>,

    #[command(flatten)]
    common: CommonArgs,
}

fn main() -> ExitCode {
    common::program::exit(run(&Args::parse()), &[])
}

fn run(args: &Args) -> Result<()> {
    let device = args.common.device.open()?;
    let dtype = args.common.dtype(&device)?;
    let checkpoint = Checkpoint::open("--model", &args.model)?;
    let config_json = checkpoint.text("config.json")?;
    let (settings, text) = Settings::of_config(&config_json, &args.common.reader(Tower::Text)?)?;
    let config = Config::read(&settings)?;
    let vision = args.common.reader(Tower::Vision)?.read(&config_json)?;

    let (text_rope, vision_rope) = (embedding(&text, &device)?, embedding(&vision, &device)?);
    // The weights come last in each mode, so that bad input is refused before a long download.
    let load_model = || -> Result<Qwen2Vl> {
        Qwen2Vl::load(&config, vision_rope, &checkpoint.weights(dtype, &device)?)
    };

    let images = match &args.images[..] {
        [] => None,
        paths => {
            Some(Preprocessor::load(&checkpoint, &config.vision, args.max_pixels)?.read(paths)?)
        }
    };

    if let (Some(input), Some(output)) = (&args.common.replay, &args.common.output) {
        let replay = Replay::read(input)?;
        let (tokens, stored) = (replay.tokens("input_ids")?, stored_images(&replay)?);
        let model = load_model()?;
        let prompt = model.prompt(&tokens, images.as_ref().or(stored.as_ref()))?;
        let mut tensors = replay.run(model.decoder(), &text_rope, &prompt)?;
        tensors.extend(images.map(|images| ("pixel_values".into(), images.pixel_values)));
        return replay::save(&tensors, output);
    }

    let chat = Chat::load(&checkpoint, &settings)?;
    let mut content = vec![json!({ "type": "image" }); args.images.len()];
    content.push(json!({ "type": "text", "text": chat.escape(&args.prompt) }));
    let grids = images.as_ref().map_or(&[][..], |images| &images.grids);
    let tokens = config.expand_placeholders(&chat.encode_message(content.into())?, grids)?;
    let model = load_model()?;
    let prompt = model.prompt(&tokens, images.as_ref())?;
    generate(model.decoder(), &text_rope, &chat, &prompt, args.max_tokens)
}

fn stored_images(replay: &Replay) -> Result<Option<Images>> {
    if !replay.has("pixel_values") {
        return Ok(None);
    }
    Ok(Some(Images {
        pixel_values: replay.tensor("pixel_values")?.clone(),
        grids: Grid::from_thw(replay.tensor("image_grid_thw")?).context("image_grid_thw")?,
    }))
}
