//! Reading the caller's tensors on the host, and the limits and allocation that the builders share.

use std::fmt::Display;
use std::ops::RangeInclusive;

use candle_core::{DType, Device, Result, Tensor, bail};

/// The most tokens in one call. Three axes of ids then take 1.5 GiB.
pub(crate) const MAX_TOKENS: usize = 1 << 26;

/// The most rows, packed samples or grids in one call. Each takes memory even if it has no tokens.
pub(super) const MAX_ROWS: usize = 1 << 20;

/// The entries that are copied out of a tensor at a time, so that the copy stays in the cache.
const PIECE: usize = 4096;

/// The product of `sizes`, or `None` if it is above [`MAX_TOKENS`].
pub(crate) fn token_count(sizes: &[usize]) -> Option<usize> {
    sizes
        .iter()
        .try_fold(1usize, |product, &size| product.checked_mul(size))
        .filter(|&count| count <= MAX_TOKENS)
}

/// An empty vector with room for `len` items. `Vec` itself aborts when memory runs out.
pub(super) fn with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    if items.try_reserve_exact(len).is_err() {
        let bytes = len.saturating_mul(size_of::<T>());
        bail!("out of memory: building position ids needs {bytes} more bytes")
    }
    Ok(items)
}

/// As `collect` for at most `len` items, but an error when memory runs out.
pub(super) fn collect<T>(len: usize, items: impl Iterator<Item = T>) -> Result<Vec<T>> {
    let mut all = with_capacity(len)?;
    all.extend(items);
    Ok(all)
}

pub(super) fn filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    collect(len, std::iter::repeat_n(value, len))
}

/// The sizes of a matrix that is within the limits. `name` and `shape` are for errors.
pub(super) fn matrix_dims(tensor: &Tensor, name: &str, shape: &str) -> Result<(usize, usize)> {
    let &[rows, columns] = tensor.dims() else {
        bail!("{name} must have shape {shape}, got {:?}", tensor.dims())
    };
    if token_count(&[rows, columns]).is_none() || rows > MAX_ROWS {
        bail!(
            "{name} must have at most {MAX_TOKENS} entries in at most {MAX_ROWS} rows, got shape \
             [{rows}, {columns}]"
        )
    }
    Ok((rows, columns))
}

/// Reads a tensor that has `N` sizes for each of its `items`, and makes something of each row.
pub(super) fn sizes<const N: usize, T>(
    tensor: &Tensor,
    name: &str,
    items: &str,
    make: impl Fn([usize; N]) -> Result<T>,
) -> Result<Vec<T>> {
    let shape = format!("[{items}, {N}]");
    let (rows, columns) = matrix_dims(tensor, name, &shape)?;
    if columns != N {
        bail!("{name} must have shape {shape}, got {:?}", tensor.dims())
    }
    let mut all = with_capacity(rows * N)?;
    read(tensor, name, 0..=MAX_TOKENS as i64, |_, piece| {
        all.extend(piece.iter().map(|&size| size as usize))
    })?;
    let mut made = with_capacity(rows)?;
    for &row in all.as_chunks().0 {
        made.push(make(row)?);
    }
    Ok(made)
}

/// Hands the whole numbers of a tensor of any dtype to `take`, in row-major order and a piece at a
/// time, each with the index of its first entry. No copy of the whole tensor is made, whatever its
/// strides.
pub(super) fn read(
    tensor: &Tensor,
    name: &str,
    allowed: RangeInclusive<i64>,
    mut take: impl FnMut(usize, &[i64]),
) -> Result<()> {
    if tensor.dims().contains(&0) {
        return Ok(());
    }
    let (min, max) = allowed.into_inner();
    let refuse = |mut index: usize, got: &dyn Display| {
        let mut place = tensor.dims().to_vec();
        for size in place.iter_mut().rev() {
            (*size, index) = (index % *size, index / *size);
        }
        bail!("{name} must hold whole numbers from {min} to {max}, got {got} at {place:?}")
    };
    let mut start = 0;
    for_each_piece(&tensor.to_device(&Device::Cpu)?, &mut |piece| {
        let numbers = if piece.dtype().is_int() {
            let numbers = piece.to_dtype(DType::I64)?.to_vec1::<i64>()?;
            if let Some(bad) = numbers.iter().position(|x| !(min..=max).contains(x)) {
                return refuse(start + bad, &numbers[bad]);
            }
            numbers
        } else {
            let numbers = floats(&piece)?;
            let is_bad = |&x: &f64| (x as i64).clamp(min, max) as f64 != x;
            if let Some(bad) = numbers.iter().position(is_bad) {
                return refuse(start + bad, &numbers[bad]);
            }
            numbers.into_iter().map(|x| x as i64).collect()
        };
        take(start, &numbers);
        start += numbers.len();
        Ok(())
    })
}

/// Cuts a tensor that is not empty into flat pieces of at most [`PIECE`] entries.
fn for_each_piece(tensor: &Tensor, take: &mut dyn FnMut(Tensor) -> Result<()>) -> Result<()> {
    let rows = tensor.dim(0)?;
    match PIECE / (tensor.elem_count() / rows) {
        0 => (0..rows)
            .try_for_each(|row| for_each_piece(&tensor.narrow(0, row, 1)?.squeeze(0)?, take)),
        step => (0..rows)
            .step_by(step)
            .try_for_each(|row| take(tensor.narrow(0, row, step.min(rows - row))?.flatten_all()?)),
    }
}

/// f64 holds each valid value exactly, and keeps fractions and NaN visible.
fn floats(piece: &Tensor) -> Result<Vec<f64>> {
    let piece = match piece.dtype() {
        // Candle's cast from this straight to f64 never returns.
        DType::F8E4M3 => &piece.to_dtype(DType::F32)?,
        _ => piece,
    };
    piece.to_dtype(DType::F64)?.to_vec1()
}
