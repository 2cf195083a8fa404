//! Llama 3.1's scaling: like YaRN, but with a ramp over the number of turns that a pair makes
//! within the trained length.

use std::f64::consts::TAU;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Llama3 {
    pub factor: f64,
    pub trained_len: usize,
    pub low_freq_factor: f64,
    pub high_freq_factor: f64,
}

impl Llama3 {
    pub fn scale(&self, frequency: f64) -> f64 {
        let (low, high) = (self.low_freq_factor, self.high_freq_factor);
        let turns = self.trained_len as f64 * frequency / TAU;
        // Tested first because the band between the two may be empty, as in Llama 4.
        if turns >= high {
            return frequency;
        }
        let kept = ((turns - low) / (high - low)).max(0.0);
        frequency * kept + frequency / self.factor * (1.0 - kept)
    }
}
