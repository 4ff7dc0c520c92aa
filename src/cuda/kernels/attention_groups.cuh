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
    wgmma<T, ByRows>(flat<BLOCKS + 1>(sums.mixed + LAST), weights[step],
                     descriptor(values, 16 * step, LAST, ones.start - values.start), ADDS || step);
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

// ---- Results. A warp's 16 rows pass through shared memory, to leave in whole pieces.

template <int ROWS>
__forceinline__ void round_results(const Args &a, const Place<ROWS> &at,
                                   const Sums<COLUMN_BLOCKS> &sums, ResultTile to) {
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
    store_matrices(to.address(0, threadIdx.x % 16, 2 * n + threadIdx.x % 32 / 16), pairs[n]);
  __syncwarp();
}

// A lane's group of results in one round of the warp, whose rows are the queries from `top` on.
// Past their end it repeats the last, so that loads need no branch.
struct Piece {
  static constexpr int LANES = PIECE_LANES, GROUPS = Value::SIZE / LANES, ROUNDS = (GROUPS + 1) / 2;
  Coordinates query;
  u32 row, group;
  bool exists;

  __forceinline__ Piece(const Args &a, Index batch, Index head, Index top, u32 round) {
    const u32 rest = 32 % GROUPS * round + threadIdx.x % 32,
              wanted = 32 / GROUPS * round + rest / GROUPS;
    row = min(wanted, u32(min(QUERIES - 1 - top, Index(15)))), group = rest % GROUPS;
    exists = row == wanted;
    query = locate_query(a, batch, top + row, head);
  }

  __forceinline__ auto value(const Args &a, ResultTile from) const {
    const u32 column = group * LANES;
    const T *const piece = in_shared<T>(from.address(0, row, column / PIECE));
    const auto rounded = load_whole<LANES>(piece, column % PIECE / LANES);
    float results[LANES];
    EACH (e, LANES) results[e] = widen(rounded.lanes[e]);
    return write_piece_value(a, query.i0, query.i1, query.i2, group, results);
  }
};

template <int ROWS>
__forceinline__ void write_rows(const Args &a, const Place<ROWS> &at, u32 warp,
                                const Sums<COLUMN_BLOCKS> &sums, ResultTile tile) {
  constexpr int TOGETHER = Piece::ROUNDS < 8 ? Piece::ROUNDS : 8;
  const Index top = at.top + 16 * warp;
  if (top >= QUERIES) return;
  round_results(a, at, sums, tile);
  const auto piece = [&](u32 round) { return Piece(a, at.batch, at.head, top, round); };
#pragma unroll 1
  for (int first = 0; first < Piece::ROUNDS; first += TOGETHER) {
    decltype(piece(0).value(a, tile)) values[TOGETHER];
    EACH (i, TOGETHER) values[i] = piece(first + i).value(a, tile);
    __syncwarp();  // keeps the loads together, ahead of the branches
    EACH (i, TOGETHER) {
      const Piece own = piece(first + i);
      const auto [batch, query, head] = own.query;
      if (own.exists) write_piece_store(a, batch, query, head, own.group, values[i]);
    }
  }
}
