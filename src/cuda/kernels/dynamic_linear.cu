// A linear layer that quantizes its input as it loads it. A block holds the whole depth of TILE_M
// rows and of TILE_N weights in shared memory. A warp takes 16 weights, as the left operand of its
// products, and every WARPS_K-th step of the depth.
#include "await.cuh"
#include "mma.cuh"

constexpr int STEP = 64, STEPS = (K + STEP - 1) / STEP;
constexpr int ROW_BYTES = STEPS * STEP + 16;  // the padding spreads rows over the banks
constexpr int WARPS_N = TILE_N / 16, THREADS = 32 * WARPS_N * WARPS_K, SUM_STRIDE = TILE_N + 4;
constexpr int INPUTS_AT = TILE_N * ROW_BYTES, SUMS_AT = INPUTS_AT + TILE_M * ROW_BYTES;
// Each thread's groups of four inputs, and of LANES results.
constexpr int INPUTS = TILE_M * K / 4, OWN_INPUTS = (INPUTS + THREADS - 1) / THREADS;
constexpr int RESULTS = TILE_M * TILE_N / LANES, OWN_RESULTS = (RESULTS + THREADS - 1) / THREADS;

// Zeros fill the last step, whatever the inputs hold there.
__forceinline__ void fetch_weights(const Args &a, u32 to, Index edge) {
  constexpr int CHUNKS = STEPS * STEP / 16;
#pragma unroll 2
  for (u32 i = threadIdx.x; i < TILE_N * CHUNKS; i += THREADS) {
    const u32 row = i / CHUNKS, k = i % CHUNKS * 16;
    const bool valid = edge + row < N && k < K;
    copy_async(to + row * ROW_BYTES + k, WEIGHT + (valid ? (edge + row) * K + k : 0), valid);
  }
  commit_copies();
}

// Surplus threads repeat the last group, so that loads need no branch.
template <int COUNT, int ACROSS>
struct Spot {
  const u32 wanted, row, group;
  __forceinline__ Spot(int i)
      : wanted(threadIdx.x + i * THREADS),
        row(min(wanted, COUNT - 1) / ACROSS),
        group(min(wanted, COUNT - 1) % ACROSS) {}
  __forceinline__ bool exists() const { return COUNT % THREADS == 0 || wanted < COUNT; }
};

using InputSpot = Spot<INPUTS, K / 4>;
using ResultSpot = Spot<RESULTS, TILE_N / LANES>;

#if SUMS_ROWS
__shared__ i32 row_sums[WARPS_K][TILE_M];

__forceinline__ i32 provided(Index row) {
  i32 sum = 0;
  EACH (part, WARPS_K) sum += row_sums[part][row % TILE_M];
  return sum;
}
#endif

__forceinline__ void multiply(u8 *shared) {
  const u32 lane = threadIdx.x % 32, column = threadIdx.x / 32 % WARPS_N * 16,
            part = threadIdx.x / 32 / WARPS_N;
  const u32 base = shared_address(shared) + part * STEP;
  const u32 weights = base + (column + lane % 16) * ROW_BYTES + lane / 16 * 16;
  const u32 inputs = base + INPUTS_AT + lane % 8 * ROW_BYTES + lane / 8 * 16;
  i32 sums[2][TILE_M / 8][4] = {}, rows[TILE_M / 8][4] = {};
#pragma unroll 6
  for (int step = 0; step < STEPS; step += WARPS_K) {
    if (STEPS % WARPS_K && step + part >= STEPS) break;
    u32 left[2][4], right[4];
    EACH (half, 2) load_matrices(left[half], weights + step * STEP + half * 32);
    EACH (j, TILE_M / 8) {
      load_matrices(right, inputs + j * 8 * ROW_BYTES + step * STEP);
      EACH (half, 2) mma<W, u8>(sums[half][j], left[half], {right[2 * half], right[2 * half + 1]});
      EACH (half, 2 * SUMS_ROWS) {
        const u32 k = (step + part) * STEP + half * 32;
        const u32 low = k < K ? 0x01010101 : 0, high = k + 16 < K ? 0x01010101 : 0;
        mma<u8, u8>(rows[j], {low, low, high, high}, {right[2 * half], right[2 * half + 1]});
      }
    }
  }
#if SUMS_ROWS
  if (!column && lane < 4)
    EACH (i, TILE_M / 4) row_sums[part][i / 2 * 8 + lane * 2 + i % 2] = rows[i / 2][i % 2];
#endif
  i32 *own =
      (i32 *)(shared + SUMS_AT) + (part * TILE_M + lane % 4 * 2) * SUM_STRIDE + column + lane / 4;
  EACH (j, TILE_M / 8)
    EACH (e, 4) own[(j * 8 + e % 2) * SUM_STRIDE + e / 2 * 8] = sums[0][j][e] + sums[1][j][e];
}

extern "C" __global__ void __launch_bounds__(THREADS)
    dynamic_linear(const __grid_constant__ Args a) {
  extern __shared__ __align__(16) u8 shared[];
  constexpr Index ACROSS = (N + TILE_N - 1) / TILE_N;
  const Index top = blockIdx.x / ACROSS * TILE_M, edge = blockIdx.x % ACROSS * TILE_N;
  const auto row_at = [&](u32 row) { return min(top + row, M - 1); };
  const auto group_at = [&](u32 group) { return min(edge / LANES + group, N / LANES - 1); };
  fetch_weights(a, shared_address(shared), edge);
  await_inputs_after(a, row_at(InputSpot(0).row) | group_at(ResultSpot(0).group));

  float inputs[OWN_INPUTS][4], scale[1], zero[1];
  Kept kept[OWN_RESULTS];
  EACH (i, OWN_INPUTS) read_input(a, row_at(InputSpot(i).row), InputSpot(i).group, inputs[i]);
  EACH (i, OWN_RESULTS)
    write_early(a, row_at(ResultSpot(i).row), group_at(ResultSpot(i).group), kept[i]);
  read_scale(a, 0, scale), read_zero(a, 0, zero);
  const Quantizer<u8, true> quantizer(scale[0], zero[0]);
  EACH (i, OWN_INPUTS) {
    const InputSpot spot(i);
    Lanes<u8, 4> bytes;
    EACH (e, 4) bytes.lanes[e] = quantizer.byte(inputs[i][e]);
    if (spot.exists()) store(shared + INPUTS_AT + spot.row * ROW_BYTES, spot.group, bytes);
  }
  await_copies<0>();
  __syncthreads();
  multiply(shared);
  __syncthreads();

  EACH (i, OWN_RESULTS) {
    const ResultSpot spot(i);
    const Index row = top + spot.row, group = edge / LANES + spot.group;
    i32 sums[LANES] = {};
    EACH (part, WARPS_K) {
      const auto some = load<LANES>(
          (i32 *)(shared + SUMS_AT) + (part * TILE_M + spot.row) * SUM_STRIDE, spot.group);
      EACH (e, LANES) sums[e] += some.lanes[e];
    }
    if (spot.exists() && row < M && group < N / LANES) write(a, row, group, kept[i], sums);
  }
}
