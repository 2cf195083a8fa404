//! A model's way of numbering its tokens.

use std::ops::Range;

use candle_core::{Error, Result, Tensor, bail};
use serde::Serialize;

use super::grid::Grid;
use super::patches::latents::{self, LatentPositions, Timing};
use super::patches::tower::{self, PatchPositions};
use super::prompt::builder::Prompt;
use super::prompt::next::{self, IdForm, NextId};
use crate::Setting;
use crate::models::numbering::recipe::{Frames, PatchRecipe, Recipe};

/// A model's way of numbering its tokens, from
/// [`RopeConfig::numbering`](crate::RopeConfig::numbering). Make it once, when the model is loaded.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_rope::RopeConfig;
/// use candle_rope::positions::Grid;
///
/// let config = RopeConfig::from_json(r#"{"model_type": "qwen3_vl", "image_token_id": 9}"#)?;
/// let numbering = config.numbering()?;
///
/// // A word, an image of 4 x 6 patches merged into 2 x 3 tokens, and another word.
/// let input_ids = Tensor::new(&[[40u32, 9, 9, 9, 9, 9, 9, 41]], &Device::Cpu)?;
/// let positions = numbering.prompt(&input_ids).with_images([Grid::image(4, 6)]).positions()?;
/// assert_eq!(
///     positions.ids().squeeze(1)?.to_vec2::<i64>()?,
///     [
///         [0, 1, 1, 1, 1, 1, 1, 4], // time
///         [0, 1, 1, 1, 2, 2, 2, 4], // height
///         [0, 1, 2, 3, 1, 2, 3, 4], // width
///     ],
/// );
/// assert_eq!(positions.decode_ids(0..1)?.to_vec3::<i64>()?, [[[5]], [[5]], [[5]]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Numbering {
    recipe: Recipe,
    /// What errors call the model.
    model: &'static str,
    rule: &'static str,
    settings: Vec<Setting>,
    timing: Timing,
}

/// What a model numbers, and so which call of its [`Numbering`] builds the ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Input {
    /// A decoder takes [`Numbering::prompt`].
    Prompt,
    /// A vision tower takes [`Numbering::patches`].
    Patches,
    /// A diffusion transformer takes [`Numbering::latents`].
    Latents,
}

/// Far above the length of any video, and exact in f32.
const MAX_FIRST_FRAME: usize = 1 << 20;

impl Numbering {
    pub(crate) fn new(
        recipe: Recipe,
        model: &'static str,
        rule: &'static str,
        settings: Vec<Setting>,
    ) -> Self {
        Self {
            recipe,
            model,
            rule,
            settings,
            timing: Timing::default(),
        }
    }
}

/// The error of a call that is for another kind of model.
pub(super) fn wrong_call(recipe: Recipe, model: &str, call: &str) -> Error {
    let (kind, right) = match recipe {
        Recipe::Prompt(_) => ("a decoder", "prompt"),
        Recipe::Patches(_) => ("a vision tower", "patches"),
        Recipe::Latents(_) => ("a diffusion transformer", "latents"),
    };
    Error::msg(format!(
        "this config of {model} is of {kind}, whose ids come from Numbering::{right}, got a call of \
         Numbering::{call}"
    ))
}

/// Decoders.
impl Numbering {
    /// Begins on the ids of `input_ids`, which is `[batch, tokens]` with each placeholder already
    /// repeated to fit its image, video or audio.
    pub fn prompt(&self, input_ids: &Tensor) -> Prompt {
        Prompt::new(self.recipe, self.model, input_ids)
    }

    /// The ids of generated tokens, as `[axes, rows, steps]`, for a batch whose rows come and go.
    /// Step 0 of each row has that row's next id.
    pub fn decode_ids(&self, next_ids: &[NextId], steps: Range<usize>) -> Result<Tensor> {
        match self.recipe {
            Recipe::Prompt(recipe) => next::decode_ids(IdForm::of(recipe), next_ids, steps),
            other => Err(wrong_call(other, self.model, "decode_ids")),
        }
    }
}

/// Vision towers.
impl Numbering {
    /// The ids of images or videos. The grids are the processor's, from [`Grid::from_thw`] or from
    /// [`grids`](Self::grids).
    pub fn patches(&self, grids: impl Into<Vec<Grid>>) -> Result<PatchPositions> {
        tower::number(self.tower("patches")?, grids.into())
    }

    /// The grids of images whose height and width in pixels are `image_sizes`, of shape
    /// `[images, 2]`. This is for the towers whose processor gives no grids, such as Pixtral.
    pub fn grids(&self, image_sizes: &Tensor) -> Result<Vec<Grid>> {
        tower::grids(self.tower("grids")?, self.model, image_sizes)
    }

    /// The ids of Gemma 4's tower, from its processor's (x, y) ids as they are, with -1 for padding:
    /// `image_position_ids` of shape `[images, patches, 2]`, or `video_position_ids` of shape
    /// `[frames, patches, 2]` or `[videos, frames, patches, 2]`. Each image or frame gets a row of the batch.
    pub fn patches_at(&self, position_ids: &Tensor) -> Result<PatchPositions> {
        tower::from_processor(self.tower("patches_at")?, self.model, position_ids)
    }

    fn tower(&self, call: &str) -> Result<PatchRecipe> {
        match self.recipe {
            Recipe::Patches(recipe) => Ok(recipe),
            other => Err(wrong_call(other, self.model, call)),
        }
    }
}

/// Diffusion transformers.
impl Numbering {
    /// The ids of a prompt of `text_tokens` tokens and of latents. The first grid is the image or
    /// video to be made, and any others are references. A grid counts the transformer's tokens.
    pub fn latents(&self, grids: &[Grid], text_tokens: usize) -> Result<LatentPositions> {
        match self.recipe {
            Recipe::Latents(recipe) => latents::number(recipe, self.timing, grids, text_tokens),
            other => Err(wrong_call(other, self.model, "latents")),
        }
    }

    /// The numbering of a chunk of video that starts at this frame, counted as a grid counts them.
    /// Models that attend to earlier chunks, such as FramePack and Helios, need it.
    ///
    /// ```
    /// use candle_rope::RopeConfig;
    /// use candle_rope::positions::Grid;
    ///
    /// let wan = RopeConfig::from_json(r#"{"_class_name": "WanTransformer3DModel"}"#)?.numbering()?;
    /// let chunk = wan.with_first_frame(21)?.latents(&[Grid::video(2, 1, 2)], 0)?;
    /// assert_eq!(chunk.ids().get(0)?.to_vec2::<i64>()?, [[21, 21, 22, 22]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn with_first_frame(&self, frame: usize) -> Result<Self> {
        let frames = self.frames("with_first_frame")?;
        if !matches!(frames, Frames::Video | Frames::Chunk | Frames::PerSecond(_)) {
            bail!(
                "{} makes no video in chunks, got a first frame of {frame}",
                self.model
            )
        }
        if frame > MAX_FIRST_FRAME {
            bail!("the first frame must be at most {MAX_FIRST_FRAME}, got {frame}")
        }
        let mut chunk = self.clone();
        chunk.timing.first_frame = Some(frame);
        Ok(chunk)
    }

    /// The numbering of a video with this frame rate, which is the `fps` that the pipeline hands to
    /// the transformer. Cosmos needs it for a grid of several frames, and other models ignore it.
    pub fn with_fps(&self, fps: f32) -> Result<Self> {
        self.frames("with_fps")?;
        if !(1e-3..=1e6).contains(&fps) {
            bail!("fps must be between 0.001 and 1e6, got {fps:?}")
        }
        let mut timed = self.clone();
        timed.timing.fps = Some(fps);
        Ok(timed)
    }

    fn frames(&self, call: &str) -> Result<Frames> {
        match self.recipe {
            Recipe::Latents(recipe) => Ok(recipe.frames),
            other => Err(wrong_call(other, self.model, call)),
        }
    }
}

/// What was read from the file.
impl Numbering {
    /// Which call builds this model's ids.
    pub fn input(&self) -> Input {
        match self.recipe {
            Recipe::Prompt(_) => Input::Prompt,
            Recipe::Patches(_) => Input::Patches,
            Recipe::Latents(_) => Input::Latents,
        }
    }

    /// A few words on the rule, to show to a person.
    pub fn rule(&self) -> &str {
        self.rule
    }

    /// Every value that went into the rule, and where it came from.
    pub fn settings(&self) -> &[Setting] {
        &self.settings
    }
}
