// The gated delta rule, 8 tokens at a time. A threadgroup takes 32 value columns of one head of one
// sequence, and each of its four SIMD-groups holds 8 of them as 8 x 8 tiles of the state. Products
// with the state, and among keys and queries, are SIMD-group matrices. The 8 updates of a column
// then follow by substitution, with the gates as running products: no gate is divided by, and keys
// that are alike lose no digits.
//
// Floor: a token costs 4 multiply-adds for each element of the state in the slowest SIMD-group.
constexpr int TILES = KEY_SIZE / 8, SLAB = 4 * COLUMNS;
threadgroup float queries[8 * KEY_SIZE], keys[8 * KEY_SIZE], gates[8], betas[8];
threadgroup float key_products[64], query_products[64];
threadgroup float recalled[8 * SLAB], answered[8 * SLAB], written[8 * SLAB];

const int lane = thread_index_in_simdgroup, group = simdgroup_index_in_threadgroup;
const int sequences = sizes[1], heads = sizes[2], query_heads = sizes[3], key_heads = sizes[4];
const int width = sizes[5], slabs = (width + SLAB - 1) / SLAB;
const int place = threadgroup_position_in_grid.x, which = place / slabs;
const int sequence = which / heads, head = which % heads, left = place % slabs * SLAB;
const int first = HAS_BOUNDS ? int(bounds[sequence]) : sequence * sizes[0];
const int count = HAS_BOUNDS ? int(bounds[sequence + 1]) - first : sizes[0];
const int query_head = head / (heads / query_heads), key_head = head / (heads / key_heads);
const float scale = numbers[0], epsilon = numbers[1];
const int updates_start = sequences * heads * KEY_SIZE * width;
const int output_start = updates_start + sequences * CAPTURED * heads * width;
const int own = left + lane;  // the column that a lane of the first SIMD-group solves

// The state passes through `written`, a tile of each SIMD-group at a time. Each lane moves two
// elements, in the rows `row` and `row` + 4.
const int row = lane / 8, column = group * 8 + lane % 8;
const int row_stride = VALUE_MAJOR ? 1 : width;
const int in_state = which * KEY_SIZE * width + (left + column) * (VALUE_MAJOR ? KEY_SIZE : 1);
simdgroup_float8x8 tiles[TILES];
UNROLL for (int i = 0; i < TILES; i++) {
  for (int r = row; r < 8; r += 4)
    written[r * SLAB + column] =
        left + column < width ? state[in_state + (8 * i + r) * row_stride] : 0.0f;
  simdgroup_barrier(mem_flags::mem_threadgroup);
  simdgroup_load(tiles[i], written + group * 8, SLAB);
  simdgroup_barrier(mem_flags::mem_threadgroup);
}

for (int done = 0; done < count; done += 8) {
  // Tokens past the end have no key and a gate of 1, which keep the state.
  for (int t = group; t < 8; t += 4) {
    const bool is_real = done + t < count;
    const int token = first + min(done + t, count - 1);
    const int at_query = (token * query_heads + query_head) * KEY_SIZE;
    const int at_key = (token * key_heads + key_head) * KEY_SIZE;
    float query_factor = 1, key_factor = 1;
    if (NORMALIZES) {
      float query_squares = 0, key_squares = 0;
      for (int i = lane; i < KEY_SIZE; i += 32) {
        const float q = float(query[at_query + i]), k = float(key[at_key + i]);
        query_squares += q * q, key_squares += k * k;
      }
      query_factor = precise::rsqrt(simd_sum(query_squares) + epsilon);
      key_factor = precise::rsqrt(simd_sum(key_squares) + epsilon);
    }
    for (int i = lane; i < KEY_SIZE; i += 32) {
      queries[t * KEY_SIZE + i] = float(query[at_query + i]) * query_factor;
      keys[t * KEY_SIZE + i] = is_real ? float(key[at_key + i]) * key_factor : 0.0f;
    }
    if (lane == 0) {
      gates[t] = is_real ? precise::exp(decay[token * heads + head]) : 1.0f;
      betas[t] = HAS_BETA ? beta[token * heads + head] : 1.0f;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  simdgroup_float8x8 by_keys = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  simdgroup_float8x8 by_queries = by_keys, pairs = by_keys, some_keys, some_queries, turned;
  UNROLL for (int i = 0; i < TILES; i++) {
    simdgroup_load(some_keys, keys + 8 * i, KEY_SIZE);
    simdgroup_load(some_queries, queries + 8 * i, KEY_SIZE);
    if (HAS_BETA) simdgroup_multiply_accumulate(by_keys, some_keys, tiles[i], by_keys);
    simdgroup_multiply_accumulate(by_queries, some_queries, tiles[i], by_queries);
    if (group >= 2) simdgroup_load(turned, keys + 8 * i, KEY_SIZE, ulong2(0, 0), true);
    if (group == 2) simdgroup_multiply_accumulate(pairs, some_keys, turned, pairs);
    if (group == 3) simdgroup_multiply_accumulate(pairs, some_queries, turned, pairs);
  }
  simdgroup_store(by_keys, recalled + group * 8, SLAB);
  simdgroup_store(by_queries, answered + group * 8, SLAB);
  if (group == 2) simdgroup_store(pairs, key_products + 0, 8);
  if (group == 3) simdgroup_store(pairs, query_products + 0, 8);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  float whole_gate = 1;
  for (int t = 0; t < 8; t++) whole_gate *= gates[t];
  if (group == 0) {
    float kept[8], so_far = 1;  // each update, and the state, under the gates since
    UNROLL for (int t = 0; t < 8; t++) {
      const bool is_real = done + t < count && own < width;
      const int at = ((first + done + t) * heads + head) * width + own;
      so_far *= gates[t];
      float recall = so_far * recalled[t * SLAB + lane];
      float answer = so_far * answered[t * SLAB + lane];
      UNROLL for (int j = 0; j < t; j++) {
        kept[j] *= gates[t];
        recall += key_products[t * 8 + j] * kept[j];
        answer += query_products[t * 8 + j] * kept[j];
      }
      kept[t] = 0;
      if (!is_real) continue;
      kept[t] = HAS_BETA ? betas[t] * (float(value[at]) - recall) : float(value[at]);
      out[output_start + at] = scale * (answer + query_products[t * 9] * kept[t]);
      if (done + t < CAPTURED)
        out[updates_start + ((sequence * CAPTURED + t) * heads + head) * width + own] = kept[t];
    }
    UNROLL for (int t = 0; t < 8; t++) written[t * SLAB + lane] = kept[t];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  simdgroup_float8x8 updates;
  simdgroup_load(updates, written + group * 8, SLAB);
  UNROLL for (int i = 0; i < TILES; i++) {
    tiles[i].thread_elements()[0] *= whole_gate;
    tiles[i].thread_elements()[1] *= whole_gate;
    simdgroup_load(turned, keys + 8 * i, KEY_SIZE, ulong2(0, 0), true);
    simdgroup_multiply_accumulate(tiles[i], turned, updates, tiles[i]);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

UNROLL for (int i = 0; i < TILES; i++) {
  simdgroup_store(tiles[i], written + group * 8, SLAB);
  simdgroup_barrier(mem_flags::mem_threadgroup);
  for (int r = row; r < 8 && left + column < width; r += 4)
    out[in_state + (8 * i + r) * row_stride] = written[r * SLAB + column];
  simdgroup_barrier(mem_flags::mem_threadgroup);
}
for (int t = count; t < CAPTURED && group == 0 && own < width; t++)
  out[updates_start + ((sequence * CAPTURED + t) * heads + head) * width + own] = 0.0f;
