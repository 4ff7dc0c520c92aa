// Tensors of one size, each to its own place: blockIdx.y says which. COPIES calls `copy` for each.
extern "C" __global__ void __launch_bounds__(THREADS) copies(const __grid_constant__ Args a) {
  start_next();
  const Index group = Index(blockIdx.x) * THREADS + threadIdx.x;
  const auto copy = [&](int which, auto read, T *output) {
    if (which != blockIdx.y) return;
    Wide<T> values[LANES];
    read(a, group, values);
    Lanes<T, LANES> result;
    EACH (lane, LANES) result.lanes[lane] = convert<T>(values[lane]);
    store(output, group, result);
  };
  await_inputs();
  if (group < GROUPS) COPIES;
}
