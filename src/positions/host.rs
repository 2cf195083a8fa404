//! Reading the caller's tensors on the host, and the size limit that every builder shares.

use std::fmt::Display;

use candle_core::{DType, Device, Result, Tensor, bail};

/// The most tokens in one call. Three axes of ids then take 1.5 GiB.
pub(crate) const MAX_TOKENS: usize = 1 << 26;

/// The entries that are copied out of a tensor at a time, so that the copy stays in the cache.
const PIECE: usize = 4096;

/// The product of `sizes`, or `None` if it is above [`MAX_TOKENS`].
pub(crate) fn token_count(sizes: &[usize]) -> Option<usize> {
    sizes
        .iter()
        .try_fold(1usize, |product, &size| product.checked_mul(size))
        .filter(|&count| count <= MAX_TOKENS)
}

/// Every value of a tensor. f64 holds each valid one exactly, and keeps fractions and NaN visible.
pub(super) fn numbers(tensor: &Tensor) -> Result<Vec<f64>> {
    let flat = tensor.to_device(&Device::Cpu)?.flatten_all()?;
    let flat = match flat.dtype() {
        // Candle's cast from this straight to f64 never returns.
        DType::F8E4M3 => flat.to_dtype(DType::F32)?,
        _ => flat,
    };
    flat.to_dtype(DType::F64)?.to_vec1()
}

/// A two-dimensional tensor of whole numbers, in row-major order.
pub(super) struct Matrix {
    pub rows: usize,
    pub columns: usize,
    pub values: Vec<u32>,
}

impl Matrix {
    /// Reads a tensor of any dtype whose values are in `0..=max`. `name` and `shape` are for errors.
    pub fn read(tensor: &Tensor, name: &str, shape: &str, max: u32) -> Result<Self> {
        let &[rows, columns] = tensor.dims() else {
            bail!("{name} must have shape {shape}, got {:?}", tensor.dims())
        };
        // Empty rows count too, since each gets an entry in some results.
        if token_count(&[rows.max(1), columns.max(1)]).is_none() {
            bail!("{name} must have at most {MAX_TOKENS} entries, got shape [{rows}, {columns}]")
        }
        let refuse = |index: usize, got: &dyn Display| {
            let (row, column) = (index / columns, index % columns);
            bail!("{name} must hold whole numbers from 0 to {max}, got {got} at [{row}, {column}]")
        };
        let flat = tensor.to_device(&Device::Cpu)?.flatten_all()?;
        let mut values = Vec::with_capacity(rows * columns);
        for start in (0..rows * columns).step_by(PIECE) {
            let piece = flat.narrow(0, start, PIECE.min(rows * columns - start))?;
            if piece.dtype().is_int() {
                let numbers = piece.to_dtype(DType::I64)?.to_vec1::<i64>()?;
                if let Some(bad) = numbers.iter().position(|&x| x as u64 > u64::from(max)) {
                    return refuse(start + bad, &numbers[bad]);
                }
                values.extend(numbers.iter().map(|&x| x as u32));
            } else {
                let numbers = numbers(&piece)?;
                let is_bad = |&x: &f64| f64::from((x as u32).min(max)) != x;
                if let Some(bad) = numbers.iter().position(is_bad) {
                    return refuse(start + bad, &numbers[bad]);
                }
                values.extend(numbers.iter().map(|&x| x as u32));
            }
        }
        Ok(Self {
            rows,
            columns,
            values,
        })
    }

    /// Reads a tensor that has `columns` numbers for each of its `items`.
    pub fn list(tensor: &Tensor, name: &str, items: &str, columns: usize) -> Result<Self> {
        let shape = format!("[{items}, {columns}]");
        if tensor.dims().last() != Some(&columns) {
            bail!("{name} must have shape {shape}, got {:?}", tensor.dims())
        }
        Self::read(tensor, name, &shape, MAX_TOKENS as u32)
    }

    /// Reads a `[batch, tokens]` tensor.
    pub fn per_token(tensor: &Tensor, name: &str, max: u32) -> Result<Self> {
        Self::read(tensor, name, "[batch, tokens]", max)
    }

    pub fn row(&self, row: usize) -> &[u32] {
        &self.values[row * self.columns..][..self.columns]
    }
}
