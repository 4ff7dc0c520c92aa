// Reading and writing by index. Each operator comes down to rows of a flattened tensor.
#include <inttypes.h>

#include "onnx/indexing.h"
#include "onnx/registry.h"

static void lower_gather(Lowering *l) {
  int64_t axis = attr_int(l, "axis", 0);
  claim(l);
  Node *x = input(l, 0);
  output(l, 0, ir_gather(l->g, x, ir_check_index(l->g, input(l, 1), ir_dim(l->g, x, axis)), axis));
}

static void lower_gather_elements(Lowering *l) {
  int64_t axis = attr_int(l, "axis", 0);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *indices = ir_check_index(g, input(l, 1), ir_dim(g, x, axis));
  output(l, 0, take_along(g, x, indices, ir_axis(g, axis, ir_rank(x))));
}

// The last axis of `tuples` holds coordinates of `*io_x`, after `batch` axes that the two share.
// Flattens those axes of `*io_x` into one, and returns the row that each tuple names.
static Node *tuple_rows(Graph *g, Node **io_x, Node *tuples, int64_t batch) {
  Node *x = *io_x;
  int64_t width = guard_value(g, ir_dim(g, tuples, -1));
  int rank = ir_rank(tuples) - 1;
  bool fits = batch >= 0 && batch <= rank && batch + width <= ir_rank(x);
  for (int i = 0; fits && i < batch; i++)
    fits = guard_equal(g, x->shape.dim[i], tuples->shape.dim[i]);
  if (!fits)
    ir_fail(g, "indices of shape %s do not fit data of shape %s", shape_text(g, &tuples->shape),
            shape_text(g, &x->shape));
  Node *rows = ir_int(g, I64, 0);
  for (int i = 0; i < batch + width; i++) {
    Sym *size = x->shape.dim[i];
    Node *place = i < batch
                      ? ir_iota_along(g, I64, size, i, rank)
                      : ir_check_index(g, element_of(g, tuples, -1, sym_int(g, i - batch)), size);
    rows = i ? ir_add(g, ir_mul(g, rows, ir_sym(g, I64, size)), place) : place;
  }
  *io_x = ir_flatten(g, x, 0, (int)(batch + width));
  Shape shape = tuples->shape;
  shape.rank = rank;
  return ir_broadcast(g, rows, shape);
}

static void lower_gather_nd(Lowering *l) {
  int64_t batch = attr_int(l, "batch_dims", 0);
  claim(l);
  Node *x = input(l, 0), *rows = tuple_rows(l->g, &x, input(l, 1), batch);
  output(l, 0, ir_gather(l->g, x, rows, 0));
}

static void lower_reverse_sequence(Lowering *l) {
  int64_t batch_axis = attr_int(l, "batch_axis", 1), time_axis = attr_int(l, "time_axis", 0);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  if (time_axis < 0 || time_axis > 1 || batch_axis != 1 - time_axis)
    ir_fail(g, "batch_axis and time_axis must be 0 and 1, in either order");
  Sym *steps = ir_dim(g, x, time_axis);
  Node *lengths = checked_lengths(g, input(l, 1), ir_dim(g, x, batch_axis), steps);
  Node *time = ir_iota_along(g, I64, steps, (int)time_axis, 2);
  Node *mirrored = ir_sub(g, ir_with(g, OP_SUB, ir_unsqueeze(g, lengths, time_axis), 1), time);
  Node *source = ir_select(g, ir_with(g, OP_LT, mirrored, 0), time, mirrored);
  Node *rows = positions_along(g, &SHAPE(x->shape.dim[0], x->shape.dim[1]), source, (int)time_axis);
  output(l, 0, ir_gather(g, ir_flatten(g, x, 0, 2), rows, 0));
}

// The places of the `count` extreme elements along `axis`, in order; the first of equals first.
static Node *extreme_places(Graph *g, Node *x, int axis, Sym *count, bool largest) {
  if (sym_is(count, 1)) return ir_argmax(g, x, axis, !largest);
  if (!largest) return ir_slice(g, ir_argsort(g, x, axis), axis, sym_int(g, 0), count, 1);
  // The end of a stable sort of the mirror image, read backwards.
  Sym *last = sym_plus(g, ir_dim(g, x, axis), -1);
  Node *mirrored = ir_slice(g, ir_argsort(g, ir_flip(g, x, axis), axis), axis, last, count, -1);
  return ir_sub(g, ir_sym(g, I64, last), mirrored);
}

static void lower_top_k(Lowering *l) {
  int64_t axis = attr_int(l, "axis", -1), old_count = attr_int(l, "k", 0);
  bool largest = attr_int(l, "largest", 1);
  attr_ignore(l, "sorted");  // without it any order is right
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  Sym *count = has_input(l, 1) ? read_sym(l, input(l, 1)) : sym_int(g, old_count);
  int at = ir_axis(g, axis, ir_rank(x));
  if (guard_negative(g, count) || guard_less(g, x->shape.dim[at], count))
    ir_fail(g, "k is %" PRId64 ", but axis %d has %" PRId64 " elements", count->value, at,
            x->shape.dim[at]->value);
  Node *places = extreme_places(g, x, at, count, largest);
  output(l, 0, take_along(g, x, places, at));
  output(l, 1, places);
}

// ---- Scatters

static Op scatter_reduction(Lowering *l) {
  static const Op combines[] = {SCATTER_REPLACE, OP_ADD, OP_MUL, OP_MAX, OP_MIN};
  return combines[attr_choice(l, "reduction",
                              (const char *[]){"none", "add", "mul", "max", "min", NULL})];
}

enum { ANY_AXIS = -1 };

// `rows` has any shape, and `updates` that shape followed by the shape of a row of `x`. Rows repeat
// only along `axis`.
static Node *scatter_rows(Graph *g, Op combine, Node *x, Node *rows, Node *updates, int axis) {
  Shape shape = rows->shape;
  shape_extend(g, &shape, &x->shape, 1, ir_rank(x));
  require_shape(g, updates, shape, "the tensor of updates");
  Sym *group = ir_size(g, rows);
  if (axis != ANY_AXIS && combine != SCATTER_REPLACE) {
    group = ir_dim(g, rows, axis);
    updates = ir_move_axis(g, updates, axis, ir_rank(rows) - 1);
    rows = ir_move_axis(g, rows, axis, -1);
  }
  updates = ir_flatten(g, updates, 0, ir_rank(rows));
  rows = ir_flatten(g, rows, 0, ir_rank(rows));
  if (x->dtype != BOOL || combine == SCATTER_REPLACE)
    return ir_scatter_groups(g, combine, x, rows, updates, group);
  combine = combine == OP_ADD || combine == OP_MAX ? OP_MAX : OP_MIN;
  return ir_cast(g, ir_scatter(g, combine, ir_cast(g, x, I32), rows, ir_cast(g, updates, I32)),
                 BOOL);
}

static void lower_scatter_elements(Lowering *l) {
  int64_t axis = attr_int(l, "axis", 0);
  Op combine = scatter_reduction(l);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *indices = ir_check_index(g, input(l, 1), ir_dim(g, x, axis));
  int at = ir_axis(g, axis, ir_rank(x));
  Node *rows = positions_along(g, &x->shape, indices, at);
  Node *flat = scatter_rows(g, combine, ir_flatten(g, x, 0, ir_rank(x)), rows, input(l, 2), at);
  output(l, 0, ir_reshape(g, flat, x->shape));
}

static void lower_scatter_nd(Lowering *l) {
  Op combine = scatter_reduction(l);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *rows = tuple_rows(g, &x, input(l, 1), 0);
  x = scatter_rows(g, combine, x, rows, input(l, 2), ANY_AXIS);
  output(l, 0, ir_reshape(g, x, input(l, 0)->shape));
}

// Where each of `count` steps lands in a cache of `room`, as [batch, 1.., count] of `rank` axes.
static Node *write_places(Lowering *l, bool circular, Sym *count, Sym *room, int rank) {
  Graph *g = l->g;
  Node *steps = ir_iota(g, I64, count), *starts = optional_input(l, 2);
  if (!starts) return steps;
  if (!shape_guard_equal(g, &starts->shape, &SHAPE(ir_dim(g, input(l, 0), 0))))
    ir_fail(g, "write_indices has shape %s, which is not that of the batch",
            shape_text(g, &starts->shape));
  Node *ok = ir_binary(g, OP_LE, ir_int(g, I64, 0), starts), *period = ir_sym(g, I64, room);
  if (!circular)
    ok = ir_binary(g, OP_AND, ok,
                   ir_binary(g, OP_LE, starts, ir_sym(g, I64, sym_sub(g, room, count))));
  starts = ir_check(g, starts, ok, 0, "a write index puts the update outside the cache", room);
  starts = ir_move_axis(g, ir_with_rank(g, starts, rank), -1, 0);
  if (!circular) return ir_add(g, starts, steps);
  return ir_binary(g, OP_REM, ir_add(g, ir_binary(g, OP_REM, starts, period), steps), period);
}

static void lower_tensor_scatter(Lowering *l) {
  int64_t axis = attr_int(l, "axis", -2);
  bool circular = attr_choice(l, "mode", (const char *[]){"linear", "circular", NULL});
  claim(l);
  Graph *g = l->g;
  Node *cache = input(l, 0), *update = input(l, 1);
  int at = ir_axis(g, axis, ir_rank(cache));
  if (!at) ir_fail(g, "axis 0 is the batch, and cannot be the sequence");
  Sym *count = ir_dim(g, update, at), *room = ir_dim(g, cache, at);
  if (guard_less(g, room, count))
    ir_fail(g, "an update of %" PRId64 " is longer than the cache of %" PRId64, count->value,
            room->value);
  Shape all = cache->shape, written = cache->shape;
  all.rank = written.rank = at + 1;
  written.dim[at] = count;
  Node *places = ir_broadcast(g, write_places(l, circular, count, room, at + 1), written);
  Node *flat = scatter_rows(g, SCATTER_REPLACE, ir_flatten(g, cache, 0, at + 1),
                            positions_along(g, &all, places, at), update, at);
  output(l, 0, ir_reshape(g, flat, cache->shape));
}

const OnnxOp gather_ops[] = {
    {"", "Gather", 1, OPSET_REVIEWED, 2, lower_gather, .flags = TAKES_STORAGE},
    {"", "GatherElements", 11, OPSET_REVIEWED, 2, lower_gather_elements},
    {"", "GatherND", 11, OPSET_REVIEWED, 2, lower_gather_nd},
    {MICROSOFT, "GatherND", 1, 1, 2, lower_gather_nd},
    {"", "ReverseSequence", 10, OPSET_REVIEWED, 2, lower_reverse_sequence},
    {"", "TopK", 1, OPSET_REVIEWED, 2, lower_top_k},
    {"", "Scatter", 9, OPSET_REVIEWED, 3, lower_scatter_elements},
    {"", "ScatterElements", 11, OPSET_REVIEWED, 3, lower_scatter_elements},
    {"", "ScatterND", 11, OPSET_REVIEWED, 3, lower_scatter_nd},
    {"", "TensorScatter", 24, OPSET_REVIEWED, 3, lower_tensor_scatter, .flags = TAKES_STORAGE},
    {0},
};
