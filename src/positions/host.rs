//! Reading the caller's tensors on the host, and the size limit that every builder shares.

use candle_core::{DType, Device, Result, Tensor, bail};

/// The most tokens in one call. Three axes of ids then take 1.5 GiB.
pub(super) const MAX_TOKENS: usize = 1 << 26;

/// The product of `sizes`, or `None` if it is above [`MAX_TOKENS`].
pub(super) fn token_count(sizes: &[usize]) -> Option<usize> {
    sizes
        .iter()
        .try_fold(1usize, |product, &size| product.checked_mul(size))
        .filter(|&count| count <= MAX_TOKENS)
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
        // f64 holds every valid value exactly, and keeps fractions and NaN visible.
        let numbers = tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64)?;
        let numbers = numbers.flatten_all()?.to_vec1::<f64>()?;
        let whole = |(index, number): (usize, f64)| match number as u32 {
            value if f64::from(value) == number && value <= max => Ok(value),
            _ => bail!(
                "{name} must hold whole numbers from 0 to {max}, got {number} at [{}, {}]",
                index / columns,
                index % columns
            ),
        };
        Ok(Self {
            rows,
            columns,
            values: numbers
                .into_iter()
                .enumerate()
                .map(whole)
                .collect::<Result<_>>()?,
        })
    }

    /// Reads a `[batch, tokens]` tensor.
    pub fn per_token(tensor: &Tensor, name: &str, max: u32) -> Result<Self> {
        Self::read(tensor, name, "[batch, tokens]", max)
    }

    pub fn row(&self, row: usize) -> &[u32] {
        &self.values[row * self.columns..][..self.columns]
    }
}
