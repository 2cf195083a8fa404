//! The embedding and its rotations through the public API, on the CPU and on the GPU of the build.
//!
//! Inputs are made and results are compared on the CPU, so a device needs no kernel but ours.

mod allocations;
mod caches;
mod drop_in;
mod errors;
mod flat;
mod fused;
#[cfg(any(feature = "cuda", feature = "metal"))]
mod gpu;
mod gradients;
mod guards;
mod layers;
mod lengths;
#[cfg(feature = "metal")]
mod metal;
mod moves;
mod positions;
mod properties;
mod scale;
mod server;
mod serving;
mod threads;
mod traps;

use std::sync::LazyLock;

use candle_core::{DType, Device, Result, Tensor};
use candle_rope::{RopeConfig, RotaryEmbedding};

const CPU: &Device = &Device::Cpu;
const HEAD_DIM: usize = 16;

const DEFAULT: &str = r#""rope_type": "default""#;
const YARN: &str = r#""rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64"#;
const DYNAMIC: &str = r#""rope_type": "dynamic", "factor": 4"#;
const LONGROPE: &str = r#""rope_type": "longrope", "original_max_position_embeddings": 64,
    "short_factor": [1, 1, 1, 1, 1, 1, 1, 2], "long_factor": [1, 2, 3, 4, 5, 6, 7, 8]"#;
const MROPE: &str = r#""rope_type": "default", "mrope_section": [2, 3, 3]"#;

/// Every type whose frequencies are the same at any length.
const FIXED: [&str; 7] = [
    DEFAULT,
    YARN,
    MROPE,
    r#""rope_type": "linear", "factor": 2"#,
    r#""rope_type": "default", "partial_rotary_factor": 0.5"#,
    r#""rope_type": "proportional", "partial_rotary_factor": 0.5"#,
    r#""rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 64"#,
];

static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let mut devices = vec![Device::Cpu];
    if cfg!(feature = "cuda") {
        devices.push(Device::new_cuda(0).unwrap());
    }
    if cfg!(feature = "metal") {
        devices.push(Device::new_metal(0).unwrap());
    }
    devices
});

/// An embedding for heads of `HEAD_DIM`, trained to 256 positions.
fn embedding(parameters: &str, device: &Device) -> Result<RotaryEmbedding> {
    let model_type = if parameters == MROPE {
        "qwen2_vl_text"
    } else {
        "llama"
    };
    let json = format!(
        r#"{{"model_type": "{model_type}", "head_dim": {HEAD_DIM}, "max_position_embeddings": 256,
            "rope_parameters": {{"rope_theta": 10000, {parameters}}}}}"#
    );
    RotaryEmbedding::new(&RopeConfig::from_json(&json)?, device)
}

/// Repeatable f32 values in `-1..1`.
fn noise(dims: &[usize], seed: usize, device: &Device) -> Result<Tensor> {
    let value = |i: usize| (((i + 977 * seed) as f64).powi(2) * 0.731).sin() as f32;
    Tensor::from_vec(
        (0..dims.iter().product()).map(value).collect(),
        dims,
        device,
    )
}

fn values(tensor: &Tensor) -> Vec<f64> {
    let on_cpu = tensor.to_device(CPU).unwrap().flatten_all().unwrap();
    on_cpu.to_dtype(DType::F64).unwrap().to_vec1().unwrap()
}

/// The largest difference between two tensors of one shape; NaN if either holds one.
fn distance(a: &Tensor, b: &Tensor) -> f64 {
    assert_eq!(a.dims(), b.dims());
    let differences = std::iter::zip(values(a), values(b)).map(|(a, b)| (a - b).abs());
    differences.max_by(f64::total_cmp).unwrap_or(0.0)
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, mentions: &[&str]) {
    let Err(error) = result else {
        panic!("accepted, but should mention {mentions:?}")
    };
    let message = error.to_string();
    for text in mentions {
        assert!(
            message.contains(text),
            "`{message}` does not mention `{text}`"
        );
    }
}
