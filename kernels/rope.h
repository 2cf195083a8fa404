// What one GPU thread does to norm, rotate and store its share of a head.
//
// A head is read in packs of N channels: 16 bytes, or one channel where the strides allow no more.
// Each thread, or lane, takes two packs, and touches no others, so working in place is safe. With
// half-split pairs, six packs that turn and four that do not, the lanes are:
//
//     pack    0  1  2  3  4  5  6  7  8  9
//     lane    0  1  2  0  1  2  3  4  3  4
//             `- turning ----'  `- passing-'
//
// Interleaved pairs are shared out in the same way, so that neighbours touch adjacent memory.

// src/ops/launch/arguments.rs documents these structs, and a test holds the two to one layout.

template <class Index>
struct Strides {
  Index offset, batch, head, token, channel;
};

template <class Index>
struct Norm {
  u64 epsilon, inverse_dim, weight_bias;
  Index kind, offset, stride, padding;
};

template <class Index>
struct Pages {
  Index kind, offset, batch_stride, token_stride, capacity, block_size;
};

template <class Index>
struct Operand {
  Index first_team, teams, heads, lanes, turning_lanes, passing_packs;
  Strides<Index> src, dst;
  Index scatters, run, run_stride, padding;
  Norm<Index> norm;
  Pages<Index> pages;
};

template <class Index>
struct Launch {
  u64 cos_scale, sin_scale;
  Index batch, teams, tokens, start, span, padding;
  Index cos_offset, sin_offset, table_batch_stride, table_token_stride;
  Operand<Index> operands[3];
};

enum { WEIGHT_ABSENT = 0, WEIGHT_STORED = 1, WEIGHT_F32 = 2 };

// No pointer is restricted: in place, a source is its destination.
struct Buffers {
  ROPE_BUFFER const char* table;
  ROPE_BUFFER const char* src[3];
  ROPE_BUFFER char* dst[3];
  ROPE_BUFFER const char* weights[3];
  ROPE_BUFFER const char* slots[3];
};

#ifdef __METAL_VERSION__
// Here the struct is a local variable, which indexing would move from registers to memory.
#define ROPE_PICK(array, i) ((i) == 0 ? (array)[0] : (i) == 1 ? (array)[1] : (array)[2])
#else
#define ROPE_PICK(array, i) (array)[i]
#endif

// Teams are numbered through all the operands.
template <class Index>
ROPE_FN u32 operand_of(ROPE_PARAMS Launch<Index>& launch, Index team) {
  return u32(team >= launch.operands[1].first_team) + u32(team >= launch.operands[2].first_team);
}

template <class Index>
ROPE_FN Index head_start(ROPE_PARAMS Strides<Index>& strides, Index batch, Index head,
                         Index token) {
  return strides.offset + batch * strides.batch + head * strides.head + token * strides.token;
}

// A lane's two packs. They are the same one when an odd number pass through.
template <class Index>
struct Lane {
  Index low, high;
  bool turns;
};

template <int N, class Index>
ROPE_FN Lane<Index> find_lane(ROPE_PARAMS Launch<Index>& launch,
                              ROPE_PARAMS Operand<Index>& operand, Index index) {
  Lane<Index> lane;
  lane.turns = index < operand.turning_lanes;
  if (lane.turns) {
    // Each earlier block of pairs puts one more span in front. Axial RoPE has one for each axis.
    lane.low = launch.start + index;
    if (N == 1 && launch.span == 1) {
      lane.low += index;
    } else {
#pragma unroll 1
      for (Index end = launch.span; end <= index; end += launch.span) lane.low += launch.span;
    }
    lane.high = lane.low + launch.span;
  } else {
    const Index low = index - operand.turning_lanes;
    const Index next = low + operand.lanes - operand.turning_lanes;
    const Index high = next < operand.passing_packs ? next : low;
    lane.low = low < launch.start ? low : low + 2 * operand.turning_lanes;
    lane.high = high < launch.start ? high : high + 2 * operand.turning_lanes;
  }
  return lane;
}

// A lane's channels as they are stored.
template <class F, int N>
struct Share {
  Pack<typename F::Stored, N> low, high;
};

// The same in the type of the arithmetic, the low pack first.
template <class F, int N>
struct Values {
  typename F::Real at[2 * N];
};

template <class F, int N, class Index>
ROPE_FN Share<F, N> load_share(ROPE_BUFFER const char* src, Index start, Index stride,
                               Lane<Index> lane) {
  const Share<F, N> share = {load<typename F::Stored, N>(src, start + lane.low * stride),
                             load<typename F::Stored, N>(src, start + lane.high * stride)};
  return share;
}

template <class F, int N>
ROPE_FN Values<F, N> widen(Share<F, N> share) {
  Values<F, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    values.at[i] = F::widen(get(share.low, i));
    values.at[N + i] = F::widen(get(share.high, i));
  }
  return values;
}

template <class F, int N>
ROPE_FN Share<F, N> narrow(Values<F, N> values) {
  Share<F, N> share;
#pragma unroll
  for (int i = 0; i < 2 * N; i += 2) {
    typename F::Stored first, second;
    F::narrow(values.at[i], values.at[i + 1], first, second);
    set_two(i < N ? share.low : share.high, i % N, first, second);
  }
  return share;
}

template <class F>
ROPE_FN Share<F, 1> narrow(Values<F, 1> values) {
  Share<F, 1> share;
  F::narrow(values.at[0], values.at[1], share.low.at[0], share.high.at[0]);
  return share;
}

template <class F, int N>
struct Angles {
  typename F::Real cosines[N], sines[N];
};

// The table is read in halves of N entries, since that is how many pairs an interleaved pack holds.
template <class F, int N, bool INTERLEAVED, class Index>
ROPE_FN Angles<F, N> load_angles(ROPE_PARAMS Launch<Index>& launch, ROPE_BUFFER const char* table,
                                 Index batch, Index token, Index lane) {
  typedef typename F::Real Real;
  constexpr int HALF = (N + 1) / 2, PARTS = N / HALF;
  const Index row = batch * launch.table_batch_stride + token * launch.table_token_stride;
  Angles<F, N> angles;
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    const Index at = row + (INTERLEAVED ? lane + part * launch.span : lane * PARTS + part);
    const Pack<Real, HALF> cosines = load<Real, HALF>(table, launch.cos_offset + at);
    const Pack<Real, HALF> sines = load<Real, HALF>(table, launch.sin_offset + at);
#pragma unroll
    for (int i = 0; i < HALF; ++i) {
      angles.cosines[part * HALF + i] = cosines.at[i] * number<Real>(launch.cos_scale);
      angles.sines[part * HALF + i] = sines.at[i] * number<Real>(launch.sin_scale);
    }
  }
  return angles;
}

template <bool INTERLEAVED, class F, int N>
ROPE_FN Values<F, N> turn(Values<F, N> values, Angles<F, N> angles) {
#pragma unroll
  for (int pair = 0; pair < N; ++pair) {
    const int first = INTERLEAVED ? 2 * pair : pair, second = first + (INTERLEAVED ? 1 : N);
    const typename F::Real a = values.at[first], b = values.at[second];
    const typename F::Real cosine = angles.cosines[pair], sine = angles.sines[pair];
    values.at[first] = fused(a, cosine, -(b * sine));
    values.at[second] = fused(b, cosine, a * sine);
  }
  return values;
}

// The common case, with nothing that it does not need: adjacent channels, no norm and no pages.
// With REVISITS, a thread keeps its angles and goes on to every `operand.teams`th head.
template <class F, int N, bool INTERLEAVED, bool REVISITS>
ROPE_FN void rope_plain(ROPE_PARAMS Launch<u32>& launch, ROPE_LOCAL const Buffers& buffers,
                        Place place) {
  const u32 which = operand_of(launch, place.team.index);
  ROPE_PARAMS Operand<u32>& operand = launch.operands[which];
  const u32 batch = place.batch.index, token = place.token.index;
  u32 head = place.team.index - operand.first_team;
  if (head >= operand.teams || token >= launch.tokens || place.lane.index >= operand.lanes) return;

  ROPE_BUFFER const char* src = ROPE_PICK(buffers.src, which);
  ROPE_BUFFER char* dst = ROPE_PICK(buffers.dst, which);
  const Lane<u32> lane = find_lane<N>(launch, operand, place.lane.index);
  // The data has the longer way to come, so it is asked for before the table.
  Share<F, N> share = load_share<F, N>(src, head_start(operand.src, batch, head, token), 1u, lane);
  Angles<F, N> angles = {};
  if (lane.turns) {
    angles = load_angles<F, N, INTERLEAVED>(launch, buffers.table, batch, token, place.lane.index);
  }
  while (true) {
    if (lane.turns) share = narrow(turn<INTERLEAVED>(widen(share), angles));
    const u32 to = head_start(operand.dst, batch, head, token);
    store(dst, to + lane.low, share.low);
    store(dst, to + lane.high, share.high);
    head += operand.teams;
    if (!REVISITS || head >= operand.heads) return;
    share = load_share<F, N>(src, head_start(operand.src, batch, head, token), 1u, lane);
  }
}

// One over the root mean square of a head. The threads of a team are a power of two in number, and
// lie in one subgroup. All of them call this, those with no channels too, and get the same bits.
template <class F, int N, class Index>
ROPE_FN typename F::Real inverse_rms(ROPE_PARAMS Launch<Index>& launch,
                                     ROPE_PARAMS Operand<Index>& operand,
                                     ROPE_BUFFER const char* src, Index from, Axis threads) {
  typedef typename F::Real Real;
  Real sum = 0;
#pragma unroll 1
  for (Index index = threads.index; index < operand.lanes; index += threads.count) {
    const Lane<Index> lane = find_lane<N>(launch, operand, index);
    const Values<F, N> values = widen(load_share<F, N>(src, from, operand.src.channel, lane));
    Real low = 0, high = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      low = fused(values.at[i], values.at[i], low);
      high = fused(values.at[N + i], values.at[N + i], high);
    }
    sum += lane.high == lane.low ? low : low + high;
  }
#pragma unroll 1
  for (u32 bit = threads.count / 2; bit > 0; bit /= 2) sum += exchange(sum, bit);
  const Real epsilon = number<Real>(operand.norm.epsilon);
  return Real(1) / root(fused(sum, number<Real>(operand.norm.inverse_dim), epsilon));
}

template <class F, int N, class Index>
ROPE_FN Values<F, N> load_weights(ROPE_PARAMS Norm<Index>& norm, ROPE_BUFFER const char* weights,
                                  Lane<Index> lane) {
  if (norm.kind == WEIGHT_STORED) {
    return widen(load_share<F, N>(weights, norm.offset, norm.stride, lane));
  }
  // Eight f32 weights are more than one access moves.
  constexpr int WIDTH = N < 4 ? N : 4, PARTS = N / WIDTH;
  Values<F, N> values;
#pragma unroll
  for (int part = 0; part < 2 * PARTS; ++part) {
    const Index pack = norm.offset + (part < PARTS ? lane.low : lane.high) * norm.stride;
    const Pack<float, WIDTH> loaded = load<float, WIDTH>(weights, pack * PARTS + part % PARTS);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values.at[part * WIDTH + i] = loaded.at[i];
  }
  return values;
}

// A destination whose channels are not adjacent, such as vLLM's cache of values, is written one
// channel at a time. The sources are still read in packs.
template <class T, int N, class Index>
ROPE_FN void store_pack(ROPE_PARAMS Operand<Index>& operand, ROPE_BUFFER char* dst, Index to,
                        Index pack, Pack<T, N> values) {
  if (!operand.scatters) {
    store(dst, to + pack * operand.dst.channel, values);
    return;
  }
  Index run = 0, channel = pack * N;
  if (operand.run != 0) {
    run = channel / operand.run;
    channel -= run * operand.run;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Pack<T, 1> value = {{get(values, i)}};
    store(dst, to + run * operand.run_stride + channel * operand.dst.channel, value);
    if (++channel == operand.run) {
      channel = 0;
      ++run;
    }
  }
}

// All that can be asked of one head of one token.
template <class F, int N, bool INTERLEAVED, class Index>
ROPE_FN void visit_head(ROPE_PARAMS Launch<Index>& launch, ROPE_LOCAL const Buffers& buffers,
                        Index batch, Index team, Index token, Axis threads) {
  typedef typename F::Real Real;
  const u32 which = operand_of(launch, team);
  ROPE_PARAMS Operand<Index>& operand = launch.operands[which];
  const Index head = team - operand.first_team, from = head_start(operand.src, batch, head, token);
  ROPE_BUFFER const char* src = ROPE_PICK(buffers.src, which);

  // In a paged cache, the block and the place in it stand for the batch row and the token.
  Index block = batch, place = token;
  ROPE_PARAMS Pages<Index>& pages = operand.pages;
  if (pages.kind != ID_ABSENT) {
    const Index at = pages.offset + batch * pages.batch_stride + token * pages.token_stride;
    const u64 slot = load_integer(ROPE_PICK(buffers.slots, which), u32(pages.kind), at);
    if (slot >= pages.capacity) return;  // A negative slot reads as a huge one.
    block = Index(slot) / pages.block_size;
    place = Index(slot) - block * pages.block_size;
  }
  const Index to = head_start(operand.dst, block, head, place);

  // A norm reads the head twice, the second time from the cache.
  const bool norms = operand.norm.kind != WEIGHT_ABSENT;
  const Real factor = norms ? inverse_rms<F, N>(launch, operand, src, from, threads) : Real(1);
#pragma unroll 1
  for (Index index = threads.index; index < operand.lanes; index += threads.count) {
    const Lane<Index> lane = find_lane<N>(launch, operand, index);
    Share<F, N> share = load_share<F, N>(src, from, operand.src.channel, lane);
    Values<F, N> values = widen(share);
    if (norms) {
      const Values<F, N> weights =
          load_weights<F, N>(operand.norm, ROPE_PICK(buffers.weights, which), lane);
      const Real bias = number<Real>(operand.norm.weight_bias);
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) values.at[i] = values.at[i] * factor * (weights.at[i] + bias);
    }
    if (lane.turns) {
      values = turn<INTERLEAVED>(
          values, load_angles<F, N, INTERLEAVED>(launch, buffers.table, batch, token, index));
    }
    if (norms || lane.turns) share = narrow(values);
    store_pack(operand, ROPE_PICK(buffers.dst, which), to, lane.low, share.low);
    store_pack(operand, ROPE_PICK(buffers.dst, which), to, lane.high, share.high);
  }
}

template <class F, int N, bool INTERLEAVED>
ROPE_FN void rope_fused(ROPE_PARAMS Launch<u32>& launch, ROPE_LOCAL const Buffers& buffers,
                        Place place) {
  if (place.team.index >= launch.teams || place.token.index >= launch.tokens) return;
  visit_head<F, N, INTERLEAVED>(launch, buffers, place.batch.index, place.team.index,
                                place.token.index, place.lane);
}

// For tensors whose indices need 64 bits, or whose sizes exceed the grid's.
template <class F>
ROPE_FN void rope_wide(ROPE_PARAMS Launch<u64>& launch, ROPE_LOCAL const Buffers& buffers,
                       Place place) {
  for (u64 batch = place.batch.index; batch < launch.batch; batch += place.batch.count) {
    for (u64 token = place.token.index; token < launch.tokens; token += place.token.count) {
      for (u64 team = place.team.index; team < launch.teams; team += place.team.count) {
        visit_head<F, 1, false>(launch, buffers, batch, team, token, place.lane);
      }
    }
  }
}

// The kernels of one dtype. A back end's PLAIN and FULL make an entry point that calls the function
// given last; only FULL ones have weights and slots.
#define ROPE_KERNELS(dtype, F, N, REVISITS)                                       \
  PLAIN(rope_packed_##dtype, u32, rope_plain<F, N, false, REVISITS>)              \
  PLAIN(rope_packed_interleaved_##dtype, u32, rope_plain<F, N, true, REVISITS>)   \
  FULL(rope_fused_##dtype, u32, rope_fused<F, N, false>)                          \
  FULL(rope_fused_interleaved_##dtype, u32, rope_fused<F, N, true>)               \
  FULL(rope_strided_##dtype, u32, rope_fused<F, 1, false>)                        \
  FULL(rope_wide_##dtype, u64, rope_wide<F>)
