//! What each image and video takes up in a prompt, and the ids inside it.

use std::collections::VecDeque;

use candle_core::{Result, WithDType, bail};

use super::kinds::{self, Kind};
use crate::models::numbering::recipe::{MediaRecipe, Video};
use crate::positions::{Grid, host};

/// The most that a video's length or a decoding step may add to an id.
pub const MAX_STEP: u32 = u32::MAX;

/// What a processor says of the images and videos of a batch.
#[derive(Clone, Debug, Default)]
pub struct Media {
    pub images: Vec<Grid>,
    pub videos: Vec<Grid>,
    pub seconds_per_frame: Option<Vec<f32>>,
}

/// One image or video: `runs` runs of placeholders, each of which is a `grid` of tokens.
#[derive(Clone, Copy)]
pub struct Span {
    grid: Grid,
    runs: usize,
    time: Time,
}

#[derive(Clone, Copy)]
enum Time {
    Counted,
    Diagonal,
    /// The frame's number times each factor in turn. transformers multiplies in f32 and then
    /// truncates, and another precision or order can land on the other side of a whole number.
    Timestamps {
        factors: [f32; 2],
        is_fractional: bool,
    },
}

impl Span {
    /// The number of tokens in one run.
    pub fn len(self) -> usize {
        self.grid.len()
    }

    /// The ids of a frame's first token, from the run's start.
    fn origin(self, frame: usize) -> [f64; 3] {
        match self.time {
            Time::Counted => [frame as f64, 0., 0.],
            Time::Diagonal => [(frame * self.grid.rows().max(self.grid.columns())) as f64; 3],
            Time::Timestamps {
                factors: [first, second],
                is_fractional,
            } => {
                let time = frame as f32 * first * second;
                let time = if is_fractional { time } else { time.trunc() };
                [time.into(), 0., 0.]
            }
        }
    }

    /// The largest id of a run on any axis, from its start. The last token has it.
    pub fn reach(self) -> f64 {
        let [time, top, left] = self.origin(self.grid.frames() - 1);
        let (rows, columns) = (self.grid.rows() - 1, self.grid.columns() - 1);
        time.max(top + rows as f64).max(left + columns as f64)
    }

    /// Writes one axis of a run's ids to the front of `ids`.
    pub fn write<T: WithDType>(self, axis: usize, start: f64, ids: &mut [T]) {
        let (rows, columns) = (self.grid.rows(), self.grid.columns());
        let frames = ids[..self.len()].chunks_mut(rows * columns);
        for (frame, ids) in frames.enumerate() {
            let first = start + self.origin(frame)[axis];
            match axis {
                0 => ids.fill(T::from_f64(first)),
                1 => (ids.chunks_mut(columns).enumerate())
                    .for_each(|(row, ids)| ids.fill(T::from_f64(first + row as f64))),
                _ => {
                    let (top, others) = ids.split_at_mut(columns);
                    count_up(first, top);
                    (others.chunks_mut(columns)).for_each(|ids| ids.copy_from_slice(top));
                }
            }
        }
    }
}

pub fn count_up<T: WithDType>(first: f64, ids: &mut [T]) {
    for (id, step) in ids.iter_mut().zip(0u32..) {
        *id = T::from_f64(first + f64::from(step));
    }
}

/// The spans that a batch has yet to come to.
#[derive(Default)]
pub struct Spans {
    images: VecDeque<Span>,
    videos: VecDeque<Span>,
    pub video: Option<Video>,
}

impl Spans {
    /// Checks the grids, and that together they take the placeholders among `kinds`.
    pub fn new(media: &Media, recipe: MediaRecipe, kinds: &[Kind]) -> Result<Self> {
        let seconds = seconds_per_frame(media, recipe.video)?;
        let mut spans = Self {
            images: host::with_capacity(media.images.len())?.into(),
            videos: host::with_capacity(media.videos.len())?.into(),
            video: Some(recipe.video),
        };
        for &grid in &media.images {
            spans.images.push_back(image(grid, recipe)?);
        }
        for (index, &grid) in media.videos.iter().enumerate() {
            // Without them no time id depends on a frame's duration.
            let seconds = seconds.map_or(1., |seconds| seconds[index]);
            spans.videos.push_back(video(grid, recipe, seconds)?);
        }
        let merge_size = recipe.merge_size;
        for (name, kind, spans) in [
            ("image", Kind::Image, &spans.images),
            ("video", Kind::Video, &spans.videos),
        ] {
            let found = kinds::count(kinds, kind);
            let needed: u64 = spans.iter().map(|s| (s.runs * s.len()) as u64).sum();
            if found as u64 != needed {
                bail!(
                    "the prompt has {found} {name} placeholder tokens, but the {name} grids make \
                     {needed} at spatial_merge_size {merge_size}"
                )
            }
        }
        Ok(spans)
    }

    /// The span of the next run of placeholders of this kind.
    pub fn next(&mut self, kind: Kind) -> Option<Span> {
        let spans = match kind {
            Kind::Image => &mut self.images,
            _ => &mut self.videos,
        };
        let span = spans.front_mut()?;
        span.runs -= 1;
        match span.runs {
            0 => spans.pop_front(),
            _ => Some(*span),
        }
    }
}

fn image(grid: Grid, recipe: MediaRecipe) -> Result<Span> {
    let mut grid = grid.merged(recipe.merge_size)?;
    let time = match recipe.video {
        Video::Diagonal => {
            grid = Grid::video(grid.frames(), grid.rows(), grid.columns() + 1);
            Time::Diagonal
        }
        Video::WithAudio { .. } => timestamps(recipe, grid.frames(), 1.)?,
        _ => Time::Counted,
    };
    Ok(Span {
        grid,
        runs: 1,
        time,
    })
}

fn video(grid: Grid, recipe: MediaRecipe, seconds: f32) -> Result<Span> {
    let mut span = image(grid, recipe)?;
    let (frames, rows, columns) = (grid.frames(), span.grid.rows(), span.grid.columns());
    match recipe.video {
        Video::Diagonal => {}
        Video::Frames => (span.runs, span.grid) = (frames, Grid::image(rows, columns)),
        Video::Counted => {
            let merged = recipe.temporal_merge_size;
            if frames % merged != 0 {
                bail!(
                    "a video's frames must be a multiple of temporal_merge_size {merged}, got {grid}"
                )
            }
            span.grid = Grid::video(frames / merged, rows, columns);
        }
        Video::Timestamped | Video::WithAudio { .. } => {
            span.time = timestamps(recipe, frames, seconds)?
        }
    }
    Ok(span)
}

fn timestamps(recipe: MediaRecipe, frames: usize, seconds: f32) -> Result<Time> {
    let (key, rate) = recipe.ids_per_second;
    if !(seconds.is_finite() && seconds > 0.) {
        bail!("seconds_per_frame must be finite and positive, got {seconds:?}")
    }
    if frames as f32 * seconds * rate > MAX_STEP as f32 {
        bail!(
            "a video must span at most {MAX_STEP} ids, got {frames} frames at seconds_per_frame \
             {seconds:?} and {key} {rate:?}"
        )
    }
    let (factors, is_fractional) = match recipe.video {
        Video::WithAudio { is_fractional, .. } => ([seconds, rate], is_fractional),
        _ => ([rate * seconds, 1.], false),
    };
    Ok(Time::Timestamps {
        factors,
        is_fractional,
    })
}

/// One duration for each video, in a model whose time ids follow timestamps.
fn seconds_per_frame(media: &Media, rule: Video) -> Result<Option<&[f32]>> {
    let (videos, has_frames) = (&media.videos, |grid: &Grid| grid.frames() > 1);
    let (tensor, is_needed) = match rule {
        Video::Timestamped => ("second_per_grid_ts", videos.iter().any(has_frames)),
        Video::WithAudio { .. } => ("video_second_per_grid", !videos.is_empty()),
        _ => return Ok(None),
    };
    let videos = videos.len();
    match media.seconds_per_frame.as_deref() {
        None if is_needed => bail!(
            "this model's time ids follow a video's timestamps, so give the processor's {tensor} \
             for each of the {videos} videos to Prompt::with_seconds_per_frame, got none"
        ),
        Some(seconds) if seconds.len() != videos => bail!(
            "seconds_per_frame must have one entry for each of the {videos} videos, got {}",
            seconds.len()
        ),
        seconds => Ok(seconds),
    }
}
