#include "ir/packed.h"

Node *ir_packed_linear(Graph *g, Node *x, PackedWeight w, Node *bias) {
  Sym *n = ir_dim(g, w.bytes, 0), *blocks = sym_ceil_div(g, ir_dim(g, x, -1), sym_int(g, w.block));
  Node *in[5] = {x,
                 ir_reshape_named(g, w.bytes, SHAPE(n, sym_times(g, blocks, w.block * w.bits / 8)),
                                  "the weight's bytes"),
                 ir_reshape_named(g, ir_cast(g, w.scales, x->dtype), SHAPE(n, blocks), "scales")};
  int count = 3;
  if (w.zeros && w.zeros->dtype == U8) {
    Sym *bytes = sym_ceil_div(g, blocks, sym_int(g, 8 / w.bits));
    in[count++] = ir_reshape_named(g, w.zeros, SHAPE(n, bytes), "zero points");
  } else if (w.zeros) {
    in[count++] =
        ir_reshape_named(g, ir_cast(g, w.zeros, x->dtype), SHAPE(n, blocks), "zero points");
  }
  if (bias) in[count++] = ir_broadcast(g, ir_cast(g, bias, x->dtype), SHAPE(n));
  Shape shape = x->shape;
  shape.dim[shape.rank - 1] = n;
  return ir_node(g, &(Node){OP_PACKED_LINEAR, x->dtype, shape, count, in,
                            .attrs.packed_linear = {w.bits, w.block, !!w.zeros, !!bias}});
}

PackedWeight packed_weight(const Node *node) {
  return (PackedWeight){node->attrs.packed_linear.bits, node->attrs.packed_linear.block,
                        node->in[1], node->in[2],
                        node->attrs.packed_linear.has_zeros ? node->in[3] : NULL};
}

Node *packed_bias(const Node *node) {
  return node->attrs.packed_linear.has_bias ? node->in[node->count - 1] : NULL;
}

Node *packed_zeros(Graph *g, PackedWeight w) {
  if (!w.zeros) return ir_int(g, F32, 1 << (w.bits - 1));
  if (w.zeros->dtype != U8) return ir_cast(g, w.zeros, F32);
  return ir_cast(g, ir_unpack(g, w.zeros, (int)w.bits, U8, ir_dim(g, w.scales, 1)), F32);
}

Node *packed_fields(Graph *g, Node *bytes, int bits, DType dtype, Sym *count) {
  Node *fields = ir_unpack(g, bytes, bits, U8, count);
  return dtype == U8 ? fields
                     : ir_add(g, ir_cast(g, fields, I8), ir_int(g, I8, -(1 << (bits - 1))));
}

Node *bytes_of_fields(const Node *x, int bits) {
  if (x->dtype == I8 && x->op == OP_ADD && ir_is_number(x->in[1], -(1 << (bits - 1))) &&
      x->in[0]->op == OP_CAST)
    x = x->in[0]->in[0];
  return x->op == OP_UNPACK && x->dtype == U8 && x->attrs.unpack.bits == bits ? x->in[0] : NULL;
}

Node *decompose_packed_linear(Graph *g, Node *node) {
  PackedWeight w = packed_weight(node);
  Sym *n = ir_dim(g, w.scales, 0), *blocks = ir_dim(g, w.scales, 1);
  Node *fields = ir_unpack(g, w.bytes, (int)w.bits, U8, sym_times(g, blocks, w.block));
  fields = ir_cast(g, ir_reshape(g, fields, SHAPE(n, blocks, sym_int(g, w.block))), F32);
  Node *steps = ir_sub(g, fields, ir_unsqueeze(g, packed_zeros(g, w), -1));
  Node *weight = ir_mul(g, steps, ir_unsqueeze(g, ir_cast(g, w.scales, F32), -1));
  weight = ir_flatten(g, ir_cast(g, weight, node->dtype), 1, 3);
  weight = ir_slice(g, weight, 1, sym_int(g, 0), ir_dim(g, node->in[0], -1), 1);
  return ir_linear(g, node->in[0], weight, packed_bias(node));
}

Node *ir_dequantize(Graph *g, Node *values, Node *scales, Node *zeros, DType dtype, int bits,
                    int axis, int64_t block) {
  return ir_node(
      g, &(Node){OP_DEQUANTIZE, dtype, values->shape, zeros ? 3 : 2,
                 (Node *[]){values, scales, zeros}, .attrs.dequantize = {bits, axis, block}});
}

static Node *for_each_value(Graph *g, const Node *node, Node *parameter) {
  int64_t axis = node->attrs.dequantize.axis, block = node->attrs.dequantize.block;
  parameter = ir_cast(g, parameter, F32);
  if (!block) return parameter;
  Node *blocks = ir_div(g, ir_iota(g, I64, ir_dim(g, node, axis)), ir_int(g, I64, block));
  return ir_gather(g, parameter, blocks, axis);
}

Node *decompose_dequantize(Graph *g, Node *node) {
  Node *steps = ir_cast(g, node->in[0], F32);
  if (node->count > 2) steps = ir_sub(g, steps, for_each_value(g, node, node->in[2]));
  return ir_cast(g, ir_mul(g, steps, for_each_value(g, node, node->in[1])), node->dtype);
}
