// A thread writes one group of lanes of a new key, and the same of its value.
extern "C" __global__ void append(const __grid_constant__ Args a) {
  const Index own = Index(blockIdx.x) * blockDim.x + threadIdx.x, at = min(own, GROUPS - 1);
  i64 row[1];
  Wide<T> read[2][LANES];
  // No earlier `start_next`: attention reads the queries as soon as it starts.
  await_inputs();
  read_index(a, at / WIDTH, row);
  read_key(a, at, read[0]);
  read_value(a, at, read[1]);
  // The caches may be the caller's, so nothing is written once an index has failed its check.
  __syncthreads();
  if (__syncthreads_or(!threadIdx.x && *static_cast<volatile u32 *>(&a.status->is_set)) || own > at)
    return;
  EACH (i, 2) {
    Lanes<T, LANES> rounded;
    EACH (e, LANES) rounded.lanes[e] = convert<T>(read[i][e]);
    store(i ? VALUES : KEYS, Index(row[0]) * WIDTH + at % WIDTH, rounded);
  }
}
