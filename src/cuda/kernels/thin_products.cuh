// One stage of a thin layer's weights times its inputs, in half precision.
#pragma once
#include "packed_fields.cuh"
#include "thin_weights.cuh"

constexpr int COLUMN_TILES = (COLUMNS + 7) / 8;
using Sums = float[COLUMN_TILES][4];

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
    EACH (c, COLUMN_TILES)
      EACH (e, 4) {
        if (HAS_FLOAT_ZEROS) products[c][e] -= run.surplus(e / 2) * input_sums[c][e];
        if (is_in_row(step, r * RUN)) sums[c][e] += run.scales[e / 2] * products[c][e];
      }
  }
}

#endif
