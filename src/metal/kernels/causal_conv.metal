// A causal convolution. `out` is the output and then the next state, with a thread for each element.
//
// Floor: reading and writing each sample once.
const int tokens = sizes[0], sequences = sizes[1], channels = sizes[2], taps = sizes[3];
const int dilation = sizes[4], held = (taps - 1) * dilation;
const int group = threadgroup_position_in_grid.x * 4 + simdgroup_index_in_threadgroup;
const int place = group * 32 + thread_index_in_simdgroup, in_state = place - tokens * channels;
#define START(sequence) (HAS_BOUNDS ? int(bounds[sequence]) : (sequence) * (tokens / sequences))
// Before its sequence's start, a sample is in the state.
#define SAMPLE(offset)                                                                 \
  ((offset) < 0 ? float(state[(sequence * channels + channel) * held + held + (offset)]) \
                : float(x[(START(sequence) + (offset)) * channels + channel]))

if (in_state < 0) {
  const int token = place / channels, channel = place % channels;
  int sequence = 0;
  for (int last = sequences - 1; sequence < last;) {
    const int middle = last - (last - sequence) / 2;
    if (START(middle) <= token) {
      sequence = middle;
    } else {
      last = middle - 1;
    }
  }
  const int first = token - START(sequence) - held;
  float sum = 0;
  for (int j = 0; j < taps; j++) sum += weight[j * channels + channel] * SAMPLE(first + j * dilation);
  sum += shift[channel];
  out[place] = OUTPUT(ACTIVATES ? sum / (1 + precise::exp(-sum)) : sum);
} else if (in_state < sequences * channels * held) {
  const int sequence = in_state / held / channels, channel = in_state / held % channels;
  out[place] = OUTPUT(SAMPLE(START(sequence + 1) - START(sequence) - held + in_state % held));
}
