//! One checked rotation, as a function of the sequence length.

use crate::error::{Result, bail};

use super::{Frequencies, LengthSwitch, Scaling};
use crate::Pairing;

/// Everything that an embedding needs to know about one rotation.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Spec {
    pub head_dim: usize,
    /// The first rotated channel.
    pub rotary_start: usize,
    pub pairing: Pairing,
    /// 1, or -1 where pairs rotate the other way.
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

    /// See `RopeConfig::fill_cos_sin`.
    pub fn fill_cos_sin(
        &self,
        positions: impl IntoIterator<Item = usize>,
        seq_len: usize,
        cos: &mut [f32],
        sin: &mut [f32],
    ) -> Result<()> {
        let Frequencies {
            inv_freq,
            attention_factor,
            ..
        } = self.frequencies(seq_len);
        let pairs = inv_freq.len();
        // One more than fits is enough to refuse an endless iterator.
        let positions: Vec<_> = positions.into_iter().take(cos.len() / pairs + 1).collect();
        if cos.len() != positions.len() * pairs || sin.len() != cos.len() {
            let (cos, sin) = (cos.len(), sin.len());
            bail!(
                "cos and sin must each have {pairs} entries for each position, got {cos} and {sin} in all"
            )
        }
        if let Some(&last) = positions.iter().max()
            && self.regime(last.saturating_add(1)) > self.regime(seq_len)
        {
            bail!(
                "seq_len must be above every position, as the frequencies depend on it, got {seq_len} for position {last}"
            )
        }
        let rows = cos.chunks_exact_mut(pairs).zip(sin.chunks_exact_mut(pairs));
        for (position, (cos, sin)) in positions.into_iter().zip(rows) {
            for (pair, frequency) in inv_freq.iter().enumerate() {
                let (sine, cosine) = (position as f64 * frequency).sin_cos();
                cos[pair] = (cosine * attention_factor) as f32;
                sin[pair] = (sine * attention_factor * self.sign) as f32;
            }
        }
        Ok(())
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
