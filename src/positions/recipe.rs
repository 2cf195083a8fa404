//! A rule for ids with its numbers filled in. It knows no model and no file.

use candle_core::Error;

use super::{Grid, Placeholders};

#[derive(Clone, Copy, Debug)]
pub enum Recipe {
    Prompt(PromptRecipe),
    Patches(PatchRecipe),
    Latents(LatentRecipe),
}

impl Recipe {
    /// The error of a call that is for another kind of model.
    pub fn wrong_call(&self, model: &str, call: &str) -> Error {
        let (kind, right) = match self {
            Self::Prompt(_) => ("a decoder", "prompt"),
            Self::Patches(_) => ("a vision tower", "patches"),
            Self::Latents(_) => ("a diffusion transformer", "latents"),
        };
        Error::msg(format!(
            "this config of {model} is of {kind}, whose ids come from Numbering::{right}, got a \
             call of Numbering::{call}"
        ))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PromptRecipe {
    pub axes: usize,
    pub first_id: u32,
    pub vision: Vision,
}

/// What images and video do to the ids of a prompt.
#[derive(Clone, Copy, Debug)]
pub enum Vision {
    /// The model takes none.
    None,
    /// Their tokens count up as text does.
    AsText,
    /// Each takes a block of ids in time, height and width.
    Blocks {
        placeholders: Placeholders,
        merge_size: usize,
        video: Video,
    },
}

/// How the frames of a video are laid out and timed.
#[derive(Clone, Copy, Debug)]
pub enum Video {
    /// One run of tokens, in which time advances by 1 for every `merged_frames` of the grid.
    Counted { merged_frames: usize },
    /// One run, in which time follows the clock.
    Clocked { tokens_per_second: f32 },
    /// A run for each frame, which is numbered as an image.
    Frames,
    /// One run, in which each frame starts past the one before on all axes. Each row, in an image
    /// too, ends with one more token.
    Diagonal,
    /// One run that follows the clock, and that may be mixed with the video's sound.
    WithSound(Sound),
}

#[derive(Clone, Copy, Debug)]
pub struct Sound {
    pub audio_token: u32,
    pub audio_start_token: u32,
    pub ids_per_second: f32,
    /// Whether times keep their fractions.
    pub is_fractional: bool,
    /// Whether the two markers at each end of a video with sound have one id.
    pub markers_share_id: bool,
}

/// The form of a decoder's ids.
#[derive(Clone, Copy, Debug)]
pub struct IdForm {
    pub axes: usize,
    /// Whether they are f32, and not i64.
    pub is_fractional: bool,
}

impl IdForm {
    pub const fn whole(axes: usize) -> Self {
        Self {
            axes,
            is_fractional: false,
        }
    }
}

impl PromptRecipe {
    pub fn sound(&self) -> Option<Sound> {
        match self.vision {
            Vision::Blocks {
                video: Video::WithSound(sound),
                ..
            } => Some(sound),
            _ => None,
        }
    }

    pub fn form(&self) -> IdForm {
        IdForm {
            axes: self.axes,
            is_fractional: self.sound().is_some_and(|sound| sound.is_fractional),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PatchRecipe {
    pub merge_size: usize,
    /// Whether the processor's grids count merged blocks, and not patches.
    pub grids_count_blocks: bool,
    pub first_id: u32,
    pub coordinates: Coordinates,
    /// The unrotated tokens before each image, and after the last.
    pub prefix: usize,
    pub suffix: usize,
    /// The width of a window and of a patch, in one unit.
    pub window: Option<(usize, usize)>,
    /// The height and width of a patch, in a tower that is given sizes in pixels.
    pub patch_pixels: Option<[usize; 2]>,
    /// The grid of a tower that has only one.
    pub only_grid: Option<Grid>,
    pub takes_video: bool,
    pub batching: Batching,
}

#[derive(Clone, Copy, Debug)]
pub enum Coordinates {
    RowColumn,
    TimeRowColumn,
    /// The centre of each patch, from -1 to 1.
    Centres,
}

/// How a tower takes several images.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Batching {
    /// One after another in one row.
    Packed,
    /// A row each, all of one size.
    Stacked,
    /// A row each, filled up with id -1. The processor makes these ids, as (x, y).
    Padded,
}

impl PatchRecipe {
    /// Frame by frame and row by row, from 0.
    pub const RASTER: Self = Self {
        merge_size: 1,
        grids_count_blocks: false,
        first_id: 0,
        coordinates: Coordinates::RowColumn,
        prefix: 0,
        suffix: 0,
        window: None,
        patch_pixels: None,
        only_grid: None,
        takes_video: true,
        batching: Batching::Packed,
    };
}

#[derive(Clone, Copy, Debug)]
pub struct LatentRecipe {
    /// Whether ids are (time, row, column), and not (row, column).
    pub has_time: bool,
    pub takes_video: bool,
    pub text_place: TextPlace,
    pub text_ids: TextIds,
    pub plane: Plane,
    pub references: References,
    /// The text and the patches are each padded to a multiple of this many tokens.
    pub multiple: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TextPlace {
    First,
    Last,
    /// Only cross-attention sees the text, so it has no ids.
    Apart,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TextIds {
    Zero,
    /// Text counts on a fourth axis.
    OwnAxis,
    /// Text counts in time from this id, and the patches come after it.
    InTime(usize),
    /// Text counts on all axes, from half the longest side of any grid.
    Diagonal,
}

/// The ids of rows and columns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plane {
    FromCorner,
    FromCentre,
    /// The grid is fitted and centred in this many rows and columns, which makes ids fractional.
    Fitted([usize; 2]),
}

/// The grids that may follow the first, and their times.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum References {
    None,
    /// At most one, at time 1.
    One,
    /// Any number, this far apart.
    Every(usize),
    /// Each grid is a layer, and the last is their source, at time -1.
    Layers,
}
