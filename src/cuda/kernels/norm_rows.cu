// Layer norm and RMS norm. The variance comes from a second pass, so a large mean costs no
// accuracy.
#include "row.cuh"

// A product and one correction: exact where the quotient is, without the slow path of a division.
__forceinline__ float divide(float sum, float count) {
  const float inverse = 1 / count, rough = sum * inverse;
  return fmaf(fmaf(-rough, count, sum), inverse, rough);
}

extern "C" __global__ void __launch_bounds__(THREADS) norm_rows(const __grid_constant__ Args a) {
  Row row{{a}};
  constexpr bool LOADS_EARLY = HAS_ROOM && HELD;
  float scales[HELD ? HELD : 1][LANES], shifts[HELD ? HELD : 1][LANES];
  const auto read_vectors = [&](int i, Index group) {
    read_scale(a, group, scales[i]);
    read_shift(a, group, shifts[i]);
  };
  EACH (i, LOADS_EARLY * CONSTANT_VECTORS * HELD) read_vectors(i, row.held_group(i));
  row.load();
  EACH (i, LOADS_EARLY * !CONSTANT_VECTORS * HELD) read_vectors(i, row.held_group(i));

  const float count = float(GROUPS * LANES);
  const float mean = CENTERED ? divide(row.fold(0, Sum(), [](float x) { return x; }), count) : 0;
  const float squares = row.fold(0, Sum(), [&](float x) { return (x - mean) * (x - mean); });
  const float inverse = rsqrtf(fmaf(squares, 1 / count, EPSILON));
  row.finish([&](int i, Index group, float(&x)[LANES]) {
    if (!LOADS_EARLY) read_vectors(i, group);
    EACH (lane, LANES) x[lane] = (x[lane] - mean) * inverse * scales[i][lane] + shifts[i][lane];
  });
}
