// Quantizing and dequantizing, and the operators that work on weights quantized in blocks.
#include <inttypes.h>

#include "ir/packed.h"
#include "onnx/quantization.h"
#include "onnx/registry.h"
#include "onnx/storage_types.h"

static Node *decoded_input(Lowering *l, int index) {
  return has_input(l, index) ? storage_decode(l->g, input(l, index), input_type(l, index)) : NULL;
}

// The scale or zero point at input `index`, such that it broadcasts against the first input.
static Node *parameter(Lowering *l, int index, int64_t axis, int64_t block) {
  Graph *g = l->g;
  Node *x = input(l, 0), *given = decoded_input(l, index);
  if (given && block && !guard_is(g, ir_size(g, given), 1))
    return per_block(g, given, x->shape, axis, block);
  return per_axis(g, given, x, axis);
}

// The division is in float32, as in ONNX Runtime, unless `precision` names another type.
static void lower_quantize_linear(Lowering *l) {
  int64_t axis = attr_int(l, "axis", 1), block = attr_int(l, "block_size", 0);
  int64_t named = attr_int(l, "precision", 0);
  Encoding encoding = {.saturate = attr_int(l, "saturate", 1)};
  attr_ignore(l, "output_dtype");  // it is the output's type
  DType precision = named ? (DType)named : F32, dtype = output_type(l, 0);
  if (!dtype_is_float(precision)) decline(l, "attribute precision is %s", dtype_name(precision));
  claim(l);
  Graph *g = l->g;
  Node *scale = ir_cast(g, parameter(l, 1, axis, block), precision);
  Node *x = ir_div(g, ir_cast(g, input(l, 0), precision), scale);
  Node *zero_point = parameter(l, 2, axis, block);
  if (!storage_is_float(dtype)) {
    output(l, 0,
           precision == F32 ? quantize(g, input(l, 0), scale, zero_point, dtype)
                            : round_and_saturate(g, x, zero_point, dtype));
    return;
  }
  // The standard has a zero point of float8 be zero, and adding it would lose the sign of -0.
  if (zero_point && dtype == F4E2M1) x = ir_add(g, ir_cast(g, x, F32), zero_point);
  output(l, 0, storage_encode(g, x, dtype, encoding));
}

// Whether the node decodes a constant matrix of narrow integers, which a product can take packed.
static bool decodes_weight(Lowering *l, int64_t block) {
  for (int i = 0; i < input_count(l); i++) {
    if (!has_input(l, i)) continue;
    if (!input_is_constant(l, i) || (block && sym_is(ir_size(l->g, input(l, i)), 1))) return false;
  }
  DType dtype = input_type(l, 0);
  return ir_rank(input(l, 0)) == 2 && dtype_bits(dtype) <= 8 && !storage_is_float(dtype) &&
         block <= MAX_DIMENSION;
}

static void lower_dequantize_linear(Lowering *l) {
  int64_t axis = attr_int(l, "axis", 1), block = attr_int(l, "block_size", 0);
  attr_ignore(l, "output_dtype");
  claim(l);
  Quantized x = {decoded_input(l, 0), parameter(l, 1, axis, block), parameter(l, 2, axis, block)};
  Graph *g = l->g;
  if (!decodes_weight(l, block)) {
    output(l, 0, ir_cast(g, dequantize(g, x), output_type(l, 0)));
    return;
  }
  if (block) x.scale = decoded_input(l, 1), x.zero_point = optional_input(l, 2);
  output(l, 0,
         ir_dequantize(g, x.values, ir_with_rank(g, x.scale, 2),
                       x.zero_point ? ir_with_rank(g, x.zero_point, 2) : NULL, output_type(l, 0),
                       dtype_bits(input_type(l, 0)), block ? ir_axis(g, axis, 2) : 0, block));
}

static void lower_dynamic_quantize_linear(Lowering *l) {
  claim(l);
  Quantized y = quantize_dynamically(l->g, input(l, 0));
  output(l, 0, y.values);
  output(l, 1, y.scale);
  output(l, 2, y.zero_point);
}

static int field_bits(Lowering *l) {
  int64_t bits = attr_int(l, "bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) decline(l, "attribute bits is %" PRId64, bits);
  return (int)bits;
}

static Node *in_rows(Graph *g, Node *x, Sym *rows) {
  return ir_reshape(g, x, SHAPE(rows, sym_div(g, ir_size(g, x), rows)));
}

// With `groups`, which names the block of each column. No packed product has that layout.
static Node *regrouped_weight(Graph *g, PackedWeight w, Node *groups, Sym *depth) {
  w.scales = in_rows(g, w.scales, ir_dim(g, w.bytes, 0));
  if (w.zeros) w.zeros = in_rows(g, w.zeros, ir_dim(g, w.bytes, 0));
  groups = ir_slice(g, groups, 0, sym_int(g, 0), depth, 1);
  groups = ir_check_index(g, groups, ir_dim(g, w.scales, 1));
  Node *zeros = ir_broadcast(g, packed_zeros(g, w), w.scales->shape);
  return dequantize(g,
                    (Quantized){ir_unpack(g, w.bytes, (int)w.bits, U8, depth),
                                ir_gather(g, w.scales, groups, 1), ir_gather(g, zeros, groups, 1)});
}

static void lower_matmul_n_bits(Lowering *l) {
  int64_t depth = attr_int(l, "K", 0), width = attr_int(l, "N", 0);
  int64_t block = attr_int(l, "block_size", 0);
  int bits = field_bits(l);
  attr_ignore(l, "accuracy_level");  // it only allows less precision
  if (attr_int(l, "weight_prepacked", 0)) decline(l, "its weight is in a layout of CUDA's kernels");
  if (min64(min64(depth, width), block) < 1 || max64(max64(depth, width), block) > MAX_DIMENSION ||
      block % BLOCK_UNIT)
    decline(l, "K is %" PRId64 ", N %" PRId64 " and block_size %" PRId64, depth, width, block);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *bias = optional_input(l, 5);
  if (!guard_is(g, ir_dim(g, x, -1), depth))
    ir_fail(g, "the input has shape %s, but K is %" PRId64, shape_text(g, &x->shape), depth);
  PackedWeight w = {bits, block, in_rows(g, input(l, 1), sym_int(g, width)), input(l, 2),
                    optional_input(l, 3)};
  if (has_input(l, 4)) {
    Node *weight = regrouped_weight(g, w, input(l, 4), ir_dim(g, x, -1));
    output(l, 0, ir_linear(g, x, ir_cast(g, weight, x->dtype), bias));
  } else {
    output(l, 0, ir_packed_linear(g, x, w, bias));
  }
}

// `x` times `weight` [n, k], whose blocks along k have `scales`, plus the input number `bias`.
static void output_scaled_product(Lowering *l, Node *x, Node *weight, Node *scales, int64_t block,
                                  int bias) {
  Graph *g = l->g;
  weight = dequantize(g, (Quantized){weight, per_block(g, scales, weight->shape, 1, block)});
  output(l, 0, ir_linear(g, x, ir_cast(g, weight, x->dtype), optional_input(l, bias)));
}

static void lower_matmul_float8(Lowering *l) {
  int64_t block = attr_int(l, "block_size", 128);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *scale = per_tensor(g, optional_input(l, 3));
  if (scale) {
    Node *steps = ir_div(g, ir_widen(g, x), scale);
    steps = storage_decode(g, storage_encode(g, steps, F8E4M3FN, (Encoding){.saturate = true}),
                           F8E4M3FN);
    x = ir_cast(g, ir_mul(g, steps, scale), x->dtype);
  }
  output_scaled_product(l, x, decoded_input(l, 1), input(l, 2), block, 4);
}

// Input 4, a scale for the activations, is for kernels that quantize those too.
static void lower_matmul_float4(Lowering *l) {
  int64_t block = attr_int(l, "block_size", 16);
  claim(l);
  Graph *g = l->g;
  Node *codes = ir_unpack(g, input(l, 1), 4, U8, sym_times(g, ir_dim(g, input(l, 1), -1), 2));
  Node *scales = ir_mul(g, storage_decode(g, input(l, 2), F8E4M3FN), per_tensor(g, input(l, 3)));
  output_scaled_product(l, input(l, 0), storage_decode(g, codes, F4E2M1), scales, block, 5);
}

typedef struct {
  Shape shape;  // of the table, in elements
  int gather_axis, block_axis;
  int64_t block;
  Node *indices;
} Lookup;

// The parameters of the gathered elements, from those of the table's blocks.
static Node *gather_parameter(Graph *g, const Lookup *at, Node *parameter, const Node *gathered) {
  Shape blocks = at->shape;
  blocks.dim[at->block_axis] = sym_ceil_div(g, blocks.dim[at->block_axis], sym_int(g, at->block));
  parameter = ir_broadcast(g, parameter, blocks);
  if (at->gather_axis == at->block_axis)
    return ir_gather(g, parameter, ir_div(g, at->indices, ir_int(g, I64, at->block)),
                     at->gather_axis);
  int axis = at->block_axis + (at->block_axis > at->gather_axis ? ir_rank(at->indices) - 1 : 0);
  return per_block(g, ir_gather(g, parameter, at->indices, at->gather_axis), gathered->shape, axis,
                   at->block);
}

// Rows are gathered while still quantized. An index that is out of range gives zeros.
static void lower_gather_block_quantized(Lowering *l) {
  int64_t gather_axis = attr_int(l, "gather_axis", 0), block_axis = attr_int(l, "quantize_axis", 1);
  int64_t block = attr_int(l, "block_size", 128);
  int bits = field_bits(l);
  bool in_bytes = input_type(l, 0) == U8, is_packed = in_bytes && bits < 8;
  if (block < 0 || block > MAX_DIMENSION) decline(l, "block_size is %" PRId64, block);
  claim(l);
  Graph *g = l->g;
  Node *table = input(l, 0), *indices = ir_cast(g, input(l, 1), I64), *zeros = decoded_input(l, 3);
  int rank = ir_rank(table);
  Lookup at = {table->shape, ir_axis(g, gather_axis, rank), ir_axis(g, block_axis, rank),
               block ? block : MAX_DIMENSION};
  if (is_packed) {
    if (at.gather_axis == rank - 1) ir_fail(g, "it gathers along the axis that is packed");
    at.shape.dim[rank - 1] = sym_times(g, at.shape.dim[rank - 1], 8 / bits);
    if (zeros) zeros = ir_unpack(g, zeros, bits, U8, ir_dim(g, input(l, 2), -1));
  }
  Node *size = ir_sym(g, I64, at.shape.dim[at.gather_axis]), *zero = ir_int(g, I64, 0);
  indices = ir_select(g, ir_binary(g, OP_LT, indices, zero), ir_add(g, indices, size), indices);
  Node *found =
      ir_binary(g, OP_AND, ir_binary(g, OP_LE, zero, indices), ir_binary(g, OP_LT, indices, size));
  at.indices = ir_select(g, found, indices, zero);
  Node *rows = ir_gather(g, table, at.indices, at.gather_axis);
  rows = is_packed ? ir_unpack(g, rows, bits, U8, at.shape.dim[rank - 1])
                   : storage_decode(g, rows, input_type(l, 0));
  Quantized q = {
      rows, gather_parameter(g, &at, input(l, 2), rows),
      zeros ? gather_parameter(g, &at, zeros, rows) : ir_int(g, U8, in_bytes << (bits - 1))};
  for (int i = at.gather_axis + 1; i < rank; i++) found = ir_unsqueeze(g, found, -1);
  output(l, 0,
         ir_cast(g, ir_select(g, found, dequantize(g, q), ir_float(g, F32, 0)), output_type(l, 0)));
}

const OnnxOp quantize_ops[] = {
    {"", "QuantizeLinear", 10, OPSET_REVIEWED, 3, lower_quantize_linear, .flags = TAKES_STORAGE},
    {"", "DequantizeLinear", 10, OPSET_REVIEWED, 3, lower_dequantize_linear,
     .flags = TAKES_STORAGE},
    {"", "DynamicQuantizeLinear", 11, OPSET_REVIEWED, 1, lower_dynamic_quantize_linear},
    {MICROSOFT, "QuantizeLinear", 1, 1, 3, lower_quantize_linear, .flags = TAKES_STORAGE},
    {MICROSOFT, "DequantizeLinear", 1, 1, 3, lower_dequantize_linear, .flags = TAKES_STORAGE},
    {MICROSOFT, "MatMulNBits", 1, 1, 6, lower_matmul_n_bits},
    {MICROSOFT, "MatMulBlockQuantizedFp8Weight", 1, 1, 5, lower_matmul_float8,
     .flags = TAKES_STORAGE},
    {MICROSOFT, "MatMulBlockQuantizedFp4Weight", 1, 1, 6, lower_matmul_float4},
    {MICROSOFT, "GatherBlockQuantized", 1, 1, 4, lower_gather_block_quantized,
     .flags = TAKES_STORAGE},
    {0},
};
