// Neighbouring threads read neighbouring groups of lanes: of one output, or with ACROSS_ROWS of
// neighbouring outputs. With several SPLITS, each blockIdx.y leaves a partial result.
#include "reduce.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) reduce(const __grid_constant__ Args a) {
  start_next();
  constexpr int PER_BLOCK = THREADS / PARTS, STRIDE = ACROSS_ROWS ? PER_BLOCK : 1;
  const Index part = threadIdx.x / STRIDE % PARTS;
  const Index wanted =
      Index(blockIdx.x) * PER_BLOCK + (ACROSS_ROWS ? threadIdx.x % PER_BLOCK : threadIdx.x / PARTS);
  const Index output = min(wanted, OUTPUTS - 1), splits = PARTS == 1 ? 1 : SPLITS;
  Partials total = Partials::none(a);
  await_inputs();
#pragma unroll(PARTS == 1 ? 9 : 4)
  for (Index i = PARTS == 1 ? 0 : blockIdx.y * PARTS + part; i < LENGTH; i += splits * PARTS) {
    Wide<T> next[LANES];
    read(a, ACROSS_ROWS ? i : output, ACROSS_ROWS ? output : i, next);
    EACH (lane, LANES)
      total.own[lane % OWN].add(Partial::of(next[lane], ACROSS_ROWS ? i : i * LANES + lane));
  }
  total.gather<STRIDE>(part);
  if (part || wanted != output) return;
  if (splits == 1) {
    total.finish(a, output);
  } else {
    reinterpret_cast<Partials *>(PARTIALS)[output * splits + blockIdx.y] = total;
  }
}
