//! Position interpolation: every pair is slowed alike.

use super::Scaling;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Linear {
    pub factor: f64,
}

impl Scaling for Linear {
    fn scale(&self, _: usize, frequency: f64, _: usize) -> f64 {
        frequency / self.factor
    }

    fn regime(&self, _: usize) -> usize {
        0
    }
}
