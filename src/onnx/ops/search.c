// Operators whose output size depends on the data.
#include <math.h>
#include <stdlib.h>

#include "onnx/indexing.h"
#include "onnx/registry.h"

static void lower_non_zero(Lowering *l) {
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  if (!ir_rank(x)) x = ir_unsqueeze(g, x, 0);  // as ONNX Runtime has it
  Node *rest = ir_unsqueeze(g, true_positions(l, ir_cast(g, x, BOOL)), 0), *rows[MAX_RANK];
  for (int axis = ir_rank(x) - 1; axis >= 0; axis--) {
    Node *extent = ir_sym(g, I64, ir_dim(g, x, axis));
    rows[axis] = axis ? ir_binary(g, OP_REM, rest, extent) : rest;
    rest = ir_div(g, rest, extent);
  }
  output(l, 0, ir_concat(g, rows, ir_rank(x), 0));
}

// Input 0, flattened if there is no `axis`.
static Node *input_along(Lowering *l, const OnnxAttr *axis, int *out_axis) {
  Node *x = input(l, 0);
  *out_axis = axis ? ir_axis(l->g, axis->ints[0], ir_rank(x)) : 0;
  return axis ? x : ir_flatten(l->g, x, 0, ir_rank(x));
}

static void lower_compress(Lowering *l) {
  const OnnxAttr *attr = attr_find(l, "axis", ATTR_INT);
  claim(l);
  Graph *g = l->g;
  int axis;
  Node *x = input_along(l, attr, &axis);
  Node *mask = ir_flatten(g, input(l, 1), 0, ir_rank(input(l, 1)));
  mask = ir_slice(g, mask, 0, sym_int(g, 0), sym_min(g, ir_size(g, mask), ir_dim(g, x, axis)), 1);
  output(l, 0, ir_gather(g, x, true_positions(l, mask), axis));
}

// ---- Unique

typedef struct {
  const int64_t *keys;
  int32_t width, place;
} Row;

static int compare_keys(const Row *a, const Row *b) {
  for (int i = 0; i < a->width; i++)
    if (a->keys[i] != b->keys[i]) return a->keys[i] < b->keys[i] ? -1 : 1;
  return 0;
}

static int compare_rows(const void *a, const void *b) {
  int order = compare_keys(a, b);
  return order ? order : ((const Row *)a)->place - ((const Row *)b)->place;
}

// For rows of one key: by its bytes, from the lowest, without those in which all keys agree. Gives
// `rows` or `spare`.
static Row *sort_by_bytes(Row *rows, Row *spare, int64_t count) {
  uint64_t differing = 0;
  for (int64_t i = 0; i < count; i++) differing |= rows[i].keys[0] ^ rows[0].keys[0];
  for (int shift = 0; shift < 64; shift += 8) {
    if (!(uint8_t)(differing >> shift)) continue;
    int64_t starts[257] = {0};
    uint8_t sign = shift == 56 ? 0x80 : 0;
    for (int64_t i = 0; i < count; i++) starts[1 + ((uint8_t)(rows[i].keys[0] >> shift) ^ sign)]++;
    for (int i = 1; i < 256; i++) starts[i] += starts[i - 1];
    for (int64_t i = 0; i < count; i++)
      spare[starts[(uint8_t)(rows[i].keys[0] >> shift) ^ sign]++] = rows[i];
    Row *sorted = spare;
    spare = rows, rows = sorted;
  }
  return rows;
}

enum { FIRST_PLACES, INVERSE, COUNTS, UNIQUE_RESULTS };

// `rows` are sorted. `numbers` is room for one number for each of them.
static Status number_groups(const Row *rows, int64_t count, bool sorted, int64_t *numbers,
                            HostTensor *outputs) {
  TRY(host_tensor_create(I64, 1, &count, &outputs[INVERSE]));
  int64_t *inverse = outputs[INVERSE].data, groups = 0;
  for (int64_t i = 0; i < count; i++) {
    if (!i || compare_keys(&rows[i - 1], &rows[i])) numbers[groups++] = -1;
    inverse[rows[i].place] = groups - 1;
  }
  TRY(host_tensor_create(I64, 1, &groups, &outputs[FIRST_PLACES]));
  TRY(host_tensor_create(I64, 1, &groups, &outputs[COUNTS]));
  int64_t *first_places = outputs[FIRST_PLACES].data, *counts = outputs[COUNTS].data, met = 0;
  for (int64_t place = 0; place < count; place++) {
    int64_t *number = &numbers[inverse[place]];
    if (*number < 0) {
      *number = sorted ? inverse[place] : met++;
      first_places[*number] = place;
    }
    inverse[place] = *number;
    counts[*number]++;
  }
  return OK;
}

static Status find_unique_rows(const void *sorted, const HostTensor *x, HostTensor *outputs) {
  int64_t count = x->dims[0], width = x->dims[1];
  int64_t *keys = calloc(count * (width + 1) + 1, sizeof *keys);
  Row *rows = calloc(2 * count + 1, sizeof *rows);
  Status status = keys && rows ? OK : out_of_memory();
  if (keys && rows) {
    for (int64_t i = 0; i < count * width; i++)
      keys[i] = scalar_order(scalar_load(x->data, x->dtype, i), x->dtype);
    for (int32_t i = 0; i < count; i++) rows[i] = (Row){keys + i * width, (int32_t)width, i};
    if (width != 1) qsort(rows, count, sizeof *rows, compare_rows);
    const Row *order = width == 1 ? sort_by_bytes(rows, rows + count, count) : rows;
    status = number_groups(order, count, *(const bool *)sorted, keys + count * width, outputs);
  }
  free(keys);
  free(rows);
  return status;
}

static void lower_unique(Lowering *l) {
  const OnnxAttr *attr = attr_find(l, "axis", ATTR_INT);
  bool sorted = attr_int(l, "sorted", 1);
  claim(l);
  Graph *g = l->g;
  int axis;
  Node *x = input_along(l, attr, &axis), *results[UNIQUE_RESULTS];
  Node *rows = ir_flatten(g, ir_move_axis(g, x, axis, 0), 1, ir_rank(x));
  HostCall call = {find_unique_rows, arena_copy(g->arena, &sorted, sizeof sorted), 1,
                   UNIQUE_RESULTS};
  run_on_host(l, call, &rows, results);
  output(l, 0, ir_gather(g, x, results[FIRST_PLACES], axis));
  for (int i = 0; i < UNIQUE_RESULTS; i++) output(l, 1 + i, results[i]);
}

const OnnxOp search_ops[] = {
    {"", "NonZero", 9, OPSET_REVIEWED, 1, lower_non_zero},
    {"", "Compress", 9, OPSET_REVIEWED, 2, lower_compress},
    {"", "Unique", 11, OPSET_REVIEWED, 1, lower_unique},
    {0},
};
