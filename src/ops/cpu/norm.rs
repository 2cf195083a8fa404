//! The parts of an RMS norm: its weights, and the factor of each head.

use super::tile::{Extent, Heads};
use super::vector::{Element, Float, Kernel, Vector, widen};
use crate::ops::plan::{Format, NormPlan};

/// Every level keeps two sets of this many partial sums, so that all give the same bits.
const PARTIAL_SUMS: usize = 16;

/// Writes what each channel is scaled by, in the type of the arithmetic.
///
/// To run it, `storage` must hold the norm's weight, and `to` be valid for its `len` elements.
pub(super) struct WidenWeights<'a, T: Element> {
    pub norm: &'a NormPlan,
    pub len: usize,
    pub storage: *const u8,
    pub to: *mut T::Float,
}

impl<T: Element> Kernel for WidenWeights<'_, T> {
    #[inline(always)]
    unsafe fn run<V: Vector<Float = f32>>(self) {
        let Self { norm, len, to, .. } = self;
        let stride = norm.weight_stride;
        // SAFETY: `storage` holds `len` weights from that offset on, in f32 or else in `T`. All of `to`
        // is written before it becomes a slice.
        unsafe {
            if norm.weight_is_f32 {
                let from = self.storage.cast::<f32>().add(norm.weight_offset);
                for c in 0..len {
                    to.add(c).write(from.add(c * stride).read().into());
                }
            } else {
                let from = self.storage.cast::<T>().add(norm.weight_offset);
                widen::<T, T::Lanes<V>>(from, stride, to, len);
            }
            // Adding -0 changes nothing, not even a zero's sign.
            let offset = T::Float::from(if norm.adds_one { 1.0 } else { -0.0 });
            for weight in std::slice::from_raw_parts_mut(to, len) {
                *weight = (*weight + offset).without_payload();
            }
        }
    }
}

/// Writes each token's factor for a norm across heads.
///
/// To run it, `src` must be valid for `extent`, with channels that are `step` apart, and `to` for a
/// value for each token.
pub(super) struct TokenFactors<T: Element> {
    pub extent: Extent,
    pub src: Heads<T>,
    pub step: usize,
    pub eps: T::Float,
    pub to: *mut T::Float,
}

impl<T: Element> Kernel for TokenFactors<T> {
    #[inline(always)]
    unsafe fn run<V: Vector<Float = f32>>(self) {
        let Extent {
            heads,
            tokens,
            head_dim,
        } = self.extent;
        let len = Float::nearest((heads * head_dim) as f64);
        for token in 0..tokens {
            let mut sum = T::Float::from(0.0);
            for head in 0..heads {
                let first = self.src.at(token, head);
                // SAFETY: `first` is a head of `extent`, so its `head_dim` channels can be read.
                sum = sum
                    + unsafe {
                        match self.step {
                            1 => sum_of_squares::<T, T::Lanes<V>>(first, head_dim),
                            step => add_squares(0.0.into(), first, step, head_dim),
                        }
                    };
            }
            // SAFETY: `to` has room for each token.
            unsafe { self.to.add(token).write(factor(sum, len, self.eps)) }
        }
    }
}

/// # Safety
///
/// `first` must be valid for `len` elements that are `step` apart.
#[inline(always)]
unsafe fn add_squares<T: Element>(
    mut sum: T::Float,
    first: *const T,
    step: usize,
    len: usize,
) -> T::Float {
    for channel in 0..len {
        // SAFETY: it is one of those elements.
        let x = unsafe { first.add(channel * step).read() }.widen();
        sum = x.mul_add(x, sum);
    }
    sum
}

/// # Safety
///
/// The CPU must support `V`, and `head` be valid for `head_dim` elements.
#[inline(always)]
pub(super) unsafe fn sum_of_squares<T: Element, V: Vector<Float = T::Float>>(
    head: *const T,
    head_dim: usize,
) -> T::Float {
    let vectors = PARTIAL_SUMS / V::LANES;
    let mut channel = 0;
    debug_assert!(PARTIAL_SUMS.is_multiple_of(V::LANES));
    // SAFETY: the CPU supports `V`. Each round reads `2 * PARTIAL_SUMS` channels below `head_dim`,
    // and `add_squares` reads those that are left.
    unsafe {
        let mut sums = [[V::splat(0.0.into()); 2]; PARTIAL_SUMS];
        while channel + 2 * PARTIAL_SUMS <= head_dim {
            let first = head.add(channel);
            for (i, sums) in sums[..vectors].iter_mut().enumerate() {
                let [a, b] = match T::FORMAT {
                    Format::BF16 => V::load_packed(first.add(2 * i * V::LANES)),
                    Format::F32 | Format::F16 | Format::F64 => [
                        V::load(first.add(i * V::LANES)),
                        V::load(first.add(i * V::LANES + PARTIAL_SUMS)),
                    ],
                };
                *sums = [a.mul_add(a, sums[0]), b.mul_add(b, sums[1])];
            }
            channel += 2 * PARTIAL_SUMS;
        }
        for [a, b] in &mut sums[..vectors] {
            *a = a.add(*b);
        }
        for log in (0..vectors.ilog2()).rev() {
            for i in 0..1 << log {
                sums[i][0] = sums[i][0].add(sums[i + (1 << log)][0]);
            }
        }
        add_squares(sums[0][0].sum(), head.add(channel), 1, head_dim - channel)
    }
}

/// What a head with this sum of squares is multiplied by.
#[inline(always)]
pub(super) fn factor<F: Float>(sum: F, head_dim: F, eps: F) -> F {
    F::from(1.0) / (sum / head_dim + eps).sqrt()
}
