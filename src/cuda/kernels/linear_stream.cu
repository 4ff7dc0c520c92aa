// A large linear layer on Hopper. A block stays on its multiprocessor and works through many tiles.
// One thread feeds a ring of stages, three warps fetch what a tile's rows and columns need, and two
// warpgroups multiply and run the epilogue from their registers.
//
// The copy engine reorders each CHUNK of weights, so that a thread's sums are those of LANES
// neighbouring columns.
#include "linear_ring.cuh"

constexpr int MULTIPLIERS = 256, HELPERS = 96, THREADS = MULTIPLIERS + HELPERS + 32;
constexpr int CHUNK = 4 * LANES, CHUNKS = TILE_N / CHUNK;
constexpr int HEAD_READ = 1, HEAD_READY = 2;  // names of barriers; the second for each warpgroup
static_assert(TILE_M == 128 && LANES * sizeof(T) == 16 && !SWAPPED && !SPLITS_RIGHT &&
              GROUPS == 2 && BLOCKS == 1);
static_assert(COLUMNS_AT + TILE_N / LANES * sizeof(Columns) <=
              (FOLDS ? STATISTICS_AT : HEAD_BYTES));

__forceinline__ void help(const Args &a, u32 tiles, char *shared) {
  const u32 helper = threadIdx.x - MULTIPLIERS;
#pragma unroll 1
  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Share share(a, tile);
    const Index group = share.edge / LANES + HELPERS - 1 - helper;
    const bool has_columns = HELPERS - 1 - helper < TILE_N / LANES;
    Moments<HELPERS, 1, likely_units(96, 1, 3)> moments;
    moments.begin(a, share.top, helper);
    const Columns columns = Columns::read(a, group, has_columns && group < N / LANES);
    __syncwarp();
    if (tile != blockIdx.x) sync_threads(HEAD_READ, MULTIPLIERS + HELPERS);
    if (has_columns) ((Columns *)(shared + COLUMNS_AT))[HELPERS - 1 - helper] = columns;
    moments.finish(a, (Statistic *)(shared + STATISTICS_AT));
    __syncwarp();
    EACH (i, GROUPS) signal_threads(HEAD_READY + i, 128 + HELPERS);
  }
}

// A thread's part of a tile: LANES columns of each chunk, in two rows.
struct Part {
  // By how many chunks the epilogue's loads run ahead. An addend's are made during the products.
  static constexpr int AHEAD = SUMMED ? (CHUNKS <= 6 ? CHUNKS : 4)
                               : sizeof(Kept) <= 48 && (CHUNKS <= 6 || PAIRED) ? 3
                                                                               : 1;
  const u32 first_row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const Share &share;
  Kept kept[CHUNKS][2];

  __forceinline__ Part(const Share &share) : share(share) {}
  __forceinline__ Index row(int half) const { return share.top + first_row + 8 * half; }
  __forceinline__ Index group(int chunk) const {
    return (share.edge + chunk * CHUNK) / LANES + threadIdx.x % 4;
  }
  __forceinline__ bool has(const Args &a, int chunk) const {
    return chunk < CHUNKS && (N % TILE_N == 0 || share.edge + chunk * CHUNK < N);
  }

  __forceinline__ void load(const Args &a, int chunk) {
    if (has(a, chunk)) {
      EACH (half, 2) write_early(a, row(half), group(chunk), kept[chunk][half]);
    }
  }

  __forceinline__ void begin(const Args &a) {
    EACH (chunk, AHEAD) load(a, chunk);
  }

  // Paired sums become plain ones. The loop that mends them stays rolled up, as it is seldom run.
  __forceinline__ void settle(const Args &a, Sums &all) const {
    constexpr int COUNT = TILE_N / 2;
    float probe = 0;
    EACH (i, COUNT) probe += all[i] = plain_sum(all[i], PAIR_UNIT);
    if (probe == probe) return;
#pragma unroll 1
    for (int i = 0; i < COUNT && has(a, i / (2 * LANES)); i++) {
      const Index column = group(i / (2 * LANES)) * LANES + i % (2 * LANES) / 4 * 2 + i % 2;
      float sum = 0;
      EACH (j, COUNT) sum = j == i ? all[j] : sum;
      sum = mended(sum, INPUT + row(i / 2 % 2) * K, WEIGHT + column * K, K, PAIR_UNIT);
      EACH (j, COUNT) all[j] = j == i ? sum : all[j];
    }
  }

  __forceinline__ void finish(const Args &a, const Sums &all, const char *shared) {
    Statistic statistics[2] = {};
    EACH (half, 2 * FOLDS)
      statistics[half] = ((const Statistic *)(shared + STATISTICS_AT))[first_row + 8 * half];
    [[maybe_unused]] float2 moments[2] = {};
    EACH (chunk, CHUNKS) {
      if (!has(a, chunk)) break;
      load(a, chunk + AHEAD);
      const Columns columns = ((const Columns *)(shared + COLUMNS_AT))[4 * chunk + threadIdx.x % 4];
      EACH (half, 2) {
        Total sums[LANES];
        EACH (e, LANES) sums[e] = all[2 * LANES * chunk + e / 2 * 4 + 2 * half + e % 2];
        add_bias(sums, columns, statistics + half);
        const auto result = finished(a, row(half), group(chunk), kept[chunk][half], sums, columns,
                                     statistics + half);
        write_store(a, row(half), group(chunk), result);
#if MEASURES
        moments[half].x += result.moments.x, moments[half].y += result.moments.y;
#endif
      }
    }
#if MEASURES
    EACH (half, 2) {
      const float2 total = combine_moments<4>(moments[half]);
      if (threadIdx.x % 4 == 0) store_moments<TILE_N>(a, row(half), share.edge, total);
    }
#endif
  }
};

__forceinline__ void work(const Args &a, u32 tiles, Ring ring, const char *shared, u32 group) {
  constexpr int LATE_STEPS = 4;  // in whose time an addend arrives
#pragma unroll 1
  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Share share(a, tile);
    const int late = SUMMED ? min(share.steps - 1, LATE_STEPS) : 0;
    Part part(share);
    Multiplier multiplier;
    multiplier.take(ring, share.steps - late, group * 64);
    if (SUMMED) part.begin(a), multiplier.take(ring, late, group * 64);
    multiplier.end();
    if (!SUMMED) part.begin(a);
    if (PAIRED) part.settle(a, multiplier.sums);
    sync_threads(HEAD_READY + group, 128 + HELPERS);
    part.finish(a, multiplier.sums, shared);
    __syncwarp();
    if (tile + gridDim.x < tiles) signal_threads(HEAD_READ, MULTIPLIERS + HELPERS);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    linear_stream(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) char shared[];
  const Args &a = p.a;
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const u32 tiles = ((N + TILE_N - 1) / TILE_N) * ((M + TILE_M - 1) / TILE_M);
  const Ring ring = {shared_address(shared)};
  prepare_ring(p, ring.base, warp);
  __syncthreads();
  if (warp < MULTIPLIERS / 32) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    announce_inputs(ring.base);
    work(a, tiles, ring, shared, warp / 4);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    if (warp < THREADS / 32 - 1) {
      await_inputs();
      help(a, tiles, shared);
    } else if (is_elected()) {
      feed(p, tiles, ring);
    }
  }
}
