// A thread slides the taps of a few channels over a run of tokens. That of a sequence's first run
// is the only one to read its state, and also writes the next.
#include "await.cuh"
#include "sequences.cuh"

constexpr int REACH = (TAPS - 1) * DILATION, TOGETHER = 4;  // tokens that are read at once
static_assert(REACH <= RUN);

using Sample = float[LANES];

struct Taps {
  Sample weights[TAPS], bias;

  __forceinline__ void read(const Args &a, Index group) {
    EACH (tap, TAPS) read_weight(a, tap, group, weights[tap]);
    read_bias(a, group, bias);
  }

  __forceinline__ Lanes<T, LANES> apply(const Sample *window) const {
    Lanes<T, LANES> out;
    EACH (lane, LANES) {
      float sum = 0;
      EACH (tap, TAPS) sum += weights[tap][lane] * window[tap * DILATION][lane];
      sum += bias[lane];
      out.lanes[lane] = convert<T>(ACTIVATES ? __fdividef(sum, 1 + expf(-sum)) : sum);
    }
    return out;
  }
};

// A state has each channel's samples side by side.
__forceinline__ void read_past(const Args &a, Index sequence, Index group, Sample *out) {
  EACH (i, REACH) {
    Sample x;
    read_state(a, sequence, group * REACH + i, x);
    EACH (e, LANES) out[(i * LANES + e) % REACH][(i * LANES + e) / REACH] = x[e];
  }
}

__forceinline__ void write_state(const Args &a, const Run<RUN> &run, Index group,
                                 const Sample *past) {
  const Index length = run.end - run.start;
  Sample last[REACH];
  EACH (i, REACH) {
    if (length) read_x(a, run.start + max(length + i, Index(REACH)) - REACH, group, last[i]);
    EACH (shift, REACH - i)
      EACH (lane, LANES) last[i][lane] = length == shift ? past[i + shift][lane] : last[i][lane];
  }
  EACH (i, REACH) {
    Lanes<T, LANES> x;
    EACH (e, LANES) x.lanes[e] = convert<T>(last[(i * LANES + e) % REACH][(i * LANES + e) / REACH]);
    store(NEW_STATE, (run.sequence * GROUPS + group) * REACH + i, x);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) causal_conv(const __grid_constant__ Args a) {
  const Index blocks = (GROUPS + THREADS - 1) / THREADS, slot = blockIdx.x / blocks;
  const Index wanted = blockIdx.x % blocks * THREADS + threadIdx.x, group = min(wanted, GROUPS - 1);
  Taps taps;
  start_next();
  if (CONSTANT_TAPS) taps.read(a, group);
  await_inputs_after(a, slot | group);
  if (wanted != group) return;
  if (!CONSTANT_TAPS) taps.read(a, group);

  const Run<RUN> run(a, slot);
  Sample window[REACH + TOGETHER];
  const auto read_ahead = [&](int done) {
    EACH (i, TOGETHER) read_x(a, run.token(done + i), group, window[REACH + i]);
  };
  if (run.count) read_ahead(0);
  if (run.first == run.start) {
    read_past(a, run.sequence, group, window);
    write_state(a, run, group, window);
  } else if (run.count) {
    EACH (i, REACH) read_x(a, opaque(run.first - REACH) + i, group, window[i]);
  }
#pragma unroll 1
  for (int done = 0; done < run.count; done += TOGETHER) {
    if (done) read_ahead(done);
    EACH (i, TOGETHER)
      if (done + i < run.count)
        store(OUTPUT, (run.first + done + i) * GROUPS + group, taps.apply(window + i));
    EACH (i, REACH)
      EACH (lane, LANES) window[i][lane] = window[i + TOGETHER][lane];
  }
}
