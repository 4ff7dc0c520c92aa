// Operators that read or rearrange a shape.
#include "onnx/registry.h"

static void lower_identity(Lowering *l) {
  claim(l);
  output_value(l, 0, input_value(l, 0));
}

static int clamp_axis(int64_t axis, int rank) {
  return (int)min64(max64(axis < 0 ? axis + rank : axis, 0), rank);
}

static void lower_shape(Lowering *l) {
  int64_t start = attr_int(l, "start", 0), end = attr_int(l, "end", MAX_RANK);
  claim(l);
  Node *x = input(l, 0);
  int first = clamp_axis(start, ir_rank(x));
  Sym *count = sym_int(l->g, max64(clamp_axis(end, ir_rank(x)) - first, 0));
  output(l, 0, ir_host(l->g, I64, SHAPE(count), x->shape.dim + first));
}

static void lower_reshape(Lowering *l) {
  bool allow_zero = attr_int(l, "allowzero", 0);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  Shape shape = read_shape(l, input(l, 1)), asked = shape;
  int inferred = -1;
  for (int i = 0; i < shape.rank; i++) {
    if (!allow_zero && guard_is(g, shape.dim[i], 0)) shape.dim[i] = ir_dim(g, x, i);
    if (inferred < 0 && guard_is(g, shape.dim[i], -1)) shape.dim[inferred = i] = sym_int(g, 1);
  }
  if (inferred >= 0) {
    Sym *size = ir_size(g, x), *known = shape_product(g, &shape, 0, shape.rank);
    if (known->value <= 0 || size->value % known->value)
      ir_fail(g, "cannot reshape %s to %s", shape_text(g, &x->shape), shape_text(g, &asked));
    shape.dim[inferred] = sym_div(g, size, known);
  }
  output(l, 0, ir_reshape(g, x, shape));
}

static void lower_unsqueeze(Lowering *l) {
  Ints axes = attr_ints(l, "axes");
  claim(l);
  Node *x = input(l, 0);
  axes = axes_operand(l, axes, 1);
  Shape shape = {.rank = ir_rank(x) + axes.count};
  uint32_t added = axes_set(l->g, axes, shape.rank);
  for (int i = 0, next = 0; i < shape.rank; i++)
    shape.dim[i] = added & axis_bit(i) ? sym_int(l->g, 1) : x->shape.dim[next++];
  output(l, 0, ir_reshape(l->g, x, shape));
}

static void lower_transpose(Lowering *l) {
  Ints perm = attr_ints(l, "perm");
  claim(l);
  Node *x = input(l, 0);
  if (perm.count && perm.count != ir_rank(x))
    ir_fail(l->g, "perm has %d axes, but the input has %d", perm.count, ir_rank(x));
  int64_t reversed[MAX_RANK] = {0};
  for (int i = 0; i < ir_rank(x); i++) reversed[i] = ir_rank(x) - 1 - i;
  output(l, 0, ir_transpose(l->g, x, perm.count ? perm.items : reversed));
}

const OnnxOp shape_ops[] = {
    {"", "Identity", 1, OPSET_REVIEWED, 1, lower_identity,
     .flags = TAKES_STORAGE | TAKES_SEQUENCES},
    {"", "Shape", 1, OPSET_REVIEWED, 1, lower_shape, .flags = TAKES_STORAGE},
    {"", "Reshape", 5, OPSET_REVIEWED, 2, lower_reshape, .flags = TAKES_STORAGE},
    {"", "Unsqueeze", 1, OPSET_REVIEWED, 2, lower_unsqueeze, .flags = TAKES_STORAGE},
    {"", "Transpose", 1, OPSET_REVIEWED, 1, lower_transpose, .flags = TAKES_STORAGE},
    {0},
};
