// Convolutions of quantized bytes, with exact sums.
#include "onnx/convolution.h"
#include "onnx/quantization.h"

static const WeightLayout second_input = {1, inputs_last};
static const WeightLayout fourth_input = {3, inputs_last};

// For each of `groups`, the windows of `x` as rows: [groups, batch * outputs.., taps.. * inputs].
// `x` has its channels last. `out_shape` receives [batch, outputs..].
static Node *window_rows(Graph *g, Node *x, Node *filler, const Node *weight, const Window *window,
                         Shape *out_shape) {
  int axes = ir_rank(x) - 2;
  *out_shape = SHAPE(ir_dim(g, x, 0));
  x = ir_unsqueeze(g, x, -2);  // [rows, spatial.., taps, channels]; each step takes the first axis
  for (int i = 0; i < axes; i++) {
    WindowAxis along = window_axis(g, window, i, axes, ir_dim(g, x, 1), ir_dim(g, weight, i + 2));
    Sym *room =
        sym_sub(g, sym_add(g, along.size, sym_add(g, along.before, along.after)), along.span);
    if (guard_negative(g, room))
      ir_fail(g, "the kernel is larger than the input on axis %d", i + 2);
    Sym *outputs = sym_plus(g, sym_div(g, room, sym_int(g, along.stride)), 1);
    shape_push(g, out_shape, outputs);
    x = ir_move_axis(g, slide_window(g, x, 1, &along, outputs, filler), 2, -2);
    x = ir_flatten(g, ir_flatten(g, x, ir_rank(x) - 3, ir_rank(x) - 1), 0, 2);
  }
  Sym *groups = sym_int(g, window->groups);
  x = ir_reshape(g, x, SHAPE(ir_dim(g, x, 0), ir_dim(g, x, 1), groups, ir_dim(g, weight, 1)));
  return ir_flatten(g, ir_move_axis(g, x, 2, 0), 2, 4);
}

// Laid out as in ONNX. Padding holds the zero point, and so counts as zero.
static Node *integer_convolution(Graph *g, Node *x, Node *x_zero, Node *weight, Node *weight_zero,
                                 const Window *window) {
  x_zero = per_tensor(g, x_zero);
  weight_zero = per_axis(g, weight_zero, weight, 0);
  // This checks the shapes. It also serves depthwise layers, which tensor cores cannot speed up.
  Node *in_floats =
      convolve(g, center(g, x, x_zero, F32), center(g, weight, weight_zero, F32), NULL, window);
  Sym *depth = shape_product(g, &weight->shape, 1, ir_rank(weight));
  if (shape_is_empty(&x->shape) || shape_is_empty(&weight->shape) ||
      (window->groups > 1 && !guard_less(g, sym_int(g, EXACT_FLOAT_RUN), depth)))
    return ir_cast(g, in_floats, I32);
  Shape shape;
  Node *rows = window_rows(g, ir_move_axis(g, x, 1, -1), x_zero, weight, window, &shape);
  Sym *groups = sym_int(g, window->groups), *filters = sym_div(g, ir_dim(g, weight, 0), groups);
  Node *columns = ir_reshape(g, ir_move_axis(g, weight, 1, -1), SHAPE(groups, filters, depth));
  if (weight_zero && ir_rank(weight_zero))
    weight_zero = ir_reshape(g, weight_zero, SHAPE(groups, sym_int(g, 1), filters));
  if (window->groups == 1) {
    rows = ir_flatten(g, rows, 0, 2);
    columns = ir_flatten(g, columns, 0, 2);
    if (weight_zero) weight_zero = ir_flatten(g, weight_zero, 0, ir_rank(weight_zero));
  }
  Node *sums = integer_product(g, rows, x_zero, ir_move_axis(g, columns, -1, -2), weight_zero);
  shape_push(g, &shape, ir_dim(g, weight, 0));
  return ir_move_axis(g, ir_reshape(g, ir_move_axis(g, sums, -2, 0), shape), -1, 1);
}

static void lower_conv_integer(Lowering *l) {
  Window window = convolution_attributes(l);
  claim(l);
  output(l, 0,
         integer_convolution(l->g, input(l, 0), optional_input(l, 2), input(l, 1),
                             optional_input(l, 3), &window));
}

static void lower_qlinear_conv(Lowering *l) {
  Window window = convolution_attributes(l);
  int channels = attr_int(l, "channels_last", 0) ? -1 : 1;
  claim(l);
  Graph *g = l->g;
  Quantized x = quantized_input(l, 0);
  Node *sums = integer_convolution(g, ir_move_axis(g, x.values, channels, 1), x.zero_point,
                                   input(l, 3), input(l, 5), &window);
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
