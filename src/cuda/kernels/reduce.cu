// PARTS threads share each output. Neighbouring threads read neighbouring elements: of one output,
// or with ACROSS_ROWS of neighbouring outputs.
extern "C" __global__ void __launch_bounds__(THREADS) reduce(const __grid_constant__ Args a) {
  constexpr int PER_BLOCK = THREADS / PARTS, PART_STRIDE = ACROSS_ROWS ? PER_BLOCK : 1;
  const Index part = threadIdx.x / PART_STRIDE % PARTS;
  const Index wanted =
      Index(blockIdx.x) * PER_BLOCK + (ACROSS_ROWS ? threadIdx.x % PER_BLOCK : threadIdx.x / PARTS);
  const Index output = min(wanted, OUTPUTS - 1);
  await_inputs();
  // There are no more parts than elements.
  Wide<T> total[1], next[1];
  read(a, output, part, total);
#pragma unroll 4
  for (Index i = part + PARTS; i < LENGTH; i += PARTS) {
    read(a, output, i, next);
    total[0] = COMBINE(total[0], next[0]);
  }
  __shared__ Wide<T> totals[THREADS];
  UNROLL
  for (int step = PARTS / 2; step; step /= 2) {
    if (part >= step && part < 2 * step) totals[threadIdx.x] = total[0];
    __syncthreads();
    if (part < step) total[0] = COMBINE(total[0], totals[threadIdx.x + step * PART_STRIDE]);
  }
  if (!part && wanted == output) write(a, output, total);
}
