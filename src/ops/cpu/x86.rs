//! AVX2 and AVX-512 vectors.
//!
//! A bf16 is the upper half of an f32, so a 32-bit lane holds two that come apart with no shuffle.
//! Rounding to bf16 has no case for NaN: tables are finite and a norm's weights lose their payloads,
//! so a NaN here comes from a bf16 input or from the CPU, and has no low bits that could carry.

use std::arch::x86_64::*;

use super::vector::{Element, Kernel, Scalar, Vector, arithmetic};
use crate::ops::plan::Format;

const UPPER_HALF: i32 = 0xffff_0000_u32 as i32;
const ODD_WORDS: i32 = 0b1010_1010;
const SWAP: i32 = 0b10_11_00_01;

/// # Safety
///
/// The CPU must have these features, and the kernel's pointers be valid as its type states.
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) unsafe fn run_avx2(kernel: impl Kernel) {
    // SAFETY: these features are all that `Avx2` needs, and the kernel's pointers are valid.
    unsafe { kernel.run::<Avx2>() }
}

/// # Safety
///
/// The CPU must have these features, and the kernel's pointers be valid as its type states.
#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
pub(super) unsafe fn run_avx512(kernel: impl Kernel) {
    // SAFETY: these features are all that `Avx512` and its narrower `Avx2` need, and the kernel's
    // pointers are valid.
    unsafe { kernel.run::<Avx512>() }
}

#[derive(Clone, Copy)]
struct Avx2(__m256);

impl Avx2 {
    /// Leaves the nearest bf16 in the upper half of each lane.
    #[inline(always)]
    fn round_to_bf16(self) -> __m256i {
        // SAFETY: a vector exists, so the CPU has AVX2.
        unsafe {
            let bits = _mm256_castps_si256(self.0);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd)
        }
    }

    /// Swaps the middle two of the four 64-bit quarters.
    ///
    /// # Safety
    ///
    /// The CPU must have AVX2.
    #[inline(always)]
    unsafe fn swap_middle(lanes: __m256) -> __m256 {
        // SAFETY: the CPU has AVX2.
        unsafe {
            _mm256_castpd_ps(_mm256_permute4x64_pd::<0b11_01_10_00>(_mm256_castps_pd(
                lanes,
            )))
        }
    }
}

impl Vector for Avx2 {
    type Float = f32;
    type Narrower = Scalar<f32>;
    type Double = super::doubles::Avx2;
    const LANES: usize = 8;

    arithmetic!(
        _mm256_set1_ps,
        _mm256_add_ps,
        _mm256_mul_ps,
        _mm256_fmadd_ps,
        _mm256_fmsub_ps
    );

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        // SAFETY: a vector exists, so the CPU has AVX2.
        unsafe {
            let four = _mm_add_ps(
                _mm256_castps256_ps128(self.0),
                _mm256_extractf128_ps::<1>(self.0),
            );
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    unsafe fn load<T: Element<Float = f32>>(from: *const T) -> Self {
        // SAFETY: the CPU has AVX2, and `from` holds the 8 elements that each arm reads.
        Self(unsafe {
            match T::FORMAT {
                Format::BF16 => {
                    let wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
                    _mm256_castsi256_ps(_mm256_slli_epi32::<16>(wide))
                }
                Format::F16 => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
                Format::F32 => _mm256_loadu_ps(from.cast()),
                Format::F64 => unreachable!("f64 has vectors of its own"),
            }
        })
    }

    #[inline(always)]
    unsafe fn store<T: Element<Float = f32>>(self, to: *mut T) {
        // SAFETY: the CPU has AVX2, and `to` has room for the 8 elements that are written.
        unsafe {
            match T::FORMAT {
                Format::BF16 => {
                    let upper_halves = _mm256_set1_epi64x(0x0f0e_0b0a_0706_0302);
                    let packed = _mm256_shuffle_epi8(self.round_to_bf16(), upper_halves);
                    let joined = _mm256_permute4x64_epi64::<0b10_00>(packed);
                    _mm_storeu_si128(to.cast(), _mm256_castsi256_si128(joined));
                }
                Format::F16 => _mm_storeu_si128(
                    to.cast(),
                    _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0),
                ),
                Format::F32 => _mm256_storeu_ps(to.cast(), self.0),
                Format::F64 => unreachable!("f64 has vectors of its own"),
            }
        }
    }

    #[inline(always)]
    unsafe fn load_packed<T: Element<Float = f32>>(from: *const T) -> [Self; 2] {
        // SAFETY: the CPU has AVX2, and `from` holds 16 bf16.
        unsafe {
            let pairs = _mm256_loadu_si256(from.cast());
            let a = _mm256_slli_epi32::<16>(pairs);
            let b = _mm256_and_si256(pairs, _mm256_set1_epi32(UPPER_HALF));
            [Self(_mm256_castsi256_ps(a)), Self(_mm256_castsi256_ps(b))]
        }
    }

    #[inline(always)]
    unsafe fn store_packed<T: Element<Float = f32>>([a, b]: [Self; 2], to: *mut T) {
        // SAFETY: the CPU has AVX2, and `to` has room for 16 bf16.
        unsafe {
            let half = _mm256_set1_epi32(0x8000);
            let a = _mm256_add_epi32(_mm256_castps_si256(a.0), half);
            let b = _mm256_add_epi32(_mm256_castps_si256(b.0), half);
            let kept = _mm256_blend_epi16::<ODD_WORDS>(_mm256_srli_epi32::<16>(a), b);
            let dropped = _mm256_blend_epi16::<ODD_WORDS>(a, _mm256_slli_epi32::<16>(b));
            // A tie went up and dropped zero. Only that does not saturate, and so clears the last bit.
            let to_even = _mm256_adds_epu16(dropped, _mm256_set1_epi16(!1));
            _mm256_storeu_si256(to.cast(), _mm256_and_si256(kept, to_even));
        }
    }

    #[inline(always)]
    unsafe fn zip([Self(a), Self(b)]: [Self; 2]) -> [Self; 2] {
        // SAFETY: a vector exists, so the CPU has AVX2.
        unsafe {
            let (a, b) = (Self::swap_middle(a), Self::swap_middle(b));
            [
                Self(_mm256_unpacklo_ps(a, b)),
                Self(_mm256_unpackhi_ps(a, b)),
            ]
        }
    }

    #[inline(always)]
    unsafe fn unzip([Self(low), Self(high)]: [Self; 2]) -> [Self; 2] {
        // SAFETY: a vector exists, so the CPU has AVX2.
        unsafe {
            let a = _mm256_shuffle_ps::<0b10_00_10_00>(low, high);
            let b = _mm256_shuffle_ps::<0b11_01_11_01>(low, high);
            [Self(Self::swap_middle(a)), Self(Self::swap_middle(b))]
        }
    }

    #[inline(always)]
    unsafe fn swap_neighbours([Self(low), Self(high)]: [Self; 2]) -> [Self; 2] {
        // SAFETY: a vector exists, so the CPU has AVX2.
        unsafe {
            [
                Self(_mm256_permute_ps::<SWAP>(low)),
                Self(_mm256_permute_ps::<SWAP>(high)),
            ]
        }
    }
}

#[derive(Clone, Copy)]
struct Avx512(__m512);

/// A register of permutation indices, `$index` for each lane `$lane`.
macro_rules! indices {
    ($type:ty, |$lane:ident| $index:expr) => {
        const {
            let mut indices = [0; 64 / size_of::<$type>()];
            let mut $lane = 0;
            while $lane < indices.len() {
                indices[$lane] = $index as $type;
                $lane += 1;
            }
            // SAFETY: both are 64 bytes of plain integers.
            unsafe { std::mem::transmute::<[$type; 64 / size_of::<$type>()], __m512i>(indices) }
        }
    };
}

const EVEN_LANES: __m512i = indices!(u32, |lane| 2 * lane);
const ODD_LANES: __m512i = indices!(u32, |lane| 2 * lane + 1);
const ZIP_LOW: __m512i = indices!(u32, |lane| lane / 2 + lane % 2 * 16);
const ZIP_HIGH: __m512i = indices!(u32, |lane| 8 + lane / 2 + lane % 2 * 16);
const SPREAD_WORDS: __m512i = indices!(u16, |word| word / 2);
const UPPER_WORDS: __m512i = indices!(u16, |word| (2 * word + 1) % 32);
const ZIP_LOWER_WORDS: __m512i = indices!(u16, |word| (word & !1) + word % 2 * 32);
const ZIP_UPPER_WORDS: __m512i = indices!(u16, |word| (word | 1) + word % 2 * 32);

impl Avx512 {
    /// Leaves the nearest bf16 in the upper half of each lane.
    #[inline(always)]
    fn round_to_bf16(self) -> __m512i {
        // SAFETY: a vector exists, so the CPU has AVX-512.
        unsafe {
            let bits = _mm512_castps_si512(self.0);
            let odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x1_0000));
            let tie_down = _mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff));
            _mm512_mask_add_epi32(tie_down, odd, bits, _mm512_set1_epi32(0x8000))
        }
    }
}

impl Vector for Avx512 {
    type Float = f32;
    type Narrower = Avx2;
    type Double = super::doubles::Avx512;
    const LANES: usize = 16;

    arithmetic!(
        _mm512_set1_ps,
        _mm512_add_ps,
        _mm512_mul_ps,
        _mm512_fmadd_ps,
        _mm512_fmsub_ps
    );

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        // SAFETY: a vector exists, so the CPU has AVX-512.
        unsafe {
            let upper = Avx2(_mm512_extractf32x8_ps::<1>(self.0));
            Avx2(_mm512_castps512_ps256(self.0)).add(upper).sum()
        }
    }

    #[inline(always)]
    unsafe fn load<T: Element<Float = f32>>(from: *const T) -> Self {
        // SAFETY: the CPU has AVX-512, and `from` holds the 16 elements that each arm reads.
        Self(unsafe {
            match T::FORMAT {
                Format::BF16 => {
                    let words = _mm512_castsi256_si512(_mm256_loadu_si256(from.cast()));
                    let wide = _mm512_maskz_permutexvar_epi16(0xaaaa_aaaa, SPREAD_WORDS, words);
                    _mm512_castsi512_ps(wide)
                }
                Format::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())),
                Format::F32 => _mm512_loadu_ps(from.cast()),
                Format::F64 => unreachable!("f64 has vectors of its own"),
            }
        })
    }

    #[inline(always)]
    unsafe fn store<T: Element<Float = f32>>(self, to: *mut T) {
        // SAFETY: the CPU has AVX-512, and `to` has room for the 16 elements that are written.
        unsafe {
            match T::FORMAT {
                Format::BF16 => {
                    let packed = _mm512_permutexvar_epi16(UPPER_WORDS, self.round_to_bf16());
                    _mm256_storeu_si256(to.cast(), _mm512_castsi512_si256(packed));
                }
                Format::F16 => {
                    let packed = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0);
                    _mm256_storeu_si256(to.cast(), packed);
                }
                Format::F32 => _mm512_storeu_ps(to.cast(), self.0),
                Format::F64 => unreachable!("f64 has vectors of its own"),
            }
        }
    }

    #[inline(always)]
    unsafe fn load_packed<T: Element<Float = f32>>(from: *const T) -> [Self; 2] {
        // SAFETY: the CPU has AVX-512, and `from` holds 32 bf16.
        unsafe {
            let pairs = _mm512_loadu_si512(from.cast());
            let a = _mm512_slli_epi32::<16>(pairs);
            let b = _mm512_and_si512(pairs, _mm512_set1_epi32(UPPER_HALF));
            [Self(_mm512_castsi512_ps(a)), Self(_mm512_castsi512_ps(b))]
        }
    }

    #[inline(always)]
    unsafe fn store_packed<T: Element<Float = f32>>([a, b]: [Self; 2], to: *mut T) {
        // SAFETY: the CPU has AVX-512, and `to` has room for 32 bf16.
        unsafe {
            let (a, b) = (_mm512_castps_si512(a.0), _mm512_castps_si512(b.0));
            let kept = _mm512_permutex2var_epi16(a, ZIP_UPPER_WORDS, b);
            let dropped = _mm512_permutex2var_epi16(a, ZIP_LOWER_WORDS, b);
            // All 32 are rounded at once: up past the midpoint, where an odd value's tie is put.
            let one = _mm512_set1_epi16(1);
            let dropped = _mm512_or_si512(dropped, _mm512_and_si512(kept, one));
            let up = _mm512_cmpgt_epu16_mask(dropped, _mm512_set1_epi16(i16::MIN));
            // The compiler would make two instructions of a masked add that does not saturate.
            _mm512_storeu_si512(to.cast(), _mm512_mask_adds_epu16(kept, up, kept, one));
        }
    }

    #[inline(always)]
    unsafe fn zip([Self(a), Self(b)]: [Self; 2]) -> [Self; 2] {
        // SAFETY: a vector exists, so the CPU has AVX-512.
        unsafe {
            [
                Self(_mm512_permutex2var_ps(a, ZIP_LOW, b)),
                Self(_mm512_permutex2var_ps(a, ZIP_HIGH, b)),
            ]
        }
    }

    #[inline(always)]
    unsafe fn unzip([Self(low), Self(high)]: [Self; 2]) -> [Self; 2] {
        // SAFETY: a vector exists, so the CPU has AVX-512.
        unsafe {
            [
                Self(_mm512_permutex2var_ps(low, EVEN_LANES, high)),
                Self(_mm512_permutex2var_ps(low, ODD_LANES, high)),
            ]
        }
    }

    #[inline(always)]
    unsafe fn swap_neighbours([Self(low), Self(high)]: [Self; 2]) -> [Self; 2] {
        // SAFETY: a vector exists, so the CPU has AVX-512.
        unsafe {
            [
                Self(_mm512_permute_ps::<SWAP>(low)),
                Self(_mm512_permute_ps::<SWAP>(high)),
            ]
        }
    }
}
