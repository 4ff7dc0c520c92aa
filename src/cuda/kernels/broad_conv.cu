// A float32 convolution of many positions, on Hopper. Blocks stay, and take jobs in turn.
//
// The lines of the result are laid end to end, PITCH places apart, and cut into tiles. One
// warpgroup reads the inputs under a tile in any layout, a slab of channels at a time, and leaves
// their two parts in a ring of stages. Taps along a line share a stage, as each sees it SHIFT
// places further on; with a stride they fall into PHASES such sets. One thread fills a ring of
// weights. Two warpgroups multiply, each by 64 filters, which it holds in registers.
#include "conv_windows.cuh"
#include "hopper.cuh"
#include "ring.cuh"

constexpr int FILTERS = 64, SLAB = 32, CHUNKS = SLAB / 4, PRODUCTS = SLAB / 8;
constexpr int OUTPUT_PLACES = PLACES - HALO;
// The two warpgroups take neighbouring filters on one tile, or the same on two TILES.
constexpr int JOB_FILTERS = 2 * FILTERS / TILES;
// A round is one slab under one line of taps.
constexpr u32 SLABS = (INPUTS + SLAB - 1) / SLAB, ROUNDS = TAPS_Z * TAPS_Y * SLABS;

struct Parameters {
  TensorMap weight;
  Args a;
};

// A place in a ring of COUNT slots from byte AT of shared memory, with their barriers behind them.
template <int AT, int COUNT, int BYTES>
struct Ring : RingPlace<COUNT, AT + COUNT * BYTES> {
  static constexpr int END = AT + COUNT * BYTES + 1024;

  __forceinline__ u32 data() const { return this->base + AT + this->slot * BYTES; }
  __forceinline__ void prepare(u32 fillers, u32 readers) const {
    if (this->slot < COUNT)
      barrier_init(this->full(), fillers), barrier_init(this->empty(), readers);
  }
  __forceinline__ void await_room() const { barrier_wait(this->empty(), this->lap + 1); }
};

// A stage is two swizzled tiles, of the two parts, with a row for each place. PAIRED parts share a
// tile. Behind it each tap has a byte for the unit of each place, in the order of the threads'
// sums.
constexpr int PART_BYTES = PLACES * SWIZZLE_BYTES, STAGE_TAPS = (TAPS_X + PHASES - 1) / PHASES;
constexpr int SECOND_BYTES = PAIRED ? (STAGE_TAPS + 7) / 8 * 1024 : EXACT ? PART_BYTES : 0;
using Stages = Ring<0, PAIRED ? 6 : 4, PART_BYTES + SECOND_BYTES>;
using Weights = Ring<Stages::END, 3 * TILES, JOB_FILTERS * SWIZZLE_BYTES>;
// Behind them each warp has room for half the sums of the longest tile.
constexpr int HALF = 64, SUM_STRIDE = TURNS_RESULT ? 72 : 20;
constexpr int SUM_BYTES = (TURNS_RESULT ? 16 : HALF) * SUM_STRIDE * 4;
static_assert(Weights::END + 8 * SUM_BYTES <= SHARED_BYTES);

// One warpgroup's part of a job.
struct Job {
  Index group, filter, place;

  __forceinline__ Job(Index number, u32 side) {
    constexpr Index ACROSS = (OUTPUTS + JOB_FILTERS - 1) / JOB_FILTERS;
    group = number / ACROSS % GROUPS;
    filter = number % ACROSS * JOB_FILTERS + side / TILES * FILTERS;
    place = (number / (ACROSS * GROUPS) * TILES + side % TILES) * OUTPUT_PLACES;
  }
};

// The taps of a line go by phase: p, p + PHASES, and so on. The first phases may have one more.
__forceinline__ u32 tap_of(u32 i) {
  constexpr u32 MOST = STAGE_TAPS, LONG = TAPS_X - (MOST - 1) * PHASES;
  if constexpr (LONG < PHASES)
    if (const u32 rest = i - LONG * MOST; i >= LONG * MOST)
      return rest % (MOST - 1) * PHASES + LONG + rest / (MOST - 1);
  return i % MOST * PHASES + i / MOST;
}

// IS_BRIEF stacks both small products in one of bfloat16, whose pairs take the place of the low
// parts: (x, low x) meets (low w, high w). Each product is then within 2^-17, and mostly 2^-20.
template <bool IS_WEIGHT, int COUNT>
__forceinline__ void split(Fragment<COUNT> &parts, int i, u32 bits) {
  parts.template take<float, EXACT>(i, bits);
  if constexpr (IS_BRIEF)
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;"
        : "=r"(parts.low[i])
        : "f"(__uint_as_float(IS_WEIGHT ? parts.low[i] : bits)),
          "f"(__uint_as_float(IS_WEIGHT ? parts.high[i] : parts.low[i])));
}

// ---- Inputs

// This many threads read one place, so that a warp's loads run along memory.
constexpr int SHARERS = TURNS_INPUT ? 1 : 4, OWN_CHUNKS = CHUNKS / SHARERS;

struct Source {
  Index image, z, y, x;  // of the first tap. Coordinates in the padding wrap around.
};

__forceinline__ u32 own_place(int i) {
  const u32 place = (threadIdx.x % 128 + i * 128) / SHARERS;
  // Places that store together lie four apart, which the swizzle puts in other banks.
  return SHARERS > 1 ? place / 8 * 8 + place % 2 * 4 + place / 2 % 4 : place;
}

__forceinline__ Source source_of(const Args &a, Index place) {
  const Index line = min(place / PITCH, LINES - 1), plane = line / OUT_Y;
  return {plane / OUT_Z, plane % OUT_Z * STRIDE_Z - BEFORE_Z, line % OUT_Y * STRIDE_Y - BEFORE_Y,
          place % PITCH * STRIDE_X - BEFORE_X};
}

using Held = float[SHARERS][OWN_CHUNKS][4];

__forceinline__ void read_stage(const Args &a, Held &held, const Source (&sources)[SHARERS],
                                Index group, u32 round, u32 phase) {
  const u32 tap = round / SLABS, first = round % SLABS * CHUNKS + threadIdx.x % SHARERS;
  EACH (i, SHARERS) {
    const Index z = sources[i].z + (TAPS_Z > 1 ? tap / TAPS_Y * DILATION_Z : 0),
                y = sources[i].y + tap % TAPS_Y * DILATION_Y, x = sources[i].x + phase * DILATION_X;
    const bool inside = (!PADDED_Z || z < IN_Z) && (!PADDED_Y || y < IN_Y) && x < IN_X &&
                        (PLACES == 128 || own_place(i) < PLACES);
    EACH (j, OWN_CHUNKS) {
      const u32 chunk = first + j * SHARERS;
      EACH (e, 4) held[i][j][e] = 0;
      if (inside && (INPUTS % SLAB == 0 || chunk < INPUTS / 4))
        read(a, sources[i].image, z, y, x, group * (INPUTS / 4) + chunk, held[i][j]);
    }
  }
}

// The thread's j-th chunk of a place.
__forceinline__ void store_chunk(u32 tile, u32 place, int j, const u32 (&words)[4]) {
  const u32 chunk = threadIdx.x % SHARERS + j * SHARERS;
  if (PLACES == 128 || place < PLACES)
    *(uint4 *)__cvta_shared_to_generic(tile + swizzled(place, chunk)) = {words[0], words[1],
                                                                         words[2], words[3]};
}

__forceinline__ void fill_split(u32 stage, u32 place, const float (&chunks)[OWN_CHUNKS][4]) {
  EACH (j, OWN_CHUNKS) {
    Fragment<4> parts;
    EACH (e, 4) split<false>(parts, e, __float_as_uint(chunks[j][e]));
    store_chunk(stage, place, j, parts.high);
    if (EXACT) store_chunk(stage + PART_BYTES, place, j, parts.low);
  }
}

__forceinline__ void fill_paired(u32 stage, u32 place, const float (&chunks)[OWN_CHUNKS][4]) {
  float largest = 0;
  EACH (i, OWN_CHUNKS * 4) largest = fmaxf(largest, fabsf(chunks[i / 4][i % 4]));
  EACH (i, SHARERS / 2) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1 + i));
  const SlabScale scale(__float_as_uint(largest));
  EACH (j, OWN_CHUNKS / 2) {
    u32 high[4], low[4];
    EACH (e, 4) scale.split(high[e], low[e], chunks[j][e], chunks[OWN_CHUNKS / 2 + j][e]);
    store_chunk(stage, place, j, high), store_chunk(stage, place, OWN_CHUNKS / 2 + j, low);
  }
  u8 *units = (u8 *)__cvta_shared_to_generic(stage + PART_BYTES);
  EACH (i, (STAGE_TAPS + SHARERS - 1) / SHARERS) {
    const u32 tap = threadIdx.x % SHARERS + i * SHARERS, column = (place - tap * SHIFT) % 128;
    if (tap < STAGE_TAPS)
      units[tap * 128 + column / 2 % 4 * 32 + column / 8 * 2 + column % 2] = scale.unit() >> 24;
  }
}

__forceinline__ void fill_stage(const Stages &ring, const Held &held) {
  ring.await_room();
  EACH (i, SHARERS) (PAIRED ? fill_paired : fill_split)(ring.data(), own_place(i), held[i]);
  publish_shared();
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier_arrive(ring.full());
}

__forceinline__ void feed_inputs(const Args &a, u32 base) {
  Stages ring = {base};
  await_inputs();
#pragma unroll 1
  for (Index number = blockIdx.x; number < JOBS; number += gridDim.x) {
    Source sources[TILES][SHARERS];
    EACH (side, TILES)
      EACH (i, SHARERS) sources[side][i] = source_of(a, Job(number, side).place + own_place(i));
#pragma unroll 1
    for (u32 stage = 0; stage < ROUNDS * PHASES; stage++) {
      EACH (side, TILES) {
        Held held;
        read_stage(a, held, sources[side], Job(number, 0).group, stage / PHASES, stage % PHASES);
        fill_stage(ring, held);
        ring.advance(1);
      }
    }
  }
}

// ---- Weights

// Past the last channel lie other weights, which meet zeros.
__forceinline__ void feed_weights(const Parameters &p, u32 base) {
  const Args &a = p.a;
  Weights ring = {base};
  if (!CONSTANT_WEIGHTS) await_inputs();
  if (!is_elected()) return;
#pragma unroll 1
  for (Index number = blockIdx.x; number < JOBS; number += gridDim.x) {
    const Job job(number, 0);
#pragma unroll 1
    for (u32 step = 0; step < ROUNDS * TAPS_X; step++, ring.advance(1)) {
      const u32 round = step / TAPS_X, tap = round / SLABS * TAPS_X + tap_of(step % TAPS_X);
      ring.await_room();
      barrier_expect(ring.full(), JOB_FILTERS * SWIZZLE_BYTES);
      copy_box(ring.data(), p.weight, tap * INPUTS + round % SLABS * SLAB,
               job.group * OUTPUTS + job.filter, ring.full());
    }
  }
}

// ---- Products

using Sums = float[PLACES / 2];

// The warp's 16 filters, from byte 32 * k of their depth.
__forceinline__ void load_filters(u32 (&out)[4], const Weights &ring, int k) {
  const u32 lane = threadIdx.x % 32, row = threadIdx.x / 32 % (JOB_FILTERS / 16) * 16 + lane % 16;
  load_matrices(out, ring.data() + swizzled(row, 2 * k + lane / 16));
}

// The swizzle goes by the bits of an address, so a tile may begin at any row of a stage. The last
// HALO columns then come out as garbage.
__forceinline__ u32 places_of(const Stages &ring, u32 tap) {
  return __shfl_sync(~0u, ring.data(), 0) + tap * SHIFT * SWIZZLE_BYTES;
}

// Warpgroups that share their inputs take turns to start their products.
struct Turns {
  static constexpr bool IS_USED = PAIRED && TILES == 1;
  u32 group;

  __forceinline__ void await() const {
    if (IS_USED) sync_threads(1 + group, 256);
  }
  __forceinline__ void pass() const {
    if (IS_USED) signal_threads(2 - group, 256);
  }
};

// One slab under one tap. Tensor cores round their sums towards zero. So each step starts from
// nothing, takes its small terms first, and is added up outside.
struct SplitStep {
  Fragment<4> parts[PRODUCTS];

  __forceinline__ void take_weights(const Weights &ring) {
    EACH (k, PRODUCTS) {
      u32 bits[4];
      load_filters(bits, ring, k);
      EACH (i, 4) split<true>(parts[k], i, bits[i]);
    }
    EACH (k, PRODUCTS) pin(parts[k].high);
    EACH (k, EXACT ? PRODUCTS : 0) pin(parts[k].low);
  }

  __forceinline__ void multiply(Sums &partial, const Stages &ring, u32 tap, Turns) const {
    const u64 first = tile_descriptor(places_of(ring, tap), 0);
    wgmma_begin();
    EACH (k, EXACT ? PRODUCTS : 0) {
      const u64 high = first + 2 * k, low = high + PART_BYTES / 16;
      if (IS_BRIEF) wgmma<bf16>(partial, parts[k].low, low, k > 0);
      if (IS_BRIEF) continue;
      wgmma<float>(partial, parts[k].low, high, k > 0);
      wgmma<float>(partial, parts[k].high, low);
    }
    EACH (k, PRODUCTS) wgmma<float>(partial, parts[k].high, first + 2 * k, EXACT || k > 0);
    wgmma_commit();
  }

  __forceinline__ float unit(int) const { return 1; }
};

struct PairedStep {
  PairedRows filters;
  Lanes<u32, 4> units[2];

  __forceinline__ void take_weights(const Weights &ring) {
    filters.take_paired([&](u32(&out)[4], int k) { load_filters(out, ring, k); });
  }

  __forceinline__ void multiply(Sums &partial, const Stages &ring, u32 tap, Turns turns) {
    const u32 places = places_of(ring, tap);
    turns.await();
    filters.multiply(partial, places);
    turns.pass();
    const u32 *bytes = (u32 *)__cvta_shared_to_generic(ring.data() + PART_BYTES + tap * 128);
    EACH (i, 2) units[i] = load<4>(bytes, threadIdx.x % 4 * 2 + i), pin(units[i].lanes);
  }

  // Of a sum.
  __forceinline__ float unit(int i) const {
    const int byte = i / 4 * 2 + i % 2;
    return __uint_as_float(
        __byte_perm(units[byte / 16].lanes[byte / 4 % 4], 0, byte % 4 << 12 | 0x444));
  }
};

__forceinline__ void sum_job(Sums &sums, Stages &stages, Weights &weights, Turns turns) {
  const bool is_first_lane = threadIdx.x % 32 == 0;
  Sums partial = {};
#pragma unroll 1
  for (u32 round = 0; round < ROUNDS; round++) {
#pragma unroll(TAPS_X <= 5 ? TAPS_X : 1)
    for (u32 i = 0; i < TAPS_X; i++) {
      const u32 tap = tap_of(i);
#if PAIRED
      PairedStep step;
#else
      SplitStep step;
#endif
      barrier_wait(weights.full(), weights.lap);
      step.take_weights(weights);
      if (tap < PHASES) barrier_wait(stages.full(), stages.lap);
      step.multiply(partial, stages, tap / PHASES, turns);
      if (is_first_lane) barrier_arrive(weights.empty());
      weights.advance(1);
      wgmma_wait<0>();
      pin(partial);
      if (tap + PHASES >= TAPS_X) {
        if (is_first_lane) barrier_arrive(stages.empty());
        stages.advance(TILES);
      }
      EACH (e, PLACES / 2) sums[e] = fmaf(partial[e], step.unit(e), sums[e]);
    }
  }
}

// ---- Results

__forceinline__ u32 sum_index(u32 filter, u32 place) {
  return TURNS_RESULT ? filter * SUM_STRIDE + place : place * SUM_STRIDE + filter;
}

// The output position of a tile's place, or ROWS for none.
__forceinline__ Index row_of(const Args &a, const Job &job, u32 place) {
  const Index line = (job.place + place) / PITCH, x = (job.place + place) % PITCH;
  return place < OUTPUT_PLACES && x < OUT_X && line < LINES ? line * OUT_X + x : ROWS;
}

__forceinline__ void mend(const Args &a, const Job &job, float *sums, u32 first, Index filter) {
#pragma unroll 1
  for (u32 i = threadIdx.x % 32; i < 16 * HALF; i += 32) {
    float &sum = sums[sum_index(i / HALF, i % HALF)];
    const Index row = row_of(a, job, first + i % HALF), own = filter + i / HALF;
    if (sum == sum || row == ROWS || own >= OUTPUTS) continue;
    sum = plain_product(a, row, job.group * OUTPUTS + own, [&](Index at) {
      float x[1];
      read_element(a, at, x);
      return x[0];
    });
  }
  __syncwarp();
}

// Several groups go through the epilogue before any is stored, so that its loads overlap.
__forceinline__ void write_half(const Args &a, const Job &job, const float *sums, u32 first,
                                Index filter) {
  constexpr int ACROSS = TURNS_RESULT ? 1 : 16 / LANES, DOWN = 32 / ACROSS;
  constexpr int OWN_FILTERS = 16 / LANES / ACROSS, COUNT = OWN_FILTERS * ((HALF + DOWN - 1) / DOWN);
  constexpr int AT_ONCE = TURNS_RESULT ? 8 : HALF / 8;
  const u32 lane = threadIdx.x % 32;
#pragma unroll 1
  for (u32 done = 0; done < COUNT / AT_ONCE; done++) {
    Index rows[AT_ONCE], columns[AT_ONCE];
    decltype(write_value(a, 0, 0, Lanes<float, LANES>().lanes)) results[AT_ONCE];
    EACH (i, AT_ONCE) {
      const u32 n = done * AT_ONCE + i, own = (n % OWN_FILTERS + lane % ACROSS) * LANES;
      const u32 place = (TURNS_RESULT ? done * AT_ONCE / OWN_FILTERS : n) * DOWN + lane / ACROSS;
      rows[i] = place < HALF ? row_of(a, job, first + place) : ROWS, columns[i] = filter + own;
      const auto sum = load<LANES>(sums + sum_index(own, min(place, HALF - 1)), 0);
      results[i] =
          write_value(a, min(rows[i], ROWS - 1),
                      (job.group * OUTPUTS + min(columns[i], OUTPUTS - 1)) / LANES, sum.lanes);
    }
    EACH (i, AT_ONCE)
      if (rows[i] < ROWS && (OUTPUTS % JOB_FILTERS == 0 || columns[i] < OUTPUTS))
        write_store(a, rows[i], (job.group * OUTPUTS + columns[i]) / LANES, results[i]);
  }
}

__forceinline__ void finish(const Args &a, const Job &job, const Sums &sums, float *room) {
  const u32 lane = threadIdx.x % 32;
  const Index filter = job.filter + threadIdx.x / 32 % 4 * 16;
#pragma unroll 1
  for (u32 half = 0; half < 2; half++) {
    float all = 0;
    EACH (i, HALF / 2) {
      const float sum = plain_sum(half ? sums[(HALF / 2 + i) % (PLACES / 2)] : sums[i], PAIR_UNIT);
      room[sum_index(i / 2 % 2 * 8 + lane / 4, i / 4 * 8 + lane % 4 * 2 + i % 2)] = sum;
      if (half * HALF + i / 4 * 8 + lane % 4 * 2 + i % 2 < OUTPUT_PLACES) all += sum;
    }
    __syncwarp();
    if (__any_sync(~0u, all != all)) mend(a, job, room, half * HALF, filter);
    write_half(a, job, room, half * HALF, filter);
    __syncwarp();
  }
}

__forceinline__ void compute(const Args &a, char *shared, u32 warp) {
  Stages stages = {shared_address(shared), warp / 4 % TILES};
  Weights weights = {shared_address(shared)};
  const Turns turns = {warp / 4};
  await_inputs();
  if (turns.group) turns.pass();
#pragma unroll 1
  for (Index number = blockIdx.x; number < JOBS; number += gridDim.x) {
    Sums sums = {};
    sum_job(sums, stages, weights, turns);
    finish(a, Job(number, warp / 4), sums, (float *)(shared + Weights::END + warp * SUM_BYTES));
  }
  if (!turns.group) turns.await();
}

extern "C" __global__ void __launch_bounds__(512, 1)
    broad_conv(const __grid_constant__ Parameters p) {
  extern __shared__ __align__(1024) char shared[];
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), base = shared_address(shared);
  if (warp == 0) Stages{base, threadIdx.x}.prepare(4, 8 / TILES);
  if (warp == 1) Weights{base, threadIdx.x % 32}.prepare(1, 8);
  publish_shared();
  __syncthreads();
  if (warp < 8) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 192;");
    compute(p.a, shared, warp);
  } else if (warp < 12) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 104;");
    feed_inputs(p.a, base);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (warp == 12) feed_weights(p, base);
  }
}
