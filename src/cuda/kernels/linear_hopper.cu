// A linear layer on Hopper, with a block or a cluster for each tile. One thread feeds the ring,
// weights first. The partial sums of a row meet in the shared memory of one block, which adds them
// in a fixed order and runs the epilogue.
//
// For SPLITS_RIGHT, the left operand is split in registers. Tensor cores cut the right one short as
// they read it, and helper warps store the rest behind it.
#include "linear_ring.cuh"

constexpr int HELPERS = SPLITS_RIGHT ? 32 * SPLITTING_WARPS : 32,
              THREADS = 128 * GROUPS + 32 + HELPERS;
constexpr int OWN_ROWS = (TILE_M + BLOCKS - 1) / BLOCKS;  // the rows that a block finishes
constexpr int ROW_THREADS = TILE_N / LANES, ROWS_AT_ONCE = THREADS / ROW_THREADS;
// A block's sums take the place of its stages, as a parcel [DEPTH_GROUPS, OWN_ROWS, SUM_STRIDE] for
// each block. Those from the others land behind the stages.
constexpr int SUM_STRIDE = SWAPPED ? TILE_N + 4 : TILE_N | 8;  // spreads rows over the banks
constexpr int PARCEL = DEPTH_GROUPS * OWN_ROWS * SUM_STRIDE, PARCEL_BYTES = PARCEL * sizeof(Total);
constexpr int PARCELS_LANDED_AT = INPUTS_READY_AT - 8;
static_assert(COLUMNS_AT + ROW_THREADS * sizeof(Columns) <= (FOLDS ? STATISTICS_AT : HEAD_BYTES));
constexpr int INBOX_AT = HEAD_BYTES + STAGES * STAGE_BYTES;
static_assert(BLOCKS == 1 || BLOCKS * PARCEL_BYTES <= STAGES * STAGE_BYTES);
constexpr int STAGES_READ = 1, FIRST_TURN = 2;  // names of barriers

// Stores, behind each right operand, what TF32 leaves of it.
__forceinline__ void split_right(char *shared, int steps, int helper) {
  constexpr int CHUNKS = RIGHT_BYTES / 16, OWN = (CHUNKS + HELPERS - 1) / HELPERS;
  Ring ring = {shared_address(shared)};
#pragma unroll 1
  for (int step = 0; step < steps; step++, ring.advance(1)) {
    float *right = (float *)(shared + (ring.right() - ring.base));
    Lanes<float, 4> chunks[OWN];
    barrier_wait(ring.right_landed(), ring.lap);
    EACH (i, OWN) chunks[i] = load<4>(right, min(helper + i * HELPERS, CHUNKS - 1));
    EACH (i, OWN) {
      // The factor makes the cut of the rest itself a rounding, and keeps a NaN.
      for (float &x : chunks[i].lanes)
        x = (x - __uint_as_float(__float_as_uint(x) & 0xffffe000)) * (1 + 0x1p-11f);
      if (helper + i * HELPERS < CHUNKS) store(right, CHUNKS + helper + i * HELPERS, chunks[i]);
    }
    publish_shared();
    __syncwarp();
    if (helper % 32 == 0) barrier_arrive(ring.full());
  }
}

__forceinline__ void help(const Args &a, const Share &share, char *shared) {
  constexpr int OWN = (ROW_THREADS + HELPERS - 1) / HELPERS;
  const int helper = threadIdx.x - (THREADS - HELPERS);
  Columns columns[OWN];
  EACH (i, OWN) {
    const Index group = share.edge / LANES + helper + i * HELPERS;
    columns[i] = Columns::read(a, group, group < N / LANES);
  }
  if (SPLITS_RIGHT) split_right(shared, share.steps, helper);
  EACH (i, OWN)
    if (helper + i * HELPERS < ROW_THREADS)
      ((Columns *)(shared + COLUMNS_AT))[helper + i * HELPERS] = columns[i];
}

// Halves are TF32 numbers too, so the parts of paired weights serve as they are.
__forceinline__ void split_left(Fragment<4> (&left)[PRODUCTS], const Ring &ring, int first_row) {
  u32 bits[PRODUCTS][4];
  EACH (k, PRODUCTS) load_left(bits[k], ring, first_row, k);
  EACH (k, PRODUCTS)
    EACH (i, 4) {
      if (!PAIRED) left[k].set(i, __uint_as_float(bits[k][i]));
      if (!PAIRED) continue;
      left[k].high[i] = __float_as_uint(half_of(bits[k % 2][i], k / 2));
      left[k].low[i] = __float_as_uint(half_of(bits[2 + k % 2][i], k / 2));
    }
  EACH (k, PRODUCTS) pin(left[k].high), pin(left[k].low);
}

// Tensor cores round their sums towards zero. So each stage starts from nothing, takes its small
// terms first, and is added up outside. Warpgroups take turns, so that one adds and splits while
// another multiplies.
template <class Sum, int COUNT>
__forceinline__ void multiply_exactly(Sum (&sums)[COUNT], Ring ring, int steps, int group) {
  const int turns = steps * ROW_GROUPS;
  Sum partial[COUNT] = {};
#pragma unroll 1
  for (int turn = group; turn < turns; turn += GROUPS, ring.advance(DEPTH_GROUPS)) {
    barrier_wait(ring.full(), ring.lap);
    Fragment<4> left[PRODUCTS];
    split_left(left, ring, group % ROW_GROUPS * 64);
    const u32 right = __shfl_sync(~0u, ring.right(), 0);  // which keeps it in a uniform register
    if (turn) sync_threads(FIRST_TURN + group, 256);
    wgmma_begin();
    EACH (k, PRODUCTS) {
      wgmma<float>(partial, left[k].low, tile_descriptor(right, k), k > 0);
      wgmma<float>(partial, left[k].high, tile_descriptor(right, k) + RIGHT_BYTES / 16);
    }
    if (turn + 1 < turns) signal_threads(FIRST_TURN + (group + 1) % GROUPS, 256);
    EACH (k, PRODUCTS) wgmma<float>(partial, left[k].high, tile_descriptor(right, k));
    wgmma_commit();
    wgmma_wait<0>();
    pin(partial);
    if (threadIdx.x % 32 == 0) barrier_arrive(ring.empty());
    EACH (i, COUNT) sums[i] = fmaf(partial[i], PAIRED ? 0.5f : 1, sums[i]);
  }
}

// Multiplies the warpgroup's share, and puts its sums in the parcels.
__forceinline__ void compute(const Share &share, char *shared, u32 group) {
  const u32 part = group / ROW_GROUPS, first_row = group % ROW_GROUPS * 64, lane = threadIdx.x % 32;
  Ring ring = {shared_address(shared), part};
  Multiplier multiplier;
  Sums &sums = multiplier.sums;
  if constexpr (SPLITS_RIGHT) {
    multiply_exactly(sums, ring, share.steps, group);
  } else {
    multiplier.take(ring, (share.steps + DEPTH_GROUPS - 1 - part) / DEPTH_GROUPS, first_row);
    multiplier.end();
  }
  const auto row_at = [&](u32 row) {
    const u32 block = BLOCKS > 1 ? row / OWN_ROWS : 0;
    return (Total *)(shared + HEAD_BYTES) +
           (row + (block * (DEPTH_GROUPS - 1) + part) * OWN_ROWS) * SUM_STRIDE;
  };
  sync_threads(STAGES_READ, 128 * GROUPS);
  EACH (i, RIGHT_ROWS / 4) {
    const u32 left = first_row + threadIdx.x / 32 % 4 * 16 + i % 2 * 8 + lane / 4;
    const u32 right = i / 2 * 8 + lane % 4 * 2;
    if constexpr (SWAPPED) {
      EACH (e, 2) row_at(right + e)[left] = sums[2 * i + e];
    } else {
      store(row_at(left) + right, 0, Lanes<Total, 2>{sums[2 * i], sums[2 * i + 1]});
    }
  }
  if (BLOCKS > 1) publish_shared();
}

// Each warp sends one parcel. An inbox holds them in the order of their senders.
__forceinline__ void exchange_parcels(u32 base, u32 warp) {
  if (warp + 1 < BLOCKS && is_elected()) {
    const u32 to = (blockIdx.y + 1 + warp) % BLOCKS, place = blockIdx.y - (blockIdx.y > to);
    send_bytes(in_block(base + INBOX_AT, to) + place * PARCEL_BYTES,
               base + HEAD_BYTES + to * PARCEL_BYTES, PARCEL_BYTES,
               in_block(base + PARCELS_LANDED_AT, to));
  }
  __syncwarp();
  barrier_wait(base + PARCELS_LANDED_AT, 0);
}

using OwnRows = Rows<(OWN_ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE>;
// Whether the epilogue's first loads can wait in registers during the products.
constexpr bool LOADS_EARLY = sizeof(OwnRows::kept) <= (RESIDENT == 1      ? 96
                                                       : RIGHT_ROWS <= 96 ? 64
                                                                          : 0);

__forceinline__ u32 first_own_row() { return BLOCKS > 1 ? blockIdx.y * OWN_ROWS : 0; }
__forceinline__ u32 end_own_row(const Args &a, const Share &share) {
  return min(M - share.top, Index(min(u32(TILE_M), first_own_row() + OWN_ROWS)));
}

__forceinline__ OwnRows own_rows(const Args &a, const Share &share) {
  const Index group = share.edge / LANES + threadIdx.x % ROW_THREADS;
  const u32 row = threadIdx.x / ROW_THREADS;
  return {share.top, group, first_own_row() + row, ROWS_AT_ONCE,
          group < N / LANES && row < ROWS_AT_ONCE ? end_own_row(a, share) : 0};
}

__forceinline__ void write_rows(const Args &a, const Share &share, OwnRows &rows, char *shared) {
  const u32 group = threadIdx.x % ROW_THREADS, rank = BLOCKS > 1 ? blockIdx.y : 0;
  const auto place = [&](u32 block, u32 row, u32 group) {
    const u32 at = block == rank ? HEAD_BYTES : block < rank ? INBOX_AT : INBOX_AT - PARCEL_BYTES;
    return (Total *)(shared + at) + block * PARCEL + (row - first_own_row()) * SUM_STRIDE +
           group * LANES;
  };
  const Columns columns = ((const Columns *)(shared + COLUMNS_AT))[group];
  finish_rows<LOADS_EARLY>(
      a, rows, columns, (const Statistic *)(shared + STATISTICS_AT),
      [&](u32 row, Total(&sums)[LANES]) {
        EACH (block, BLOCKS)
          EACH (part, DEPTH_GROUPS) add_lanes(sums, place(block, part * OWN_ROWS + row, group));
      },
      [&](u32 row) { return (float2 *)place(rank, row, group); });
#if MEASURES
  __syncthreads();
  gather_moments<OWN_ROWS, TILE_N>(
      a, share.top, share.edge, first_own_row(), end_own_row(a, share), threadIdx.x, THREADS,
      [&](u32 row, u32 group) { return (float2 *)place(rank, row, group); });
#endif
}

// Few rows mean that the layer before had narrow tiles too.
constexpr int SHARERS = 128 * GROUPS / TILE_M;
using OwnMoments = Moments<128 * GROUPS, SHARERS, likely_units(TILE_M < 128 ? 48 : 96, SHARERS, 3)>;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    linear_hopper(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) char shared[];
  const Args &a = p.a;
  const u32 base = shared_address(shared), warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (BLOCKS > 1 && threadIdx.x == THREADS - 32) {
    barrier_init(base + PARCELS_LANDED_AT, 1);
    barrier_expect(base + PARCELS_LANDED_AT, (BLOCKS - 1) * PARCEL_BYTES);
    publish_barriers();
  }
  __syncwarp();
  prepare_ring(p, base, warp);
  const Share share(a, blockIdx.x);
  __syncthreads();
  if (BLOCKS > 1) cluster_arrive();
  if (!CONSTANT_WEIGHTS) await_inputs();
  if (warp == 4 * GROUPS && is_elected()) feed(p, 0, {base});
  __syncwarp();
  if (warp > 4 * GROUPS) help(a, share, shared);
  if (BLOCKS > 1) cluster_wait();
  OwnRows rows = own_rows(a, share);
  announce_inputs(base);
  if (LOADS_EARLY) rows.begin(a);
  if (warp < 4 * GROUPS) {
    OwnMoments moments;
    moments.begin(a, share.top, threadIdx.x);
    compute(share, shared, warp / 4);
    moments.finish(a, (Statistic *)(shared + STATISTICS_AT));
  }
  __syncthreads();
  if (BLOCKS > 1) exchange_parcels(base, warp), cluster_arrive();
  write_rows(a, share, rows, shared);
  if (BLOCKS > 1) cluster_wait();  // until the others have this block's parcels
}
