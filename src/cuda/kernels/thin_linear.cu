// Up to 16 rows times a weight, on tensor cores: the weight is the left operand, and each input row
// a column. A float32 row is three columns of bfloat16, which add up to it exactly.
//
// A block takes TILES tiles of the weight's rows, and SPLIT warps share the depth of each. The
// input waits in shared memory, normalised, one slab of the depth at a time.
constexpr int THREADS = 32 * WARPS, PLANES = sizeof(T) == 4 ? 3 : 1, COLUMNS = PLANES * ROWS;
#include "thin_outputs.cuh"
#include "thin_products.cuh"

constexpr int ROUNDS = (STEPS + SPLIT - 1) / SPLIT, SLAB_FIELDS = SLAB_STEPS * STEP_FIELDS;
constexpr bool IS_ONE_SLAB = SLAB_STEPS >= STEPS;
constexpr int GROUP = WORD_FIELDS < 8 ? 8 : WORD_FIELDS, ROW_THREADS = THREADS / ROWS;
constexpr int SLAB_TURNS = (SLAB_FIELDS / GROUP + ROW_THREADS - 1) / ROW_THREADS;
constexpr int BATCH = SLAB_TURNS < 32 / GROUP ? SLAB_TURNS : 32 / GROUP;
constexpr int SUM_STRIDE = 20;

// The groups of one input row that a thread has in flight together.
struct Batch {
  float values[BATCH][GROUP];

  static __forceinline__ u32 field(int turn) {
    return (threadIdx.x % ROW_THREADS + turn * ROW_THREADS) * GROUP;
  }

  // Zeros from K on.
  template <class Read>
  __forceinline__ void fill(u32 from, int turn, Read read) {
    EACH (i, BATCH)
      EACH (part, GROUP / LANES) {
        const u32 at = from + field(turn + i) + part * LANES;
        float lanes[LANES];
        read(min(at, u32(K - LANES)) / LANES, lanes);
        EACH (e, LANES) values[i][part * LANES + e] = at < K ? lanes[e] : 0;
      }
  }

  __forceinline__ float squares() const {
    float sum = 0;
    EACH (i, BATCH)
      EACH (e, GROUP) sum += values[i][e] * values[i][e];
    return sum;
  }

  // In the order in which `field_pair` takes the weights.
  __forceinline__ void put(H *row, int turn) {
    EACH (plane, PLANES)
      EACH (i, BATCH) {
        Lanes<H, GROUP> ordered;
        EACH (e, GROUP) {
          float &x = values[i][e / WORD_FIELDS * WORD_FIELDS + e % WORD_FIELDS / 2 +
                               e % 2 * (WORD_FIELDS / 2)];
          ordered.lanes[e] = PLANES > 1 ? H{u16(__float_as_uint(x) >> 16)} : convert<H>(x);
          x = fabsf(x) == INFINITY ? 0 : x - widen(ordered.lanes[e]);
        }
        if (field(turn + i) < SLAB_FIELDS)
          store(row + plane * ROWS * INPUT_STRIDE + field(turn + i), 0, ordered);
      }
  }
};

// A thread's part in bringing the input to shared memory.
struct Input {
  static constexpr bool IS_HELD = IS_ONE_SLAB && BATCH == SLAB_TURNS;
  const Args &a;
  const u32 row = threadIdx.x / ROW_THREADS;
  Batch batch, gains;
  float inverse;

  __forceinline__ void read(u32 from, int turn) {
    batch.fill(from, turn, [&](u32 group, float(&out)[LANES]) {
      read_input(a, min(row, u32(M - 1)), group, out);
    });
  }

  __forceinline__ void read_gains(u32 from, int turn) {
    gains.fill(from, turn, [&](u32 group, float(&out)[LANES]) { read_gain(a, group, out); });
  }

  __forceinline__ void measure() {
    __shared__ __align__(16) float warp_sums[WARPS];
    float sum = 0;
#pragma unroll 1
    for (int turn = 0; turn * ROW_THREADS * GROUP < K; turn += BATCH) {
      read(0, turn);
      sum += batch.squares();
    }
    sum = warp_combine<(ROW_THREADS < 32 ? ROW_THREADS : 32)>(sum, Sum());
    if constexpr (ROW_THREADS > 32) {
      if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
      __syncthreads();
      sum = 0;
      EACH (i, ROW_THREADS / 32) sum += warp_sums[row * (ROW_THREADS / 32) + i];
    }
    inverse = rsqrtf(fmaf(sum, 1.f / K, EPSILON));
  }

  __forceinline__ void stage(H *staged, u32 from) {
#pragma unroll 1
    for (int turn = 0; turn < SLAB_TURNS; turn += BATCH) {
      if (!(NORMED && IS_HELD)) read(from, turn);
      if (NORMED && !IS_HELD) read_gains(from, turn);
      EACH (i, NORMED * BATCH)
        EACH (e, GROUP) batch.values[i][e] *= inverse * gains.values[i][e];
      batch.put(staged + row * INPUT_STRIDE, turn);
    }
    __syncthreads();
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    thin_linear(const __grid_constant__ Args a) {
  extern __shared__ __align__(128) char shared[];
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const u32 part = warp % SPLIT;
  const Index top = first_output(blockIdx.x) + warp / SPLIT * TILE_OUTPUTS;
  const bool has_tile = warp < TILES * SPLIT && top < first_output(blockIdx.x + 1);
  char *ring = shared + warp * RING_BYTES;
  H *staged = (H *)(shared + TILES * SPLIT * RING_BYTES);
  const auto fetch = [&](int round, int stage) {
    if (has_tile && round * SPLIT + part < STEPS)
      fetch_step(a, shared_address(ring) + stage * STAGE_BYTES, top, round * SPLIT + part);
    commit_copies();
  };

  if (NEXT_ITEM < 0) start_next();
  if (!CONSTANT_WEIGHTS) await_only();
  Input input{a};
  Outputs outputs{a};
  if (NORMED) input.read_gains(0, 0);
  outputs.read_biases();
#pragma unroll 1
  for (int stage = 0; stage < STAGES; stage++) fetch(stage, stage);
  if (CONSTANT_WEIGHTS) await_only();
  if (NEXT_ITEM == 0) start_next();
  outputs.read_addends();
  if (NORMED) input.measure();
  input.stage(staged, 0);

  Sums sums = {};
#pragma unroll 1
  for (int round = 0, stage = 0; round < ROUNDS;
       round++, stage = stage + 1 < STAGES ? stage + 1 : 0) {
    const u32 step = round * SPLIT + part;
    if (!IS_ONE_SLAB && round && round * SPLIT % SLAB_STEPS == 0) {
      __syncthreads();
      input.stage(staged, round * SPLIT * STEP_FIELDS);
    }
    if (NEXT_ITEM > 0 && round == NEXT_ITEM) start_next();
    const H *inputs[COLUMN_TILES];
    EACH (c, COLUMN_TILES)
      inputs[c] = staged + min(8 * c + lane / 4, COLUMNS - 1) * INPUT_STRIDE +
                  (IS_ONE_SLAB ? step : step % SLAB_STEPS) * STEP_FIELDS + lane % 4 * WORD_FIELDS;
    await_copies<STAGES - 1>();
    __syncwarp();
    if (has_tile && step < STEPS)
      multiply_stage(sums, ring + stage * STAGE_BYTES, inputs, top, step);
    __syncwarp();
    if (STAGES < ROUNDS)
      fetch(round + STAGES, stage);
    else
      commit_copies();
  }

  EACH (c, COLUMN_TILES)
    EACH (e, 4) {
      const u32 column = 8 * c + lane % 4 * 2 + e % 2;
      if (has_tile && column < COLUMNS && (COLUMNS > 1 || e % 2 == 0))
        ((float *)ring)[column * SUM_STRIDE + lane / 4 + e / 2 * 8] = sums[c][e];
    }
  __syncthreads();
  outputs.finish([&](u32 tile, u32 row, u32 weight_row) {
    float sum = 0;
    EACH (plane, PLANES)
      EACH (i, SPLIT)
        sum += ((const float *)(shared +
                                (tile * SPLIT + i) *
                                    RING_BYTES))[((PLANES - 1 - plane) * ROWS + row) * SUM_STRIDE +
                                                 weight_row];
    return sum;
  });
}
