// Matrix products of quantized bytes. Their sums are exact; scales apply to those in float32.
#include "onnx/attending.h"
#include "onnx/quantization.h"
#include "onnx/registry.h"

static const WeightLayout second_input = {1, store_outputs_first, .stacks = true};
static const WeightLayout fourth_input = {3, store_outputs_first, .stacks = true};

static void lower_matmul_integer(Lowering *l) {
  claim(l);
  output(
      l, 0,
      integer_product(l->g, input(l, 0), optional_input(l, 2), input(l, 1), optional_input(l, 3)));
}

// A vector on the left operand's side has an element for each row.
static Node *row_parameter(Lowering *l, int index) {
  Node *parameter = optional_input(l, index);
  if (!parameter) return NULL;
  return ir_rank(parameter) > 1 ? parameter : per_axis(l->g, parameter, input(l, 0), -2);
}

static Node *column_scale(Lowering *l, int index) {
  Node *scale = ir_cast(l->g, input(l, index), F32);
  return guard_is(l->g, ir_size(l->g, scale), 1) ? per_tensor(l->g, scale) : scale;
}

// The scales are joined first, as ONNX Runtime does, so that ties round the same way.
static Node *scaled_sums(Graph *g, Node *sums, Node *scale) {
  return ir_mul(g, ir_cast(g, sums, F32), ir_broadcast(g, scale, sums->shape));
}

static void lower_qlinear_matmul(Lowering *l) {
  claim(l);
  Graph *g = l->g;
  Node *sums = integer_product(g, input(l, 0), input(l, 2), input(l, 3), input(l, 5));
  Node *scale = ir_mul(g, ir_cast(g, row_parameter(l, 1), F32), column_scale(l, 4));
  scale = ir_div(g, scale, ir_cast(g, row_parameter(l, 6), F32));
  output(
      l, 0,
      round_and_saturate(g, scaled_sums(g, sums, scale), row_parameter(l, 7), output_type(l, 0)));
}

static Node *matrix(Lowering *l, int index, bool transposed) {
  return ir_move_axis(l->g, require_rank(l->g, input(l, index), 2, "a factor"), 0, transposed);
}

static void lower_qgemm(Lowering *l) {
  double alpha = attr_float(l, "alpha", 1);
  bool transpose_a = attr_int(l, "transA", 0), transpose_b = attr_int(l, "transB", 0);
  claim(l);
  Graph *g = l->g;
  Quantized a = quantized_input(l, 0);
  Node *sums = integer_product(g, matrix(l, 0, transpose_a), a.zero_point,
                               matrix(l, 3, transpose_b), input(l, 5));
  if (has_input(l, 6)) sums = ir_add(g, sums, ir_broadcast(g, input(l, 6), sums->shape));
  Node *scale = ir_mul(g, ir_with(g, OP_MUL, a.scale, alpha), column_scale(l, 4));
  if (has_input(l, 7)) scale = ir_div(g, scale, per_tensor(g, input(l, 7)));
  Node *y = scaled_sums(g, sums, scale);
  if (output_type(l, 0) != F32)
    y = round_and_saturate(g, y, per_tensor(g, optional_input(l, 8)), output_type(l, 0));
  output(l, 0, y);
}

static void output_with_bias(Lowering *l, Node *product, Node *bias) {
  Graph *g = l->g;
  if (bias) product = ir_add(g, product, ir_broadcast(g, ir_cast(g, bias, F32), product->shape));
  output(l, 0, ir_cast(g, product, output_type(l, 0)));
}

static void lower_dynamic_quantize_matmul(Lowering *l) {
  claim(l);
  Quantized b = {input(l, 1), input(l, 2), optional_input(l, 3)};
  Node *product = quantized_product(l->g, quantize_dynamically(l->g, input(l, 0)), b);
  output_with_bias(l, product, optional_input(l, 4));
}

// Either scale broadcasts against the result: the optimizer that emits this may have swapped them.
static void lower_matmul_integer_to_float(Lowering *l) {
  claim(l);
  Quantized a = {input(l, 0), input(l, 2), optional_input(l, 4)};
  Quantized b = {input(l, 1), input(l, 3), optional_input(l, 5)};
  output_with_bias(l, quantized_product(l->g, a, b), optional_input(l, 6));
}

const OnnxOp quantized_matmul_ops[] = {
    {"", "MatMulInteger", 10, OPSET_REVIEWED, 4, lower_matmul_integer, .weight = &second_input},
    {"", "QLinearMatMul", 10, OPSET_REVIEWED, 8, lower_qlinear_matmul, .weight = &fourth_input},
    {MICROSOFT, "QGemm", 1, 1, 9, lower_qgemm, .weight = &fourth_input},
    {MICROSOFT, "DynamicQuantizeMatMul", 1, 1, 5, lower_dynamic_quantize_matmul,
     .weight = &second_input},
    {MICROSOFT, "MatMulIntegerToFloat", 1, 1, 7, lower_matmul_integer_to_float,
     .weight = &second_input},
    {0},
};
