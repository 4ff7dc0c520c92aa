// Operators that read or rearrange a shape.
#include <inttypes.h>

#include "onnx/registry.h"

static void lower_identity(Lowering *l) {
  claim(l);
  output_value(l, 0, input_value(l, 0));
}

static int clamp_axis(int64_t axis, int rank) {
  return (int)min64(max64(axis < 0 ? axis + rank : axis, 0), rank);
}

static void lower_shape(Lowering *l) {
  int64_t start = attr_int(l, "start", 0), end = attr_int(l, "end", MAX_RANK);
  claim(l);
  Node *x = input(l, 0);
  int first = clamp_axis(start, ir_rank(x));
  Sym *count = sym_int(l->g, max64(clamp_axis(end, ir_rank(x)) - first, 0));
  output(l, 0, ir_host(l->g, I64, SHAPE(count), x->shape.dim + first));
}

static void lower_size(Lowering *l) {
  claim(l);
  output(l, 0, ir_sym(l->g, I64, ir_size(l->g, input(l, 0))));
}

static void lower_reshape(Lowering *l) {
  bool allow_zero = attr_int(l, "allowzero", 0);
  Ints old_shape = attr_ints(l, "shape");
  attr_ignore(l, "consumed_inputs");
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  Shape asked = l->version < 5 ? shape_of_ints(g, old_shape.items, old_shape.count)
                               : read_shape(l, input(l, 1));
  Shape shape = asked;
  int inferred = -1;
  for (int i = 0; i < shape.rank; i++) {
    if (!allow_zero && guard_is(g, shape.dim[i], 0)) shape.dim[i] = ir_dim(g, x, i);
    if (inferred < 0 && guard_is(g, shape.dim[i], -1)) shape.dim[inferred = i] = sym_int(g, 1);
  }
  if (inferred >= 0) {
    Sym *size = ir_size(g, x), *known = shape_product(g, &shape, 0, shape.rank);
    if (known->value <= 0 || size->value % known->value)
      ir_fail(g, "cannot reshape %s to %s", shape_text(g, &x->shape), shape_text(g, &asked));
    shape.dim[inferred] = sym_div(g, size, known);
  }
  output(l, 0, ir_reshape(g, x, shape));
}

static void lower_unsqueeze(Lowering *l) {
  Ints axes = attr_ints(l, "axes");
  claim(l);
  Node *x = input(l, 0);
  axes = axes_operand(l, axes, 1);
  Shape shape = {.rank = ir_rank(x) + axes.count};
  uint32_t added = axes_set(l->g, axes, shape.rank);
  for (int i = 0, next = 0; i < shape.rank; i++)
    shape.dim[i] = added & axis_bit(i) ? sym_int(l->g, 1) : x->shape.dim[next++];
  output(l, 0, ir_reshape(l->g, x, shape));
}

static void lower_squeeze(Lowering *l) {
  Ints axes = attr_ints(l, "axes");
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  axes = axes_operand(l, axes, 1);
  uint32_t dropped = 0;
  for (int i = 0; i < axes.count; i++) dropped |= axis_bit(ir_axis(g, axes.items[i], ir_rank(x)));
  // An empty list drops nothing, as the specification has it.
  for (int i = 0; !axes.count && !has_input(l, 1) && i < ir_rank(x); i++)
    if (guard_is(g, x->shape.dim[i], 1)) dropped |= axis_bit(i);
  output(l, 0, ir_squeeze(g, x, dropped));
}

static void lower_flatten(Lowering *l) {
  int64_t axis = attr_int(l, "axis", 1);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  int rank = ir_rank(x), cut = axis == rank ? rank : ir_axis(g, axis, rank);
  Shape shape = SHAPE(shape_product(g, &x->shape, 0, cut), shape_product(g, &x->shape, cut, rank));
  output(l, 0, ir_reshape(g, x, shape));
}

static void lower_expand(Lowering *l) {
  claim(l);
  Node *x = input(l, 0);
  Shape asked = read_shape(l, input(l, 1));
  output(l, 0, ir_broadcast(l->g, x, shape_broadcast(l->g, &x->shape, &asked)));
}

static Node *tile_axis(Graph *g, Node *x, int axis, Sym *repeats) {
  if (sym_is(repeats, 1)) return x;
  x = ir_unsqueeze(g, x, axis);
  Shape shape = x->shape;
  shape.dim[axis] = repeats;
  return ir_flatten(g, ir_broadcast(g, x, shape), axis, axis + 2);
}

static void lower_tile(Lowering *l) {
  claim(l);
  Node *x = input(l, 0);
  Syms repeats = read_syms(l, input(l, 1));
  if (repeats.count != ir_rank(x))
    ir_fail(l->g, "there are %d repeats for %d axes", repeats.count, ir_rank(x));
  for (int i = ir_rank(x) - 1; i >= 0; i--) x = tile_axis(l->g, x, i, repeats.items[i]);
  output(l, 0, x);
}

static void lower_transpose(Lowering *l) {
  Ints perm = attr_ints(l, "perm");
  claim(l);
  Node *x = input(l, 0);
  if (perm.count && perm.count != ir_rank(x))
    ir_fail(l->g, "perm has %d axes, but the input has %d", perm.count, ir_rank(x));
  int64_t reversed[MAX_RANK] = {0};
  for (int i = 0; i < ir_rank(x); i++) reversed[i] = ir_rank(x) - 1 - i;
  output(l, 0, ir_transpose(l->g, x, perm.count ? perm.items : reversed));
}

// Moves blocks of pixels out of the channels, or with `variant` into them.
static void lower_blocks(Lowering *l) {
  int64_t size = attr_int(l, "blocksize", 0);
  bool channels_first = attr_choice(l, "mode", (const char *[]){"DCR", "CRD", NULL});
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  if (size < 1 || size > MAX_DIMENSION) ir_fail(g, "blocksize is %" PRId64, size);
  if (ir_rank(x) != 4) ir_fail(g, "shape %s does not have 4 axes", shape_text(g, &x->shape));
  Sym *block = sym_int(g, size), *n = x->shape.dim[0], *c = x->shape.dim[1];
  Sym *h = x->shape.dim[2], *w = x->shape.dim[3];
  if (l->variant ? h->value % size || w->value % size : c->value % (size * size))
    ir_fail(g, "shape %s has no whole blocks of %" PRId64, shape_text(g, &x->shape), size);
  if (l->variant) {
    static const int64_t to_depth[2][6] = {{0, 3, 5, 1, 2, 4}, {0, 1, 3, 5, 2, 4}};
    x = ir_reshape(g, x, SHAPE(n, c, sym_div(g, h, block), block, sym_div(g, w, block), block));
    output(l, 0, ir_flatten(g, ir_transpose(g, x, to_depth[channels_first]), 1, 4));
    return;
  }
  static const int64_t to_space[2][6] = {{0, 3, 4, 1, 5, 2}, {0, 1, 4, 2, 5, 3}};
  c = sym_div(g, c, sym_int(g, size * size));
  x = ir_reshape(
      g, x, channels_first ? SHAPE(n, c, block, block, h, w) : SHAPE(n, block, block, c, h, w));
  x = ir_transpose(g, x, to_space[channels_first]);
  output(l, 0, ir_reshape(g, x, SHAPE(n, c, sym_times(g, h, size), sym_times(g, w, size))));
}

const OnnxOp shape_ops[] = {
    {"", "Identity", 1, OPSET_REVIEWED, 1, lower_identity,
     .flags = TAKES_STORAGE | TAKES_SEQUENCES},
    {"", "Shape", 1, OPSET_REVIEWED, 1, lower_shape, .flags = TAKES_STORAGE},
    {"", "Reshape", 1, OPSET_REVIEWED, 2, lower_reshape, .flags = TAKES_STORAGE},
    {"", "Unsqueeze", 1, OPSET_REVIEWED, 2, lower_unsqueeze, .flags = TAKES_STORAGE},
    {"", "Transpose", 1, OPSET_REVIEWED, 1, lower_transpose, .flags = TAKES_STORAGE},
    {"", "Size", 1, OPSET_REVIEWED, 1, lower_size, .flags = TAKES_STORAGE},
    {"", "Squeeze", 1, OPSET_REVIEWED, 2, lower_squeeze, .flags = TAKES_STORAGE},
    {"", "Flatten", 1, OPSET_REVIEWED, 1, lower_flatten, .flags = TAKES_STORAGE},
    {"", "Expand", 8, OPSET_REVIEWED, 2, lower_expand, .flags = TAKES_STORAGE},
    {"", "Tile", 6, OPSET_REVIEWED, 2, lower_tile, .flags = TAKES_STORAGE},
    {"", "DepthToSpace", 1, OPSET_REVIEWED, 1, lower_blocks, false},
    {"", "SpaceToDepth", 1, OPSET_REVIEWED, 1, lower_blocks, true},
    {0},
};
