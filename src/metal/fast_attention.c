// Attention by Metal's two kernels: one for a few queries, and a tiled one for more. What neither
// takes is decomposed, because MLX's own fallback computes half precision scores in half precision.
#include <math.h>

#include "ir/fused.h"
#include "metal/lowering.h"

enum { MOST_FEW_QUERIES = 8, MOST_FEW_ROWS = 32, MOST_MASK_DEPTH = 8 };
enum { MOST_FLOAT_TILE = 128 };  // wider tiles of float32 pass 32 KiB of threadgroup memory

// The head size at which a kernel takes the attention, or 0. Only the tiled one is padded for: a
// few queries would copy all keys and values to read them once.
static int64_t kernel_size(Graph *g, const Attention *a, DType dtype) {
  static const int64_t few[] = {64, 96, 128, 192, 256}, tiled[] = {64, 72, 80, 96, 128, 192, 256};
  Sym *queries = ir_dim(g, a->query, 1), *keys = ir_dim(g, a->key, 1);
  int64_t size = guard_value(g, ir_dim(g, a->query, 3));
  int64_t value_size = guard_value(g, ir_dim(g, a->value, 3));
  if (guard_less(g, sym_int(g, MOST_FEW_QUERIES), queries)) {
    if (a->causal && guard_less(g, keys, queries)) return 0;
    for (int i = 0; i < COUNT_OF(tiled); i++)
      if (tiled[i] >= max64(size, value_size))
        return tiled[i] <= MOST_FLOAT_TILE || dtype != F32 ? tiled[i] : 0;
    return 0;
  }
  Sym *rows = sym_mul(g, queries, sym_div(g, ir_dim(g, a->query, 2), ir_dim(g, a->key, 2)));
  for (int i = 0; i < COUNT_OF(few); i++)
    if (few[i] == size && size == value_size)
      return guard_less(g, keys, queries) || guard_less(g, sym_int(g, MOST_FEW_ROWS), rows) ? 0
                                                                                            : size;
  return 0;
}

// Whether `dtype` holds each element of `mask` exactly.
static bool fits_in(const Node *mask, DType dtype, int depth) {
  double number;
  if (mask->dtype == dtype || mask->dtype == BOOL || dtype == F32) return true;
  if (ir_as_number(mask, &number)) return number == 0 || isinf(number);
  if (depth == MOST_MASK_DEPTH) return false;
  if (mask->op == OP_SELECT)
    return fits_in(mask->in[1], dtype, depth + 1) && fits_in(mask->in[2], dtype, depth + 1);
  bool keeps_values =
      op_info[mask->op].class == CLASS_VIEW || (mask->op == OP_CAST && mask->dtype == F32);
  return keeps_values && fits_in(mask->in[0], dtype, depth + 1);
}

// [batch, length, heads, any size] as [batch, heads, length, size].
static Node *by_head(Graph *g, Node *x, DType dtype, int64_t size) {
  Sym *missing = sym_sub(g, sym_int(g, size), ir_dim(g, x, 3));
  return ir_move_axis(g, ir_pad(g, ir_cast(g, x, dtype), 3, sym_int(g, 0), missing, NULL), 2, 1);
}

// MLX takes a mask or causality, but not both.
static Node *whole_mask(Graph *g, const Attention *a) {
  Node *mask = ir_cast(g, a->mask, F32);
  Sym *queries = ir_dim(g, a->query, 1), *keys = ir_dim(g, a->key, 1);
  if (!a->causal || sym_is(queries, 1)) return mask;
  Node *last =
      ir_add(g, ir_iota_along(g, I32, queries, 0, 2), ir_sym(g, I32, sym_sub(g, keys, queries)));
  return ir_select(g, ir_binary(g, OP_LE, ir_iota(g, I32, keys), last), mask,
                   ir_float(g, F32, -INFINITY));
}

// The tiled kernel multiplies the mask by log2(e), which would take the lowest floats to -inf. This
// halves them, and keeps their order; they swallow any score as before.
static Node *clear_of_overflow(Graph *g, Node *mask) {
  return ir_binary(g, OP_MAX, mask, ir_with(g, OP_SUB, ir_with(g, OP_MUL, mask, 0.5), 1e30));
}

// Where a row of the mask has no finite peak, each of MLX's kernels gives something else.
static Node *settle_masked_rows(Graph *g, Node *y, Node *mask, ZeroRows zero_rows) {
  Node *peak = ir_move_axis(g, ir_reduce(g, OP_MAX, mask, axis_bit(3)), 1, 2);
  Node *other = ir_float(g, y->dtype, NAN);
  if (zero_rows)
    other = ir_select(g, ir_with(g, OP_EQ, peak, -INFINITY), ir_float(g, y->dtype, 0), other);
  return ir_select(g, ir_with(g, OP_LT, ir_unary(g, OP_ABS, peak), INFINITY), y, other);
}

// Weights of zero in place of NaN give zeros, unless it is the values that hold the NaN.
static Node *zero_nan_rows(Graph *g, Node *y, Node *value) {
  Node *unweighted = ir_reduce(g, OP_ADD, ir_sub(g, value, value), axis_bit(1));
  Sym *const *dim = y->shape.dim, *groups = ir_dim(g, value, 2);
  Node *grouped =
      ir_reshape(g, y, SHAPE(dim[0], dim[1], groups, sym_div(g, dim[2], groups), dim[3]));
  return ir_reshape(g, ir_select(g, ir_is_nan(g, grouped), ir_unsqueeze(g, unweighted, 3), grouped),
                    y->shape);
}

// MLX only adds a mask to the scores. One that hides whole keys can replace those instead.
static bool clear_hidden_keys(Graph *g, Attention *a) {
  if (!sym_is(ir_dim(g, a->mask, 1), 1) || !sym_is(ir_dim(g, a->mask, 2), 1)) return false;
  Node *is_hidden = ir_with(g, OP_LT, ir_widen(g, ir_move_axis(g, a->mask, 3, 1)), REPLACING_MASK);
  a->key = ir_select(g, is_hidden, ir_float(g, a->key->dtype, 0), a->key);
  return true;
}

Node *native_attention(Graph *g, const Node *node) {
  Attention a = attention_of_node(node);
  DType dtype = !a.mask || fits_in(a.mask, node->dtype, 0) ? node->dtype : F32;
  int64_t size = a.keep ? 0 : kernel_size(g, &a, dtype);
  if (!size || (a.replaces && !clear_hidden_keys(g, &a))) return NULL;
  Node *mask = a.mask ? whole_mask(g, &a) : NULL;
  Node *in[4] = {by_head(g, a.query, dtype, size), by_head(g, a.key, dtype, size),
                 by_head(g, a.value, dtype, size)};
  if (mask) in[3] = ir_cast(g, dtype == F16 ? mask : clear_of_overflow(g, mask), dtype);
  Node *y = ir_node(g, &(Node){OP_NATIVE, dtype, in[0]->shape, mask ? 4 : 3, in,
                               .attrs.native = {"sdpa", MLX_SDPA, {a.causal && !mask}, a.scale}});
  y = ir_slice(g, ir_move_axis(g, y, 1, 2), 3, sym_int(g, 0), ir_dim(g, node, 3), 1);
  y = ir_cast(g, y, node->dtype);
  if (mask) y = settle_masked_rows(g, y, mask, a.zero_rows);
  return a.zero_rows == ZERO_NAN_ROWS ? zero_nan_rows(g, y, a.value) : y;
}
