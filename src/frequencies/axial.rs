//! Axial RoPE: each axis of a patch grid has a whole range of frequencies to itself.

use std::f64::consts::TAU;

use crate::error::Result;
use serde::{Deserialize, Serialize};

use super::{Frequencies, geometric};

/// How a vision tower shares out its pairs among the axes of a patch grid.
///
/// Position ids are always (row, column) or (time, row, column), whatever the layout. The
/// diagrams show the axis of each pair and the rank of its frequency, 0 being the fastest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AxialLayout {
    /// `r0 r1 c0 c1`, as in Qwen2-VL.
    #[default]
    RowsFirst,
    /// `c0 c1 r0 r1`, as in Llama 4, Gemma 4 and SAM 2.
    ColumnsFirst,
    /// `r0 c0 r1 c1`, as in EfficientLoFTR.
    AlternatingRowFirst,
    /// `c0 r0 c1 r1`, as in Kimi K2.5.
    AlternatingColumnFirst,
    /// `r0 r2 c1 c3`, as in Pixtral: rows and columns take turns at one range of frequencies.
    Staggered,
    /// `r0 r1 c0 c1` with frequencies 2π times as high, as in DINOv3, whose coordinates run from
    /// -1 to 1.
    Normalized,
    /// `t0 t1 r0 r1 c0 c1`, as in MiniMax M3. Channels that are left over are not rotated.
    TimeRowsColumns,
}

impl AxialLayout {
    pub(crate) fn axis_count(self) -> usize {
        match self {
            Self::TimeRowsColumns => 3,
            _ => 2,
        }
    }

    pub(crate) fn frequencies(self, theta: f64, pairs_per_axis: usize) -> Result<Frequencies> {
        let (n, axis_count) = (pairs_per_axis, self.axis_count());
        let range = geometric(theta, 2 * n);
        let axis_and_frequency = |pair: usize| match self {
            Self::RowsFirst | Self::TimeRowsColumns => (pair / n, range[pair % n]),
            Self::ColumnsFirst => (1 - pair / n, range[pair % n]),
            Self::AlternatingRowFirst => (pair % 2, range[pair / 2]),
            Self::AlternatingColumnFirst => (1 - pair % 2, range[pair / 2]),
            Self::Staggered if pair < n => (0, range[pair]),
            Self::Staggered => (1, range[pair - n] * theta.powf(-0.5 / n as f64)),
            Self::Normalized => (pair / n, TAU * range[pair % n]),
        };
        on_axes((0..axis_count * n).map(axis_and_frequency))
    }
}

/// One block of so many channels for each axis in turn, as in diffusion transformers. An axis's
/// alpha raises its base so that its slowest pair is alpha times as slow, as in NTK scaling.
pub(crate) fn blocks(theta: f64, channels: &[usize], alphas: &[f64]) -> Result<Frequencies> {
    let block = |(axis, (&dim, alpha)): (usize, (&usize, &f64))| {
        // A single pair has the frequency 1 at any base.
        let exponent = dim as f64 / (dim as f64 - 2.0).max(1.0);
        let frequencies = geometric(theta * alpha.powf(exponent), dim);
        frequencies.into_iter().map(move |f| (axis, f))
    };
    Ok(Frequencies {
        axis_count: channels.len(),
        ..on_axes(channels.iter().zip(alphas).enumerate().flat_map(block))?
    })
}

fn on_axes(pairs: impl Iterator<Item = (usize, f64)>) -> Result<Frequencies> {
    let (axes, inv_freq) = pairs.unzip();
    Ok(Frequencies {
        accepts_one_axis: false,
        ..Frequencies::new(inv_freq)?.with_axes(axes)?
    })
}
