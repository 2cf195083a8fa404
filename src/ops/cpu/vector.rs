//! The few vector operations that the kernels need, and their definition on single floats.

use std::ops::{Add, Div, Mul, Neg};

use half::{bf16, f16};

use super::rounding::to_odd_f32;
use crate::ops::plan::Format;

/// A type that arithmetic is done in.
pub(super) trait Float:
    Element<Float = Self>
    + From<f32>
    + Into<f64>
    + Add<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    fn nearest(value: f64) -> Self;
    /// An f32 that rounds to every narrower type as this value does.
    fn for_rounding(self) -> f32;
    /// Rounds once, except in WebAssembly, which has no such instruction and would call a slow routine.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    fn sqrt(self) -> Self;
    /// The same value, but that a NaN loses its payload.
    fn without_payload(self) -> Self;
}

/// A type that tensors are stored in.
pub(super) trait Element: Copy + Sync {
    const FORMAT: Format;
    type Float: Float;
    /// The vector for this type on a CPU whose f32 vector is `V`.
    type Lanes<V: Vector<Float = f32>>: Vector<Float = Self::Float>;

    fn widen(self) -> Self::Float;
    /// Rounds to nearest, ties to even.
    fn narrow(value: Self::Float) -> Self;
}

macro_rules! element {
    ($type:ty, $format:ident, $float:ty, $lanes:ty, $narrow:expr) => {
        impl Element for $type {
            const FORMAT: Format = Format::$format;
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
element!(f64, F64, f64, V::Double, f64::from);

macro_rules! float {
    ($type:ty, $for_rounding:expr) => {
        impl Float for $type {
            #[inline(always)]
            fn nearest(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn for_rounding(self) -> f32 {
                $for_rounding(self)
            }

            #[inline(always)]
            fn mul_add(self, factor: Self, addend: Self) -> Self {
                match cfg!(target_family = "wasm") {
                    true => self * factor + addend,
                    false => <$type>::mul_add(self, factor, addend),
                }
            }

            #[inline(always)]
            fn sqrt(self) -> Self {
                <$type>::sqrt(self)
            }

            #[inline(always)]
            fn without_payload(self) -> Self {
                // On the bits, since the compiler may take any NaN for any other.
                let is_nan = self.abs().to_bits() > Self::INFINITY.to_bits();
                Self::from_bits(if is_nan { Self::NAN } else { self }.to_bits())
            }
        }
    };
}

float!(f32, f32::from);
float!(f64, to_odd_f32);

/// `LANES` floats. Every implementation gives the bits that [`Scalar`] gives, NaN payloads aside.
///
/// # Safety
///
/// The CPU must support the type wherever a vector is made, by `splat` or by a load. So a method
/// that takes a vector can rely on that support. A pointer needs only its element's alignment, and
/// must be valid for `LANES` elements, or twice as many in the packed methods.
pub(super) trait Vector: Copy {
    type Float: Float;
    /// Takes over when fewer than `LANES` pairs are left.
    type Narrower: Vector<Float = Self::Float>;
    /// The vector of f64 in the same instruction set.
    type Double: Vector<Float = f64>;
    const LANES: usize;

    unsafe fn splat(value: Self::Float) -> Self;
    unsafe fn add(self, addend: Self) -> Self;
    unsafe fn mul(self, factor: Self) -> Self;
    /// `self * factor + addend`, rounded as by [`Float::mul_add`].
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// `self * factor - subtrahend`, rounded in the same way.
    unsafe fn mul_sub(self, factor: Self, subtrahend: Self) -> Self;
    /// Adds the upper half of the lanes to the lower half, until one lane is left.
    unsafe fn sum(self) -> Self::Float;

    unsafe fn load<T: Element<Float = Self::Float>>(from: *const T) -> Self;
    unsafe fn store<T: Element<Float = Self::Float>>(self, to: *mut T);

    /// Reads `a0 b0 a1 b1 ..` as `[a, b]`. `T` must be bf16.
    #[inline(always)]
    unsafe fn load_packed<T: Element<Float = Self::Float>>(from: *const T) -> [Self; 2] {
        // SAFETY: the CPU supports `Self`, and `from` holds two vectors.
        unsafe { Self::unzip([Self::load(from), Self::load(from.add(Self::LANES))]) }
    }

    /// Writes `a0 b0 a1 b1 ..`. `T` must be bf16.
    #[inline(always)]
    unsafe fn store_packed<T: Element<Float = Self::Float>>(ab: [Self; 2], to: *mut T) {
        // SAFETY: a vector exists, so the CPU supports it, and `to` has room for two.
        unsafe {
            let [low, high] = Self::zip(ab);
            low.store(to);
            high.store(to.add(Self::LANES));
        }
    }

    /// From `[a, b]` to `a0 b0 a1 b1 ..`.
    unsafe fn zip(ab: [Self; 2]) -> [Self; 2];
    /// From `a0 b0 a1 b1 ..` to `[a, b]`.
    unsafe fn unzip(zipped: [Self; 2]) -> [Self; 2];
    /// From `a0 b0 a1 b1 ..` to `b0 a0 b1 a1 ..`.
    unsafe fn swap_neighbours(zipped: [Self; 2]) -> [Self; 2];
}

/// Reads `len` elements that are `step` apart.
///
/// # Safety
///
/// The CPU must support `V`, `from` hold those elements, and `to` have room for `len` adjacent ones.
#[inline(always)]
pub(super) unsafe fn widen<T: Element, V: Vector<Float = T::Float>>(
    from: *const T,
    step: usize,
    to: *mut T::Float,
    len: usize,
) {
    let vectors = if step == 1 { len / V::LANES } else { 0 };
    // SAFETY: the CPU supports `V`. Vectors are read only where the elements are adjacent, and
    // every index is below `len`.
    unsafe {
        for i in 0..vectors {
            V::load(from.add(i * V::LANES)).store(to.add(i * V::LANES));
        }
        for c in vectors * V::LANES..len {
            to.add(c).write(from.add(c * step).read().widen());
        }
    }
}

/// Work that can be compiled for any vector type.
pub(super) trait Kernel {
    /// Must be `#[inline(always)]`, to take on the target features of its caller.
    ///
    /// # Safety
    ///
    /// The CPU must support `V`, and the kernel's pointers be valid as its type states.
    unsafe fn run<V: Vector<Float = f32>>(self);
}

/// One lane, which defines what the others compute.
#[derive(Clone, Copy)]
pub(super) struct Scalar<F>(F);

impl<F: Float> Vector for Scalar<F> {
    type Float = F;
    type Narrower = Self;
    type Double = Scalar<f64>;
    const LANES: usize = 1;

    #[inline(always)]
    unsafe fn splat(value: F) -> Self {
        Self(value)
    }

    #[inline(always)]
    unsafe fn add(self, addend: Self) -> Self {
        Self(self.0 + addend.0)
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
    unsafe fn sum(self) -> F {
        self.0
    }

    #[inline(always)]
    unsafe fn load<T: Element<Float = F>>(from: *const T) -> Self {
        // SAFETY: `from` is aligned and holds one element.
        Self(unsafe { from.read() }.widen())
    }

    #[inline(always)]
    unsafe fn store<T: Element<Float = F>>(self, to: *mut T) {
        // SAFETY: `to` is aligned and has room for one element.
        unsafe { to.write(T::narrow(self.0)) }
    }

    #[inline(always)]
    unsafe fn zip(ab: [Self; 2]) -> [Self; 2] {
        ab
    }

    #[inline(always)]
    unsafe fn unzip(zipped: [Self; 2]) -> [Self; 2] {
        zipped
    }

    #[inline(always)]
    unsafe fn swap_neighbours([a, b]: [Self; 2]) -> [Self; 2] {
        [b, a]
    }
}

/// Implements the arithmetic of [`Vector`] for a wrapper of a register type.
#[cfg(any(
    target_arch = "x86_64",
    target_arch = "aarch64",
    target_feature = "simd128"
))]
macro_rules! arithmetic {
    ($splat:expr, $add:expr, $mul:expr, $mul_add:expr, $mul_sub:expr) => {
        #[inline(always)]
        unsafe fn splat(value: Self::Float) -> Self {
            // SAFETY: the CPU supports `Self`.
            Self(unsafe { $splat(value) })
        }

        #[inline(always)]
        unsafe fn add(self, addend: Self) -> Self {
            // SAFETY: a vector exists, so the CPU supports it.
            Self(unsafe { $add(self.0, addend.0) })
        }

        #[inline(always)]
        unsafe fn mul(self, factor: Self) -> Self {
            // SAFETY: a vector exists, so the CPU supports it.
            Self(unsafe { $mul(self.0, factor.0) })
        }

        #[inline(always)]
        unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
            // SAFETY: a vector exists, so the CPU supports it.
            Self(unsafe { $mul_add(self.0, factor.0, addend.0) })
        }

        #[inline(always)]
        unsafe fn mul_sub(self, factor: Self, subtrahend: Self) -> Self {
            // SAFETY: a vector exists, so the CPU supports it.
            Self(unsafe { $mul_sub(self.0, factor.0, subtrahend.0) })
        }
    };
}
#[cfg(any(
    target_arch = "x86_64",
    target_arch = "aarch64",
    target_feature = "simd128"
))]
pub(super) use arithmetic;
