// Batched products on tensor cores, of operands in any layout and alignment. Each operand is read
// along the axis that is dense in memory, and keeps that order in shared memory. The next step's
// elements wait in registers while this one is multiplied.
#include "matmul.cuh"
#include "mma.cuh"

// Floats that are small whole numbers are multiplied as float16, which loses nothing.
#if IS_NARROWED
#define T f16
#define W f16
#undef EXACT
#define EXACT 0
#endif

constexpr int THREADS = 32 * WARPS_M * WARPS_N, TILE_K = 128 / sizeof(T) / (sizeof(T) < 4 ? 2 : 1);
constexpr int BLOCKS_M = TILE_M / WARPS_M / 16, BLOCKS_N = TILE_N / WARPS_N / 8;
constexpr int PRODUCT_K = 32 / sizeof(T);

using Total = Accumulator<T>;
using Sums = Total[BLOCKS_M][BLOCKS_N][4];

// One step of an operand: WIDTH of its rows or columns, by TILE_K. With ACROSS, the depth is the
// outer axis.
template <class E, int WIDTH, bool ACROSS, int RUN>
struct Operand {
  static constexpr int OUTER = ACROSS ? TILE_K : WIDTH, INNER = ACROSS ? WIDTH : TILE_K;
  // The padding spreads rows over the banks.
  static constexpr int STRIDE = INNER + (ACROSS ? 8 : 16 / sizeof(E)), SIZE = OUTER * STRIDE;
  static constexpr int RUNS = INNER / RUN, OWN = OUTER * RUNS / THREADS;
  static_assert(OWN * THREADS == OUTER * RUNS);

  E *tile;
  Lanes<E, RUN> held[OWN];

  template <class Read>
  __forceinline__ void fetch(Index first, Index size, Index k, Index depth, Read read) {
    EACH (i, OWN) {
      const int place = threadIdx.x + i * THREADS;
      const Index outer = (ACROSS ? k : first) + place / RUNS;
      const Index inner = (ACROSS ? first : k) + place % RUNS * RUN;
      Wide<E> values[RUN] = {};
      if (outer < (ACROSS ? depth : size) && inner < (ACROSS ? size : depth))
        read(outer, inner / RUN, values);
      EACH (e, RUN) held[i].lanes[e] = convert<E>(values[e]);
    }
  }

  __forceinline__ void put_down() {
    EACH (i, OWN) {
      const int place = threadIdx.x + i * THREADS;
      store(tile + place / RUNS * STRIDE, place % RUNS, held[i]);
    }
  }

  // 16 rows from `first` by one product's depth from `k`, as the left operand of `mma`.
  __forceinline__ void read_block(u32 (&out)[4], int first, int k) const {
    const int lane = threadIdx.x % 32;
    if constexpr (!ACROSS) {
      load_matrices(out, shared_address(tile + (first + lane % 16) * STRIDE + k) + lane / 16 * 16);
    } else if constexpr (sizeof(E) == 2) {
      load_transposed(out, shared_address(tile + (k + lane / 16 * 8 + lane % 8) * STRIDE + first +
                                          lane / 8 % 2 * 8));
    } else {
      EACH (i, 4)
        out[i] = __float_as_uint(
            tile[(k + i / 2 * 4 + lane % 4) * STRIDE + first + i % 2 * 8 + lane / 4]);
    }
  }
};

using Left = Operand<T, TILE_M, LEFT_ACROSS, LEFT_RUN>;
using Right = Operand<W, TILE_N, RIGHT_ACROSS, RIGHT_RUN>;

#if EXACT
// For an element that came out as NaN, which an infinite or huge operand can make it falsely.
__noinline__ float plain_product(const Args &a, Index batch, Index row, Index column) {
  float sum = 0, left[1], right[1];
  for (Index k = 0; k < K && sum == sum; k++) {
    left_at(a, batch, row, k, left);
    right_at(a, batch, k, column, right);
    sum += left[0] * right[0];
  }
  return sum;
}
#endif

constexpr int SUM_STRIDE = BLOCKS_N * 8 + 8;

// A warp's sums pass through shared memory, 16 rows at a time, and leave as runs of whole lines.
__forceinline__ void finish(const Args &a, const Sums &sums, Total *own, Index batch, Index top,
                            Index edge) {
  constexpr int ACROSS = BLOCKS_N * 8 / LANES, DOWN = 32 / ACROSS;
  const int lane = threadIdx.x % 32;
  const Index column = edge + lane % ACROSS * LANES;
  Total bias[LANES] = {};
  if (column < N) read_bias(a, column / LANES, bias);
#pragma unroll 1
  for (int block = 0; block < BLOCKS_M; block++, top += 16) {
    __syncwarp();
    EACH (i, BLOCKS_M)
      if (i == block)
        EACH (j, BLOCKS_N * 2)
          store(own + (j % 2 * 8 + lane / 4) * SUM_STRIDE + j / 2 * 8, lane % 4,
                Lanes<Total, 2>{sums[i][j / 2][j % 2 * 2], sums[i][j / 2][j % 2 * 2 + 1]});
    __syncwarp();
#pragma unroll(LANES > 2 ? 2 : 4)
    for (int row = lane / ACROSS; row < 16; row += DOWN) {
      if (top + row >= M || column >= N) break;
      auto result = load<LANES>(own + row * SUM_STRIDE, lane % ACROSS);
      EACH (e, LANES) {
        Total &sum = result.lanes[e];
#if EXACT
        if (sum != sum) sum = plain_product(a, batch, top + row, column + e);
#endif
        sum += bias[e];
      }
      write(a, batch, top + row, column / LANES, result.lanes);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    matmul_tensor(const __grid_constant__ Args a) {
  constexpr int TILE_BYTES = (Left::SIZE + Right::SIZE) * sizeof(T);
  constexpr int SUM_BYTES = THREADS / 2 * SUM_STRIDE * sizeof(Total);
  __shared__ __align__(16) u8 shared[TILE_BYTES > SUM_BYTES ? TILE_BYTES : SUM_BYTES];
  const Index across = (N + TILE_N - 1) / TILE_N, down = (M + TILE_M - 1) / TILE_M;
  const Index batch = blockIdx.x / across / down, top = blockIdx.x / across % down * TILE_M,
              edge = blockIdx.x % across * TILE_N;
  const int warp = threadIdx.x / 32;
  const int warp_top = warp / WARPS_N * BLOCKS_M * 16, warp_edge = warp % WARPS_N * BLOCKS_N * 8;
  const Index left_batch = LEFT_BATCH(batch), right_batch = RIGHT_BATCH(batch);
  Left left = {(T *)shared};
  Right right = {(W *)shared + Left::SIZE};
  const auto fetch = [&](Index k) {
    left.fetch(top, M, k, K,
               [&](Index i, Index j, auto &out) { read_left(a, left_batch, i, j, out); });
    right.fetch(edge, N, k, K,
                [&](Index i, Index j, auto &out) { read_right(a, right_batch, i, j, out); });
  };
  Sums sums = {};
  await_inputs();
#pragma unroll 1
  for (Index k = 0;; k += TILE_K) {
    if (k < K) fetch(k);
    if (k) {
      multiply_step<T, W, EXACT, TILE_K / PRODUCT_K>(
          sums,
          [&](auto &out, int i, int step) {
            left.read_block(out, warp_top + i * 16, step * PRODUCT_K);
          },
          [&](auto &out, int j, int step) {
            right.read_block(out, warp_edge + j * 16, step * PRODUCT_K);
          });
    }
    if (k >= K) break;
    __syncthreads();
    left.put_down(), right.put_down();
    __syncthreads();
  }

  __syncthreads();
  finish(a, sums, (Total *)shared + warp * 16 * SUM_STRIDE, batch, top + warp_top,
         edge + warp_edge);
}
