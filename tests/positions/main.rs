//! Position ids.

#[path = "../common/mod.rs"]
mod common;

mod cases;
mod diffusers;
mod diffusion;
mod edges;
mod errors;
mod from_file;
mod inputs;
mod memory;
mod programs;
mod properties;
mod serving;
mod towers;
mod transformers;

use std::fmt::Display;

use candle_core::{Device, Result, Tensor};
use candle_rope::ConfigReader;
use candle_rope::positions::Numbering;
use serde_json::json;

/// A decoder whose image token is 1 and whose video token is 2.
fn decoder(model: &str, merge_size: usize) -> Numbering {
    let config = json!({"model_type": model, "image_token_id": 1, "video_token_id": 2,
        "vision_config": {"spatial_merge_size": merge_size}});
    ConfigReader::new()
        .read_numbering(config.to_string())
        .unwrap()
}

/// The `[batch, tokens]` ids that a text model gives the tokens of a mask.
fn ids_of_mask(mask: &Tensor) -> Result<Tensor> {
    let input_ids = Tensor::new(7u32, &Device::Cpu)?.broadcast_as(mask.shape())?;
    let prompt = decoder("llama", 1).prompt(&input_ids);
    prompt
        .with_attention_mask(mask)
        .positions()?
        .ids()
        .squeeze(0)
}

/// A `[1, tokens]` tensor.
fn row(values: &[u32]) -> Tensor {
    Tensor::from_slice(values, (1, values.len()), &Device::Cpu).unwrap()
}

/// `[axes, 1, tokens]` ids as one list for each axis.
fn axes(ids: &Tensor) -> Vec<Vec<i64>> {
    ids.squeeze(1).unwrap().to_vec2().unwrap()
}

#[track_caller]
fn refused<T>(result: std::result::Result<T, impl Display>, mentions: &[&str]) {
    let message = result.err().expect("it was accepted").to_string();
    for text in mentions {
        assert!(message.contains(text), "{text:?} is not in {message:?}");
    }
}
