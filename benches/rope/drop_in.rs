//! The functions of `rotary_emb` against those of candle-nn, on the same arguments.

use candle_core::{DType, Device, Result, Tensor};
use candle_rope::Pairing;

use crate::row::{Row, Times, label};
use crate::workload::{cycling, tables};

const HEADS: usize = 32;
const HEAD_DIM: usize = 128;

type Rope = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;

#[derive(Clone, Copy)]
enum Function {
    Rope,
    RopeI,
    RopeThd,
}

pub struct DropIn {
    function: Function,
    dtype: DType,
    tokens: usize,
}

impl DropIn {
    pub fn all() -> Vec<Self> {
        let mut rows = Vec::new();
        for function in [Function::Rope, Function::RopeI, Function::RopeThd] {
            for dtype in [DType::F32, DType::BF16] {
                rows.extend([1, 512].map(|tokens| Self {
                    function,
                    dtype,
                    tokens,
                }));
            }
        }
        rows
    }
}

impl Row for DropIn {
    fn label(&self) -> String {
        let (call, pairing) = match self.function {
            Function::Rope => ("drop-in rope", Pairing::HalfSplit),
            Function::RopeI => ("drop-in rope_i", Pairing::Interleaved),
            Function::RopeThd => ("drop-in rope_thd", Pairing::HalfSplit),
        };
        label(call, self.dtype, pairing, self.tokens)
    }

    fn measure(&self, device: &Device) -> Result<Times> {
        use {candle_nn::rotary_emb as theirs, candle_rope::rotary_emb as ours};
        let Self { dtype, tokens, .. } = *self;
        let (ours, theirs, dims): (Rope, Rope, _) = match self.function {
            Function::Rope => (ours::rope, theirs::rope, (1, HEADS, tokens, HEAD_DIM)),
            Function::RopeI => (ours::rope_i, theirs::rope_i, (1, HEADS, tokens, HEAD_DIM)),
            Function::RopeThd => (
                ours::rope_thd,
                theirs::rope_thd,
                (1, tokens, HEADS, HEAD_DIM),
            ),
        };
        let bytes = HEADS * tokens * HEAD_DIM * dtype.size_in_bytes();
        let call = |rope: Rope| {
            let (cos, sin) = tables(tokens, HEAD_DIM, dtype, device)?;
            let make = || Tensor::rand(-1f32, 1.0, dims, device)?.to_dtype(dtype);
            cycling(bytes, device, make, move |x| rope(x, &cos, &sin))
        };
        Times::of(call(ours)?, ("candle-nn", call(theirs)?), bytes, device)
    }
}
