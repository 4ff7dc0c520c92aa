// Sorts each run of SPAN elements, a power of two, by a bitonic network. A thread holds OWN
// neighbouring entries, and meets the others through shuffles or, beyond its warp, shared memory.
#include "sort.cuh"

constexpr int OWN = 4;

__forceinline__ Entry chosen(const Entry &own, const Entry &other, bool takes_lower) {
  return (other < own) == takes_lower ? other : own;
}

__forceinline__ void meet_thread(Entry (&own)[OWN], u32 distance, bool ascends) {
  __shared__ Entry shared[OWN][THREADS];
  const bool takes_lower = !(threadIdx.x & distance) == ascends;
  if (distance < 32) {
    EACH (i, OWN) {
      Entry other;
      EACH (w, ENTRY_WORDS) other.words[w] = __shfl_xor_sync(~0u, own[i].words[w], distance);
      own[i] = chosen(own[i], other, takes_lower);
    }
  } else {
    __syncthreads();
    EACH (i, OWN) shared[i][threadIdx.x] = own[i];
    __syncthreads();
    EACH (i, OWN) own[i] = chosen(own[i], shared[i][threadIdx.x ^ distance], takes_lower);
  }
}

__forceinline__ void order(Entry &first, Entry &second, bool ascends) {
  const Entry was_first = first;
  if ((second < first) == ascends) first = second, second = was_first;
}

extern "C" __global__ void __launch_bounds__(THREADS) sort(const __grid_constant__ Args a) {
  const Index slot = (Index(blockIdx.x) * THREADS + threadIdx.x) * OWN;
  const Index line = slot / SPAN / RUNS, run = slot / SPAN % RUNS;
  const u32 at = slot % SPAN;
  const Index first = run * SPAN + at;
  Entry own[OWN];
  await_inputs();
  EACH (i, OWN) {
    Wide<T> x[1];
    read(a, min(line, LINES - 1) / INNER, min(first + i, LENGTH - 1), line % INNER, x);
    own[i] = entry_of(x[0], first + i);
    EACH (w, ENTRY_WORDS) own[i].words[w] |= first + i < LENGTH ? 0 : ~0ull;
  }
  order(own[0], own[1], true);
  order(own[2], own[3], false);
#pragma unroll 1
  for (u32 size = OWN; size <= SPAN; size *= 2) {
    const bool ascends = !(at & size);
#pragma unroll 1
    for (u32 distance = size / OWN / 2; distance; distance /= 2)
      meet_thread(own, distance, ascends);
    EACH (i, 2) order(own[i], own[i + 2], ascends);
    EACH (i, 2) order(own[2 * i], own[2 * i + 1], ascends);
  }
  EACH (i, OWN)
    if (slot < SLOTS && first + i < LENGTH) deliver(a, line, run, at + i, own[i]);
}
