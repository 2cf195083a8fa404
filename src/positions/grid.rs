//! The size of an image or a video, in patches.

use std::fmt;

use candle_core::{Result, Tensor, bail};

use super::host::{self, MAX_TOKENS, token_count};

/// The size of an image or a video in patches, before any merging: one row of transformers'
/// `grid_thw`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grid {
    frames: usize,
    rows: usize,
    columns: usize,
}

impl Grid {
    /// A single frame of `rows` by `columns` patches.
    pub const fn image(rows: usize, columns: usize) -> Self {
        Self::video(1, rows, columns)
    }

    /// Several frames of `rows` by `columns` patches. Where a patch spans two pictures in time, as
    /// in Qwen2-VL, those two are one frame.
    pub const fn video(frames: usize, rows: usize, columns: usize) -> Self {
        Self {
            frames,
            rows,
            columns,
        }
    }

    /// Reads a processor's `image_grid_thw` or `video_grid_thw`, of shape `[grids, 3]`.
    pub fn from_thw(grid_thw: &Tensor) -> Result<Vec<Self>> {
        let grid = |[frames, rows, columns]: [usize; 3]| Ok(Self::video(frames, rows, columns));
        host::sizes(grid_thw, "grid_thw", "grids", grid)
    }

    /// The number of frames, which is 1 for an image.
    pub const fn frames(&self) -> usize {
        self.frames
    }

    /// The height in patches.
    pub const fn rows(&self) -> usize {
        self.rows
    }

    /// The width in patches.
    pub const fn columns(&self) -> usize {
        self.columns
    }

    /// The grid of `merge_size` by `merge_size` blocks. Every builder validates its grids here.
    pub(super) fn merged(self, merge_size: usize) -> Result<Self> {
        let Self {
            frames,
            rows,
            columns,
        } = self;
        if merge_size == 0 {
            bail!("spatial_merge_size must be at least 1, got 0")
        }
        if matches!(token_count(&[frames, rows, columns]), None | Some(0)) {
            bail!("a grid must have from 1 to {MAX_TOKENS} patches, got {self}")
        }
        if rows % merge_size != 0 || columns % merge_size != 0 {
            bail!(
                "a grid's rows and columns must be multiples of spatial_merge_size {merge_size}, \
                 got {self}"
            )
        }
        Ok(Self::video(frames, rows / merge_size, columns / merge_size))
    }

    /// The number of cells in a grid that has passed [`Self::merged`].
    pub(super) fn len(self) -> usize {
        self.frames * self.rows * self.columns
    }

    /// Every `[frame, row, column]`, in raster order.
    pub(super) fn cells(self) -> impl Iterator<Item = [usize; 3]> {
        (0..self.frames).flat_map(move |frame| {
            (0..self.rows)
                .flat_map(move |row| (0..self.columns).map(move |column| [frame, row, column]))
        })
    }
}

impl fmt::Display for Grid {
    /// Writes `[frames, rows, columns]`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}, {}, {}]", self.frames, self.rows, self.columns)
    }
}
