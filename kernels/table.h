// What one GPU thread does to fill a table of cosines and sines.

// src/ops/launch/table.rs documents this struct, and a test holds the two to one layout.
struct TableLaunch {
  u64 batch, tokens, pairs, first_row, end_row, first_token, end_token, first_pair, pair_count;
  i64 start, step;
  u64 id_kind, id_offset, axis_stride, batch_stride, token_stride;
  f64 scale;
  u64 scale_bits;
  f64 radians[128];
  u64 fine[128], coarse[128];
  u32 axes[128];
};

struct Position {
  u64 whole;       // Two's complement.
  float fraction;  // Between -1 and 1.
  bool valid;      // False for an f32 id that is NaN or beyond 2^63.
};

ROPE_FN Position find_position(ROPE_PARAMS TableLaunch& launch, ROPE_BUFFER const char* ids,
                               u64 axis, u64 batch, u64 token) {
  const u64 at = launch.id_offset + axis * launch.axis_stride + batch * launch.batch_stride +
                 token * launch.token_stride;
  Position position = {u64(launch.start) + u64(launch.step) * token, 0.0f, true};
  if (launch.id_kind == ID_F32) {
    const u32 bits = load<u32, 1>(ids, at).at[0];
    position.valid = (bits & 0x7fffffffu) < 0x5f000000u;
    const float id = position.valid ? from_bits(bits) : 0.0f;
    position.whole += u64(i64(id));
    position.fraction = id - float(i64(id));
  } else if (launch.id_kind != ID_ABSENT) {
    position.whole += load_integer(ids, u32(launch.id_kind), at);
  }
  return position;
}

// The arithmetic of src/ops/cpu/trigonometry.rs: a wrapping multiply drops the whole turns
// exactly, and a Taylor series about the nearest quarter turn does the rest. No library's sine is
// relied on.
ROPE_FN void write_cos_sin(ROPE_PARAMS TableLaunch& launch, u64 pair, Position position,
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
  const float size = number<float>(launch.scale_bits), scale = (quarter & 2u) ? -size : size;
  *cosine = scale * ((quarter & 1u) ? -s : c);
  *sine = scale * ((quarter & 1u) ? c : s);
}

#ifndef __METAL_VERSION__
ROPE_FN void write_cos_sin(const TableLaunch& launch, u64 pair, Position position, double* cosine,
                           double* sine) {
  const double fraction = position.valid ? position.fraction : from_bits(0x7fc00000u);
  double c, s;
  sincos((double(i64(position.whole)) + fraction) * launch.radians[pair], &s, &c);
  *cosine = launch.scale * c;
  *sine = launch.scale * s;
}
#endif

// A thread keeps one pair, and visits as many tokens and batch rows as the grid leaves to it.
template <class Real>
ROPE_FN void rope_table(ROPE_PARAMS TableLaunch& launch, ROPE_BUFFER Real* table,
                        ROPE_BUFFER const char* ids, Place place) {
  const u64 pair = place.team.index * place.lane.count + place.lane.index;
  if (pair >= launch.pair_count) return;
  const u64 axis = launch.axes[pair], plane = launch.batch * launch.tokens * launch.pairs;
  table += launch.first_pair + pair;
  const u64 first_row = launch.first_row + place.batch.index;
  const u64 first_token = launch.first_token + place.token.index;
  for (u64 batch = first_row; batch < launch.end_row; batch += place.batch.count) {
    for (u64 token = first_token; token < launch.end_token; token += place.token.count) {
      ROPE_BUFFER Real* cosine = table + (batch * launch.tokens + token) * launch.pairs;
      const Position position = find_position(launch, ids, axis, batch, token);
      write_cos_sin(launch, pair, position, cosine, cosine + plane);
    }
  }
}
