#include "onnx/quantization.h"

#include <inttypes.h>
#include <math.h>

Node *round_and_saturate(Graph *g, Node *x, Node *zero_point, DType dtype) {
  double levels = ldexp(1, dtype_bits(dtype));
  double lowest = dtype_is_signed(dtype_carrier(dtype)) ? -levels / 2 : 0;
  x = ir_unary(g, OP_ROUND, ir_cast(g, x, dtype_bits(dtype) > 16 ? F64 : F32));
  if (zero_point) x = ir_add(g, x, ir_cast(g, zero_point, x->dtype));
  Node *least = ir_float(g, x->dtype, lowest);
  x = ir_select(g, ir_binary(g, OP_LT, least, x), x, least);
  return ir_cast(g, ir_with(g, OP_MIN, x, lowest + levels - 1), dtype_carrier(dtype));
}

Node *quantize(Graph *g, Node *x, Node *scale, Node *zero_point, DType dtype) {
  Node *scaled = ir_div(g, ir_cast(g, x, F32), ir_cast(g, scale, F32));
  return round_and_saturate(g, scaled, zero_point, dtype);
}

Node *center(Graph *g, Node *x, Node *zero_point, DType dtype) {
  x = ir_cast(g, x, dtype);
  return zero_point ? ir_sub(g, x, ir_cast(g, zero_point, dtype)) : x;
}

Node *dequantize(Graph *g, Quantized q) {
  bool is_wide = dtype_is_integer(q.values->dtype) && dtype_bits(q.values->dtype) > 16;
  Node *steps = center(g, q.values, q.zero_point, is_wide && q.zero_point ? I64 : F32);
  return ir_mul(g, ir_cast(g, steps, F32), ir_cast(g, q.scale, F32));
}

// The largest of x and 0, and of -x and 0, by one reduction, as each costs a GPU two launches.
static Node *reaches_from_zero(Graph *g, Node *x) {
  Node *signs = ir_table(g, F32, SHAPE(sym_int(g, 2), sym_int(g, 1)), (float[]){1, -1});
  Node *both = ir_mul(g, ir_flatten(g, ir_cast(g, x, F32), 0, ir_rank(x)), signs);
  return ir_with(g, OP_MAX, ir_reduce(g, OP_MAX, both, axis_bit(1)), 0);
}

Quantized quantize_dynamically(Graph *g, Node *x) {
  Node *reaches = reaches_from_zero(g, x);
  Node *below = ir_reshape(g, ir_part(g, reaches, 0, 1, 1), SCALAR_SHAPE);
  Node *range = ir_add(g, ir_reshape(g, ir_part(g, reaches, 0, 0, 1), SCALAR_SHAPE), below);
  Node *scale = ir_select(g, ir_with(g, OP_EQ, range, 0), ir_float(g, F32, 1),
                          ir_with(g, OP_DIV, range, UINT8_MAX));
  Node *zero_point = quantize(g, below, scale, NULL, U8);
  return (Quantized){quantize(g, x, scale, zero_point, U8), scale, zero_point};
}

// Axis `axis` of floats in two, padded with zeros: [.., runs, run, ..].
static Node *in_runs(Graph *g, Node *x, int axis, Sym *run) {
  Sym *depth = ir_dim(g, x, axis), *runs = sym_ceil_div(g, depth, run);
  x = ir_pad(g, x, axis, sym_int(g, 0), sym_sub(g, sym_mul(g, runs, run), depth), NULL);
  return ir_windows(g, x, axis, runs, run, run, sym_int(g, 1));
}

// For stacks of matrices, which OP_INTEGER_LINEAR does not take.
static Node *product_in_runs(Graph *g, Node *a, Node *b) {
  Node *whole = ir_matmul(g, a, b);
  Sym *run = sym_int(g, EXACT_FLOAT_RUN);
  if (!guard_less(g, run, ir_dim(g, a, -1))) return ir_cast(g, whole, I32);
  if (ir_rank(a) == 1) a = ir_unsqueeze(g, a, 0);
  if (ir_rank(b) == 1) b = ir_unsqueeze(g, b, 1);
  Node *sums =
      ir_matmul(g, ir_move_axis(g, in_runs(g, a, -1, run), -2, -3), in_runs(g, b, -2, run));
  sums = ir_reduce(g, OP_ADD, ir_cast(g, sums, I32), axis_bit(ir_rank(sums) - 3));
  return ir_reshape(g, sums, whole->shape);
}

// Symmetric weights still come with a zero point for each column.
static bool is_all_zeros(const Node *x) {
  if (x->op != OP_CONST || !x->attrs.constant.data->host) return ir_is_number(x, 0);
  const unsigned char *bytes = x->attrs.constant.data->host;
  for (size_t i = 0; i < x->attrs.constant.data->bytes; i++)
    if (bytes[i]) return false;
  return true;
}

// A zero point that is constant along axis `summed` of `x`; NULL if it is zero.
static Node *line_zero_point(Graph *g, Node *zero_point, const Node *x, int summed) {
  if (!zero_point || is_all_zeros(zero_point)) return NULL;
  if (ir_rank(x) < 2 || guard_is(g, ir_size(g, zero_point), 1)) return per_tensor(g, zero_point);
  if (ir_rank(zero_point) == 1) zero_point = ir_unsqueeze(g, zero_point, summed);
  Shape lines = x->shape;
  lines.dim[lines.rank + summed] = sym_int(g, 1);
  ir_broadcast(g, zero_point, lines);  // or raises
  return zero_point;
}

static Node *last_axis_sums(Graph *g, Node *x) {
  return ir_reduce(g, OP_ADD, ir_cast(g, x, I32), axis_bit(ir_rank(x) - 1));
}

// sum (a - p)(b - q) = sum a b - p sum (b - q) - q sum a, which leaves the product on raw bytes.
Node *integer_product(Graph *g, Node *a, Node *a_zero, Node *b, Node *b_zero) {
  a_zero = line_zero_point(g, a_zero, a, -1);
  b_zero = line_zero_point(g, b_zero, b, -2);
  if (ir_rank(b) != 2)
    return product_in_runs(g, center(g, a, a_zero, F32), center(g, b, b_zero, F32));
  Node *weight = ir_move_axis(g, b, 0, 1), *product = ir_integer_linear(g, a, weight);
  if (b_zero) b_zero = ir_cast(g, ir_flatten(g, b_zero, 0, ir_rank(b_zero)), I32);
  if (a_zero) {
    Node *columns = ir_flatten(g, last_axis_sums(g, weight), 0, 2);
    if (b_zero) columns = ir_sub(g, columns, ir_mul(g, b_zero, ir_sym(g, I32, ir_dim(g, b, 0))));
    product = ir_sub(g, product, ir_mul(g, ir_cast(g, a_zero, I32), columns));
  }
  return b_zero ? ir_sub(g, product, ir_mul(g, b_zero, last_axis_sums(g, a))) : product;
}

Node *quantized_product(Graph *g, Quantized a, Quantized b) {
  Node *sums = integer_product(g, a.values, a.zero_point, b.values, b.zero_point);
  Node *scale = ir_mul(g, ir_cast(g, a.scale, F32), ir_cast(g, b.scale, F32));
  if (sym_is(ir_size(g, scale), 1)) scale = per_tensor(g, scale);
  return ir_mul(g, ir_cast(g, sums, F32), scale);
}

Node *per_tensor(Graph *g, Node *parameter) {
  if (parameter && !guard_is(g, ir_size(g, parameter), 1))
    ir_fail(g, "a scale or zero point has shape %s in place of one element",
            shape_text(g, &parameter->shape));
  return parameter ? ir_reshape(g, parameter, SCALAR_SHAPE) : NULL;
}

Node *per_axis(Graph *g, Node *parameter, const Node *x, int64_t axis) {
  if (!parameter || guard_is(g, ir_size(g, parameter), 1)) return per_tensor(g, parameter);
  int at = ir_axis(g, axis, ir_rank(x));
  if (ir_rank(parameter) != 1 || !guard_equal(g, ir_dim(g, parameter, 0), ir_dim(g, x, at)))
    ir_fail(g, "a scale or zero point of shape %s does not fit axis %d of shape %s",
            shape_text(g, &parameter->shape), at, shape_text(g, &x->shape));
  for (int i = at + 1; i < ir_rank(x); i++) parameter = ir_unsqueeze(g, parameter, -1);
  return parameter;
}

Node *per_block(Graph *g, Node *parameter, Shape shape, int64_t axis, int64_t block) {
  if (!parameter) return NULL;
  if (block < 1) ir_fail(g, "the block size is %" PRId64, block);
  int at = ir_axis(g, axis, shape.rank);
  Sym *size = sym_int(g, min64(block, MAX_DIMENSION));
  Shape blocks = shape;
  blocks.dim[at] = sym_ceil_div(g, shape.dim[at], size);
  if (!shape_guard_equal(g, &blocks, &parameter->shape))
    ir_fail(g, "a scale or zero point of shape %s does not fit shape %s in blocks of %" PRId64,
            shape_text(g, &parameter->shape), shape_text(g, &shape), block);
  if (guard_is(g, blocks.dim[at], 1)) return ir_broadcast(g, parameter, shape);
  Node *repeated = ir_unsqueeze(g, parameter, at + 1);
  Shape spread = repeated->shape;
  spread.dim[at + 1] = size;
  repeated = ir_flatten(g, ir_broadcast(g, repeated, spread), at, at + 2);
  return ir_slice(g, repeated, at, sym_int(g, 0), shape.dim[at], 1);
}

Quantized quantized_input(Lowering *l, int first) {
  return (Quantized){input(l, first), per_tensor(l->g, input(l, first + 1)),
                     per_tensor(l->g, optional_input(l, first + 2))};
}

bool store_outputs_first(const OnnxNode *node, int rank, int64_t *out_perm) {
  const OnnxAttr *transposed = onnx_attr(node, "transB");
  out_perm[0] = !(transposed && transposed->type == ATTR_INT && transposed->ints[0]);
  out_perm[1] = !out_perm[0];
  return rank == 2;
}
