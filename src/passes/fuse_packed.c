// A product with a dequantized weight takes that weight packed. It is mostly stored so already.
// If not, the repacking depends on constants alone, and is hoisted.
#include "ir/packed.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

// `x` without an OP_UNPACK, which is never hoisted.
static Node *hoistable_fields(Graph *g, Node *x) {
  const Node *unpack = x->op == OP_RESHAPE ? x->in[0] : x;
  if (unpack->op != OP_UNPACK) return x;
  int bits = (int)unpack->attrs.unpack.bits, rank = ir_rank(unpack);
  Node *planes[8], *bytes = ir_unsqueeze(g, unpack->in[0], -1);
  for (int i = 0; i < 8 / bits; i++) planes[i] = ir_with(g, OP_SHR, bytes, i * bits);
  Node *fields = ir_flatten(g, ir_concat(g, planes, 8 / bits, -1), rank - 1, rank + 1);
  return ir_reshape(g, ir_slice(g, fields, -1, sym_int(g, 0), ir_dim(g, unpack, -1), 1), x->shape);
}

// Integers as packed rows of `count` unsigned fields. Signed ones move up by half their range.
static Node *repack(Graph *g, Node *x, int bits, int depth_axis, Sym *rows, Sym *count) {
  Node *stored = bytes_of_fields(ir_move_axis(g, x, depth_axis, 1), bits);
  if (stored && shape_same(&stored->shape, &SHAPE(rows, sym_div(g, count, sym_int(g, 8 / bits)))))
    return stored;
  Node *fields = ir_cast(g, hoistable_fields(g, x), U8);
  if (x->dtype == I8) fields = ir_with(g, OP_XOR, fields, 1 << (bits - 1));
  fields = ir_move_axis(g, fields, depth_axis, 1);
  Sym *given = ir_dim(g, fields, 1);
  fields = ir_broadcast(g, fields, SHAPE(rows, given));
  return ir_pack(g, ir_pad(g, fields, 1, sym_int(g, 0), sym_sub(g, count, given), NULL), bits);
}

static Node *packed_product(Graph *g, Node *x, Node *factor, int depth_axis, Node *bias) {
  while (factor->op == OP_RESHAPE && ir_rank(factor->in[0]) >= 2 &&
         sym_same(ir_dim(g, factor, -1), ir_dim(g, factor->in[0], -1)) &&
         sym_same(ir_dim(g, factor, -2), ir_dim(g, factor->in[0], -2)))
    factor = factor->in[0];
  if (factor->op == OP_TRANSPOSE) factor = factor->in[0], depth_axis = !depth_axis;
  if (factor->op != OP_DEQUANTIZE || factor->in[1]->dtype != x->dtype) return NULL;
  int bits = (int)factor->attrs.dequantize.bits;
  int64_t block = factor->attrs.dequantize.block, depth = ir_dim(g, factor, depth_axis)->value;
  if (block && (factor->attrs.dequantize.axis != depth_axis || block % BLOCK_UNIT)) return NULL;
  for (int i = 1; !block && i < factor->count; i++)
    if (!sym_is(ir_dim(g, factor->in[i], depth_axis), 1)) return NULL;
  block = packed_block(block, depth);
  Sym *n = ir_dim(g, factor, !depth_axis), *blocks = sym_int(g, ceil_div(depth, block));
  PackedWeight weight = {
      bits, block, repack(g, factor->in[0], bits, depth_axis, n, sym_times(g, blocks, block)),
      ir_broadcast(g, ir_move_axis(g, factor->in[1], depth_axis, 1), SHAPE(n, blocks))};
  if (factor->count > 2) {
    weight.zeros = repack(g, factor->in[2], bits, depth_axis, n, blocks);
  } else if (factor->in[0]->dtype == U8) {
    weight.zeros = ir_full(g, U8, SHAPE(n, sym_ceil_div(g, blocks, sym_int(g, 8 / bits))), 0);
  }
  return ir_packed_linear(g, x, weight, bias);
}

static Node *pack_matmul(Rewriter *r, Node *node) {
  return packed_product(r->g, node->in[0], node->in[1], 0, NULL);
}

static Node *pack_linear(Rewriter *r, Node *node) {
  return packed_product(r->g, node->in[0], node->in[1], 1, node->count > 2 ? node->in[2] : NULL);
}

void fuse_packed(Graph *g, Region *region) {
  static const Rule rules[] = {{OP_MATMUL, pack_matmul}, {OP_LINEAR, pack_linear}, {0}};
  rewrite(g, region, rules, NULL);
}
