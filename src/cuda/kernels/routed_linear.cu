// A strip of rows times 32 columns of its expert's weight, by warp-wide products. The warps split
// the depth. Its order within a product is free, so a thread takes 8 neighbours of each operand
// straight from device memory.
#include "mma.cuh"
#include "strips.cuh"

constexpr int WARPS = 4, COLUMNS = 32, ROW_BLOCKS = TILE_M / 16, PRODUCTS = sizeof(T);
constexpr u32 ACROSS = (N + COLUMNS - 1) / COLUMNS, ROW_SCALES = (K + BLOCK - 1) / BLOCK;
using Eight = Lanes<T, 8>;
using Words = Lanes<u32, 2 * PRODUCTS>;

// The weights from 8 * `group` on, in a row of the stack.
__forceinline__ Eight read_weights(const Args &a, u64 row, u32 group) {
#if defined(SCALES)
  constexpr u32 MASK = (1 << BITS) - 1, BYTE_FIELDS = 8 / BITS;
  const auto fields = load<BITS>(WEIGHT, row * (K / 8) + group);
  const u32 block = 8 * group / BLOCK;
  const float scale = widen(SCALES[row * ROW_SCALES + block]);
  u32 zero = 1 << (BITS - 1);
#if defined(ZEROS)
  zero = ZEROS[row * ((ROW_SCALES + BYTE_FIELDS - 1) / BYTE_FIELDS) + block / BYTE_FIELDS];
  zero = zero >> block % BYTE_FIELDS * BITS & MASK;
#endif
  Eight weights;
  EACH (i, 8) {
    const u32 field = fields.lanes[i / BYTE_FIELDS] >> i % BYTE_FIELDS * BITS & MASK;
    const float steps = __uint_as_float(0x4b000000 | field) - __uint_as_float(0x4b000000 | zero);
    weights.lanes[i] = convert<T>(steps * scale);
  }
  return weights;
#else
  return load<8>(WEIGHT, row * (K / 8) + group);
#endif
}

// An infinite or huge operand can falsely make an exact sum NaN.
__noinline__ float plain_sum(const Args &a, u64 input_row, u64 weight_row) {
  float sum = 0;
  for (u32 group = 0; group < K / 8; group++) {
    const Eight weights = read_weights(a, weight_row, group);
    EACH (i, 8) sum += widen(INPUT[input_row * K + 8 * group + i]) * widen(weights.lanes[i]);
  }
  return sum;
}

__forceinline__ void multiply(const Args &a, float (&sums)[ROW_BLOCKS][COLUMNS / 8][4],
                              const Strip &strip, u32 edge) {
  const u32 quad = threadIdx.x % 32 / 4, last = strip.end - strip.top - 1;
#pragma unroll(ROW_BLOCKS > 1 ? 1 : 2)
  for (u32 first = threadIdx.x / 32 * 4; first < K / 8; first += 4 * WARPS) {
    const u32 own = first + threadIdx.x % 4, group = min(own, K / 8 - 1);
    const auto inside = [&](Eight read) { return own < K / 8 ? bit_cast<Words>(read) : Words{}; };
    Words rows[TILE_M / 8], columns[COLUMNS / 8];
    EACH (j, COLUMNS / 8)
      columns[j] =
          inside(read_weights(a, u64(strip.expert) * N + min(edge + 8 * j + quad, N - 1), group));
    EACH (i, TILE_M / 8)
      rows[i] = inside(
          load<8>(INPUT, u64(strip.first_input + min(8 * i + quad, last)) * (K / 8) + group));
    const auto operand = [](const Words *words) {
      return [=](u32(&out)[4], int block, int k) {
        EACH (e, 4) out[e] = words[2 * block + e % 2].lanes[2 * k + e / 2];
      };
    };
    multiply_step<T, T, EXACT, PRODUCTS>(sums, operand(rows), operand(columns));
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    routed_linear(const __grid_constant__ Args a) {
  __shared__ u32 tables[2 * EXPERTS + 2];
  __shared__ float partials[WARPS][TILE_M][COLUMNS + 8];
  await_inputs();
  const Strips strips(a, tables);
  if (blockIdx.x / ACROSS >= strips.count) return;
  const Strip strip = strips.find(a, blockIdx.x / ACROSS);
  const u32 edge = blockIdx.x % ACROSS * COLUMNS, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  float sums[ROW_BLOCKS][COLUMNS / 8][4] = {};
  multiply(a, sums, strip, edge);
  EACH (i, TILE_M / 8)
    EACH (j, COLUMNS / 8)
      EACH (e, 2)
        partials[warp][8 * i + lane / 4][8 * j + lane % 4 * 2 + e] = sums[i / 2][j][i % 2 * 2 + e];
  __syncthreads();
  if (edge + lane >= N) return;
  const Index weight_row = Index(strip.expert) * N + edge + lane;
  float bias[1] = {};
  read_bias(a, weight_row, bias);
  for (u32 row = warp; row < min(strip.end - strip.top, TILE_M); row += WARPS) {
    float sum = 0;
    EACH (each, WARPS) sum += partials[each][row][lane];
    if (EXACT && sum != sum) sum = plain_sum(a, strip.first_input + row, weight_row);
    write(a, strip.top + row, edge + lane, {sum + bias[0]});
  }
}
