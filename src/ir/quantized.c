// Quantizing and dequantizing.
#include "ir/quantized.h"

#include <math.h>

static double lowest_of(DType dtype) {
  return dtype_is_signed(dtype_carrier(dtype)) ? -ldexp(1, dtype_bits(dtype) - 1) : 0;
}

static double highest_of(DType dtype) { return lowest_of(dtype) + ldexp(1, dtype_bits(dtype)) - 1; }

static Node *spelled_out(Graph *g, Node *x, Node *zero_point, DType dtype) {
  x = ir_unary(g, OP_ROUND, ir_cast(g, x, dtype_bits(dtype) > 16 ? F64 : F32));
  if (zero_point && !ir_is_number(zero_point, 0))
    x = ir_add(g, x, ir_cast(g, zero_point, x->dtype));
  Node *least = ir_float(g, x->dtype, lowest_of(dtype));
  x = ir_select(g, ir_binary(g, OP_LT, least, x), x, least);
  return ir_cast(g, ir_with(g, OP_MIN, x, highest_of(dtype)), dtype_carrier(dtype));
}

Node *decompose_quantize(Graph *g, Node *node) {
  return spelled_out(g, ir_div(g, node->in[0], node->in[1]), node->in[2], node->dtype);
}

// Whether each element of `x` is a constant within the bounds, and with `is_whole` an integer.
static bool holds_only(const Node *x, double least, double most, bool is_whole) {
  while (op_info[x->op].class == CLASS_VIEW) x = x->in[0];
  const void *table = x->op == OP_CONST ? x->attrs.constant.data->host : NULL;
  if (!table && x->op != OP_HOST) return false;
  for (int64_t i = 0; i < shape_count_now(&x->shape); i++) {
    if (!table && !sym_is_constant(x->elements[i])) return false;
    Scalar element = table ? scalar_load(table, x->dtype, i) : x->elements[i]->value;
    double value = scalar_as_double(scalar_cast(element, x->dtype, F64));
    if (!(value >= least && value <= most) || (is_whole && value != floor(value))) return false;
  }
  return true;
}

bool is_all_zeros(const Node *x) { return !x || holds_only(x, 0, 0, false); }

static Node *quantizer(Graph *g, Node *x, Node *scale, Node *zero_point, DType dtype,
                       bool is_dynamic) {
  x = ir_cast(g, x, F32), scale = ir_cast(g, scale, F32);
  // What is small stays open to folding.
  bool fuses = (is_dynamic || holds_only(scale, 0x1p-100, 0x1p100, false)) &&
               dtype_is_byte(dtype) && (!zero_point || zero_point->dtype == dtype) &&
               !(shape_is_static(&x->shape) && shape_count_now(&x->shape) <= MAX_FOLDED);
  if (!fuses) return spelled_out(g, ir_div(g, x, scale), zero_point, dtype);
  Node *zero = zero_point ? ir_cast(g, zero_point, F32) : ir_float(g, F32, 0);
  Shape shape = shape_broadcast(g, &x->shape, &scale->shape);
  shape = shape_broadcast(g, &shape, &zero->shape);
  return ir_node(g, &(Node){OP_QUANTIZE, dtype, shape, 3, (Node *[]){x, scale, zero},
                            .attrs.quantize = {is_dynamic}});
}

Node *quantize(Graph *g, Node *x, Node *scale, Node *zero_point, DType dtype) {
  return quantizer(g, x, scale, zero_point, dtype, false);
}

Node *round_and_saturate(Graph *g, Node *x, Node *zero_point, DType dtype) {
  return dtype_is_byte(dtype) ? quantize(g, x, ir_float(g, F32, 1), zero_point, dtype)
                              : spelled_out(g, x, zero_point, dtype);
}

// By one reduction, as each costs a GPU two launches.
Node *decompose_reach(Graph *g, Node *node) {
  Node *signs = ir_table(g, F32, SHAPE(sym_int(g, 2), sym_int(g, 1)), (float[]){1, -1});
  Node *both = ir_mul(g, ir_flatten(g, node->in[0], 0, ir_rank(node->in[0])), signs);
  return ir_flatten(g, ir_with(g, OP_MAX, ir_reduce(g, OP_MAX, both, axis_bit(1)), 0), 0, 2);
}

Quantized quantize_dynamically(Graph *g, Node *x) {
  x = ir_cast(g, x, F32);
  Node reach = {OP_REACH, F32, SHAPE(sym_int(g, 2)), 1, &x};
  Node *reaches = shape_is_empty(&x->shape) ? decompose_reach(g, &reach) : ir_node(g, &reach);
  Node *below = ir_reshape(g, ir_part(g, reaches, 0, 1, 1), SCALAR_SHAPE);
  Node *range = ir_add(g, ir_reshape(g, ir_part(g, reaches, 0, 0, 1), SCALAR_SHAPE), below);
  Node *scale = ir_select(g, ir_with(g, OP_EQ, range, 0), ir_float(g, F32, 1),
                          ir_with(g, OP_DIV, range, UINT8_MAX));
  Node *zero_point = quantize(g, below, scale, NULL, U8);
  return (Quantized){quantizer(g, x, scale, zero_point, U8, true), scale, zero_point};
}

bool quantizes_dynamically(const Node *node) {
  return node->op == OP_QUANTIZE && node->attrs.quantize.is_dynamic;
}

Node *per_tensor(Graph *g, Node *parameter) {
  if (parameter && !guard_is(g, ir_size(g, parameter), 1))
    ir_fail(g, "a scale or zero point has shape %s in place of one element",
            shape_text(g, &parameter->shape));
  return parameter ? ir_reshape(g, parameter, SCALAR_SHAPE) : NULL;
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

static bool is_widened_bytes(const Node *node) {
  return node->op == OP_CAST && node->dtype == F32 && dtype_is_byte(node->in[0]->dtype);
}

bool match_centered(Graph *g, Node *node, Quantized *out_parts) {
  Node *widened = node->op == OP_SUB ? node->in[0] : node;
  if (!is_widened_bytes(widened) || !shape_same(&widened->shape, &node->shape)) return false;
  *out_parts = (Quantized){widened->in[0], ir_float(g, F32, 1)};
  if (widened == node) return true;
  Node *zero = node->in[1];
  DType dtype = out_parts->values->dtype;
  if (is_widened_bytes(zero) && zero->in[0]->dtype == dtype) {
    out_parts->zero_point = zero->in[0];
  } else if (holds_only(zero, lowest_of(dtype), highest_of(dtype), true)) {
    out_parts->zero_point = ir_cast(g, zero, dtype);
  }
  return out_parts->zero_point;
}

bool match_dequantized(Graph *g, Node *node, Quantized *out_parts) {
  if (node->dtype != F32) return false;
  if (node->op == OP_DEQUANTIZE) {
    *out_parts = (Quantized){node->in[0], ir_cast(g, node->in[1], F32),
                             node->count > 2 ? node->in[2] : NULL};
    return node->attrs.dequantize.bits == 8 && !node->attrs.dequantize.block;
  }
  if (node->op != OP_MUL) return match_centered(g, node, out_parts);
  if (!match_centered(g, node->in[0], out_parts)) return false;
  out_parts->scale = node->in[1];
  return shape_same(&node->in[0]->shape, &node->shape);
}
