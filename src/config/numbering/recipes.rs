//! Fills in a rule's recipe. Each key that the rule names sets one of its numbers.

use crate::error::Result;

use super::values::RuleValues;
use crate::models::numbering::keys::*;
use crate::models::numbering::recipe::{
    Frames, LatentRecipe, MediaRecipe, PatchRecipe, Plane, Recipe, References, SpecialTokens,
    Start, Vision,
};

/// `axes` is the number that the rotation has, on each of which text has the same id.
pub fn fill_in(mut recipe: Recipe, values: &RuleValues, axes: usize) -> Result<Recipe> {
    match &mut recipe {
        Recipe::Prompt(prompt) => match &mut prompt.vision {
            Vision::Blocks(media) => fill_in_media(media, values)?,
            Vision::None | Vision::AsText => prompt.axes = axes,
        },
        Recipe::Patches(tower) => fill_in_tower(tower, values)?,
        Recipe::Latents(latents) => fill_in_latents(latents, values)?,
    }
    Ok(recipe)
}

fn fill_in_media(media: &mut MediaRecipe, values: &RuleValues) -> Result<()> {
    media.tokens = SpecialTokens {
        image: values.token(IMAGE_TOKEN)?,
        video: values.token(VIDEO_TOKEN)?,
        video_start: values.token(VIDEO_START)?,
        video_end: values.token(VIDEO_END)?,
        audio: values.token(AUDIO_TOKEN)?,
        audio_start: values.token(AUDIO_START)?,
    };
    media.merge_size = values.size(MERGE)?.unwrap_or(1);
    media.temporal_merge_size = values.size(TEMPORAL_MERGE)?.unwrap_or(1);
    for key in [TOKENS_PER_SECOND, IDS_PER_SECOND] {
        if let Some(rate) = values.rate(key)? {
            media.ids_per_second = (key, rate);
        }
    }
    Ok(())
}

fn fill_in_tower(tower: &mut PatchRecipe, values: &RuleValues) -> Result<()> {
    tower.merge_size = values.size(MERGE)?.unwrap_or(1);
    tower.prefix += values.count(REGISTERS)?.unwrap_or(0);
    tower.window = values.size(WINDOW_PATCHES)?;
    if values.get(WINDOW).is_some() {
        let block = (values.size(PATCH)?.unwrap_or(1)).saturating_mul(tower.merge_size);
        tower.window = values.times(WINDOW, block, "a merged block")?;
        return Ok(());
    }
    tower.patch_pixels = values.sides(PATCH)?;
    if values.get(IMAGE_SIZE).is_some() {
        let patch = values.size(PATCH)?.unwrap_or(1);
        tower.only_side = values.times(IMAGE_SIZE, patch, "a patch")?;
    }
    Ok(())
}

fn fill_in_latents(latents: &mut LatentRecipe, values: &RuleValues) -> Result<()> {
    if values.get(LAYERED).map_or(Ok(false), |f| f.boolean())? {
        latents.references = References::Layers;
    }
    if let Some(length) = values.size(SKIP)? {
        latents.frames = Frames::SecondOfTwoAt(length - 1);
    }
    if let Some(most) = values.size(MAX_GIST)? {
        latents.start = Start::At([most + 1, 0, 0]);
    }
    if let Some(span) = values.sides(SPAN)? {
        latents.plane = Plane::Stretched(span);
    }
    if values.size(TEMPORAL_PATCH)?.is_some() {
        latents.plane = Plane::FromCorner;
    }
    if let (Plane::Fitted([height, width]), Some(patch)) = (latents.plane, values.get(PATCH)) {
        let height = values.size(SAMPLE_HEIGHT)?.unwrap_or(height);
        let width = values.size(SAMPLE_WIDTH)?.unwrap_or(width);
        let patch = patch.whole(1, height.min(width))?;
        latents.plane = Plane::Fitted([height / patch, width / patch]);
    }
    Ok(())
}
