// The inner loops of layers that carry a state from token to token. A part of vector_code.h.

// ---- The gated delta rule. Its chunked form saves a quarter of the arithmetic at best, so tokens
// go one by one, over a stripe of the state that stays in the first cache. One pass writes a token,
// reads its output, applies the next gate, and recalls for the next key.

enum { STRIPE_WIDTH = LANES * PANEL_VECTORS };

// to[j, i] = from[i, j]
static TARGET void flip(const float *from, int64_t from_stride, int64_t rows, int64_t columns,
                        float *to, int64_t to_stride) {
  for (int64_t i = 0; i < rows; i += LANES) {
    const float *lines[LANES];
    for (int n = 0; n < LANES; n++) lines[n] = from + min64(i + n, rows - 1) * from_stride;
    for (int64_t j = 0; j < columns; j += LANES) {
      if (rows - i >= LANES && columns - j >= LANES) {
        transpose_square(lines, j, LANES, to + i, to_stride, LANES);
      } else {
        transpose_square(lines, j, columns - j, to + i, to_stride, rows - i);
      }
    }
  }
}

INLINE void copy_matrix(const float *from, int64_t from_stride, int64_t rows, int64_t count,
                        float *to, int64_t to_stride) {
  for (int64_t row = 0; row < rows; row++, from += from_stride, to += to_stride)
    EACH_VECTOR(store_some(to + i, load_some(from + i, left, 0), left))
}

INLINE float unit_factor(const DeltaStripe *d, const float *x) {
  int64_t count = d->size;
  Floats squares = {0};
  if (!d->normalizes) return 1;
  EACH_VECTOR(Floats a = load_some(x + i, left, 0); squares += a * a)
  return 1 / sqrtf(total(squares) + d->epsilon);
}

// Those of the token after the last are ones.
INLINE void find_gates(const DeltaStripe *d, int64_t token, float *out_gates) {
  int64_t count = d->size;
  const float *decay = d->decay.data + min64(token, d->tokens - 1) * d->decay.stride;
  if (d->by_channel && token < d->tokens) {
    EACH_VECTOR(store(out_gates + i, exponential(load_some(decay + i, left, 0))))
  } else {
    Floats gate = splat(token < d->tokens ? expf(*decay) : 1);
    EACH_VECTOR(store(out_gates + i, gate))
  }
}

INLINE void prefetch_row(const TokenRows *rows, int64_t token, int64_t count) {
  for (int64_t i = 0; i < count; i += MOST_LANES)
    __builtin_prefetch(rows->data + token * rows->stride + i);
}

INLINE void write_output(const DeltaStripe *d, int64_t token, int64_t head, const Floats *sums,
                         int vectors) {
  const float *query = d->query.data + token * d->query.stride + head * d->query_head_stride;
  float factor = d->scale * unit_factor(d, query), out[STRIPE_WIDTH];
  UNROLLED for (int64_t v = 0; v < vectors; v++) store(out + v * LANES, sums[v] * factor);
  narrow(d->out_type, out, d->out + token * d->out_token_bytes + head * d->out_head_bytes,
         d->columns);
}

typedef struct {
  Floats rows[MOST_KEY_SIZE][PANEL_VECTORS];
} Stripe;

// For the queries after the first that share the head.
static TARGET void read_more_queries(const DeltaStripe *d, const Stripe *state, int64_t token,
                                     const float *key, const Floats *update, int vectors) {
  for (int64_t head = 1; head < d->queries; head++) {
    const float *query = d->query.data + token * d->query.stride + head * d->query_head_stride;
    Floats sums[PANEL_VECTORS] = {{0}};
    for (int64_t i = 0; i < d->size; i++)
      for (int v = 0; v < vectors; v++)
        sums[v] += query[i] * (state->rows[i][v] + key[i] * update[v]);
    write_output(d, token, head, sums, vectors);
  }
}

INLINE void take_tokens(const DeltaStripe *d, Stripe *state, int vectors) {
  float gates[MOST_KEY_SIZE];
  Floats recalled[PANEL_VECTORS] = {{0}}, update[PANEL_VECTORS];
  const int64_t size = d->size;
  const float *key = d->key.data;
  find_gates(d, 0, gates);
  for (int64_t i = 0; i < size; i++)
    UNROLLED for (int v = 0; v < vectors; v++) recalled[v] +=
        key[i] * (state->rows[i][v] *= gates[i]);
  for (int64_t t = 0; t < d->tokens; t++) {
    const float *query = d->query.data + t * d->query.stride;
    const float *next_key = t + 1 < d->tokens ? key + d->key.stride : key;
    float factor = unit_factor(d, key);
    prefetch_row(&d->query, t + 1, size), prefetch_row(&d->key, t + 2, size);
    prefetch_row(&d->value, t + 1, d->columns);
    UNROLLED for (int64_t v = 0; v < vectors; v++) {
      int64_t left = d->columns - v * LANES;
      Floats x = load_some(d->value.data + t * d->value.stride + v * LANES, left, 0);
      if (d->beta.data) x = d->beta.data[t * d->beta.stride] * (x - factor * recalled[v]);
      if (t < d->captured) store_some(d->updates + t * d->updates_stride + v * LANES, x, left);
      update[v] = x * factor, recalled[v] = splat(0);
    }
    if (d->queries > 1) read_more_queries(d, state, t, key, update, vectors);
    find_gates(d, t + 1, gates);
    Floats sums[PANEL_VECTORS] = {{0}};
    for (int64_t i = 0; i < size; i++) UNROLLED for (int v = 0; v < vectors; v++) {
        Floats x = state->rows[i][v] + key[i] * update[v];
        sums[v] += query[i] * x;
        recalled[v] += next_key[i] * (state->rows[i][v] = x * gates[i]);
      }
    write_output(d, t, 0, sums, vectors);
    key = next_key;
  }
}

static TARGET void gated_delta(const DeltaStripe *shared) {
  const DeltaStripe d = *shared;
  Stripe state;
  float *kept = (float *)state.rows;
  int64_t vectors = ceil_div(d.columns, LANES);
  for (int64_t i = 0; d.columns % LANES && i < d.size; i++) state.rows[i][vectors - 1] = splat(0);
  if (d.value_major) {
    flip(d.state, d.state_stride, d.columns, d.size, kept, STRIPE_WIDTH);
  } else {
    copy_matrix(d.state, d.state_stride, d.size, d.columns, kept, STRIPE_WIDTH);
  }
  switch (d.tokens ? vectors : 0) {
    case 0: break;
    case 1: take_tokens(&d, &state, 1); break;
#if PANEL_VECTORS == 4
    case 2: take_tokens(&d, &state, 2); break;
    case 3: take_tokens(&d, &state, 3); break;
#endif
    default: take_tokens(&d, &state, PANEL_VECTORS);
  }
  if (d.value_major) {
    flip(kept, STRIPE_WIDTH, d.size, d.columns, d.next_state, d.state_stride);
  } else {
    copy_matrix(kept, STRIPE_WIDTH, d.size, d.columns, d.next_state, d.state_stride);
  }
}

// ---- The selective scan

static TARGET void selective_scan(const ScanToken *t) {
  int64_t count = t->size;
  for (int64_t c = 0; c < t->channels; c++) {
    const float *rate = t->rate.data + c * t->rate.stride, *key = t->key.data + c * t->key.stride;
    const float *query = t->query.data + c * t->query.stride;
    float step = t->step.data[c * t->step.stride], value = t->value.data[c * t->value.stride];
    float *state = t->state + c * count;
    Floats sum = {0};
    for (int64_t i = 0, left = count; left > 0; i += LANES, left -= LANES) {
      Floats gate = step * load_some(rate + i, left, 0);
      if (t->exponential) gate = exponential(gate);
      store_some(state + i,
                 gate * load_some(state + i, left, 0) + value * load_some(key + i, left, 0), left);
      sum += load_some(state + i, left, 0) * load_some(query + i, left, 0);
    }
    t->out[c] = total(sum);
  }
}
