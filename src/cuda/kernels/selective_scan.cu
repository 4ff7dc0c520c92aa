// PARTS lanes share a channel, and hold its state in registers. Tokens go in runs whose loads are
// in flight together, as only one multiply-add of each waits for the token before.
constexpr int OWN = (SIZE + PARTS - 1) / PARTS, RUN = 16 / OWN;

struct Channel {
  Index batch, head, number;

  // An element of an operand that has only the axes in the bit set AXES.
  template <int AXES, class Read>
  __forceinline__ float element(Read read, const Args &a, Index token, Index i) const {
    float value[1];
    read(a, AXES & 1 ? token : 0, AXES & 2 ? batch : 0, AXES & 4 ? head : 0, AXES & 8 ? number : 0,
         AXES & 16 ? i : 0, value);
    return value[0];
  }
};
#define READ(name, token, i) c.element<read_##name##_AXES>(read_##name, a, token, i)

extern "C" __global__ void __launch_bounds__(THREADS)
    selective_scan(const __grid_constant__ Args a) {
  // Lanes past the last channel or element repeat it, as all take part in the sums.
  const Index wanted = Index(blockIdx.x) * (THREADS / PARTS) + threadIdx.x / PARTS;
  const Index own = wanted < ALL_CHANNELS ? wanted : ALL_CHANNELS - 1;
  const Channel c = {own / CHANNELS / HEADS, own / CHANNELS % HEADS, own % CHANNELS};
  const int part = threadIdx.x % PARTS;
  float state[OWN][1];
  await_inputs();
  EACH (n, OWN) read_state(a, c.batch, c.head, c.number, min(n * PARTS + part, SIZE - 1), state[n]);

  for (Index first = 0; first < TOKENS; first += RUN) {
    float gates[RUN][OWN], inputs[RUN][OWN], queries[RUN][OWN], sums[RUN];
    EACH (r, RUN)
      EACH (n, OWN) {
        const Index token = first + r < TOKENS ? first + r : TOKENS - 1;
        const int i = min(n * PARTS + part, SIZE - 1);
        gates[r][n] = READ(step, token, 0) * READ(rate, token, i);
        if (EXPONENTIAL) gates[r][n] = expf(gates[r][n]);
        inputs[r][n] = READ(value, token, 0) * READ(key, token, i);
        queries[r][n] = READ(query, token, i);
      }
    EACH (r, RUN) {
      sums[r] = 0;
      EACH (n, OWN) {
        if (first + r < TOKENS) state[n][0] = gates[r][n] * state[n][0] + inputs[r][n];
        if (n * PARTS + part < SIZE) sums[r] += state[n][0] * queries[r][n];
      }
      sums[r] = warp_combine<PARTS>(sums[r], Sum());
    }
    EACH (r, RUN)
      if (part == r % PARTS && wanted == own && first + r < TOKENS)
        write(a, first + r, c.batch, c.head, c.number, {sums[r]});
  }
  EACH (n, OWN)
    if (wanted == own && n * PARTS + part < SIZE)
      write(a, TOKENS + n * PARTS + part, c.batch, c.head, c.number, state[n]);
}
