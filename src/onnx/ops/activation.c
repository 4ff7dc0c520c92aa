// Activations and softmax.
#include "onnx/registry.h"

static void lower_sigmoid(Lowering *l) {
  claim(l);
  output(l, 0, ir_unary(l->g, OP_SIGMOID, input(l, 0)));
}

// Before opset 13 it works on all axes from `axis` on.
static void lower_softmax(Lowering *l) {
  int64_t axis = attr_int(l, "axis", l->version < 13 ? 1 : -1);
  claim(l);
  Node *x = input(l, 0);
  int at = ir_axis(l->g, axis, ir_rank(x));
  Node *rows = l->version < 13 ? ir_flatten(l->g, x, at, ir_rank(x)) : x;
  output(l, 0, ir_reshape(l->g, ir_softmax(l->g, rows, at), x->shape));
}

const OnnxOp activation_ops[] = {
    {"", "Sigmoid", 6, OPSET_REVIEWED, 1, lower_sigmoid},
    {"", "Softmax", 1, OPSET_REVIEWED, 1, lower_softmax},
    {0},
};
