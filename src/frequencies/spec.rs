//! One checked rotation, as a function of the sequence length.

use crate::error::Result;

use super::{Frequencies, LengthSwitch, Scaling};
use crate::Pairing;

/// Everything that an embedding needs to know about one rotation.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Spec {
    pub head_dim: usize,
    /// The first rotated channel.
    pub rotary_start: usize,
    pub pairing: Pairing,
    /// 1, or -1 where pairs turn the other way.
    pub sign: f64,
    pub max_position_embeddings: Option<usize>,
    pub unscaled: Frequencies,
    /// Applied one after another.
    pub scalings: Vec<Scaling>,
    pub attention_factor: LengthSwitch<f64>,
}

impl Spec {
    /// The frequencies for a sequence whose largest position is `seq_len - 1`.
    pub fn frequencies(&self, seq_len: usize) -> Frequencies {
        let mut frequencies = self.unscaled.clone();
        for scaling in &self.scalings {
            for (pair, frequency) in frequencies.inv_freq.iter_mut().enumerate() {
                *frequency = scaling.scale(pair, *frequency, seq_len);
            }
        }
        frequencies.attention_factor = *self.attention_factor.at(seq_len);
        frequencies
    }

    pub fn depends_on_length(&self) -> bool {
        self.regime(usize::MAX) != 0
    }

    /// A key that two lengths share when they have the same frequencies; 0 for those of length 1.
    pub fn regime(&self, seq_len: usize) -> usize {
        let regimes = self.scalings.iter().map(|scaling| scaling.regime(seq_len));
        regimes.fold(self.attention_factor.regime(seq_len), usize::max)
    }

    /// Fails if values that are each valid combine into an unusable frequency or factor.
    pub fn check_range(&self) -> Result<()> {
        // Every scaling is monotonic in the length, so the two ends bound all lengths.
        for seq_len in [1, usize::MAX] {
            let scaled = self.frequencies(seq_len);
            Frequencies::new(scaled.inv_freq)?.with_attention_factor(scaled.attention_factor)?;
        }
        Ok(())
    }
}
