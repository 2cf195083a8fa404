//! Rounds to the types that have no instruction for it, with no branch, so that loops vectorise.

const SIGN: u32 = 1 << 31;
const EXPONENT: u32 = f32::INFINITY.to_bits();
const MANTISSA_BITS: u32 = f32::MANTISSA_DIGITS - 1;

/// The bits of the nearest F8E4M3, with ties to even. It saturates at ±448, and keeps a NaN.
#[inline(always)]
pub(super) fn to_f8e4m3(value: f32) -> u8 {
    const KEPT_BITS: u32 = 3;
    const DROPPED_BITS: u32 = MANTISSA_BITS - KEPT_BITS;
    const LARGEST: f32 = 448.0;
    /// What the code of NaN would be worth if it were a number.
    const IN_PLACE_OF_NAN: u32 = 480f32.to_bits();
    const SMALLEST_NORMAL: u32 = (1f32 / 64.0).to_bits();
    /// Cancels the bias of f32 in the lowest byte. It is even, so it moves no tie.
    const UNBIAS: u32 = (SMALLEST_NORMAL >> DROPPED_BITS).wrapping_neg() & 0xff;

    let magnitude = value.abs();
    let saturated = if magnitude > LARGEST {
        LARGEST
    } else {
        magnitude
    };
    let finite = saturated.to_bits().min(IN_PLACE_OF_NAN);
    let exponent = (finite & EXPONENT).max(SMALLEST_NORMAL);
    // The last bit of this float is worth one step of fp8, so adding to it does the rounding. That
    // leaves the number of steps in the lowest byte, and the cast below drops the rest.
    let large = f32::from_bits(exponent + (DROPPED_BITS << MANTISSA_BITS) + UNBIAS);
    let steps = (large + f32::from_bits(finite)).to_bits();
    ((steps + (exponent >> DROPPED_BITS)) | (value.to_bits() & SIGN) >> 24) as u8
}

/// Of the two f32 around `value`, the one whose last bit is odd, unless an f32 is exact.
///
/// That is never a tie of a narrower type, so rounding it again gives what one rounding of `value`
/// would. The nearest f32 can be such a tie, and `half` converts an f64 with that fault.
#[inline(always)]
pub(super) fn to_odd_f32(value: f64) -> f32 {
    let nearest = value as f32;
    let toward_zero = nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs());
    f32::from_bits(toward_zero | u32::from(f64::from(nearest) != value))
}
