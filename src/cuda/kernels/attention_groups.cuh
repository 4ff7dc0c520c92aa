// What the attention kernels with Hopper's warpgroup products share. A warpgroup has 64 queries,
// and takes TILE keys at once.
#pragma once
#include "attention.cuh"
#include "hopper.cuh"

// Names a tile for a product, from a row that is a multiple of 8. If it is ByRows, the columns past
// the end of a panel lie `gap` bytes behind the tile's start.
template <class Operand, int COUNT>
__forceinline__ u64 descriptor(Tile<Operand, COUNT> tile, int row, int piece,
                               u32 gap = Tile<Operand, COUNT>::BYTES) {
  constexpr int PIECES = Tile<Operand, COUNT>::PANEL_PIECES;
  constexpr u64 STRIDE = 8 * PIECES, SWIZZLE = PIECES == 8 ? 1 : 2;
  const int offset = (piece / PIECES * COUNT + row) * PIECES + piece % PIECES;
  const u32 addresses = (gap << 12) + ((tile.start & 0x3ffff) >> 4);
  return SWIZZLE << 62 | STRIDE << 32 | (addresses + offset - (offset << 16));
}

using KeyTile = Tile<Key, TILE>;
using ValueTile = Tile<Value, TILE>;
using ResultTile = Tile<Value, 16>;  // of a warp
constexpr int KEY_BLOCKS = TILE / 8, COLUMN_BLOCKS = ValueTile::PIECES;
using Scores = float[KEY_BLOCKS][4];
using Weights = u32[TILE / 16][4];

// The compiler knows that it is the same for all lanes.
__forceinline__ int own_warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

template <int PENDING>
__forceinline__ void await_tiles() {
  await_copies<PENDING>();
  publish_shared();
  __syncthreads();
}

// ---- Products, which run in the background from `start_` to `await_`

struct ByRows;  // a right operand whose rows in memory are its rows, not its columns
WGMMA_TEXT(f16, ByRows, "k16.f32.f16.f16", ", 1, 1, 0, 1", ", 1, 1, 1")
WGMMA_TEXT(bf16, ByRows, "k16.f32.bf16.bf16", ", 1, 1, 0, 1", ", 1, 1, 1")

template <int BLOCKS, class E>
__forceinline__ E (&flat(E (*blocks)[4]))[4 * BLOCKS] {
  return reinterpret_cast<E(&)[4 * BLOCKS]>(*blocks);
}

template <int ROWS>
__forceinline__ void start_scores(Scores &scores, Tile<Query, ROWS> queries, int top,
                                  KeyTile keys) {
  wgmma_begin();
  EACH (step, (Key::SIZE + 15) / 16)
    wgmma<T>(flat<KEY_BLOCKS>(scores), descriptor(queries, top, 2 * step),
             descriptor(keys, 0, 2 * step), step);
  wgmma_commit();
}

// What the last panel of the values goes on with, to give the totals. It lies behind them.
struct Ones {
  static constexpr int BYTES = 16 * SWIZZLE_BYTES;
  u32 start;

  __forceinline__ void fill() const {
    if (threadIdx.x < BYTES / 16) in_shared<uint4>(start)[threadIdx.x] = {ONES, ONES, ONES, ONES};
  }
};

// As `wgmma`, for a panel and a block of totals.
#define NAMES_20 NAMES_16 ",%23,%24,%25,%26"
#define NAMES_36 NAMES_32 ",%39,%40,%41,%42"
#define SUMS_20(c, i) SUMS_16(c, i), SUMS_4(c, i + 16)
#define SUMS_36(c, i) SUMS_32(c, i), SUMS_4(c, i + 32)
template <class A, class B, int COUNT>
__forceinline__ void wgmma_with_totals(float (&sums)[COUNT], const u32 (&rows)[4], u64 b,
                                       u32 adds) {
  u32 a0 = rows[0], a1 = rows[1], a2 = rows[2], a3 = rows[3];
  u64 a = 0;
  WGMMA(20, 40, 27, 28, "{%0,%1,%2,%3}", registers, "+f")
  WGMMA(36, 72, 43, 44, "{%0,%1,%2,%3}", registers, "+f")
}

template <bool ADDS>
__forceinline__ void start_mix(Sums<COLUMN_BLOCKS> &sums, Weights &weights, ValueTile values,
                               Ones ones) {
  constexpr int BLOCKS = ValueTile::PANEL_PIECES, LAST = COLUMN_BLOCKS - BLOCKS;
  pin(flat<TILE / 16>(weights));
  if (ADDS) pin(flat<COLUMN_BLOCKS + 1>(sums.mixed));
  wgmma_begin();
  EACH (step, TILE / 16) {
    EACH (panel, LAST / BLOCKS)
      wgmma<T, ByRows>(flat<BLOCKS>(sums.mixed + panel * BLOCKS), weights[step],
                       descriptor(values, 16 * step, panel * BLOCKS), ADDS || step);
    wgmma_with_totals<T, ByRows>(flat<BLOCKS + 1>(sums.mixed + LAST), weights[step],
                                 descriptor(values, 16 * step, LAST, ones.start - values.start),
                                 ADDS || step);
  }
  wgmma_commit();
}

// PENDING products that were started later run on.
template <int PENDING>
__forceinline__ void await_scores(Scores &scores) {
  wgmma_wait<PENDING>();
  pin(flat<KEY_BLOCKS>(scores));
}

__forceinline__ void await_mix(Sums<COLUMN_BLOCKS> &sums, Weights &weights) {
  wgmma_wait<0>();
  pin(flat<COLUMN_BLOCKS + 1>(sums.mixed));
  pin(flat<TILE / 16>(weights));
}

// ---- Results

// The warp's 16 rows, from row `top` of the block. They pass through `tile`, to leave whole.
template <int ROWS>
__forceinline__ void write_rows(const Args &a, const Place<ROWS> &at, u32 top,
                                const Sums<COLUMN_BLOCKS> &sums, ResultTile tile) {
  constexpr int LANES = PIECE_LANES, GROUPS = Value::SIZE / LANES, ROUNDS = (GROUPS + 1) / 2;
  const u32 lane = threadIdx.x % 32;
  u32 pairs[COLUMN_BLOCKS / 2][4];
  EACH (half, 2) {
    const Index head = locate_query(a, at.batch, at.rows[half], at.head).i2;
    const Divisor divisor(a, head, sums.base[half], sums.total(half));
    EACH (n, COLUMN_BLOCKS) {
      const float *const x = sums.mixed[n] + 2 * half;
      const u32 pair = pack_pair<T>(x[0] * divisor.inverse, x[1] * divisor.inverse);
      pairs[n / 2][n % 2 * 2 + half] = divisor.is_zero ? 0 : pair;
    }
  }
  __syncwarp();
  EACH (n, COLUMN_BLOCKS / 2)
    store_matrices(tile.address(0, lane % 16, 2 * n + lane / 16), pairs[n]);
  __syncwarp();

  constexpr int TOGETHER = ROUNDS < 4 ? ROUNDS : 4;
  const auto row_of = [&](u32 round) {
    return 32 % GROUPS ? (32 * round + lane) / GROUPS : 32 / GROUPS * round + lane / GROUPS;
  };
  const auto group_of = [&](u32 round) { return (32 % GROUPS * round + lane) % GROUPS; };
#pragma unroll 1
  for (int first = 0; first < ROUNDS; first += TOGETHER) {
    Lanes<T, LANES> rounded[TOGETHER];
    EACH (i, TOGETHER) {
      const u32 column = group_of(first + i) * LANES;
      const u32 piece = tile.address(0, row_of(first + i) % 16, column / PIECE);
      rounded[i] = load_whole<LANES>(in_shared<T>(piece), column % PIECE / LANES);
    }
    __syncwarp();  // keeps the loads together, ahead of the branches
    EACH (i, TOGETHER) {
      const u32 row = row_of(first + i);
      const auto [batch, query, head] = locate_query(a, at.batch, at.top + top + row, at.head);
      float results[LANES];
      EACH (e, LANES) results[e] = widen(rounded[i].lanes[e]);
      if (row < 16 && at.top + top + row < QUERIES)
        write_piece(a, batch, query, head, group_of(first + i), results);
    }
  }
}
