// Softmax, norms, and attention, which holds the scores of a few queries at a time.
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/product.h"
#include "cpu/steps.h"

enum { ELEMENTS_BY_TASK = 1 << 14, SCORE_ROWS = 22 * TILE_ROWS, MOST_SCORES = 1 << 18 };

typedef struct {
  const VectorCode *code;
  const Node *node;
  const float *x, *scale, *shift;
  float *out;
  int64_t count, width, elements_by_task;
} Rows;

static void compute_rows(void *context, size_t task) {
  const Rows *r = context;
  int64_t at = (int64_t)task * r->elements_by_task;
  for (int64_t end = min64(at + r->elements_by_task, r->count); at < end; at += r->width) {
    if (r->node->op == OP_SOFTMAX) {
      r->code->softmax(r->x + at, r->out + at, r->width);
    } else {
      r->code->norm(r->x + at, r->scale, r->shift, (float)r->node->attrs.norm.epsilon,
                    r->node->attrs.norm.centered, r->out + at, r->width);
    }
  }
}

static View run_rows(Run *run, const View *x, const View *scale, const View *shift) {
  View out = run_float_result(run);
  int64_t width = x->layout.dims[x->layout.rank - 1];
  Rows rows = {run->code,
               run->step->node,
               run_dense_floats(run, x),
               scale ? run_dense_floats(run, scale) : NULL,
               shift ? run_dense_floats(run, shift) : NULL,
               (float *)out.data,
               layout_count(&x->layout),
               width,
               (int64_t)align_up(ELEMENTS_BY_TASK, width)};
  workers_run(ceil_div(rows.count, rows.elements_by_task), compute_rows, &rows);
  return run_narrowed(run, &out);
}

View run_softmax(Run *run, const Node *node, const View *const *in) {
  (void)node;
  return run_rows(run, in[0], NULL, NULL);
}

View run_norm(Run *run, const Node *node, const View *const *in) {
  return run_rows(run, in[0], node->attrs.norm.scaled ? in[1] : NULL,
                  node->attrs.norm.shifted ? in[node->count - 1] : NULL);
}

// ---- Attention

enum { BATCH, POSITION, HEAD, SIZE };

typedef struct {
  const VectorCode *code;
  Attention settings;
  View query, key, value, out;
  View mask, keep;  // [batch, heads, queries, keys], or without data
  int64_t group, queries_by_task, tasks_by_head;
  Register scale;
  atomic_bool lacks_memory;
} Attending;

// A task takes some queries of all the heads that share a key head. Its rows are [queries, group].
typedef struct {
  int64_t batch, key_head, query, queries, keys;
} Share;

static View row_of(const View *view, int64_t batch, int64_t head, int64_t query) {
  const int64_t *strides = view->layout.strides;
  return (View){view_at(view, batch * strides[0] + head * strides[1] + query * strides[2]),
                view->dtype, .layout = {1, {view->layout.dims[3]}, {strides[3]}}};
}

static int64_t visible_keys(const Attending *a, int64_t query) {
  int64_t keys = a->key.layout.dims[POSITION], later = a->query.layout.dims[POSITION] - 1 - query;
  return a->settings.causal ? max64(keys - later, 0) : keys;
}

static void weigh_row(const Attending *a, const Share *s, int64_t row, float *scores) {
  static const Register zeros;
  int64_t query = s->query + row / a->group, head = s->key_head * a->group + row % a->group;
  int64_t visible = visible_keys(a, query), most = REGISTER_BYTES / sizeof(float);
  for (int64_t first = 0; first < visible; first += most) {
    int64_t count = min64(most, visible - first);
    float *x = scores + first;
    Register spare;
    a->code->map_floats(OP_MUL, (const void *[]){x, &a->scale, x}, x, count);
    if (a->keep.data) {
      View keep = row_of(&a->keep, s->batch, head, query);
      const void *lanes = lanes_load(a->code, &keep, first, count, &spare);
      a->code->map_floats(OP_SELECT, (const void *[]){lanes, x, &zeros}, x, count);
    }
    if (a->mask.data) {
      View mask = row_of(&a->mask, s->batch, head, query);
      const float *lanes = lanes_load(a->code, &mask, first, count, &spare);
      if (a->settings.replaces)
        for (int64_t i = 0; i < count; i++) x[i] = lanes[i] < (float)REPLACING_MASK ? 0 : x[i];
      a->code->map_floats(OP_ADD, (const void *[]){x, lanes, x}, x, count);
    }
  }
  for (int64_t i = visible; i < s->keys; i++) scores[i] = -INFINITY;
  float top = a->code->softmax(scores, scores, s->keys);
  if ((a->settings.zero_rows == ZERO_MASKED_ROWS && top == -INFINITY) ||
      (a->settings.zero_rows == ZERO_NAN_ROWS && !isfinite(top)))
    memset(scores, 0, s->keys * sizeof *scores);
}

static char *head_of(const View *view, int64_t batch, int64_t position, int64_t head) {
  const int64_t *strides = view->layout.strides;
  return view_at(view,
                 batch * strides[BATCH] + position * strides[POSITION] + head * strides[HEAD]);
}

static void compute_product(const Product *product) {
  for (int64_t i = 0, tasks = product_tasks(product); i < tasks; i++) product_task(product, i);
}

static void attend_share(const Attending *a, const Share *s, float *scores) {
  const Layout *q = &a->query.layout, *k = &a->key.layout, *v = &a->value.layout;
  int64_t rows = s->queries * a->group, head = s->key_head * a->group, size = v->dims[SIZE];
  float *mixed = scores + rows * s->keys;
  compute_product(&(Product){
      a->code,
      (const float *)head_of(&a->query, s->batch, s->query, head),
      layout_merged(&(Layout){2, {s->queries, a->group}, {q->strides[POSITION], q->strides[HEAD]}}),
      layout_axes(q, SIZE, SIZE + 1),
      {head_of(&a->key, s->batch, 0, s->key_head), a->key.dtype, k->strides[SIZE],
       k->strides[POSITION]},
      s->keys,
      NULL,
      scores,
      s->keys});
  for (int64_t row = 0; row < rows; row++) weigh_row(a, s, row, scores + row * s->keys);
  compute_product(&(Product){a->code,
                             scores,
                             {1, {rows}, {s->keys}},
                             {1, {s->keys}, {1}},
                             {head_of(&a->value, s->batch, 0, s->key_head), a->value.dtype,
                              v->strides[POSITION], v->strides[SIZE]},
                             size,
                             NULL,
                             mixed,
                             size});
  for (int64_t i = 0; i < s->queries; i++)
    a->code->narrow(a->out.dtype, mixed + i * a->group * size,
                    head_of(&a->out, s->batch, s->query + i, head), a->group * size);
}

static void attend(void *context, size_t task) {
  Attending *a = context;
  int64_t key_heads = a->key.layout.dims[HEAD], head = (int64_t)task / a->tasks_by_head;
  Share s = {head / key_heads, head % key_heads,
             (int64_t)task % a->tasks_by_head * a->queries_by_task};
  s.queries = min64(a->queries_by_task, a->query.layout.dims[POSITION] - s.query);
  s.keys = max64(visible_keys(a, s.query + s.queries - 1), 1);
  float *scores =
      malloc(s.queries * a->group * (s.keys + a->value.layout.dims[SIZE]) * sizeof *scores);
  if (scores) attend_share(a, &s, scores);
  if (!scores) a->lacks_memory = true;
  free(scores);
}

static View as_factor(Run *run, const View *view) {
  const int64_t *strides = view->layout.strides;
  return strides[POSITION] == 1 || strides[SIZE] == 1 ? *view : run_dense(run, view);
}

View run_attention(Run *run, const Node *node, const View *const *in) {
  Attending a = {run->code,
                 attention_of_node(node),
                 run_as_floats(run, in[0]),
                 as_factor(run, in[1]),
                 as_factor(run, in[2]),
                 run_result(run)};
  const int64_t *q = in[0]->layout.dims, *k = in[1]->layout.dims;
  Layout scores = {4, {q[BATCH], q[HEAD], q[POSITION], k[POSITION]}};
  for (int i = 3; i < node->count; i++)
    *(i == 3 ? &a.mask : &a.keep) =
        (View){in[i]->data, in[i]->dtype, NULL, layout_broadcast(&in[i]->layout, &scores)};
  for (size_t i = 0; i < REGISTER_BYTES / sizeof(float); i++)
    ((float *)a.scale.bytes)[i] = (float)a.settings.scale;
  a.group = q[HEAD] / k[HEAD];
  a.queries_by_task = ceil_div(min64(SCORE_ROWS, ceil_div(MOST_SCORES, k[POSITION])), a.group);
  a.tasks_by_head = ceil_div(q[POSITION], a.queries_by_task);
  workers_run(q[BATCH] * k[HEAD] * a.tasks_by_head, attend, &a);
  if (a.lacks_memory) arena_raise(&run->arena, out_of_memory());
  return a.out;
}
