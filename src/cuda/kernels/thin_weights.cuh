// The weights of a thin layer, in tiles of 16 rows. A warp streams its share through its own
// ring of stages, each with STEP_CHUNKS chunks of 16 bytes of every row, then their scales, then
// their zero points. In a gated layer, eight rows are the gate's and eight the other factor's.
#pragma once
#include "mma.cuh"

constexpr int WORD_FIELDS = 32 / BITS, CHUNK_FIELDS = 4 * WORD_FIELDS;
constexpr int STEP_FIELDS = STEP_CHUNKS * CHUNK_FIELDS, STEP_BYTES = STEP_CHUNKS * 16;
constexpr int STEPS = (K + STEP_FIELDS - 1) / STEP_FIELDS;
constexpr int TILE_OUTPUTS = GATED ? 8 : 16;

// The blocks share the tiles evenly.
__forceinline__ Index first_output(u32 block) {
  constexpr u32 ALL = (N + TILE_OUTPUTS - 1) / TILE_OUTPUTS;
  return min(N, Index(block * (ALL / GRID) + min(block, ALL % GRID)) * TILE_OUTPUTS);
}

// As `copy_async`. L2 fetches the neighbours too, which come next.
__forceinline__ void stream_async(u32 to, const void *from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0)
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
      const u32 to = stage + OFFSET + (row * PIECES + piece) * 16;
      const u8 *from = (const u8 *)(row < TILE_OUTPUTS ? matrix : other) + at;
      if (piece >= PIECES) continue;
      if (N * WIDTH % 16 && at == N * WIDTH / 16 * 16) {
        for (u32 byte = 0; byte < N * WIDTH % 16; byte++)
          ((u8 *)__cvta_shared_to_generic(to))[byte] = from[byte];
      } else {
        stream_async(to, from, at < N * WIDTH);
      }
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

__forceinline__ void fetch_step(const Args &a, u32 stage, Index top, int step) {
  const u32 lane = threadIdx.x % 32, chunk = lane % STEP_CHUNKS;
  const u64 corner = u64(top) * ROW_BYTES + u32(step * STEP_BYTES) +
                     (lane / STEP_CHUNKS % TILE_OUTPUTS * ROW_BYTES + chunk * 16);
  EACH (i, STEP_CHUNKS / 2) {
    const int above = i * (32 / STEP_CHUNKS), row = lane / STEP_CHUNKS + above;
    const bool is_inside =
        (ROW_BYTES % STEP_BYTES == 0 || step * STEP_BYTES + chunk * 16 < ROW_BYTES) &&
        (N % TILE_OUTPUTS == 0 || top + row % TILE_OUTPUTS < N);
    const char *weight = (const char *)(row < TILE_OUTPUTS ? WEIGHT : OTHER_WEIGHT);
    stream_async(stage + chunk_offset(row, chunk),
                 weight + corner + above % TILE_OUTPUTS * ROW_BYTES, is_inside);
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

// Past the end of a row lie the next one's scales.
__forceinline__ bool is_in_row(int step, int field) {
  return field < K - (STEPS - 1) * STEP_FIELDS || step < STEPS - 1;
}

#if BITS < 16
// The scales and zero points at one field of a stage, for rows lane / 4 and lane / 4 + 8.
struct Run {
  float scales[2], float_zeros[2];
  u32 zeros[2];

  Run() = default;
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

  // How far the zero point lies above the middle of the range.
  __forceinline__ float surplus(int h) const {
    return ZERO_BITS > 8 ? float_zeros[h] : float(int(zeros[h]) - (1 << (BITS - 1)));
  }
};
#endif
