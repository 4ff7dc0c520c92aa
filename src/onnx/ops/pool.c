// Pooling over sliding windows and over whole maps, and unpooling.
#include "onnx/convolution.h"

// The distance between neighbours along spatial axis `axis`, in the numbering of Indices.
static Sym *index_stride(Graph *g, const Node *x, int axis, bool column_major) {
  return column_major ? shape_product(g, &x->shape, 2, axis + 2)
                      : shape_product(g, &x->shape, axis + 3, ir_rank(x));
}

// Where each window's first maximum lies in `x`. Each axis, from the last, picks the first tap that
// holds the maximum of the axes so far, and with it the index that goes with that tap.
static Node *maximum_indices(Graph *g, Node *x, const Pool *pool, bool column_major) {
  int rank = ir_rank(x);
  Node *plane = ir_iota(g, I64, shape_product(g, &x->shape, 0, 2));
  Shape planes = x->shape;
  for (int i = 2; i < rank; i++) planes.dim[i] = sym_int(g, 1);
  Node *index =
      ir_mul(g, ir_reshape(g, plane, planes), ir_sym(g, I64, shape_product(g, &x->shape, 2, rank)));
  for (int i = 0; i < pool->axes; i++)
    index = ir_add(g, index,
                   ir_mul(g, ir_iota_along(g, I64, ir_dim(g, x, i + 2), i + 2, rank),
                          ir_sym(g, I64, index_stride(g, x, i, column_major))));
  Node *lowest = ir_scalar(g, x->dtype, scalar_lowest(x->dtype)), *none = ir_int(g, I64, INT64_MAX);
  for (int i = pool->axes - 1; i >= 0; i--) {
    Node *values = slide_window(g, x, i + 2, &pool->along[i], pool->outputs[i], lowest);
    Node *places = slide_window(g, index, i + 2, &pool->along[i], pool->outputs[i], none);
    uint32_t taps = axis_bit(i + 3);
    Node *best = ir_reduce(g, OP_MAX, values, taps);
    Node *hit = ir_binary(g, OP_OR, ir_binary(g, OP_EQ, values, best), ir_is_nan(g, values));
    Node *tap = ir_iota_along(g, I64, pool->along[i].taps, i + 3, rank + 1);
    hit = ir_binary(g, OP_AND, hit, ir_binary(g, OP_LT, places, none));
    Node *first = ir_reduce(g, OP_MIN, ir_select(g, hit, tap, none), taps);
    places = ir_select(g, ir_binary(g, OP_EQ, tap, first), places, none);
    index = ir_squeeze(g, ir_reduce(g, OP_MIN, places, taps), taps);
    x = ir_squeeze(g, best, taps);
  }
  return ir_select(g, ir_binary(g, OP_LT, index, none), index, ir_int(g, I64, -1));
}

static void lower_max_pool(Lowering *l) {
  Window window = pool_attributes(l);
  bool column_major = attr_int(l, "storage_order", 0);
  claim(l);
  Node *x = input(l, 0);
  Pool pool = pool_over(l->g, x, &window);
  output(l, 0, pool_reduce(l->g, OP_MAX, x, &pool));
  if (has_output(l, 1)) output(l, 1, maximum_indices(l->g, x, &pool, column_major));
}

static void lower_average_pool(Lowering *l) {
  Window window = pool_attributes(l);
  bool count_padding = attr_int(l, "count_include_pad", 0);
  claim(l);
  output(l, 0, average_pool(l->g, input(l, 0), &window, count_padding));
}

static uint32_t all_spatial(Graph *g, const Node *x) {
  return axes_from(2, 2 + spatial_axes(g, x));
}

enum { WINDOWED, GLOBAL };

static void lower_lp_pool(Lowering *l) {
  Window window = l->variant == WINDOWED ? pool_attributes(l) : (Window){0};
  double p = l->version < 2 ? attr_float(l, "p", 2) : (double)attr_int(l, "p", 2);
  if (!(p > 0)) decline(l, "attribute p is %g", p);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *y = ir_unary(g, OP_ABS, ir_widen(g, x));
  if (p != 1) y = p == 2 ? ir_mul(g, y, y) : ir_with(g, OP_POW, y, p);
  if (l->variant == WINDOWED) {
    Pool pool = pool_over(g, x, &window);
    y = pool_reduce(g, OP_ADD, y, &pool);
  } else {
    y = ir_reduce(g, OP_ADD, y, all_spatial(g, x));
  }
  if (p != 1) y = p == 2 ? ir_unary(g, OP_SQRT, y) : ir_with(g, OP_POW, y, 1 / p);
  output(l, 0, ir_cast(g, y, x->dtype));
}

static void lower_global_average_pool(Lowering *l) {
  claim(l);
  output(l, 0, global_average_pool(l->g, input(l, 0)));
}

static void lower_global_max_pool(Lowering *l) {
  claim(l);
  output(l, 0, ir_reduce(l->g, OP_MAX, input(l, 0), all_spatial(l->g, input(l, 0))));
}

// The shape that MaxPool with this window turns into that of `x`.
static Shape unpooled_shape(Graph *g, const Node *x, const Window *window) {
  Shape shape = x->shape;
  int axes = spatial_axes(g, x);
  for (int i = 0; i < axes; i++) {
    WindowAxis along = window_axis(g, window, i, axes, ir_dim(g, x, i + 2), NULL);
    shape.dim[i + 2] =
        sym_sub(g, window_reach(g, &along, along.size), sym_add(g, along.before, along.after));
  }
  return shape;
}

// The indices count in the output, whichever shape it is given.
static void lower_max_unpool(Lowering *l) {
  Window window = pool_attributes(l);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *indices = input(l, 1);
  if (!shape_guard_equal(g, &x->shape, &indices->shape))
    ir_fail(g, "input %s and indices %s differ in shape", shape_text(g, &x->shape),
            shape_text(g, &indices->shape));
  Shape shape = has_input(l, 2) ? read_shape(l, input(l, 2)) : unpooled_shape(g, x, &window);
  if (shape.rank != ir_rank(x))
    ir_fail(g, "output_shape %s does not fit input %s", shape_text(g, &shape),
            shape_text(g, &x->shape));
  Node *y = ir_flatten(g, ir_full(g, x->dtype, shape, 0), 0, shape.rank);
  Node *not_negative = ir_binary(g, OP_LE, ir_int(g, I64, 0), indices);
  indices = ir_check(g, indices, not_negative, 0, "an index is negative", NULL);
  indices = ir_check_index(g, ir_flatten(g, indices, 0, shape.rank), ir_dim(g, y, 0));
  y = ir_scatter(g, SCATTER_REPLACE, y, indices, ir_flatten(g, x, 0, shape.rank));
  output(l, 0, ir_reshape(g, y, shape));
}

const OnnxOp pool_ops[] = {
    {"", "MaxPool", 1, OPSET_REVIEWED, 1, lower_max_pool},
    {"", "AveragePool", 1, OPSET_REVIEWED, 1, lower_average_pool},
    {"", "LpPool", 1, OPSET_REVIEWED, 1, lower_lp_pool, WINDOWED},
    {"", "GlobalLpPool", 1, OPSET_REVIEWED, 1, lower_lp_pool, GLOBAL},
    {"", "GlobalAveragePool", 1, OPSET_REVIEWED, 1, lower_global_average_pool},
    {"", "GlobalMaxPool", 1, OPSET_REVIEWED, 1, lower_global_max_pool},
    {"", "MaxUnpool", 9, OPSET_REVIEWED, 3, lower_max_unpool},
    {0},
};
