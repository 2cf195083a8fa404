// A format says how a dtype is stored, and what it is computed in. It narrows two values at a time,
// which CUDA does in one instruction. Every rounding is to nearest even.

template <class T>
struct Native {
  typedef T Real;
  typedef T Stored;
  static ROPE_FN T widen(T value) { return value; }
  static ROPE_FN void narrow(T a, T b, ROPE_LOCAL T& first, ROPE_LOCAL T& second) {
    first = a;
    second = b;
  }
};

// By integer arithmetic, for GPUs and language versions that have no bfloat.
struct PortableBf16 {
  typedef float Real;
  typedef u16 Stored;
  static ROPE_FN float widen(u16 bits) { return from_bits(u32(bits) << 16); }
  static ROPE_FN u16 rounded(float value) {
    const u32 bits = to_bits(value);
    if ((bits & 0x7fffffffu) > 0x7f800000u) return 0x7fff;
    return u16((bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
  }
  static ROPE_FN void narrow(float a, float b, ROPE_LOCAL u16& first, ROPE_LOCAL u16& second) {
    first = rounded(a);
    second = rounded(b);
  }
};

// F8E4M3, which only a destination has. It has no infinity, so it saturates at 448.
struct Fp8 {
  typedef float Real;
  typedef u8 Stored;
  static ROPE_FN float widen(u8 bits) {
    const u32 sign = u32(bits & 0x80u) << 24, size = bits & 0x7fu;
    if (size == 0x7fu) return from_bits(sign | 0x7fc00000u);
    // A subnormal counts steps of 2^-9. Going through an f32 subnormal would give 0 on Metal.
    const u32 wide = size < 8 ? to_bits(float(size) / 512.0f) : (size << 20) + (120u << 23);
    return from_bits(sign | wide);
  }
  static ROPE_FN u8 rounded(float value) {
    const u32 sign = to_bits(value) >> 24 & 0x80u, size = to_bits(value) & 0x7fffffffu;
    if (size > 0x7f800000u) return u8(sign | 0x7fu);
    if (size >= to_bits(448.0f)) return u8(sign | 0x7eu);
    // Below 2^-6 the steps are 2^-9, as are those of an f32 at 2^14, so the addition rounds.
    if (size < to_bits(0.015625f)) return u8(sign | to_bits(from_bits(size) + 16384.0f));
    // The exponent's bias goes from 127 to 7, and 20 bits of the fraction are rounded away.
    return u8(sign | (size - (120u << 23) + 0x7ffffu + (size >> 20 & 1u)) >> 20);
  }
  static ROPE_FN void narrow(float a, float b, ROPE_LOCAL u8& first, ROPE_LOCAL u8& second) {
    first = rounded(a);
    second = rounded(b);
  }
};

// An f32 that rounds to a narrower format just as `value` itself would.
ROPE_FN float for_narrowing(float value) { return value; }

#ifdef __METAL_VERSION__

typedef PortableBf16 Bf16;

struct F16 {
  typedef float Real;
  typedef u16 Stored;
  static ROPE_FN float widen(u16 bits) { return float(as_type<half>(bits)); }
  static ROPE_FN void narrow(float a, float b, thread u16& first, thread u16& second) {
    first = as_type<u16>(half(a));
    second = as_type<u16>(half(b));
  }
};

#else

// Of the two f32 around an inexact value, this takes the odd one, which is never a tie.
ROPE_FN float for_narrowing(double value) {
  const float nearest = float(value);
  if (nearest == value) return nearest;
  return from_bits((to_bits(nearest) - u32(fabs(double(nearest)) > fabs(value))) | 1u);
}

// One instruction rounds two values into one register. NVRTC finds none of the toolkit's headers, and
// the branches without __CUDA_ARCH__ are for running on the host.
#define NARROW_TWO(type)                                                      \
  static ROPE_FN void narrow(float a, float b, u16& first, u16& second) {     \
    u32 both;                                                                 \
    asm("cvt.rn." type "x2.f32 %0, %2, %1;" : "=r"(both) : "f"(a), "f"(b));   \
    first = u16(both);                                                        \
    second = u16(both >> 16);                                                 \
  }

struct Bf16 : PortableBf16 {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  NARROW_TWO("bf16")
#endif
};

struct F16 {
  typedef float Real;
  typedef u16 Stored;
#ifdef __CUDA_ARCH__
  static ROPE_FN float widen(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
#if __CUDA_ARCH__ >= 800
  NARROW_TWO("f16")
#else
  static ROPE_FN void narrow(float a, float b, u16& first, u16& second) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(first) : "f"(a));
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(second) : "f"(b));
  }
#endif
#else
  static float widen(u16 bits);
  static void narrow(float a, float b, u16& first, u16& second);
#endif
};

#endif
