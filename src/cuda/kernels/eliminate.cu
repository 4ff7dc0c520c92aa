// Gauss-Jordan elimination of one matrix, as in ir/fused_elimination.c. With INVERTS the identity
// stands beside it.
using Row = T[2 * MOST_ROWS + 1];

// The first row from `k` on with the largest element in column `k`, or with NaN. Each warp finds
// it.
__forceinline__ u32 pivot_row(const Row *rows, u32 k, u32 n) {
  u32 best = k;
  const auto offer = [&](u32 row) {
    const T own = fabs(rows[best][k]), other = fabs(rows[row][k]), most = op_max(own, other);
    const bool keeps = own == most || own != own, takes = other == most || other != other;
    if (!keeps || (takes && row < best)) best = row;
  };
  for (u32 row = k + threadIdx.x % 32; row < n; row += 32) offer(row);
  EACH (i, MOST_ROWS <= 8 ? 3 : 5) offer(__shfl_xor_sync(~0u, best, 1 << i));
  return __shfl_sync(~0u, best, 0);
}

template <class Act>
__forceinline__ void each_element(u32 height, u32 width, Act act) {
  for (u32 i = threadIdx.x; i < height * width; i += THREADS) act(i / width, i % width);
}

extern "C" __global__ void __launch_bounds__(THREADS) eliminate(const __grid_constant__ Args a) {
  extern __shared__ __align__(8) Row rows[];
  __shared__ Row unit, displaced, factors;
  const u32 n = N, width = INVERTS ? 2 * n : n;
  await_inputs();
  each_element(n, n, [&](u32 i, u32 j) {
    T x[1];
    read(a, blockIdx.x, i, j, x);
    rows[i][j] = x[0], rows[i][n + j] = i == j;
  });
  __syncthreads();
  T determinant = 1;
  for (u32 k = 0; k < n; k++) {
    const u32 chosen = pivot_row(rows, k, n);
    const T pivot = rows[chosen][k];
    determinant *= chosen == k ? pivot : -pivot;
    if (const u32 j = threadIdx.x; j < width) {
      // A singular matrix has a determinant of 0, but no finite inverse.
      unit[j] = rows[chosen][j] / (INVERTS || pivot != 0 ? pivot : 1);
      displaced[j] = rows[k][j];
      if (j < n) factors[j] = rows[j == chosen ? k : j][k];
    }
    __syncthreads();
    each_element(n, width, [&](u32 i, u32 j) {
      const T old = i == chosen ? displaced[j] : rows[i][j];
      rows[i][j] = i == k ? unit[j] : old - factors[i] * unit[j];
    });
    __syncthreads();
  }
  each_element(INVERTS ? n : 1, INVERTS ? n : 1, [&](u32 i, u32 j) {
    write(a, blockIdx.x, i, j, {INVERTS ? rows[i][n + j] : determinant});
  });
}
