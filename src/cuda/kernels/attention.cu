// Flash attention with operands straight from memory into fragments: the shortest path for few
// queries. Each warp takes 16 queries and every KEY_WARPS-th run of keys.
//
// The order of a sum's terms is free, and so is that of the output's columns. Both are chosen so
// that a thread reads 16 bytes at once, and scores are already laid out as weights.
#include "attention.cuh"

constexpr int QUERY_WARPS = WARPS / KEY_WARPS, ROWS = 16 * QUERY_WARPS, KEY_BLOCKS = RUN / 8;
constexpr bool IS_FLOAT = sizeof(T) == 4;
// A chunk of a head is four pieces, one for each part; one of a value is eight, one for each quad.
constexpr int HEAD_CHUNKS = (Key::SIZE + 4 * PIECE - 1) / (4 * PIECE);
constexpr int VALUE_CHUNKS = (Value::SIZE + 8 * PIECE - 1) / (8 * PIECE);
// While registers suffice, all of a run's loads are under way before the first product.
constexpr bool LOADS_EARLY = HEAD_CHUNKS <= 4 && VALUE_CHUNKS <= 2;
constexpr bool MAY_SKIP = KEY_WARPS == 1 && !ONE_RUN;

using Piece = Lanes<u32, 4>;

template <int COUNT>
__forceinline__ void set_word(Fragment<COUNT> &fragment, int i, u32 word) {
  if (EXACT) fragment.set(i, __uint_as_float(word));
  if (!EXACT) fragment.high[i] = IS_FLOAT ? word + 0x1000 : word;  // TF32 drops the low 13 bits
}

// Tensor cores round towards zero, so exact sums are kept outside them.
template <int STEPS, class Right>
__forceinline__ void accumulate(float (&sum)[4], const Fragment<4> (&left)[STEPS], Right word) {
  float part[4];
  EACH (i, 4) part[i] = EXACT ? 0 : sum[i];
  EACH (step, STEPS) {
    Fragment<2> right;
    EACH (i, 2) set_word(right, i, word(step, i));
    multiply_add<T, EXACT>(part, left[step], right);
  }
  EACH (i, 4) sum[i] = EXACT ? sum[i] + part[i] : part[i];
}

struct Operands {
  const Args &a;
  const Place<ROWS> &at;
  const int quad = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
  Piece queries[HEAD_CHUNKS][2], keys[HEAD_CHUNKS][KEY_BLOCKS], values[VALUE_CHUNKS][KEY_BLOCKS][2];

  template <class Operand>
  __forceinline__ Piece load_by_key(Index key, int piece) {
    return bit_cast<Piece>(load_piece<Operand>(a, at.batch, key, at.key_head, piece, key < KEYS));
  }

  __forceinline__ void load_queries(int chunk) {
    EACH (half, 2)
      queries[chunk][half] = bit_cast<Piece>(
          load_piece<Query>(a, at.batch, at.rows[half], at.head, 4 * chunk + part, true));
  }

  __forceinline__ void load_keys(Index first, int chunk) {
    EACH (j, KEY_BLOCKS) keys[chunk][j] = load_by_key<Key>(first + 8 * j + quad, 4 * chunk + part);
  }

  __forceinline__ void load_values(Index first, int chunk) {
    EACH (j, KEY_BLOCKS)
      EACH (c, 2)
        values[chunk][j][c] = load_by_key<Value>(first + 8 * j + 2 * part + c, 8 * chunk + quad);
  }

  __forceinline__ void score(Index first, float (&scores)[KEY_BLOCKS][4]) {
    EACH (chunk, HEAD_CHUNKS) {
      if (!LOADS_EARLY) load_queries(chunk), load_keys(first, chunk);
      Fragment<4> left[2];
      EACH (step, 2)
        EACH (i, 4) set_word(left[step], i, queries[chunk][i % 2].lanes[2 * step + i / 2]);
      EACH (j, KEY_BLOCKS)
        accumulate(scores[j], left,
                   [&](int step, int i) { return keys[chunk][j].lanes[2 * step + i]; });
    }
  }

  // mixed[PIECE * chunk + e][2 * half + c] is element e of piece 8 * chunk + 2 * part + c.
  __forceinline__ void mix(Index first, const float (&weights)[KEY_BLOCKS][4],
                           float (&mixed)[VALUE_CHUNKS * PIECE][4]) {
    Fragment<4> left[IS_FLOAT ? KEY_BLOCKS : KEY_BLOCKS / 2];
    if constexpr (IS_FLOAT) {
      EACH (j, KEY_BLOCKS)
        EACH (i, 4) set_word(left[j], i, __float_as_uint(weights[j][i % 2 * 2 + i / 2]));
    } else {
      EACH (j, KEY_BLOCKS / 2) pack_weights(left[j].high, weights[2 * j], weights[2 * j + 1]);
    }
    EACH (chunk, VALUE_CHUNKS) {
      if (!LOADS_EARLY) load_values(first, chunk);
      EACH (e, PIECE)
        accumulate(mixed[PIECE * chunk + e], left, [&](int step, int i) {
          if constexpr (IS_FLOAT) return values[chunk][step][i].lanes[e];
          const Piece(&pair)[2] = values[chunk][2 * step + i];
          return __byte_perm(pair[0].lanes[e / 2], pair[1].lanes[e / 2], e % 2 ? 0x7632 : 0x5410);
        });
    }
  }
};

using Row = Partial<VALUE_CHUNKS * 8 * PIECE, 4>;
using RunningSums = Sums<VALUE_CHUNKS * PIECE>;

__forceinline__ void save(const RunningSums &sums, Row *rows) {
  const int quad = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
  EACH (half, 2) {
    Row &own = rows[quad + 8 * half];
    const float2 statistics = sums.statistics(half);
    if (!part) own.statistics = statistics;
    EACH (chunk, VALUE_CHUNKS)
      EACH (c, 2) {
        Lanes<float, PIECE> piece;
        EACH (e, PIECE) piece.lanes[e] = sums.mixed[PIECE * chunk + e][2 * half + c];
        if ((8 * chunk + 2 * part + c) * PIECE < Value::SIZE)
          store(own.mixed, 8 * chunk + 2 * part + c, piece);
      }
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) attention(const __grid_constant__ Args a) {
  extern __shared__ Row partials[][ROWS];
  const int key_warp = threadIdx.x / 32 % KEY_WARPS,
            query_warp = threadIdx.x / 32 / KEY_WARPS % QUERY_WARPS;
  const Place<ROWS> at(a, query_warp);
  const Index top = at.top + 16 * query_warp, end = top < QUERIES ? keys_seen(a, top + 15) : 0;
  await_inputs_after(a, at.batch | at.key_head | at.rows[1]);

  Operands operands{a, at};
  RunningSums sums;
  EACH (chunk, LOADS_EARLY * HEAD_CHUNKS) operands.load_queries(chunk);
#pragma unroll 1
  for (Index first = key_warp * RUN; ONE_RUN || first < end; first += KEY_WARPS * RUN) {
    Masks<KEY_BLOCKS> masks = {};
    EACH (chunk, LOADS_EARLY * HEAD_CHUNKS) operands.load_keys(first, chunk);
    EACH (chunk, LOADS_EARLY * VALUE_CHUNKS) operands.load_values(first, chunk);
    if (MASKED) masks.read(a, at, first);
    float scores[KEY_BLOCKS][4] = {};
    operands.score(first, scores);
    if (MASKED) masks.apply(a, scores);
    hide_unseen(a, at, first, scores);
    if (!sums.weigh<MAY_SKIP, ONE_RUN>(a, scores)) continue;
    if (!ONE_RUN) sums.rescale();
    operands.mix(first, scores, sums.mixed);
    if (ONE_RUN) break;
  }
  save(sums, partials[key_warp] + 16 * query_warp);
  __syncthreads();
  write_results<KEY_WARPS>(a, at, KEY_WARPS, threadIdx.x, 32 * WARPS,
                           [&](int part, int row) { return &partials[part][row]; });
}
