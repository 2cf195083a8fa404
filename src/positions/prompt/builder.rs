//! A batch of prompts, as a model's processor made it.

use candle_core::{Result, Tensor, bail};

use super::kinds::{self, Kind};
use super::next::{NextId, PromptPositions};
use super::spans::{Media, Spans};
use super::walk::{Batch, Sample};
use crate::positions::Grid;
use crate::positions::host::{MAX_TOKENS, Matrix, numbers};
use crate::positions::recipe::{PromptRecipe, Recipe, Vision};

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
    /// `video_second_per_grid`. Only models with a clock read it. The Omni models need it, and in
    /// Qwen2.5-VL a frame lasts one second without it, as in transformers.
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
            return Err(self.recipe.wrong_call(self.model, "prompt"));
        };
        let ids = Matrix::per_token(&self.input_ids, "input_ids", u32::MAX)?;
        let kinds = kinds::of_mask(self.attention_mask.as_ref(), &ids, "input_ids")?;
        let mut batch = Batch::of_rows(kinds, ids.rows, ids.columns);
        if let Some(cu_seqlens) = &self.cu_seqlens {
            batch.samples = packed_samples(cu_seqlens, &batch)?;
        }
        self.start(&mut batch.samples, recipe.first_id)?;
        let spans = self.find_media(recipe, &ids.values, &mut batch)?;
        batch.number(recipe.form(), spans, self.model)
    }

    fn start(&self, samples: &mut [Sample], first_id: u32) -> Result<()> {
        let fresh = vec![NextId::new(first_id.into()); samples.len()];
        let first_ids = self.first_ids.as_ref().unwrap_or(&fresh);
        if first_ids.len() != samples.len() {
            let (samples, got) = (samples.len(), first_ids.len());
            bail!("first_ids must have one entry for each of the {samples} samples, got {got}")
        }
        for (sample, &first) in samples.iter_mut().zip(first_ids) {
            sample.first = first;
        }
        Ok(())
    }

    /// Marks the placeholders in `batch`, and gives what they stand for.
    fn find_media(&self, recipe: PromptRecipe, ids: &[u32], batch: &mut Batch) -> Result<Spans> {
        let grids = self.media.images.len() + self.media.videos.len();
        match recipe.vision {
            Vision::None if grids > 0 => bail!(
                "the config of {} is of a text model, which takes no images or video, got {grids} \
                 grids. If it is a part of a larger model, read that model's whole config.json",
                self.model
            ),
            Vision::None | Vision::AsText => Ok(Spans::default()),
            Vision::Blocks {
                placeholders,
                merge_size,
                video,
            } => {
                for Sample { tokens, .. } in &batch.samples {
                    placeholders.mark(&ids[tokens.clone()], &mut batch.kinds[tokens.clone()]);
                }
                if let Some(sound) = recipe.sound() {
                    kinds::mark_sound(sound, ids, &mut batch.kinds);
                }
                Spans::new(&self.media, merge_size, video, &batch.kinds)
            }
        }
    }
}

fn packed_samples(cu_seqlens: &Tensor, batch: &Batch) -> Result<Vec<Sample>> {
    let (rows, tokens) = batch.shape;
    if rows != 1 {
        bail!(
            "cu_seqlens divides one row, so input_ids must be [1, tokens], got [{rows}, {tokens}]"
        )
    }
    if !matches!(cu_seqlens.dims(), [1..=MAX_TOKENS]) {
        let got = cu_seqlens.dims();
        bail!("cu_seqlens must have shape [samples + 1], of at most {MAX_TOKENS}, got {got:?}")
    }
    let bounds = numbers(cu_seqlens)?;
    if bounds[0] != 0. {
        bail!("cu_seqlens must start at 0, got {}", bounds[0])
    }
    let is_sample = |pair: &[f64]| pair[0] <= pair[1] && pair[1].fract() == 0.;
    if let Some(bad) = bounds.windows(2).find(|pair| !is_sample(pair)) {
        let (before, got) = (bad[0], bad[1]);
        bail!("cu_seqlens must hold whole numbers that never fall, got {got} after {before}")
    }
    let end = bounds[bounds.len() - 1];
    let rest = batch.kinds.get(end as usize..);
    if !rest.is_some_and(|rest| rest.iter().all(|&kind| kind == Kind::Padding)) {
        bail!(
            "cu_seqlens must end at the {tokens} tokens of input_ids or in their padding, got {end}"
        )
    }
    let sample = |pair: &[f64]| Sample::new(pair[0] as usize..pair[1] as usize);
    Ok(bounds.windows(2).map(sample).collect())
}
