//! Qwen 1's dynamic NTK scaling, whose `alpha` steps through 1, 3, 7, 15 and so on, once for each
//! doubling of the length past the trained one.

use super::dynamic::slowed_by_alpha;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SteppedNtk {
    pub rotary_dim: usize,
    pub trained_len: usize,
}

impl SteppedNtk {
    pub fn scale(&self, pair: usize, frequency: f64, seq_len: usize) -> f64 {
        let alpha = (self.regime(seq_len) as f64 + 1.0).exp2() - 1.0;
        slowed_by_alpha(frequency, pair, self.rotary_dim, alpha)
    }

    /// The doublings of the trained length that it takes to hold the sequence.
    pub fn regime(&self, seq_len: usize) -> usize {
        let whole_lengths = seq_len.saturating_sub(1) / self.trained_len;
        (usize::BITS - whole_lengths.leading_zeros()) as usize
    }
}
