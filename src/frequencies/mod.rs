//! How fast each pair rotates, which position axis it follows, and how much it is lengthened.
//!
//! Everything here is plain `f64` arithmetic on values that `config` has already checked.

pub(crate) mod axial;
mod length_switch;
pub(crate) mod mrope;
mod scaling;
mod spec;

use crate::error::{Result, bail};

pub use axial::AxialLayout;
pub(crate) use length_switch::LengthSwitch;
pub use mrope::MropeLayout;
pub(crate) use scaling::{Scaling, longrope_magnitude, yarn_magnitude, yarn_ramp};
pub(crate) use spec::Spec;

/// Far above any real frequency, and low enough that no position overflows an angle.
const MAX_FREQUENCY: f64 = 1e12;
/// Kernels multiply by the attention factor or by its reciprocal, in `f32`.
const ATTENTION_FACTORS: std::ops::RangeInclusive<f64> = 1e-6..=1e6;
const MAX_AXES: usize = 16;

/// The numbers that define a rotation: pair `i` of a token rotates by
/// `position[axes[i]] * inv_freq[i]` radians and is multiplied by the attention factor.
///
/// A [`RopeConfig`](crate::RopeConfig) makes these for every scheme it knows. Build them
/// yourself for one that it does not.
///
/// ```
/// use candle_rope::Frequencies;
///
/// // Two pairs follow the row of a patch, and two its column.
/// let frequencies = Frequencies::new(vec![1.0, 0.01, 1.0, 0.01])?.with_axes(vec![0, 0, 1, 1])?;
/// assert_eq!(frequencies.axis_count(), 2);
/// # Ok::<(), candle_rope::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Frequencies {
    inv_freq: Vec<f64>,
    axes: Vec<usize>,
    axis_count: usize,
    attention_factor: f64,
    accepts_one_axis: bool,
}

impl Frequencies {
    /// One frequency for each pair, in radians per position, all on one axis.
    ///
    /// Fails if there are none, or if one is not finite or is beyond ±1e12.
    pub fn new(inv_freq: Vec<f64>) -> Result<Self> {
        if inv_freq.is_empty() {
            bail!("inv_freq must hold at least one frequency, got none")
        }
        let allowed = -MAX_FREQUENCY..=MAX_FREQUENCY;
        if let Some(pair) = inv_freq.iter().position(|f| !allowed.contains(f)) {
            let got = inv_freq[pair];
            bail!("inv_freq[{pair}] must be finite and within ±{MAX_FREQUENCY:e}, got {got:e}")
        }
        Ok(Self {
            axes: vec![0; inv_freq.len()],
            inv_freq,
            axis_count: 1,
            attention_factor: 1.0,
            accepts_one_axis: true,
        })
    }

    /// Sets the row of the position ids that each pair follows.
    ///
    /// Fails unless there is one axis, below 16, for each pair.
    pub fn with_axes(mut self, axes: Vec<usize>) -> Result<Self> {
        let pairs = self.inv_freq.len();
        if axes.len() != pairs {
            let got = axes.len();
            bail!("axes must have one entry for each of the {pairs} pairs, got {got}")
        }
        let last = axes.iter().copied().max().unwrap_or(0);
        if last >= MAX_AXES {
            bail!("axes must be below {MAX_AXES}, got {last}")
        }
        self.axes = axes;
        self.axis_count = last + 1;
        Ok(self)
    }

    /// Sets the number by which the rotated channels are multiplied.
    ///
    /// Fails unless it is between 1e-6 and 1e6.
    pub fn with_attention_factor(mut self, attention_factor: f64) -> Result<Self> {
        if !ATTENTION_FACTORS.contains(&attention_factor) {
            bail!("attention_factor must be between 1e-6 and 1e6, got {attention_factor:?}")
        }
        self.attention_factor = attention_factor;
        Ok(self)
    }

    /// The frequency of each pair, in radians per position.
    pub fn inv_freq(&self) -> &[f64] {
        &self.inv_freq
    }

    /// The row of the position ids that each pair follows.
    pub fn axes(&self) -> &[usize] {
        &self.axes
    }

    /// How many rows the position ids have: 1 for plain RoPE, 2 for an image, 3 for MRoPE.
    pub fn axis_count(&self) -> usize {
        self.axis_count
    }

    /// The number by which the rotated channels of both q and k are multiplied.
    pub fn attention_factor(&self) -> f64 {
        self.attention_factor
    }

    /// Whether one position may stand for all axes. That is how MRoPE treats text, whereas for
    /// a patch grid it can only be a mistake.
    pub(crate) fn accepts_one_axis(&self) -> bool {
        self.accepts_one_axis
    }
}

/// Names the frequencies that one model gives to a sequence of some length.
///
/// Two requests may share cached keys only if their values are equal, so a prefix cache hashes it
/// with the tokens. It is the same at every length unless the rope type is `dynamic`, `longrope` or
/// `stepped_ntk`, or the file has other factors for long sequences. Compare only values that come
/// from the same config or embedding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FrequencyKey(pub(crate) usize);

/// The unscaled frequencies `theta^(-2i / dim)`. An odd `dim` is rounded up to whole pairs.
pub(crate) fn geometric(theta: f64, dim: usize) -> Vec<f64> {
    let frequency = |channel| theta.powf(-(channel as f64) / dim as f64);
    (0..dim).step_by(2).map(frequency).collect()
}
