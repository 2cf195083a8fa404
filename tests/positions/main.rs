//! The position builders.

#[path = "../common/mod.rs"]
mod common;

mod cases;
mod edges;
mod errors;
mod from_file;
mod inputs;
mod programs;
mod properties;
mod serving;
mod towers;
mod transformers;

use candle_core::{Device, Result, Tensor};

/// A `[1, tokens]` tensor.
fn row(values: &[u32]) -> Tensor {
    Tensor::from_slice(values, (1, values.len()), &Device::Cpu).unwrap()
}

/// `[axes, 1, tokens]` ids as one list for each axis.
fn axes(ids: &Tensor) -> Vec<Vec<i64>> {
    ids.squeeze(1).unwrap().to_vec2().unwrap()
}

#[track_caller]
fn refused<T>(result: Result<T>, mentions: &[&str]) {
    let message = result.err().expect("it was accepted").to_string();
    for text in mentions {
        assert!(message.contains(text), "{text:?} is not in {message:?}");
    }
}
