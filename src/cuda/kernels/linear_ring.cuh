// What Hopper's kernels for linear layers share: a ring of stages in shared memory, which the copy
// engine fills and warpgroups multiply.
//
// A product has a left operand of 64 rows for each warpgroup, and a right one of any width. SWAPPED
// puts the weights on the left, which suits few rows. Warpgroups that are left over, and the BLOCKS
// blocks of a cluster along y, split the depth. STREAMS tells linear_stream.cu from the other.
#pragma once
#include "hopper.cuh"
#include "linear.cuh"
#include "ring.cuh"

constexpr int LEFT_ROWS = SWAPPED ? TILE_N : TILE_M, RIGHT_ROWS = SWAPPED ? TILE_M : TILE_N;
constexpr int ROW_GROUPS = LEFT_ROWS / 64, DEPTH_GROUPS = GROUPS / ROW_GROUPS;
constexpr int LEFT_BYTES = LEFT_ROWS * SWIZZLE_BYTES, RIGHT_BYTES = RIGHT_ROWS * SWIZZLE_BYTES;
constexpr bool SPLITS_RIGHT = EXACT && (SWAPPED || !PAIRED);  // into two tiles of TF32
constexpr int STAGE_BYTES = LEFT_BYTES + (SPLITS_RIGHT ? 2 : 1) * RIGHT_BYTES;
constexpr int TILE_K = SWIZZLE_BYTES / sizeof(T), PRODUCTS = SWIZZLE_BYTES / 32;
// The head, before the stages, begins with barriers.
constexpr int COLUMNS_AT = 1024, STATISTICS_AT = HEAD_BYTES - TILE_M * sizeof(Statistic);
constexpr int INPUTS_READY_AT = COLUMNS_AT - 8;
constexpr int SPLITTING_WARPS = 3;
static_assert(STAGES % DEPTH_GROUPS == 0, "a stage's barriers must stay with one warpgroup");
static_assert(STAGES <= 32);

struct Parameters {
  TensorMap input, weight;
  Args a;
};

using Sums = Total[RIGHT_ROWS / 2];

struct Ring : RingPlace<STAGES, 0, 24> {
  __forceinline__ u32 right_landed() const { return SPLITS_RIGHT ? full() + 16 : full(); }
  __forceinline__ u32 left() const { return base + HEAD_BYTES + slot * STAGE_BYTES; }
  __forceinline__ u32 right() const { return left() + LEFT_BYTES; }
};

// A barrier is made by one thread of a warp at a time, so the first eight warps share them.
__forceinline__ void prepare_ring(const Parameters &p, u32 base, u32 warp) {
  if (!is_elected()) return;
  if (warp == 8) prefetch_map(p.weight), prefetch_map(p.input);
  if (warp == 9) barrier_init(base + INPUTS_READY_AT, 1);
  for (Ring ring = {base, warp}; warp < 8 && ring.slot < STAGES; ring.slot += 8) {
    barrier_init(ring.full(), SPLITS_RIGHT ? 1 + SPLITTING_WARPS : 2);
    barrier_init(ring.empty(), 4 * ROW_GROUPS);
    if (SPLITS_RIGHT) barrier_init(ring.right_landed(), 1);
  }
  publish_shared();
}

// A block's share of one tile.
struct Share {
  Index top, edge;
  int first_step, steps;

  // Tiles run down a band of rows before they move across, so that both operands stay in L2.
  __forceinline__ Share(const Args &a, u32 tile) {
    constexpr u32 BAND = 16;
    const u32 across = (N + TILE_N - 1) / TILE_N, down = (M + TILE_M - 1) / TILE_M;
    const u32 band = tile / (BAND * across) * BAND, place = tile % (BAND * across);
    const u32 height = min(down - band, BAND), all_steps = (K + TILE_K - 1) / TILE_K;
    const u32 rank = BLOCKS > 1 ? blockIdx.y : 0;
    top = (band + place % height) * TILE_M, edge = place / height * TILE_N;
    // Whole tiles store without a branch. Rows that two of them share get the same bits twice.
    if (STREAMS) top = min(top, M - TILE_M);
    first_step = all_steps * rank / BLOCKS;
    steps = all_steps % BLOCKS ? all_steps * (rank + 1) / BLOCKS - first_step : all_steps / BLOCKS;
  }
};

__forceinline__ void fetch(const Parameters &p, const Share &share, const Ring &ring, int step,
                           bool is_weight) {
  const bool is_left = is_weight == SWAPPED;
  const u32 barrier = is_left ? ring.full() : ring.right_landed();
  barrier_expect(barrier, is_left ? LEFT_BYTES : RIGHT_BYTES);
  // A large input would push the addend out of L2.
  const auto copy = !STREAMS    ? copy_box
                    : is_weight ? copy_reordered_box<4 * LANES>
                    : SUMMED    ? copy_last_box
                                : copy_box;
  copy(is_left ? ring.left() : ring.right(), is_weight ? p.weight : p.input,
       (share.first_step + step) * TILE_K, is_weight ? share.edge : share.top, barrier);
}

// As `await_inputs`, which the block's first thread calls in this form.
__forceinline__ void announce_inputs(u32 base) {
  await_inputs();
  if (!threadIdx.x) barrier_arrive(base + INPUTS_READY_AT);
}

// Fetches weights until the inputs are there, and says for how many steps. With PACES they leave no
// faster than they can arrive, or the first inputs would queue behind them. Other tiles gain more
// by asking device memory early.
__forceinline__ u32 fetch_early(const Parameters &p, const Share &share, u32 base) {
  constexpr bool PACES = EXACT || STREAMS;
  constexpr u32 BYTES_EACH_CYCLE = 48, CYCLES = TILE_N * SWIZZLE_BYTES / BYTES_EACH_CYCLE;
  const u32 start = clock(), most = CONSTANT_WEIGHTS ? min(share.steps, STAGES) : 0;
#pragma unroll 1
  for (u32 step = 0; step < most; step++) {
    fetch(p, share, {base, step}, step, true);
    if (!PACES) continue;
    do {
      if (barrier_has_ended(base + INPUTS_READY_AT, 0)) return step + 1;
    } while (u32(clock()) - start < step * CYCLES);
  }
  return most;
}

// Waits until few of the steps before `ring` are under way. More would only lengthen the queues in
// which all other loads wait.
__forceinline__ void await_landing(Ring ring) {
  constexpr u32 MOST_BYTES = 96 << 10, STEPS = (MOST_BYTES + STAGE_BYTES - 1) / STAGE_BYTES;
  if (STEPS >= STAGES || (!ring.lap && ring.slot < STEPS)) return;
  ring.lap--, ring.advance(STAGES - STEPS);
  barrier_wait(ring.full(), ring.lap);
}

// By one thread, for the block's tiles. Then the weights of the next layer go to L2, while device
// memory would otherwise be idle.
__forceinline__ void feed(const Parameters &p, u32 tiles, Ring ring) {
  constexpr u32 MOST_PREFETCHING_BLOCKS = 512;
  const Args &a = p.a;
  Share share(a, blockIdx.x);
  const u32 early = fetch_early(p, share, ring.base);
  await_inputs();
#pragma unroll 1
  for (; ring.slot < early; ring.slot++) fetch(p, share, ring, ring.slot, false);
  ring.advance(0);
  int step = early;
#pragma unroll 1
  for (u32 tile = blockIdx.x;; share = Share(a, tile), step = 0) {
#pragma unroll 1
    for (; step < share.steps; step++, ring.advance(1)) {
      if (ring.lap) barrier_wait(ring.empty(), ring.lap - 1);
      if (STREAMS) await_landing(ring);
      fetch(p, share, ring, step, false);
      fetch(p, share, ring, step, true);
    }
    if ((tile += gridDim.x) >= tiles) break;
  }
  if (gridDim.x * BLOCKS <= MOST_PREFETCHING_BLOCKS) prefetch_share_to_l2(NEXT_WEIGHT, NEXT_BYTES);
}

// The warp's 16 left rows, from byte 32 * k of their depth.
__forceinline__ void load_left(u32 (&out)[4], const Ring &ring, int first_row, int k) {
  const u32 lane = threadIdx.x % 32, row = first_row + threadIdx.x / 32 % 4 * 16 + lane % 16;
  load_matrices(out, ring.left() + swizzled(row, 2 * k + lane / 16));
}

#if PAIRED
// A warpgroup's products.
struct Multiplier {
  Sums sums = {}, partial = {};

  // Adds `steps` stages, from `ring` on, for the left rows from `first_row`.
  __forceinline__ void take(Ring &ring, int steps, int first_row) {
#pragma unroll 1
    for (int step = 0; step < steps; step++, ring.advance(DEPTH_GROUPS)) {
      PairedRows rows;
      barrier_wait(ring.full(), ring.lap);
      rows.take_floats([&](u32(&out)[4], int k) { load_left(out, ring, first_row, k); });
      rows.multiply(partial, __shfl_sync(~0u, ring.right(), 0));
      wgmma_wait<0>();
      if (threadIdx.x % 32 == 0) barrier_arrive(ring.empty());
      rows.add(sums, partial);
    }
  }

  __forceinline__ void end() {}
};
#else
// A warpgroup's products, which run in the background from one `take` to the next.
struct Multiplier {
  Sums sums = {};
  u32 previous = 0;  // the barrier that frees the stage still in use

  __forceinline__ Multiplier() { pin(sums); }

  __forceinline__ void release() {
    if (previous && threadIdx.x % 32 == 0) barrier_arrive(previous);
  }

  // Adds `steps` stages, from `ring` on, for the left rows from `first_row`.
  __forceinline__ void take(Ring &ring, int steps, int first_row) {
#pragma unroll 1
    for (int step = 0; step < steps; step++, ring.advance(DEPTH_GROUPS)) {
      barrier_wait(ring.full(), ring.lap);
      wgmma_begin();
      EACH (k, PRODUCTS) {
        const u64 left = tile_descriptor(ring.left() + first_row * SWIZZLE_BYTES, k);
        if constexpr (SWAPPED) wgmma<W, T>(sums, left, tile_descriptor(ring.right(), k));
        if constexpr (!SWAPPED) wgmma<T, W>(sums, left, tile_descriptor(ring.right(), k));
      }
      wgmma_commit();
      // A short product is not worth holding its stage until the next has arrived.
      wgmma_wait<DEPTH_GROUPS == 1>();
      if (DEPTH_GROUPS > 1) previous = ring.empty();
      release();
      previous = ring.empty();
    }
  }

  __forceinline__ void end() {
    wgmma_wait<0>();
    pin(sums);
    if (DEPTH_GROUPS == 1) release();
  }
};
#endif
