//! What each image and video takes up in a prompt, and the ids inside it.

use std::collections::VecDeque;

use candle_core::{Result, WithDType, bail};

use super::kinds::{self, Kind};
use crate::positions::Grid;
use crate::positions::recipe::{Sound, Video};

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
    Clock {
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
            Time::Clock {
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
    pub sound: Option<Sound>,
}

impl Spans {
    /// Checks the grids, and that together they take the placeholders among `kinds`.
    pub fn new(media: &Media, merge_size: usize, rule: Video, kinds: &[Kind]) -> Result<Self> {
        let seconds = seconds_per_frame(media, rule)?;
        let images = (media.images.iter()).map(|&grid| image(grid, merge_size, rule));
        let videos = (media.videos.iter().zip(seconds))
            .map(|(&grid, seconds)| video(grid, merge_size, rule, seconds));
        let spans = Self {
            images: images.collect::<Result<_>>()?,
            videos: videos.collect::<Result<_>>()?,
            sound: match rule {
                Video::WithSound(sound) => Some(sound),
                _ => None,
            },
        };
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

fn image(grid: Grid, merge_size: usize, rule: Video) -> Result<Span> {
    let mut grid = grid.merged(merge_size)?;
    let time = match rule {
        Video::Diagonal => {
            grid = Grid::video(grid.frames(), grid.rows(), grid.columns() + 1);
            Time::Diagonal
        }
        Video::WithSound(sound) => clock(sound, 1.),
        _ => Time::Counted,
    };
    Ok(Span {
        grid,
        runs: 1,
        time,
    })
}

fn video(grid: Grid, merge_size: usize, rule: Video, seconds: f32) -> Result<Span> {
    let mut span = image(grid, merge_size, rule)?;
    let (frames, rows, columns) = (grid.frames(), span.grid.rows(), span.grid.columns());
    match rule {
        Video::Diagonal => {}
        Video::Frames => (span.runs, span.grid) = (frames, Grid::image(rows, columns)),
        Video::Counted { merged_frames } => {
            if frames % merged_frames != 0 {
                bail!(
                    "a video's frames must be a multiple of temporal_merge_size {merged_frames}, \
                     got {grid}"
                )
            }
            span.grid = Grid::video(frames / merged_frames, rows, columns);
        }
        Video::Clocked { tokens_per_second } => {
            check_duration(frames, seconds, "tokens_per_second", tokens_per_second)?;
            span.time = Time::Clock {
                factors: [tokens_per_second * seconds, 1.],
                is_fractional: false,
            };
        }
        Video::WithSound(sound) => {
            let rate = sound.ids_per_second;
            check_duration(frames, seconds, "position_id_per_seconds", rate)?;
            span.time = clock(sound, seconds);
        }
    }
    Ok(span)
}

fn clock(sound: Sound, seconds: f32) -> Time {
    Time::Clock {
        factors: [seconds, sound.ids_per_second],
        is_fractional: sound.is_fractional,
    }
}

/// One duration for each video. Only a rule with a clock looks at those that are given.
fn seconds_per_frame(media: &Media, rule: Video) -> Result<Vec<f32>> {
    let videos = media.videos.len();
    if let Video::Clocked { tokens_per_second } = rule {
        check_positive("tokens_per_second", tokens_per_second)?;
    }
    match (rule, &media.seconds_per_frame) {
        (Video::Clocked { .. } | Video::WithSound(_), Some(seconds)) => {
            if seconds.len() != videos {
                let got = seconds.len();
                bail!(
                    "seconds_per_frame must have one entry for each of the {videos} videos, got {got}"
                )
            }
            Ok(seconds.clone())
        }
        (Video::WithSound(_), None) if videos > 0 => bail!(
            "this model times a video by the clock, so seconds_per_frame must have the processor's \
             video_second_per_grid for each of the {videos} videos, got none"
        ),
        _ => Ok(vec![1.; videos]),
    }
}

fn check_duration(frames: usize, seconds: f32, rate_name: &str, rate: f32) -> Result<()> {
    check_positive("seconds_per_frame", seconds)?;
    if frames as f32 * seconds * rate > MAX_STEP as f32 {
        bail!(
            "a video must span at most {MAX_STEP} ids, got {frames} frames at seconds_per_frame \
             {seconds:?} and {rate_name} {rate:?}"
        )
    }
    Ok(())
}

fn check_positive(name: &str, value: f32) -> Result<()> {
    if !(value.is_finite() && value > 0.) {
        bail!("{name} must be finite and positive, got {value:?}")
    }
    Ok(())
}
