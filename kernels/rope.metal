// Metal's entry points. src/ops/metal.rs puts our headers in front of this file.
#ifndef ROPE_PRELUDE
#include "prelude.h"
#include "formats.h"
#include "arguments.h"
#include "store.h"
#include "rope.h"
#include "table.h"
#endif

#define POSITION                                   \
  uint3 block [[threadgroup_position_in_grid]],    \
  uint3 blocks [[threadgroups_per_grid]],          \
  uint3 member [[thread_position_in_threadgroup]], \
  uint3 members [[threads_per_threadgroup]]
#define PLACE find_place(block, blocks, member, members)

// Metal's compiler may assume that two arguments do not overlap, while in place they are one
// buffer. That is harmless here: every value that is stored depends on the load that it replaces.
#define TENSORS                             \
  device const char* cosines [[buffer(1)]], \
  device const char* sines [[buffer(2)]],   \
  device const char* src0 [[buffer(3)]],    \
  device const char* src1 [[buffer(4)]],    \
  device const char* src2 [[buffer(5)]],    \
  device char* dst0 [[buffer(6)]],          \
  device char* dst1 [[buffer(7)]],          \
  device char* dst2 [[buffer(8)]]

#define WEIGHTS_AND_SLOTS                     \
  device const char* weights0 [[buffer(9)]],  \
  device const char* weights1 [[buffer(10)]], \
  device const char* weights2 [[buffer(11)]], \
  device const char* slots0 [[buffer(12)]],   \
  device const char* slots1 [[buffer(13)]],   \
  device const char* slots2 [[buffer(14)]]

#define PLAIN(name, Index, ...)                                                               \
  kernel void name(POSITION, constant Launch<Index>& launch [[buffer(0)]], TENSORS) {         \
    const Buffers buffers = {cosines, sines, {src0, src1, src2}, {dst0, dst1, dst2}, {}, {}}; \
    __VA_ARGS__(launch, buffers, PLACE);                                                      \
  }

#define FULL(name, Index, ...)                                                          \
  kernel void name(POSITION, constant Launch<Index>& launch [[buffer(0)]], TENSORS,     \
                   WEIGHTS_AND_SLOTS) {                                                 \
    const Buffers buffers = {cosines, sines, {src0, src1, src2}, {dst0, dst1, dst2},    \
                             {weights0, weights1, weights2}, {slots0, slots1, slots2}}; \
    __VA_ARGS__(launch, buffers, PLACE);                                                \
  }

// Integer multiplies are slow on Apple's GPUs, so a thread spreads its set-up over several heads.
ROPE_KERNELS(f32, Native<float>, 4, true)
ROPE_16_BIT_KERNELS(bf16, Bf16, true)
ROPE_16_BIT_KERNELS(f16, F16, true)

kernel void rope_table_f32(POSITION, constant TableLaunch& launch [[buffer(0)]],
                           device float* table [[buffer(1)]],
                           device const char* ids [[buffer(2)]]) {
  rope_table(launch, table, ids, PLACE);
}
