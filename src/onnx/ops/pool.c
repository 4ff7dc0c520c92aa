// Pooling over sliding windows and over whole maps, and unpooling.
#include "onnx/convolution.h"

// The distance between neighbours along spatial axis `axis`, in the numbering of Indices.
static Sym *index_stride(Graph *g, const Node *x, int axis, bool column_major) {
  return column_major ? shape_product(g, &x->shape, 2, axis + 2)
                      : shape_product(g, &x->shape, axis + 3, ir_rank(x));
}

// The number of the first tap of each window that holds its maximum.
static Node *maximum_taps(Graph *g, Node *x, const Pool *pool) {
  int rank = ir_rank(x);
  Node *lowest = ir_scalar(g, x->dtype, scalar_lowest(x->dtype));
  x = ir_unsqueeze(g, x, rank);
  for (int i = 0; i < pool->axes; i++) {
    x = slide_window(g, x, i + 2, &pool->along[i], pool->outputs[i], lowest);
    x = ir_flatten(g, ir_move_axis(g, x, i + 3, -1), rank, rank + 2);
  }
  return ir_squeeze(g, ir_argmax(g, x, rank, false), axis_bit(rank));
}

// Where each window's first maximum lies in `x`; -1 for a window that is all padding.
static Node *maximum_indices(Graph *g, Node *x, const Pool *pool, bool column_major) {
  int rank = ir_rank(x);
  Shape planes = x->shape;
  for (int i = 2; i < rank; i++) planes.dim[i] = sym_int(g, 1);
  Node *plane = ir_reshape(g, ir_iota(g, I64, shape_product(g, &x->shape, 0, 2)), planes);
  Node *index = ir_mul(g, plane, ir_sym(g, I64, shape_product(g, &x->shape, 2, rank)));
  Node *taps = maximum_taps(g, x, pool), *inside = ir_int(g, BOOL, 1);
  for (int i = pool->axes - 1; i >= 0; i--) {
    const WindowAxis *along = &pool->along[i];
    Node *count = ir_sym(g, I64, along->taps), *dilation = ir_int(g, I64, along->dilation);
    Node *tap = i ? ir_binary(g, OP_REM, taps, count) : taps;
    Node *start = ir_iota_along(g, I64, pool->outputs[i], i + 2, rank);
    start =
        ir_sub(g, ir_with(g, OP_MUL, start, (double)along->stride), ir_sym(g, I64, along->before));
    // Padding wins only where all else is the lowest value too. The first tap inside then stands
    // in.
    Node *first_inside = ir_div(g, ir_sub(g, ir_with(g, OP_SUB, dilation, 1), start), dilation);
    tap = ir_binary(g, OP_MAX, tap, first_inside);
    Node *place = ir_add(g, start, ir_mul(g, tap, dilation));
    inside = ir_binary(g, OP_AND, inside, ir_binary(g, OP_LT, tap, count));
    inside = ir_binary(g, OP_AND, inside, ir_binary(g, OP_LT, place, ir_sym(g, I64, along->size)));
    index = ir_add(g, index, ir_mul(g, place, ir_sym(g, I64, index_stride(g, x, i, column_major))));
    taps = ir_div(g, taps, count);
  }
  return ir_select(g, inside, index, ir_int(g, I64, -1));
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
