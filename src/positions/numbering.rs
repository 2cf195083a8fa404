//! A model's way of numbering its tokens.

use std::ops::Range;

use candle_core::{Result, Tensor};
use serde::Serialize;

use super::grid::Grid;
use super::patches::latents::{self, LatentPositions};
use super::patches::tower::{self, PatchPositions};
use super::prompt::builder::Prompt;
use super::prompt::next::{self, NextId};
use super::recipe::{PatchRecipe, Recipe};
use crate::Setting;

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
    pub(crate) recipe: Recipe,
    /// What errors call the model.
    pub(crate) model: &'static str,
    pub(crate) rule: &'static str,
    pub(crate) settings: Vec<Setting>,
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

/// Decoders.
impl Numbering {
    /// Begins on the ids of `input_ids`, which is `[batch, tokens]` with each placeholder already
    /// repeated to fit its image, video or sound.
    pub fn prompt(&self, input_ids: &Tensor) -> Prompt {
        Prompt::new(self.recipe, self.model, input_ids)
    }

    /// The ids of generated tokens, as `[axes, rows, steps]`, for a batch whose rows come and go.
    /// Step 0 of each row has that row's next id.
    pub fn decode_ids(&self, next_ids: &[NextId], steps: Range<usize>) -> Result<Tensor> {
        match self.recipe {
            Recipe::Prompt(recipe) => next::decode_ids(recipe.form(), next_ids, steps),
            other => Err(other.wrong_call(self.model, "decode_ids")),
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

    /// The ids of Gemma 4's tower, from its processor's `image_position_ids` as they are:
    /// `[batch, patches, 2]`, as (x, y), with -1 for padding.
    pub fn patches_at(&self, image_position_ids: &Tensor) -> Result<PatchPositions> {
        tower::from_processor(self.tower("patches_at")?, self.model, image_position_ids)
    }

    fn tower(&self, call: &str) -> Result<PatchRecipe> {
        match self.recipe {
            Recipe::Patches(recipe) => Ok(recipe),
            other => Err(other.wrong_call(self.model, call)),
        }
    }
}

/// Diffusion transformers.
impl Numbering {
    /// The ids of a prompt of `text_tokens` tokens and of latents. The first grid is the image or
    /// video to be made, and any others are references. A grid counts the transformer's tokens.
    pub fn latents(&self, grids: &[Grid], text_tokens: usize) -> Result<LatentPositions> {
        match self.recipe {
            Recipe::Latents(recipe) => latents::number(recipe, grids, text_tokens),
            other => Err(other.wrong_call(self.model, "latents")),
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
