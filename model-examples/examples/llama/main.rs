//! Llama and its kin on `candle-rope`, from safetensors or GGUF files.
//! `common/decoder.rs` shows where the rotation goes.
//!
//! ```text
//! cargo run --release --example llama -- --prompt "Why is the sky blue?"
//! ```

mod bench;
#[path = "../common/mod.rs"]
mod common;
mod gguf;
mod model;
mod perplexity;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use candle_core::{Device, Tensor};
use clap::Parser;

use common::chat::Chat;
use common::checkpoint::read_text;
use common::cli::{CommonArgs, show_notes};
use common::decoder::{Decoder, Rope};
use common::generate::generate;
use common::replay::{self, Replay};
use common::sequence::Prompt;
use model::Model;

/// Generates text with a Llama, Mistral, Ministral 3, Qwen2, Qwen3 or SmolLM3 model, under its own
/// RoPE settings or yours.
#[derive(Parser)]
struct Args {
    /// A folder, a .gguf file, or an id on the Hugging Face hub
    #[arg(
        long,
        value_name = "PATH_OR_HUB_ID",
        default_value = "HuggingFaceTB/SmolLM2-135M-Instruct"
    )]
    model: String,

    /// For a GGUF file: a tokenizer.json, or a folder or hub id with a tokenizer and its chat
    /// template [default: the file's own]
    #[arg(long, value_name = "PATH_OR_HUB_ID")]
    tokenizer: Option<String>,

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

    /// Time the step before attention and the whole model, with this crate and with candle-nn
    #[arg(long, conflicts_with_all = ["prompt", "replay", "perplexity", "max_tokens"])]
    bench: bool,

    #[command(flatten)]
    common: CommonArgs,
}

fn main() -> ExitCode {
    common::program::exit(run(&Args::parse()), &common::cli::HINTS)
}

fn run(args: &Args) -> Result<()> {
    let device = args.common.device.open()?;
    let model = Model::open(&args.model, &args.common, &device)?;
    show_notes(&model.rope);
    let rope = Rope::new(&model.rope, &device)?;
    if args.bench {
        return bench::report(&model.decoder()?, &rope, &model.rope);
    }

    // The weights come last in each mode, so that bad input is refused before a long download.
    if let (Some(input), Some(output)) = (&args.common.replay, &args.common.output) {
        let replay = Replay::read(input)?;
        let tokens = replay.tokens("input_ids")?;
        let decoder = model.decoder()?;
        return replay::save(
            &replay.run(&decoder, &rope, &text_prompt(&decoder, &tokens)?)?,
            output,
        );
    }

    let chat = model.chat(args.tokenizer.as_deref())?;
    if let Some(path) = &args.perplexity {
        let tokens = encode_raw(&chat, &read_text(path)?)?;
        return perplexity::report(&model.decoder()?, &rope, &tokens, args.max_tokens);
    }

    let tokens = if args.raw || chat.template.is_none() {
        encode_raw(&chat, &args.prompt)?
    } else {
        chat.encode_message(chat.escape(&args.prompt).into())?
    };
    let decoder = model.decoder()?;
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
    let encoding = chat.tokenizer.encode(text, add_special_tokens);
    Ok(encoding.map_err(|error| anyhow!(error))?.get_ids().to_vec())
}

fn text_prompt(decoder: &Decoder, tokens: &[u32]) -> Result<Prompt> {
    Ok(Prompt {
        embeddings: decoder.embed(tokens)?,
        position_ids: Tensor::arange(0, tokens.len() as i64, &Device::Cpu)?,
    })
}
