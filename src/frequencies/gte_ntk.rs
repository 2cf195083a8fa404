//! The NTK scaling of the gte embedding models: the base is multiplied by `factor`, and every
//! frequency is then slowed by one more step of that growth.

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct GteNtk {
    pub rotary_dim: usize,
    pub factor: f64,
}

impl GteNtk {
    pub fn scale(&self, pair: usize, frequency: f64) -> f64 {
        let exponent = 2.0 * (pair + 1) as f64 / self.rotary_dim as f64;
        frequency / self.factor.powf(exponent)
    }
}
