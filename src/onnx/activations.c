// The formulas of the activation functions.
#include "onnx/activations.h"

#include <math.h>
#include <strings.h>

// x * sigmoid(gate), where `gate` is wide.
static Node *gated(Graph *g, Node *x, Node *gate) {
  return ir_cast(g, ir_mul(g, ir_widen(g, x), ir_unary(g, OP_SIGMOID, gate)), x->dtype);
}

Node *activation_gelu(Graph *g, Node *x) {
  Node *wide = ir_widen(g, x), *erf = ir_unary(g, OP_ERF, ir_with(g, OP_MUL, wide, M_SQRT1_2));
  return ir_cast(g, ir_mul(g, ir_with(g, OP_MUL, wide, 0.5), ir_with(g, OP_ADD, erf, 1)), x->dtype);
}

// (1 + tanh(u)) / 2 is sigmoid(2 * u), which takes less work and does not cancel.
Node *activation_tanh_gelu(Graph *g, Node *x) {
  double scale = 2 * sqrt(2 / M_PI);
  Node *wide = ir_widen(g, x), *square = ir_mul(g, wide, wide);
  Node *factor = ir_with(g, OP_ADD, ir_with(g, OP_MUL, square, 0.044715 * scale), scale);
  return gated(g, x, ir_mul(g, wide, factor));
}

Node *activation_softplus(Graph *g, Node *x) {
  Node *wide = ir_widen(g, x);
  Node *small = ir_unary(g, OP_EXP, ir_unary(g, OP_NEG, ir_unary(g, OP_ABS, wide)));
  return ir_cast(g, ir_add(g, ir_with(g, OP_MAX, wide, 0), ir_unary(g, OP_LOG1P, small)), x->dtype);
}

Node *activation_swish(Graph *g, Node *x, double alpha) {
  return gated(g, x, ir_with(g, OP_MUL, ir_widen(g, x), alpha));
}

// log(sum(exp(x))), where the largest of `x` is 0. One term is then 1, and is left to log1p: beside
// it the others could round away, and the loss of a confident answer with them.
static Node *log_partition(Graph *g, Node *x, uint32_t axes) {
  Node *is_largest = ir_with(g, OP_EQ, x, 0);
  Node *smaller = ir_select(g, is_largest, ir_float(g, x->dtype, 0), ir_unary(g, OP_EXP, x));
  Node *ties = ir_with(g, OP_SUB, ir_reduce(g, OP_ADD, ir_cast(g, is_largest, x->dtype), axes), 1);
  return ir_unary(g, OP_LOG1P, ir_add(g, ir_reduce(g, OP_ADD, smaller, axes), ties));
}

Node *activation_log_softmax(Graph *g, Node *x, int64_t axis) {
  uint32_t axes = axis_bit(ir_axis(g, axis, ir_rank(x)));
  Node *wide = ir_widen(g, x), *shifted = ir_sub(g, wide, ir_reduce(g, OP_MAX, wide, axes));
  return ir_cast(g, ir_sub(g, shifted, log_partition(g, shifted, axes)), x->dtype);
}

Node *activation_log(Graph *g, Node *x) {
  bool is_sum = x->op == OP_REDUCE && x->attrs.reduce.combine == OP_ADD && x->in[0]->op == OP_EXP;
  if (!is_sum) return ir_unary(g, OP_LOG, x);
  Node *shifted = x->in[0]->in[0];
  uint32_t axes = (uint32_t)x->attrs.reduce.axes;
  if (shifted->op != OP_SUB || !shape_same(&shifted->shape, &shifted->in[0]->shape) ||
      shifted->in[1] != ir_reduce(g, OP_MAX, shifted->in[0], axes))
    return ir_unary(g, OP_LOG, x);
  return ir_cast(g, log_partition(g, ir_widen(g, shifted), axes), x->dtype);
}

static Node *clamp(Graph *g, Node *x, double low, double high) {
  return ir_with(g, OP_MIN, ir_with(g, OP_MAX, x, low), high);
}

static Node *exceeds(Graph *g, Node *x, double threshold) {
  return ir_binary(g, OP_LT, ir_float(g, x->dtype, threshold), x);
}

static Node *if_negative(Graph *g, Node *x, Node *value) {
  return ir_select(g, ir_with(g, OP_LT, x, 0), value, x);
}

#define FORMULA(name) \
  static Node *name(Graph *g, Node *x, __attribute__((unused)) const Activation *self)

FORMULA(relu) { return ir_with(g, OP_MAX, x, 0); }
FORMULA(sigmoid) { return ir_unary(g, OP_SIGMOID, x); }
FORMULA(plain_tanh) { return ir_unary(g, OP_TANH, x); }
FORMULA(gelu) { return activation_gelu(g, x); }
FORMULA(softplus) { return activation_softplus(g, x); }
FORMULA(swish) { return activation_swish(g, x, self->alpha); }
FORMULA(mish) { return ir_mul(g, x, ir_unary(g, OP_TANH, activation_softplus(g, x))); }
FORMULA(softsign) { return ir_div(g, x, ir_with(g, OP_ADD, ir_unary(g, OP_ABS, x), 1)); }
FORMULA(clip) { return clamp(g, x, self->alpha, self->beta); }
FORMULA(leaky_relu) { return if_negative(g, x, ir_with(g, OP_MUL, x, self->alpha)); }
FORMULA(affine) { return ir_with(g, OP_ADD, ir_with(g, OP_MUL, x, self->alpha), self->beta); }
FORMULA(hard_sigmoid) { return clamp(g, affine(g, x, self), 0, 1); }
FORMULA(hard_swish) { return ir_mul(g, x, hard_sigmoid(g, x, self)); }

FORMULA(thresholded_relu) {
  return ir_select(g, exceeds(g, x, self->alpha), x, ir_float(g, x->dtype, 0));
}

FORMULA(elu) {
  return if_negative(g, x, ir_with(g, OP_MUL, ir_unary(g, OP_EXPM1, x), self->alpha));
}
FORMULA(selu) { return ir_with(g, OP_MUL, elu(g, x, self), self->beta); }

FORMULA(celu) {
  Node *curve = ir_unary(g, OP_EXPM1, ir_with(g, OP_DIV, x, self->alpha));
  return if_negative(g, x, ir_with(g, OP_MUL, curve, self->alpha));
}

FORMULA(scaled_tanh) {
  return ir_with(g, OP_MUL, ir_unary(g, OP_TANH, ir_with(g, OP_MUL, x, self->beta)), self->alpha);
}

FORMULA(parametric_softplus) {
  return ir_with(g, OP_MUL, activation_softplus(g, ir_with(g, OP_MUL, x, self->beta)), self->alpha);
}

// It takes integers too, while its parameters have fractions.
FORMULA(shrink) {
  if (!dtype_is_float(x->dtype)) x = ir_cast(g, x, dtype_bits(x->dtype) > 16 ? F64 : F32);
  Node *upper = ir_select(g, exceeds(g, x, self->alpha), ir_with(g, OP_SUB, x, self->beta),
                          ir_float(g, x->dtype, 0));
  return ir_select(g, ir_with(g, OP_LT, x, -self->alpha), ir_with(g, OP_ADD, x, self->beta), upper);
}

static const Activation activations[] = {
    {"Affine", affine, 2, 1, 0},
    {"Celu", celu, 1, 1},
    {"Clip", clip, 2, -INFINITY, INFINITY},
    {"Elu", elu, 1, 1},
    {"Gelu", gelu},
    {"HardSigmoid", hard_sigmoid, 2, 0.2F, 0.5},
    {"HardSwish", hard_swish, 0, 1.0 / 6, 0.5},
    {"LeakyRelu", leaky_relu, 1, 0.01F},
    {"Mish", mish},
    {"ParametricSoftplus", parametric_softplus, 2, 1, 1},
    {"Relu", relu},
    {"ScaledTanh", scaled_tanh, 2, 1, 1},
    {"Selu", selu, 2, 1.67326324F, 1.05070099F},
    {"Shrink", shrink, 2, 0.5, 0},
    {"Sigmoid", sigmoid},
    {"Softplus", softplus},
    {"Softsign", softsign},
    {"Swish", swish, 1, 1},
    {"Tanh", plain_tanh},
    {"ThresholdedRelu", thresholded_relu, 1, 1},
};

const Activation *activation_find(const char *name) {
  for (int i = 0; i < COUNT_OF(activations); i++)
    if (!strcasecmp(activations[i].name, name)) return &activations[i];
  return NULL;
}

Node *activation_apply(Graph *g, const Activation *activation, Node *x) {
  Node *operand = activation->function == relu ? x : ir_widen(g, x);  // it is exact in any type
  return ir_cast(g, activation->function(g, operand, activation), x->dtype);
}
