// Merges each WAYS sorted runs into one. A thread takes one entry, whose place is the number of
// lower ones: it searches all the runs at once, so that their loads are in flight together.
#include "sort.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) sort_merge(const __grid_constant__ Args a) {
  const Index slot = Index(blockIdx.x) * THREADS + threadIdx.x;
  const Index at = slot % OLD_KEPT, run = slot / OLD_KEPT % OLD_RUNS,
              line = slot / OLD_KEPT / OLD_RUNS, first = run / WAYS * WAYS;
  const auto count_of = [&](Index which) {
    return which < OLD_RUNS ? min(OLD_KEPT, LENGTH - which * OLD_SPAN) : 0;
  };
  await_inputs();
  if (slot >= SLOTS || at >= count_of(run)) return;
  const Entry *runs = reinterpret_cast<const Entry *>(OLD) + (line * OLD_RUNS + first) * OLD_KEPT;
  const Entry own = reinterpret_cast<const Entry *>(OLD)[slot];
  u32 lower[WAYS] = {}, counts[WAYS];
  EACH (i, WAYS) counts[i] = first + i == run ? 0 : count_of(first + i);
#pragma unroll 1
  for (u32 step = 1u << (31 - __clz(u32(OLD_KEPT))); step; step /= 2) {
    Entry probes[WAYS];
    EACH (i, WAYS)
      probes[i] = lower[i] + step <= counts[i] ? runs[i * OLD_KEPT + lower[i] + step - 1] : own;
    EACH (i, WAYS) lower[i] += probes[i] < own ? step : 0;
  }
  Index rank = at;
  EACH (i, WAYS) rank += lower[i];
  deliver(a, line, run / WAYS, rank, own);
}
