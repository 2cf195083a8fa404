//! The ids of a vision tower whose recipe is known.

use candle_core::{Device, Result, Tensor, bail};

use super::builder::Patches;
use super::windows::Windows;
use crate::positions::Grid;
use crate::positions::host::{MAX_TOKENS, Matrix, numbers, token_count};
use crate::positions::recipe::{Batching, Coordinates, PatchRecipe};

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
    let mut patches = Patches::new(grids)
        .with_merge_size(recipe.merge_size)
        .with_first_id(recipe.first_id)
        .with_frame_prefix(recipe.prefix)
        .with_suffix(recipe.suffix);
    if let Coordinates::TimeRowColumn = recipe.coordinates {
        patches = patches.with_time_axis();
    }
    let windows = recipe
        .window
        .map(|(size, patch)| patches.windows(size, patch));
    let windows = windows.transpose()?;
    let ids = match (&windows, recipe.coordinates, recipe.batching) {
        (Some(windows), ..) => windows.ids().clone(),
        (_, Coordinates::Centres, _) => patches.centres()?,
        (.., Batching::Padded) => patches.padded_ids(longest)?,
        _ => patches.ids()?,
    };
    Ok(PatchPositions { ids, windows })
}

/// Checks a grid as the processor gave it, and counts it in patches.
fn in_patches(recipe: PatchRecipe, given: Grid) -> Result<Grid> {
    if !recipe.takes_video && given.frames() != 1 {
        bail!("this tower takes only images, so a grid must have 1 frame, got {given}")
    }
    if let Some(only) = recipe.only_grid.filter(|&only| only != given) {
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
    let grid = |size: &[u32]| match (size[0] as usize / height, size[1] as usize / width) {
        (0, _) | (_, 0) => {
            bail!("image_sizes must hold a patch of {height} x {width} pixels, got {size:?}")
        }
        (rows, columns) => Ok(Grid::image(rows, columns)),
    };
    let sizes = Matrix::list(image_sizes, "image_sizes", "images", 2)?;
    sizes.values.chunks(2).map(grid).collect()
}

/// From `[batch, patches, 2]` as (x, y) to `[2, batch, patches]` as (row, column).
pub fn from_processor(recipe: PatchRecipe, model: &str, xy: &Tensor) -> Result<PatchPositions> {
    if recipe.batching != Batching::Padded {
        bail!("{model} takes grids, since its processor makes no ids, got image_position_ids")
    }
    let &[batch, patches, 2] = xy.dims() else {
        let got = xy.dims();
        bail!("image_position_ids must have shape [batch, patches, 2], got {got:?}")
    };
    if token_count(&[batch, patches]).is_none() {
        bail!(
            "image_position_ids must be for at most {MAX_TOKENS} patches, got {batch} x {patches}"
        )
    }
    let xy = numbers(xy)?;
    let is_id = |id: f64| id.fract() == 0. && (-1. ..=MAX_TOKENS as f64).contains(&id);
    if let Some(got) = xy.iter().find(|&&id| !is_id(id)) {
        bail!("image_position_ids must hold whole numbers from -1 to {MAX_TOKENS}, got {got}")
    }
    let along = |axis| xy.iter().skip(axis).step_by(2).map(|&id| id as i64);
    let ids = along(1).chain(along(0)).collect();
    Ok(PatchPositions {
        ids: Tensor::from_vec(ids, (2, batch, patches), &Device::Cpu)?,
        windows: None,
    })
}
