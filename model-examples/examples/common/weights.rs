//! Where a decoder's weights come from, under the names that transformers gives them.

use candle_core::quantized::QMatMul;
use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

pub trait Weights {
    fn has(&self, name: &str) -> bool;

    fn vector(&self, name: &str, len: usize) -> Result<Tensor>;

    /// Candle's `QMatMul` holds a quantized matrix or a plain one.
    fn matrix(&self, name: &str, shape: (usize, usize)) -> Result<QMatMul>;
}

impl Weights for VarBuilder<'_> {
    fn has(&self, name: &str) -> bool {
        self.contains_tensor(name)
    }

    fn vector(&self, name: &str, len: usize) -> Result<Tensor> {
        self.get(len, name)
    }

    fn matrix(&self, name: &str, shape: (usize, usize)) -> Result<QMatMul> {
        self.get(shape, name).map(QMatMul::Tensor)
    }
}

/// A linear layer, with a bias if the checkpoint has one.
pub struct Linear {
    pub weight: QMatMul,
    pub bias: Option<Tensor>,
}

impl Linear {
    pub fn load(weights: &dyn Weights, name: &str, inputs: usize, outputs: usize) -> Result<Self> {
        let bias = Some(format!("{name}.bias")).filter(|name| weights.has(name));
        Ok(Self {
            weight: weights.matrix(&format!("{name}.weight"), (outputs, inputs))?,
            bias: (bias.map(|name| weights.vector(&name, outputs))).transpose()?,
        })
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let y = x.apply(&self.weight)?;
        match &self.bias {
            Some(bias) => y.broadcast_add(bias),
            None => Ok(y),
        }
    }
}
