//! Position interpolation: every pair is slowed alike.

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Linear {
    pub factor: f64,
}

impl Linear {
    pub fn scale(&self, frequency: f64) -> f64 {
        frequency / self.factor
    }
}
