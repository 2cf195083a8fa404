//! Ids for the patches of a vision tower.

use candle_core::{Device, Result, Tensor, WithDType, bail};

use super::windows::Windows;
use crate::positions::Grid;
use crate::positions::host::{MAX_TOKENS, token_count};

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
    grids: Vec<Grid>,
    merge_size: usize,
    first_id: u32,
    /// Into `[frame, row, column]`.
    first_axis: usize,
    frame_prefix: usize,
    suffix: usize,
}

impl Patches {
    /// Patches in raster order, with rows and columns counted from 0.
    pub fn new(grids: impl Into<Vec<Grid>>) -> Self {
        Self {
            grids: grids.into(),
            merge_size: 1,
            first_id: 0,
            first_axis: 1,
            frame_prefix: 0,
            suffix: 0,
        }
    }

    /// Orders each frame by square blocks of the config's `spatial_merge_size`, as Qwen2-VL does.
    pub fn with_merge_size(self, merge_size: usize) -> Self {
        Self { merge_size, ..self }
    }

    /// Counts rows and columns from `first_id`, which is 1 in Llama 4.
    pub fn with_first_id(self, first_id: u32) -> Self {
        Self { first_id, ..self }
    }

    /// Adds the frame, counted from 0, as a first axis: (time, row, column), as in MiniMax-M3-VL.
    pub fn with_time_axis(self) -> Self {
        Self {
            first_axis: 0,
            ..self
        }
    }

    /// Puts `tokens` unrotated tokens before **each frame**, such as DINOv3's class and register
    /// tokens. They get id 0, which is no rotation.
    pub fn with_frame_prefix(self, tokens: usize) -> Self {
        Self {
            frame_prefix: tokens,
            ..self
        }
    }

    /// Puts `tokens` unrotated tokens after the **last grid**, such as Llama 4's class token or
    /// SAM 2's object pointers. They get id 0, which is no rotation.
    pub fn with_suffix(self, tokens: usize) -> Self {
        Self {
            suffix: tokens,
            ..self
        }
    }

    /// The ids, as i64 `[axes, 1, tokens]`.
    pub fn ids(&self) -> Result<Tensor> {
        self.build(|axis, index, _| {
            let first = if axis == 0 { 0 } else { self.first_id };
            index as i64 + i64::from(first)
        })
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
        if self.first_id != 0 {
            bail!(
                "first_id must be 0 for patch centres, got {}",
                self.first_id
            )
        }
        self.build(|_, index, size| (2 * index + 1) as f32 / size as f32 - 1.)
    }

    /// The ids with each grid in a batch row of its own, as i64 `[axes, grids, tokens]`. Rows are
    /// filled up to `tokens` with id -1, as Gemma 4 does, and each has its own suffix.
    pub fn padded_ids(&self, tokens: usize) -> Result<Tensor> {
        let (axes, batch) = (3 - self.first_axis, self.grids.len());
        if token_count(&[batch.max(1), tokens]).is_none() {
            bail!("a padded batch must have at most {MAX_TOKENS} tokens, got {batch} x {tokens}")
        }
        let mut padded = vec![-1; axes * batch * tokens];
        for (row, &grid) in self.grids.iter().enumerate() {
            let alone = Self {
                grids: vec![grid],
                ..*self
            };
            let needed = alone.len()?;
            if needed > tokens {
                bail!("tokens must be at least {needed} to hold the grid {grid}, got {tokens}")
            }
            for (axis, ids) in alone
                .ids()?
                .squeeze(1)?
                .to_vec2::<i64>()?
                .iter()
                .enumerate()
            {
                padded[(axis * batch + row) * tokens..][..needed].copy_from_slice(ids);
            }
        }
        Tensor::from_vec(padded, (axes, batch, tokens), &Device::Cpu)
    }

    /// Regroups the patches into square attention windows, as Qwen2.5-VL does. Both sizes are in
    /// pixels, as in the config, and a window is rounded down to whole merged blocks.
    pub fn windows(&self, window_size: usize, patch_size: usize) -> Result<Windows> {
        if self.frame_prefix != 0 || self.suffix != 0 {
            bail!(
                "windows hold only patches, got a frame prefix of {} and a suffix of {} tokens",
                self.frame_prefix,
                self.suffix
            )
        }
        let merge_size = self.merge_size;
        let block_size = merge_size.saturating_mul(patch_size);
        if block_size == 0 || window_size < block_size {
            bail!(
                "window_size must hold at least one block of spatial_merge_size {merge_size} x \
                 patch_size {patch_size} pixels, and none may be 0, got {window_size}"
            )
        }
        Windows::new(
            &self.ids()?,
            &self.grids,
            merge_size,
            window_size / block_size,
        )
    }

    /// Validates the grids and counts the tokens.
    fn len(&self) -> Result<usize> {
        let mut tokens = self.suffix as u128;
        for grid in &self.grids {
            grid.merged(self.merge_size)?;
            tokens += grid.len() as u128 + grid.frames() as u128 * self.frame_prefix as u128;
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
    fn build<T: WithDType>(&self, id: impl Fn(usize, usize, usize) -> T) -> Result<Tensor> {
        let (axes, tokens) = (3 - self.first_axis, self.len()?);
        let merge = self.merge_size;
        let mut ids = vec![T::zero(); axes * tokens];
        let mut token = 0;
        for grid in &self.grids {
            let sizes = [grid.frames(), grid.rows(), grid.columns()];
            for [frame, block_row, block_column] in grid.merged(merge)?.cells() {
                if block_row == 0 && block_column == 0 {
                    token += self.frame_prefix;
                }
                for [_, row, column] in Grid::image(merge, merge).cells() {
                    let patch = [
                        frame,
                        block_row * merge + row,
                        block_column * merge + column,
                    ];
                    for (plane, axis) in (self.first_axis..3).enumerate() {
                        ids[plane * tokens + token] = id(axis, patch[axis], sizes[axis]);
                    }
                    token += 1;
                }
            }
        }
        Tensor::from_vec(ids, (axes, 1, tokens), &Device::Cpu)
    }
}
