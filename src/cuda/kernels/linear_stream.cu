// A large half-precision linear layer on Hopper. A block stays on its multiprocessor and works
// through many tiles. One thread feeds a ring of stages, two warpgroups multiply them, and seven
// warps run the epilogue of the tile before, whose sums wait in shared memory, rounded to T.
#include "linear_ring.cuh"

constexpr int MULTIPLIERS = 256, WRITERS = 224, THREADS = MULTIPLIERS + WRITERS + 32;
constexpr int SUM_STRIDE = TILE_N + 8;  // spreads rows over the banks
constexpr int SUMS_READY = 1, SUMS_TAKEN = 2;
static_assert(TILE_M == 128 && sizeof(T) == 2 && !SWAPPED && GROUPS == 2 && BLOCKS == 1);

__forceinline__ void feed(const Parameters &p, u32 tiles, Ring ring) {
  const Args &a = p.a;
  await_inputs();
  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Share share(a, tile);
#pragma unroll 1
    for (int step = 0; step < share.steps; step++, ring.advance(1)) {
      if (ring.lap) barrier_wait(ring.empty(), ring.lap - 1);
      fetch(p, share, ring, step, false);
      fetch(p, share, ring, step, true);
    }
  }
  prefetch_next_weights(a);
}

__forceinline__ void put_down(T *tile, const Sums &sums) {
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane % 16;
  EACH (j, TILE_N / 16) {
    u32 pairs[4];
    EACH (i, 4) {
      const float *pair = sums + 8 * j + 2 * i;
      pairs[i] = bit_cast<u32>(Lanes<T, 2>{convert<T>(pair[0]), convert<T>(pair[1])});
    }
    store_matrices(shared_address(tile + row * SUM_STRIDE + 16 * j + lane / 16 * 8), pairs);
  }
}

// By `threads` threads, of which this is number `thread`.
__forceinline__ void write_tile(const Args &a, const Share &share, const T *tile, int thread,
                                int threads) {
  constexpr int ROW_THREADS = TILE_N / LANES, LEAST_ROWS = WRITERS / ROW_THREADS;
  const int own_column = thread % ROW_THREADS * LANES, own_row = thread / ROW_THREADS;
  const int rows_at_once = threads / ROW_THREADS;
  const Index column = share.edge + own_column;
  float bias[LANES] = {};
  if (column < N) read_bias(a, column / LANES, bias);
  __syncwarp();
  sync_threads(SUMS_READY, MULTIPLIERS + WRITERS);
  if (column >= N || own_row >= rows_at_once) return;
  finish_rows<(TILE_M / LEAST_ROWS + 4) / 4 * 4>(
      a, min(M, share.top + TILE_M), column, bias,
      [&](int i) { return share.top + own_row + i * rows_at_once; },
      [&](int i, float(&sums)[LANES]) {
        const auto read =
            load<LANES>(tile + (own_row + i * rows_at_once) * SUM_STRIDE + own_column, 0);
        EACH (e, LANES) sums[e] = widen(read.lanes[e]);
      });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    linear_stream(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) char shared[];
  const Args &a = p.a;
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const u32 tiles = ((N + TILE_N - 1) / TILE_N) * ((M + TILE_M - 1) / TILE_M);
  T *staged = (T *)(shared + HEAD_BYTES + STAGES * STAGE_BYTES);
  Ring ring = {shared_address(shared)};
  prepare_ring(p, ring.base, warp);
  __syncthreads();
  if (warp == THREADS / 32 - 1) {
    if (is_elected()) feed(p, tiles, ring);
    return;
  }
  await_inputs();
#pragma unroll 1
  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Share share(a, tile);
    const bool is_last = tile + gridDim.x >= tiles;  // then all help to write it
    if (warp < MULTIPLIERS / 32) {
      Sums sums = {};
      multiply(sums, ring, share.steps, warp / 4 * 64);
      if (tile != blockIdx.x) sync_threads(SUMS_TAKEN, MULTIPLIERS + WRITERS);
      put_down(staged, sums);
      if (!is_last) {
        signal_threads(SUMS_READY, MULTIPLIERS + WRITERS);
        continue;
      }
    }
    const int first = is_last ? 0 : MULTIPLIERS;
    write_tile(a, share, staged, threadIdx.x - first, MULTIPLIERS + WRITERS - first);
    __syncwarp();
    if (!is_last) signal_threads(SUMS_TAKEN, MULTIPLIERS + WRITERS);
  }
}
