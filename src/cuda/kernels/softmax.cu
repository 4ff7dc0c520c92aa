// Softmax over the last axis.
#include "row.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) softmax(const __grid_constant__ Args a) {
  Row row{{a}};
  row.load();
  const float largest = row.fold(-INFINITY, Largest(), [](float x) { return x; });
  const float inverse = 1 / row.fold(0, Sum(), [&](float &x) { return x = expf(x - largest); });
  row.finish([&](int, Index, float(&x)[LANES]) {
    EACH (lane, LANES) x[lane] = (HELD ? x[lane] : expf(x[lane] - largest)) * inverse;
  });
}
