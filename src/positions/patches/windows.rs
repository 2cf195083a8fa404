//! The order of patches under window attention.

use candle_core::{Device, Result, Tensor, bail};

use crate::positions::{Grid, host};

/// Patches regrouped so that each attention window is one run of tokens, from
/// [`Patches::windows`](crate::positions::Patches::windows).
///
/// Merged blocks move as a whole. Windows at the right and bottom edges may be smaller, and none
/// spans two frames.
///
/// ```
/// use candle_rope::positions::{Grid, Patches};
///
/// // 2 x 3 blocks in windows of 2 x 2 blocks:   0 1 | 2
/// //                                            3 4 | 5
/// let windows = Patches::new([Grid::image(4, 6)]).with_merge_size(2).windows(56, 14)?;
/// assert_eq!(windows.block_order().to_vec1::<u32>()?, [0, 1, 3, 4, 2, 5]);
/// assert_eq!(windows.boundaries(), [0, 16, 24]);
/// assert_eq!(windows.ids().dims(), [2, 1, 24]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Windows {
    ids: Tensor,
    block_order: Tensor,
    inverse_block_order: Tensor,
    boundaries: Vec<usize>,
}

/// The windows of a grid of merged blocks, each as the `[frame, row, column]` of its blocks.
pub(super) fn blocks_by_window(
    blocks: Grid,
    side: usize,
) -> impl Iterator<Item = impl Iterator<Item = [usize; 3]>> {
    let (rows, columns) = (blocks.rows(), blocks.columns());
    windows_of(blocks, side)
        .cells()
        .map(move |[frame, down, across]| {
            let (top, left) = (down * side, across * side);
            let window = Grid::image(side.min(rows - top), side.min(columns - left));
            (window.cells()).map(move |[_, row, column]| [frame, top + row, left + column])
        })
}

fn windows_of(blocks: Grid, side: usize) -> Grid {
    let (rows, columns) = (blocks.rows(), blocks.columns());
    Grid::video(blocks.frames(), rows.div_ceil(side), columns.div_ceil(side))
}

impl Windows {
    /// `ids` are those of `grids` in window order, and `side` is a window's width in blocks.
    pub(super) fn new(ids: Tensor, grids: &[Grid], merge_size: usize, side: usize) -> Result<Self> {
        let (mut block_count, mut window_count) = (0, 0);
        for grid in grids {
            let blocks = grid.merged(merge_size)?;
            block_count += blocks.len();
            window_count += windows_of(blocks, side).len();
        }
        let mut order = host::with_capacity(block_count)?;
        let mut boundaries = host::with_capacity(window_count + 1)?;
        boundaries.push(0);
        for grid in grids {
            let (blocks, first) = (grid.merged(merge_size)?, order.len());
            let index = |[frame, row, column]: [usize; 3]| {
                (first + (frame * blocks.rows() + row) * blocks.columns() + column) as u32
            };
            for window in blocks_by_window(blocks, side) {
                order.extend(window.map(index));
                boundaries.push(order.len() * merge_size * merge_size);
            }
        }

        let mut inverse = host::filled(0, block_count)?;
        for (place, &block) in order.iter().enumerate() {
            inverse[block as usize] = place as u32;
        }
        Ok(Self {
            ids,
            block_order: Tensor::from_vec(order, block_count, &Device::Cpu)?,
            inverse_block_order: Tensor::from_vec(inverse, block_count, &Device::Cpu)?,
            boundaries,
        })
    }

    /// The ids, **already in window order**, as i64 `[axes, 1, patches]`.
    pub fn ids(&self) -> &Tensor {
        &self.ids
    }

    /// The u32 indices that put merged blocks in window order: transformers' `window_index`.
    pub fn block_order(&self) -> &Tensor {
        &self.block_order
    }

    /// The u32 indices that put the tower's merged output back in its first order.
    pub fn inverse_block_order(&self) -> &Tensor {
        &self.inverse_block_order
    }

    /// The patch at which each window starts, and then the total: transformers'
    /// `cu_window_seqlens`.
    pub fn boundaries(&self) -> &[usize] {
        &self.boundaries
    }

    /// Puts hidden states of shape `[patches, ..]` in window order.
    pub fn arrange(&self, hidden_states: &Tensor) -> Result<Tensor> {
        self.reorder(hidden_states, &self.block_order)
    }

    /// Undoes [`arrange`](Self::arrange), on `[patches, ..]` or on the merged `[blocks, ..]`.
    pub fn restore(&self, hidden_states: &Tensor) -> Result<Tensor> {
        self.reorder(hidden_states, &self.inverse_block_order)
    }

    fn reorder(&self, x: &Tensor, order: &Tensor) -> Result<Tensor> {
        let (blocks, patches) = (order.dim(0)?, self.ids.dim(2)?);
        if !matches!(x.dims(), &[rows, ..] if rows == patches || rows == blocks) {
            bail!(
                "hidden states must have a row for each of the {patches} patches or of the \
                 {blocks} merged blocks, got {:?}",
                x.dims()
            )
        }
        if blocks == 0 {
            return Ok(x.clone());
        }
        let by_block = x.reshape((blocks, ()))?;
        let moved = by_block.index_select(&order.to_device(x.device())?, 0)?;
        moved.reshape(x.shape())
    }
}
