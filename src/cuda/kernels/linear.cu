// A linear layer for any GPU. A block's warps split its tile and the depth; their
// sums meet in shared memory, in a fixed order, where the epilogue reads them as whole rows.
#include "linear.cuh"

constexpr int THREADS = 32 * WARPS_M * WARPS_N * WARPS_K;
constexpr int ROW_BYTES = TILE_K_BYTES + 16;  // the padding spreads rows over the banks
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * ROW_BYTES;
constexpr int BLOCKS_M = TILE_M / WARPS_M / 16, BLOCKS_N = TILE_N / WARPS_N / 8;
constexpr int TILE_K = TILE_K_BYTES / sizeof(T), SUM_STRIDE = TILE_N + 8;
static_assert(WARPS_K * TILE_M * SUM_STRIDE * sizeof(float) <= STAGES * STAGE_BYTES);

using Sums = Total[BLOCKS_M][BLOCKS_N][4];

template <int ROWS, class E>
__forceinline__ void fetch(const Args &a, u32 to, const E *matrix, Index top, Index rows,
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

extern "C" __global__ void __launch_bounds__(THREADS) linear(const __grid_constant__ Args a) {
  extern __shared__ __align__(16) Total shared[];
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
  const Index column = edge + own_column;
  const Columns columns = Columns::read(a, column / LANES, column < N);
  if (CONSTANT_WEIGHTS) await_inputs();
  EACH (s, STAGES) {
    if (s < steps) fetch<TILE_M>(a, inputs + s * STAGE_BYTES, INPUT, top, M, s);
    commit_copies();
  }

  Sums sums = {};
  const u32 left = inputs + (warp_top + lane % 16) * ROW_BYTES + lane / 16 * 16 + warp_k * 32;
  const u32 right = weights + (warp_edge + lane % 16) * ROW_BYTES + lane / 16 * 16 + warp_k * 32;
  const auto blocks_at = [](u32 first) {
    return [=](u32(&out)[4], int block, int k) {
      load_matrices(out, first + block * 16 * ROW_BYTES + k * WARPS_K * 32);
    };
  };
#pragma unroll 1
  for (Index step = 0; step < steps; step++) {
    const u32 stage = step % STAGES * STAGE_BYTES;
    await_copies<STAGES - 1>();
    __syncthreads();
    multiply_step<T, W, EXACT, TILE_K_BYTES / 32 / WARPS_K>(sums, blocks_at(left + stage),
                                                            blocks_at(right + stage));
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
              Lanes<Total, 2>{sums[i][j][2 * half], sums[i][j][2 * half + 1]});
      }
  __syncthreads();
  if (column >= N) return;
  constexpr int ROWS_AT_ONCE = THREADS / GROUPS;
  Rows<(TILE_M + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE> rows = {
      top, column / LANES, threadIdx.x / GROUPS, ROWS_AT_ONCE, u32(min(M - top, Index(TILE_M)))};
  const auto add_up = [&](u32 row, Total(&result)[LANES]) {
    EACH (part, WARPS_K)
      add_lanes(result, shared + (part * TILE_M + row) * SUM_STRIDE + own_column);
  };
  finish_rows<false>(a, rows, columns, nullptr, add_up, nullptr);
}
