//! What a rope type does to the unscaled frequencies.

use super::dynamic::Dynamic;
use super::gte_ntk::GteNtk;
use super::linear::Linear;
use super::llama3::Llama3;
use super::longrope::LongRope;
use super::proportional::Proportional;
use super::stepped_ntk::SteppedNtk;
use super::yarn::Yarn;

/// Neither match has a wildcard, so that a new scaling cannot compile into a wrong one.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Scaling {
    Dynamic(Dynamic),
    GteNtk(GteNtk),
    Linear(Linear),
    Llama3(Llama3),
    LongRope(LongRope),
    Proportional(Proportional),
    SteppedNtk(SteppedNtk),
    Yarn(Yarn),
}

impl Scaling {
    /// The frequency of a pair in a sequence of this length. It must be monotonic in the length.
    pub fn scale(&self, pair: usize, frequency: f64, seq_len: usize) -> f64 {
        match self {
            Self::Dynamic(scaling) => scaling.scale(pair, frequency, seq_len),
            Self::GteNtk(scaling) => scaling.scale(pair, frequency),
            Self::Linear(scaling) => scaling.scale(frequency),
            Self::Llama3(scaling) => scaling.scale(frequency),
            Self::LongRope(scaling) => scaling.scale(pair, frequency, seq_len),
            Self::Proportional(scaling) => scaling.scale(pair, frequency),
            Self::SteppedNtk(scaling) => scaling.scale(pair, frequency, seq_len),
            Self::Yarn(scaling) => scaling.scale(pair, frequency),
        }
    }

    /// A key that two lengths share when they have the same frequencies; 0 for those of length 1.
    pub fn regime(&self, seq_len: usize) -> usize {
        match self {
            Self::Dynamic(scaling) => scaling.regime(seq_len),
            Self::LongRope(scaling) => scaling.regime(seq_len),
            Self::SteppedNtk(scaling) => scaling.regime(seq_len),
            Self::GteNtk(_)
            | Self::Linear(_)
            | Self::Llama3(_)
            | Self::Proportional(_)
            | Self::Yarn(_) => 0,
        }
    }
}
