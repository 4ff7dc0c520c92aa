// Flash attention by warp-wide products. Keys and values pass through shared memory in spans, two
// at a time. Each warp takes 16 queries and every KEY_WARPS-th run of keys. With ONE_RUN there are
// no more keys than one run for each.
#include "attention.cuh"

constexpr int QUERY_WARPS = WARPS / KEY_WARPS, ROWS = 16 * QUERY_WARPS, KEY_BLOCKS = RUN / 8;
constexpr int STAGES = ONE_RUN ? 1 : 2;
constexpr bool IS_FLOAT = sizeof(T) == 4, STAGES_MASK = MASKED && MASK_BY_KEY;
constexpr bool MAY_SKIP = KEY_WARPS < 4 && !ONE_RUN;

using QueryTile = Tile<Query, ROWS>;
using KeyTile = Tile<Key, SPAN>;
using ValueTile = Tile<Value, SPAN>;
constexpr int HEAD_CHUNKS = KeyTile::PIECES / 4, COLUMN_BLOCKS = (Value::SIZE + 31) / 32 * 4;
using Scores = float[KEY_BLOCKS][4];
using Row = Partial<8 * COLUMN_BLOCKS, IS_FLOAT ? 4 : 8>;

// Tensor cores round towards zero, so exact sums are kept outside them, and take two steps at once.
template <int STEPS, class Right>
__forceinline__ void accumulate(float (&sum)[4], const Fragment<4> (&left)[STEPS], Right word) {
  static_assert(STEPS % 2 == 0);
  float part[4] = {};
  EACH (step, STEPS) {
    Fragment<2> right;
    EACH (i, 2) {
      const u32 bits = right.high[i] = word(step, i);
      // The tensor cores cut it short. One operand that is rounded keeps the product exact.
      if (EXACT)
        right.low[i] = __float_as_uint(__uint_as_float(bits) - __uint_as_float(bits & 0xffffe000));
      if (!EXACT) right.take<T, false>(i, bits);
    }
    multiply_add<T, EXACT>(EXACT ? part : sum, left[step], right);
    if (EXACT && step % 2) {
      EACH (i, 4) sum[i] += part[i], part[i] = 0;
    }
  }
}

// The queries from row `top` of their tile against the keys from row `first` of theirs.
__forceinline__ void score(Scores &scores, QueryTile queries, int top, KeyTile keys, int first) {
  const u32 lane = threadIdx.x % 32;
  EACH (i, 4 * KEY_BLOCKS) scores[i / 4][i % 4] = -0.f;
  EACH (chunk, HEAD_CHUNKS) {
    u32 words[4];
    Fragment<4> left[2];
    EACH (step, 2) {
      load_matrices(words, queries.address(top, lane % 16, 4 * chunk + 2 * step + lane / 16));
      EACH (i, 4) left[step].take<T, EXACT>(i, words[i]);
    }
    EACH (j, KEY_BLOCKS) {
      load_matrices(words, keys.address(first + 8 * j, lane % 8, 4 * chunk + lane / 8));
      accumulate(scores[j], left, [&](int step, int i) { return words[2 * step + i]; });
    }
  }
}

__forceinline__ void mix_halves(Sums<COLUMN_BLOCKS> &sums, const Scores &weights, ValueTile values,
                                int first) {
  const u32 lane = threadIdx.x % 32;
  EACH (step, KEY_BLOCKS / 2) {
    u32 left[4], b[4];
    round_weights(left, weights + 2 * step);
    mma<T>(sums.totals(), left, {ONES, ONES});
    EACH (n, (Value::SIZE + 15) / 16) {
      load_transposed(b, values.address(first + 16 * step, lane % 16, 2 * n + lane / 16));
      EACH (i, 2) mma<T>(sums.mixed[2 * n + i], left, {b[2 * i], b[2 * i + 1]});
    }
  }
}

// The order of the keys is free, and so is that of the columns. They are chosen so that scores are
// already laid out as weights, and a thread reads 16 bytes at once: mixed[4 * chunk + e][2 * half +
// c] is element e of piece 8 * chunk + 2 * part + c.
__forceinline__ void mix_floats(Sums<COLUMN_BLOCKS> &sums, const Scores &weights, ValueTile values,
                                int first) {
  const u32 quad = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
  Fragment<4> left[KEY_BLOCKS];
  EACH (i, 4 * KEY_BLOCKS) sums.totals()[i % 4] += weights[i / 4][i % 4];
  EACH (j, KEY_BLOCKS)
    EACH (i, 4) left[j].take<T, EXACT>(i, __float_as_uint(weights[j][i % 2 * 2 + i / 2]));
  EACH (chunk, COLUMN_BLOCKS / 4) {
    const u32 piece = min(8 * chunk + quad, ValueTile::PIECES - 1);
    Lanes<u32, 4> words[KEY_BLOCKS][2];
    EACH (j, KEY_BLOCKS)
      EACH (c, 2)
        words[j][c] =
            load<4>(in_shared<u32>(values.address(first + 8 * j, 2 * part + c, piece)), 0);
    EACH (e, 4)
      accumulate(sums.mixed[4 * chunk + e], left,
                 [&](int j, int c) { return words[j][c].lanes[e]; });
  }
}

// The spans in shared memory. A mask that is the same for all queries lies there too.
struct Spans {
  const Args &a;
  const Place<ROWS> &at;
  const u32 start;
  const Index begin = ONE_RUN ? 0 : at.first_seen(a, at.top);
  const Index end = at.end_seen(a, at.top + ROWS - 1);

  __forceinline__ KeyTile keys(int stage) const {
    return {start + stage * (KeyTile::BYTES + ValueTile::BYTES)};
  }
  __forceinline__ ValueTile values(int stage) const { return {keys(stage).start + KeyTile::BYTES}; }
  __forceinline__ float *mask(int stage) const {
    return in_shared<float>(keys(STAGES).start) + stage * SPAN;
  }

  __forceinline__ void fetch(int stage, Index first) const {
    if (ONE_RUN || first < end) {
      keys(stage).fill(a, at.batch, at.key_head, first, end);
      if (ONE_RUN) commit_copies();
      values(stage).fill(a, at.batch, at.key_head, first, end);
    }
    commit_copies();
  }
};

// One run: `offset` keys into the span that begins at `first`.
__forceinline__ void attend(const Spans &spans, int stage, Index first, int offset,
                            QueryTile queries, int top, Sums<COLUMN_BLOCKS> &sums) {
  const Args &a = spans.a;
  const float *const mask = spans.mask(stage) + offset;
  if constexpr (STAGES_MASK && MAY_SKIP) {
    bool is_hidden = true;
    EACH (i, (RUN + 31) / 32) is_hidden &= mask[(32 * i + threadIdx.x % 32) % RUN] == -INFINITY;
    if (__all_sync(~0u, is_hidden)) return;
  }
  Masks<KEY_BLOCKS> masks;
  if (MASKED && !STAGES_MASK) masks.read(a, spans.at, first + offset);
  if (STAGES_MASK) masks.take(mask);
  Scores scores;
  score(scores, queries, top, spans.keys(stage), offset);
  if (MASKED) masks.apply(a, scores);
  if (CAUSAL || !STAGES_MASK) confine(a, spans.at, first + offset, scores);
  if (!sums.weigh<MAY_SKIP, ONE_RUN>(a, scores)) return;
  if (ONE_RUN) await_copies<0>(), __syncthreads();
  if (!ONE_RUN) sums.rescale();
  if (IS_FLOAT) mix_floats(sums, scores, spans.values(stage), offset);
  if (!IS_FLOAT) mix_halves(sums, scores, spans.values(stage), offset);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    attention(const __grid_constant__ Args a) {
  extern __shared__ __align__(128) u8 memory[];
  const int key_warp = threadIdx.x / 32 % KEY_WARPS;
  const int top = threadIdx.x / 32 / KEY_WARPS % QUERY_WARPS * 16;
  const Place<ROWS> at(a, Place<ROWS>::tile_count(a), top / 16);
  const QueryTile queries = {shared_address(memory)};
  const Spans spans = {a, at, queries.start + QueryTile::BYTES};
  const Index end = at.top + top < QUERIES ? at.end_seen(a, at.top + top + 15) : 0;
  await_inputs_after(a, at.batch | at.key_head | at.top);
  if (at.is_padding(a)) return;

  MaskPieces<STAGES * SPAN> mask(a, at, 0);
  queries.fill(a, at.batch, at.head, at.top, QUERIES);
  EACH (stage, STAGES) spans.fetch(stage, spans.begin + stage * SPAN);
  mask.put(a, spans.mask(0));
  Sums<COLUMN_BLOCKS> sums;
  if (ONE_RUN) {
    await_copies<1>();
    __syncthreads();
    attend(spans, 0, 0, key_warp * RUN, queries, top, sums);
  }
#pragma unroll 1
  for (Index first = spans.begin; !ONE_RUN && first < spans.end; first += SPAN) {
    const int stage = (first - spans.begin) / SPAN % 2;
    await_copies<1>();
    __syncthreads();
#pragma unroll 1
    for (int offset = key_warp * RUN; offset < SPAN && first + offset < end;
         offset += KEY_WARPS * RUN)
      attend(spans, stage, first, offset, queries, top, sums);
    const Index next = first + 2 * SPAN;
    if (next < spans.end) __syncthreads();
    spans.fetch(stage, next);
    if (next < spans.end) MaskPieces<SPAN>(a, at, next).put(a, spans.mask(stage));
  }
  await_copies<0>();
  __syncthreads();
  Row(*const partials)[ROWS] = reinterpret_cast<Row(*)[ROWS]>(memory);
  sums.save(partials[key_warp] + top);
  __syncthreads();
  write_results<KEY_WARPS>(a, at, KEY_WARPS, 0, 1,
                           [&](int part, int row) { return &partials[part][row]; });
}
