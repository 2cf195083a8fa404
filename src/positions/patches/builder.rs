//! Ids for the patches of a vision tower.

use std::ops::Range;

use candle_core::{Device, Result, Tensor, WithDType, bail};

use super::windows::{self, Windows};
use crate::models::numbering::recipe::PatchRecipe;
use crate::positions::Grid;
use crate::positions::host::{self, MAX_TOKENS, token_count};

/// A window that holds any frame whole.
const ONE_WINDOW: usize = usize::MAX;

/// Builds the ids of one or more patch grids, for axial RoPE.
///
/// This is for a tower that the crate does not know. For the others,
/// [`Numbering::patches`](crate::positions::Numbering::patches) takes the order and its numbers from the file.
///
/// The grids are packed one after another, and ids restart in each frame. The axes are always
/// (row, column), even for a model that keeps (x, y): its config decides which pairs follow which.
///
/// ```
/// use candle_rope::positions::{Grid, Patches};
///
/// // Qwen2-VL orders patches so that each 2 x 2 block is together:   0 1 4 5
/// //                                                                 2 3 6 7
/// let ids = Patches::new([Grid::image(2, 4)]).with_merge_size(2).ids()?;
/// assert_eq!(
///     ids.squeeze(1)?.to_vec2::<i64>()?,
///     [[0, 0, 1, 1, 0, 0, 1, 1], [0, 1, 0, 1, 2, 3, 2, 3]],
/// );
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// # SAM 2 memory attention
///
/// The queries lie on one frame's grid. The keys repeat that grid for each remembered frame, and end
/// with object pointers that are not rotated.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_rope::positions::{Grid, Patches};
/// use candle_rope::{RopeConfig, RotaryEmbedding};
///
/// # let (frames, rows, columns, pointers) = (3, 4, 6, 8);
/// # let q = Tensor::randn(0f32, 1., (1, 1, 24, 256), &Device::Cpu)?;
/// # let pointer_keys = Tensor::randn(0f32, 1., (1, 1, pointers, 256), &Device::Cpu)?;
/// # let k = Tensor::cat(&[&q, &q, &q, &pointer_keys], 2)?;
/// let config = RopeConfig::from_json(r#"{"model_type": "sam2_video"}"#)?;
/// let rope = RotaryEmbedding::new(&config, &Device::Cpu)?;
///
/// let query_ids = Patches::new([Grid::image(rows, columns)]).ids()?;
/// let key_ids = Patches::new([Grid::video(frames, rows, columns)]).with_suffix(pointers).ids()?;
/// let q = rope.at(&query_ids)?.apply_one(&q)?;
/// let k = rope.at(&key_ids)?.apply_one(&k)?;
/// # let expected = Tensor::cat(&[&q, &q, &q, &pointer_keys], 2)?;
/// # assert_eq!((k - expected)?.abs()?.max_all()?.to_scalar::<f32>()?, 0.);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Patches {
    pub(super) grids: Vec<Grid>,
    pub(super) recipe: PatchRecipe,
}

impl Patches {
    /// Patches in raster order, with rows and columns counted from 0.
    pub fn new(grids: impl Into<Vec<Grid>>) -> Self {
        Self {
            grids: grids.into(),
            recipe: PatchRecipe::RASTER,
        }
    }

    /// Orders each frame by square blocks of the config's `spatial_merge_size`, as Qwen2-VL does.
    pub fn with_merge_size(mut self, merge_size: usize) -> Self {
        self.recipe.merge_size = merge_size;
        self
    }

    /// Counts rows and columns from `first_id`, which is 1 in Llama 4.
    pub fn with_first_id(mut self, first_id: u32) -> Self {
        self.recipe.first_id = first_id;
        self
    }

    /// Adds the frame, counted from 0, as a first axis: (time, row, column), as in MiniMax-M3-VL.
    pub fn with_time_axis(mut self) -> Self {
        self.recipe.has_time = true;
        self
    }

    /// Puts `tokens` unrotated tokens before **each frame**, such as DINOv3's class and register
    /// tokens. They get id 0, which is no rotation.
    pub fn with_frame_prefix(mut self, tokens: usize) -> Self {
        self.recipe.prefix = tokens;
        self
    }

    /// Puts `tokens` unrotated tokens after the **last grid**, such as Llama 4's class token or
    /// SAM 2's object pointers. They get id 0, which is no rotation.
    pub fn with_suffix(mut self, tokens: usize) -> Self {
        self.recipe.suffix = tokens;
        self
    }

    /// The ids, as i64 `[axes, 1, tokens]`.
    pub fn ids(&self) -> Result<Tensor> {
        self.in_one_row(ONE_WINDOW, |axis, index, _| self.id(axis, index))
    }

    /// The centre of each patch with the image spanning -1 to 1, as f32 `[axes, 1, tokens]`. These
    /// are DINOv3's ids.
    ///
    /// ```
    /// use candle_rope::positions::{Grid, Patches};
    ///
    /// let ids = Patches::new([Grid::image(1, 2)]).with_frame_prefix(1).centres()?;
    /// assert_eq!(ids.squeeze(1)?.to_vec2::<f32>()?, [[0., 0., 0.], [0., -0.5, 0.5]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn centres(&self) -> Result<Tensor> {
        if let first_id @ 1.. = self.recipe.first_id {
            bail!("first_id must be 0 for patch centres, got {first_id}")
        }
        let centre = |_, index, size| (2 * index + 1) as f32 / size as f32 - 1.;
        self.in_one_row(ONE_WINDOW, centre)
    }

    /// The ids with each grid in a batch row of its own, as i64 `[axes, grids, tokens]`. Rows are
    /// filled up to `tokens` with id -1, as Gemma 4 does, and each has its own suffix.
    pub fn padded_ids(&self, tokens: usize) -> Result<Tensor> {
        let (axes, batch) = (self.axes().len(), self.grids.len());
        if token_count(&[batch.max(1), tokens]).is_none() {
            bail!("a padded batch must have at most {MAX_TOKENS} tokens, got {batch} x {tokens}")
        }
        let mut padded = host::filled(-1, axes * batch * tokens)?;
        for (row, &grid) in self.grids.iter().enumerate() {
            let needed = self.len(&[grid])?;
            if needed > tokens {
                bail!("tokens must be at least {needed} to hold the grid {grid}, got {tokens}")
            }
            for (plane, axis) in self.axes().enumerate() {
                let ids = &mut padded[(plane * batch + row) * tokens..][..needed];
                ids.fill(0);
                self.write(&[grid], ONE_WINDOW, axis, ids, |index, _| {
                    self.id(axis, index)
                })?;
            }
        }
        Tensor::from_vec(padded, (axes, batch, tokens), &Device::Cpu)
    }

    /// Regroups the patches into square attention windows, as Qwen2.5-VL does. Both sizes are in
    /// pixels, as in the config, and a window is rounded down to whole merged blocks.
    pub fn windows(&self, window_size: usize, patch_size: usize) -> Result<Windows> {
        let PatchRecipe {
            merge_size,
            prefix,
            suffix,
            ..
        } = self.recipe;
        if prefix != 0 || suffix != 0 {
            bail!(
                "windows hold only patches, got a frame prefix of {prefix} and a suffix of {suffix} \
                 tokens"
            )
        }
        let block_size = merge_size.saturating_mul(patch_size);
        if block_size == 0 || window_size < block_size {
            bail!(
                "window_size must hold at least one block of spatial_merge_size {merge_size} x \
                 patch_size {patch_size} pixels, and none may be 0, got {window_size}"
            )
        }
        self.in_windows(window_size / block_size)
    }

    /// `side` is a window's width in merged blocks.
    pub(super) fn in_windows(&self, side: usize) -> Result<Windows> {
        let ids = self.in_one_row(side, |axis, index, _| self.id(axis, index))?;
        Windows::new(ids, &self.grids, self.recipe.merge_size, side)
    }

    /// The axes that have ids, as indices into `[frame, row, column]`.
    fn axes(&self) -> Range<usize> {
        usize::from(!self.recipe.has_time)..3
    }

    fn id(&self, axis: usize, index: usize) -> i64 {
        let first = if axis == 0 { 0 } else { self.recipe.first_id };
        index as i64 + i64::from(first)
    }

    /// Validates the grids, and counts their tokens with the prefixes and the suffix.
    fn len(&self, grids: &[Grid]) -> Result<usize> {
        let mut tokens = self.recipe.suffix as u128;
        for grid in grids {
            grid.merged(self.recipe.merge_size)?;
            tokens += grid.len() as u128 + grid.frames() as u128 * self.recipe.prefix as u128;
        }
        if tokens > MAX_TOKENS as u128 {
            bail!(
                "the grids with their prefixes and suffix must have at most {MAX_TOKENS} tokens, \
                 got {tokens}"
            )
        }
        Ok(tokens as usize)
    }

    /// Lays out `id(axis, index along it, its size)` for every patch, and 0 for other tokens.
    fn in_one_row<T: WithDType>(
        &self,
        window: usize,
        id: impl Fn(usize, usize, usize) -> T,
    ) -> Result<Tensor> {
        let (axes, tokens) = (self.axes().len(), self.len(&self.grids)?);
        let mut ids = host::filled(T::zero(), axes * tokens)?;
        for (axis, ids) in self.axes().zip(ids.chunks_mut(tokens.max(1))) {
            self.write(&self.grids, window, axis, ids, |index, size| {
                id(axis, index, size)
            })?;
        }
        Tensor::from_vec(ids, (axes, 1, tokens), &Device::Cpu)
    }

    /// Writes one axis of the patches' ids, in windows that are `window` blocks wide.
    fn write<T>(
        &self,
        grids: &[Grid],
        window: usize,
        axis: usize,
        ids: &mut [T],
        id: impl Fn(usize, usize) -> T,
    ) -> Result<()> {
        let (merge, mut token) = (self.recipe.merge_size, 0);
        for grid in grids {
            let size = [grid.frames(), grid.rows(), grid.columns()][axis];
            let blocks = windows::blocks_by_window(grid.merged(merge)?, window).flatten();
            blocks.for_each(|[frame, top, left]| {
                if top == 0 && left == 0 {
                    token += self.recipe.prefix;
                }
                for row in top * merge..(top + 1) * merge {
                    for column in left * merge..(left + 1) * merge {
                        ids[token] = id([frame, row, column][axis], size);
                        token += 1;
                    }
                }
            });
        }
        Ok(())
    }
}
