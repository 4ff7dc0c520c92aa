// Writes each element of the updates to its row. With COMBINE the rows are sorted, and the thread
// of a row's first update takes all of them.
__forceinline__ Index row_of(const Args &a, Index at) {
  i64 row[1];
  read_index(a, at / WIDTH, row);
  return Index(row[0]);
}

extern "C" __global__ void scatter(const __grid_constant__ Args a) {
  Index at = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  await_inputs();
  if (at >= SIZE) return;
  const Index row = row_of(a, at);
  // The rows may be the caller's, so nothing is written once an index has failed its check.
  if (*static_cast<volatile u32 *>(&a.status->is_set)) return;
  T &element = OUTPUT[row * WIDTH + at % WIDTH];
  Wide<T> update[1];
#ifdef COMBINE
  if (at >= WIDTH && row_of(a, at - WIDTH) == row) return;
  Wide<T> total = widen(element);
  for (; at < SIZE && row_of(a, at) == row; at += WIDTH) {
    read_update(a, at, update);
    total = COMBINE(total, update[0]);
  }
  element = convert<T>(total);
#else
  read_update(a, at, update);
  element = convert<T>(update[0]);
#endif
}
