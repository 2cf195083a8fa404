//! A Llama decoder on `candle-rope`. `common/decoder.rs` shows where the rotation goes.
//!
//! ```text
//! cargo run --release --example llama -- --prompt "Why is the sky blue?"
//! ```

#[path = "../common/mod.rs"]
mod common;
mod perplexity;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use candle_core::{Device, Tensor};
use candle_rope::Tower;
use clap::Parser;

use common::chat::Chat;
use common::checkpoint::{Checkpoint, read_text};
use common::cli::CommonArgs;
use common::decoder::{Decoder, DecoderConfig};
use common::generate::generate;
use common::replay::{self, Replay};
use common::sequence::Prompt;
use common::settings::Settings;

const DEFAULT_RMS_NORM_EPS: f64 = 1e-6;

/// Generates text with a Llama model, under its own RoPE settings or yours.
#[derive(Parser)]
struct Args {
    /// A folder, or an id on the Hugging Face hub
    #[arg(
        long,
        value_name = "DIR_OR_HUB_ID",
        default_value = "HuggingFaceTB/SmolLM2-135M-Instruct"
    )]
    model: String,

    /// The message to answer
    #[arg(
        long,
        allow_hyphen_values = true,
        default_value = "Why is the sky blue?"
    )]
    prompt: String,

    /// Continue the prompt as it is, with no chat template
    #[arg(long, conflicts_with = "replay")]
    raw: bool,

    /// The most tokens to generate [default: 256], or to score with --perplexity [default: all]
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,

    /// Print the perplexity of each band of 2,048 tokens of a text file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "replay"])]
    perplexity: Option<PathBuf>,

    #[command(flatten)]
    common: CommonArgs,
}

fn main() -> ExitCode {
    common::program::exit(run(&Args::parse()))
}

fn run(args: &Args) -> Result<()> {
    let device = args.common.device.open()?;
    let dtype = args.common.dtype(&device)?;
    let checkpoint = Checkpoint::open(&args.model)?;
    let config_json = checkpoint.text("config.json")?;
    let config = Settings::parse("config.json", &config_json)?;
    config.expect("model_type", "llama")?;

    let rope = args.common.rope(&config_json, Tower::Text, &device)?;
    // The weights come last in each mode, so that bad input is refused before a long download.
    let load_decoder = || -> Result<Decoder> {
        let config = DecoderConfig::read(&config, DEFAULT_RMS_NORM_EPS)?;
        Ok(Decoder::load(config, &checkpoint.weights(dtype, &device)?)?)
    };

    if let (Some(input), Some(output)) = (&args.common.replay, &args.common.output) {
        let replay = Replay::read(input)?;
        let tokens = replay.tokens("input_ids")?;
        let decoder = load_decoder()?;
        return replay::save(
            &replay.run(&decoder, &rope, &text_prompt(&decoder, &tokens)?)?,
            output,
        );
    }

    let chat = Chat::load(&checkpoint, &config)?;
    if let Some(path) = &args.perplexity {
        let tokens = encode_raw(&chat, &read_text(path)?)?;
        return perplexity::report(&load_decoder()?, &rope, &tokens, args.max_tokens);
    }

    let tokens = if args.raw || !chat.has_template() {
        encode_raw(&chat, &args.prompt)?
    } else {
        chat.encode_message(chat.escape(&args.prompt).into())?
    };
    let decoder = load_decoder()?;
    generate(
        &decoder,
        &rope,
        &chat,
        &text_prompt(&decoder, &tokens)?,
        args.max_tokens,
    )
}

/// Encodes text with no template, after whatever start token the tokenizer adds.
fn encode_raw(chat: &Chat, text: &str) -> Result<Vec<u32>> {
    let add_special_tokens = true;
    let encoding = chat.tokenizer().encode(text, add_special_tokens);
    Ok(encoding.map_err(|error| anyhow!(error))?.get_ids().to_vec())
}

fn text_prompt(decoder: &Decoder, tokens: &[u32]) -> Result<Prompt> {
    Ok(Prompt {
        embeddings: decoder.embed(tokens)?,
        position_ids: Tensor::arange(0, tokens.len() as i64, &Device::Cpu)?,
    })
}
