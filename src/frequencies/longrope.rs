//! LongRoPE: a divisor for each pair, from one list within the trained length and from another
//! beyond it.

use super::LengthSwitch;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LongRope {
    pub divisors: LengthSwitch<Vec<f64>>,
}

impl LongRope {
    pub fn scale(&self, pair: usize, frequency: f64, seq_len: usize) -> f64 {
        frequency / self.divisors.at(seq_len)[pair]
    }

    pub fn regime(&self, seq_len: usize) -> usize {
        self.divisors.regime(seq_len)
    }
}

/// The attention factor for a context `factor` times as long as the trained one.
pub(crate) fn magnitude(factor: f64, trained_len: usize) -> f64 {
    if factor <= 1.0 {
        return 1.0;
    }
    (1.0 + factor.ln() / (trained_len as f64).ln()).sqrt()
}
