// The C++ that CUDA and Metal have in common: types, accesses to memory, and a thread's place.
#define ROPE_PRELUDE

#ifdef __METAL_VERSION__
#include <metal_stdlib>
#define ROPE_FN inline
#define ROPE_BUFFER device
#define ROPE_PARAMS constant
#define ROPE_LOCAL thread
typedef ulong u64;
typedef long i64;
typedef ulong f64;  // Metal has no 64-bit float; this keeps the layout of the structs.
#else
#define ROPE_FN __device__ __forceinline__
#define ROPE_BUFFER
#define ROPE_PARAMS const
#define ROPE_LOCAL
typedef unsigned long long u64;
typedef long long i64;
typedef double f64;
#endif
typedef unsigned int u32;
typedef unsigned short u16;
typedef unsigned char u8;

// `exchange` returns the value of the thread whose lane number differs by the bit `distance`.
// Every lane of the team must call it.
#ifdef __METAL_VERSION__
ROPE_FN float fused(float a, float b, float c) { return metal::fma(a, b, c); }
ROPE_FN float root(float value) { return metal::sqrt(value); }
ROPE_FN u32 to_bits(float value) { return as_type<uint>(value); }
ROPE_FN float from_bits(u32 bits) { return as_type<float>(bits); }
#ifdef ROPE_NO_SHUFFLE
// A team that norms is then one thread, which never calls this.
ROPE_FN float exchange(float value, u32) { return value; }
#else
ROPE_FN float exchange(float value, u32 distance) {
  return metal::simd_shuffle_xor(value, u16(distance));
}
#endif
#else
ROPE_FN float fused(float a, float b, float c) { return fmaf(a, b, c); }
ROPE_FN double fused(double a, double b, double c) { return fma(a, b, c); }
ROPE_FN float root(float value) { return sqrtf(value); }
ROPE_FN double root(double value) { return sqrt(value); }
ROPE_FN u32 to_bits(float value) { return __float_as_uint(value); }
ROPE_FN float from_bits(u32 bits) { return __uint_as_float(bits); }
template <class Real>
ROPE_FN Real exchange(Real value, u32 distance) {
  // The mask names this team's lanes alone, since the warp's other teams may have returned.
  const u32 first_lane = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x % 32;
  return __shfl_xor_sync(0xffffffffu >> (32 - blockDim.x) << first_lane, value, distance);
}
#endif

// A number from the host arrives as the bits of the type that the kernel computes in.
ROPE_FN void decode(u64 bits, ROPE_LOCAL float& value) { value = from_bits(u32(bits)); }
#ifndef __METAL_VERSION__
ROPE_FN void decode(u64 bits, double& value) { value = __longlong_as_double(bits); }
#endif

template <class Real>
ROPE_FN Real number(u64 bits) {
  Real value;
  decode(bits, value);
  return value;
}

// Moved by one access, or by one for each 16 bytes when a destination is wider than its source.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <class T, int N>
ROPE_FN T get(Pack<T, N> pack, int i) {
  return pack.at[i];
}

template <class T, int N>
ROPE_FN void set_two(ROPE_LOCAL Pack<T, N>& pack, int i, T first, T second) {
  pack.at[i] = first;
  pack.at[i + 1] = second;
}

// Held as words, or the compiler spends 48 instructions on giving each value a register of its own.
#define ROPE_PACK_OF_WORDS(N)                                                                  \
  template <>                                                                                  \
  struct alignas(2 * N) Pack<u16, N> {                                                         \
    u32 words[N / 2];                                                                          \
  };                                                                                           \
  ROPE_FN u16 get(Pack<u16, N> pack, int i) { return u16(pack.words[i / 2] >> (i % 2 * 16)); } \
  ROPE_FN void set_two(ROPE_LOCAL Pack<u16, N>& pack, int i, u16 first, u16 second) {          \
    pack.words[i / 2] = u32(first) | u32(second) << 16;                                        \
  }
ROPE_PACK_OF_WORDS(4)
ROPE_PACK_OF_WORDS(8)

template <class T, int N, class Index>
ROPE_FN Pack<T, N> load(ROPE_BUFFER const char* buffer, Index pack) {
  return reinterpret_cast<ROPE_BUFFER const Pack<T, N>*>(buffer)[pack];
}

template <class T, int N, class Index>
ROPE_FN void store(ROPE_BUFFER char* buffer, Index pack, Pack<T, N> values) {
  reinterpret_cast<ROPE_BUFFER Pack<T, N>*>(buffer)[pack] = values;
}

// The dtype of position ids or of slots.
enum { ID_ABSENT = 0, ID_U32 = 1, ID_I64 = 2, ID_F32 = 3, ID_I32 = 4 };

// An id of any integer dtype, in 64-bit two's complement.
template <class Index>
ROPE_FN u64 load_integer(ROPE_BUFFER const char* ids, u32 kind, Index at) {
  if (kind == ID_I64) return load<u64, 1>(ids, at).at[0];
  const u32 bits = load<u32, 1>(ids, at).at[0];
  return kind == ID_I32 ? u64(i64(int(bits))) : u64(bits);
}

// A thread's index along one axis of the work, and how many threads that axis has.
struct Axis {
  u32 index, count;
};

// A team is the lanes that share a head.
struct Place {
  Axis lane, team, token, batch;
};

// A block (Metal's threadgroup) is lanes by teams by tokens. The grid of blocks is tokens by teams
// by batch rows, since only its first dimension may be long. So no index needs a division.
ROPE_FN Place find_place(uint3 block, uint3 blocks, uint3 member, uint3 members) {
  const Place place = {{member.x, members.x},
                       {block.y * members.y + member.y, blocks.y * members.y},
                       {block.x * members.z + member.z, blocks.x * members.z},
                       {block.z, blocks.z}};
  return place;
}
