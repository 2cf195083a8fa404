//! What each rope type does to the unscaled frequencies.

use std::f64::consts::TAU;

use super::LengthSwitch;

/// Neither match on it has a wildcard, so that a new scaling cannot compile into a wrong one.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Scaling {
    /// Position interpolation: every pair is slowed alike.
    Linear { factor: f64 },
    /// NTK-aware scaling: a larger base, which leaves the fastest pair alone and slows the slowest
    /// by `alpha`.
    Ntk { rotary_dim: usize, alpha: f64 },
    /// The same, with an `alpha` of 1 up to `max_len`, and `factor` more for each further `max_len`.
    DynamicNtk {
        rotary_dim: usize,
        factor: f64,
        max_len: usize,
    },
    /// Qwen 1's: `alpha` steps through 1, 3, 7, 15 and so on, once for each doubling of the length
    /// past the trained one.
    SteppedNtk {
        rotary_dim: usize,
        trained_len: usize,
    },
    /// That of the gte embedding models: the base is multiplied by `factor`, and every frequency is
    /// then slowed by one more step of that growth.
    GteNtk { rotary_dim: usize, factor: f64 },
    /// Fast pairs keep their frequency, slow ones are divided by `factor`, and a ramp between these
    /// two pair indices joins them.
    Yarn { factor: f64, ramp: [f64; 2] },
    /// Like YaRN, but the ramp runs between these two numbers of turns within the trained length.
    Llama3 {
        factor: f64,
        trained_len: usize,
        turns: [f64; 2],
    },
    /// A divisor for each pair, from one list within the trained length and from another beyond it.
    LongRope(LengthSwitch<Vec<f64>>),
    /// Gemma 4's: pairs span the whole head, and the slowest are not rotated.
    Proportional { factor: f64, rotated_pairs: usize },
}

impl Scaling {
    /// The frequency of a pair in a sequence of this length. It must be monotonic in the length.
    pub fn scale(&self, pair: usize, frequency: f64, seq_len: usize) -> f64 {
        match *self {
            Self::Linear { factor } => frequency / factor,
            Self::Ntk { rotary_dim, alpha } => slowed_by_alpha(frequency, pair, rotary_dim, alpha),
            Self::DynamicNtk {
                rotary_dim,
                factor,
                max_len,
            } => {
                let alpha =
                    1.0 + factor * (seq_len.saturating_sub(max_len) as f64 / max_len as f64);
                slowed_by_alpha(frequency, pair, rotary_dim, alpha)
            }
            Self::SteppedNtk { rotary_dim, .. } => {
                let alpha = (self.regime(seq_len) as f64 + 1.0).exp2() - 1.0;
                slowed_by_alpha(frequency, pair, rotary_dim, alpha)
            }
            Self::GteNtk { rotary_dim, factor } => {
                frequency / factor.powf(2.0 * (pair + 1) as f64 / rotary_dim as f64)
            }
            Self::Yarn {
                factor,
                ramp: [start, end],
            } => {
                let slowed = ((pair as f64 - start) / (end - start)).clamp(0.0, 1.0);
                frequency * (1.0 - slowed) + frequency / factor * slowed
            }
            Self::Llama3 {
                factor,
                trained_len,
                turns: [low, high],
            } => {
                let turns = trained_len as f64 * frequency / TAU;
                // Tested first because the band between the two may be empty, as in Llama 4.
                if turns >= high {
                    return frequency;
                }
                let kept = ((turns - low) / (high - low)).max(0.0);
                frequency * kept + frequency / factor * (1.0 - kept)
            }
            Self::LongRope(ref divisors) => frequency / divisors.at(seq_len)[pair],
            Self::Proportional {
                factor,
                rotated_pairs,
            } if pair < rotated_pairs => frequency / factor,
            Self::Proportional { .. } => 0.0,
        }
    }

    /// A number that two lengths share when they have the same frequencies. It is 0 for a length
    /// of 1, and never falls as the length grows.
    pub fn regime(&self, seq_len: usize) -> usize {
        match *self {
            // A lone pair is the fastest one, which never changes.
            Self::DynamicNtk {
                rotary_dim,
                max_len,
                ..
            } if seq_len > max_len && rotary_dim > 2 => seq_len,
            // The doublings of the trained length that it takes to hold the sequence.
            Self::SteppedNtk { trained_len, .. } => {
                let whole_lengths = seq_len.saturating_sub(1) / trained_len;
                (usize::BITS - whole_lengths.leading_zeros()) as usize
            }
            Self::LongRope(ref divisors) => divisors.regime(seq_len),
            Self::Linear { .. }
            | Self::Ntk { .. }
            | Self::DynamicNtk { .. }
            | Self::GteNtk { .. }
            | Self::Yarn { .. }
            | Self::Llama3 { .. }
            | Self::Proportional { .. } => 0,
        }
    }
}

pub(super) fn slowed_by_alpha(frequency: f64, pair: usize, rotary_dim: usize, alpha: f64) -> f64 {
    // The same as a base of `theta * alpha^(d / (d - 2))`, which could overflow.
    let span = rotary_dim.saturating_sub(2).max(1);
    frequency * alpha.powf(-2.0 * pair as f64 / span as f64)
}

/// The ends of YaRN's ramp: the fractional indices of the pairs that make `betas` turns within the
/// trained length, the fast one first. `truncate` widens it to whole pairs.
pub(crate) fn yarn_ramp(
    theta: f64,
    rotary_dim: usize,
    trained_len: usize,
    betas: [f64; 2],
    truncate: bool,
) -> [f64; 2] {
    let [mut start, mut end] = betas.map(|turns| {
        let positions_per_radian = trained_len as f64 / (turns * TAU);
        rotary_dim as f64 * positions_per_radian.ln() / (2.0 * theta.ln())
    });
    if truncate {
        (start, end) = (start.floor(), end.ceil());
    }
    // The last channel rather than the last pair, as the models were trained with.
    let (start, end) = (start.max(0.0), end.min(rotary_dim as f64 - 1.0));
    [start, if start == end { end + 0.001 } else { end }]
}

/// How much YaRN lengthens q and k to keep attention as sharp over a longer context.
pub(crate) fn yarn_magnitude(factor: f64, mscale: f64) -> f64 {
    1.0 + 0.1 * mscale * factor.max(1.0).ln()
}

/// LongRoPE's attention factor for a context `factor` times as long as the trained one.
pub(crate) fn longrope_magnitude(factor: f64, trained_len: usize) -> f64 {
    if factor <= 1.0 {
        return 1.0;
    }
    (1.0 + factor.ln() / (trained_len as f64).ln()).sqrt()
}
