// Attention in half precision to at most TILE keys, by Hopper's warpgroup products. A block is one
// warpgroup, which keeps the keys and values of a head. The blocks along y take turns at its tiles
// of queries.
#include "attention_groups.cuh"

constexpr int ROWS = 64;
static_assert(WARPS == 4 && !CACHED);

using QueryTile = Tile<Query, ROWS>;

struct Memory {
  const u32 start;
  const KeyTile keys = {queries(2).start};
  const ValueTile values = {keys.start + KeyTile::BYTES};
  const Ones ones = {values.start + ValueTile::BYTES};

  // Those of the next pass arrive meanwhile.
  __forceinline__ QueryTile queries(u32 side) const { return {start + side * QueryTile::BYTES}; }
  __forceinline__ ResultTile results(u32 warp) const {
    return {ones.start + Ones::BYTES + warp * ResultTile::BYTES};
  }
  __forceinline__ float *mask() const { return in_shared<float>(results(WARPS).start); }
};

__forceinline__ void attend(const Args &a, const Place<ROWS> &at, const Memory &memory, u32 pass) {
  // The values are asked for late, so that all blocks get their keys first.
  if (!pass) memory.values.fill(a, at.batch, at.key_head, 0, KEYS);
  const Index next = at.top + gridDim.y * ROWS;
  if (next < QUERIES) memory.queries(!(pass % 2)).fill(a, at.batch, at.head, next, QUERIES);
  commit_copies();
  Scores scores;
  start_scores(scores, memory.queries(pass % 2), 0, memory.keys);
  await_scores<0>(scores);

  Masks<KEY_BLOCKS> masks;
  if (MASKED) MASK_BY_KEY ? masks.take(memory.mask()) : masks.read(a, at, 0);
  if (MASKED) masks.apply(a, scores);
  if (CAUSAL || !(MASKED && MASK_BY_KEY)) confine(a, at, 0, scores);
  Sums<COLUMN_BLOCKS> sums;
  sums.template weigh<false, true>(a, scores);
  Weights weights;
  EACH (i, TILE / 16) round_weights(weights[i], scores + 2 * i);

  await_tiles<0>();
  start_mix<false>(sums, weights, memory.values, memory.ones);
  await_mix(sums, weights);
  const u32 warp = own_warp();
  write_rows(a, at, warp, sums, memory.results(warp));
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    attention_short(const __grid_constant__ Args a) {
  extern __shared__ __align__(1024) u8 shared[];
  const Memory memory = {shared_address(shared)};
  Place<ROWS> at(a, 1, 0);
  memory.ones.fill();
  await_inputs_after(a, at.batch | at.key_head);

  MaskPieces<TILE> mask(a, at, 0);
  memory.keys.fill(a, at.batch, at.key_head, 0, KEYS);
  memory.queries(0).fill(a, at.batch, at.head, blockIdx.y * ROWS, QUERIES);
  commit_copies();
  mask.put(a, memory.mask());
  await_tiles<0>();
#pragma unroll 1
  for (Index tile = blockIdx.y, pass = 0; tile * ROWS < QUERIES; tile += gridDim.y, pass++) {
    at.take_tile(a, tile, threadIdx.x / 32);
    attend(a, at, memory, pass);
  }
}
