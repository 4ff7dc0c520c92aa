// Convolutions of quantized bytes, with exact sums.
#include "onnx/convolution.h"
#include "onnx/quantization.h"

static const WeightLayout second_input = {1, inputs_last};
static const WeightLayout fourth_input = {3, inputs_last};

// Laid out as in ONNX.
static Node *convolve_bytes(Graph *g, Node *x, Node *x_zero, Node *weight, Node *weight_zero,
                            const Window *window) {
  x_zero = per_tensor(g, x_zero);
  weight_zero = per_axis(g, weight_zero, weight, 0);
  // Floats check the shapes. They also serve depthwise layers, which tensor cores cannot speed up.
  bool is_unrolled = spatial_axes(g, x) > MAX_CONV_AXES;
  DType dtype = is_unrolled ? F64 : F32;
  Node *in_floats =
      convolve(g, center(g, x, x_zero, dtype), center(g, weight, weight_zero, dtype), NULL, window);
  const Node *conv = ir_move_axis(g, in_floats, 1, -1);
  Sym *depth = shape_product(g, &weight->shape, 1, ir_rank(weight));
  if (is_unrolled || conv->op != OP_CONV ||
      (window->groups > 1 && !guard_less(g, sym_int(g, EXACT_FLOAT_RUN), depth)))
    return ir_cast(g, in_floats, I32);
  Node *sums = integer_convolution(g, conv, ir_move_axis(g, x, 1, -1), x_zero,
                                   ir_move_axis(g, weight, 1, -1), weight_zero);
  return ir_move_axis(g, sums, -1, 1);
}

static void lower_conv_integer(Lowering *l) {
  Window window = convolution_attributes(l);
  claim(l);
  output(l, 0,
         convolve_bytes(l->g, input(l, 0), optional_input(l, 2), input(l, 1), optional_input(l, 3),
                        &window));
}

static void lower_qlinear_conv(Lowering *l) {
  Window window = convolution_attributes(l);
  int channels = attr_int(l, "channels_last", 0) ? -1 : 1;
  claim(l);
  Graph *g = l->g;
  Quantized x = quantized_input(l, 0);
  Node *sums = convolve_bytes(g, ir_move_axis(g, x.values, channels, 1), x.zero_point, input(l, 3),
                              input(l, 5), &window);
  sums = ir_move_axis(g, sums, 1, -1);
  if (has_input(l, 8))
    sums = ir_add(g, sums, ir_broadcast(g, input(l, 8), SHAPE(ir_dim(g, sums, -1))));
  Node *scale = ir_mul(g, x.scale, per_axis(g, input(l, 4), sums, -1));
  scale = ir_div(g, scale, per_tensor(g, input(l, 6)));
  Node *y = round_and_saturate(g, ir_mul(g, ir_cast(g, sums, F32), scale),
                               per_tensor(g, input(l, 7)), output_type(l, 0));
  output(l, 0, ir_move_axis(g, y, -1, channels));
}

const OnnxOp quantized_conv_ops[] = {
    {"", "ConvInteger", 10, OPSET_REVIEWED, 4, lower_conv_integer, .weight = &second_input},
    {"", "QLinearConv", 10, OPSET_REVIEWED, 9, lower_qlinear_conv, .weight = &fourth_input},
    {MICROSOFT, "QLinearConv", 1, 1, 9, lower_qlinear_conv, .weight = &fourth_input},
    {0},
};
