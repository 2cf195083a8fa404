//! Proportional RoPE, as in Gemma 4: pairs span the whole head, and the slowest stand still.

use super::Scaling;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Proportional {
    pub factor: f64,
    pub turning_pairs: usize,
}

impl Scaling for Proportional {
    fn scale(&self, pair: usize, frequency: f64, _: usize) -> f64 {
        if pair < self.turning_pairs {
            frequency / self.factor
        } else {
            0.0
        }
    }

    fn regime(&self, _: usize) -> usize {
        0
    }
}
