//! Vectors of f64. Their only element type is f64 itself, so they never convert.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_feature = "simd128")]
use std::arch::wasm32::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use super::vector::{Element, Scalar, Vector, arithmetic};

/// Implements all of [`Vector`] but its arithmetic, from expressions on registers.
macro_rules! moves {
    (
        $lanes:literal, $load:ident, $store:ident,
        sum: |$x:ident| $sum:expr,
        swap: $swap:expr,
        |$a:ident, $b:ident| zip: $zip:expr, unzip: $unzip:expr $(,)?
    ) => {
        type Float = f64;
        type Narrower = Scalar<f64>;
        type Double = Self;
        const LANES: usize = $lanes;

        #[inline(always)]
        unsafe fn sum(self) -> f64 {
            let $x = self.0;
            // SAFETY: the trait's contract.
            unsafe { $sum }
        }

        #[inline(always)]
        unsafe fn load<T: Element<Float = f64>>(from: *const T) -> Self {
            // SAFETY: the trait's contract.
            Self(unsafe { $load(from.cast()) })
        }

        #[inline(always)]
        unsafe fn store<T: Element<Float = f64>>(self, to: *mut T) {
            // SAFETY: the trait's contract.
            unsafe { $store(to.cast(), self.0) }
        }

        #[inline(always)]
        unsafe fn zip([Self($a), Self($b)]: [Self; 2]) -> [Self; 2] {
            // SAFETY: the trait's contract.
            let [low, high] = unsafe { $zip };
            [Self(low), Self(high)]
        }

        #[inline(always)]
        unsafe fn unzip([Self($a), Self($b)]: [Self; 2]) -> [Self; 2] {
            // SAFETY: the trait's contract.
            let [even, odd] = unsafe { $unzip };
            [Self(even), Self(odd)]
        }

        #[inline(always)]
        unsafe fn swap_neighbours(mut two: [Self; 2]) -> [Self; 2] {
            for Self(register) in &mut two {
                let $x = *register;
                // SAFETY: the trait's contract.
                *register = unsafe { $swap };
            }
            two
        }
    };
}

#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub(super) struct Avx2(__m256d);

#[cfg(target_arch = "x86_64")]
impl Vector for Avx2 {
    arithmetic!(
        _mm256_set1_pd,
        _mm256_add_pd,
        _mm256_mul_pd,
        _mm256_fmadd_pd,
        _mm256_fmsub_pd
    );
    moves!(
        4, _mm256_loadu_pd, _mm256_storeu_pd,
        sum: |x| {
            let two = _mm_add_pd(_mm256_castpd256_pd128(x), _mm256_extractf128_pd::<1>(x));
            _mm_cvtsd_f64(_mm_add_sd(two, _mm_unpackhi_pd(two, two)))
        },
        swap: _mm256_permute_pd::<0b0101>(x),
        |a, b| zip: {
            let (even, odd) = (_mm256_unpacklo_pd(a, b), _mm256_unpackhi_pd(a, b));
            [_mm256_permute2f128_pd::<0x20>(even, odd), _mm256_permute2f128_pd::<0x31>(even, odd)]
        },
        unzip: {
            let lows = _mm256_permute2f128_pd::<0x20>(a, b);
            let highs = _mm256_permute2f128_pd::<0x31>(a, b);
            [_mm256_unpacklo_pd(lows, highs), _mm256_unpackhi_pd(lows, highs)]
        },
    );
}

#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub(super) struct Avx512(__m512d);

#[cfg(target_arch = "x86_64")]
impl Vector for Avx512 {
    arithmetic!(
        _mm512_set1_pd,
        _mm512_add_pd,
        _mm512_mul_pd,
        _mm512_fmadd_pd,
        _mm512_fmsub_pd
    );
    moves!(
        8, _mm512_loadu_pd, _mm512_storeu_pd,
        sum: |x| Avx2(_mm256_add_pd(_mm512_castpd512_pd256(x), _mm512_extractf64x4_pd::<1>(x))).sum(),
        swap: _mm512_permute_pd::<0b0101_0101>(x),
        |a, b| zip: [
            _mm512_permutex2var_pd(a, _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11), b),
            _mm512_permutex2var_pd(a, _mm512_setr_epi64(4, 12, 5, 13, 6, 14, 7, 15), b),
        ],
        unzip: [
            _mm512_permutex2var_pd(a, _mm512_setr_epi64(0, 2, 4, 6, 8, 10, 12, 14), b),
            _mm512_permutex2var_pd(a, _mm512_setr_epi64(1, 3, 5, 7, 9, 11, 13, 15), b),
        ],
    );
}

#[cfg(target_arch = "aarch64")]
#[derive(Clone, Copy)]
pub(super) struct Neon(float64x2_t);

#[cfg(target_arch = "aarch64")]
impl Vector for Neon {
    arithmetic!(
        vdupq_n_f64,
        vaddq_f64,
        vmulq_f64,
        |a, b, addend| vfmaq_f64(addend, a, b),
        |a, b, subtrahend| vfmaq_f64(vnegq_f64(subtrahend), a, b)
    );
    moves!(
        2, vld1q_f64, vst1q_f64,
        sum: |x| vaddvq_f64(x),
        swap: vextq_f64::<1>(x, x),
        |a, b| zip: [vzip1q_f64(a, b), vzip2q_f64(a, b)],
        unzip: [vuzp1q_f64(a, b), vuzp2q_f64(a, b)],
    );
}

#[cfg(target_feature = "simd128")]
#[derive(Clone, Copy)]
pub(super) struct Simd128(v128);

#[cfg(target_feature = "simd128")]
#[allow(unused_unsafe, reason = "most of these intrinsics are safe functions")]
impl Vector for Simd128 {
    arithmetic!(
        f64x2_splat,
        f64x2_add,
        f64x2_mul,
        |a, b, addend| f64x2_add(f64x2_mul(a, b), addend),
        |a, b, subtrahend| f64x2_sub(f64x2_mul(a, b), subtrahend)
    );
    moves!(
        2, v128_load, v128_store,
        sum: |x| f64x2_extract_lane::<0>(x) + f64x2_extract_lane::<1>(x),
        swap: u64x2_shuffle::<1, 0>(x, x),
        |a, b| zip: [u64x2_shuffle::<0, 2>(a, b), u64x2_shuffle::<1, 3>(a, b)],
        unzip: [u64x2_shuffle::<0, 2>(a, b), u64x2_shuffle::<1, 3>(a, b)],
    );
}
