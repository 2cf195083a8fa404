//! (time, height, width) ids for text mixed with images and video.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::kinds::{self, Kind};
use super::next::{NextId, PromptPositions};
use super::spans::{Media, Spans};
use super::walk::Batch;
use crate::positions::Grid;
use crate::positions::host::Matrix;
use crate::positions::recipe::{IdForm, Video};

/// Whose rule numbers the frames of a video. Text and images are the same in all of them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum ModelFamily {
    /// A video is one run of placeholders, and time advances by 1 per frame.
    Qwen2Vl,
    /// A video is one run of placeholders, and time follows the clock: see
    /// [`MultimodalPrompt::with_seconds_per_frame`].
    Qwen2_5Vl {
        /// From the config's `vision_config`.
        tokens_per_second: f32,
    },
    /// Timestamps in text separate the frames, and each frame is numbered as an image.
    Qwen3Vl,
    /// As [`Self::Qwen3Vl`].
    Glm4v,
}

/// A batch of prompts that mix text with images and video, from which MRoPE ids are built.
///
/// This is for a model that the crate does not know. For the others,
/// [`Numbering::prompt`](crate::positions::Numbering::prompt) takes the rule and its numbers from the file.
///
/// A text token has the same id on all three axes. An image starts at the next free id and adds its
/// row to the height axis and its column to the width axis. Text resumes after the largest id.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_rope::positions::{Grid, ModelFamily, MultimodalPrompt};
///
/// // A word, an image of 4 x 6 patches merged into 2 x 3 tokens, and another word.
/// let token_types = Tensor::new(&[[0u8, 1, 1, 1, 1, 1, 1, 0]], &Device::Cpu)?;
/// let positions = MultimodalPrompt::new(&token_types)
///     .with_images([Grid::image(4, 6)])
///     .positions(ModelFamily::Qwen2Vl, 2)?;
/// assert_eq!(
///     positions.ids().squeeze(1)?.to_vec2::<i64>()?,
///     [
///         [0, 1, 1, 1, 1, 1, 1, 4], // time
///         [0, 1, 1, 1, 2, 2, 2, 4], // height
///         [0, 1, 2, 3, 1, 2, 3, 4], // width
///     ],
/// );
/// // The first generated token is the ninth, yet its id is 5.
/// assert_eq!(positions.deltas(), [-3]);
/// assert_eq!(positions.decode_ids(0..1)?.to_vec3::<i64>()?, [[[5]], [[5]], [[5]]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct MultimodalPrompt {
    token_types: Tensor,
    attention_mask: Option<Tensor>,
    media: Media,
}

impl MultimodalPrompt {
    /// `token_types` is `[batch, tokens]`, with 0 for text, 1 for an image and 2 for video. It is
    /// transformers' `mm_token_type_ids`, and [`Placeholders`](crate::positions::Placeholders) makes it from
    /// token ids.
    pub fn new(token_types: &Tensor) -> Self {
        Self {
            token_types: token_types.clone(),
            attention_mask: None,
            media: Media::default(),
        }
    }

    /// Skips the tokens whose mask is 0, and gives them id 0.
    pub fn with_attention_mask(self, attention_mask: &Tensor) -> Self {
        Self {
            attention_mask: Some(attention_mask.clone()),
            ..self
        }
    }

    /// The images of the whole batch, in order of appearance, row after row.
    pub fn with_images(mut self, grids: impl Into<Vec<Grid>>) -> Self {
        self.media.images = grids.into();
        self
    }

    /// The videos of the whole batch, in order of appearance, row after row.
    pub fn with_videos(mut self, grids: impl Into<Vec<Grid>>) -> Self {
        self.media.videos = grids.into();
        self
    }

    /// The duration of one frame of each video's grid: transformers' `second_per_grid_ts`. Only
    /// Qwen2.5-VL reads it. Without it a frame lasts one second, as in transformers.
    pub fn with_seconds_per_frame(mut self, seconds: impl Into<Vec<f32>>) -> Self {
        self.media.seconds_per_frame = Some(seconds.into());
        self
    }

    /// Builds the ids. `merge_size` is the `spatial_merge_size` of the config's `vision_config`.
    ///
    /// Each run of placeholders must be exactly as long as its merged grid, or as one frame of it
    /// in the families that separate frames, and every grid must be used.
    pub fn positions(&self, family: ModelFamily, merge_size: usize) -> Result<MultimodalPositions> {
        let types = Matrix::per_token(&self.token_types, "token_types", Kind::Video as u32)?;
        let mut kinds = kinds::of_mask(self.attention_mask.as_ref(), &types, "token_types")?;
        for (kind, &token_type) in kinds.iter_mut().zip(&types.values) {
            if *kind != Kind::Padding {
                *kind = [Kind::Text, Kind::Image, Kind::Video][token_type as usize];
            }
        }
        let video = match family {
            ModelFamily::Qwen2Vl => Video::Counted { merged_frames: 1 },
            ModelFamily::Qwen2_5Vl { tokens_per_second } => Video::Clocked { tokens_per_second },
            ModelFamily::Qwen3Vl | ModelFamily::Glm4v => Video::Frames,
        };
        let spans = Spans::new(&self.media, merge_size, video, &kinds)?;
        let batch = Batch::of_rows(kinds, types.rows, types.columns);
        let positions = batch.number(IdForm::whole(3), spans, &format!("{family:?}"))?;
        let delta = |(next, length): (&NextId, usize)| next.get() as i64 - length as i64;
        let rows = positions.next_ids().iter().zip(batch.lengths());
        Ok(MultimodalPositions {
            deltas: rows.map(delta).collect(),
            positions,
        })
    }
}

/// The ids of a [`MultimodalPrompt`], and of the tokens generated after it.
#[derive(Clone, Debug)]
pub struct MultimodalPositions {
    positions: PromptPositions,
    deltas: Vec<i64>,
}

impl MultimodalPositions {
    /// The prompt's ids, as i64 `[3, batch, tokens]`: time, height, width.
    pub fn ids(&self) -> &Tensor {
        self.positions.ids()
    }

    /// For each row, what to add to the number of unmasked tokens before a generated token to get
    /// its id: transformers' `rope_deltas`. It is 0 for plain text and for a row of only padding.
    pub fn deltas(&self) -> &[i64] {
        &self.deltas
    }

    /// The ids of generated tokens, as i64 `[3, batch, steps]`. Step 0 is the first token after the
    /// prompt.
    pub fn decode_ids(&self, steps: Range<usize>) -> Result<Tensor> {
        self.positions.decode_ids(steps)
    }
}
