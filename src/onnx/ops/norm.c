// Normalisations. Statistics are kept in float32 at least.
#include "onnx/convolution.h"

// The type of the statistics, at least; they are never narrower than the widened input.
static DType stash_type(Lowering *l) {
  int64_t type = attr_int(l, "stash_type", F32);
  return type == F64 ? F64 : F32;
}

static Node *stashed(Graph *g, Node *x, DType stash) {
  return stash == F64 ? ir_cast(g, x, F64) : x;
}

static Node *inverse_deviation(Graph *g, Node *variance, double epsilon) {
  Node *deviation = ir_unary(g, OP_SQRT, ir_with(g, OP_ADD, variance, epsilon));
  return ir_div(g, ir_float(g, variance->dtype, 1), deviation);
}

static Node *mean_square(Graph *g, Node *x, uint32_t axes) {
  return ir_mean(g, ir_mul(g, x, x), axes);
}

// `operand`, which broadcasts to `x`, with the axes from `axis` on as one. NULL stays NULL.
static Node *row_operand(Graph *g, Node *operand, const Node *x, int axis) {
  if (!operand) return NULL;
  int rank = ir_rank(x);
  ir_broadcast(g, operand, x->shape);
  operand = ir_with_rank(g, operand, rank);
  Shape shape = x->shape;
  for (int i = 0; i < axis; i++) shape.dim[i] = operand->shape.dim[i];
  bool is_vector = sym_is(shape_product(g, &shape, 0, axis), 1);
  return ir_flatten(g, ir_broadcast(g, operand, shape), is_vector ? 0 : axis, rank);
}

enum { ROOT_MEAN_SQUARE, CENTERED };

static void lower_layer_norm(Lowering *l) {
  int64_t axis = attr_int(l, "axis", -1);
  double epsilon = attr_float(l, "epsilon", 1e-5F);
  DType stash = stash_type(l);
  claim(l);
  Graph *g = l->g;
  bool centered = l->variant == CENTERED;
  Node *x = stashed(g, input(l, 0), stash), *scale = input(l, 1);
  int rank = ir_rank(x), at = ir_axis(g, axis, rank);
  if (scale->dtype != x->dtype) x = ir_widen(g, x);
  Node *y = ir_norm(g, ir_flatten(g, x, at, rank), row_operand(g, scale, x, at),
                    row_operand(g, optional_input(l, 2), x, at), epsilon, centered);
  if (has_output(l, 0)) output(l, 0, ir_cast(g, ir_reshape(g, y, x->shape), output_type(l, 0)));
  if (output_count(l) < 2) return;
  x = ir_widen(g, x);
  if (centered) {
    Node *mean = ir_mean(g, x, axes_from(at, rank));
    if (has_output(l, 1)) output(l, 1, ir_cast(g, mean, output_type(l, 1)));
    x = ir_sub(g, x, mean);
  }
  int last = 1 + centered;
  Node *inverse = inverse_deviation(g, mean_square(g, x, axes_from(at, rank)), epsilon);
  if (has_output(l, last)) output(l, last, ir_cast(g, inverse, output_type(l, last)));
}

const OnnxOp norm_ops[] = {
    {"", "LayerNormalization", 1, OPSET_REVIEWED, 3, lower_layer_norm, CENTERED},
    {"", "RMSNormalization", 23, OPSET_REVIEWED, 2, lower_layer_norm, ROOT_MEAN_SQUARE},
    {"", "SimplifiedLayerNormalization", 1, 1, 2, lower_layer_norm, ROOT_MEAN_SQUARE},
    {MICROSOFT, "SimplifiedLayerNormalization", 1, 1, 2, lower_layer_norm, ROOT_MEAN_SQUARE},
    {0},
};
