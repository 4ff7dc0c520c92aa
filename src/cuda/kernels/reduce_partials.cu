// Combines the partial results that the blocks of reduce.cu have left.
#include "reduce.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    reduce_partials(const __grid_constant__ Args a) {
  start_next();
  const Index part = threadIdx.x % PARTS,
              wanted = (Index(blockIdx.x) * THREADS + threadIdx.x) / PARTS;
  const Index output = min(wanted, OUTPUTS - 1);
  Partials total = Partials::none(a);
  await_inputs();
  for (Index i = part; i < SPLITS; i += PARTS)
    total.add(reinterpret_cast<const Partials *>(PARTIALS)[output * SPLITS + i]);
  total.gather<1>(part);
  if (!part && wanted == output) total.finish(a, output);
}
