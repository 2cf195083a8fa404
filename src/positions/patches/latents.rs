//! The ids of a diffusion transformer: its text, the image or video that it makes, and references.

use std::ops::Range;

use candle_core::{Device, Result, Tensor, WithDType, bail};

use crate::models::numbering::recipe::{
    Frames, LatentRecipe, Plane, References, Start, TextIds, TextPlace,
};
use crate::positions::Grid;
use crate::positions::host::{self, MAX_TOKENS};

/// What the caller has said of a video's frames.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    pub first_frame: Option<usize>,
    pub fps: Option<f32>,
}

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
    /// i64, or f32 where they can have fractions. Text that is not rotated has ids of 0.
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

pub fn number(
    recipe: LatentRecipe,
    timing: Timing,
    grids: &[Grid],
    text_tokens: usize,
) -> Result<LatentPositions> {
    check_grids(recipe, grids)?;
    let times = FrameTimes::new(recipe.frames, timing, grids[0])?;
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
    let is_fractional = matches!(recipe.plane, Plane::Fitted(_) | Plane::Halved)
        || matches!((recipe.frames, timing.fps), (Frames::PerSecond(_), Some(_)));
    let ids = match is_fractional {
        true => write::<f32>(recipe, times, grids, &text, &patches)?,
        false => write::<i64>(recipe, times, grids, &text, &patches)?,
    };
    Ok(LatentPositions { ids, text, patches })
}

fn check_grids(recipe: LatentRecipe, grids: &[Grid]) -> Result<()> {
    match (recipe.references, grids.len()) {
        (_, 0) => bail!("the first grid must be the image or video to be made, got no grids"),
        (References::None, got @ 2..) => {
            bail!(
                "this model's rule for ids has no reference images, so there must be 1 grid, got {got}"
            )
        }
        (References::One, got @ 3..) => {
            bail!("this model takes one reference image, so there must be 1 or 2 grids, got {got}")
        }
        _ => {}
    }
    for grid in grids {
        grid.merged(1)?;
        if recipe.frames == Frames::One && grid.frames() != 1 {
            bail!("this model takes only images, so a grid must have 1 frame, got {grid}")
        }
    }
    Ok(())
}

/// The time of frame `f` is `(first + f) * step`.
#[derive(Clone, Copy)]
struct FrameTimes {
    first: usize,
    step: f64,
}

impl FrameTimes {
    fn new(rule: Frames, timing: Timing, grid: Grid) -> Result<Self> {
        if rule == Frames::Chunk && timing.first_frame.is_none() {
            bail!(
                "this model makes video in chunks that attend to earlier frames, so give the index \
                 of this chunk's first frame to Numbering::with_first_frame, got none"
            )
        }
        let first = timing.first_frame.unwrap_or(0);
        let step = match (rule, timing.fps) {
            (Frames::PerSecond(ids), Some(fps)) => f64::from(ids) / f64::from(fps),
            (Frames::PerSecond(ids), None) if first + grid.frames() > 1 => bail!(
                "this model's time ids depend on the frame rate, so give the fps that its pipeline \
                 hands to the transformer to Numbering::with_fps, or {ids} if it hands none, got \
                 no fps for the grid {grid}"
            ),
            (Frames::SecondOfTwoAt(time), _) if grid.frames() == 2 => time as f64,
            _ => 1.,
        };
        Ok(Self { first, step })
    }
}

fn write<T: WithDType>(
    recipe: LatentRecipe,
    times: FrameTimes,
    grids: &[Grid],
    text: &Range<usize>,
    patches: &Range<usize>,
) -> Result<Tensor> {
    // Into (time, row, column, text).
    let axes = usize::from(!recipe.has_time)..3 + usize::from(recipe.text_ids == TextIds::OwnAxis);
    let tokens = text.len() + patches.len();
    let mut ids = host::filled(T::zero(), axes.len() * tokens)?;
    let mut put = |token: usize, values: [f64; 4]| {
        for (axis, &id) in values[axes.clone()].iter().enumerate() {
            ids[axis * tokens + token] = T::from_f64(id);
        }
    };

    let past_grids = first_id_past(recipe, grids);
    let text_ids = |index: usize| match recipe.text_ids {
        TextIds::Zero => [0; 4],
        TextIds::OwnAxis => [0, 0, 0, index],
        TextIds::InTime(first) => [first + index, 0, 0, 0],
        TextIds::InPlane => [0, index, index, 0],
        TextIds::Diagonal => [index; 4],
        TextIds::PastGrids => [past_grids + index; 4],
    };
    for (index, token) in text.clone().enumerate() {
        put(token, text_ids(index).map(|id| id as f64));
    }

    let [start, top, left] = match recipe.start {
        Start::At(ids) => ids,
        Start::PastTextInTime => [text_ids(text.len())[0], 0, 0],
        Start::PastTextInPlane(padded) if grids.len() == 1 => [1, padded, padded],
        Start::PastTextInPlane(_) => [1, text.len(), text.len()],
    }
    .map(|id| id as f64);
    let mut token = patches.start;
    for (index, grid) in grids.iter().enumerate() {
        let (first_time, step, fourth) = match recipe.references {
            References::Layers if index + 1 == grids.len() => (-1., 0., 0.),
            References::Every(apart) => (start + apart as f64 * index as f64, times.step, 0.),
            References::BeforeText => (start, times.step, 0. - index as f64),
            _ => (start + index as f64, times.step, 0.),
        };
        let [row_id, column_id] = [0, 1].map(|axis| ids_along(recipe.plane, *grid, axis));
        grid.cells().for_each(|[frame, row, column]| {
            let time = first_time + (times.first + frame) as f64 * step;
            put(
                token,
                [time, top + row_id(row), left + column_id(column), fourth],
            );
            token += 1;
        });
    }
    Tensor::from_vec(ids, (axes.len(), 1, tokens), &Device::Cpu)
}

/// The first id that lies past every grid, and past every layer.
fn first_id_past(recipe: LatentRecipe, grids: &[Grid]) -> usize {
    let layers = match recipe.references {
        References::Layers => grids.len() - 1,
        _ => 0,
    };
    let reach = |grid: &Grid| match (recipe.plane, grid.rows().max(grid.columns())) {
        (Plane::FromCentre, side) => side / 2,
        (_, side) => side.max(grid.frames()),
    };
    grids.iter().map(reach).fold(layers, usize::max)
}

/// The id of each row of a grid, for axis 0, or of each column.
fn ids_along(plane: Plane, grid: Grid, axis: usize) -> impl Fn(usize) -> f64 {
    let sides = [grid.rows(), grid.columns()].map(|side| side as f64);
    let side = sides[axis];
    let (first, step) = match plane {
        Plane::FromCorner | Plane::Stretched(_) => (0., 1.),
        Plane::Halved => (0., 0.5),
        Plane::FromCentre => (-(side / 2.).ceil(), 1.),
        Plane::Fitted(frame) => {
            let frame = frame.map(|side| side as f64);
            // The side that fills the frame. The order of operations and the rounding are Python's.
            let full = usize::from(sides[0] / sides[1] <= frame[0] / frame[1]);
            let fitted = (frame[full] / sides[full] * side).round_ties_even();
            let first = ((frame[axis] - fitted) / 2.).round_ties_even();
            let last = (first + fitted) * (side - 1.) / side;
            (first, (last - first) / (side - 1.).max(1.))
        }
    };
    move |index| match plane {
        Plane::Stretched(span) => (index as f64 * span[axis] as f64 / side).floor(),
        _ => first + step * index as f64,
    }
}
