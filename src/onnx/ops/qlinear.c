// ONNX Runtime's QLinear operators, which dequantize, compute in float32, and quantize again.
#include "onnx/activations.h"
#include "onnx/convolution.h"
#include "onnx/quantization.h"

static Node *real_input(Lowering *l, int first) {
  return dequantize(l->g, quantized_input(l, first));
}

// With the scale at input `scale`, and the zero point after it.
static Node *requantized(Lowering *l, Node *y, int scale) {
  return quantize(l->g, y, per_tensor(l->g, input(l, scale)),
                  per_tensor(l->g, optional_input(l, scale + 1)), output_type(l, 0));
}

static void lower_binary(Lowering *l) {
  claim(l);
  output(l, 0,
         requantized(l, ir_binary(l->g, (Op)l->variant, real_input(l, 0), real_input(l, 3)), 6));
}

static void lower_sigmoid(Lowering *l) {
  claim(l);
  output(l, 0, requantized(l, ir_unary(l->g, OP_SIGMOID, real_input(l, 0)), 3));
}

static void lower_leaky_relu(Lowering *l) {
  Activation leaky = *activation_find("LeakyRelu");
  leaky.alpha = attr_float(l, "alpha", leaky.alpha);
  claim(l);
  output(l, 0, requantized(l, activation_apply(l->g, &leaky, real_input(l, 0)), 3));
}

// `opset` is that of the Softmax that it replaces: before 13, all axes from `axis` on count as one.
static void lower_softmax(Lowering *l) {
  bool flattens = attr_int(l, "opset", 13) < 13;
  int64_t axis = attr_int(l, "axis", -1);
  claim(l);
  Graph *g = l->g;
  Node *x = real_input(l, 0);
  int at = ir_axis(g, axis, ir_rank(x));
  Node *y = ir_softmax(g, flattens ? ir_flatten(g, x, at, ir_rank(x)) : x, at);
  output(l, 0, requantized(l, ir_reshape(g, y, x->shape), 3));
}

static void lower_concat(Lowering *l) {
  int64_t axis = attr_int(l, "axis", 0);
  if (input_count(l) % 3 != 2) decline(l, "its tensors do not each have a scale and a zero point");
  claim(l);
  int count = input_count(l) / 3;
  Node **parts = NEW(l->g->arena, Node *, count);
  for (int i = 0; i < count; i++) parts[i] = requantized(l, real_input(l, 2 + 3 * i), 0);
  output(l, 0, ir_concat(l->g, parts, count, axis));
}

static void lower_where(Lowering *l) {
  claim(l);
  output(l, 0, requantized(l, ir_select(l->g, input(l, 0), real_input(l, 1), real_input(l, 4)), 7));
}

static void lower_average_pool(Lowering *l) {
  bool is_global = l->variant, count_padding = attr_int(l, "count_include_pad", 0);
  int channels = attr_int(l, "channels_last", 0) ? -1 : 1;
  Window window = is_global ? (Window){0} : pool_attributes(l);
  claim(l);
  Graph *g = l->g;
  Node *x = ir_move_axis(g, real_input(l, 0), channels, 1);
  Node *y = is_global ? global_average_pool(g, x) : average_pool(g, x, &window, count_padding);
  output(l, 0, requantized(l, ir_move_axis(g, y, 1, channels), 3));
}

const OnnxOp qlinear_ops[] = {
    {MICROSOFT, "QLinearAdd", 1, 1, 8, lower_binary, OP_ADD},
    {MICROSOFT, "QLinearMul", 1, 1, 8, lower_binary, OP_MUL},
    {MICROSOFT, "QLinearSigmoid", 1, 1, 5, lower_sigmoid},
    {MICROSOFT, "QLinearLeakyRelu", 1, 1, 5, lower_leaky_relu},
    {MICROSOFT, "QLinearSoftmax", 1, 1, 5, lower_softmax},
    {MICROSOFT, "QLinearConcat", 1, 1, ANY_COUNT, lower_concat},
    {MICROSOFT, "QLinearWhere", 1, 1, 9, lower_where},
    {MICROSOFT, "QLinearAveragePool", 1, 1, 5, lower_average_pool},
    {MICROSOFT, "QLinearGlobalAveragePool", 1, 1, 5, lower_average_pool, .variant = true},
    {0},
};
