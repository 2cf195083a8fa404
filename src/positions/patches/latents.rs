//! The ids of a diffusion transformer: its text, the image or video that it makes, and references.

use std::ops::Range;

use candle_core::{Device, Result, Tensor, WithDType, bail};

use crate::positions::Grid;
use crate::positions::host::MAX_TOKENS;
use crate::positions::recipe::{LatentRecipe, Plane, References, TextIds, TextPlace};

/// The ids of a diffusion transformer's tokens, from
/// [`Numbering::latents`](crate::positions::Numbering::latents).
#[derive(Clone, Debug)]
pub struct LatentPositions {
    ids: Tensor,
    text: Range<usize>,
    patches: Range<usize>,
}

impl LatentPositions {
    /// The ids of the whole sequence that self-attention sees, as `[axes, 1, tokens]`. They are
    /// i64, or f32 in a model that stretches its grid. Text that is not rotated has ids of 0.
    pub fn ids(&self) -> &Tensor {
        &self.ids
    }

    /// The tokens that are text, with any padding that the model adds. There are none where only
    /// cross-attention sees the text.
    pub fn text(&self) -> Range<usize> {
        self.text.clone()
    }

    /// The tokens that are patches, grid after grid, with any padding that the model adds.
    pub fn patches(&self) -> Range<usize> {
        self.patches.clone()
    }
}

pub fn number(recipe: LatentRecipe, grids: &[Grid], text_tokens: usize) -> Result<LatentPositions> {
    check_grids(recipe, grids)?;
    let padded = |tokens: u128| tokens.next_multiple_of(recipe.multiple as u128);
    let patches = padded(grids.iter().map(|grid| grid.len() as u128).sum());
    let text = match recipe.text_place {
        TextPlace::Apart => 0,
        _ => padded(text_tokens as u128),
    };
    if text + patches > MAX_TOKENS as u128 {
        bail!(
            "the text and the grids must have at most {MAX_TOKENS} tokens, got {text} and {patches}"
        )
    }
    let (text, patches) = (text as usize, patches as usize);
    let (text, patches) = match recipe.text_place {
        TextPlace::Last => (patches..patches + text, 0..patches),
        _ => (0..text, text..text + patches),
    };
    let ids = match recipe.plane {
        Plane::Fitted(_) => write::<f32>(recipe, grids, &text, &patches)?,
        _ => write::<i64>(recipe, grids, &text, &patches)?,
    };
    Ok(LatentPositions { ids, text, patches })
}

fn check_grids(recipe: LatentRecipe, grids: &[Grid]) -> Result<()> {
    match (recipe.references, grids.len()) {
        (_, 0) => bail!("the first grid must be the image or video to be made, got no grids"),
        (References::None, got @ 2..) => {
            bail!("this model takes no reference images, so there must be 1 grid, got {got}")
        }
        (References::One, got @ 3..) => {
            bail!("this model takes one reference image, so there must be 1 or 2 grids, got {got}")
        }
        _ => {}
    }
    for grid in grids {
        grid.merged(1)?;
        if !recipe.takes_video && grid.frames() != 1 {
            bail!("this model takes only images, so a grid must have 1 frame, got {grid}")
        }
    }
    Ok(())
}

fn write<T: WithDType>(
    recipe: LatentRecipe,
    grids: &[Grid],
    text: &Range<usize>,
    patches: &Range<usize>,
) -> Result<Tensor> {
    // Into (time, row, column, text).
    let axes = usize::from(!recipe.has_time)..3 + usize::from(recipe.text_ids == TextIds::OwnAxis);
    let tokens = text.len() + patches.len();
    let mut ids = vec![T::zero(); axes.len() * tokens];
    let mut put = |token: usize, values: [f64; 4]| {
        for (axis, &id) in values[axes.clone()].iter().enumerate() {
            ids[axis * tokens + token] = T::from_f64(id);
        }
    };

    let past_grids = first_diagonal_id(recipe, grids);
    for (index, token) in text.clone().enumerate() {
        let ids = match recipe.text_ids {
            TextIds::Zero => [0; 4],
            TextIds::OwnAxis => [0, 0, 0, index],
            TextIds::InTime(first) => [first + index, 0, 0, 0],
            TextIds::Diagonal => [past_grids + index; 4],
        };
        put(token, ids.map(|id| id as f64));
    }

    let past_text = match recipe.text_ids {
        TextIds::InTime(first) => first + text.len(),
        _ => 0,
    };
    let mut token = patches.start;
    for (index, grid) in grids.iter().enumerate() {
        let time = |frame: usize| match recipe.references {
            References::Layers if index + 1 == grids.len() => -1.,
            References::Every(step) => (past_text + step * index + frame) as f64,
            _ => (past_text + index + frame) as f64,
        };
        let [(top, down), (left, across)] = first_ids_and_steps(recipe.plane, *grid);
        for [frame, row, column] in grid.cells() {
            let (row, column) = (top + down * row as f64, left + across * column as f64);
            put(token, [time(frame), row, column, 0.]);
            token += 1;
        }
    }
    Tensor::from_vec(ids, (axes.len(), 1, tokens), &Device::Cpu)
}

/// The first id that lies past every centred grid, and past every layer.
fn first_diagonal_id(recipe: LatentRecipe, grids: &[Grid]) -> usize {
    let layers = match recipe.references {
        References::Layers => grids.len() - 1,
        _ => 0,
    };
    let halves = grids.iter().map(|grid| grid.rows().max(grid.columns()) / 2);
    halves.fold(layers, usize::max)
}

/// For the rows and then the columns of a grid, the first id and the step to the next.
fn first_ids_and_steps(plane: Plane, grid: Grid) -> [(f64, f64); 2] {
    let sides = [grid.rows(), grid.columns()].map(|side| side as f64);
    match plane {
        Plane::FromCorner => [(0., 1.); 2],
        Plane::FromCentre => sides.map(|side| (-(side / 2.).ceil(), 1.)),
        Plane::Fitted(frame) => {
            let frame = frame.map(|side| side as f64);
            // The side that fills the frame. The order of operations and the rounding are Python's.
            let full = usize::from(sides[0] / sides[1] <= frame[0] / frame[1]);
            [0, 1].map(|axis| {
                let side = sides[axis];
                let fitted = (frame[full] / sides[full] * side).round_ties_even();
                let first = ((frame[axis] - fitted) / 2.).round_ties_even();
                let last = (first + fitted) * (side - 1.) / side;
                (first, (last - first) / (side - 1.).max(1.))
            })
        }
    }
}
