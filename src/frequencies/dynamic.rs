//! NTK-aware scaling: a larger base, which leaves the fastest pair alone and slows the slowest
//! by `alpha`.

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Dynamic {
    pub rotary_dim: usize,
    pub alpha: Alpha,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Alpha {
    Fixed(f64),
    /// 1 up to `max_len` positions, then `factor` more for every further `max_len`.
    Growing {
        factor: f64,
        max_len: usize,
    },
}

impl Dynamic {
    pub fn scale(&self, pair: usize, frequency: f64, seq_len: usize) -> f64 {
        let alpha = match self.alpha {
            Alpha::Fixed(alpha) => alpha,
            Alpha::Growing { factor, max_len } => {
                1.0 + factor * (seq_len.saturating_sub(max_len) as f64 / max_len as f64)
            }
        };
        slowed_by_alpha(frequency, pair, self.rotary_dim, alpha)
    }

    pub fn regime(&self, seq_len: usize) -> usize {
        match self.alpha {
            // A lone pair is the fastest one, which never changes.
            Alpha::Growing { max_len, .. } if seq_len > max_len && self.rotary_dim > 2 => seq_len,
            Alpha::Growing { .. } | Alpha::Fixed(_) => 0,
        }
    }
}

pub(super) fn slowed_by_alpha(frequency: f64, pair: usize, rotary_dim: usize, alpha: f64) -> f64 {
    // The same as a base of `theta * alpha^(d / (d - 2))`, which could overflow.
    let span = rotary_dim.saturating_sub(2).max(1);
    frequency * alpha.powf(-2.0 * pair as f64 / span as f64)
}
