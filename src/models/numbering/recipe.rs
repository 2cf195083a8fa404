//! How ids are laid out, in terms that name no model and no file. A rule holds a recipe, the reader
//! fills in the numbers that come from the config, and `positions` follows it.

#[derive(Clone, Copy, Debug)]
pub enum Recipe {
    Prompt(PromptRecipe),
    Patches(PatchRecipe),
    Latents(LatentRecipe),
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
    Blocks(MediaRecipe),
}

#[derive(Clone, Copy, Debug)]
pub struct MediaRecipe {
    pub video: Video,
    pub tokens: SpecialTokens,
    pub merge_size: usize,
    pub temporal_merge_size: usize,
    /// The key that gives the number of time ids in a second, and that number.
    pub ids_per_second: (&'static str, f32),
}

/// The ids of the tokens that are not plain text, of which a model has only some.
#[derive(Clone, Copy, Debug)]
pub struct SpecialTokens {
    pub image: Option<u32>,
    pub video: Option<u32>,
    /// Between these two, the image token stands for video.
    pub video_start: Option<u32>,
    pub video_end: Option<u32>,
    pub audio: Option<u32>,
    pub audio_start: Option<u32>,
}

/// How the frames of a video are laid out and timed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Video {
    /// One run of tokens, in which time advances by 1 for each merged frame.
    Counted,
    /// One run, in which a frame's time id follows its timestamp.
    Timestamped,
    /// A run for each frame, which is numbered as an image.
    Frames,
    /// One run, in which each frame starts past the one before on all axes. Each row, in an image
    /// too, ends with one more token.
    Diagonal,
    /// As `Timestamped`, and the run may be mixed with the video's audio.
    WithAudio {
        /// Whether times keep their fractions.
        is_fractional: bool,
        /// Whether the two markers at each end of a video with audio have one id.
        markers_share_id: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct PatchRecipe {
    pub merge_size: usize,
    /// Whether the processor's grids count merged blocks, and not patches.
    pub grids_count_blocks: bool,
    pub first_id: u32,
    /// Whether the frame is a first axis, before the row and the column.
    pub has_time: bool,
    /// Whether ids are the centre of each patch, from -1 to 1.
    pub is_normalized: bool,
    /// The unrotated tokens before each frame, and after the last.
    pub prefix: usize,
    pub suffix: usize,
    /// The width of an attention window, in merged blocks.
    pub window: Option<usize>,
    /// The height and width of a patch, in a tower that is given sizes in pixels.
    pub patch_pixels: Option<[usize; 2]>,
    /// The width in patches of the only, square grid that the tower takes.
    pub only_side: Option<usize>,
    pub takes_video: bool,
    pub batching: Batching,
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
        has_time: false,
        is_normalized: false,
        prefix: 0,
        suffix: 0,
        window: None,
        patch_pixels: None,
        only_side: None,
        takes_video: true,
        batching: Batching::Packed,
    };
}

#[derive(Clone, Copy, Debug)]
pub struct LatentRecipe {
    /// Whether ids are (time, row, column), and not (row, column).
    pub has_time: bool,
    pub frames: Frames,
    pub text_place: TextPlace,
    pub text_ids: TextIds,
    pub start: Start,
    pub plane: Plane,
    pub references: References,
    /// The text and the patches are each padded to a multiple of this many tokens.
    pub multiple: usize,
}

/// The frames that a grid may have, and their times.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Frames {
    One,
    /// They count from 0, but are no video, so no chunk can follow them.
    Stacked,
    /// They count from 0, or from a stated first frame.
    Video,
    /// They count from a first frame that has to be stated, since earlier frames are in attention.
    Chunk,
    /// As `Video`, with this many ids in each second.
    PerSecond(u32),
    /// They count from 0, except that the second of only two frames has this time.
    SecondOfTwoAt(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TextPlace {
    First,
    Last,
    /// The text is not in the sequence that is rotated, so it has no ids.
    Apart,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TextIds {
    Zero,
    /// Text counts on a fourth axis.
    OwnAxis,
    /// Text counts in time, from this id.
    InTime(usize),
    /// Text counts in rows and columns, from 0.
    InPlane,
    /// Text counts on all axes, from 0.
    Diagonal,
    /// Text counts on all axes, from the first id that lies past the grids.
    PastGrids,
}

/// What is added to the time, row and column of every patch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    At([usize; 3]),
    /// Time goes on from the text's.
    PastTextInTime,
    /// Time 1, and rows and columns go on from the text's. Without a reference, the text counts as
    /// padded to this length.
    PastTextInPlane(usize),
}

/// The ids of rows and columns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plane {
    FromCorner,
    /// From the corner, in steps of a half.
    Halved,
    FromCentre,
    /// The grid is fitted and centred in this many rows and columns, which makes ids fractional.
    Fitted([usize; 2]),
    /// Each side is stretched to this many ids, which are rounded down.
    Stretched([usize; 2]),
}

/// The grids that may follow the first, and their times.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum References {
    None,
    /// At most one, 1 later.
    One,
    /// Any number, this far apart.
    Every(usize),
    /// Each grid is a layer, and the last is their source, at time -1.
    Layers,
    /// Any number, at the first grid's time, and at -1, -2 and so on of the text's axis.
    BeforeText,
}
