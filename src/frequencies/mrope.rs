//! MRoPE: the frequencies of plain RoPE, shared out among position axes.

use serde::{Deserialize, Serialize};

use super::Frequencies;

/// How `mrope_section` shares out the pairs among time, height and width.
///
/// The diagrams show the axis of each pair, fastest pair first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MropeLayout {
    /// `[4, 2, 2]` gives `t t t t h h w w`, as in Qwen2-VL and GLM-4V.
    #[default]
    Contiguous,
    /// `[4, 2, 2]` gives `t h w t h w t t`, as in Qwen3-VL. Time takes whatever height and width
    /// leave, so the sections need not add up.
    Cyclic,
    /// `[2, 2, 4]` gives `h w h w t t t t`, as in ERNIE 4.5 VL, whose sections are height, width
    /// and time.
    SpatialFirst,
    /// `h w h w h w h w`, as in NeoMME: two axes, and no sections.
    Alternating,
}

impl MropeLayout {
    /// Gives each pair of `plain` its axis.
    pub(crate) fn assign(self, plain: Frequencies, section: [usize; 3]) -> Frequencies {
        let two_sections = section[0] + section[1];
        let axis = |pair: usize| match self {
            Self::Contiguous if pair < section[0] => 0,
            Self::Contiguous if pair < two_sections => 1,
            Self::Contiguous => 2,
            Self::Cyclic if pair / 3 < section[pair % 3] => pair % 3,
            Self::SpatialFirst if pair < two_sections => 1 + pair % 2,
            Self::Cyclic | Self::SpatialFirst => 0,
            Self::Alternating => pair % 2,
        };
        Frequencies {
            axes: (0..plain.inv_freq.len()).map(axis).collect(),
            axis_count: if self == Self::Alternating { 2 } else { 3 },
            ..plain
        }
    }
}
