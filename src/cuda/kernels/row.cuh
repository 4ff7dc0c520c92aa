// One row, spread over ROW_THREADS threads (a power of two up to a warp, or whole warps) in each of
// the PARTS blocks of a cluster. A thread holds HELD groups of lanes in registers, or with HELD 0
// reads its groups again in each pass.
#pragma once
#include "await.cuh"
#if PARTS > 1
#include "hopper.cuh"
#endif

struct Row {
  static constexpr int STRIDE = ROW_THREADS * PARTS;
  const Args &a;
  const Index first = threadIdx.x % ROW_THREADS + (PARTS > 1 ? blockIdx.y * ROW_THREADS : 0);
  const Index wanted = Index(blockIdx.x) * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS;
  // Surplus threads repeat the last row, and store nothing.
  const Index index = min(wanted, ROWS - 1);
  float held[HELD ? HELD : 1][LANES];

  // Past the end it is the last group, so that loads need no branch.
  __forceinline__ Index held_group(int i) const { return min(first + i * STRIDE, GROUPS - 1); }

  __forceinline__ void load() {
    start_next();
    await_inputs_after(a, index | first);
    EACH (i, HELD) read(a, index, held_group(i), held[i]);
  }

  // Calls visit(i, group, lanes) for each group of this thread; `i` is its place among those held.
  template <class Visit>
  __forceinline__ void each(Visit visit) {
    EACH (i, HELD)
      if (first + i * STRIDE < GROUPS) visit(i, first + i * STRIDE, held[i]);
    if (HELD) return;
#pragma unroll 4
    for (Index group = first; group < GROUPS; group += STRIDE) {
      read(a, index, group, held[0]);
      visit(0, group, held[0]);
    }
  }

  // Combines term(x) over the row. `term` may change what is held. Each use has shared memory of
  // its own, as the type of `term` is new.
  template <class Combine, class Term>
  __forceinline__ float fold(float neutral, Combine combine, Term term) {
    float totals[2] = {neutral, neutral};
    each([&](int, Index, float(&x)[LANES]) {
      EACH (lane, LANES) totals[lane % 2] = combine(totals[lane % 2], term(x[lane]));
    });
    float total =
        warp_combine<(ROW_THREADS < 32 ? ROW_THREADS : 32)>(combine(totals[0], totals[1]), combine);
    if constexpr (ROW_THREADS > 32) {
      constexpr int WARPS = (ROW_THREADS + 31) / 32;
      __shared__ __align__(16) float partials[THREADS / ROW_THREADS][WARPS];
      float(&own)[WARPS] = partials[threadIdx.x / ROW_THREADS];
      const int lane = threadIdx.x % 32;
      if (!lane) own[threadIdx.x % ROW_THREADS / 32] = total;
      __syncthreads();
      if (WARPS > 8) {
        total = warp_combine<32>(lane < WARPS ? own[lane] : neutral, combine);
      } else {
        total = own[0];
        EACH (warp, WARPS - 1) total = combine(total, own[warp + 1]);
      }
    }
#if PARTS > 1
    __shared__ float parts[PARTS];
    cluster_meet();  // a block's memory exists only once it has started
    if (threadIdx.x < PARTS) in_block(parts, threadIdx.x)[blockIdx.y] = total;
    cluster_sync();
    total = warp_combine<PARTS>(parts[threadIdx.x % PARTS], combine);
#endif
    return total;
  }

  // Writes each group as compute(i, group, lanes) leaves it. All of it is computed before the first
  // store, so that no load waits behind one.
  template <class Compute>
  __forceinline__ void finish(Compute compute) {
    if (wanted != index) return;
    EACH (i, HELD) compute(i, held_group(i), held[i]);
    each([&](int, Index group, float(&x)[LANES]) {
      if (!HELD) compute(0, group, x);
      write(a, index, group, x);
    });
  }
};
