// The selective scan. PARTS lanes share a channel, and hold its state in registers. `sizes` has the
// tokens, batch, heads and channels, and then the strides of those axes in each operand.
//
// Floor: an exponential for each token and element of the state.
constexpr int OWN = (STATE_SIZE + PARTS - 1) / PARTS;
#define ELEMENT (n * PARTS + part)
#define EACH_ELEMENT UNROLL for (int n = 0; n < OWN; n++) if (ELEMENT < STATE_SIZE)

const int tokens = sizes[0], heads = sizes[2], channels = sizes[3];
const int all = sizes[1] * heads * channels, part = thread_index_in_simdgroup % PARTS;
const int group = threadgroup_position_in_grid.x * 4 + simdgroup_index_in_threadgroup;
// Lanes past the last channel repeat it, as all take part in the sums.
const int wanted = group * (32 / PARTS) + thread_index_in_simdgroup / PARTS;
const int channel = min(wanted, all - 1);
int at[5];
UNROLL for (int i = 0; i < 5; i++)
  at[i] = channel / (heads * channels) * sizes[4 * i + 5] +
          channel / channels % heads * sizes[4 * i + 6] + channel % channels * sizes[4 * i + 7];
float held[OWN] = {};
EACH_ELEMENT held[n] = state[channel * STATE_SIZE + ELEMENT];

for (int t = 0; t < tokens; t++) {
  float answer = 0;
  EACH_ELEMENT {
    const float gate = steps[at[0]] * rate[at[1] + ELEMENT];
    held[n] *= EXPONENTIAL ? precise::exp(gate) : gate;
    held[n] += value[at[2]] * key[at[3] + ELEMENT];
    answer += held[n] * query[at[4] + ELEMENT];
  }
  for (int apart = 1; apart < PARTS; apart *= 2) answer += simd_shuffle_xor(answer, ushort(apart));
  if (part == 0 && wanted < all) out[t * all + channel] = answer;
  UNROLL for (int i = 0; i < 5; i++) at[i] += sizes[4 * i + 4];
}

if (wanted < all) {
  EACH_ELEMENT out[(tokens + ELEMENT) * all + channel] = held[n];
}
