// Flash attention in half precision for long sequences, by Hopper's warpgroup products. Tiles of
// keys pass through shared memory. The blocks of a cluster take tiles in turn and merge their sums.
//
// With STAGGERED the second warpgroup meets the first in the middle of its turn, so that each
// weighs its scores while the other's products run. That takes one more stage.
#include "attention.cuh"
#include "hopper.cuh"

constexpr int ROWS = 16 * WARPS, KEY_BLOCKS = TILE / 8, AHEAD = STAGES - 1 - STAGGERED;
static_assert(TILE == 64 || !(MASKED && MASK_BY_KEY));

// Names a tile for a product, from a row that is a multiple of 8.
template <class Operand, int COUNT>
__forceinline__ u64 descriptor(Tile<Operand, COUNT> tile, int row, int piece) {
  constexpr int PIECES = Tile<Operand, COUNT>::PANEL_PIECES;
  constexpr u64 STRIDE = 8 * PIECES, SWIZZLE = PIECES == 8 ? 1 : 2;
  const int offset = (piece / PIECES * COUNT + row) * PIECES + piece % PIECES;
  return SWIZZLE << 62 | STRIDE << 32 | ((1u << 16 | (tile.start & 0x3ffff) >> 4) + offset);
}

using QueryTile = Tile<Query, ROWS>;
using KeyTile = Tile<Key, TILE>;
using ValueTile = Tile<Value, TILE>;
constexpr int HEAD_STEPS = (Key::SIZE + 15) / 16, COLUMN_BLOCKS = ValueTile::PIECES;
using Scores = float[KEY_BLOCKS][4];
using Weights = u32[TILE / 16][4];
using Mixed = float[COLUMN_BLOCKS][4];

// ---- Products, which run in the background from `start_` to `await_`

struct ByRows;  // a right operand whose rows in memory are its rows, not its columns
WGMMA_TEXT(f16, ByRows, "k16.f32.f16.f16", ", 1, 1, 0, 1", ", 1, 1, 1")
WGMMA_TEXT(bf16, ByRows, "k16.f32.bf16.bf16", ", 1, 1, 0, 1", ", 1, 1, 1")

template <int BLOCKS, class E>
__forceinline__ E (&flat(E (*blocks)[4]))[4 * BLOCKS] {
  return reinterpret_cast<E(&)[4 * BLOCKS]>(*blocks);
}

// The queries stay in shared memory: held in registers across the loop, ptxas 13.0 overwrites them.
__forceinline__ void start_scores(Scores &scores, QueryTile queries, KeyTile keys) {
  const int top = __shfl_sync(~0u, threadIdx.x / 128 * 64, 0);
  wgmma_begin();
  EACH (step, HEAD_STEPS)
    wgmma<T>(flat<KEY_BLOCKS>(scores), descriptor(queries, top, 2 * step),
             descriptor(keys, 0, 2 * step), step);
  wgmma_commit();
}

__forceinline__ void start_mix(Mixed &mixed, Weights &weights, ValueTile values, bool adds) {
  constexpr int BLOCKS = ValueTile::PANEL_PIECES;
  pin(flat<TILE / 16>(weights));
  pin(flat<COLUMN_BLOCKS>(mixed));
  wgmma_begin();
  EACH (step, TILE / 16)
    EACH (panel, COLUMN_BLOCKS / BLOCKS)
      wgmma<T, ByRows>(flat<BLOCKS>(mixed + panel * BLOCKS), weights[step],
                       descriptor(values, 16 * step, panel * BLOCKS), adds || step);
  wgmma_commit();
}

// The mixing, which was started later, runs on.
__forceinline__ void await_scores(Scores &scores) {
  wgmma_wait<1>();
  pin(flat<KEY_BLOCKS>(scores));
}

__forceinline__ void await_mix(Mixed &mixed, Weights &weights) {
  wgmma_wait<0>();
  pin(flat<COLUMN_BLOCKS>(mixed));
  pin(flat<TILE / 16>(weights));
}

template <int PENDING>
__forceinline__ void await_tiles() {
  await_copies<PENDING>();
  publish_shared();
  sync_threads(1, THREADS);
}

// A mask that is the same for all queries. A lane holds two of a tile's keys.
struct KeyMask {
  float added[2] = {};

  __forceinline__ void read(const Args &a, const Place<ROWS> &at, Index first) {
    EACH (i, 2 / MASK_LANES) {
      const Index key = first + threadIdx.x % 32 * 2 + i;
      float mask[MASK_LANES];
      read_added(a, at.batch, at.head, 0, min(key / MASK_LANES, KEYS / MASK_LANES - 1), mask);
      EACH (c, MASK_LANES) added[i + c] = mask[c];
    }
  }

  // Where the keys before `end` end without their padding of -inf.
  static __forceinline__ Index trim(const Args &a, const Place<ROWS> &at, Index end) {
    u32 last = 0;
#pragma unroll 4
    for (Index first = 0; first < end; first += TILE) {
      KeyMask mask;
      mask.read(a, at, first);
      if (mask.added[0] != -INFINITY || mask.added[1] != -INFINITY) last = first + TILE;
    }
    return min(end, Index(__reduce_max_sync(~0u, last)));
  }

  __forceinline__ void apply(const Args &a, Scores &scores) const {
    if (__all_sync(~0u, added[0] == 0 && added[1] == 0)) {
      EACH (i, 4 * KEY_BLOCKS) scores[i / 4][i % 4] *= SCALE * MASK_UNIT;
      return;
    }
    EACH (j, KEY_BLOCKS)
      EACH (c, 2) {
        const float mask = __shfl_sync(~0u, added[c], 4 * j + threadIdx.x % 4);
        EACH (half, 2) scores[j][2 * half + c] = masked(a, scores[j][2 * half + c], true, mask);
      }
  }
};

__forceinline__ void apply_masks(const Args &a, const Place<ROWS> &at, Index first,
                                 const KeyMask &key_mask, Scores &scores) {
  if (MASKED && MASK_BY_KEY) key_mask.apply(a, scores);
  if (MASKED && !MASK_BY_KEY) {
    Masks<KEY_BLOCKS> masks;
    masks.read(a, at, first);
    masks.apply(a, scores);
  }
  confine(a, at, first, scores);
}

__forceinline__ void finish(const Args &a, const Place<ROWS> &at, const Sums<COLUMN_BLOCKS> &sums,
                            void *memory) {
  using Row = Partial<8 * COLUMN_BLOCKS, 8>;
  Row *const partials = static_cast<Row *>(memory);
  __syncthreads();
  sums.save(partials + threadIdx.x / 32 * 16);
  if (gridDim.y > 1) {
    cluster_sync();
    write_results<MOST_SPLITS>(a, at, gridDim.y, blockIdx.y, gridDim.y,
                               [&](int part, int row) { return in_block(partials, part) + row; });
    cluster_meet();
    return;
  }
  __syncthreads();
  write_results<1>(a, at, 1, 0, 1, [&](int, int row) { return partials + row; });
}

// The ring of tiles. A stage holds the keys of one turn and the values of the turn before.
struct Stages {
  const Args &a;
  const Place<ROWS> &at;
  const u32 start;
  const Index begin = at.first_seen(a, at.top) + blockIdx.y * TILE, step = gridDim.y * TILE;
  Index end = at.end_seen(a, at.top + ROWS - 1);

  static __forceinline__ int after(int stage, int turns) {
    return stage + turns - (stage + turns < STAGES ? 0 : STAGES);
  }
  __forceinline__ KeyTile keys(int stage) const {
    return {start + stage * (KeyTile::BYTES + ValueTile::BYTES)};
  }
  __forceinline__ ValueTile values(int stage) const { return {keys(stage).start + KeyTile::BYTES}; }

  // The keys from `first` on, and the values of the turn before.
  __forceinline__ void fetch(int stage, Index first) const {
    if (first < end) keys(stage).fill(a, at.batch, at.key_head, first, end);
    if (first > begin && first - step < end)
      values(stage).fill(a, at.batch, at.key_head, first - step, end);
    commit_copies();
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    attention_hopper(const __grid_constant__ Args a) {
  extern __shared__ __align__(1024) u8 memory[];
  const Place<ROWS> at(a, threadIdx.x / 32);
  const QueryTile queries = {shared_address(memory)};
  Stages stages = {a, at, queries.start + QueryTile::BYTES};
  await_inputs_after(a, at.batch | at.key_head | at.top);
  if (at.is_padding(a)) return;

  // Queries that are computed come second, as the thread waits for them.
  if (Query::HAS_PIECES) queries.fill(a, at.batch, at.head, at.top, QUERIES);
  EACH (stage, AHEAD) stages.fetch(stage, stages.begin + stage * stages.step);
  if (!Query::HAS_PIECES) queries.fill(a, at.batch, at.head, at.top, QUERIES);
  if (MASKED && MASK_BY_KEY && stages.end > 3 * TILE) stages.end = KeyMask::trim(a, at, stages.end);

  // A turn mixes the values of the turn before while it weighs its own scores. What the first turn
  // mixes is meaningless, and the next one does not add to it.
  Sums<COLUMN_BLOCKS> sums;
  Weights weights = {};
  const bool lags = STAGGERED && __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (lags) await_tiles<AHEAD - 1>(), stages.fetch(AHEAD, stages.begin + AHEAD * stages.step);
  int stage = 0, turn = 0;
#pragma unroll 1
  for (Index first = stages.begin; first < stages.end; first += stages.step, turn++) {
    KeyMask mask;
    Scores scores;
    if (MASKED && MASK_BY_KEY) mask.read(a, at, first);
    if (!lags) await_tiles<AHEAD - 1>();
    start_scores(scores, queries, stages.keys(stage));
    start_mix(sums.mixed, weights, stages.values(stage), turn > 1);
    if (!lags) stages.fetch(Stages::after(stage, AHEAD), first + AHEAD * stages.step);
    await_scores(scores);
    if (lags) {
      await_tiles<AHEAD - 1>();
      stages.fetch(Stages::after(stage, AHEAD + 1), first + (AHEAD + 1) * stages.step);
    }
    apply_masks(a, at, first, mask, scores);
    const bool has_weight = sums.template weigh<true>(a, scores);
    await_mix(sums.mixed, weights);
    if (has_weight) {
      sums.rescale();
      EACH (i, TILE / 16) sums.round_weights(weights[i], scores[2 * i], scores[2 * i + 1]);
    } else {
      EACH (i, TILE / 4) weights[i / 4][i % 4] = 0;
    }
    stage = Stages::after(stage, 1);
  }
  if (!lags) await_tiles<AHEAD - 1>();
  await_copies<0>();
  if (turn) {
    start_mix(sums.mixed, weights, stages.values(stage), turn > 1);
    await_mix(sums.mixed, weights);
  }
  finish(a, at, sums, memory);
}
