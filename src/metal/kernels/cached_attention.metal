// A few queries attend to a cache in place. A threadgroup takes one head of one query; its
// SIMD-groups take the visible rows in turns, each with a running softmax, and are joined at the end.
// With APPENDS, the queries' own rows are read from `new_keys` and `new_values`, not from the cache.
//
// Floor: reading the visible rows once.
constexpr int OWN_KEYS = (KEY_SIZE + 31) / 32, OWN_VALUES = (VALUE_SIZE + 31) / 32;
#define ELEMENT (32 * n + lane)
#define EACH_KEY UNROLL for (int n = 0; n < OWN_KEYS; n++) if (ELEMENT < KEY_SIZE)
#define EACH_VALUE UNROLL for (int n = 0; n < OWN_VALUES; n++) if (ELEMENT < VALUE_SIZE)
threadgroup float tops[GROUPS], totals[GROUPS], mixes[GROUPS * VALUE_SIZE];

const int lane = thread_index_in_simdgroup, group = simdgroup_index_in_threadgroup;
const int queries = sizes[0], heads = sizes[1], key_heads = sizes[2], rows = sizes[3];
const int blocks = sizes[4], window = sizes[5], place = threadgroup_position_in_grid.x;
const int head = place % heads, key_head = head / (heads / key_heads);
const int entry = place / heads / queries, first = int(firsts[entry]);
const int position = first + place / heads % queries;
const int start = window ? max(position - window + 1, 0) : 0;
const int end = CAUSAL ? min(position + 1, int(lengths[entry])) : int(lengths[entry]);
const float softcap = numbers[1];

float asked[OWN_KEYS] = {}, mixed[OWN_VALUES] = {}, top = -FLT_MAX, total = 0;
EACH_KEY asked[n] = float(query[place * KEY_SIZE + ELEMENT]) * numbers[0];
if (HAS_SINKS && group == 0) {
  top = max(float(sinks[head]), top);
  total = precise::exp(float(sinks[head]) - top);
}

for (int j = start + group; j < end; j += GROUPS) {
  const bool is_new = APPENDS && j >= first && j < first + queries;
  int row = (entry * key_heads + key_head) * rows + j;
  if (PAGED) row = (int(table[entry * blocks + j / rows]) * rows + j % rows) * key_heads + key_head;
  if (is_new) row = (entry * queries + j - first) * key_heads + key_head;
  float score = 0;
  EACH_KEY {
    const int at = row * KEY_SIZE + ELEMENT;
    score += asked[n] * (is_new ? float(new_keys[at]) : float(keys[at]));
  }
  score = simd_sum(score);
  if (softcap > 0) score = softcap * precise::tanh(score / softcap);
  const float higher = max(top, score);
  const float kept = precise::exp(top - higher), weight = precise::exp(score - higher);
  top = higher, total = total * kept + weight;
  EACH_VALUE {
    const int at = row * VALUE_SIZE + ELEMENT;
    mixed[n] = mixed[n] * kept + weight * (is_new ? float(new_values[at]) : float(values[at]));
  }
}

if (lane == 0) tops[group] = top, totals[group] = total;
EACH_VALUE mixes[group * VALUE_SIZE + ELEMENT] = mixed[n];
threadgroup_barrier(mem_flags::mem_threadgroup);
const int column = 32 * group + lane;
if (column < VALUE_SIZE) {
  float sum = 0;
  total = 0;
  for (int i = 0; i < GROUPS; i++) top = max(top, tops[i]);
  for (int i = 0; i < GROUPS; i++) {
    const float share = precise::exp(tops[i] - top);
    sum += share * mixes[i * VALUE_SIZE + column], total += share * totals[i];
  }
  out[place * VALUE_SIZE + column] = OUTPUT(total == 0 ? 0.0f : sum / total);
}
