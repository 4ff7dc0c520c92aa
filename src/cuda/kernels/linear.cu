// INPUT [M, K] times WEIGHT [N, K] transposed. A block's warps split its tile and the depth; their
// sums meet in shared memory, in a fixed order, where the epilogue reads them as whole rows.
#include "mma.cuh"

constexpr int THREADS = 32 * WARPS_M * WARPS_N * WARPS_K;
constexpr int ROW_BYTES = TILE_K_BYTES + 16;  // the padding spreads rows over the banks
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * ROW_BYTES;
constexpr int BLOCKS_M = TILE_M / WARPS_M / 16, BLOCKS_N = TILE_N / WARPS_N / 8;
constexpr int TILE_K = TILE_K_BYTES / sizeof(T), SUM_STRIDE = TILE_N + 8;
static_assert(WARPS_K * TILE_M * SUM_STRIDE * sizeof(float) <= STAGES * STAGE_BYTES);

using Sums = float[BLOCKS_M][BLOCKS_N][4];

template <int ROWS>
__forceinline__ void fetch(const Args &a, u32 to, const T *matrix, Index top, Index rows,
                           Index step) {
  constexpr int CHUNKS = TILE_K_BYTES / 16;
  const int chunk = threadIdx.x % CHUNKS;
  const Index k = step * TILE_K + chunk * (16 / sizeof(T));
  EACH (i, ROWS * CHUNKS / THREADS) {
    const int row = threadIdx.x / CHUNKS + i * (THREADS / CHUNKS);
    const bool valid = top + row < rows && k < K;
    copy_async(to + row * ROW_BYTES + chunk * 16, matrix + (valid ? (top + row) * K + k : 0),
               valid);
  }
}

template <int COUNT>
__forceinline__ Fragment<COUNT> fragment(const u32 *registers) {
  Fragment<COUNT> made;
  EACH (i, COUNT) {
    made.high[i] = registers[i];
    if constexpr (same_type<T, float>) made.set(i, __uint_as_float(registers[i]));
  }
  return made;
}

// `left` and `right` are this lane's rows of one stage.
__forceinline__ void multiply_stage(Sums &sums, u32 left, u32 right) {
  // Tensor cores round their sums towards zero, so exact ones stay short and are added up outside.
  Sums partial = {};
  Sums &target = EXACT ? partial : sums;
  EACH (k, TILE_K_BYTES / 32 / WARPS_K) {
    Fragment<2> columns[BLOCKS_N];
    u32 registers[4];
    EACH (j, BLOCKS_N / 2) {
      load_matrices(registers, right + j * 16 * ROW_BYTES + k * WARPS_K * 32);
      columns[2 * j] = fragment<2>(registers);
      columns[2 * j + 1] = fragment<2>(registers + 2);
    }
    EACH (i, BLOCKS_M) {
      load_matrices(registers, left + i * 16 * ROW_BYTES + k * WARPS_K * 32);
      const Fragment<4> rows = fragment<4>(registers);
      EACH (j, BLOCKS_N) multiply_add<T, EXACT>(target[i][j], rows, columns[j]);
    }
  }
  if constexpr (EXACT)
    EACH (i, BLOCKS_M)
      EACH (j, BLOCKS_N)
        EACH (e, 4) sums[i][j][e] += partial[i][j][e];
}

// For an element that came out as NaN, which an infinite or huge operand can make it falsely.
__noinline__ float plain_product(const T *input, const T *weight, Index depth) {
  float sum = 0;
  for (Index k = 0; k < depth && sum == sum; k++) sum += widen(input[k]) * widen(weight[k]);
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) linear(const __grid_constant__ Args a) {
  extern __shared__ __align__(16) float shared[];
  const u32 inputs = shared_address(shared), weights = inputs + TILE_M * ROW_BYTES;
  const Index across = (N + TILE_N - 1) / TILE_N, steps = (K + TILE_K - 1) / TILE_K;
  const Index top = blockIdx.x / across * TILE_M, edge = blockIdx.x % across * TILE_N;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warp_k = warp / (WARPS_M * WARPS_N);
  const int warp_top = warp / WARPS_N % WARPS_M * BLOCKS_M * 16,
            warp_edge = warp % WARPS_N * BLOCKS_N * 8;
  constexpr int GROUPS = TILE_N / LANES;
  const int own_column = threadIdx.x % GROUPS * LANES;

  if (!CONSTANT_WEIGHTS) await_inputs();
  EACH (s, STAGES)
    if (s < steps) fetch<TILE_N>(a, weights + s * STAGE_BYTES, WEIGHT, edge, N, s);
  float bias[LANES] = {};
  if (edge + own_column < N) read_bias(a, (edge + own_column) / LANES, bias);
  if (CONSTANT_WEIGHTS) await_inputs();
  EACH (s, STAGES) {
    if (s < steps) fetch<TILE_M>(a, inputs + s * STAGE_BYTES, INPUT, top, M, s);
    commit_copies();
  }

  Sums sums = {};
  const u32 left = inputs + (warp_top + lane % 16) * ROW_BYTES + lane / 16 * 16 + warp_k * 32;
  const u32 right = weights + (warp_edge + lane % 8 + lane / 16 * 8) * ROW_BYTES +
                    lane / 8 % 2 * 16 + warp_k * 32;
#pragma unroll 1
  for (Index step = 0; step < steps; step++) {
    const u32 stage = step % STAGES * STAGE_BYTES;
    await_copies<STAGES - 1>();
    __syncthreads();
    multiply_stage(sums, left + stage, right + stage);
    if (step + STAGES < steps) {
      __syncthreads();
      fetch<TILE_N>(a, weights + stage, WEIGHT, edge, N, step + STAGES);
      fetch<TILE_M>(a, inputs + stage, INPUT, top, M, step + STAGES);
    }
    commit_copies();
  }

  __syncthreads();
  EACH (i, BLOCKS_M)
    EACH (j, BLOCKS_N)
      EACH (half, 2) {
        const int row = warp_k * TILE_M + warp_top + i * 16 + half * 8 + lane / 4;
        store(shared, (row * SUM_STRIDE + warp_edge + j * 8) / 2 + lane % 4,
              Lanes<float, 2>{sums[i][j][2 * half], sums[i][j][2 * half + 1]});
      }
  __syncthreads();
  const Index column = edge + own_column;
#pragma unroll 2
  for (int row = threadIdx.x / GROUPS; row < TILE_M; row += THREADS / GROUPS) {
    if (top + row >= M || column >= N) break;
    float result[LANES] = {};
    EACH (part, WARPS_K) {
      const auto partial =
          load<LANES>(shared, ((part * TILE_M + row) * SUM_STRIDE + own_column) / LANES);
      EACH (i, LANES) result[i] += partial.lanes[i];
    }
    EACH (i, LANES) {
      if (same_type<T, float> && result[i] != result[i])
        result[i] = plain_product(INPUT + (top + row) * K, WEIGHT + (column + i) * K, K);
      result[i] += bias[i];
    }
    write(a, top + row, column / LANES, result);
  }
}
