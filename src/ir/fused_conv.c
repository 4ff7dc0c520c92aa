// Convolution.
#include "ir/fused_conv.h"

#include <inttypes.h>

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

int64_t conv_channel_run(Graph *g, const Node *conv) {
  const Node *weight = conv->in[1];
  bool has_one_tap = sym_is(shape_product(g, &weight->shape, 1, ir_rank(weight) - 1), 1);
  return min64(16 / dtype_size(weight->dtype), has_one_tap ? 8 : 16);
}

Node *conv_windows(Graph *g, const Node *conv, Node *x, int axis) {
  int64_t stride = conv->attrs.conv.stride[axis], dilation = conv->attrs.conv.dilation[axis];
  Sym *outputs = ir_dim(g, conv, axis + 1), *taps = ir_dim(g, conv->in[1], axis + 1);
  Sym *before = conv->attrs.conv.before[axis];
  Sym *after = sym_sub(g, conv_span(g, outputs, taps, stride, dilation),
                       sym_add(g, before, ir_dim(g, x, axis + 1)));
  Node *filler = conv->op == OP_INTEGER_CONV ? conv->in[2] : NULL;
  x = ir_pad(g, x, axis + 1, before, sym_max(g, after, sym_int(g, 0)), filler);
  return ir_windows(g, x, axis + 1, outputs, taps, sym_int(g, stride), sym_int(g, dilation));
}

Node *conv_window_matrices(Graph *g, const Node *node) {
  Node *x = node->in[0], *weight = node->in[1];
  int axes = ir_rank(x) - 2;
  int64_t perm[MAX_RANK] = {0};
  for (int i = axes - 1; i >= 0; i--) {
    x = conv_windows(g, node, x, i);
    perm[1 + i] = 1 + 2 * i;
    perm[1 + axes + i] = 2 + 2 * i;
  }
  perm[1 + 2 * axes] = 1 + 2 * axes;
  Sym *groups = sym_int(g, node->attrs.conv.groups), *channels = ir_dim(g, weight, -1);
  Sym *rows = shape_product(g, &node->shape, 0, axes + 1),
      *taps = shape_product(g, &weight->shape, 1, axes + 1);
  x = ir_reshape(g, ir_transpose(g, x, perm), SHAPE(rows, taps, groups, channels));
  return ir_flatten(g, ir_move_axis(g, x, 2, 0), 2, 4);
}

Node *conv_filter_matrices(Graph *g, const Node *node) {
  Node *weight = node->in[1];
  Sym *groups = sym_int(g, node->attrs.conv.groups);
  Shape shape = SHAPE(groups, sym_div(g, ir_dim(g, weight, 0), groups),
                      shape_product(g, &weight->shape, 1, ir_rank(weight)));
  return ir_move_axis(g, ir_reshape(g, weight, shape), 1, 2);
}

Node *decompose_conv(Graph *g, Node *node) {
  Node *products = ir_matmul(g, conv_window_matrices(g, node), conv_filter_matrices(g, node));
  return ir_reshape(g, ir_move_axis(g, products, 0, 1), node->shape);
}
