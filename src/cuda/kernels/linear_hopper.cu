// A linear layer on Hopper, with a block or a cluster for each tile. One thread feeds the ring,
// weights first. The partial sums of a row meet in the shared memory of one block, which adds them
// in a fixed order and runs the epilogue.
//
// For EXACT, the left operand is split in registers. Tensor cores cut the right one short as they
// read it, and helper warps store the rest behind it.
#include "linear_ring.cuh"

constexpr int HELPERS = EXACT ? 32 * SPLITTING_WARPS : 32, THREADS = 128 * GROUPS + 32 + HELPERS;
constexpr int OWN_ROWS = (TILE_M + BLOCKS - 1) / BLOCKS, PARTS = BLOCKS * DEPTH_GROUPS;
constexpr int SUM_STRIDE = SWAPPED ? TILE_N + 4 : TILE_N | 8;  // spreads rows over the banks
constexpr int ROW_THREADS = TILE_N / LANES, ROWS_AT_ONCE = THREADS / ROW_THREADS;
// Places in shared memory. A block on its own puts its sums where the stages were.
constexpr int BIASES_AT = HEAD_BYTES / 2, SUMS_LANDED_AT = BIASES_AT - 8;
constexpr int SUMS_AT = HEAD_BYTES + (BLOCKS > 1 ? STAGES * STAGE_BYTES : 0);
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
    if (TURNS && turn) sync_threads(FIRST_TURN + group, 256);
    wgmma_begin();
    EACH (k, PRODUCTS) {
      wgmma<float>(partial, left[k].low, tile_descriptor(right, k), k > 0);
      wgmma<float>(partial, left[k].high, tile_descriptor(right, k) + RIGHT_BYTES / 16);
    }
    if (TURNS == 1 && turn + 1 < turns) signal_threads(FIRST_TURN + (group + 1) % GROUPS, 256);
    EACH (k, PRODUCTS) wgmma<float>(partial, left[k].high, tile_descriptor(right, k));
    wgmma_commit();
    if (TURNS == 2 && turn + 1 < turns) signal_threads(FIRST_TURN + (group + 1) % GROUPS, 256);
    wgmma_wait<0>();
    pin(partial);
    if (lane == 0) barrier_arrive(ring.empty());
    EACH (i, COUNT) sums[i] += partial[i];
  }
}

// To the block that owns `row`, whose sums are [PARTS, OWN_ROWS, SUM_STRIDE].
template <int COUNT>
__forceinline__ void deliver(char *shared, int part, int row, int column,
                             const Lanes<Total, COUNT> &sums) {
  Total *place = (Total *)(shared + SUMS_AT) +
                 (part * OWN_ROWS + (BLOCKS > 1 ? row % OWN_ROWS : row)) * SUM_STRIDE + column;
  if constexpr (BLOCKS == 1) {
    store(place, 0, sums);
  } else {
    send(in_block(shared_address(place - column), row / OWN_ROWS) + column * sizeof(Total), sums,
         in_block(shared_address(shared + SUMS_LANDED_AT), row / OWN_ROWS));
  }
}

__forceinline__ void compute(const Share &share, char *shared, u32 group) {
  const u32 own_part = group / ROW_GROUPS, first_row = group % ROW_GROUPS * 64;
  Ring ring = {shared_address(shared), own_part};
  Sums sums = {};
#if EXACT
  multiply_exactly(sums, ring, share.steps, group);
#else
  multiply(sums, ring, (share.steps + DEPTH_GROUPS - 1 - own_part) / DEPTH_GROUPS, first_row);
#endif
  if (BLOCKS == 1) sync_threads(STAGES_READ, 128 * GROUPS);
  const int lane = threadIdx.x % 32, part = (BLOCKS > 1 ? blockIdx.y * DEPTH_GROUPS : 0) + own_part;
  EACH (i, RIGHT_ROWS / 4) {
    const int left = first_row + threadIdx.x / 32 % 4 * 16 + i % 2 * 8 + lane / 4;
    const int right = i / 2 * 8 + lane % 4 * 2;
    if constexpr (SWAPPED) {
      EACH (e, 2) deliver<1>(shared, part, right + e, left, {sums[2 * i + e]});
    } else {
      deliver<2>(shared, part, left, right, {sums[2 * i], sums[2 * i + 1]});
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    linear_hopper(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) char shared[];
  const Args &a = p.a;
  const u32 base = shared_address(shared), warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int first_row = BLOCKS > 1 ? blockIdx.y * OWN_ROWS : 0;
  const int rows = max(0, min(OWN_ROWS, TILE_M - first_row));
  if (BLOCKS > 1 && threadIdx.x == THREADS - 32) {
    barrier_init(base + SUMS_LANDED_AT, 1);
    barrier_expect(base + SUMS_LANDED_AT, PARTS * rows * TILE_N * sizeof(Total));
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
  if (warp < 4 * GROUPS) await_inputs(), compute(share, shared, warp / 4);
  if (warp >= 4 * GROUPS) await_inputs();
  __syncthreads();

  const int own_column = threadIdx.x % ROW_THREADS * LANES, own_row = threadIdx.x / ROW_THREADS;
  const Index top = share.top + first_row, column = share.edge + own_column;
  const auto bias = load<LANES>((const Total *)(shared + BIASES_AT) + own_column, 0);
  const Total *own = (const Total *)(shared + SUMS_AT) + own_row * SUM_STRIDE + own_column;
  if (BLOCKS > 1) barrier_wait(base + SUMS_LANDED_AT, 0);
  if (column >= N || own_row >= ROWS_AT_ONCE) return;
  finish_rows<(OWN_ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE>(
      a, min(M, top + rows), column, bias.lanes,
      [&](int i) { return top + own_row + i * ROWS_AT_ONCE; },
      [&](int i, Total(&sums)[LANES]) {
        EACH (part, PARTS) add_lanes(sums, own + (part * OWN_ROWS + i * ROWS_AT_ONCE) * SUM_STRIDE);
      });
}
