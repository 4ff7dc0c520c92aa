// Matrix units take input channels in runs of 16 bytes, so convolutions get whole runs.
#include "ir/fused_conv.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

// Groups with fewer input channels than this are not worth a matrix product.
enum { FEW_CHANNELS = 8 };

static int64_t missing_channels(Graph *g, const Node *conv) {
  int64_t run = conv_channel_run(g, conv);
  if (conv->dtype == F64) return 0;
  return (run - guard_value(g, ir_dim(g, conv->in[1], -1)) % run) % run;
}

static Node *on_factors(Graph *g, const Node *conv, Node *x, Node *weight) {
  Node **operands = arena_copy(g->arena, conv->in, conv->count * sizeof(Node *));
  operands[0] = x, operands[1] = weight;
  return ir_rebuild(g, conv, operands);
}

// conv(x, w) -> conv(windows of x, w), where the taps of the last axis have joined the channels.
// An image's three channels and seven taps so fill 21 places of 24, in place of 3 of 8.
static Node *gather_taps(Rewriter *r, Node *conv) {
  Graph *g = r->g;
  Node *weight = conv->in[1];
  int rank = ir_rank(conv), axis = rank - 3;
  if (conv->attrs.conv.groups > 1 || !missing_channels(g, conv)) return NULL;
  int64_t taps = guard_value(g, ir_dim(g, weight, -2));
  if (guard_value(g, ir_dim(g, weight, -1)) >= FEW_CHANNELS || taps == 1 ||
      taps > FEW_CHANNELS * conv->attrs.conv.stride[axis])
    return NULL;
  Node gathered = *conv;
  gathered.attrs.conv.stride[axis] = gathered.attrs.conv.dilation[axis] = 1;
  gathered.attrs.conv.before[axis] = sym_int(g, 0);
  Node *x = ir_flatten(g, conv_windows(g, conv, conv->in[0], axis), rank - 1, rank + 1);
  weight = ir_unsqueeze(g, ir_flatten(g, weight, rank - 2, rank), -2);
  return on_factors(g, &gathered, x, weight);
}

static Node *with_zeros(Graph *g, Node *x, int64_t groups, int64_t count) {
  int rank = ir_rank(x);
  Shape shape = x->shape;
  shape.dim[rank - 1] = sym_int(g, groups);
  shape_push(g, &shape, sym_div(g, ir_dim(g, x, -1), sym_int(g, groups)));
  x = ir_pad(g, ir_reshape(g, x, shape), -1, sym_int(g, 0), sym_int(g, count), NULL);
  return ir_flatten(g, x, rank - 1, rank + 1);
}

static Node *padded_filters(Graph *g, const Node *conv, int64_t count) {
  Node *weight = conv->in[1];
  if (conv->count < 4) return with_zeros(g, weight, 1, count);
  Node *zeros = conv->in[3];
  while (ir_rank(zeros) < ir_rank(weight)) zeros = ir_unsqueeze(g, zeros, -1);
  Shape shape = weight->shape;
  shape.dim[shape.rank - 1] = sym_int(g, count);
  return ir_concat2(g, weight, ir_broadcast(g, zeros, shape), -1);
}

// conv(x, w) -> conv(pad(x), pad(w))
static Node *pad_channels(Rewriter *r, Node *conv) {
  Graph *g = r->g;
  int64_t missing = missing_channels(g, conv), groups = conv->attrs.conv.groups;
  if (!missing || (groups > 1 && guard_value(g, ir_dim(g, conv->in[1], -1)) < FEW_CHANNELS))
    return NULL;
  return on_factors(g, conv, with_zeros(g, conv->in[0], groups, missing),
                    padded_filters(g, conv, missing));
}

void align_channels(Graph *g, Region *region) {
  static const Rule rules[] = {{OP_CONV, gather_taps},
                               {OP_CONV, pad_channels},
                               {OP_INTEGER_CONV, gather_taps},
                               {OP_INTEGER_CONV, pad_channels},
                               {0}};
  rewrite(g, region, rules, NULL);
}
