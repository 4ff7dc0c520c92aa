// The gated delta rule, a token at a time: for decoding, and for the forms that have no chunks.
// A SIMD-group holds COLUMNS value columns of one head of one sequence in registers, laid out so
// that neighbouring lanes read neighbouring elements of the state.
//
// Floor of one token: reading and writing the state once.
constexpr int PARTS = 32 / COLUMNS, OWN = (KEY_SIZE + PARTS - 1) / PARTS;
#define SUM_OF_PARTS(x) \
  for (int apart = COLUMNS; apart < 32; apart *= 2) x += simd_shuffle_xor(x, ushort(apart))
#define ROW (n * PARTS + part)
#define EACH_ROW UNROLL for (int n = 0; n < OWN; n++) if (ROW < KEY_SIZE)

const int lane = thread_index_in_simdgroup, group = simdgroup_index_in_threadgroup;
const int sequences = sizes[1], heads = sizes[2], query_heads = sizes[3], key_heads = sizes[4];
const int width = sizes[5], slabs = (width + 4 * COLUMNS - 1) / (4 * COLUMNS);
const int place = threadgroup_position_in_grid.x, which = place / slabs;
const int sequence = which / heads, head = which % heads;
const int first = HAS_BOUNDS ? int(bounds[sequence]) : sequence * sizes[0];
const int count = HAS_BOUNDS ? int(bounds[sequence + 1]) - first : sizes[0];
const int output_heads = max(heads, query_heads), sharing = output_heads / heads;
const float scale = numbers[0], epsilon = numbers[1];
const int updates_start = sequences * heads * KEY_SIZE * width;
const int output_start = updates_start + sequences * CAPTURED * heads * width;

// Lanes past the last column repeat it, as all take part in the sums.
const int part = lane / COLUMNS, wanted = (place % slabs * 4 + group) * COLUMNS + lane % COLUMNS;
const int column = min(wanted, width - 1), row_stride = VALUE_MAJOR ? 1 : width;
const int in_state = which * KEY_SIZE * width + column * (VALUE_MAJOR ? KEY_SIZE : 1);
const int in_updates = updates_start + (sequence * CAPTURED * heads + head) * width + column;
const bool writes = part == 0 && wanted < width;
float held[OWN] = {};
EACH_ROW held[n] = state[in_state + ROW * row_stride];

for (int t = 0; t < count; t++) {
  const int token = first + t, at = token * heads + head;
  const int at_key = (token * key_heads + head / (heads / key_heads)) * KEY_SIZE;
  const float gate = BY_CHANNEL ? 1.0f : precise::exp(decay[at]);
  float recall = 0, squares = 0;
  EACH_ROW {
    const float k = float(key[at_key + ROW]);
    held[n] *= BY_CHANNEL ? precise::exp(decay[at * KEY_SIZE + ROW]) : gate;
    recall += k * held[n], squares += k * k;
  }
  if (HAS_BETA) SUM_OF_PARTS(recall);
  if (NORMALIZES) SUM_OF_PARTS(squares);
  const float key_factor = NORMALIZES ? precise::rsqrt(squares + epsilon) : 1.0f;
  float update = float(value[at * width + column]);
  if (HAS_BETA) update = beta[at] * (update - key_factor * recall);
  if (t < CAPTURED && writes) out[in_updates + t * heads * width] = update;
  update *= key_factor;
  EACH_ROW held[n] += float(key[at_key + ROW]) * update;

  for (int reader = head * sharing; reader < (head + 1) * sharing; reader++) {
    const int at_query = (token * query_heads + reader / (output_heads / query_heads)) * KEY_SIZE;
    float answer = 0;
    squares = 0;
    EACH_ROW {
      const float q = float(query[at_query + ROW]);
      answer += q * held[n], squares += q * q;
    }
    SUM_OF_PARTS(answer);
    if (NORMALIZES) SUM_OF_PARTS(squares);
    answer *= scale * (NORMALIZES ? precise::rsqrt(squares + epsilon) : 1.0f);
    if (writes) out[output_start + (token * output_heads + reader) * width + column] = answer;
  }
}

if (wanted < width) {
  EACH_ROW out[in_state + ROW * row_stride] = held[n];
}
for (int t = count; t < CAPTURED && writes; t++) out[in_updates + t * heads * width] = 0.0f;
