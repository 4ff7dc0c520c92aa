// Convolution with few inputs to a group, depthwise above all, without tensor cores. A thread sums
// LANES channels of RUN neighbouring outputs, whose windows overlap in its registers. A block takes
// a slab of channels, whose weights it holds in shared memory, and runs that lie above one another.
#include "prefetch.cuh"

constexpr int SLAB = SLAB_THREADS * LANES, DEPTH = TAPS_Z * TAPS_Y * TAPS_X * INPUTS;
constexpr bool IS_DEPTHWISE = INPUTS == 1 && OUTPUTS == 1;
// Otherwise the lanes lie in one group, and share each input.
constexpr int INPUT_LANES = IS_DEPTHWISE ? LANES : 1;
constexpr int SPAN = (RUN - 1) * STRIDE_X + (TAPS_AT_ONCE - 1) * DILATION_X + 1;

// `line` points at the first input of these lanes in a line of the image.
__forceinline__ void add_line(const Args &a, float (&sums)[RUN][LANES], const T *line, bool inside,
                              Index left, const float *weights) {
  Lanes<T, INPUT_LANES> held[SPAN];
  EACH (i, SPAN) {
    held[i] = {};
    if (inside && left + i < IN_X)
      held[i] = load<INPUT_LANES>(line + (left + i) * (GROUPS * INPUTS), 0);
  }
  EACH (tap, TAPS_AT_ONCE) {
    const auto weight = load<LANES>(weights + tap * INPUTS * SLAB, 0);
    EACH (i, RUN)
      EACH (lane, LANES)
        sums[i][lane] += weight.lanes[lane] *
                         widen(held[i * STRIDE_X + tap * DILATION_X].lanes[lane % INPUT_LANES]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) conv_direct(const __grid_constant__ Args a) {
  extern __shared__ __align__(16) float weights[];  // [DEPTH, SLAB]
  constexpr Index CHANNELS = GROUPS * OUTPUTS, SLABS = (CHANNELS + SLAB - 1) / SLAB;
  const Index first = blockIdx.x % SLABS * SLAB, own = threadIdx.x % SLAB_THREADS * LANES;
  if (!CONSTANT_WEIGHTS) await_inputs();
#pragma unroll 4
  for (int i = threadIdx.x; i < DEPTH * SLAB; i += THREADS)
    weights[i] = widen(WEIGHT[min(first + i % SLAB, CHANNELS - 1) * DEPTH + i / SLAB]);
  PREFETCH_BIASES(min(first + own, CHANNELS - 1));
  __syncthreads();

  const Index run =
      Index(blockIdx.x / SLABS) * (THREADS / SLAB_THREADS) + threadIdx.x / SLAB_THREADS;
  const Index runs_across = (OUT_X + RUN - 1) / RUN, channel = first + own;
  const Index y = run % OUT_Y, x = run / OUT_Y % runs_across * RUN,
              plane = run / OUT_Y / runs_across;
  if (CONSTANT_WEIGHTS) await_inputs();
  if (channel >= CHANNELS || plane >= BATCH * OUT_Z) return;

  float sums[RUN][LANES] = {};
#pragma unroll(TAPS_Z *TAPS_Y *SPAN <= 48 ? TAPS_Z * TAPS_Y : 1)
  for (int tap = 0; tap < TAPS_Z * TAPS_Y; tap++) {
    const Index in_z = plane % OUT_Z * STRIDE_Z + tap / TAPS_Y * DILATION_Z - BEFORE_Z;
    const Index in_y = y * STRIDE_Y + tap % TAPS_Y * DILATION_Y - BEFORE_Y;
    const T *line = INPUT +
                    ((plane / OUT_Z * IN_Z + in_z) * IN_Y + in_y) * IN_X * (GROUPS * INPUTS) +
                    channel / OUTPUTS * INPUTS;
    for (int tap_x = 0; tap_x < TAPS_X; tap_x += TAPS_AT_ONCE)
      for (int input = 0; input < INPUTS; input++)
        add_line(a, sums, line + input, in_z < IN_Z && in_y < IN_Y,
                 x * STRIDE_X + tap_x * DILATION_X - BEFORE_X,
                 weights + ((tap * TAPS_X + tap_x) * INPUTS + input) * SLAB + own);
  }
  const Index row = (plane * OUT_Y + y) * OUT_X + x;
  decltype(write_value(a, 0, 0, sums[0])) results[RUN];
  EACH (i, RUN) {  // without branches, so that the epilogue's loads are in flight together
    const bool inside = x + i < OUT_X;
    EACH (lane, LANES) sums[i][lane] = inside ? sums[i][lane] : sums[0][lane];
    results[i] = write_value(a, inside ? row + i : row, channel / LANES, sums[i]);
  }
  EACH (i, RUN)
    if (x + i < OUT_X) write_store(a, row + i, channel / LANES, results[i]);
}
