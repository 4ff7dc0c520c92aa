// Any reductions over the same rows, with the elementwise work before, between and after them. The
// terms of each stage may use the totals of those before it. A thread keeps what HELD groups of
// lanes hand on in registers, or with HELD 0 computes it again in each stage.
//
// With ACROSS, the tensor is [outer, GROUPS, ACROSS groups of lanes], and rows run down its middle
// axis: each lane has totals of its own.
#include "await.cuh"

#ifdef ACROSS
#define AT(group) row.index / ACROSS, group, row.index % ACROSS

struct RowThread {
  static constexpr int STRIDE = ROW_THREADS, WIDTH = THREADS / ROW_THREADS;
  const Args &a;
  const Index first = threadIdx.x / WIDTH, wanted = Index(blockIdx.x) * WIDTH + threadIdx.x % WIDTH;
  const Index index = min(wanted, ROWS - 1);
};

template <class Use, class Combine>
__forceinline__ void gather(const RowThread &, float (&totals)[OWN], float, Combine combine) {
  constexpr int WIDTH = RowThread::WIDTH, SPAN = WIDTH < 32 ? 32 : WIDTH, SPANS = THREADS / SPAN;
  UNROLL
  for (int step = 16; step >= WIDTH; step /= 2)
    EACH (i, OWN) totals[i] = combine(totals[i], __shfl_xor_sync(~0u, totals[i], step));
  if constexpr (SPANS > 1) {
    __shared__ Lanes<float, OWN> partials[SPANS][WIDTH];
    if (threadIdx.x % SPAN < WIDTH)
      EACH (i, OWN) partials[threadIdx.x / SPAN][threadIdx.x % WIDTH].lanes[i] = totals[i];
    __syncthreads();
    EACH (span, SPANS) {
      const auto partial = partials[span][threadIdx.x % WIDTH];
      EACH (i, OWN) totals[i] = span ? combine(totals[i], partial.lanes[i]) : partial.lanes[i];
    }
  }
}
#else
#include "row_thread.cuh"
#define AT(group) row.index, group

template <class Use, class Combine>
__forceinline__ void gather(const RowThread &row, float (&totals)[1], float neutral,
                            Combine combine) {
  totals[0] = row.gather<Use>(totals[0], neutral, combine);
}
#endif

constexpr int SLOTS = HELD ? HELD : 1;
constexpr bool LOADS_EARLY = HAS_ROOM && HELD;

__forceinline__ Index place_of(const RowThread &row, int i) { return row.first + i * row.STRIDE; }

// Past the end it is the last group, so that loads need no branch.
__forceinline__ Index held_group(const Args &a, const RowThread &row, int i) {
  return min(place_of(row, i), GROUPS - 1);
}

// Runs the stages before STAGE on one group, for what they hand on.
template <int STAGE>
__forceinline__ void recall(const Args &a, const RowThread &row, Index group, const Totals &totals,
                            Kept &kept) {
  if constexpr (STAGE > 0) {
    float unused[LANES];
    recall<STAGE - 1>(a, row, group, totals, kept);
    terms(Stage<STAGE - 1>(), a, AT(group), totals, kept, unused);
  }
}

template <int STAGE>
__forceinline__ void reduce_from(const Args &a, const RowThread &row, Totals &totals,
                                 Kept (&kept)[SLOTS]) {
  const auto combine = [](float x, float y) { return COMBINED; };
  float partial[LANES], next[SLOTS][LANES];
  EACH (lane, LANES) partial[lane] = NEUTRAL;
  EACH (i, HELD) terms(Stage<STAGE>(), a, AT(held_group(a, row, i)), totals, kept[i], next[i]);
#if WRITES_ELEMENTS
  EACH (i, STAGE == 0 && LOADS_EARLY ? HELD : 0) write_early(a, AT(held_group(a, row, i)), kept[i]);
#endif
  EACH (i, HELD)
    if (place_of(row, i) < GROUPS)
      EACH (lane, LANES) partial[lane] = combine(partial[lane], next[i][lane]);
  if constexpr (!HELD) {
#pragma unroll 4
    for (Index group = row.first; group < GROUPS; group += row.STRIDE) {
      recall<STAGE>(a, row, group, totals, kept[0]);
      terms(Stage<STAGE>(), a, AT(group), totals, kept[0], next[0]);
      EACH (lane, LANES) partial[lane] = combine(partial[lane], next[0][lane]);
    }
  }
  EACH (lane, LANES)
    totals[STAGE][lane % OWN] =
        lane < OWN ? partial[lane] : combine(totals[STAGE][0], partial[lane]);
  gather<Stage<STAGE>>(row, totals[STAGE], NEUTRAL, combine);
  if constexpr (STAGE + 1 < STAGES) reduce_from<STAGE + 1>(a, row, totals, kept);
}

extern "C" __global__ void __launch_bounds__(THREADS) reductions(const __grid_constant__ Args a) {
  const RowThread row{a};
  Totals totals = {};
  Kept kept[SLOTS];
  start_next();
  await_inputs_after(a, row.index | row.first);
  reduce_from<0>(a, row, totals, kept);
  if (row.wanted != row.index) return;
#if WRITES_ELEMENTS
  // All is computed before the first store, so that no load waits behind one.
  decltype(write_value(a, AT(0), totals, kept[0])) results[SLOTS];
  EACH (i, HELD) {
    if (!LOADS_EARLY) write_early(a, AT(held_group(a, row, i)), kept[i]);
    results[i] = write_value(a, AT(held_group(a, row, i)), totals, kept[i]);
  }
  EACH (i, HELD)
    if (place_of(row, i) < GROUPS) write_store(a, AT(place_of(row, i)), results[i]);
  if constexpr (!HELD) {
#pragma unroll 2
    for (Index group = row.first; group < GROUPS; group += row.STRIDE) {
      recall<STAGES>(a, row, group, totals, kept[0]);
      write_early(a, AT(group), kept[0]);
      write(a, AT(group), totals, kept[0]);
    }
  }
#else
  if (!row.first) write(a, row.index, totals);
#endif
}
