// What one GPU thread does to norm, rotate and store its share of a head.
//
// A head is read in packs of N channels: 16 bytes, or one channel where the strides allow no more.
// Each thread, or lane, takes two packs, and touches no others, so working in place is safe. With
// half-split pairs, six packs that rotate and four that do not, the lanes are:
//
//     pack    0  1  2  3  4  5  6  7  8  9
//     lane    0  1  2  0  1  2  3  4  3  4
//             `- rotating ---'  `- passing-'
//
// Interleaved pairs are shared out in the same way, so that neighbours touch adjacent memory.
//
// The threads of a head are a team, and all teams of a launch have one size. A head with many more
// lanes than the others is cut into pieces, with a team for each. But a normed head has one team,
// so beside it a team may take several narrow heads. Under a norm across heads, one team takes all
// the heads of a token, a few at a time.

// Teams are numbered through all the operands.
template <class Index>
ROPE_FN u32 operand_of(ROPE_PARAMS Launch<Index>& launch, Index team) {
  return u32(team >= launch.operands[1].first_team) + u32(team >= launch.operands[2].first_team);
}

// The first head that a thread visits, and its first lane there.
template <class Index>
struct Start {
  Index head, lane;
};

template <class Index>
ROPE_FN Start<Index> find_start(ROPE_PARAMS OperandArgs<Index>& operand, Index team, Axis threads) {
  const Index own = team - operand.first_team, head = own >> operand.piece_bits;
  const Index piece = own - (head << operand.piece_bits);
  const Start<Index> first = {head, piece * threads.count + threads.index};
  return first;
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
  bool rotates;
};

template <int N, class Index>
ROPE_FN Lane<Index> find_lane(ROPE_PARAMS Launch<Index>& launch,
                              ROPE_PARAMS OperandArgs<Index>& operand, Index index) {
  Lane<Index> lane;
  lane.rotates = index < operand.rotating_lanes;
  if (lane.rotates) {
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
    const Index low = index - operand.rotating_lanes;
    const Index next = low + operand.lanes - operand.rotating_lanes;
    const Index high = next < operand.passing_packs ? next : low;
    lane.low = low < launch.start ? low : low + 2 * operand.rotating_lanes;
    lane.high = high < launch.start ? high : high + 2 * operand.rotating_lanes;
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
template <class F, class Table, int N, bool INTERLEAVED, class Index>
ROPE_FN Angles<F, N> load_angles(ROPE_PARAMS Launch<Index>& launch,
                                 ROPE_LOCAL const Buffers& buffers, Index batch, Index token,
                                 Index lane) {
  typedef typename Table::Stored Entry;
  constexpr int HALF = (N + 1) / 2, PARTS = N / HALF;
  const Index row = batch * launch.table_batch_stride + token * launch.table_token_stride;
  Angles<F, N> angles;
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    const Index at = row + (INTERLEAVED ? lane + part * launch.span : lane * PARTS + part);
    const Pack<Entry, HALF> cosines = load<Entry, HALF>(buffers.cosines, launch.cos_offset + at);
    const Pack<Entry, HALF> sines = load<Entry, HALF>(buffers.sines, launch.sin_offset + at);
#pragma unroll
    for (int i = 0; i < HALF; ++i) {
      angles.cosines[part * HALF + i] = Table::widen(get(cosines, i));
      angles.sines[part * HALF + i] = Table::widen(get(sines, i));
    }
  }
  return angles;
}

template <class F, int N, class Index>
ROPE_FN Angles<F, N> scale(ROPE_PARAMS Launch<Index>& launch, Angles<F, N> angles) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    angles.cosines[i] *= number<typename F::Real>(launch.cos_scale);
    angles.sines[i] *= number<typename F::Real>(launch.sin_scale);
  }
  return angles;
}

template <bool INTERLEAVED, class F, int N>
ROPE_FN Values<F, N> rotate(Values<F, N> values, Angles<F, N> angles) {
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

// The common case, with nothing that it does not need: adjacent channels, one dtype, no norm and no
// pages. With REVISITS, a thread keeps its angles and goes on to every `operand.head_step`th head.
template <class F, class Table, int N, bool INTERLEAVED, bool REVISITS>
ROPE_FN void rope_plain(ROPE_PARAMS Launch<u32>& launch, ROPE_LOCAL const Buffers& buffers,
                        Place place) {
  const u32 which = operand_of(launch, place.team.index);
  ROPE_PARAMS OperandArgs<u32>& operand = launch.operands[which];
  const u32 batch = place.batch.index, token = place.token.index;
  const Start<u32> first = find_start(operand, place.team.index, place.lane);
  u32 head = first.head;
  if (head >= operand.head_step || token >= launch.tokens || first.lane >= operand.lanes) return;

  ROPE_BUFFER const char* src = ROPE_PICK(buffers.src, which);
  ROPE_BUFFER char* dst = ROPE_PICK(buffers.dst, which);
  const Lane<u32> lane = find_lane<N>(launch, operand, first.lane);
  // The data has the longer way to come, so it is asked for before the table.
  Share<F, N> share = load_share<F, N>(src, head_start(operand.src, batch, head, token), 1u, lane);
  Angles<F, N> angles = {};
  if (lane.rotates) {
    angles = load_angles<F, Table, N, INTERLEAVED>(launch, buffers, batch, token, first.lane);
    // A narrow table comes here only with scales of 1, and spends these instructions on widening.
    if (sizeof(typename Table::Stored) > 2) angles = scale(launch, angles);
  }
  while (true) {
    if (lane.rotates) share = narrow(rotate<INTERLEAVED>(widen(share), angles));
    const u32 to = head_start(operand.dst, batch, head, token);
    if (lane.high != lane.low) store(dst, to + lane.high, share.high);
    store(dst, to + lane.low, share.low);
    head += operand.head_step;
    if (!REVISITS || head >= operand.heads) return;
    share = load_share<F, N>(src, head_start(operand.src, batch, head, token), 1u, lane);
  }
}

// One over the root mean square of a team's heads. The threads of a team are a power of two in
// number, and lie in one subgroup. All of them call this, those with no channels too, and get the
// same bits.
template <class F, int N, class Index>
ROPE_FN typename F::Real inverse_rms(ROPE_PARAMS Launch<Index>& launch,
                                     ROPE_PARAMS OperandArgs<Index>& operand,
                                     ROPE_BUFFER const char* src, Index batch, Index token,
                                     Start<Index> first, Axis threads) {
  typedef typename F::Real Real;
  Real sum = 0;
#pragma unroll 1
  for (Index index = first.lane; index < operand.lanes; index += threads.count) {
    const Lane<Index> lane = find_lane<N>(launch, operand, index);
#pragma unroll 1
    for (Index head = first.head; head < operand.heads; head += operand.team_heads) {
      const Index from = head_start(operand.src, batch, head, token);
      const Values<F, N> values = widen(load_share<F, N>(src, from, operand.src.channel, lane));
      Real low = 0, high = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        low = fused(values.at[i], values.at[i], low);
        high = fused(values.at[N + i], values.at[N + i], high);
      }
      sum += lane.high == lane.low ? low : low + high;
      if (operand.norm.head_packs == 0) break;
    }
  }
#pragma unroll 1
  for (u32 bit = threads.count / 2; bit > 0; bit /= 2) sum += exchange(sum, bit);
  const Real epsilon = number<Real>(operand.norm.epsilon);
  return Real(1) / root(fused(sum, number<Real>(operand.norm.inverse_dim), epsilon));
}

template <class F, int N, class Index>
ROPE_FN Values<F, N> load_weights(ROPE_PARAMS Norm<Index>& norm, ROPE_BUFFER const char* weights,
                                  Index head, Lane<Index> lane) {
  const Index start = norm.offset + head * norm.head_packs * norm.stride;
  if (norm.kind == WEIGHT_STORED) return widen(load_share<F, N>(weights, start, norm.stride, lane));
  // Eight f32 weights are more than one access moves.
  constexpr int WIDTH = N < 4 ? N : 4, PARTS = N / WIDTH;
  Values<F, N> values;
#pragma unroll
  for (int part = 0; part < 2 * PARTS; ++part) {
    const Index pack = start + (part < PARTS ? lane.low : lane.high) * norm.stride;
    const Pack<float, WIDTH> loaded = load<float, WIDTH>(weights, pack * PARTS + part % PARTS);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) values.at[part * WIDTH + i] = loaded.at[i];
  }
  return values;
}

// A lane's channels in a destination that is its own source. Such a one never scatters.
template <class F, int N, class Index>
ROPE_FN Share<F, N> load_cached(ROPE_PARAMS OperandArgs<Index>& operand, ROPE_BUFFER const char* dst,
                                Index head, Lane<Index> lane) {
  const Share<F, N> share = {
      load<typename F::Stored, N>(dst, index_of(operand, head, find_spot(operand, lane.low))),
      load<typename F::Stored, N>(dst, index_of(operand, head, find_spot(operand, lane.high)))};
  return share;
}

template <class F, int N, class Index>
ROPE_FN Values<F, N> load_cached_fp8(ROPE_PARAMS OperandArgs<Index>& operand,
                                     ROPE_BUFFER const char* dst, Index head, Lane<Index> lane) {
  const Values<Fp8, N> stored = widen(load_cached<Fp8, N>(operand, dst, head, lane));
  Values<F, N> values;
#pragma unroll
  for (int i = 0; i < 2 * N; ++i) {
    values.at[i] = stored.at[i] * number<typename F::Real>(operand.dst_scale);
  }
  return values;
}

// `values` are the lane's results, and `share` is the same in the source's dtype.
template <class F, int N, class Index>
ROPE_FN void store_lane(ROPE_PARAMS OperandArgs<Index>& operand, ROPE_BUFFER char* dst, Index head,
                        Lane<Index> lane, Values<F, N> values, Share<F, N> share) {
  const Index unit = operand.scatters ? N : 1;
  if (operand.conversion == TO_SAME) {
    store_pack(operand, dst, head, find_spot(operand, lane.low * unit), share.low);
    if (lane.high == lane.low) return;
    store_pack(operand, dst, head, find_spot(operand, lane.high * unit), share.high);
    return;
  }
  // A loop, so that the kernel has one copy of the conversions.
#pragma unroll 1
  for (Index pack = lane.low;; pack = lane.high) {
    Channels<typename F::Real, N> channels;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      channels.at[i] = values.at[i];
      values.at[i] = values.at[N + i];
    }
    store_converted(operand, dst, head, find_spot(operand, pack * unit), channels);
    if (pack == lane.high) return;
  }
}

// All that can be asked of one team at one token.
template <class F, int N, bool INTERLEAVED, class Index>
ROPE_FN void visit_head(ROPE_PARAMS Launch<Index>& launch, ROPE_LOCAL const Buffers& buffers,
                        Index batch, Index team, Index token, Axis threads) {
  typedef typename F::Real Real;
  const u32 which = operand_of(launch, team);
  ROPE_PARAMS OperandArgs<Index>& operand = launch.operands[which];
  Start<Index> first = find_start(operand, team, threads);
  if (operand.team_heads > 1) {
    const Index neighbour = first.lane >> operand.lane_bits;
    first.head = first.head * operand.team_heads + neighbour;
    first.lane -= neighbour << operand.lane_bits;
  }
  ROPE_BUFFER const char* src = ROPE_PICK(buffers.src, which);
  ROPE_BUFFER char* dst = ROPE_PICK(buffers.dst, which);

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

  // A norm reads the head twice, the second time from the cache.
  const bool norms = operand.norm.kind != WEIGHT_ABSENT;
  const Real factor =
      norms ? inverse_rms<F, N>(launch, operand, src, batch, token, first, threads) : Real(1);
  const Index step = Index(threads.count) << operand.piece_bits;
  Index head = first.head, index = first.lane;
#pragma unroll 1
  while (head < operand.heads && index < operand.lanes) {
    const Lane<Index> lane = find_lane<N>(launch, operand, index);
    const Index from = head_start(operand.src, batch, head, token);
    const Index to = head_start(operand.dst, block, head, place);
    Share<F, N> share = {};
    Values<F, N> values;
    // Only keys that are computed in f32 come from fp8.
    if (sizeof(typename F::Stored) == 4 && operand.in_cache && operand.conversion == TO_F8E4M3) {
      values = load_cached_fp8<F, N>(operand, dst, to, lane);
    } else {
      share = operand.in_cache ? load_cached<F, N>(operand, dst, to, lane)
                               : load_share<F, N>(src, from, operand.src.channel, lane);
      values = widen(share);
    }
    if (norms) {
      const Values<F, N> weights =
          load_weights<F, N>(operand.norm, ROPE_PICK(buffers.weights, which), head, lane);
      const Real bias = number<Real>(operand.norm.weight_bias);
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) values.at[i] = values.at[i] * factor * (weights.at[i] + bias);
    }
    if (lane.rotates) {
      const Angles<F, N> angles =
          sizeof(typename F::Stored) < sizeof(Real) && launch.table_is_narrow
              ? load_angles<F, F, N, INTERLEAVED>(launch, buffers, batch, token, index)
              : load_angles<F, Native<Real>, N, INTERLEAVED>(launch, buffers, batch, token, index);
      values = rotate<INTERLEAVED>(values, scale(launch, angles));
    }
    if (norms || lane.rotates) share = narrow(values);
    store_lane(operand, dst, to, lane, values, share);
    index += step;
    if (index >= operand.lanes) {
      if (operand.norm.head_packs == 0) return;
      // A norm across heads goes on to the next. Keeping the first lane would cost a register.
      index &= step - 1;
      head += operand.team_heads;
    }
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

// A back end's PLAIN and FULL make an entry point that calls the function given last; only FULL
// ones have weights and slots.
#define ROPE_PACKED_KERNELS(suffix, F, Table, N, REVISITS)                   \
  PLAIN(rope_packed_##suffix, u32, rope_plain<F, Table, N, false, REVISITS>) \
  PLAIN(rope_packed_interleaved_##suffix, u32, rope_plain<F, Table, N, true, REVISITS>)

// The kernels of one dtype.
#define ROPE_KERNELS(dtype, F, N, REVISITS)                         \
  ROPE_PACKED_KERNELS(dtype, F, Native<F::Real>, N, REVISITS)       \
  FULL(rope_fused_##dtype, u32, rope_fused<F, N, false>)            \
  FULL(rope_fused_interleaved_##dtype, u32, rope_fused<F, N, true>) \
  FULL(rope_strided_##dtype, u32, rope_fused<F, 1, false>)          \
  FULL(rope_wide_##dtype, u64, rope_wide<F>)

// The cosines and sines of a 16-bit dtype may be as narrow as it is.
#define ROPE_16_BIT_KERNELS(dtype, F, REVISITS) \
  ROPE_KERNELS(dtype, F, 8, REVISITS)           \
  ROPE_PACKED_KERNELS(narrow_##dtype, F, F, 8, REVISITS)
