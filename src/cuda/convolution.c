#include "cuda/convolution.h"

#include "cuda/product.h"

Geometry geometry_of(Graph *g, const Node *node) {
  Node *weight = node->in[1];
  int axes = ir_rank(node) - 2;
  Geometry c = {.groups = node->attrs.conv.groups,
                .lines = shape_product(g, &node->shape, 0, axes),
                .rows = shape_product(g, &node->shape, 0, axes + 1)};
  c.depth = c.inputs = guard_value(g, ir_dim(g, weight, -1));
  c.outputs = guard_value(g, ir_dim(g, weight, 0)) / c.groups;
  for (int i = 0; i < MAX_CONV_AXES; i++) {
    int own = i - (MAX_CONV_AXES - axes);
    c.depth *= c.taps[i] = own < 0 ? 1 : guard_value(g, ir_dim(g, weight, own + 1));
    c.stride[i] = own < 0 ? 1 : node->attrs.conv.stride[own];
    c.dilation[i] = own < 0 ? 1 : node->attrs.conv.dilation[own];
    c.in[i] = own < 0 ? sym_int(g, 1) : ir_dim(g, node->in[0], own + 1);
    c.out[i] = own < 0 ? sym_int(g, 1) : ir_dim(g, node, own + 1);
    c.before[i] = own < 0 ? sym_int(g, 0) : node->attrs.conv.before[own];
  }
  return c;
}

// Whether a window may reach outside the input along an axis.
static bool is_padded(Graph *g, const Geometry *c, int axis) {
  Sym *last = sym_plus(g, sym_times(g, sym_plus(g, c->out[axis], -1), c->stride[axis]),
                       (c->taps[axis] - 1) * c->dilation[axis]);
  return !sym_is(c->before[axis], 0) || !sym_is(sym_less(g, last, c->in[axis]), 1);
}

static bool is_pointwise(Graph *g, const Geometry *c) {
  for (int i = 0; i < MAX_CONV_AXES; i++)
    if (c->stride[i] > 1 || is_padded(g, c, i) || !sym_same(c->in[i], c->out[i])) return false;
  return c->depth == c->inputs;
}

static void define_axis(Kernel *k, const Geometry *c, int axis) {
  Arena *arena = k->g->arena;
  char name = "ZYX"[axis];
  kernel_size(k, arena_format(arena, "IN_%c", name), c->in[axis]);
  kernel_size(k, arena_format(arena, "OUT_%c", name), c->out[axis]);
  kernel_size(k, arena_format(arena, "BEFORE_%c", name), c->before[axis]);
  kernel_size(k, arena_format(arena, "TAPS_%c", name), sym_int(k->g, c->taps[axis]));
  kernel_size(k, arena_format(arena, "STRIDE_%c", name), sym_int(k->g, c->stride[axis]));
  kernel_size(k, arena_format(arena, "DILATION_%c", name), sym_int(k->g, c->dilation[axis]));
  kernel_define(k, arena_format(arena, "PADDED_%c", name), "%d", is_padded(k->g, c, axis));
}

// What the epilogue reads, as far as `budget` nodes show.
typedef struct {
  int budget;
  Text prefetches;  // of element `i` of each weight that has one for a channel
  bool has_residual;
} Epilogue;

static void survey(Kernel *k, Node *node, Epilogue *epilogue) {
  if (node == k->node || epilogue->budget-- <= 0) return;
  if (node->op == OP_CONST && sym_same(ir_size(k->g, node), ir_dim(k->g, k->node, -1))) {
    text_add(&epilogue->prefetches, "prefetch((const %s *)%s + (i)), ", cuda_type(node->dtype),
             kernel_word(k, address_of(k->s, node)));
  } else if (node != k->root && is_stored(k->s, node)) {
    epilogue->has_residual = true;
  } else {
    for (int i = 0; i < node->count; i++) survey(k, node->in[i], epilogue);
  }
}

void define_convolution(Kernel *k, const Geometry *c, int lanes) {
  Graph *g = k->g;
  Node *node = k->node;
  kernel_type(k, "T", node->in[0]->dtype);
  kernel_type(k, "W", node->in[1]->dtype);
  kernel_size(k, "GROUPS", sym_int(g, c->groups));
  kernel_size(k, "INPUTS", sym_int(g, c->inputs));
  kernel_size(k, "OUTPUTS", sym_int(g, c->outputs));
  for (int axis = 0; axis < MAX_CONV_AXES; axis++) define_axis(k, c, axis);
  define_exactness(k);
  kernel_define(k, "LANES", "%d", lanes);
  kernel_define(k, "CONSTANT_WEIGHTS", "%d", kernel_is_constant(k, node->in[1]));
  kernel_size(k, "ROWS", c->rows);
  kernel_define(k, "IS_POINTWISE", "%d", is_pointwise(g, c));
  kernel_input(k, "WEIGHT", node->in[1]);
  kernel_writer(k, "write", SHAPE(c->rows, sym_int(g, c->groups * c->outputs)), lanes);
  Epilogue epilogue = {.budget = 32, .prefetches = {.arena = g->arena}};
  survey(k, k->root, &epilogue);
  kernel_define(k, "PREFETCH_BIASES(i)", "(%svoid())", text_chars(&epilogue.prefetches));
  // Rows go through the epilogue together to overlap their loads, at the price of longer code.
  kernel_define(k, "MOST_BATCH", "%d", epilogue.has_residual ? 8 : 2);
}
