// All steps of an LSTM or GRU. A cluster of blocks takes one sequence in one direction. Each block
// owns UNITS of the hidden units and keeps their weights in shared memory; after each
// step it hands its part of the state to all blocks of the cluster.
constexpr int ROWS = GATES * UNITS, ROW_THREADS = 8,
              ROW_STRIDE = (HIDDEN + 31) / 32 * 32 + ROW_THREADS;

__forceinline__ void meet() {
#if CLUSTER > 1
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
#else
  __syncthreads();
#endif
}

__forceinline__ void share(float *place, float value) {
#if CLUSTER > 1
  EACH (block, CLUSTER) {
    asm volatile(
        "{.reg .u32 at; mapa.shared::cluster.u32 at, %0, %1; st.shared::cluster.f32 [at], %2;}" ::
            "r"(u32(__cvta_generic_to_shared(place))),
        "r"(block), "f"(value)
        : "memory");
  }
#else
  *place = value;
#endif
}

template <class Read, class... Indices>
__forceinline__ float value_of(Read read, const Args &a, Indices... at) {
  float value[1];
  read(a, at..., value);
  return value[0];
}

extern "C" __global__ void __launch_bounds__(THREADS) recurrence(const __grid_constant__ Args a) {
  extern __shared__ float kept[];  // [ROWS][ROW_STRIDE]
  __shared__ float state[2][HIDDEN], sums[ROWS];
  const Index first = blockIdx.x % CLUSTER * UNITS, batch = blockIdx.x / CLUSTER,
              direction = blockIdx.y;
  const Index unit = first + threadIdx.x;
  const bool owns_unit = threadIdx.x < UNITS && unit < HIDDEN;
  const auto weight = [&](int row, int k) {
    return value_of(read_weight, a, direction,
                    row / UNITS * HIDDEN + min(first + row % UNITS, HIDDEN - 1), k);
  };
  if (!CONSTANT_WEIGHTS) await_inputs();
#pragma unroll 8
  for (int i = threadIdx.x; i < ROWS * HIDDEN; i += THREADS)
    kept[i / HIDDEN * ROW_STRIDE + i % HIDDEN] = weight(i / HIDDEN, i % HIDDEN);
  if (CONSTANT_WEIGHTS) await_inputs();

  for (int i = threadIdx.x; i < HIDDEN; i += THREADS)
    state[0][i] = value_of(read_hidden, a, direction, batch, i);
  // An LSTM's cell, or the bias that a GRU adds before its reset gate.
  float extra = owns_unit ? value_of(read_extra, a, direction, batch, unit) : 0;
  i64 length[1];
  read_length(a, batch, length);
  meet();
  for (Index step = 0; step < length[0]; step++) {
    const Index time = direction || REVERSE ? length[0] - 1 - step : step;
    const float *hidden = state[step % 2];
    float inputs[GATES];
    if (owns_unit)
      EACH (gate, GATES)
        inputs[gate] = value_of(read_input, a, time, batch, direction, gate * HIDDEN + unit);
    for (int top = 0; top < ROWS; top += THREADS / ROW_THREADS) {
      const int row = min(top + threadIdx.x / ROW_THREADS, ROWS - 1);
      float sum = 0;
#pragma unroll 8
      for (int k = threadIdx.x % ROW_THREADS; k < HIDDEN; k += ROW_THREADS)
        sum += kept[row * ROW_STRIDE + k] * hidden[k];
      sum = warp_combine<ROW_THREADS>(sum, Sum());
      if (threadIdx.x % ROW_THREADS == 0 && top + threadIdx.x / ROW_THREADS < ROWS) sums[row] = sum;
    }
    __syncthreads();
    if (owns_unit) {
      const auto gate = [&](int i) { return inputs[i] + sums[i * UNITS + threadIdx.x]; };
      float next;
      if constexpr (GATES == 4) {
        extra = op_sigmoid(gate(2)) * extra + op_sigmoid(gate(0)) * tanhf(gate(GATES - 1));
        next = op_sigmoid(gate(1)) * tanhf(extra);
      } else {
        const float update = op_sigmoid(gate(0));
        const float candidate =
            tanhf(inputs[2] + op_sigmoid(gate(1)) * (sums[2 * UNITS + threadIdx.x] + extra));
        next = (1 - update) * candidate + update * hidden[unit];
      }
      share(&state[1 - step % 2][unit], next);
      write(a, time, direction, batch, unit, {next});
    }
    meet();
  }
  if (!owns_unit) return;
  for (Index time = length[0]; time < STEPS; time++) write(a, time, direction, batch, unit, {0.0f});
  write(a, STEPS, direction, batch, unit, {state[length[0] % 2][unit]});
  write(a, STEPS + 1, direction, batch, unit, {extra});
}
