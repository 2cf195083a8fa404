//! One token's part of a tensor, as a slice of its storage.

use std::ops::Range;

use candle_core::{CpuStorage, DType, Storage, Tensor, WithDType};
use half::{bf16, f16};

use crate::HeadLayout;
use crate::ops::Table;
use crate::ops::cpu::tile::MAX_HEADS;
use crate::ops::cpu::vector::Element;

/// An element that can be found in a storage.
pub(super) trait Value: Element + WithDType {
    fn all(storage: &CpuStorage) -> Option<&[Self]>;
    fn all_mut(storage: &mut Storage) -> Option<&mut [Self]>;
}

macro_rules! values {
    ($($type:ty: $variant:ident),*) => {$(
        impl Value for $type {
            fn all(storage: &CpuStorage) -> Option<&[Self]> {
                let CpuStorage::$variant(all) = storage else { return None };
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

/// `count` slices of `len` adjacent elements, which begin `stride` apart and do not overlap.
#[derive(Clone, Copy)]
pub(super) struct Slices<'a> {
    pub tensor: &'a Tensor,
    offset: usize,
    pub count: usize,
    pub len: usize,
    pub stride: usize,
}

impl<'a> Slices<'a> {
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
            tensor,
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

    /// The cosines and the sines in `row` of a table. A joined table gives both as its two slices.
    #[inline(always)]
    pub fn of_angles(table: Table<'a>, row: usize, pairs: usize) -> Option<(Self, Option<Self>)> {
        let [cos, sin] = table.tensors();
        let ([rows, len, stride], [count, plane]) = match (table, cos.dims(), cos.stride()) {
            (Table::Joined(_), &[2, 1, rows, len], &[plane, _, stride, 1]) => {
                ([rows, len, stride], [2, plane])
            }
            (Table::Apart { .. }, &[1, rows, len] | &[rows, len], &[.., stride, 1])
                if (sin.dims(), sin.stride(), sin.dtype())
                    == (cos.dims(), cos.stride(), cos.dtype()) =>
            {
                ([rows, len, stride], [1, 0])
            }
            _ => return None,
        };
        if row >= rows || len != pairs {
            return None;
        }
        let row = |tensor| Self::new(tensor, row.checked_mul(stride)?, [count, pairs, plane]);
        match table {
            Table::Joined(_) => Some((row(cos)?, None)),
            Table::Apart { .. } => Some((row(cos)?, Some(row(sin)?))),
        }
    }

    #[inline(always)]
    fn range(&self) -> Option<Range<usize>> {
        let last = (self.count - 1).checked_mul(self.stride)?;
        Some(self.offset..self.offset.checked_add(last)?.checked_add(self.len)?)
    }

    /// The first element, if `storage` holds all of them in the tensor's dtype, which is `T` or f32.
    #[inline(always)]
    pub fn first_in<T: Value>(&self, storage: &CpuStorage) -> Option<*const u8> {
        let range = self.range()?;
        match self.tensor.dtype() {
            DType::F32 => Some(f32::all(storage)?.get(range)?.as_ptr().cast()),
            dtype if dtype == T::DTYPE => Some(T::all(storage)?.get(range)?.as_ptr().cast()),
            _ => None,
        }
    }

    /// The same for writing, where the tensor's dtype is `T`.
    #[inline(always)]
    pub fn first_in_mut<T: Value>(&self, storage: &mut Storage) -> Option<*mut T> {
        Some(T::all_mut(storage)?.get_mut(self.range()?)?.as_mut_ptr())
    }
}
