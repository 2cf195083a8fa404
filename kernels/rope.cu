// CUDA's number formats and entry points.
//
// NVRTC finds no headers at run time, so there are no toolkit includes, and src/ops/cuda.rs puts
// ours in front of this file. The branches without __CUDA_ARCH__ are for running on the host.
#ifndef ROPE_PRELUDE
#include "prelude.h"
#include "rope.h"
#include "table.h"
#endif

// One instruction rounds two values into one register.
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

#define PLACE find_place(blockIdx, gridDim, threadIdx, blockDim)

#define FULL(name, Index, ...)                                                  \
  extern "C" __global__ void name(const __grid_constant__ Launch<Index> launch, \
                                  const __grid_constant__ Buffers buffers) {    \
    __VA_ARGS__(launch, buffers, PLACE);                                        \
  }
#define PLAIN FULL

struct TableBuffers {
  void* table;
  const char* ids;
};

#define TABLE(name, Real)                                                         \
  extern "C" __global__ void name(const __grid_constant__ TableLaunch launch,     \
                                  const TableBuffers buffers) {                   \
    rope_table(launch, static_cast<Real*>(buffers.table), buffers.ids, PLACE);    \
  }

// A thread takes one head: without the loop it needs fewer registers, so more loads are in flight.
ROPE_KERNELS(f32, Native<float>, 4, false)
ROPE_KERNELS(bf16, Bf16, 8, false)
ROPE_KERNELS(f16, F16, 8, false)
ROPE_KERNELS(f64, Native<double>, 2, false)
TABLE(rope_table_f32, float)
TABLE(rope_table_f64, double)
