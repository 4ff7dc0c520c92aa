// Elements of `In` as `Out`: of one row, or the extreme of several, in which a NaN wins.
// Its floor is one read of each row and one write.
#include "prelude.cuh"

struct Combination {
  Out *out;
  const In *in;
  int count, rows, takes_least;
};

extern "C" __global__ void combine(const Combination c) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= c.count) return;
  auto best = widen(c.in[i]);
  for (int row = 1; row < c.rows; row++) {
    const auto next = widen(c.in[row * c.count + i]);
    if (next != next || (c.takes_least ? next < best : next > best)) best = next;
  }
  c.out[i] = convert<Out>(best);
}
