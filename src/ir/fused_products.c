// Matrix products, attention and convolution.
#include <inttypes.h>
#include <math.h>

#include "ir/fused.h"

// A sum of outer products, so that memory stays that of the result. It serves any type.
static void add_outer_product(Graph *g, void *context, Node *index, Node **values) {
  const Node *node = context;
  Node *k = ir_unsqueeze(g, index, 0);
  Node *product = ir_mul(g, ir_cast(g, ir_gather(g, node->in[0], k, -1), values[0]->dtype),
                         ir_cast(g, ir_gather(g, node->in[1], k, -2), values[0]->dtype));
  values[0] = ir_add(g, values[0], product);
}

Node *decompose_matmul(Graph *g, Node *node) {
  Node *sum = ir_full(g, dtype_accumulator(node->dtype), node->shape, 0);
  ir_loop(g, ir_dim(g, node->in[0], -1), &sum, 1, 0, add_outer_product, node);
  return ir_cast(g, sum, node->dtype);
}

Node *ir_linear(Graph *g, Node *x, Node *weight, Node *bias) {
  if (ir_rank(weight) != 2) ir_fail(g, "the weight has shape %s", shape_text(g, &weight->shape));
  Node *product = ir_matmul(g, x, ir_move_axis(g, weight, 0, 1));
  if (bias) bias = ir_broadcast(g, ir_cast(g, bias, x->dtype), SHAPE(ir_dim(g, weight, 0)));
  if (shape_is_empty(&x->shape)) return bias ? ir_add(g, product, bias) : product;
  return ir_node(g, &(Node){.op = OP_LINEAR,
                            .dtype = x->dtype,
                            .shape = product->shape,
                            .count = bias ? 3 : 2,
                            .in = (Node *[]){x, weight, bias}});
}

Node *decompose_linear(Graph *g, Node *node) {
  Node *rows = ir_flatten(g, node->in[0], 0, ir_rank(node->in[0]) - 1);
  Node *product =
      ir_reshape(g, ir_matmul(g, rows, ir_move_axis(g, node->in[1], 0, 1)), node->shape);
  return node->count > 2 ? ir_add(g, product, node->in[2]) : product;
}

static bool attention_fits(Graph *g, const Attention *a) {
  Node *q = a->query, *k = a->key, *v = a->value;
  if (ir_rank(q) != 4 || ir_rank(k) != 4 || ir_rank(v) != 4) return false;
  bool fits = dtype_is_float(q->dtype) && k->dtype == q->dtype && v->dtype == q->dtype &&
              guard_equal(g, ir_dim(g, q, 0), ir_dim(g, k, 0)) &&
              guard_equal(g, ir_dim(g, q, 3), ir_dim(g, k, 3)) && ir_dim(g, k, 2)->value > 0 &&
              guard_is(g, sym_mod(g, ir_dim(g, q, 2), ir_dim(g, k, 2)), 0);
  for (int i = 0; i < 3; i++) fits = fits && guard_equal(g, ir_dim(g, k, i), ir_dim(g, v, i));
  return fits;
}

Node *ir_attention(Graph *g, Attention a) {
  if (!attention_fits(g, &a))
    ir_fail(g, "query %s, key %s and value %s do not fit as [batch, length, heads, size]",
            shape_text(g, &a.query->shape), shape_text(g, &a.key->shape),
            shape_text(g, &a.value->shape));
  Sym *const *dim = a.query->shape.dim;
  Shape shape = SHAPE(dim[0], dim[1], dim[2], ir_dim(g, a.value, 3));
  if (a.mask) {
    a.mask = ir_with_rank(g, a.mask, 4);
    ir_broadcast(g, a.mask, SHAPE(dim[0], dim[2], dim[1], ir_dim(g, a.key, 1)));  // or raises
    if (!dtype_is_float(a.mask->dtype)) ir_fail(g, "the mask is %s", dtype_name(a.mask->dtype));
  }
  Node proto = {OP_ATTENTION,
                a.query->dtype,
                shape,
                a.mask ? 4 : 3,
                (Node *[]){a.query, a.key, a.value, a.mask},
                .attrs.attention = {a.scale, a.causal, a.zero_rows}};
  return shape_is_empty(&a.key->shape) ? decompose_attention(g, &proto) : ir_node(g, &proto);
}

// [batch, length, heads, size] as [batch, groups, heads / groups, length, size], in float32.
static Node *by_group(Graph *g, Node *x, Sym *groups) {
  Sym *const *dim = x->shape.dim;
  Shape shape = SHAPE(dim[0], groups, sym_div(g, dim[2], groups), dim[1], dim[3]);
  return ir_reshape(g, ir_move_axis(g, ir_widen(g, x), 2, 1), shape);
}

Node *decompose_attention(Graph *g, Node *node) {
  Sym *const *dim = node->shape.dim;
  Sym *groups = ir_dim(g, node->in[1], 2), *keys = ir_dim(g, node->in[1], 1);
  Node *grouped = ir_matmul(g, by_group(g, node->in[0], groups),
                            ir_move_axis(g, by_group(g, node->in[1], groups), -1, -2));
  Node *scores = ir_reshape(g, grouped, SHAPE(dim[0], dim[2], dim[1], keys));
  scores = ir_with(g, OP_MUL, scores, node->attrs.attention.scale);
  if (node->count > 3) scores = ir_add(g, scores, ir_cast(g, node->in[3], scores->dtype));
  if (node->attrs.attention.causal) {
    Node *last =
        ir_add(g, ir_iota_along(g, I64, dim[1], 0, 2), ir_sym(g, I64, sym_sub(g, keys, dim[1])));
    scores = ir_select(g, ir_binary(g, OP_LE, ir_iota(g, I64, keys), last), scores,
                       ir_float(g, scores->dtype, -INFINITY));
  }
  Node *weights = ir_softmax(g, scores, -1);
  if (node->attrs.attention.zero_rows) {
    Node *masked = node->attrs.attention.zero_rows == ZERO_NAN_ROWS
                       ? ir_is_nan(g, weights)
                       : ir_with(g, OP_EQ, ir_reduce(g, OP_MAX, scores, axis_bit(3)), -INFINITY);
    weights = ir_select(g, masked, ir_float(g, weights->dtype, 0), weights);
  }
  Node *mixed =
      ir_matmul(g, ir_reshape(g, weights, grouped->shape), by_group(g, node->in[2], groups));
  mixed = ir_reshape(g, mixed, SHAPE(dim[0], dim[2], dim[1], dim[3]));
  return ir_cast(g, ir_move_axis(g, mixed, 1, 2), node->dtype);
}

// How many input elements the windows of a convolution span along one spatial axis.
static Sym *conv_span(Graph *g, Sym *outputs, Sym *taps, int64_t stride, int64_t dilation) {
  return sym_plus(g,
                  sym_add(g, sym_times(g, sym_plus(g, outputs, -1), stride),
                          sym_times(g, sym_plus(g, taps, -1), dilation)),
                  1);
}

Node *ir_conv(Graph *g, Node *x, Node *weight, const Convolution *conv) {
  int axes = ir_rank(x) - 2;
  if (axes > MAX_CONV_AXES) ir_refuse(g, "convolution has at most %d spatial axes", MAX_CONV_AXES);
  if (axes < 1 || ir_rank(weight) != ir_rank(x) || weight->dtype != x->dtype || conv->groups < 1 ||
      !guard_equal(g, sym_times(g, ir_dim(g, weight, -1), conv->groups), ir_dim(g, x, -1)) ||
      !guard_is(g, sym_mod(g, ir_dim(g, weight, 0), sym_int(g, conv->groups)), 0))
    ir_fail(g, "input %s and weight %s (channels last) do not fit in %" PRId64 " groups",
            shape_text(g, &x->shape), shape_text(g, &weight->shape), conv->groups);
  Node proto = {OP_CONV, x->dtype, x->shape, 2, .attrs.conv = {.groups = conv->groups}};
  proto.shape.dim[axes + 1] = ir_dim(g, weight, 0);
  for (int i = 0; i < axes; i++) {
    int64_t stride = conv->stride[i], dilation = conv->dilation[i];
    if (min64(stride, dilation) < 1 || max64(stride, dilation) > MAX_DIMENSION)
      ir_fail(g, "the stride is %" PRId64 " and the dilation %" PRId64, stride, dilation);
    Sym *padded = ir_dim(g, ir_pad(g, x, i + 1, conv->before[i], conv->after[i], NULL), i + 1);
    Sym *room =
        sym_sub(g, padded, conv_span(g, sym_int(g, 1), ir_dim(g, weight, i + 1), stride, dilation));
    if (guard_negative(g, room))
      ir_fail(g, "the kernel of weight %s is larger than input %s (channels last)",
              shape_text(g, &weight->shape), shape_text(g, &x->shape));
    proto.shape.dim[i + 1] = sym_plus(g, sym_div(g, room, sym_int(g, stride)), 1);
    proto.attrs.conv.stride[i] = stride;
    proto.attrs.conv.dilation[i] = dilation;
    proto.attrs.conv.before[i] = conv->before[i];
    if (guard_negative(g, conv->before[i])) {
      x = ir_pad(g, x, i + 1, conv->before[i], sym_max(g, conv->after[i], sym_int(g, 0)), NULL);
      proto.attrs.conv.before[i] = sym_int(g, 0);
    }
  }
  if (shape_is_empty(&x->shape) || shape_is_empty(&weight->shape))
    return ir_full(g, x->dtype, proto.shape, 0);
  proto.in = (Node *[]){x, weight};
  return ir_node(g, &proto);
}

// For each group, the matrix of windows times the matrix of filters.
Node *decompose_conv(Graph *g, Node *node) {
  Node *x = node->in[0], *weight = node->in[1];
  int axes = ir_rank(x) - 2;
  int64_t perm[MAX_RANK] = {0};
  for (int i = axes - 1; i >= 0; i--) {
    int64_t stride = node->attrs.conv.stride[i], dilation = node->attrs.conv.dilation[i];
    Sym *outputs = ir_dim(g, node, i + 1), *taps = ir_dim(g, weight, i + 1),
        *before = node->attrs.conv.before[i];
    Sym *after = sym_sub(g, conv_span(g, outputs, taps, stride, dilation),
                         sym_add(g, before, ir_dim(g, x, i + 1)));
    x = ir_pad(g, x, i + 1, before, sym_max(g, after, sym_int(g, 0)), NULL);
    x = ir_windows(g, x, i + 1, outputs, taps, sym_int(g, stride), sym_int(g, dilation));
    perm[1 + i] = 1 + 2 * i;
    perm[1 + axes + i] = 2 + 2 * i;
  }
  perm[1 + 2 * axes] = 1 + 2 * axes;
  Sym *groups = sym_int(g, node->attrs.conv.groups), *channels = ir_dim(g, weight, -1);
  Sym *rows = shape_product(g, &node->shape, 0, axes + 1),
      *taps = shape_product(g, &weight->shape, 1, axes + 1);
  x = ir_reshape(g, ir_transpose(g, x, perm), SHAPE(rows, taps, groups, channels));
  x = ir_flatten(g, ir_move_axis(g, x, 2, 0), 2, 4);
  weight = ir_reshape(g, weight,
                      SHAPE(groups, sym_div(g, ir_dim(g, weight, 0), groups), ir_dim(g, x, 2)));
  return ir_reshape(g, ir_move_axis(g, ir_matmul(g, x, ir_move_axis(g, weight, 1, 2)), 0, 1),
                    node->shape);
}
