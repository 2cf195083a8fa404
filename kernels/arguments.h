// The arguments of a rotation kernel.
//
// src/ops/launch/arguments.rs documents these structs, and a test holds the two to one layout.

template <class Index>
struct Strides {
  Index offset, batch, head, token, channel;
};

template <class Index>
struct Norm {
  u64 epsilon, inverse_dim, weight_bias;
  Index kind, offset, stride, head_packs;
};

template <class Index>
struct Pages {
  Index kind, offset, batch_stride, token_stride, capacity, block_size;
};

template <class Index>
struct OperandArgs {
  u64 dst_scale;
  Index in_cache, first_team, heads, head_step, piece_bits, team_heads, lane_bits;
  Index lanes, rotating_lanes, passing_packs;
  Strides<Index> src, dst;
  Index scatters, run, run_stride, conversion;
  Norm<Index> norm;
  Pages<Index> pages;
};

template <class Index>
struct Launch {
  u64 cos_scale, sin_scale;
  Index batch, teams, tokens, start, span, table_is_narrow;
  Index cos_offset, sin_offset, table_batch_stride, table_token_stride;
  OperandArgs<Index> operands[3];
};

enum { TO_SAME = 0, TO_F32 = 1, TO_BF16 = 2, TO_F16 = 3, TO_F64 = 4, TO_F8E4M3 = 5 };
enum { WEIGHT_ABSENT = 0, WEIGHT_STORED = 1, WEIGHT_F32 = 2 };

// No pointer is restricted: in place, a source is its destination.
struct Buffers {
  ROPE_BUFFER const char* cosines;
  ROPE_BUFFER const char* sines;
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
