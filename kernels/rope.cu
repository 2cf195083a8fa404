// CUDA's number formats and entry points.
//
// NVRTC finds no headers at run time, so there are no toolkit includes, and src/ops/cuda.rs puts
// rope.h in front of this file. The branches without __CUDA_ARCH__ are for running on the host.
#ifndef ROPE_H
#include "rope.h"
#endif

struct Bf16 : PortableBf16 {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  static ROPE_FN u16 narrow(float value) {
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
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
  static ROPE_FN u16 narrow(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
#else
  static float widen(u16 bits);
  static u16 narrow(float value);
#endif
};

struct F64 {
  typedef double Real;
  typedef double Stored;
  static ROPE_FN double widen(double value) { return value; }
  static ROPE_FN double narrow(double value) { return value; }
};

ROPE_FN u64 thread_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

// No pointer is __restrict__: in place, a source is its destination.
#define ROTATE(name, F, N)                                                                   \
  extern "C" __global__ void name(const F::Stored* q_src, F::Stored* q_dst,                  \
                                  const F::Stored* k_src, F::Stored* k_dst,                  \
                                  const F::Real* table, const __grid_constant__ Launch launch) { \
    rope_rotate<F, N>(q_src, q_dst, k_src, k_dst, table, launch, thread_index());            \
  }

#define ROWS(name, Real)                                                           \
  extern "C" __global__ void name(Real* table, const u32* ids,                     \
                                  const __grid_constant__ RowsLaunch launch) {     \
    rope_rows<Real>(table, ids, launch, thread_index());                           \
  }

ROTATE(rope_packed_f32, F32, 4)
ROTATE(rope_packed_bf16, Bf16, 8)
ROTATE(rope_packed_f16, F16, 8)
ROTATE(rope_packed_f64, F64, 2)
ROTATE(rope_strided_f32, F32, 1)
ROTATE(rope_strided_bf16, Bf16, 1)
ROTATE(rope_strided_f16, F16, 1)
ROTATE(rope_strided_f64, F64, 1)
ROWS(rope_rows_f32, float)
ROWS(rope_rows_f64, double)
