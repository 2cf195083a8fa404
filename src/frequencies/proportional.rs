//! Proportional RoPE, as in Gemma 4: pairs span the whole head, and the slowest stand still.

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Proportional {
    pub factor: f64,
    pub turning_pairs: usize,
}

impl Proportional {
    pub fn scale(&self, pair: usize, frequency: f64) -> f64 {
        if pair < self.turning_pairs {
            frequency / self.factor
        } else {
            0.0
        }
    }
}
