//! One token's part of a tensor, as a slice of its storage.

use std::ops::Range;

use candle_core::{CpuStorage, DType, Storage, Tensor, WithDType};
use half::{bf16, f16};
use parking_lot::RwLock;

use crate::HeadLayout;
use crate::ops::Table;
use crate::ops::cpu::tile::MAX_HEADS;
use crate::ops::cpu::vector::Element;
use crate::ops::lock::lock_of;

/// An element that can be found in a storage.
pub(super) trait Value: Element + WithDType {
    fn all(storage: &Storage) -> Option<&[Self]>;
    fn all_mut(storage: &mut Storage) -> Option<&mut [Self]>;
}

macro_rules! values {
    ($($type:ty: $variant:ident),*) => {$(
        impl Value for $type {
            fn all(storage: &Storage) -> Option<&[Self]> {
                let Storage::Cpu(CpuStorage::$variant(all)) = storage else { return None };
                Some(all)
            }

            fn all_mut(storage: &mut Storage) -> Option<&mut [Self]> {
                let Storage::Cpu(CpuStorage::$variant(all)) = storage else { return None };
                Some(all)
            }
        }
    )*};
}

values!(f32: F32, bf16: BF16, f16: F16, f64: F64);

/// `count` rows of `len` adjacent elements, which begin `stride` apart and do not overlap.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub lock: &'a RwLock<Storage>,
    pub dtype: DType,
    offset: usize,
    pub count: usize,
    pub len: usize,
    pub stride: usize,
}

impl<'a> Rows<'a> {
    /// They begin `skipped` elements into `tensor`, which must be untracked and on the CPU.
    #[inline]
    pub fn new(
        tensor: &'a Tensor,
        skipped: usize,
        [count, len, stride]: [usize; 3],
    ) -> Option<Self> {
        let is_plain = tensor.device().is_cpu() && !tensor.track_op();
        let are_apart = count == 1 || stride >= len;
        if !(is_plain && are_apart && len > 0 && (1..=MAX_HEADS).contains(&count)) {
            return None;
        }
        Some(Self {
            lock: lock_of(tensor),
            dtype: tensor.dtype(),
            offset: tensor.layout().start_offset().checked_add(skipped)?,
            count,
            len,
            stride,
        })
    }

    /// The heads of token `place` of a cache, or else of the only token of `tensor`.
    #[inline]
    pub fn of_heads(
        tensor: &'a Tensor,
        flat_heads: Option<usize>,
        layout: HeadLayout,
        place: Option<usize>,
    ) -> Option<Self> {
        use HeadLayout::{HeadsFirst, TokensFirst};
        let (tokens, token, heads) = match (flat_heads, layout, tensor.dims(), tensor.stride()) {
            (Some(count @ 1..), _, &[1, 1, width] | &[1, width], &[.., 1])
                if width % count == 0 =>
            {
                (1, 0, [count, width / count, width / count])
            }
            (None, HeadsFirst, &[1, count, tokens, len], &[_, head, token, 1])
            | (
                None,
                TokensFirst,
                &[1, tokens, count, len] | &[tokens, count, len],
                &[.., token, head, 1],
            ) => (tokens, token, [count, len, head]),
            _ => return None,
        };
        match place {
            Some(place) if place < tokens => Self::new(tensor, place.checked_mul(token)?, heads),
            None if tokens == 1 => Self::new(tensor, 0, heads),
            _ => None,
        }
    }

    /// The cosines and the sines in `row` of a table.
    #[inline(always)]
    pub fn of_angles(table: Table<'a>, row: usize, pairs: usize) -> Option<(Self, Self)> {
        let [cos, sin] = table.tensors();
        let (rows, len, plane, stride) = match (table, cos.dims(), cos.stride()) {
            (Table::Joined(_), &[2, 1, rows, len], &[plane, _, stride, 1]) => {
                (rows, len, plane, stride)
            }
            (Table::Apart { .. }, &[1, rows, len] | &[rows, len], &[.., stride, 1])
                if (sin.dims(), sin.stride()) == (cos.dims(), cos.stride()) =>
            {
                (rows, len, 0, stride)
            }
            _ => return None,
        };
        if row >= rows || len != pairs {
            return None;
        }
        let row = |tensor| Self::new(tensor, row.checked_mul(stride)?, [1, pairs, 0]);
        let cos = row(cos)?;
        match table {
            Table::Joined(_) => Some((
                cos,
                Self {
                    offset: cos.offset.checked_add(plane)?,
                    ..cos
                },
            )),
            Table::Apart { .. } => Some((cos, row(sin)?)),
        }
    }

    #[inline(always)]
    fn range(&self) -> Option<Range<usize>> {
        let last = (self.count - 1).checked_mul(self.stride)?;
        Some(self.offset..self.offset.checked_add(last)?.checked_add(self.len)?)
    }

    #[inline(always)]
    pub fn in_storage<'s, T: Value>(&self, storage: &'s Storage) -> Option<&'s [T]> {
        T::all(storage)
            .filter(|_| self.dtype == T::DTYPE)?
            .get(self.range()?)
    }

    #[inline(always)]
    pub fn in_storage_mut<'s, T: Value>(&self, storage: &'s mut Storage) -> Option<&'s mut [T]> {
        T::all_mut(storage)
            .filter(|_| self.dtype == T::DTYPE)?
            .get_mut(self.range()?)
    }
}
