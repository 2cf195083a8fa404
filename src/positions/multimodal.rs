//! (time, height, width) ids for text mixed with images and video.

use std::ops::Range;

use candle_core::{Device, Result, Tensor, bail};

use super::Grid;
use super::host::{MAX_TOKENS, Matrix, token_count};
use super::placeholders::{IMAGE, VIDEO};

/// The most that a video's length or a decoding step may add to an id. Sums then fit in an i64.
const MAX_STEP: u32 = u32::MAX;

/// Whose rule numbers the frames of a video. Text and images are the same in all of them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum ModelFamily {
    /// A video is one run of placeholders, and time advances by 1 per frame.
    Qwen2Vl,
    /// A video is one run of placeholders, and time follows the clock: see
    /// [`MultimodalPrompt::with_seconds_per_frame`].
    Qwen2_5Vl {
        /// From the config's `vision_config`.
        tokens_per_second: f32,
    },
    /// Timestamps in text separate the frames, and each frame is numbered as an image.
    Qwen3Vl,
    /// As [`Self::Qwen3Vl`].
    Glm4v,
}

/// A batch of prompts that mix text with images and video, from which MRoPE ids are built.
///
/// A text token has the same id on all three axes. An image starts at the next free id and adds its
/// row to the height axis and its column to the width axis. Text resumes after the largest id.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_rope::positions::{Grid, ModelFamily, MultimodalPrompt};
///
/// // A word, an image of 4 x 6 patches merged into 2 x 3 tokens, and another word.
/// let token_types = Tensor::new(&[[0u8, 1, 1, 1, 1, 1, 1, 0]], &Device::Cpu)?;
/// let positions = MultimodalPrompt::new(&token_types)
///     .with_images([Grid::image(4, 6)])
///     .positions(ModelFamily::Qwen2Vl, 2)?;
/// assert_eq!(
///     positions.ids().squeeze(1)?.to_vec2::<i64>()?,
///     [
///         [0, 1, 1, 1, 1, 1, 1, 4], // time
///         [0, 1, 1, 1, 2, 2, 2, 4], // height
///         [0, 1, 2, 3, 1, 2, 3, 4], // width
///     ],
/// );
/// // The first generated token is the ninth, yet its id is 5.
/// assert_eq!(positions.deltas(), [-3]);
/// assert_eq!(positions.decode_ids(0..1)?.to_vec3::<i64>()?, [[[5]], [[5]], [[5]]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct MultimodalPrompt {
    token_types: Tensor,
    attention_mask: Option<Tensor>,
    images: Vec<Grid>,
    videos: Vec<Grid>,
    seconds_per_frame: Option<Vec<f32>>,
}

impl MultimodalPrompt {
    /// `token_types` is `[batch, tokens]`, with 0 for text, 1 for an image and 2 for video. It is
    /// transformers' `mm_token_type_ids`, and [`Placeholders`](super::Placeholders) makes it from
    /// token ids.
    pub fn new(token_types: &Tensor) -> Self {
        Self {
            token_types: token_types.clone(),
            attention_mask: None,
            images: Vec::new(),
            videos: Vec::new(),
            seconds_per_frame: None,
        }
    }

    /// Skips the tokens whose mask is 0, and gives them id 0.
    pub fn with_attention_mask(self, attention_mask: &Tensor) -> Self {
        Self {
            attention_mask: Some(attention_mask.clone()),
            ..self
        }
    }

    /// The images of the whole batch, in order of appearance, row after row.
    pub fn with_images(self, grids: impl Into<Vec<Grid>>) -> Self {
        Self {
            images: grids.into(),
            ..self
        }
    }

    /// The videos of the whole batch, in order of appearance, row after row.
    pub fn with_videos(self, grids: impl Into<Vec<Grid>>) -> Self {
        Self {
            videos: grids.into(),
            ..self
        }
    }

    /// The duration of one frame of each video's grid: transformers' `second_per_grid_ts`. Only
    /// Qwen2.5-VL reads it. Without it a frame lasts one second, as in transformers.
    pub fn with_seconds_per_frame(self, seconds: impl Into<Vec<f32>>) -> Self {
        Self {
            seconds_per_frame: Some(seconds.into()),
            ..self
        }
    }

    /// Builds the ids. `merge_size` is the `spatial_merge_size` of the config's `vision_config`.
    ///
    /// Each run of placeholders must be exactly as long as its merged grid, or as one frame of it
    /// in the families that separate frames, and every grid must be used.
    pub fn positions(&self, family: ModelFamily, merge_size: usize) -> Result<MultimodalPositions> {
        let types = Matrix::per_token(&self.token_types, "token_types", VIDEO)?;
        let (batch, tokens) = (types.rows, types.columns);
        let kept = self.kept_tokens(&types)?;

        let images = Span::of_grids(&self.images, merge_size)?;
        let videos = self.video_spans(family, merge_size)?;
        let count = |kind| kept.iter().filter(|&&i| types.values[i] == kind).count();
        let mut images = checked_runs("image", images, count(IMAGE), merge_size)?;
        let mut videos = checked_runs("video", videos, count(VIDEO), merge_size)?;

        let mut ids = vec![0; 3 * batch * tokens];
        let mut next_ids = vec![0; batch];
        let mut deltas = vec![0; batch];
        let row_and_type = |i: usize| (i / tokens, types.values[i]);
        for run in kept.chunk_by(|&a, &b| row_and_type(a) == row_and_type(b)) {
            let (row, kind) = row_and_type(run[0]);
            let span = match kind {
                IMAGE => images.next(),
                VIDEO => videos.next(),
                _ => None,
            };
            // The totals agree and so did every earlier run, so placeholders always have a span.
            if let Some(span) = span
                && span.grid.len() != run.len()
            {
                bail!(
                    "the run of placeholders at [{row}, {}] has {} tokens, but its grid makes {} \
                     in {family:?}",
                    run[0] % tokens,
                    run.len(),
                    span.grid.len()
                )
            }
            let start = next_ids[row];
            for (i, &token) in run.iter().enumerate() {
                let offsets = span.map_or([i as i64; 3], |span| span.offsets(i));
                for (axis, offset) in offsets.into_iter().enumerate() {
                    ids[axis * batch * tokens + token] = start + offset;
                    next_ids[row] = next_ids[row].max(start + offset + 1);
                }
            }
            deltas[row] += next_ids[row] - start - run.len() as i64;
        }
        Ok(MultimodalPositions {
            ids: Tensor::from_vec(ids, (3, batch, tokens), &Device::Cpu)?,
            next_ids,
            deltas,
        })
    }

    /// The flat index of every token that is not padding.
    fn kept_tokens(&self, types: &Matrix) -> Result<Vec<usize>> {
        let all = 0..types.values.len();
        let Some(mask) = &self.attention_mask else {
            return Ok(all.collect());
        };
        if mask.dims() != self.token_types.dims() {
            bail!(
                "attention_mask must have the shape of token_types, {:?}, got {:?}",
                self.token_types.dims(),
                mask.dims()
            )
        }
        let mask = Matrix::per_token(mask, "attention_mask", 1)?;
        Ok(all.filter(|&i| mask.values[i] == 1).collect())
    }

    fn video_spans(&self, family: ModelFamily, merge_size: usize) -> Result<Vec<Span>> {
        let mut spans = Span::of_grids(&self.videos, merge_size)?;
        match family {
            ModelFamily::Qwen2Vl => {}
            ModelFamily::Qwen2_5Vl { tokens_per_second } => {
                check_positive("tokens_per_second", tokens_per_second)?;
                let one_second_each = vec![1.; spans.len()];
                let seconds = self.seconds_per_frame.as_ref().unwrap_or(&one_second_each);
                if seconds.len() != spans.len() {
                    bail!(
                        "seconds_per_frame must have one entry for each of the {} videos, got {}",
                        spans.len(),
                        seconds.len()
                    )
                }
                for (span, &seconds) in spans.iter_mut().zip(seconds) {
                    check_positive("seconds_per_frame", seconds)?;
                    let (frames, step) = (span.grid.frames(), tokens_per_second * seconds);
                    if frames as f32 * step > MAX_STEP as f32 {
                        bail!(
                            "a video must span at most {MAX_STEP} ids, got {frames} frames at \
                             seconds_per_frame {seconds:?} and tokens_per_second {tokens_per_second:?}"
                        )
                    }
                    span.time_step = step;
                }
            }
            ModelFamily::Qwen3Vl | ModelFamily::Glm4v => {
                for span in &mut spans {
                    span.runs = span.grid.frames();
                    span.grid = Grid::image(span.grid.rows(), span.grid.columns());
                }
            }
        }
        Ok(spans)
    }
}

fn check_positive(name: &str, value: f32) -> Result<()> {
    if !(value.is_finite() && value > 0.) {
        bail!("{name} must be finite and positive, got {value:?}")
    }
    Ok(())
}

/// What one image or video takes up in the prompt: `runs` runs of placeholders, each a merged `grid`.
#[derive(Clone, Copy)]
struct Span {
    grid: Grid,
    runs: usize,
    time_step: f32,
}

impl Span {
    /// One run for each grid, in which time advances by 1 per frame.
    fn of_grids(grids: &[Grid], merge_size: usize) -> Result<Vec<Self>> {
        let span = |grid: &Grid| {
            Ok(Self {
                grid: grid.merged(merge_size)?,
                runs: 1,
                time_step: 1.,
            })
        };
        grids.iter().map(span).collect()
    }

    /// The ids of a run's token number `index`, relative to the run's start.
    fn offsets(self, index: usize) -> [i64; 3] {
        let (rows, columns) = (self.grid.rows(), self.grid.columns());
        let frame = index / (rows * columns);
        // transformers truncates an f32 product, and f64 can land on the other side of a whole
        // number.
        let time = (frame as f32 * self.time_step) as i64;
        [
            time,
            (index / columns % rows) as i64,
            (index % columns) as i64,
        ]
    }
}

/// The span of each run in turn, provided that together they take the `found` placeholders.
fn checked_runs(
    name: &str,
    spans: Vec<Span>,
    found: usize,
    merge_size: usize,
) -> Result<impl Iterator<Item = Span> + use<>> {
    let needed: u64 = spans
        .iter()
        .map(|span| (span.runs * span.grid.len()) as u64)
        .sum();
    if found as u64 != needed {
        bail!(
            "the prompt has {found} {name} placeholder tokens, but the {name} grids make {needed} \
             at spatial_merge_size {merge_size}"
        )
    }
    Ok(spans
        .into_iter()
        .flat_map(|span| std::iter::repeat_n(span, span.runs)))
}

/// The ids of a [`MultimodalPrompt`], and of the tokens generated after it.
#[derive(Clone, Debug)]
pub struct MultimodalPositions {
    ids: Tensor,
    next_ids: Vec<i64>,
    deltas: Vec<i64>,
}

impl MultimodalPositions {
    /// The prompt's ids, as i64 `[3, batch, tokens]`: time, height, width.
    pub fn ids(&self) -> &Tensor {
        &self.ids
    }

    /// For each row, what to add to the number of unmasked tokens before a generated token to get
    /// its id: transformers' `rope_deltas`. It is 0 for plain text and for a row of only padding.
    pub fn deltas(&self) -> &[i64] {
        &self.deltas
    }

    /// The ids of generated tokens, as i64 `[3, batch, steps]`. Step 0 is the first token after the
    /// prompt.
    pub fn decode_ids(&self, steps: Range<usize>) -> Result<Tensor> {
        if steps.start > steps.end || steps.end > MAX_STEP as usize {
            bail!("steps must run upwards and end by {MAX_STEP}, got {steps:?}")
        }
        let batch = self.next_ids.len();
        if token_count(&[batch, steps.len()]).is_none() {
            bail!("steps must make at most {MAX_TOKENS} tokens, got {steps:?} for {batch} rows")
        }
        let row = |&next: &i64| steps.clone().map(move |step| next + step as i64);
        let ids: Vec<i64> = self.next_ids.iter().flat_map(row).collect();
        Tensor::from_vec(ids.repeat(3), (3, batch, steps.len()), &Device::Cpu)
    }
}
