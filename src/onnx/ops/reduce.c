// Reductions, the places of extremes, and running sums and products.
#include <math.h>

#include "onnx/registry.h"

typedef enum { SUM, PRODUCT, MIN, MAX, MEAN, L1, SUM_SQUARE, L2, LOG_SUM, LOG_SUM_EXP } Reduction;

static Node *sum(Graph *g, Node *x, uint32_t axes) { return ir_reduce(g, OP_ADD, x, axes); }

static Node *sum_of_squares(Graph *g, Node *x, uint32_t axes) {
  return sum(g, ir_mul(g, x, x), axes);
}

// The largest element is taken out first, unless it is infinite.
static Node *log_sum_exp(Graph *g, Node *x, uint32_t axes) {
  Node *largest = ir_reduce(g, OP_MAX, x, axes);
  Node *is_finite = ir_with(g, OP_LT, ir_unary(g, OP_ABS, largest), INFINITY);
  Node *shift = ir_select(g, is_finite, largest, ir_float(g, x->dtype, 0));
  Node *total = sum(g, ir_unary(g, OP_EXP, ir_sub(g, x, shift)), axes);
  return ir_add(g, ir_unary(g, OP_LOG, total), shift);
}

// The result may have a wider type than `x`.
static Node *reduce(Graph *g, Reduction reduction, Node *x, uint32_t axes) {
  Node *real = dtype_is_float(x->dtype) ? ir_widen(g, x) : ir_cast(g, x, F64);
  switch (reduction) {
    case SUM: return sum(g, x, axes);
    case PRODUCT: return ir_reduce(g, OP_MUL, x, axes);
    case MIN: return ir_reduce(g, OP_MIN, x, axes);
    case MAX: return ir_reduce(g, OP_MAX, x, axes);
    // The mean of nothing is undefined, and 0 in ONNX Runtime.
    case MEAN: return shape_is_empty(&x->shape) ? sum(g, x, axes) : ir_mean(g, x, axes);
    case L1: return sum(g, ir_unary(g, OP_ABS, x), axes);
    case SUM_SQUARE: return sum_of_squares(g, ir_widen(g, x), axes);
    case L2: return ir_unary(g, OP_SQRT, sum_of_squares(g, real, axes));
    case LOG_SUM: return ir_unary(g, OP_LOG, sum(g, real, axes));
    default: return log_sum_exp(g, real, axes);
  }
}

static void lower_reduce(Lowering *l) {
  Ints axes = attr_ints(l, "axes");
  bool keep_dims = attr_int(l, "keepdims", 1);
  bool none_if_empty = attr_int(l, "noop_with_empty_axes", 0);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  axes = axes_operand(l, axes, 1);
  uint32_t set = axes.count || none_if_empty ? 0 : axes_from(0, ir_rank(x));
  // As in ONNX Runtime, an axis may be named twice, and a scalar may be reduced along an axis.
  for (int i = 0; i < axes.count; i++)
    set |= axis_bit(ir_axis(g, axes.items[i], (int)max64(ir_rank(x), 1)));
  set &= axes_from(0, ir_rank(x));
  Node *y = ir_cast(g, reduce(g, (Reduction)l->variant, x, set), x->dtype);
  output(l, 0, keep_dims ? y : ir_squeeze(g, y, set));
}

static void lower_arg_extreme(Lowering *l) {
  int64_t axis = attr_int(l, "axis", 0);
  bool keep_dims = attr_int(l, "keepdims", 1), last = attr_int(l, "select_last_index", 0);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  int at = ir_axis(g, axis, ir_rank(x));
  Node *y = ir_argmax(g, last ? ir_flip(g, x, at) : x, at, l->variant == MIN);
  if (last) y = ir_sub(g, ir_sym(g, I64, sym_plus(g, ir_dim(g, x, at), -1)), y);
  output(l, 0, keep_dims ? y : ir_squeeze(g, y, axis_bit(at)));
}

static void lower_cumulate(Lowering *l) {
  bool reverse = attr_int(l, "reverse", 0), exclusive = attr_int(l, "exclusive", 0);
  claim(l);
  int64_t axis = read_int(l, input(l, 1));
  output(l, 0, ir_cumulate(l->g, (Op)l->variant, input(l, 0), axis, reverse, exclusive));
}

const OnnxOp reduce_ops[] = {
    {"", "ReduceSum", 1, OPSET_REVIEWED, 2, lower_reduce, SUM},
    {"", "ReduceProd", 1, OPSET_REVIEWED, 2, lower_reduce, PRODUCT},
    {"", "ReduceMin", 1, OPSET_REVIEWED, 2, lower_reduce, MIN},
    {"", "ReduceMax", 1, OPSET_REVIEWED, 2, lower_reduce, MAX},
    {"", "ReduceMean", 1, OPSET_REVIEWED, 2, lower_reduce, MEAN},
    {"", "ReduceL1", 1, OPSET_REVIEWED, 2, lower_reduce, L1},
    {"", "ReduceSumSquare", 1, OPSET_REVIEWED, 2, lower_reduce, SUM_SQUARE},
    {"", "ReduceL2", 1, OPSET_REVIEWED, 2, lower_reduce, L2},
    {"", "ReduceLogSum", 1, OPSET_REVIEWED, 2, lower_reduce, LOG_SUM},
    {"", "ReduceLogSumExp", 1, OPSET_REVIEWED, 2, lower_reduce, LOG_SUM_EXP},
    {"", "ArgMax", 1, OPSET_REVIEWED, 1, lower_arg_extreme, MAX},
    {"", "ArgMin", 1, OPSET_REVIEWED, 1, lower_arg_extreme, MIN},
    {"", "CumSum", 11, OPSET_REVIEWED, 2, lower_cumulate, OP_ADD},
    {"", "CumProd", 26, OPSET_REVIEWED, 2, lower_cumulate, OP_MUL},
    {0},
};
