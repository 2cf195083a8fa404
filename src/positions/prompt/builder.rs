//! A batch of prompts, as a model's processor made it.

use candle_core::{Result, Tensor, bail};

use super::batch::{Batch, Sample};
use super::kinds::{self, Kind};
use super::next::{IdForm, NextId, PromptPositions};
use super::spans::{Media, Spans};
use crate::models::numbering::recipe::{Recipe, Vision};
use crate::positions::Grid;
use crate::positions::host::{self, MAX_ROWS, MAX_TOKENS};
use crate::positions::numbering::wrong_call;

/// A batch of prompts on its way to ids, from
/// [`Numbering::prompt`](crate::positions::Numbering::prompt).
#[derive(Clone, Debug)]
#[must_use]
pub struct Prompt {
    recipe: Recipe,
    model: &'static str,
    input_ids: Tensor,
    attention_mask: Option<Tensor>,
    media: Media,
    cu_seqlens: Option<Tensor>,
    first_ids: Option<Vec<NextId>>,
}

impl Prompt {
    pub(in crate::positions) fn new(recipe: Recipe, model: &'static str, ids: &Tensor) -> Self {
        Self {
            recipe,
            model,
            input_ids: ids.clone(),
            attention_mask: None,
            media: Media::default(),
            cu_seqlens: None,
            first_ids: None,
        }
    }

    /// Skips the tokens whose mask is 0, and gives them id 0. The mask has the shape of
    /// `input_ids`, so in a later turn it leaves out what is already in the cache.
    pub fn with_attention_mask(mut self, attention_mask: &Tensor) -> Self {
        self.attention_mask = Some(attention_mask.clone());
        self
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

    /// The duration of one frame of each video's grid: the processor's `second_per_grid_ts` or
    /// `video_second_per_grid`. The Omni models need it for every video, and Qwen2.5-VL for one of
    /// several frames. Other models ignore it.
    pub fn with_seconds_per_frame(mut self, seconds: impl Into<Vec<f32>>) -> Self {
        self.media.seconds_per_frame = Some(seconds.into());
        self
    }

    /// Says that the one row holds several samples, in each of which ids restart. `cu_seqlens` has
    /// the token at which each starts, and then the end of the last. Only padding may follow that.
    pub fn with_cu_seqlens(mut self, cu_seqlens: &Tensor) -> Self {
        self.cu_seqlens = Some(cu_seqlens.clone());
        self
    }

    /// Says where each sample goes on, when its earlier turns are already in the cache.
    pub fn with_first_ids(mut self, first_ids: impl Into<Vec<NextId>>) -> Self {
        self.first_ids = Some(first_ids.into());
        self
    }

    /// Builds the ids. Each run of placeholders must match its grid, and every grid must be used.
    pub fn positions(&self) -> Result<PromptPositions> {
        let Recipe::Prompt(recipe) = self.recipe else {
            return Err(wrong_call(self.recipe, self.model, "prompt"));
        };
        let grids = self.media.images.len() + self.media.videos.len();
        let media = match recipe.vision {
            Vision::None if grids > 0 => bail!(
                "the config of {} is of a text model, which takes no images or video, got {grids} \
                 grids. If it is a part of a larger model, read that model's whole config.json",
                self.model
            ),
            Vision::None | Vision::AsText => None,
            Vision::Blocks(media) => Some(media),
        };
        let shape = host::matrix_dims(&self.input_ids, "input_ids", "[batch, tokens]")?;
        let tokens = media.map(|media| media.tokens);
        let mut kinds = kinds::label(&self.input_ids, self.attention_mask.as_ref(), tokens)?;
        let bounds = match &self.cu_seqlens {
            Some(cu_seqlens) => packed_bounds(cu_seqlens, shape, &kinds)?,
            None => host::collect(shape.0 + 1, (0..=shape.0).map(|row| row * shape.1))?,
        };
        let samples = self.samples(&bounds, recipe.first_id)?;
        if tokens.is_some_and(|tokens| tokens.video_start.is_some()) {
            for sample in &samples {
                kinds::resolve_video_markers(&mut kinds[sample.tokens.clone()]);
            }
        }
        let spans = media.map(|media| Spans::new(&self.media, media, &kinds));
        let spans = spans.transpose()?.unwrap_or_default();
        let batch = Batch {
            kinds,
            shape,
            samples,
        };
        batch.number(IdForm::of(recipe), spans, self.model)
    }

    /// The samples that lie between these tokens.
    fn samples(&self, bounds: &[usize], first_id: u32) -> Result<Vec<Sample>> {
        let count = bounds.len() - 1;
        if let Some(got) = (self.first_ids.as_ref().map(Vec::len)).filter(|&got| got != count) {
            bail!("first_ids must have one entry for each of the {count} samples, got {got}")
        }
        let sample = |index: usize| Sample {
            tokens: bounds[index]..bounds[index + 1],
            first: (self.first_ids.as_ref()).map_or(NextId::new(first_id.into()), |ids| ids[index]),
        };
        host::collect(count, (0..count).map(sample))
    }
}

/// The token at which each packed sample starts, and then the end of the last.
fn packed_bounds(cu_seqlens: &Tensor, shape: (usize, usize), kinds: &[Kind]) -> Result<Vec<usize>> {
    let (rows, tokens) = shape;
    if rows != 1 {
        bail!(
            "cu_seqlens divides one row, so input_ids must be [1, tokens], got [{rows}, {tokens}]"
        )
    }
    let got = cu_seqlens.dims();
    if !matches!(got, &[entries] if (1..=MAX_ROWS + 1).contains(&entries)) {
        bail!(
            "cu_seqlens must have shape [samples + 1], for at most {MAX_ROWS} samples, got {got:?}"
        )
    }
    let mut bounds = host::with_capacity(got[0])?;
    host::read(
        cu_seqlens,
        "cu_seqlens",
        0..=MAX_TOKENS as i64,
        |_, piece| bounds.extend(piece.iter().map(|&token| token as usize)),
    )?;
    if bounds[0] != 0 {
        bail!("cu_seqlens must start at 0, got {}", bounds[0])
    }
    if let Some(&[before, got]) = bounds.windows(2).find(|pair| pair[0] > pair[1]) {
        bail!("cu_seqlens must never fall, got {got} after {before}")
    }
    let end = bounds[bounds.len() - 1];
    if !(kinds.get(end..)).is_some_and(|rest| rest.iter().all(|&kind| kind == Kind::Padding)) {
        bail!(
            "cu_seqlens must end at the {tokens} tokens of input_ids or in their padding, got {end}"
        )
    }
    Ok(bounds)
}
