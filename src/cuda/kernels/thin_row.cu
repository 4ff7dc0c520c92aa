// One row times 4-bit weights, on the integer tensor cores: turning the weights into floats would
// take as long as reading them. Each step's 256 inputs become fixed-point numbers of 23 bits, which
// are three columns of signed bytes.
//
// In each round a warp takes SPAN steps of WARP_TILES of the block's tiles, with their inputs in
// its registers. A norm's factor applies to the sums, so no warp waits for another until the end.
constexpr int THREADS = 32 * WARPS;
#include "prefetch.cuh"
#include "thin_outputs.cuh"

constexpr int GROUPS = WARPS / SPLIT, WARP_TILES = (TILES + GROUPS - 1) / GROUPS;
constexpr int ROUNDS = (STEPS / SPAN + SPLIT - 1) / SPLIT, ITEMS = ROUNDS * WARP_TILES * SPAN;
constexpr int DIGITS = 3, DIGIT_BYTES = 4 * 80;  // spreads a quad's lanes over the banks
static_assert(BITS == 4 && STEP_CHUNKS == 8 && RUN >= 32 && ROWS == 1 && STEPS % SPAN == 0);

// Added to a float, it leaves the nearest integer in the low bits.
constexpr float ROUNDER = 12582912;

// The inputs of one step. The lanes of a quad each have one digit's sums.
struct Digits {
  u32 bytes[STEP_CHUNKS][2];  // for the low and the high fields of this lane's word of each chunk
  float unit;                 // of this lane's sums
  float sums[STEP_CHUNKS];    // of this lane's digits, if there are zero points

  // Each lane brings the eight inputs of one word.
  __forceinline__ void set(float (&x)[8], char *scratch) {
    const u32 lane = threadIdx.x % 32, digit = lane % 4;
    u32 top = 25 << 23, fixed[8];
    EACH (e, 8) top = max(top, __float_as_uint(fabsf(x[e])));
    top = __reduce_max_sync(~0u, top);
    const u32 exponent = top >> 23;
    unit = digit < DIGITS ? __uint_as_float((exponent - 24 + 8 * digit) << 23) : 0;
    if (exponent == 255) {  // an infinity counts as 1, of an infinite unit
      EACH (e, 8) x[e] = fabsf(x[e]) == INFINITY ? copysignf(0x1p108f, x[e]) : 0;
      unit = digit ? 0 : __uint_as_float(top);
    }
    const float scale = __uint_as_float((274 - exponent) << 23);
    EACH (e, 8) fixed[e] = __float_as_uint(fmaf(x[e], scale, ROUNDER + 0x8080));
    Lanes<u32, 2> own[DIGITS];
    EACH (h, 2) {
      const u32 *f = fixed + h;
      const u32 low[2] = {__byte_perm(f[0], f[2], 0x5140), __byte_perm(f[4], f[6], 0x5140)};
      const u32 high =
          __byte_perm(__byte_perm(f[0], f[2], 0x62), __byte_perm(f[4], f[6], 0x62), 0x5410);
      own[0].lanes[h] = __byte_perm(low[0], low[1], 0x5410) ^ 0x80808080;
      own[1].lanes[h] = __byte_perm(low[0], low[1], 0x7632) ^ 0x80808080;
      own[2].lanes[h] = (high + 0x40404040) ^ 0x80808080;
    }
    __syncwarp();
    EACH (d, DIGITS) store((u32 *)(scratch + d * DIGIT_BYTES + lane % 4 * 80), lane / 4, own[d]);
    __syncwarp();
    const u32 *column =
        (const u32 *)(scratch + min(lane / 8, DIGITS - 1) * DIGIT_BYTES + lane % 4 * 80);
    EACH (pair, STEP_CHUNKS / 2) {
      const auto words = load<4>(column, pair);
      EACH (e, 4) bytes[2 * pair + e / 2][e % 2] = words.lanes[e];
    }
    EACH (chunk, ZERO_BITS ? STEP_CHUNKS : 0) {
      i32 c[4] = {};
      mma<i8, i8>(c, {0x10101010, 0x10101010, 0x10101010, 0x10101010}, bytes[chunk]);
      sums[chunk] = c[0];
    }
  }
};

// One step of one tile, out of its stage.
struct Item {
  u32 words[STEP_CHUNKS / 2][4];
  Run runs[STEP_CHUNKS];

  Item() = default;
  __forceinline__ Item(const char *stage, Index top, int step) {
    EACH (pair, STEP_CHUNKS / 2) load_chunks(words[pair], stage, pair);
    EACH (chunk, STEP_CHUNKS) runs[chunk] = Run(stage, top, step, chunk * CHUNK_FIELDS);
  }

  // A field in the high half of a byte, with its top bit flipped, is 16 times the field less 8.
  __forceinline__ void add_to(float (&totals)[2], const Digits &digits, int step) const {
    float sums[2] = {};
    EACH (chunk, STEP_CHUNKS) {
      u32 fields[4];
      EACH (e, 4) {
        fields[e] = words[chunk / 2][chunk % 2 * 2 + e % 2] * (e < 2 ? 16 : 1);
        asm("lop3.b32 %0, %0, 0xf0f0f0f0, %1, 0x6a;" : "+r"(fields[e]) : "r"(0x80808080));
      }
      i32 c[4] = {};
      mma<i8, i8>(c, fields, digits.bytes[chunk]);
      EACH (h, 2) {
        float product = c[2 * h];
        if (ZERO_BITS) product -= runs[chunk].surplus(h) * digits.sums[chunk];
        if (is_in_row(step, chunk * CHUNK_FIELDS)) sums[h] += runs[chunk].scales[h] * product;
      }
    }
    EACH (h, 2) totals[h] += sums[h] * digits.unit;
  }
};

// Adds up the digits. Lanes 0 and 1 of quad q give the sums of rows q and q + 8.
__forceinline__ float quad_sum(const float (&totals)[2]) {
  const bool is_odd = threadIdx.x % 2;
  const float pair =
      (is_odd ? totals[1] : totals[0]) + __shfl_xor_sync(~0u, is_odd ? totals[0] : totals[1], 1);
  return pair + __shfl_xor_sync(~0u, pair, 2);
}

// A lane's inputs or gains for the next rounds. They load together, as a load that starts later
// would queue behind the weights.
struct Words {
  static constexpr int MOST = 4096 / THREADS / sizeof(T) / SPAN, HELD_ROUNDS = !MOST ? 1
                                                                               : ROUNDS < MOST
                                                                                   ? ROUNDS
                                                                                   : MOST;
  static constexpr int HELD = HELD_ROUNDS * SPAN;
#if K <= 2 * SPLIT * 256
  using Held = float;
#else
  using Held = T;  // spares registers
#endif
  Lanes<Held, 8> words[HELD];

  template <class Read>
  __forceinline__ void fill(u32 step, Read read) {
    EACH (i, HELD)
      EACH (part, 8 / LANES) {
        const u32 at = (step + i / SPAN * SPAN * SPLIT + i % SPAN) * STEP_FIELDS +
                       threadIdx.x % 32 * 8 + part * LANES;
        float lanes[LANES];
        read(min(at, u32(K - LANES)) / LANES, lanes);
        EACH (e, LANES) words[i].lanes[part * LANES + e] = convert<Held>(lanes[e]);
      }
  }

  // Zeros from K on.
  __forceinline__ void take(float (&out)[8], u32 step) {
    EACH (e, 8) {
      const u32 at = step * STEP_FIELDS + threadIdx.x % 32 * 8 + e / LANES * LANES;
      out[e] = K % STEP_FIELDS == 0 || at < K ? widen(words[0].lanes[e]) : 0;
    }
    EACH (i, HELD - 1) words[i] = words[i + 1];
  }
};

__forceinline__ float total(const float *parts) {
  float sums[4] = {};
  EACH (i, SPLIT) sums[i % 4] += parts[i];
  return sums[0] + sums[1] + (sums[2] + sums[3]);
}

__forceinline__ void prefetch_step(const Args &a, Index top, u32 step) {
  const u32 row = threadIdx.x % 32 / 2, at = step * STEP_BYTES + threadIdx.x % 2 * STEP_BYTES / 2;
  if (top + row % TILE_OUTPUTS >= N || at >= ROW_BYTES) return;
  prefetch((row < TILE_OUTPUTS ? WEIGHT : OTHER_WEIGHT) +
           u64(top + row % TILE_OUTPUTS) * ROW_BYTES + at);
  if (threadIdx.x % 2)
    prefetch((const char *)(row < TILE_OUTPUTS ? SCALES : OTHER_SCALES) +
             Scales::start(top, row, step));
}

constexpr int WARP_BYTES = RING_BYTES + DIGITS * DIGIT_BYTES, PARTS = SPLIT | 1;

// A warp's items, in the order of round, turn and step, on their way through its ring.
struct Stream {
  const Args &a;
  const u32 part, group;
  char *const ring;
  const Index begin = first_output(blockIdx.x), end = first_output(blockIdx.x + 1);
  u32 stage = 0;
  Item only;

  __forceinline__ u32 step(u32 round) const { return (round * SPLIT + part) * SPAN; }
  __forceinline__ u32 tile(u32 turn) const { return turn * GROUPS + group; }
  __forceinline__ Index top(u32 turn) const { return begin + tile(turn) * TILE_OUTPUTS; }

  template <class Visit>
  __forceinline__ void locate(u32 item, Visit visit) const {
    const u32 own = step(item / SPAN / WARP_TILES) + item % SPAN, turn = item / SPAN % WARP_TILES;
    if (own < STEPS && top(turn) < end) visit(top(turn), own);
  }

  __forceinline__ void fetch(u32 item, u32 to) const {
    locate(item, [&](Index top, u32 step) {
      fetch_step(a, shared_address(ring) + to * STAGE_BYTES, top, step);
    });
    commit_copies();
  }

  // Uses the time until the input is there. Device memory gets more work as the ring fills.
  __forceinline__ void work_ahead() {
    if (STAGES < ITEMS) await_copies<STAGES / 2>();
#pragma unroll 1
    for (u32 item = STAGES; item < STAGES + 2 && item < ITEMS; item++)
      locate(item, [&](Index top, u32 step) { prefetch_step(a, top, step); });
    if (ITEMS == 1) only = read(0, 0, 0);
  }

  __forceinline__ Item read(u32 round, u32 turn, u32 i) {
    const u32 item = (round * WARP_TILES + turn) * SPAN + i;
    if (NEXT_ITEM > 0 && i == NEXT_ITEM % SPAN && item == NEXT_ITEM) start_next();
    await_copies<STAGES == ITEMS ? 0 : STAGES - 1>();
    __syncwarp();
    const Item weights(ring + stage * STAGE_BYTES, top(turn), step(round) + i);
    if (STAGES < ITEMS) __syncwarp(), fetch(item + STAGES, stage);
    stage = stage + 1 < STAGES ? stage + 1 : 0;
    return weights;
  }

  // Adds a round's products to `sums`, which has PARTS places for each row of the block's tiles.
  __forceinline__ void multiply(u32 round, const Digits *digits, float *sums) {
    const u32 lane = threadIdx.x % 32;
#pragma unroll 1
    for (u32 turn = 0; turn < WARP_TILES; turn++) {
      float totals[2] = {};
      EACH (i, SPAN)
        (ITEMS == 1 ? only : read(round, turn, i)).add_to(totals, digits[i], step(round) + i);
      const float sum = quad_sum(totals);
      float *own = sums + (tile(turn) * 16 + lane % 2 * 8 + lane / 4) * PARTS + part;
      if (top(turn) < end && lane % 4 < 2) *own = round ? *own + sum : sum;
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    thin_row(const __grid_constant__ Args a) {
  extern __shared__ __align__(128) char shared[];
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  float *squares = (float *)(shared + WARPS * WARP_BYTES), *sums = squares + PARTS;
  Stream stream{a, warp % SPLIT, warp / SPLIT, shared + warp * WARP_BYTES};
  Outputs outputs{a};
  Words inputs, gains;
  const auto read_gains = [&](u32 step) {
    if (NORMED) gains.fill(step, [&](u32 at, float(&out)[LANES]) { read_gain(a, at, out); });
  };
  const auto read_inputs = [&](u32 step) {
    inputs.fill(step, [&](u32 at, float(&out)[LANES]) { read_input(a, 0, at, out); });
  };

  if (NEXT_ITEM < 0) start_next();
  if (!CONSTANT_WEIGHTS) await_only();
#pragma unroll 1
  for (int stage = 0; stage < STAGES; stage++) stream.fetch(stage, stage);
  read_gains(stream.step(0));
  outputs.read_biases();
  stream.work_ahead();
  if (CONSTANT_WEIGHTS) await_only();
  if (NEXT_ITEM == 0) start_next();
  outputs.read_addends();
  read_inputs(stream.step(0));

  float square_sum = 0;
#pragma unroll 1
  for (u32 round = 0; round < ROUNDS && stream.step(round) < STEPS; round++) {
    const u32 step = stream.step(round);
    if (Words::HELD_ROUNDS < ROUNDS && round && round % Words::HELD_ROUNDS == 0)
      read_inputs(step), read_gains(step);
    Digits digits[SPAN];
    EACH (i, SPAN) {
      float x[8], gain[8];
      inputs.take(x, step + i);
      if (NORMED) gains.take(gain, step + i);
      EACH (e, NORMED * 8) square_sum += x[e] * x[e], x[e] *= gain[e];
      digits[i].set(x, stream.ring + RING_BYTES);
    }
    const float all_squares = NORMED ? warp_combine<32>(square_sum, Sum()) : 0;
    if (NORMED && !stream.group && threadIdx.x % 32 == 0) squares[stream.part] = all_squares;
    stream.multiply(round, digits, sums);
  }
  if (NEXT_ITEM > 0) start_next();
  __syncthreads();
  outputs.finish([&](u32 tile, u32, u32 row) {
    const float factor = NORMED ? rsqrtf(fmaf(total(squares), 1.f / K, EPSILON)) : 1;
    return total(sums + (tile * 16 + row) * PARTS) * factor;
  });
}
