// Metal's number formats and entry points. src/ops/metal.rs puts rope.h in front of this file.
#ifndef ROPE_H
#include "rope.h"
#endif

struct F16 {
  typedef float Real;
  typedef half Stored;
  static ROPE_FN float widen(half value) { return float(value); }
  static ROPE_FN half narrow(float value) { return half(value); }
};

#define ROTATE(name, F, N)                                                   \
  kernel void name(device const F::Stored* q_src [[buffer(0)]],              \
                   device F::Stored* q_dst [[buffer(1)]],                    \
                   device const F::Stored* k_src [[buffer(2)]],              \
                   device F::Stored* k_dst [[buffer(3)]],                    \
                   device const float* table [[buffer(4)]],                  \
                   constant Launch& launch [[buffer(5)]],                    \
                   uint index [[thread_position_in_grid]]) {                 \
    rope_rotate<F, N>(q_src, q_dst, k_src, k_dst, table, launch, index);     \
  }

ROTATE(rope_packed_f32, F32, 4)
ROTATE(rope_packed_bf16, PortableBf16, 8)
ROTATE(rope_packed_f16, F16, 8)
ROTATE(rope_strided_f32, F32, 1)
ROTATE(rope_strided_bf16, PortableBf16, 1)
ROTATE(rope_strided_f16, F16, 1)

kernel void rope_rows_f32(device float* table [[buffer(0)]],
                          device const u32* ids [[buffer(1)]],
                          constant RowsLaunch& launch [[buffer(2)]],
                          uint index [[thread_position_in_grid]]) {
  rope_rows<float>(table, ids, launch, index);
}
