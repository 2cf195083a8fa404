//! The ids of a vision tower whose recipe is known.

use candle_core::{Device, Result, Tensor, bail};

use super::builder::Patches;
use super::windows::Windows;
use crate::models::numbering::recipe::{Batching, PatchRecipe};
use crate::positions::Grid;
use crate::positions::host::{self, MAX_TOKENS, token_count};

/// The ids of a vision tower's tokens, from
/// [`Numbering::patches`](crate::positions::Numbering::patches).
#[derive(Clone, Debug)]
pub struct PatchPositions {
    ids: Tensor,
    windows: Option<Windows>,
}

impl PatchPositions {
    /// The ids as attention sees the tokens: with any class and register tokens, and in window
    /// order where there are [`windows`](Self::windows).
    ///
    /// They are i64 or f32 `[axes, 1, tokens]`. In Gemma 4, each image has a row of its own.
    pub fn ids(&self) -> &Tensor {
        &self.ids
    }

    /// In a tower with window attention, the order in which the hidden states have to be put, and
    /// the boundaries of the windows.
    pub fn windows(&self) -> Option<&Windows> {
        self.windows.as_ref()
    }
}

pub fn number(recipe: PatchRecipe, mut grids: Vec<Grid>) -> Result<PatchPositions> {
    for grid in &mut grids {
        *grid = in_patches(recipe, *grid)?;
    }
    if recipe.batching == Batching::Stacked {
        grids.dedup();
        match grids[..] {
            [_] => {}
            [] => bail!("this tower needs at least one grid, got none"),
            [first, other, ..] => {
                bail!("this tower takes a batch of images of one size, got {first} and {other}")
            }
        }
    }
    let longest = grids.iter().map(|grid| grid.len()).max().unwrap_or(0);
    let patches = Patches { grids, recipe };
    let windows = recipe.window.map(|side| patches.in_windows(side));
    let windows = windows.transpose()?;
    let ids = match &windows {
        Some(windows) => windows.ids().clone(),
        None if recipe.is_normalized => patches.centres()?,
        None if recipe.batching == Batching::Padded => patches.padded_ids(longest)?,
        None => patches.ids()?,
    };
    Ok(PatchPositions { ids, windows })
}

/// Checks a grid as the processor gave it, and counts it in patches.
fn in_patches(recipe: PatchRecipe, given: Grid) -> Result<Grid> {
    if !recipe.takes_video && given.frames() != 1 {
        bail!("this tower takes only images, so a grid must have 1 frame, got {given}")
    }
    let only = recipe.only_side.map(|side| Grid::image(side, side));
    if let Some(only) = only.filter(|&only| only != given) {
        bail!("this tower's image_size and patch_size make a grid of {only}, got {given}")
    }
    let in_patches = |side: usize| match recipe.grids_count_blocks {
        true => side.saturating_mul(recipe.merge_size),
        false => side,
    };
    let (rows, columns) = (in_patches(given.rows()), in_patches(given.columns()));
    let grid = Grid::video(given.frames(), rows, columns);
    grid.merged(recipe.merge_size).map(|_| grid)
}

pub fn grids(recipe: PatchRecipe, model: &str, image_sizes: &Tensor) -> Result<Vec<Grid>> {
    let Some([height, width]) = recipe.patch_pixels else {
        bail!("{model} takes grids of patches, such as image_grid_thw, got image_sizes")
    };
    let grid = |size: [usize; 2]| match (size[0] / height, size[1] / width) {
        (0, _) | (_, 0) => {
            bail!("image_sizes must hold a patch of {height} x {width} pixels, got {size:?}")
        }
        (rows, columns) => Ok(Grid::image(rows, columns)),
    };
    host::sizes(image_sizes, "image_sizes", "images", grid)
}

/// From `[.., patches, 2]` as (x, y) to `[2, batch, patches]` as (row, column).
pub fn from_processor(recipe: PatchRecipe, model: &str, xy: &Tensor) -> Result<PatchPositions> {
    if recipe.batching != Batching::Padded {
        bail!("{model} takes grids, since its processor makes no ids, got image_position_ids")
    }
    let name = "image_position_ids or video_position_ids";
    let (rows, patches) = match *xy.dims() {
        [images, patches, 2] => ([images, 1], patches),
        [videos, frames, patches, 2] => ([videos, frames], patches),
        ref got => bail!(
            "{name} must have shape [images or frames, patches, 2] or [videos, frames, patches, 2], \
             got {got:?}"
        ),
    };
    let sizes = token_count(&rows).and_then(|batch| Some((batch, token_count(&[batch, patches])?)));
    let Some((batch, tokens)) = sizes else {
        bail!(
            "{name} must be for at most {MAX_TOKENS} patches, got shape {:?}",
            xy.dims()
        )
    };
    let mut ids = host::filled(0, 2 * tokens)?;
    host::read(xy, name, -1..=MAX_TOKENS as i64, |start, piece| {
        for (index, &id) in (start..).zip(piece) {
            ids[(1 - index % 2) * tokens + index / 2] = id;
        }
    })?;
    Ok(PatchPositions {
        ids: Tensor::from_vec(ids, (2, batch, patches), &Device::Cpu)?,
        windows: None,
    })
}
