// The weights of thin_linear.cu. A warp owns 16 of their rows, and streams them through its own
// ring of stages, each with STEP_CHUNKS chunks of 16 bytes of every row, then their scales, then
// their zero points. In a gated layer, eight rows are the gate's and eight the other factor's.
#pragma once
#include "mma.cuh"
#include "packed_fields.cuh"

constexpr int WORD_FIELDS = 32 / BITS, CHUNK_FIELDS = 4 * WORD_FIELDS;
constexpr int STEP_FIELDS = STEP_CHUNKS * CHUNK_FIELDS, STEP_BYTES = STEP_CHUNKS * 16;
constexpr int STEPS = (K + STEP_FIELDS - 1) / STEP_FIELDS;
constexpr int TILE_OUTPUTS = GATED ? 8 : 16, COLUMN_TILES = (COLUMNS + 7) / 8;

using Sums = float[COLUMN_TILES][4];

// The blocks share the tiles evenly.
__forceinline__ Index first_output(u32 block) {
  constexpr u32 ALL = (N + TILE_OUTPUTS - 1) / TILE_OUTPUTS;
  return min(N, Index(block * (ALL / GRID) + min(block, ALL % GRID)) * TILE_OUTPUTS);
}

// The first `bytes` of 16, then zeros. L2 fetches the neighbours too, which come next.
__forceinline__ void stream_async(u32 to, const void *from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(bytes)
               : "memory");
}

// The stage's share of a matrix with an item for each block. Its rows start anywhere, so a row of
// the stage holds the PIECES aligned chunks around the items, which lie at a multiple of ALIGNED.
template <int ITEM_BITS, int PIECES, int ALIGNED, int OFFSET>
struct Strip {
  static constexpr Index WIDTH = (BLOCKS * ITEM_BITS + 7) / 8;

  static __forceinline__ Index first_block(int step) { return u32(step) * STEP_FIELDS / BLOCK; }
  static __forceinline__ Index start(Index top, int row, int step) {
    return (top + row % TILE_OUTPUTS) * WIDTH + first_block(step) * ITEM_BITS / 8;
  }

  static __forceinline__ void fetch(u32 stage, const void *matrix, const void *other, Index top,
                                    int step) {
    EACH (i, (PIECES + 1) / 2) {
      const int row = threadIdx.x % 32 / 2, piece = threadIdx.x % 2 + 2 * i;
      const Index at = start(top, row, step) / 16 * 16 + piece * 16;
      const int bytes = at >= N * WIDTH ? 0 : N * WIDTH % 16 ? min(N * WIDTH - at, Index(16)) : 16;
      if (piece < PIECES)
        stream_async(stage + OFFSET + (row * PIECES + piece) * 16,
                     (const char *)(row < TILE_OUTPUTS ? matrix : other) + at, bytes);
    }
  }

  static __forceinline__ const char *row_in(const char *stage, Index top, int row, int step) {
    return (const char *)__builtin_assume_aligned(
        stage + OFFSET + row * PIECES * 16 + (start(top, row, step) & (16 - ALIGNED)), ALIGNED);
  }
};

#if BITS < 16
using Scales = Strip<8 * sizeof(T), SCALE_PIECES, SCALES_ALIGNED, 16 * STEP_BYTES>;
#endif
#if ZERO_BITS
using Zeros = Strip<ZERO_BITS, ZERO_PIECES, ZEROS_ALIGNED, 16 * (STEP_BYTES + 16 * SCALE_PIECES)>;
#endif

// Spreads each chunk of eight rows over the banks.
__forceinline__ u32 chunk_offset(int row, int chunk) {
  constexpr int WRAP = STEP_CHUNKS < 8 ? STEP_CHUNKS : 8;
  return row * STEP_BYTES + (chunk ^ row * WRAP / 8 % WRAP) * 16;
}

__forceinline__ const char *weight_row(const Args &a, Index top, int row) {
  return (const char *)(row < TILE_OUTPUTS ? WEIGHT : OTHER_WEIGHT) +
         u64(top + row % TILE_OUTPUTS) * ROW_BYTES;
}

__forceinline__ void fetch_step(const Args &a, u32 stage, Index top, int step) {
  const u32 lane = threadIdx.x % 32, chunk = lane % STEP_CHUNKS,
            at = step * STEP_BYTES + chunk * 16;
  EACH (i, STEP_CHUNKS / 2) {
    const int row = lane / STEP_CHUNKS + i * (32 / STEP_CHUNKS);
    const bool is_inside = (ROW_BYTES % STEP_BYTES == 0 || at < ROW_BYTES) &&
                           (N % TILE_OUTPUTS == 0 || top + row % TILE_OUTPUTS < N);
    stream_async(stage + chunk_offset(row, chunk), weight_row(a, top, row) + at, 16 * is_inside);
  }
#if BITS < 16
  Scales::fetch(stage, SCALES, OTHER_SCALES, top, step);
#endif
#if ZERO_BITS
  Zeros::fetch(stage, ZEROS, OTHER_ZEROS, top, step);
#endif
}

__forceinline__ void load_chunks(u32 (&words)[4], const char *stage, int pair) {
  const int lane = threadIdx.x % 32;
  load_matrices(words, shared_address(stage) + chunk_offset(lane % 16, 2 * pair + lane / 16));
}

#if BITS == 16

// `inputs` are this lane's first of the step, for each tile of columns.
__forceinline__ void multiply_stage(Sums &sums, const char *stage, const H *const *inputs, Index,
                                    int) {
  EACH (pair, STEP_CHUNKS / 2) {
    u32 words[4];
    load_chunks(words, stage, pair);
    EACH (c, COLUMN_TILES) {
      const u32 *x = (const u32 *)inputs[c] + 8 * pair;
      mma<H>(sums[c], words, {x[0], x[4]});
    }
  }
}

#else

// A run of RUN fields lies within one block. Its products are exact, and are scaled afterwards.
constexpr int CHUNK_RUNS = RUN < CHUNK_FIELDS ? CHUNK_FIELDS / RUN : 1;
constexpr bool HAS_FLOAT_ZEROS = ZERO_BITS > 8;

struct Run {
  float scales[2], float_zeros[2];
  u32 zeros[2];

  __forceinline__ Run(const char *stage, Index top, int step, int field) {
    constexpr bool IS_REGULAR = STEP_FIELDS % BLOCK == 0 || BLOCK % STEP_FIELDS == 0;
    const u32 block = ((IS_REGULAR ? 0 : u32(step) * STEP_FIELDS % BLOCK) + field) / BLOCK;
    EACH (h, 2) {
      const int row = threadIdx.x % 32 / 4 + 8 * h;
      scales[h] = widen(((const T *)Scales::row_in(stage, top, row, step))[block]);
      zeros[h] = 1 << (BITS - 1);
#if ZERO_BITS > 8
      float_zeros[h] = widen(((const T *)Zeros::row_in(stage, top, row, step))[block]) - zeros[h];
#elif ZERO_BITS
      const u32 bit = Zeros::first_block(step) * BITS % 8 + block * BITS;
      zeros[h] = u8(Zeros::row_in(stage, top, row, step)[bit / 8]) >> bit % 8 & ((1 << BITS) - 1);
#endif
    }
  }
};

// Lanes that hold fields of another run take zeros for their inputs.
__forceinline__ void multiply_chunk(Sums &products, Sums &input_sums, const u32 *words,
                                    const Run &run, const H *const *inputs, int chunk, int part) {
  constexpr u32 ONE = pair_power<H>(0);
  const bool is_own = threadIdx.x % 4 * CHUNK_RUNS / 4 == part;
  EACH (c, COLUMN_TILES) {
    const auto x = load<WORD_FIELDS / 2>((const u32 *)inputs[c], 4 * chunk);
    EACH (j, WORD_FIELDS / 4) {
      u32 weights[4];
      EACH (e, 4) weights[e] = field_pair<H, BITS>(words[e % 2], 2 * j + e / 2, run.zeros[e % 2]);
      const u32 own[2] = {is_own ? x.lanes[2 * j] : 0, is_own ? x.lanes[2 * j + 1] : 0};
      mma<H>(products[c], weights, own);
      if (HAS_FLOAT_ZEROS) mma<H>(input_sums[c], {ONE, ONE, ONE, ONE}, own);
    }
  }
}

__forceinline__ void multiply_stage(Sums &sums, const char *stage, const H *const *inputs,
                                    Index top, int step) {
  constexpr int RUN_CHUNKS = RUN * CHUNK_RUNS / CHUNK_FIELDS;
  u32 words[STEP_CHUNKS / 2][4];
  EACH (pair, STEP_CHUNKS / 2) load_chunks(words[pair], stage, pair);
  EACH (r, STEP_FIELDS / RUN) {
    const Run run(stage, top, step, r * RUN);
    Sums products = {}, input_sums = {};
    EACH (i, RUN_CHUNKS) {
      const int chunk = r * RUN / CHUNK_FIELDS + i;
      multiply_chunk(products, input_sums, words[chunk / 2] + chunk % 2 * 2, run, inputs, chunk,
                     r % CHUNK_RUNS);
    }
    // Past the end of a row lie the next one's scales.
    const bool is_inside = r * RUN < K - (STEPS - 1) * STEP_FIELDS || step < STEPS - 1;
    EACH (c, COLUMN_TILES)
      EACH (e, 4) {
        if (HAS_FLOAT_ZEROS) products[c][e] -= run.float_zeros[e / 2] * input_sums[c][e];
        if (is_inside) sums[c][e] += run.scales[e / 2] * products[c][e];
      }
  }
}

#endif
