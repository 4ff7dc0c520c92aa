// Activations, and softmax with its kin.
#include <string.h>

#include "onnx/activations.h"
#include "onnx/registry.h"

static void lower_activation(Lowering *l) {
  Activation activation = *activation_find(l->node->op);
  bool is_shrink = !strcmp(activation.name, "Shrink"), is_selu = !strcmp(activation.name, "Selu");
  if (activation.parameters > 0)
    activation.alpha = attr_float(l, is_shrink ? "lambd" : "alpha", activation.alpha);
  if (activation.parameters > 1)
    activation.beta = attr_float(l,
                                 is_shrink ? "bias"
                                 : is_selu ? "gamma"
                                           : "beta",
                                 activation.beta);
  attr_ignore(l, "consumed_inputs");  // a hint of opset 1
  claim(l);
  output(l, 0, activation_apply(l->g, &activation, input(l, 0)));
}

static void lower_gelu(Lowering *l) {
  bool by_tanh = attr_choice(l, "approximate", (const char *[]){"none", "tanh", NULL});
  claim(l);
  output(l, 0, (by_tanh ? activation_tanh_gelu : activation_gelu)(l->g, input(l, 0)));
}

static void lower_swiglu(Lowering *l) {
  double alpha = attr_float(l, "alpha", 1);
  claim(l);
  Graph *g = l->g;
  Node *gate = input(l, 0), *value = input(l, 1);
  if (!shape_guard_equal(g, &gate->shape, &value->shape))
    ir_fail(g, "shapes %s and %s differ", shape_text(g, &gate->shape),
            shape_text(g, &value->shape));
  Node *y = ir_mul(g, activation_swish(g, ir_widen(g, gate), alpha), ir_widen(g, value));
  output(l, 0, ir_cast(g, y, gate->dtype));
}

static void lower_prelu(Lowering *l) {
  attr_ignore(l, "consumed_inputs");
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *slope = input(l, 1);
  if (l->version < 7 && ir_rank(slope) == 1)  // one for each channel
    while (ir_rank(slope) < ir_rank(x) - 1) slope = ir_unsqueeze(g, slope, -1);
  output(l, 0, ir_select(g, ir_with(g, OP_LT, x, 0), ir_mul(g, x, slope), x));
}

static Node *hardmax(Graph *g, Node *x, int64_t axis) {
  if (shape_is_empty(&x->shape)) return x;
  Node *places = ir_iota_along(g, I64, ir_dim(g, x, axis), (int)axis, ir_rank(x));
  return ir_cast(g, ir_binary(g, OP_EQ, places, ir_argmax(g, x, axis, false)), x->dtype);
}

// Before opset 13 these work on all axes from `axis` on.
static void lower_along_axis(Lowering *l, Node *(*function)(Graph *g, Node *x, int64_t axis)) {
  int64_t axis = attr_int(l, "axis", l->version < 13 ? 1 : -1);
  claim(l);
  Node *x = input(l, 0);
  int at = ir_axis(l->g, axis, ir_rank(x));
  Node *rows = l->version < 13 ? ir_flatten(l->g, x, at, ir_rank(x)) : x;
  output(l, 0, ir_reshape(l->g, function(l->g, rows, at), x->shape));
}

static void lower_softmax(Lowering *l) { lower_along_axis(l, ir_softmax); }
static void lower_log_softmax(Lowering *l) { lower_along_axis(l, activation_log_softmax); }
static void lower_hardmax(Lowering *l) { lower_along_axis(l, hardmax); }

const OnnxOp activation_ops[] = {
    {"", "Celu", 12, OPSET_REVIEWED, 1, lower_activation},
    {"", "Elu", 1, OPSET_REVIEWED, 1, lower_activation},
    {"", "HardSigmoid", 1, OPSET_REVIEWED, 1, lower_activation},
    {"", "HardSwish", 14, OPSET_REVIEWED, 1, lower_activation},
    {"", "LeakyRelu", 1, OPSET_REVIEWED, 1, lower_activation},
    {"", "Mish", 18, OPSET_REVIEWED, 1, lower_activation},
    {"", "Relu", 1, OPSET_REVIEWED, 1, lower_activation},
    {"", "Selu", 1, OPSET_REVIEWED, 1, lower_activation},
    {"", "Shrink", 9, OPSET_REVIEWED, 1, lower_activation},
    {"", "Sigmoid", 1, OPSET_REVIEWED, 1, lower_activation},
    {"", "Softplus", 1, OPSET_REVIEWED, 1, lower_activation},
    {"", "Softsign", 1, OPSET_REVIEWED, 1, lower_activation},
    {"", "Swish", 24, OPSET_REVIEWED, 1, lower_activation},
    {"", "Tanh", 1, OPSET_REVIEWED, 1, lower_activation},
    {"", "ThresholdedRelu", 1, OPSET_REVIEWED, 1, lower_activation},
    // Early experiments of ONNX, which ONNX Runtime still loads.
    {"", "Affine", 1, 1, 1, lower_activation},
    {"", "ParametricSoftplus", 1, 1, 1, lower_activation},
    {"", "ScaledTanh", 1, 1, 1, lower_activation},
    {"", "Gelu", 20, OPSET_REVIEWED, 1, lower_gelu},
    {"", "SwiGLU", 28, OPSET_REVIEWED, 2, lower_swiglu},
    {"", "PRelu", 1, OPSET_REVIEWED, 2, lower_prelu},
    {"", "Softmax", 1, OPSET_REVIEWED, 1, lower_softmax},
    {"", "LogSoftmax", 1, OPSET_REVIEWED, 1, lower_log_softmax},
    {"", "Hardmax", 1, OPSET_REVIEWED, 1, lower_hardmax},
    {0},
};
