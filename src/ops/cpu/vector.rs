//! The few vector operations that a rotation needs, and their one-lane definition.

use std::ops::{Mul, Neg};

use candle_core::DType;
use half::{bf16, f16};

use crate::ops::plan::Plan;

/// A type that arithmetic is done in.
pub(super) trait Float:
    Element<Float = Self> + Mul<Output = Self> + Neg<Output = Self>
{
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    fn scales(plan: &Plan) -> [Self; 2];
}

/// A type that tensors are stored in.
pub(super) trait Element: Copy {
    const DTYPE: DType;
    type Float: Float;
    /// The vector for this type on a CPU whose f32 vector is `V`.
    type Lanes<V: Vector<Float = f32>>: Vector<Float = Self::Float>;

    fn widen(self) -> Self::Float;
    /// Rounds to nearest, ties to even.
    fn narrow(value: Self::Float) -> Self;
}

macro_rules! element {
    ($type:ty, $dtype:ident, $float:ty, $lanes:ty, $narrow:expr) => {
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
            type Float = $float;
            type Lanes<V: Vector<Float = f32>> = $lanes;

            #[inline(always)]
            fn widen(self) -> $float {
                self.into()
            }

            #[inline(always)]
            fn narrow(value: $float) -> Self {
                $narrow(value)
            }
        }
    };
}

element!(f32, F32, f32, V, f32::from);
element!(bf16, BF16, f32, V, bf16::from_f32);
element!(f16, F16, f32, V, f16::from_f32);
element!(f64, F64, f64, Scalar<f64>, f64::from);

macro_rules! float {
    ($type:ty, $scales:ident) => {
        impl Float for $type {
            #[inline(always)]
            fn mul_add(self, factor: Self, addend: Self) -> Self {
                <$type>::mul_add(self, factor, addend)
            }

            #[inline(always)]
            fn scales(plan: &Plan) -> [Self; 2] {
                plan.$scales
            }
        }
    };
}

float!(f32, scale_f32);
float!(f64, scale_f64);

/// `LANES` floats. Every implementation gives the bits that [`Scalar`] gives, NaN payloads aside.
///
/// # Safety
///
/// For every method, the CPU must support the type. A pointer needs only its element's alignment,
/// and must be valid for `LANES` elements, or twice as many in the methods on pairs.
pub(super) trait Vector: Copy {
    type Float: Float;
    /// Takes over when fewer than `LANES` pairs are left.
    type Narrower: Vector<Float = Self::Float>;
    const LANES: usize;

    unsafe fn splat(value: Self::Float) -> Self;
    unsafe fn mul(self, factor: Self) -> Self;
    /// `self * factor + addend`, rounded once.
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// `self * factor - subtrahend`, rounded once.
    unsafe fn mul_sub(self, factor: Self, subtrahend: Self) -> Self;

    unsafe fn load<T: Element<Float = Self::Float>>(from: *const T) -> Self;
    unsafe fn store<T: Element<Float = Self::Float>>(self, to: *mut T);
    /// Reads `a0 b0 a1 b1 ..` as `(a, b)`.
    unsafe fn load_pairs<T: Element<Float = Self::Float>>(from: *const T) -> (Self, Self);
    /// Writes `a0 b0 a1 b1 ..`.
    unsafe fn store_pairs<T: Element<Float = Self::Float>>(a: Self, b: Self, to: *mut T);
}

#[derive(Clone, Copy)]
pub(super) struct Scalar<F>(F);

impl<F: Float> Vector for Scalar<F> {
    type Float = F;
    type Narrower = Self;
    const LANES: usize = 1;

    #[inline(always)]
    unsafe fn splat(value: F) -> Self {
        Self(value)
    }

    #[inline(always)]
    unsafe fn mul(self, factor: Self) -> Self {
        Self(self.0 * factor.0)
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(self.0.mul_add(factor.0, addend.0))
    }

    #[inline(always)]
    unsafe fn mul_sub(self, factor: Self, subtrahend: Self) -> Self {
        Self(self.0.mul_add(factor.0, -subtrahend.0))
    }

    #[inline(always)]
    unsafe fn load<T: Element<Float = F>>(from: *const T) -> Self {
        // SAFETY: the trait's contract.
        Self(unsafe { from.read() }.widen())
    }

    #[inline(always)]
    unsafe fn store<T: Element<Float = F>>(self, to: *mut T) {
        // SAFETY: the trait's contract.
        unsafe { to.write(T::narrow(self.0)) }
    }

    #[inline(always)]
    unsafe fn load_pairs<T: Element<Float = F>>(from: *const T) -> (Self, Self) {
        // SAFETY: the trait's contract.
        unsafe { (Self::load(from), Self::load(from.add(1))) }
    }

    #[inline(always)]
    unsafe fn store_pairs<T: Element<Float = F>>(a: Self, b: Self, to: *mut T) {
        // SAFETY: the trait's contract.
        unsafe {
            a.store(to);
            b.store(to.add(1));
        }
    }
}

/// Implements the arithmetic of [`Vector`] for a wrapper of a register type.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! arithmetic {
    ($splat:expr, $mul:expr, $mul_add:expr, $mul_sub:expr) => {
        #[inline(always)]
        unsafe fn splat(value: f32) -> Self {
            // SAFETY: the trait's contract.
            Self(unsafe { $splat(value) })
        }

        #[inline(always)]
        unsafe fn mul(self, factor: Self) -> Self {
            // SAFETY: the trait's contract.
            Self(unsafe { $mul(self.0, factor.0) })
        }

        #[inline(always)]
        unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
            // SAFETY: the trait's contract.
            Self(unsafe { $mul_add(self.0, factor.0, addend.0) })
        }

        #[inline(always)]
        unsafe fn mul_sub(self, factor: Self, subtrahend: Self) -> Self {
            // SAFETY: the trait's contract.
            Self(unsafe { $mul_sub(self.0, factor.0, subtrahend.0) })
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use arithmetic;
