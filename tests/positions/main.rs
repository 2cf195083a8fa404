//! The position builders.

#[path = "../common/mod.rs"]
mod common;

mod diffusion;
mod edges;
mod errors;
mod properties;
mod towers;
mod transformers;

use candle_core::{Device, Tensor};

/// A `[1, tokens]` tensor.
fn row(values: &[u32]) -> Tensor {
    Tensor::from_slice(values, (1, values.len()), &Device::Cpu).unwrap()
}

/// `[axes, 1, tokens]` ids as one list for each axis.
fn axes(ids: &Tensor) -> Vec<Vec<i64>> {
    ids.squeeze(1).unwrap().to_vec2().unwrap()
}
