// Writes each group of lanes of the updates to its row. With COMBINE equal rows are neighbours, and
// the thread of a row's first update takes all of them.
__forceinline__ Index row_of(const Args &a, Index at) {
  i64 row[1];
  read_index(a, at / WIDTH, row);
  return Index(row[0]);
}

__forceinline__ void update_row(const Args &a, Index row, Index at) {
  const Index place = row * WIDTH + at % WIDTH;
  Wide<T> total[LANES];
#ifdef COMBINE
  if (at >= WIDTH && row_of(a, at - WIDTH) == row) return;
  const auto old = load<LANES>(OUTPUT, place);
  EACH (i, LANES) total[i] = widen(old.lanes[i]);
  for (; at < SIZE && row_of(a, at) == row; at += WIDTH) {
    Wide<T> update[LANES];
    read_update(a, at, update);
    EACH (i, LANES) total[i] = COMBINE(total[i], update[i]);
  }
#else
  read_update(a, at, total);
#endif
  Lanes<T, LANES> result;
  EACH (i, LANES) result.lanes[i] = convert<T>(total[i]);
  store(OUTPUT, place, result);
}

extern "C" __global__ void __launch_bounds__(THREADS) scatter(const __grid_constant__ Args a) {
  const Index first = Index(blockIdx.x) * (OWN * THREADS) + threadIdx.x;
  Index rows[OWN];
  await_inputs();
  EACH (i, OWN) rows[i] = row_of(a, min(first + i * THREADS, SIZE - 1));
  // The rows may be the caller's, so nothing is written once an index has failed its check.
  __syncthreads();
  if (__syncthreads_or(!threadIdx.x && *static_cast<volatile u32 *>(&a.status->is_set))) return;
  EACH (i, OWN)
    if (first + i * THREADS < SIZE) update_row(a, rows[i], first + i * THREADS);
}
