// Layer norm and RMS norm. The variance comes from a second pass, so a large mean costs no
// accuracy.
#include "row.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) norm_rows(const __grid_constant__ Args a) {
  Row row(a);
  const float count = float(GROUPS * LANES);
  const float mean = CENTERED ? row.fold(0, Sum(), [](float x) { return x; }) / count : 0;
  const float variance =
      row.fold(0, Sum(), [&](float x) { return (x - mean) * (x - mean); }) / count;
  const float inverse = 1 / sqrtf(variance + EPSILON);
  row.finish([&](Index group, float(&x)[LANES]) {
    float scale[LANES], shift[LANES];
    read_scale(a, group, scale);
    read_shift(a, group, shift);
    EACH (lane, LANES) x[lane] = (x[lane] - mean) * inverse * scale[lane] + shift[lane];
  });
}
