// Arithmetic, comparison and logic.
#include "onnx/registry.h"

static void lower_unary(Lowering *l) {
  claim(l);
  output(l, 0, ir_unary(l->g, (Op)l->variant, input(l, 0)));
}

static void lower_binary(Lowering *l) {
  claim(l);
  Node *b = l->variant == OP_DIV ? ir_check_divisor(l->g, input(l, 1)) : input(l, 1);
  output(l, 0, ir_binary(l->g, (Op)l->variant, input(l, 0), b));
}

static void lower_pow(Lowering *l) {
  if (!dtype_is_float(input_type(l, 0))) decline(l, "the base is an integer");
  claim(l);
  Node *base = input(l, 0);
  output(l, 0, ir_binary(l->g, OP_POW, base, ir_cast(l->g, input(l, 1), base->dtype)));
}

static void lower_where(Lowering *l) {
  claim(l);
  output(l, 0, ir_select(l->g, input(l, 0), input(l, 1), input(l, 2)));
}

static void lower_is_nan(Lowering *l) {
  claim(l);
  output(l, 0, ir_is_nan(l->g, input(l, 0)));
}

const OnnxOp elementwise_ops[] = {
    {"", "Abs", 6, OPSET_REVIEWED, 1, lower_unary, OP_ABS},
    {"", "Erf", 9, OPSET_REVIEWED, 1, lower_unary, OP_ERF},
    {"", "Neg", 6, OPSET_REVIEWED, 1, lower_unary, OP_NEG},
    {"", "Sqrt", 6, OPSET_REVIEWED, 1, lower_unary, OP_SQRT},
    {"", "Add", 7, OPSET_REVIEWED, 2, lower_binary, OP_ADD},
    {"", "Sub", 7, OPSET_REVIEWED, 2, lower_binary, OP_SUB},
    {"", "Mul", 7, OPSET_REVIEWED, 2, lower_binary, OP_MUL},
    {"", "Div", 7, OPSET_REVIEWED, 2, lower_binary, OP_DIV},
    {"", "Equal", 7, OPSET_REVIEWED, 2, lower_binary, OP_EQ},
    {"", "Less", 7, OPSET_REVIEWED, 2, lower_binary, OP_LT},
    {"", "Pow", 7, OPSET_REVIEWED, 2, lower_pow},
    {"", "Where", 9, OPSET_REVIEWED, 3, lower_where},
    {"", "IsNaN", 9, OPSET_REVIEWED, 1, lower_is_nan},
    {0},
};
