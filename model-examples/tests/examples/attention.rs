//! The examples' attention in half precision.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use crate::support::distance;

#[path = "../../examples/common/attention.rs"]
mod source;

/// Qwen2's biases give q and k a large part in common. Here the scores are 4096 and 4097, which are
/// one number in f16.
#[test]
fn large_scores_keep_their_differences() -> Result<()> {
    let tensor = |rows: &[[f32; 4]]| {
        Tensor::from_slice(rows.as_flattened(), (1, 1, rows.len(), 4), &Device::Cpu)?
            .to_dtype(DType::F16)
    };
    let q = tensor(&[[64., 1., 0., 0.]])?;
    let k = tensor(&[[128., 0., 0., 0.], [128., 2., 0., 0.]])?;
    let v = tensor(&[[0.; 4], [1.; 4]])?;
    let found = source::attend(&q, &k, &v, source::Mask::Causal)?.to_dtype(DType::F32)?;
    let expected = Tensor::full(1. / (1. + (-1f32).exp()), (1, 1, 4), &Device::Cpu)?;
    assert!(distance(&found, &expected)? < 1e-3, "{found}");
    Ok(())
}
