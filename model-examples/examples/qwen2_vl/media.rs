//! Images and videos on their way into the model. Only the names of things tell the two apart.

use candle_core::Tensor;
use candle_rope::positions::Grid;

#[derive(Clone, Copy, PartialEq)]
pub enum Medium {
    Image,
    Video,
}

impl Medium {
    pub const BOTH: [Self; 2] = [Self::Image, Self::Video];

    /// As in its flag, in a chat template and in the keys of a config.
    pub fn name(self) -> &'static str {
        match self {
            Self::Image => "image",
            Self::Video => "video",
        }
    }

    /// The name that transformers has for its pixels.
    pub fn tensor_name(self) -> &'static str {
        match self {
            Self::Image => "pixel_values",
            Self::Video => "pixel_values_videos",
        }
    }
}

/// All the images of a prompt, or all its videos.
#[derive(Clone)]
pub struct Pixels {
    pub medium: Medium,
    /// `[patches, channels * frames * patch_size * patch_size]`.
    pub values: Tensor,
    pub grids: Vec<Grid>,
}

pub fn grids(media: &[Pixels], medium: Medium) -> &[Grid] {
    let pixels = media.iter().find(|pixels| pixels.medium == medium);
    pixels.map_or(&[], |pixels| &pixels.grids)
}
