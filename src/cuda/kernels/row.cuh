// One row of a norm or a softmax. A thread holds HELD groups of lanes in registers, or with HELD 0
// reads its groups again in each pass.
#pragma once
#include "await.cuh"
#include "row_thread.cuh"

struct Row : RowThread {
  float held[HELD ? HELD : 1][LANES];

  // Past the end it is the last group, so that loads need no branch.
  __forceinline__ Index held_group(int i) const { return min(first + i * STRIDE, GROUPS - 1); }

  __forceinline__ void load() {
    start_next();
    await_inputs_after(a, index | first);
#ifdef CHECKS
    bool has_nan = false;
    EACH (i, HELD)
      read_quietly(a, index, held_group(i), held[i]), has_nan |= held[i][0] != held[i][0];
#pragma unroll 1
    for (int i = 0; has_nan && i < HELD; i++) {
      float again[LANES];
      read(a, index, held_group(i), again);
    }
#else
    EACH (i, HELD) read(a, index, held_group(i), held[i]);
#endif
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

  // Combines term(x) over the row. `term` may change what is held.
  template <class Combine, class Term>
  __forceinline__ float fold(float neutral, Combine combine, Term term) {
    float totals[2] = {neutral, neutral};
    each([&](int, Index, float(&x)[LANES]) {
      EACH (lane, LANES) totals[lane % 2] = combine(totals[lane % 2], term(x[lane]));
    });
    return gather<Term>(combine(totals[0], totals[1]), neutral, combine);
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
