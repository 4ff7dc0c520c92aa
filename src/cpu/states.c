// The gated delta rule and the selective scan. A task takes some columns of one head's state
// through all tokens of its sequence, so even one sequence occupies every thread.
#include <string.h>

#include "cpu/steps.h"
#include "ir/gated_delta.h"
#include "ir/selective_scan.h"

enum { BATCH, TOKEN, HEAD, SIZE };
enum { CHANNELS_BY_TASK = 64 };

// As float32, with neighbours along the last axis side by side.
static View as_rows(Run *run, const View *view) {
  View x = run_as_floats(run, view);
  int last = x.layout.rank - 1;
  return x.layout.dims[last] == 1 || x.layout.strides[last] == 1 ? x : run_dense(run, &x);
}

// ---- The gated delta rule

typedef struct {
  const VectorCode *code;
  GatedDelta settings;
  View query, key, value, decay, beta, state, *results;
  const int32_t *bounds;
  int64_t heads, stripes;
} Delta;

// From a token on, those of the head of `x` that goes with `head` of `heads`.
static TokenRows rows_from(const View *x, int64_t batch, int64_t token, int64_t head,
                           int64_t heads) {
  if (!x->data) return (TokenRows){0};
  const int64_t *strides = x->layout.strides;
  return (TokenRows){(const float *)x->data + batch * strides[BATCH] + token * strides[TOKEN] +
                         head * x->layout.dims[HEAD] / heads * strides[HEAD],
                     strides[TOKEN]};
}

static void take_stripe(void *context, size_t task) {
  const Delta *d = context;
  int64_t matrix = (int64_t)task / d->stripes, heads = d->heads;
  int64_t sequence = matrix / heads, head = matrix % heads;
  int64_t column = (int64_t)task % d->stripes * d->code->panel_width;
  int64_t batch = d->bounds ? 0 : sequence, first = d->bounds ? d->bounds[sequence] : 0;
  int64_t size = d->key.layout.dims[SIZE], width = d->value.layout.dims[SIZE];
  const View *out = &d->results[DELTA_OUTPUT];
  const int64_t *strides = out->layout.strides;
  int64_t queries = out->layout.dims[HEAD] / heads, bytes = dtype_size(out->dtype);
  int64_t in_state = matrix * size * width + column * (d->settings.value_major ? size : 1);
  DeltaStripe stripe = {
      .query = rows_from(&d->query, batch, first, head, heads),
      .key = rows_from(&d->key, batch, first, head, heads),
      .value = rows_from(&d->value, batch, first, head, heads),
      .decay = rows_from(&d->decay, batch, first, head, heads),
      .beta = rows_from(&d->beta, batch, first, head, heads),
      .tokens = d->bounds ? d->bounds[sequence + 1] - first : d->value.layout.dims[TOKEN],
      .size = size,
      .columns = min64(d->code->panel_width, width - column),
      .queries = queries,
      .query_head_stride = d->query.layout.strides[HEAD],
      .scale = (float)d->settings.scale,
      .epsilon = (float)d->settings.epsilon,
      .normalizes = d->settings.normalizes,
      .by_channel = d->decay.layout.dims[SIZE] > 1,
      .value_major = d->settings.value_major,
      .state = (const float *)d->state.data + in_state,
      .next_state = (float *)d->results[DELTA_STATE].data + in_state,
      .state_stride = d->settings.value_major ? size : width,
      .out = view_at(out, batch * strides[BATCH] + first * strides[TOKEN] +
                              head * queries * strides[HEAD] + column),
      .out_type = out->dtype,
      .out_token_bytes = strides[TOKEN] * bytes,
      .out_head_bytes = strides[HEAD] * bytes,
      .captured = d->settings.captured,
      .updates_stride = heads * width};
  stripe.value.data += column;
  if (stripe.captured)
    stripe.updates = (float *)d->results[DELTA_UPDATES].data +
                     (sequence * stripe.captured * heads + head) * width + column;
  d->code->gated_delta(&stripe);
}

void run_gated_delta(Run *run, const Node *node, const View *const *in, View *out_results) {
  Delta d = {run->code,
             gated_delta_of_node(node),
             as_rows(run, in[0]),
             as_rows(run, in[1]),
             as_rows(run, in[2]),
             as_rows(run, in[4]),
             .state = run_dense(run, in[DELTA_STATE_OPERAND]),
             .results = out_results,
             .heads = in[2]->layout.dims[HEAD]};
  if (d.settings.beta) d.beta = *in[5];
  if (d.settings.bounds) d.bounds = (const int32_t *)run_dense(run, in[node->count - 1]).data;
  Layout shape = d.value.layout;
  int64_t sequences = d.state.layout.dims[0], width = shape.dims[SIZE];
  shape.dims[HEAD] = max64(d.heads, d.query.layout.dims[HEAD]);
  out_results[DELTA_OUTPUT] = run_one_result(run, DELTA_OUTPUT, in[2]->dtype, &shape);
  out_results[DELTA_STATE] = run_one_result(run, DELTA_STATE, F32, &d.state.layout);
  if (d.settings.captured) {
    Layout kept = {4, {sequences, d.settings.captured, d.heads, width}};
    out_results[DELTA_UPDATES] = run_one_result(run, DELTA_UPDATES, F32, &kept);
    memset(out_results[DELTA_UPDATES].data, 0, layout_count(&kept) * sizeof(float));
  }
  d.stripes = ceil_div(width, run->code->panel_width);
  workers_run(sequences * d.heads * d.stripes, take_stripe, &d);
}

// ---- The selective scan

typedef struct {
  const VectorCode *code;
  View in[SCAN_STATE], state;  // all with the state's first three axes
  float *out;
  int64_t tokens, tasks_by_head;
  bool exponential;
} Scan;

static void scan_channels(void *context, size_t task) {
  const Scan *s = context;
  const int64_t *dims = s->state.layout.dims;
  int64_t head = (int64_t)task / s->tasks_by_head;
  int64_t channel = (int64_t)task % s->tasks_by_head * CHANNELS_BY_TASK;
  int64_t place = head * dims[2] + channel;
  ScanToken t = {.state = (float *)s->state.data + place * dims[3],
                 .channels = min64(CHANNELS_BY_TASK, dims[2] - channel),
                 .size = dims[3],
                 .exponential = s->exponential};
  TokenRows *operands[] = {&t.step, &t.rate, &t.value, &t.key, &t.query};
  for (int64_t token = 0; token < s->tokens; token++) {
    for (int i = 0; i < SCAN_STATE; i++) {
      const int64_t *strides = s->in[i].layout.strides;
      int64_t offset = token * strides[SCAN_TOKENS] + head / dims[1] * strides[SCAN_BATCH] +
                       head % dims[1] * strides[SCAN_HEADS] + channel * strides[SCAN_CHANNELS];
      *operands[i] = (TokenRows){(const float *)s->in[i].data + offset, strides[SCAN_CHANNELS]};
    }
    t.out = s->out + token * dims[0] * dims[1] * dims[2] + place;
    s->code->selective_scan(&t);
  }
}

View run_selective_scan(Run *run, const Node *node, const View *const *in) {
  View out = run_result(run);
  Scan s = {run->code, .state = run_temporary(run, F32, &in[SCAN_STATE]->layout),
            .out = (float *)out.data, .exponential = node->attrs.selective_scan.exponential};
  const int64_t *dims = s.state.layout.dims;
  view_copy(&s.state, in[SCAN_STATE]);
  s.tokens = out.layout.dims[0] - dims[3];
  s.tasks_by_head = ceil_div(dims[2], CHANNELS_BY_TASK);
  Layout whole = {SCAN_RANK, {s.tokens, dims[0], dims[1], dims[2], dims[3]}};
  for (int i = 0; i < SCAN_STATE; i++) {
    s.in[i] = as_rows(run, in[i]);
    s.in[i].layout = layout_broadcast(&s.in[i].layout, &whole);
  }
  workers_run(dims[0] * dims[1] * s.tasks_by_head, scan_channels, &s);
  int64_t channels = out.layout.strides[0];
  view_copy(&(View){view_at(&out, s.tokens * channels), F32,
                    .layout = {2, {channels, dims[3]}, {1, channels}}},
            &s.state);
  return out;
}
