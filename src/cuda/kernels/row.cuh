// One row, spread over ROW_THREADS threads. Each holds HELD groups of lanes in registers, or with
// HELD 0 reads its groups again in each pass.
#pragma once

struct Row {
  const Args &a;
  const Index first = threadIdx.x % ROW_THREADS;
  const Index wanted = Index(blockIdx.x) * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS;
  const Index index =
      min(wanted, ROWS - 1);  // surplus threads repeat the last row, and store nothing
  float held[HELD ? HELD : 1][LANES];

  __forceinline__ explicit Row(const Args &args) : a(args) {
    await_inputs();
    EACH (i, HELD) read(a, index, min(first + i * ROW_THREADS, GROUPS - 1), held[i]);
  }

  // Calls visit(group, lanes) for each group of this thread.
  template <class Visit>
  __forceinline__ void each(Visit visit) {
    EACH (i, HELD)
      if (first + i * ROW_THREADS < GROUPS) visit(first + i * ROW_THREADS, held[i]);
    if (HELD) return;
    for (Index group = first; group < GROUPS; group += ROW_THREADS) {
      read(a, index, group, held[0]);
      visit(group, held[0]);
    }
  }

  // Combines term(x) over the row.
  template <class Combine, class Term>
  __forceinline__ float fold(float total, Combine combine, Term term) {
    each([&](Index, const float(&x)[LANES]) {
      EACH (lane, LANES) total = combine(total, term(x[lane]));
    });
    total = warp_combine<(ROW_THREADS < 32 ? ROW_THREADS : 32)>(total, combine);
    if constexpr (ROW_THREADS > 32) {
      constexpr int warps = ROW_THREADS / 32;
      __shared__ float partial[THREADS / 32];
      __syncthreads();
      if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = total;
      __syncthreads();
      total = warp_combine<warps>(partial[threadIdx.x / ROW_THREADS * warps + threadIdx.x % warps],
                                  combine);
    }
    return total;
  }

  // Writes each group as compute(group, lanes) leaves it. All of it is computed before the first
  // store, so that no load waits behind one.
  template <class Compute>
  __forceinline__ void finish(Compute compute) {
    if (wanted != index) return;
    if (HELD) each([&](Index group, float(&x)[LANES]) { compute(group, x); });
    each([&](Index group, float(&x)[LANES]) {
      if (!HELD) compute(group, x);
      write(a, index, group, x);
    });
  }
};
