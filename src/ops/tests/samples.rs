//! Random shapes, layouts and values for the property tests.

use candle_core::{DType, Device, Result, Tensor};
use proptest::prelude::*;
use proptest::sample::select;

use crate::ops::{Channels, reference};

pub const DTYPES: [DType; 4] = [DType::F32, DType::BF16, DType::F16, DType::F64];

/// How a tensor lies in a larger buffer.
#[derive(Clone, Debug)]
pub struct Memory {
    /// The dimensions from the outermost to the innermost.
    pub order: Vec<usize>,
    pub margins: Vec<usize>,
}

pub fn memory() -> impl Strategy<Value = Memory> {
    let order = prop_oneof![
        2 => Just(vec![0, 1, 2, 3]),
        2 => Just(vec![0, 2, 1, 3]),
        1 => Just(vec![0, 1, 2, 3]).prop_shuffle(),
    ];
    let margins = (
        0..2usize,
        0..2usize,
        0..3usize,
        select(&[0, 0, 0, 0, 8, 1][..]),
    );
    (order, margins).prop_map(|(order, margins)| Memory {
        order,
        margins: <[usize; 4]>::from(margins).to_vec(),
    })
}

pub fn channels() -> impl Strategy<Value = Channels> {
    let run = prop_oneof![1..44usize, select(&[8, 16, 24, 32, 40, 64][..])];
    let spare = || select(&[0, 0, 0, 0, 8, 16, 3][..]);
    (run, 0..5usize, spare(), spare()).prop_map(|(run, pairing, start, after)| {
        let (pairs, block_pairs) = match pairing {
            0 | 1 => (run, 1),
            2 | 3 => (run, run),
            _ => (2 * run, run),
        };
        Channels {
            head_dim: start + 2 * pairs + after,
            start,
            pairs,
            block_pairs,
        }
    })
}

/// Values in `-1..1` with no pattern that a wrong index could hide in.
pub fn noise(dims: &[usize], dtype: DType, seed: u64) -> Result<Tensor> {
    let value = |i: usize| {
        let mixed = (i as u64 + (seed << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ (mixed >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9) as i64 as f64 / 2f64.powi(63)
    };
    let values = (0..dims.iter().product()).map(value).collect();
    Tensor::from_vec(values, dims, &Device::Cpu)?.to_dtype(dtype)
}

pub fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    reference::widened(&tensor.to_device(&Device::Cpu)?)?
        .flatten_all()?
        .to_vec1()
}

pub fn bits(tensor: &Tensor) -> Result<Vec<u64>> {
    Ok(values(tensor)?.into_iter().map(f64::to_bits).collect())
}

/// A view, with the whole buffer that it lies in.
pub struct Placed {
    pub buffer: Tensor,
    pub view: Tensor,
}

impl Memory {
    pub fn place(
        &self,
        dims: &[usize],
        dtype: DType,
        seed: u64,
        device: &Device,
    ) -> Result<Placed> {
        let Self { order, margins } = self;
        let padded: Vec<_> = order.iter().map(|&d| dims[d] + margins[d]).collect();
        let buffer = noise(&padded, dtype, seed)?.to_device(device)?;
        let place = |d: usize| order.iter().position(|&o| o == d).unwrap();
        let mut view = buffer.permute((0..dims.len()).map(place).collect::<Vec<_>>())?;
        for (d, &margin) in margins.iter().enumerate() {
            view = view.narrow(d, margin, dims[d])?;
        }
        Ok(Placed { buffer, view })
    }
}
