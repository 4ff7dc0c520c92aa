// Convolution as a matrix product on tensor cores. A row is the window of one output position,
// gathered as it is copied to shared memory; a column is a filter. The depth goes by in slabs of
// 128 bytes, and is split among a block's teams and the gridDim.y blocks of a cluster. Their sums
// meet in shared memory, in a fixed order, where the epilogue reads them as whole rows.
#include "conv_multiply.cuh"
#include "conv_windows.cuh"
#include "prefetch.cuh"

constexpr int ROWS_AT_ONCE = THREADS / 8, OWN_ROWS = TILE_M / ROWS_AT_ONCE, SUM_STRIDE = TILE_N + 8;
constexpr Index SLAB = 128 / sizeof(T), SLABS = (DEPTH + SLAB - 1) / SLAB;
// The weights of so many stages are fetched before the inputs are there. A block of floats starts
// too late for more, which would only hold its first inputs up.
constexpr int EARLY_STAGES = SPLIT_AHEAD ? SPLIT_AHEAD : STAGES;
// The sums take the place of the stages. Those from the cluster arrive behind both.
constexpr int ROW_BYTES = SUM_STRIDE * sizeof(float);
constexpr int BARRIER_AT = TEAMS * TEAM_BYTES, INBOX_AT = BARRIER_AT + 16;

// Where a thread's part of a slab lies from its windows, and a bit for each that holds it.
struct Reach {
  Index offset, step;
  u32 inside;
};

// Copies this thread's 16 bytes of each of its rows, swizzled.
struct Fetcher {
  u32 to;
  Index first, steps;  // the team's slabs
  Index filter, last_filter;
  Place windows[OWN_ROWS];
  u32 filler;  // four times the byte that pads an integer input

  __forceinline__ Index depth_of(Index step) const {
    return (first + step) * SLAB + threadIdx.x % 8 * (SLAB / 8);
  }

  __forceinline__ bool exists(Index step) const {
    return DEPTH % SLAB == 0 || depth_of(step) < DEPTH;
  }

  // With one tap, rows of bytes may lie at multiples of eight.
  __forceinline__ void copy(u32 address, const void *from, bool valid, Index step) const {
    if (INPUTS * sizeof(T) % 16 == 0) return copy_async(address, from, valid);
    copy_eight(address, from, valid);
    copy_eight(address + 8, (const u8 *)from + 8, valid && depth_of(step) + 8 < DEPTH);
  }

  __forceinline__ void weights(const Args &a, Index step, u32 stage) const {
    EACH (i, OWN_FILTERS)
      if (has_filter(i))
        copy(to + stage + (TILE_M + i * ROWS_AT_ONCE) * 128,
             WEIGHT + (min(filter + i * ROWS_AT_ONCE, last_filter) * DEPTH + depth_of(step)),
             exists(step), step);
  }

  __forceinline__ Reach reach_of(const Args &a, Index step) const {
    const Place tap = step_of(a, depth_of(step));
    Reach reach = {tap.offset, step};
    EACH (i, OWN_ROWS) reach.inside |= (exists(step) && is_inside(a, windows[i], tap)) << i;
    return reach;
  }

  __forceinline__ void inputs(const Args &a, Reach reach, u32 stage) const {
    EACH (i, OWN_ROWS) {
      const u32 address = to + stage + i * ROWS_AT_ONCE * 128;
      const T *from = INPUT + Index(windows[i].offset + reach.offset);
      if (sizeof(T) == 1 && (PADDED_Z || PADDED_Y || PADDED_X) && !(reach.inside >> i & 1)) {
        // Past the depth lie zeros, so that they add nothing to a window's sum.
        const Index depth = depth_of(reach.step);
        const u32 low = !HAS_ZEROS || depth < DEPTH ? filler : 0,
                  high = !HAS_ZEROS || depth + 8 < DEPTH ? filler : 0;
        *(uint4 *)__cvta_shared_to_generic(address) = {low, low, high, high};
        continue;
      }
      // Taps that share lines of memory share them in L1.
      if (TAPS > 1 && INPUTS < SLAB) copy_async_cached(address, from, reach.inside >> i & 1);
      if (TAPS == 1 || INPUTS >= SLAB) copy(address, from, reach.inside >> i & 1, reach.step);
    }
  }
};

template <class Byte>
__forceinline__ u32 filler_word(const Args &a) {
  Byte filler[1];
  read_filler(a, 0, filler);
  return u8(filler[0]) * 0x01010101u;
}

// Has the compiler compute a value here, where it would wait until the value is needed.
template <class Value>
__forceinline__ void compute_now(Value &value) {
  if constexpr (sizeof value == 4) asm volatile("" : "+r"(value));
}

__forceinline__ void sync_team(u32 number) {
  asm volatile("bar.sync %0, %1;" ::"r"(TEAMS > 1 ? 1 + number : 0), "n"(THREADS) : "memory");
}

// Filters with zero points need the sum of each window. It is one more block of columns, of ones.
using WindowSums = Total[BLOCKS_M][4];

__forceinline__ void add_windows(WindowSums &windows, u32 stage) {
#if HAS_ZEROS
  EACH (i, BLOCKS_M)
    EACH (k, 4) {
      u32 rows[4];
      load_rows(rows, stage, (i * WARPS + member() / 32) * 16, k);
      mma<T, i8>(windows[i], rows, {0x01010101, 0x01010101});
    }
#endif
}

// The first stages are on their way already.
__forceinline__ void multiply(const Args &a, Multiplier &multiplier, WindowSums &windows,
                              const Fetcher &fetcher) {
  const Index steps = fetcher.steps;
  const u32 own_team = team();
  // Two warpgroups of floats take turns: one looks ahead while the other multiplies.
  const bool looks_first = HOPPER && EXACT && WARPS == 8 && __shfl_sync(~0u, member() / 128, 0);
  multiplier.begin();
  await_copies<STAGES - 1>();
  multiplier.prepare(0, 0);
  u32 stage = 0, before = 0;
  __builtin_assume(steps > 0);
#pragma unroll 1
  for (Index step = 0; step < steps; step++) {
    const u32 next = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
    const auto refill = [&] {
      if (SLABS > STAGES * TEAMS && step && step - 1 + STAGES < steps) {
        fetcher.weights(a, step - 1 + STAGES, before);
        fetcher.inputs(a, fetcher.reach_of(a, step - 1 + STAGES), before);
      }
      if (step) commit_copies();
    };
    const auto prepare = [&] {
      if (step + 1 == steps) return;
      await_copies<(STAGES > 1 ? STAGES - 2 : 0)>();
      multiplier.prepare(next, step + 1);
    };
    sync_team(own_team);
    if (!HOPPER || looks_first) refill();
    if (looks_first) prepare();
    multiplier.multiply(stage, step);
    add_windows(windows, multiplier.stages + stage);
    if (HOPPER && !looks_first) refill();
    if (!looks_first) prepare();
    multiplier.settle(step + STAGES < steps);
    before = stage, stage = next;
  }
  multiplier.end();
  sync_team(own_team);
}

// Leaves the block's sums at the start of `shared`, for a barrier to publish.
__forceinline__ void store_sums(Sums &sums, WindowSums &windows, Total *shared) {
  const auto each_pair = [&](u32 number, auto act) {
    Total *own = shared + number * (TEAM_BYTES / 4) + member() % 4 * 2 +
                 (member() / 32 * 16 + member() % 32 / 4) * SUM_STRIDE;
    EACH (i, BLOCKS_M * 2)
      EACH (j, BLOCKS_N + HAS_ZEROS)
        act(own + (i / 2 * WARPS * 16 + i % 2 * 8) * SUM_STRIDE + j * 8,
            (j < BLOCKS_N ? sums[i / 2][j] : windows[i / 2]) + i % 2 * 2);
  };
  const auto put = [](Total *to, Total *pair) { store(to, 0, Lanes<Total, 2>{pair[0], pair[1]}); };
  const auto add = [](Total *from, Total *pair) {
    const auto other = load<2>(from, 0);
    EACH (e, 2) pair[e] += other.lanes[e];
  };
  const u32 own_team = team();
  if (own_team) each_pair(own_team, put);
  if (TEAMS > 1) __syncthreads();
  if (own_team) return;
  EACH (other, TEAMS - 1) each_pair(1 + other, add);
  each_pair(0, put);
}

// Each block of a cluster finishes `share` rows of the tile, and the last what is left.
__forceinline__ u32 rows_of(u32 rank, u32 share) { return min(share, TILE_M - rank * share); }

#if SPLITS
__forceinline__ void expect_sums(u32 shared, u32 share) {
  if (!threadIdx.x) {
    barrier_init(shared + BARRIER_AT, 1);
    barrier_expect(shared + BARRIER_AT, (gridDim.y - 1) * rows_of(blockIdx.y, share) * ROW_BYTES);
    publish_barriers();
  }
  cluster_arrive();
}

// Each block gets its rows from the others, as [block, row, column].
__forceinline__ void exchange_sums(u32 shared, u32 share) {
  publish_shared();
  cluster_wait();
  __syncthreads();
  if (threadIdx.x < gridDim.y && threadIdx.x != blockIdx.y) {
    const u32 other = in_block(shared, threadIdx.x);
    send_bytes(other + INBOX_AT + blockIdx.y * share * ROW_BYTES,
               shared + threadIdx.x * share * ROW_BYTES, rows_of(threadIdx.x, share) * ROW_BYTES,
               other + BARRIER_AT);
  }
  barrier_wait(shared + BARRIER_AT, 0);
  cluster_arrive();
}

// A block's sums must stay until the others have them.
__forceinline__ void leave_cluster() { cluster_wait(); }
#else
__forceinline__ void expect_sums(u32, u32) {}
__forceinline__ void exchange_sums(u32, u32) {}
__forceinline__ void leave_cluster() {}
#endif

// The weights of the next convolution then wait in L2. With many blocks it would not matter.
__forceinline__ void prefetch_next_weights(const Args &a) {
#if HOPPER
  const u32 blocks = gridDim.x * gridDim.y, share = (NEXT_BYTES / blocks + 128) / 128 * 128;
  const u32 first = (blockIdx.y * gridDim.x + blockIdx.x) * share;
  if (blocks <= 512 && first < NEXT_BYTES)
    prefetch_to_l2(NEXT_WEIGHTS + first, min(share, NEXT_BYTES - first));
#endif
}

__noinline__ float mended(const Args &a, Index row, Index filter) {
  return plain_product(a, row, filter, [&](Index at) { return widen(INPUT[at]); });
}

constexpr int ACROSS = TILE_N / LANES, DOWN = TEAMS * THREADS / ACROSS;
constexpr int ROUNDS = (TILE_M + DOWN - 1) / DOWN;

// Finishes `rows` rows from `top`. Several go through the epilogue before any is stored, and
// without branches, so that its loads are in flight together.
template <int BATCH>
__forceinline__ void finish(const Args &a, const Total *shared, int blocks, int share, Index top,
                            int rows, Index column) {
  W zeros[LANES] = {};
#if HAS_ZEROS
  read_zeros(a, column / LANES, zeros);
#endif
#pragma unroll 1
  for (int first = threadIdx.x / ACROSS; first < rows; first += BATCH * DOWN) {
    Total totals[BATCH][LANES] = {};
#pragma unroll 2
    for (int block = 0; block < blocks; block++)
      EACH (i, BATCH) {
        const int row = min(first + i * DOWN, rows - 1);
        const int place = SPLITS && block != blockIdx.y ? INBOX_AT / sizeof(float) : 0;
        const Total *from = shared + place + (block * share + row) * SUM_STRIDE;
        const auto sum = load<LANES>(from, threadIdx.x % ACROSS);
        EACH (lane, LANES) totals[i][lane] += sum.lanes[lane];
        EACH (lane, HAS_ZEROS * LANES) totals[i][lane] -= widen(zeros[lane]) * from[TILE_N];
      }
    if constexpr (same_type<T, float>) {
      float all = 0;
      EACH (i, BATCH)
        EACH (lane, LANES) all += totals[i][lane] = plain_sum(totals[i][lane], PAIR_UNIT);
      if (all != all)
        EACH (i, BATCH)
          EACH (lane, LANES)
            if (totals[i][lane] != totals[i][lane])
              totals[i][lane] = mended(a, top + min(first + i * DOWN, rows - 1), column + lane);
    }
    decltype(write_value(a, 0, 0, totals[0])) results[BATCH];
    EACH (i, BATCH)
      results[i] = write_value(a, top + min(first + i * DOWN, rows - 1), column / LANES, totals[i]);
    EACH (i, BATCH)
      if (first + i * DOWN < rows)
        write_store(a, top + first + i * DOWN, column / LANES, results[i]);
  }
}

extern "C" __global__ void __launch_bounds__(TEAMS *THREADS, RESIDENT)
    conv(const __grid_constant__ Args a) {
  extern __shared__ __align__(1024) Total shared[];
  constexpr Index TILES_ACROSS = (OUTPUTS + TILE_N - 1) / TILE_N;
  const u32 base = shared_address(shared), stages = base + team() * TEAM_BYTES, row = member() / 8;
  const u32 blocks = SPLITS ? gridDim.y : 1, rank = SPLITS ? blockIdx.y : 0;
  const Index group = blockIdx.x / TILES_ACROSS % GROUPS, end = (group + 1) * OUTPUTS;
  const Index top = Index(blockIdx.x) / (TILES_ACROSS * GROUPS) * TILE_M;
  const Index edge = group * OUTPUTS + blockIdx.x % TILES_ACROSS * TILE_N;
  const Index column = edge + threadIdx.x % ACROSS * LANES;
  const u32 share = (TILE_M + blocks - 1) / blocks;
  const Index own_top = top + rank * share;
  const bool finishes = threadIdx.x < ACROSS * DOWN && column < end && own_top < ROWS;

  const Index part = rank * TEAMS + team(), first = SLABS * part / (blocks * TEAMS);
  Fetcher fetcher = {stages + own_chunk(), first, SLABS * (part + 1) / (blocks * TEAMS) - first,
                     edge + row, end - 1};
  if (!CONSTANT_WEIGHTS) await_inputs();
  EACH (s, STAGES) {
    if (s < fetcher.steps && s < EARLY_STAGES) fetcher.weights(a, s, s * STAGE_BYTES);
    if (s == SPLIT_AHEAD - 1) commit_copies();
  }
  if (finishes) PREFETCH_BIASES(column);
  EACH (i, OWN_ROWS) {
    fetcher.windows[i] = window_of(a, min(top + row + i * ROWS_AT_ONCE, ROWS - 1), group);
    compute_now(fetcher.windows[i].offset);
  }
  Reach reaches[STAGES];
  EACH (s, STAGES) {
    reaches[s] = fetcher.reach_of(a, s);
    if (TAPS > 1) compute_now(reaches[s].offset), compute_now(reaches[s].inside);
  }
  if (blocks > 1) expect_sums(base, share);
  if (CONSTANT_WEIGHTS) await_inputs();
  if constexpr (sizeof(T) == 1) fetcher.filler = filler_word<T>(a);

  Multiplier multiplier = {stages};
  EACH (s, STAGES) {
    if (s < fetcher.steps && s >= EARLY_STAGES) fetcher.weights(a, s, s * STAGE_BYTES);
    if (s < fetcher.steps) fetcher.inputs(a, reaches[s], s * STAGE_BYTES);
    commit_copies();
    if (s == SPLIT_AHEAD - 1) await_copies<SPLIT_AHEAD>(), multiplier.anticipate(fetcher.steps);
  }
  if (!threadIdx.x) prefetch_next_weights(a);
  WindowSums windows = {};
  multiply(a, multiplier, windows, fetcher);
  store_sums(multiplier.sums, windows, shared);
  blocks > 1 ? exchange_sums(base, share) : __syncthreads();
  constexpr int MOST = SPLITS ? (ROUNDS + 1) / 2 : ROUNDS;
  if (finishes)
    finish<(MOST < MOST_BATCH ? MOST : MOST_BATCH)>(
        a, shared, blocks, share, own_top, min(Index(rows_of(rank, share)), ROWS - own_top),
        column);
  if (blocks > 1) leave_cluster();
}
