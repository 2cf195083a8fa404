//! The NEON vector. It treats bf16 as the x86 vectors do, with no case for NaN.

use std::arch::aarch64::*;
use std::mem::transmute;

use super::vector::{Element, Scalar, Vector, arithmetic};
use crate::ops::plan::Format;

#[derive(Clone, Copy)]
pub(super) struct Neon(float32x4_t);

impl Neon {
    /// # Safety
    ///
    /// The CPU must have NEON.
    #[inline(always)]
    unsafe fn from_bf16(bits: uint16x4_t) -> Self {
        // SAFETY: the CPU has NEON.
        Self(unsafe { vreinterpretq_f32_u32(vshll_n_u16::<16>(bits)) })
    }

    #[inline(always)]
    fn to_bf16(self) -> uint16x4_t {
        // SAFETY: a vector exists, so the CPU has NEON.
        unsafe {
            let bits = vreinterpretq_u32_f32(self.0);
            let odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
            vaddhn_u32(vaddq_u32(bits, odd), vdupq_n_u32(0x7fff))
        }
    }
}

// The f16 casts are transmutes because `vreinterpret_f16_u16` asks for the fp16 feature, which the
// conversions themselves do not need.
impl Vector for Neon {
    type Float = f32;
    type Narrower = Scalar<f32>;
    type Double = super::doubles::Neon;
    const LANES: usize = 4;

    arithmetic!(
        vdupq_n_f32,
        vaddq_f32,
        vmulq_f32,
        |a, b, addend| vfmaq_f32(addend, a, b),
        |a, b, subtrahend| vfmaq_f32(vnegq_f32(subtrahend), a, b)
    );

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        // SAFETY: a vector exists, so the CPU has NEON.
        unsafe { vpadds_f32(vadd_f32(vget_low_f32(self.0), vget_high_f32(self.0))) }
    }

    #[inline(always)]
    unsafe fn load<T: Element<Float = f32>>(from: *const T) -> Self {
        // SAFETY: the CPU has NEON, and `from` holds the 4 elements that each arm reads.
        unsafe {
            match T::FORMAT {
                Format::F32 => Self(vld1q_f32(from.cast())),
                Format::BF16 => Self::from_bf16(vld1_u16(from.cast())),
                Format::F16 => {
                    let bits = vld1_u16(from.cast());
                    Self(vcvt_f32_f16(transmute::<uint16x4_t, float16x4_t>(bits)))
                }
                Format::F64 => unreachable!("f64 has vectors of its own"),
            }
        }
    }

    #[inline(always)]
    unsafe fn store<T: Element<Float = f32>>(self, to: *mut T) {
        // SAFETY: the CPU has NEON, and `to` has room for the 4 elements that are written.
        unsafe {
            match T::FORMAT {
                Format::F32 => vst1q_f32(to.cast(), self.0),
                Format::BF16 => vst1_u16(to.cast(), self.to_bf16()),
                Format::F16 => {
                    let bits = transmute::<float16x4_t, uint16x4_t>(vcvt_f16_f32(self.0));
                    vst1_u16(to.cast(), bits)
                }
                Format::F64 => unreachable!("f64 has vectors of its own"),
            }
        }
    }

    #[inline(always)]
    unsafe fn load_packed<T: Element<Float = f32>>(from: *const T) -> [Self; 2] {
        // SAFETY: the CPU has NEON, and `from` holds 8 bf16.
        unsafe {
            let uint16x4x2_t(a, b) = vld2_u16(from.cast());
            [Self::from_bf16(a), Self::from_bf16(b)]
        }
    }

    #[inline(always)]
    unsafe fn store_packed<T: Element<Float = f32>>([a, b]: [Self; 2], to: *mut T) {
        // SAFETY: the CPU has NEON, and `to` has room for 8 bf16.
        unsafe { vst2_u16(to.cast(), uint16x4x2_t(a.to_bf16(), b.to_bf16())) }
    }

    #[inline(always)]
    unsafe fn zip([Self(a), Self(b)]: [Self; 2]) -> [Self; 2] {
        // SAFETY: a vector exists, so the CPU has NEON.
        unsafe { [Self(vzip1q_f32(a, b)), Self(vzip2q_f32(a, b))] }
    }

    #[inline(always)]
    unsafe fn unzip([Self(low), Self(high)]: [Self; 2]) -> [Self; 2] {
        // SAFETY: a vector exists, so the CPU has NEON.
        unsafe { [Self(vuzp1q_f32(low, high)), Self(vuzp2q_f32(low, high))] }
    }

    #[inline(always)]
    unsafe fn swap_neighbours([Self(low), Self(high)]: [Self; 2]) -> [Self; 2] {
        // SAFETY: a vector exists, so the CPU has NEON.
        unsafe { [Self(vrev64q_f32(low)), Self(vrev64q_f32(high))] }
    }
}
