// What one GPU thread does, in the C++ that CUDA and Metal have in common.
//
// rope.cu and rope.metal add their number formats and entry points. Threads share nothing and never
// wait for each other, so running them one by one on a CPU is a fair test.
#define ROPE_H

#ifdef __METAL_VERSION__
#include <metal_stdlib>
#define ROPE_FN inline
#define ROPE_BUFFER device
#define ROPE_PARAMS constant
#define ROPE_LOCAL thread
typedef ulong u64;
typedef long i64;
typedef ulong f64;  // Metal has no 64-bit float; this keeps the layout of the structs.
ROPE_FN float fused(float a, float b, float c) { return metal::fma(a, b, c); }
ROPE_FN uint to_bits(float value) { return as_type<uint>(value); }
ROPE_FN float from_bits(uint bits) { return as_type<float>(bits); }
#else
#define ROPE_FN __device__ __forceinline__
#define ROPE_BUFFER
#define ROPE_PARAMS const
#define ROPE_LOCAL
typedef unsigned long long u64;
typedef long long i64;
typedef double f64;
ROPE_FN float fused(float a, float b, float c) { return fmaf(a, b, c); }
ROPE_FN double fused(double a, double b, double c) { return fma(a, b, c); }
ROPE_FN unsigned int to_bits(float value) { return __float_as_uint(value); }
ROPE_FN float from_bits(unsigned int bits) { return __uint_as_float(bits); }
#endif
typedef unsigned int u32;
typedef unsigned short u16;

// src/ops documents these structs, and its tests hold them to the same layout, field by field.

struct Strides {
  u64 offset, batch, head, token, channel;
};

struct Operand {
  u64 heads, copies;
  Strides src, dst;
};

struct Plan {
  Operand operands[2];
  u64 batch, tokens, head_dim, start, pairs, block_pairs;
  u64 cos_offset, sin_offset, table_batch_stride, table_token_stride;
  f64 scale_f64[2];
  float scale_f32[2];
};

struct Launch {
  Plan plan;
  u64 lanes, turning_lanes, head_groups, work, threads;
};

struct RowsPlan {
  u64 batch, tokens, pairs;
  i64 start, step;
  u64 id_kind, id_offset, axis_stride, batch_stride, token_stride;
};

struct RowsLaunch {
  RowsPlan plan;
  u64 first_pair, pair_count, row_groups, work, threads;
  f64 radians[128];
  u64 fine[128], coarse[128];
  u32 axes[128];
};

enum { ID_U32 = 1, ID_I64 = 2, ID_F32 = 3 };

// A format says how a dtype is stored, and what it is computed in. (Metal has no inheritance.)

struct F32 {
  typedef float Real;
  typedef float Stored;
  static ROPE_FN float widen(float value) { return value; }
  static ROPE_FN float narrow(float value) { return value; }
};

// By integer arithmetic, for GPUs and language versions that have no bfloat.
struct PortableBf16 {
  typedef float Real;
  typedef u16 Stored;
  static ROPE_FN float widen(u16 bits) { return from_bits(u32(bits) << 16); }
  static ROPE_FN u16 narrow(float value) {
    const u32 bits = to_bits(value);
    if ((bits & 0x7fffffffu) > 0x7f800000u) return 0x7fff;
    return u16((bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
  }
};

ROPE_FN float scaled(float value, ROPE_PARAMS Plan& plan, int i) {
  return value * plan.scale_f32[i];
}

#ifndef __METAL_VERSION__
ROPE_FN double scaled(double value, const Plan& plan, int i) { return value * plan.scale_f64[i]; }
#endif

// Moved by one access.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T at[N];
};

template <int N, class T>
ROPE_FN Pack<T, N> load(ROPE_BUFFER const T* from) {
  return *reinterpret_cast<ROPE_BUFFER const Pack<T, N>*>(from);
}

template <int N, class T>
ROPE_FN void store(ROPE_BUFFER T* to, Pack<T, N> pack) {
  *reinterpret_cast<ROPE_BUFFER Pack<T, N>*>(to) = pack;
}

template <class F>
ROPE_FN void turn(ROPE_LOCAL typename F::Stored& first, ROPE_LOCAL typename F::Stored& second,
                  typename F::Real cosine, typename F::Real sine) {
  const typename F::Real a = F::widen(first), b = F::widen(second);
  first = F::narrow(fused(a, cosine, -(b * sine)));
  second = F::narrow(fused(b, cosine, a * sine));
}

// A thread's share of a head: N pairs in two packs of N channels, or one pack that passes through.
// Its cosines and sines stay in registers while it visits several heads.
template <class F, int N>
struct Lane {
  u64 batch, token, low, high;
  bool turns, interleaved;
  typename F::Real cosines[N], sines[N];
};

template <class F, int N>
ROPE_FN void find_lane(ROPE_LOCAL Lane<F, N>& lane, ROPE_PARAMS Launch& launch, u64 index,
                       ROPE_BUFFER const typename F::Real* table) {
  ROPE_PARAMS Plan& plan = launch.plan;
  lane.turns = index < launch.turning_lanes;
  lane.interleaved = N > 1 && plan.block_pairs == 1;
  if (!lane.turns) {
    const u64 passed = (index - launch.turning_lanes) * N;
    lane.low = passed < plan.start ? passed : passed + 2 * plan.pairs;
    return;
  }

  // Interleaved packs sit where half-split ones do, so that neighbours touch adjacent memory.
  const u64 pair = index * N, span = lane.interleaved ? plan.pairs : plan.block_pairs;
  lane.low = plan.start + pair + (span == plan.pairs ? 0 : pair / span * span);
  lane.high = lane.low + span;

  // Each of those holds half of this lane's pairs, so the rows are read in two halves.
  constexpr int HALF = (N + 1) / 2;
  const u64 row = lane.batch * plan.table_batch_stride + lane.token * plan.table_token_stride;
#pragma unroll
  for (int part = 0; part < N / HALF; ++part) {
    const u64 at = row + (lane.interleaved ? (pair + part * plan.pairs) / 2 : pair + part * HALF);
    const Pack<typename F::Real, HALF> cosines = load<HALF>(table + plan.cos_offset + at);
    const Pack<typename F::Real, HALF> sines = load<HALF>(table + plan.sin_offset + at);
#pragma unroll
    for (int i = 0; i < HALF; ++i) {
      lane.cosines[part * HALF + i] = scaled(cosines.at[i], plan, 0);
      lane.sines[part * HALF + i] = scaled(sines.at[i], plan, 1);
    }
  }
}

// Visits every `stride`th head from `head`, and returns how far past the last head that leads.
template <class F, int N>
ROPE_FN u64 visit_heads(ROPE_LOCAL const Lane<F, N>& lane, ROPE_PARAMS Operand& operand, u64 head,
                        u64 stride, ROPE_BUFFER const typename F::Stored* src,
                        ROPE_BUFFER typename F::Stored* dst) {
  const u64 src_step = N > 1 ? 1 : operand.src.channel, dst_step = N > 1 ? 1 : operand.dst.channel;
  src += operand.src.offset + lane.batch * operand.src.batch + lane.token * operand.src.token;
  dst += operand.dst.offset + lane.batch * operand.dst.batch + lane.token * operand.dst.token;
#pragma unroll 1
  for (; head < operand.heads; head += stride) {
    ROPE_BUFFER const typename F::Stored* from = src + head * operand.src.head;
    ROPE_BUFFER typename F::Stored* to = dst + head * operand.dst.head;
    if (!lane.turns) {
      if (operand.copies) store<N>(to + lane.low * dst_step, load<N>(from + lane.low * src_step));
      continue;
    }
    Pack<typename F::Stored, N> low = load<N>(from + lane.low * src_step);
    Pack<typename F::Stored, N> high = load<N>(from + lane.high * src_step);
    if (lane.interleaved) {
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        turn<F>(low.at[2 * i], low.at[2 * i + 1], lane.cosines[i], lane.sines[i]);
        turn<F>(high.at[2 * i], high.at[2 * i + 1], lane.cosines[N / 2 + i], lane.sines[N / 2 + i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) turn<F>(low.at[i], high.at[i], lane.cosines[i], lane.sines[i]);
    }
    store<N>(to + lane.low * dst_step, low);
    store<N>(to + lane.high * dst_step, high);
  }
  return head - operand.heads;
}

// N is 1 for any strides, or what fills 16 bytes when the planner found everything aligned.
template <class F, int N>
ROPE_FN void rope_rotate(ROPE_BUFFER const typename F::Stored* q_src,
                         ROPE_BUFFER typename F::Stored* q_dst,
                         ROPE_BUFFER const typename F::Stored* k_src,
                         ROPE_BUFFER typename F::Stored* k_dst,
                         ROPE_BUFFER const typename F::Real* table, ROPE_PARAMS Launch& launch,
                         u64 index) {
  for (; index < launch.work; index += launch.threads) {
    const u64 group = index / launch.lanes, row = group / launch.head_groups;
    Lane<F, N> lane = {};
    lane.batch = row / launch.plan.tokens;
    lane.token = row - lane.batch * launch.plan.tokens;
    find_lane<F, N>(lane, launch, index - group * launch.lanes, table);

    // The heads of k are numbered on from those of q.
    u64 head = group - row * launch.head_groups;
    head = visit_heads<F, N>(lane, launch.plan.operands[0], head, launch.head_groups, q_src, q_dst);
    visit_heads<F, N>(lane, launch.plan.operands[1], head, launch.head_groups, k_src, k_dst);
  }
}

struct Position {
  u64 whole;       // Two's complement.
  float fraction;  // Between -1 and 1.
  bool valid;      // False for an f32 id that is NaN or beyond 2^63.
};

ROPE_FN Position find_position(ROPE_PARAMS RowsPlan& plan, ROPE_BUFFER const u32* ids, u64 axis,
                               u64 row) {
  const u64 batch = row / plan.tokens, token = row - batch * plan.tokens;
  const u64 at = plan.id_offset + axis * plan.axis_stride + batch * plan.batch_stride +
                 token * plan.token_stride;
  Position position = {u64(plan.start) + u64(plan.step) * token, 0.0f, true};
  if (plan.id_kind == ID_U32) {
    position.whole += ids[at];
  } else if (plan.id_kind == ID_I64) {
    position.whole += ids[2 * at] | (u64(ids[2 * at + 1]) << 32);
  } else if (plan.id_kind == ID_F32) {
    position.valid = (ids[at] & 0x7fffffffu) < 0x5f000000u;
    const float id = position.valid ? from_bits(ids[at]) : 0.0f;
    position.whole += u64(i64(id));
    position.fraction = id - float(i64(id));
  }
  return position;
}

// The arithmetic of src/ops/cpu/rows.rs: a wrapping multiply drops the whole turns exactly, and a
// Taylor series about the nearest quarter turn does the rest. No library's sine is relied on.
ROPE_FN void write_cos_sin(ROPE_PARAMS RowsLaunch& launch, u64 pair, Position position,
                           ROPE_BUFFER float* cosine, ROPE_BUFFER float* sine) {
  const u64 fraction = u64(i64(position.fraction * 4294967296.0f));
  const u32 phase = u32((position.whole * launch.fine[pair] + fraction * launch.coarse[pair]) >> 32);
  const u32 quarter = (phase + (1u << 29)) >> 30;
  const float x = float(int(phase - (quarter << 30))) * (6.28318531f / 4294967296.0f);
  const float x2 = position.valid ? x * x : from_bits(0x7fc00000u);
  float s = fused(x2, 1.0f / 362880.0f, -1.0f / 5040.0f);
  s = fused(x2, s, 1.0f / 120.0f);
  s = fused(x2, s, -1.0f / 6.0f);
  s = fused(x * x2, s, x);
  float c = fused(x2, -1.0f / 3628800.0f, 1.0f / 40320.0f);
  c = fused(x2, c, -1.0f / 720.0f);
  c = fused(x2, c, 1.0f / 24.0f);
  c = fused(x2, c, -0.5f);
  c = fused(x2, c, 1.0f);
  const float sign = (quarter & 2u) ? -1.0f : 1.0f;
  *cosine = sign * ((quarter & 1u) ? -s : c);
  *sine = sign * ((quarter & 1u) ? c : s);
}

#ifndef __METAL_VERSION__
ROPE_FN void write_cos_sin(const RowsLaunch& launch, u64 pair, Position position, double* cosine,
                           double* sine) {
  const double fraction = position.valid ? position.fraction : from_bits(0x7fc00000u);
  sincos((double(i64(position.whole)) + fraction) * launch.radians[pair], sine, cosine);
}
#endif

// A thread keeps one pair and visits every `row_groups`th row.
template <class Real>
ROPE_FN void rope_rows(ROPE_BUFFER Real* table, ROPE_BUFFER const u32* ids,
                       ROPE_PARAMS RowsLaunch& launch, u64 index) {
  ROPE_PARAMS RowsPlan& plan = launch.plan;
  const u64 rows = plan.batch * plan.tokens;
  for (; index < launch.work; index += launch.threads) {
    const u64 group = index / launch.pair_count, pair = index - group * launch.pair_count;
    for (u64 row = group; row < rows; row += launch.row_groups) {
      ROPE_BUFFER Real* cosine = table + row * plan.pairs + launch.first_pair + pair;
      const Position position = find_position(plan, ids, launch.axes[pair], row);
      write_cos_sin(launch, pair, position, cosine, cosine + rows * plan.pairs);
    }
  }
}
