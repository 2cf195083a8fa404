//! YaRN: fast pairs keep their frequency, slow ones are divided by `factor`, and a ramp over
//! the pair index joins the two.

use std::f64::consts::TAU;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Yarn {
    pub factor: f64,
    pub theta: f64,
    pub rotary_dim: usize,
    pub trained_len: usize,
    pub beta_fast: f64,
    pub beta_slow: f64,
    /// Whether the ramp is widened to whole pairs.
    pub truncate: bool,
}

impl Yarn {
    pub fn scale(&self, pair: usize, frequency: f64) -> f64 {
        let (start, end) = self.ramp();
        let slowed = ((pair as f64 - start) / (end - start)).clamp(0.0, 1.0);
        frequency * (1.0 - slowed) + frequency / self.factor * slowed
    }

    fn ramp(&self) -> (f64, f64) {
        let mut start = self.pair_that_turns(self.beta_fast);
        let mut end = self.pair_that_turns(self.beta_slow);
        if self.truncate {
            (start, end) = (start.floor(), end.ceil());
        }
        // The last channel rather than the last pair, as the models were trained with.
        let (start, end) = (start.max(0.0), end.min(self.rotary_dim as f64 - 1.0));
        (start, if start == end { end + 0.001 } else { end })
    }

    /// The fractional index of the pair that makes so many turns within the trained length.
    fn pair_that_turns(&self, turns: f64) -> f64 {
        let positions_per_radian = self.trained_len as f64 / (turns * TAU);
        self.rotary_dim as f64 * positions_per_radian.ln() / (2.0 * self.theta.ln())
    }
}

/// How much YaRN lengthens q and k to keep attention as sharp over a longer context.
pub(crate) fn magnitude(factor: f64, mscale: f64) -> f64 {
    1.0 + 0.1 * mscale * factor.max(1.0).ln()
}
