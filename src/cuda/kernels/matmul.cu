// Products without tensor cores: a 64 x 64 tile for each block, 4 x 4 of it for each thread.
#include "matmul.cuh"

constexpr int TILE = 64, DEPTH = 16, SIDE = 16, OWN = TILE / SIDE;

extern "C" __global__ void __launch_bounds__(SIDE *SIDE) matmul(const __grid_constant__ Args a) {
  using Number = Wide<T>;
  __shared__ Number left[DEPTH][TILE + 1], right[DEPTH][TILE];
  const Index across = (N + TILE - 1) / TILE, down = (M + TILE - 1) / TILE;
  const Index batch = blockIdx.x / across / down, top = blockIdx.x / across % down * TILE,
              edge = blockIdx.x % across * TILE;
  const int x = threadIdx.x % SIDE, y = threadIdx.x / SIDE;
  Number sums[OWN][OWN][1] = {};
  await_inputs();
  for (Index first = 0; first < K; first += DEPTH) {
    Number from_left[OWN][1] = {}, from_right[OWN][1] = {};
    EACH (i, OWN) {
      if (top + y + i * SIDE < M && first + x < K)
        left_at(a, batch, top + y + i * SIDE, first + x, from_left[i]);
      if (edge + x + i * SIDE < N && first + y < K)
        right_at(a, batch, first + y, edge + x + i * SIDE, from_right[i]);
    }
    __syncthreads();
    EACH (i, OWN)
      left[x][y + i * SIDE] = from_left[i][0], right[y][x + i * SIDE] = from_right[i][0];
    __syncthreads();
    EACH (k, DEPTH)
      EACH (i, OWN)
        EACH (j, OWN) sums[i][j][0] += left[k][y + i * SIDE] * right[k][x + j * SIDE];
  }
  EACH (i, OWN)
    EACH (j, OWN) {
      const Index row = top + y + i * SIDE, column = edge + x + j * SIDE;
      if (row >= M || column >= N) continue;
      Number bias[1] = {};
      read_bias(a, column, bias);
      sums[i][j][0] += bias[0];
      write(a, batch, row, column, sums[i][j]);
    }
}
