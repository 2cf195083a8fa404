//! The vector of WebAssembly's simd128. It treats bf16 as the x86 vectors do, with no case for NaN.
//!
//! WebAssembly has no instruction for f16, and none that multiplies and adds with one rounding.

// Its intrinsics are safe functions, where those that the macros share with x86 and Arm are not.
#![allow(unused_unsafe)]

use std::arch::wasm32::*;

use super::vector::{Element, Scalar, Vector, arithmetic};
use crate::ops::plan::Format;

const EXPONENT: u32 = f32::INFINITY.to_bits();
/// How many more bits of mantissa an f32 has than an f16.
const F16_SHIFT: u32 = 13;
const F16_SIGN: u32 = 0x8000;
const F16_INFINITY: u32 = 0x7c00;

#[derive(Clone, Copy)]
pub(super) struct Simd128(v128);

impl Simd128 {
    /// From an f16 in the lower half of each lane.
    #[inline(always)]
    fn from_f16(bits: v128) -> Self {
        const BETWEEN_BIASES: f32 = (1u128 << (127 - 15)) as f32;
        let sign = v128_and(bits, u32x4_splat(F16_SIGN));
        let magnitude = v128_xor(bits, sign);
        let value = f32x4_mul(u32x4_shl(magnitude, F16_SHIFT), f32x4_splat(BETWEEN_BIASES));
        let is_special = i32x4_ge(magnitude, u32x4_splat(F16_INFINITY));
        let special = v128_and(is_special, u32x4_splat(EXPONENT));
        Self(v128_or(v128_or(value, special), u32x4_shl(sign, 16)))
    }

    /// Leaves the nearest f16 in the lower half of each lane, by the method of
    /// [`to_f8e4m3`](super::rounding::to_f8e4m3).
    #[inline(always)]
    fn round_to_f16(self) -> v128 {
        const OVERFLOW: u32 = 65_536f32.to_bits();
        const SMALLEST_NORMAL: u32 = (1f32 / 16_384.0).to_bits();
        const QUIET: u32 = 0x200;
        let magnitude = f32x4_abs(self.0);
        let limited = u32x4_min(magnitude, u32x4_splat(OVERFLOW));
        let exponent = v128_and(limited, u32x4_splat(EXPONENT));
        let exponent = u32x4_max(exponent, u32x4_splat(SMALLEST_NORMAL));
        let large = u32x4_add(exponent, u32x4_splat(F16_SHIFT << 23));
        let binade = u32x4_shr(u32x4_sub(exponent, u32x4_splat(SMALLEST_NORMAL)), F16_SHIFT);
        let code = u32x4_add(f32x4_add(large, limited), binade);
        let nan = v128_and(f32x4_ne(self.0, self.0), u32x4_splat(QUIET));
        let sign = u32x4_shr(v128_xor(self.0, magnitude), 16);
        v128_or(v128_or(code, nan), sign)
    }

    /// Leaves the nearest bf16 in the upper half of each lane.
    #[inline(always)]
    fn round_to_bf16(self) -> v128 {
        let odd = v128_and(u32x4_shr(self.0, 16), u32x4_splat(1));
        u32x4_add(u32x4_add(self.0, odd), u32x4_splat(0x7fff))
    }
}

impl Vector for Simd128 {
    type Float = f32;
    type Narrower = Scalar<f32>;
    type Double = super::doubles::Simd128;
    const LANES: usize = 4;

    arithmetic!(
        f32x4_splat,
        f32x4_add,
        f32x4_mul,
        |a, b, addend| f32x4_add(f32x4_mul(a, b), addend),
        |a, b, subtrahend| f32x4_sub(f32x4_mul(a, b), subtrahend)
    );

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        let two = f32x4_add(self.0, i64x2_shuffle::<1, 1>(self.0, self.0));
        f32x4_extract_lane::<0>(two) + f32x4_extract_lane::<1>(two)
    }

    #[inline(always)]
    unsafe fn load<T: Element<Float = f32>>(from: *const T) -> Self {
        // SAFETY: `from` holds the 4 elements that each arm reads.
        unsafe {
            match T::FORMAT {
                Format::F32 => Self(v128_load(from.cast())),
                Format::BF16 => Self(u32x4_shl(u32x4_load_extend_u16x4(from.cast()), 16)),
                Format::F16 => Self::from_f16(u32x4_load_extend_u16x4(from.cast())),
                Format::F64 => unreachable!("f64 has vectors of its own"),
            }
        }
    }

    #[inline(always)]
    unsafe fn store<T: Element<Float = f32>>(self, to: *mut T) {
        let words = match T::FORMAT {
            // SAFETY: `to` has room for the 4 elements that are written.
            Format::F32 => return unsafe { v128_store(to.cast(), self.0) },
            Format::BF16 => {
                let bits = self.round_to_bf16();
                u16x8_shuffle::<1, 3, 5, 7, 1, 3, 5, 7>(bits, bits)
            }
            Format::F16 => {
                let bits = self.round_to_f16();
                u16x8_shuffle::<0, 2, 4, 6, 0, 2, 4, 6>(bits, bits)
            }
            Format::F64 => unreachable!("f64 has vectors of its own"),
        };
        // SAFETY: `to` has room for the 4 elements that are written.
        unsafe {
            to.cast::<u64>()
                .write_unaligned(u64x2_extract_lane::<0>(words))
        }
    }

    #[inline(always)]
    unsafe fn load_packed<T: Element<Float = f32>>(from: *const T) -> [Self; 2] {
        // SAFETY: `from` holds 8 bf16.
        let pairs = unsafe { v128_load(from.cast()) };
        [
            Self(u32x4_shl(pairs, 16)),
            Self(v128_and(pairs, u32x4_splat(0xffff_0000))),
        ]
    }

    #[inline(always)]
    unsafe fn store_packed<T: Element<Float = f32>>([a, b]: [Self; 2], to: *mut T) {
        let b = v128_and(b.round_to_bf16(), u32x4_splat(0xffff_0000));
        // SAFETY: `to` has room for 8 bf16.
        unsafe { v128_store(to.cast(), v128_or(u32x4_shr(a.round_to_bf16(), 16), b)) }
    }

    #[inline(always)]
    unsafe fn zip([Self(a), Self(b)]: [Self; 2]) -> [Self; 2] {
        [
            Self(u32x4_shuffle::<0, 4, 1, 5>(a, b)),
            Self(u32x4_shuffle::<2, 6, 3, 7>(a, b)),
        ]
    }

    #[inline(always)]
    unsafe fn unzip([Self(low), Self(high)]: [Self; 2]) -> [Self; 2] {
        [
            Self(u32x4_shuffle::<0, 2, 4, 6>(low, high)),
            Self(u32x4_shuffle::<1, 3, 5, 7>(low, high)),
        ]
    }

    #[inline(always)]
    unsafe fn swap_neighbours([Self(low), Self(high)]: [Self; 2]) -> [Self; 2] {
        [
            Self(u32x4_shuffle::<1, 0, 3, 2>(low, low)),
            Self(u32x4_shuffle::<1, 0, 3, 2>(high, high)),
        ]
    }
}
