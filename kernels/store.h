// Writes one pack of a head to a destination of any strides and any dtype.

// Where a pack lies in its head, or a channel if the operand scatters.
template <class Index>
struct Spot {
  Index run, within;
};

template <class Index>
ROPE_FN Spot<Index> find_spot(ROPE_PARAMS OperandArgs<Index>& operand, Index index) {
  const Index run = operand.run == 0 ? 0 : index / operand.run;
  const Spot<Index> spot = {run, index - run * operand.run};
  return spot;
}

template <class Index>
ROPE_FN Index index_of(ROPE_PARAMS OperandArgs<Index>& operand, Index head, Spot<Index> spot) {
  return head + spot.run * operand.run_stride + spot.within * operand.dst.channel;
}

// A destination whose channels are not adjacent, such as vLLM's cache of values, is written one
// channel at a time. The sources are still read in packs.
template <class T, int N, class Index>
ROPE_FN void store_pack(ROPE_PARAMS OperandArgs<Index>& operand, ROPE_BUFFER char* dst, Index head,
                        Spot<Index> spot, Pack<T, N> values) {
  if (!operand.scatters) {
    store(dst, index_of(operand, head, spot), values);
    return;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Pack<T, 1> value = {{get(values, i)}};
    store(dst, index_of(operand, head, spot), value);
    if (++spot.within == operand.run) {
      spot.within = 0;
      ++spot.run;
    }
  }
}

// The channels of one pack, in the type of the arithmetic.
template <class Real, int N>
struct Channels {
  Real at[N];
};

template <class To, class Real, int N>
ROPE_FN Pack<To, N> cast(Channels<Real, N> channels) {
  Pack<To, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.at[i] = To(channels.at[i]);
  return pack;
}

template <class To, class Real, int N>
ROPE_FN Pack<typename To::Stored, N> round_to(Channels<Real, N> channels) {
  Pack<typename To::Stored, N> pack;
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    typename To::Stored first, second;
    To::narrow(for_narrowing(channels.at[i]), for_narrowing(channels.at[i + 1]), first, second);
    set_two(pack, i, first, second);
  }
  return pack;
}

template <class To, class Real>
ROPE_FN Pack<typename To::Stored, 1> round_to(Channels<Real, 1> channels) {
  Pack<typename To::Stored, 1> pack;
  typename To::Stored unused;
  To::narrow(for_narrowing(channels.at[0]), 0.0f, pack.at[0], unused);
  return pack;
}

// For a destination whose dtype is not the source's. Its packs have as many channels as the source's.
template <class Real, int N, class Index>
ROPE_FN void store_converted(ROPE_PARAMS OperandArgs<Index>& operand, ROPE_BUFFER char* dst, Index head,
                             Spot<Index> spot, Channels<Real, N> channels) {
  if (operand.conversion == TO_F8E4M3) {
#pragma unroll
    for (int i = 0; i < N; ++i) channels.at[i] /= number<Real>(operand.dst_scale);
    store_pack(operand, dst, head, spot, round_to<Fp8>(channels));
  } else if (operand.conversion == TO_F32) {
    store_pack(operand, dst, head, spot, cast<float>(channels));
#ifndef __METAL_VERSION__
  } else if (operand.conversion == TO_F64) {
    store_pack(operand, dst, head, spot, cast<double>(channels));
#endif
  } else {
    store_pack(operand, dst, head, spot,
               operand.conversion == TO_BF16 ? round_to<Bf16>(channels) : round_to<F16>(channels));
  }
}
