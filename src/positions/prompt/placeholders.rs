//! Finding the image and video tokens of a prompt.

use candle_core::{Device, Result, Tensor, bail};

use super::kinds::Kind;
use crate::positions::host::Matrix;

/// The token ids that stand for images and video in a prompt.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_rope::positions::Placeholders;
///
/// let input_ids = Tensor::new(&[[40u32, 151655, 151655, 41, 151656]], &Device::Cpu)?;
/// let types = Placeholders::new(151655, 151656).token_types(&input_ids)?;
/// assert_eq!(types.to_vec2::<u32>()?, [[0, 1, 1, 0, 2]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Placeholders {
    image: u32,
    video: u32,
    video_markers: Option<(u32, u32)>,
}

impl Placeholders {
    /// Takes the config's `image_token_id` and `video_token_id`.
    pub const fn new(image_token_id: u32, video_token_id: u32) -> Self {
        Self {
            image: image_token_id,
            video: video_token_id,
            video_markers: None,
        }
    }

    /// Counts image tokens between these two as video. GLM-4V needs it, since it writes a video's
    /// frames with the image token.
    pub const fn with_video_markers(
        self,
        video_start_token_id: u32,
        video_end_token_id: u32,
    ) -> Self {
        Self {
            video_markers: Some((video_start_token_id, video_end_token_id)),
            ..self
        }
    }

    /// Labels `input_ids` of shape `[batch, tokens]` with 0 for text, 1 for an image and 2 for
    /// video, as u32: transformers' `mm_token_type_ids`.
    pub fn token_types(&self, input_ids: &Tensor) -> Result<Tensor> {
        if self.image == self.video {
            bail!(
                "image_token_id and video_token_id must differ, got {} for both",
                self.image
            )
        }
        let ids = Matrix::per_token(input_ids, "input_ids", u32::MAX)?;
        let mut kinds = vec![Kind::Text; ids.values.len()];
        for row in 0..ids.rows {
            self.mark(ids.row(row), &mut kinds[row * ids.columns..][..ids.columns]);
        }
        let types = kinds.into_iter().map(|kind| kind as u32).collect();
        Tensor::from_vec(types, input_ids.shape(), &Device::Cpu)
    }

    /// Marks the placeholders among the tokens of one sample, and leaves its padding.
    pub(super) fn mark(&self, ids: &[u32], kinds: &mut [Kind]) {
        let mut image_token_means = Kind::Image;
        for (&id, kind) in ids.iter().zip(kinds) {
            match self.video_markers {
                _ if *kind == Kind::Padding => {}
                _ if id == self.image => *kind = image_token_means,
                _ if id == self.video => *kind = Kind::Video,
                Some((start, _)) if id == start => image_token_means = Kind::Video,
                Some((_, end)) if id == end => image_token_means = Kind::Image,
                _ => {}
            }
        }
    }
}
