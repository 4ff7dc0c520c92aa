// Many rows times packed weights, or times those of each row's expert, on Hopper. Weights are the
// left operand, which two warpgroups decode in registers. One warp feeds the ring, and the rest run
// the epilogue of the tile before. A block works through many tiles, unless the BLOCKS blocks of a
// cluster split the depth of one. With two SHARERS, neighbours each fetch half of their common
// input.
#include "epilogue.cuh"
#include "packed_ring.cuh"
#include "strips.cuh"

constexpr int MULTIPLIERS = 256, WRITERS = THREADS - MULTIPLIERS - 32;
constexpr int SUMS_READY = 1, SUMS_TAKEN = 2, STAGES_READ = 3;  // names of barriers
constexpr int BOUNDS_AT = 512;                                  // behind the ring's barriers
// With fewer registers, the assembler lets no two of the widest products overlap.
constexpr bool MOVES_REGISTERS = TILE_M > 208 && BITS < 16;

// Sums wait for the epilogue as Staged [TILE_M, SUM_STRIDE]: as T behind the ring, or if they are
// still to be added up, as floats in it.
constexpr int SUM_STRIDE = TILE_N + 16 / sizeof(Staged);
constexpr int STAGED_AT = HEAD_BYTES + (BLOCKS > 1 ? 0 : STAGES * STAGE_BYTES);
using Sums = float[TILE_M / 2];

struct Parameters {
  TensorMap input, weights[2];
  Args a;
};

constexpr u32 ACROSS = ((N - 1) / (SHARERS * COLUMNS) + 1) * SHARERS, ALL_STEPS = K / STAGE_K;

struct Tile : Strip {
  u32 edge, first_weight;

  // Tiles run down a band of strips before they move across, so that the input stays in L2.
  __forceinline__ Tile(const Args &a, const Strips &strips, u32 tile) {
    constexpr u32 BAND = 1024 / TILE_M;
    const u32 band = tile / (BAND * ACROSS) * BAND, place = tile % (BAND * ACROSS) / SHARERS;
    const u32 height = min(strips.count - band, BAND);
    Strip::operator=(strips.find(a, band + place % height));
    edge = (place / height * SHARERS + tile % SHARERS) * COLUMNS, first_weight = expert * N + edge;
  }
};

__forceinline__ u32 first_step(u32 rank) { return BLOCKS > 1 ? ALL_STEPS * rank / BLOCKS : 0; }
__forceinline__ u32 end_step(u32 rank) { return BLOCKS > 1 ? first_step(rank + 1) : ALL_STEPS; }

// ---- Feeding

__forceinline__ void fetch_weights(const Parameters &p, const Tile &tile, Ring ring, u32 step) {
  const Args &a = p.a;
  const u32 stage = ring.base + ring.offset();
  if (is_elected()) {
    barrier_expect(ring.full(), INPUT_BYTES + WEIGHT_BYTES);
    EACH (part, PARTS)
      copy_box(stage + weight_offset(0, part * COLUMNS, 0), p.weights[part], step * ROW_BYTES,
               tile.first_weight, ring.full());
  }
  EACH (part, PARTS) {
    if (BITS < 16) Scales::fetch(stage, part, part ? SCALES_1 : SCALES_0, tile.first_weight, step);
    if (ZERO_BITS) Zeros::fetch(stage, part, part ? ZEROS_1 : ZEROS_0, tile.first_weight, step);
  }
  if (BITS < 16) barrier_arrive_after_copies(ring.full());
}

__forceinline__ void fetch_input(const Parameters &p, const Tile &tile, Ring ring, u32 step) {
  if (!is_elected()) return;
  const u32 skipped = blockIdx.x % SHARERS * (TILE_M / SHARERS);
  EACH (panel, STAGE_K / 64)
    (SHARERS > 1 ? copy_box_to_pair : copy_box)(
        ring.base + ring.offset() + panel * PANEL_BYTES + skipped * SWIZZLE_BYTES, p.input,
        (step * STAGE_K + 64 * panel) * sizeof(T), tile.first_input + skipped, ring.full());
}

__forceinline__ void feed(const Parameters &p, const Strips &strips, Ring ring) {
  const Args &a = p.a;
  const u32 first = first_step(blockIdx.y), end = end_step(blockIdx.y);
  const u32 early = LOADS_EARLY ? min(end - first, STAGES) : 0;
#pragma unroll 1
  for (u32 i = 0; i < early; i++)
    fetch_weights(p, Tile(a, strips, blockIdx.x), {ring.base, i}, first + i);
  await_inputs();
#pragma unroll 1
  for (u32 number = blockIdx.x; number < strips.count * ACROSS; number += gridDim.x) {
    const Tile tile(a, strips, number);
#pragma unroll 1
    for (u32 step = first; step < end; step++, ring.advance()) {
      if (ring.lap) barrier_wait(ring.empty(), ring.lap - 1);
      fetch_input(p, tile, ring, step);
      if (ring.lap || ring.slot >= early) fetch_weights(p, tile, ring, step);
    }
  }
  if (is_elected())
    EACH (i, NEXT_COUNT) prefetch_share_to_l2(NEXT_ADDRESS(i), NEXT_BYTES(i));
  commit_copies();
  await_copies<0>();
}

// ---- Multiplying

__forceinline__ void release(u32 barrier) {
  if (threadIdx.x % 32 >= SHARERS) return;
  if (SHARERS > 1) barrier_arrive_in_cluster(in_block(barrier, threadIdx.x % 32));
  if (SHARERS == 1) barrier_arrive(barrier);
}

// While one run is multiplied, the next is decoded into the other set of registers. Weights that
// are not packed stay in shared memory.
__forceinline__ void multiply(Sums &sums, const Tile &tile, Ring &ring, const char *shared) {
  constexpr int PRODUCTS = RUN_K / 16;
  const u32 row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const u32 group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  u32 left[2][PRODUCTS][4] = {}, previous = 0;
  pin(sums);
#pragma unroll 1
  for (u32 step = first_step(blockIdx.y); step < end_step(blockIdx.y); step++, ring.advance()) {
    const char *stage = shared + ring.offset();
    const u32 input = __shfl_sync(~0u, ring.base + ring.offset(), 0);  // in a uniform register
    barrier_wait(ring.full(), ring.lap);
    if constexpr (BITS == 16) {
      wgmma_begin();
      EACH (k, 4)
        wgmma<T>(sums, tile_descriptor(input + weight_offset(0, group * 64, 0), k),
                 tile_descriptor(input, k));
      wgmma_commit();
      wgmma_wait<1>();
      if (previous) release(previous);
    }
    WeightRow rows[2];
    EACH (half, 2) rows[half].read_blocks(stage, row + 8 * half, tile.first_weight, step);
    EACH (run, BITS < 16 ? STAGE_K / RUN_K : 0) {
      EACH (half, 2) rows[half].read_run(stage, row, 8 * half, run);
      wgmma_wait<1>();
      if (run == 1 && previous) release(previous);
      EACH (k, PRODUCTS) {
        pin(left[run % 2][k]);
        EACH (i, 4) left[run % 2][k][i] = rows[i % 2].pair(run, 2 * k + i / 2);
        pin(left[run % 2][k]);
      }
      wgmma_begin();
      EACH (k, PRODUCTS)
        wgmma<T>(
            sums, left[run % 2][k],
            tile_descriptor(input, (run * PRODUCTS + k) % 4) + run * RUN_K / 64 * PANEL_BYTES / 16);
      wgmma_commit();
    }
    previous = ring.empty();
  }
  wgmma_wait<0>();
  EACH (i, BITS < 16 ? 2 * PRODUCTS : 0) pin(left[i % 2][i / 2]);
  pin(sums);
  release(previous);
}

// Floats lie so that neighbouring threads read neighbouring 16 bytes of another block.
__forceinline__ u32 float_place(u32 column) {
  return LANES == 4 ? column : column / 4 % 2 * (TILE_N / 2 + 4) + column / 8 * 4 + column % 4;
}

__forceinline__ void put_down(float *staged, const Sums &sums) {
  const u32 lane = threadIdx.x % 32;
  staged += lane % 4 * 2 * SUM_STRIDE + float_place(threadIdx.x / 32 * 16 + lane / 4);
  EACH (i, TILE_M / 2)
    staged[(i / 4 * 8 + i % 2) * SUM_STRIDE + float_place(i / 2 % 2 * 8)] = sums[i];
}

__forceinline__ void put_down(T *staged, const Sums &sums) {
  const u32 lane = threadIdx.x % 32;
  staged += (lane / 16 * 8 + lane % 8) * SUM_STRIDE + threadIdx.x / 32 * 16 + lane / 8 % 2 * 8;
  EACH (j, TILE_M / 16) {
    u32 pairs[4];
    EACH (i, 4) pairs[i] = pack_pair<T>(sums[8 * j + 2 * i], sums[8 * j + 2 * i + 1]);
    store_transposed(shared_address(staged + 16 * j * SUM_STRIDE), pairs);
  }
}

// ---- Writing

__forceinline__ void add_staged(float (&sums)[LANES], const T *row, u32 column) {
  const auto read = load<LANES>(row + column, 0);
  EACH (e, LANES) sums[e] += widen(read.lanes[e]);
}

__forceinline__ void add_staged(float (&sums)[LANES], const float *row, u32 column) {
  EACH (block, BLOCKS)
    EACH (i, LANES / 4) {
      const float *own = row + float_place(column + 4 * i);
      const auto read = load<4>(block ? in_block(own, (blockIdx.y + block) % BLOCKS) : own, 0);
      EACH (e, 4) sums[4 * i + e] += read.lanes[e];
    }
}

// What LANES columns of one row come to. With LIMIT, gates and what they multiply take turns.
__forceinline__ void add_up(const Args &a, float (&results)[RESULTS], const Staged *row, u32 column,
                            const float (&bias)[LANES]) {
  float sums[2][LANES];
  EACH (part, PARTS) {
    EACH (e, LANES) sums[part][e] = bias[e];
    add_staged(sums[part], row, column + part * COLUMNS);
  }
  // Half precision needs no more than this.
  [[maybe_unused]] const auto op_sigmoid = [](float x) {
    x *= -1.442695f;
    asm("ex2.approx.ftz.f32 %0, %0;\nadd.f32 %0, %0, 1.0;\nrcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  };
  EACH (e, RESULTS) {
#if defined(LIMIT)
    const float gate = op_min(sums[0][2 * e], LIMIT);
    const float linear = op_max(op_min(sums[0][2 * e + 1], LIMIT), -LIMIT);
    results[e] = gate * op_sigmoid(ALPHA * gate) * (linear + BETA);
#elif defined(GATING)
    const float x = sums[0][e], y = sums[1][e];
    results[e] = GATING;
#else
    results[e] = sums[0][e];
#endif
  }
}

// By `threads` threads, of which this is number `thread`.
__forceinline__ void write_tile(const Args &a, const Tile &tile, const Staged *staged, u32 thread,
                                u32 threads) {
  constexpr int ROW_THREADS = COLUMNS / LANES, OWN_ROWS = (TILE_M + BLOCKS - 1) / BLOCKS;
  constexpr int TURNS = (OWN_ROWS - 1) / ((MULTIPLIERS + WRITERS) / ROW_THREADS) + 1;
  constexpr int BATCH = TURNS <= 6 ? TURNS : TURNS <= 12 ? (TURNS + 1) / 2 : 6;
  const u32 group = thread % ROW_THREADS, skipped = BLOCKS > 1 ? blockIdx.y * OWN_ROWS : 0;
  const u32 end = min(min(tile.end - tile.top, TILE_M), skipped + OWN_ROWS);
  const bool exists = tile.edge + group * LANES < N;
  const Columns columns = Columns::read(a, tile.first_weight / LANES + group, exists);
  Rows<OWN_ROWS, BATCH> rows = {tile.top, tile.edge / LANES + group, skipped + thread / ROW_THREADS,
                                threads / ROW_THREADS, exists ? end : 0};
  __syncwarp();
  if (BLOCKS > 1) cluster_sync();
  if (BLOCKS == 1) sync_threads(SUMS_READY, MULTIPLIERS + WRITERS);
  const auto add_batch = [&](const u32(&batch)[BATCH], float(&sums)[BATCH][RESULTS]) {
    EACH (i, BATCH)
      add_up(a, sums[i], staged + batch[i] * SUM_STRIDE, group * LANES, columns.bias.lanes);
  };
  rows.finish<false>(a, columns, nullptr, add_batch, nullptr);
}

// All but the feeding warp. The multipliers help to write the last tile.
template <bool MULTIPLIES>
__forceinline__ void work(const Args &a, const Strips &strips, Ring ring, char *shared) {
  Staged *staged = (Staged *)(shared + STAGED_AT);
  await_inputs();
#pragma unroll 1
  for (u32 number = blockIdx.x; number < strips.count * ACROSS; number += gridDim.x) {
    const Tile tile(a, strips, number);
    const bool is_last = number + gridDim.x >= strips.count * ACROSS;
    if (MULTIPLIES) {
      Sums sums = {};
      multiply(sums, tile, ring, shared);
      if (BLOCKS > 1) sync_threads(STAGES_READ, MULTIPLIERS);
      if (number != blockIdx.x) sync_threads(SUMS_TAKEN, MULTIPLIERS + WRITERS);
      put_down(staged, sums);
      if (!is_last) {
        signal_threads(SUMS_READY, MULTIPLIERS + WRITERS);
        continue;
      }
    }
    const u32 first = is_last ? 0 : MULTIPLIERS;
    write_tile(a, tile, staged, threadIdx.x - first, MULTIPLIERS + WRITERS - first);
    __syncwarp();
    if (is_last) break;
    signal_threads(SUMS_TAKEN, MULTIPLIERS + WRITERS);
  }
  if (BLOCKS * SHARERS > 1) cluster_meet();  // until the others are done with this block's memory
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    packed_hopper(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) char shared[];
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const Ring ring = {shared_address(shared)};
  if (warp == 8 && is_elected()) {
    prefetch_map(p.input);
    EACH (part, PARTS) prefetch_map(p.weights[part]);
  }
  if (warp < 8 && is_elected()) {
    for (Ring each = {ring.base, warp}; each.slot < STAGES; each.slot += 8)
      barrier_init(each.full(), BITS < 16 ? 33 : 1),
          barrier_init(each.empty(), SHARERS * MULTIPLIERS / 32);
    publish_shared();
    if (SHARERS > 1) publish_barriers();
  }
  __syncthreads();
  if (SHARERS > 1) cluster_meet();
  if (EXPERTS) await_inputs();
  const Strips strips(p.a, (u32 *)(shared + BOUNDS_AT));
  if (warp < MULTIPLIERS / 32) {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 192;");
    work<true>(p.a, strips, ring, shared);
  } else {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 120;");
    if (warp == THREADS / 32 - 1) {
      feed(p, strips, ring);
      __syncwarp();
      if (BLOCKS > 1) cluster_sync();
      if (BLOCKS * SHARERS > 1) cluster_meet();
    } else {
      work<false>(p.a, strips, ring, shared);
    }
  }
}
