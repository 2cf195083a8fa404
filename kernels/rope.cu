// CUDA's entry points. src/ops/cuda/compile.rs puts our headers in front of this file.
#ifndef ROPE_PRELUDE
#include "prelude.h"
#include "formats.h"
#include "arguments.h"
#include "store.h"
#include "rope.h"
#include "table.h"
#endif

#define PLACE find_place(blockIdx, gridDim, threadIdx, blockDim)

#define ENTRY(bounds, name, Index, ...)                                                \
  extern "C" __global__ void bounds name(const __grid_constant__ Launch<Index> launch, \
                                         const __grid_constant__ Buffers buffers) {    \
    __VA_ARGS__(launch, buffers, PLACE);                                               \
  }

// Left alone on sm_80, the f16 kernels take 66 registers, which leaves room for one block fewer.
#if __CUDA_ARCH__ == 800
#define FULL(...) ENTRY(__launch_bounds__(256, 4), __VA_ARGS__)
#else
#define FULL(...) ENTRY(, __VA_ARGS__)
#endif

// These GPUs hold eight blocks of 256 threads at once, if a thread has at most 32 registers.
// So does sm_100, but there that bound makes the kernels spill.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900
#define PLAIN(...) ENTRY(__launch_bounds__(256, 8), __VA_ARGS__)
#else
#define PLAIN FULL
#endif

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
#define F32_KERNELS ROPE_KERNELS(f32, Native<float>, 4, false)
#define BF16_KERNELS ROPE_16_BIT_KERNELS(bf16, Bf16, false)
#define F16_KERNELS ROPE_16_BIT_KERNELS(f16, F16, false)
#define F64_KERNELS ROPE_KERNELS(f64, Native<double>, 2, false)
#define TABLE_KERNELS TABLE(rope_table_f32, float) TABLE(rope_table_f64, double)

// A program has NVRTC compile one group at a time, and so waits only for the dtypes that it uses.
#ifndef ROPE_WANTED
#define ROPE_WANTED F32_KERNELS BF16_KERNELS F16_KERNELS F64_KERNELS TABLE_KERNELS
#endif
ROPE_WANTED
