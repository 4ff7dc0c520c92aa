// A linear layer on Hopper, with a block or a cluster for each tile. One thread feeds the ring,
// weights first. The partial sums of a row meet in the shared memory of one block, which adds them
// in a fixed order and runs the epilogue.
//
// For EXACT, the left operand is split in registers. Tensor cores cut the right one short as they
// read it, and helper warps store the rest behind it.
#include "linear_ring.cuh"

constexpr int HELPERS = EXACT ? 32 * SPLITTING_WARPS : 32, THREADS = 128 * GROUPS + 32 + HELPERS;
constexpr int OWN_ROWS = (TILE_M + BLOCKS - 1) / BLOCKS;  // the rows that a block finishes
constexpr int ROW_THREADS = TILE_N / LANES, ROWS_AT_ONCE = THREADS / ROW_THREADS;
// A block's sums take the place of its stages, as a parcel [DEPTH_GROUPS, OWN_ROWS, SUM_STRIDE] for
// each block. Those from the others land behind the stages.
constexpr int SUM_STRIDE = SWAPPED ? TILE_N + 4 : TILE_N | 8;  // spreads rows over the banks
constexpr int PARCEL = DEPTH_GROUPS * OWN_ROWS * SUM_STRIDE, PARCEL_BYTES = PARCEL * sizeof(Total);
constexpr int BIASES_AT = HEAD_BYTES / 2, PARCELS_LANDED_AT = BIASES_AT - 8;
constexpr int INBOX_AT = HEAD_BYTES + STAGES * STAGE_BYTES;
static_assert(BLOCKS == 1 || BLOCKS * PARCEL_BYTES <= STAGES * STAGE_BYTES);
constexpr int STAGES_READ = 1, FIRST_TURN = 2;  // names of barriers

__forceinline__ void feed(const Parameters &p, const Share &share, u32 base) {
  const u32 early = min(share.steps, STAGES);
#pragma unroll 1
  for (u32 step = 0; step < early; step++) fetch(p, share, {base, step}, step, true);
  await_inputs();
#pragma unroll 1
  for (u32 step = 0; step < early; step++) fetch(p, share, {base, step}, step, false);
  Ring ring = {base};
#pragma unroll 1
  for (int step = STAGES; step < share.steps; step++, ring.advance(1)) {
    barrier_wait(ring.empty(), ring.lap);
    fetch(p, share, ring, step, false);
    fetch(p, share, ring, step, true);
  }
  prefetch_next_weights(p.a);
}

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
  Lanes<Total, LANES> bias[OWN] = {};
  EACH (i, OWN)
    if (share.edge + (helper + i * HELPERS) * LANES < N)
      read_bias(a, share.edge / LANES + helper + i * HELPERS, bias[i].lanes);
  if (EXACT) split_right(shared, share.steps, helper);
  EACH (i, OWN)
    if (helper + i * HELPERS < ROW_THREADS)
      store((Total *)(shared + BIASES_AT), helper + i * HELPERS, bias[i]);
}

// Tensor cores round their sums towards zero. So each stage starts from nothing, takes its small
// terms first, and is added up outside. Warpgroups take turns, so that one adds and splits while
// another multiplies.
template <int COUNT>
__forceinline__ void multiply_exactly(float (&sums)[COUNT], Ring ring, int steps, int group) {
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % (4 * ROW_GROUPS) * 16 + lane % 16;
  const int turns = steps * ROW_GROUPS;
  float partial[COUNT] = {};
#pragma unroll 1
  for (int turn = group; turn < turns; turn += GROUPS, ring.advance(DEPTH_GROUPS)) {
    barrier_wait(ring.full(), ring.lap);
    Fragment<4> left[PRODUCTS];
    EACH (k, PRODUCTS) {
      u32 bits[4];
      load_matrices(bits, ring.left() + swizzled(row, 2 * k + lane / 16));
      EACH (i, 4) left[k].set(i, __uint_as_float(bits[i]));
    }
    EACH (k, PRODUCTS) pin(left[k].high), pin(left[k].low);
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
    if (lane == 0) barrier_arrive(ring.empty());
    EACH (i, COUNT) sums[i] += partial[i];
  }
}

// Multiplies the warpgroup's share, and puts its sums in the parcels.
__forceinline__ void compute(const Share &share, char *shared, u32 group) {
  const u32 part = group / ROW_GROUPS, first_row = group % ROW_GROUPS * 64, lane = threadIdx.x % 32;
  Ring ring = {shared_address(shared), part};
  Sums sums = {};
#if EXACT
  multiply_exactly(sums, ring, share.steps, group);
#else
  multiply(sums, ring, (share.steps + DEPTH_GROUPS - 1 - part) / DEPTH_GROUPS, first_row);
#endif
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

__forceinline__ void write_rows(const Args &a, const Share &share, const char *shared) {
  const u32 own_column = threadIdx.x % ROW_THREADS * LANES, own_row = threadIdx.x / ROW_THREADS;
  const u32 rank = BLOCKS > 1 ? blockIdx.y : 0;
  const Index top = share.top + rank * OWN_ROWS + own_row, column = share.edge + own_column;
  if (column >= N || own_row >= ROWS_AT_ONCE) return;
  const auto bias = load<LANES>((const Total *)(shared + BIASES_AT) + own_column, 0);
  finish_rows<(OWN_ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE>(
      a, min(M, share.top + min(u32(TILE_M), (rank + 1) * OWN_ROWS)), column, bias.lanes,
      [&](int i) { return top + i * ROWS_AT_ONCE; },
      [&](int i, Total(&sums)[LANES]) {
        EACH (block, BLOCKS) {
          const u32 at = block == rank  ? HEAD_BYTES
                         : block < rank ? INBOX_AT
                                        : INBOX_AT - PARCEL_BYTES;
          const Total *parcel = (const Total *)(shared + at) + block * PARCEL + own_column;
          EACH (part, DEPTH_GROUPS)
            add_lanes(sums, parcel + (part * OWN_ROWS + own_row + i * ROWS_AT_ONCE) * SUM_STRIDE);
        }
      });
}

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
  if (warp == 4 * GROUPS && is_elected()) feed(p, share, base);
  __syncwarp();
  if (warp > 4 * GROUPS) help(a, share, shared);
  if (BLOCKS > 1) cluster_wait();
  await_inputs();
  if (warp < 4 * GROUPS) compute(share, shared, warp / 4);
  __syncthreads();
  if (BLOCKS > 1) exchange_parcels(base, warp), cluster_arrive();
  write_rows(a, share, shared);
  if (BLOCKS > 1) cluster_wait();  // until the others have this block's parcels
}
