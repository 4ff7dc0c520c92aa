#include "ir/experts.h"

#include <float.h>
#include <math.h>

#include "ir/ragged.h"

enum { MOST_ROUNDS = 16 };  // so many are chosen one by one, which needs no sort

Node *ir_top(Graph *g, Node *scores, int64_t count) {
  return ir_node(g,
                 &(Node){OP_TOP, I32, SHAPE(ir_dim(g, scores, 0), sym_int(g, count)), 1, &scores});
}

Node *decompose_top(Graph *g, Node *node) {
  int64_t count = node->shape.dim[1]->value;
  Node *scores = node->in[0], *least = ir_float(g, F32, -FLT_MAX);
  scores = ir_select(g, ir_binary(g, OP_LT, least, scores), scores, least);
  if (count > MOST_ROUNDS)
    return ir_cast(g, ir_part(g, ir_argsort(g, ir_unary(g, OP_NEG, scores), 1), 1, 0, count), I32);
  Node *choices[MOST_ROUNDS], *each = ir_iota(g, I64, ir_dim(g, scores, 1));
  for (int i = 0; i < count; i++) {
    choices[i] = ir_argmax(g, scores, 1, false);
    scores =
        ir_select(g, ir_binary(g, OP_EQ, each, choices[i]), ir_float(g, F32, -INFINITY), scores);
  }
  return ir_cast(g, ir_concat(g, choices, (int)count, 1), I32);
}

void ir_group(Graph *g, Node *keys, Sym *groups, Node *out_results[GROUP_RESULTS]) {
  Node *node =
      ir_node(g, &(Node){OP_GROUP, DTYPE_NONE, SCALAR_SHAPE, 1, &keys, .attrs.group = {groups}});
  for (int i = 0; i < GROUP_RESULTS; i++)
    out_results[i] =
        ir_pick(g, node, i, I32, i == GROUP_BOUNDS ? SHAPE(sym_plus(g, groups, 1)) : keys->shape);
}

Node *decompose_group(Graph *g, Node *pick) {
  Node *keys = pick->in[0]->in[0], *sources = ir_argsort(g, keys, 0);
  Node *each = ir_iota(g, I32, ir_dim(g, pick, 0));
  switch (pick->attrs.pick.result) {
    case GROUP_KEYS: return ir_gather(g, keys, sources, 0);
    case GROUP_SOURCES: return ir_cast(g, sources, I32);
    case GROUP_PLACES: return ir_scatter(g, SCATTER_REPLACE, each, sources, each);
    default: break;
  }
  Node *is_below = ir_cast(g, ir_binary(g, OP_LT, keys, ir_unsqueeze(g, each, 1)), I32);
  return ir_flatten(g, ir_reduce(g, OP_ADD, is_below, axis_bit(1)), 0, 2);
}

Node *ir_expert_linear(Graph *g, ExpertLinear p) {
  PackedWeight w = p.weight;
  DType dtype = p.x->dtype;
  Sym *experts = ir_dim(g, w.bytes, 0), *n = ir_dim(g, w.bytes, 1), *depth = ir_dim(g, p.x, 1);
  if (!guard_equal(g, sym_times(g, ir_dim(g, w.bytes, 2), w.bits ? 8 / w.bits : 1), depth))
    ir_fail(g, "the experts' weight has shape %s, which is not %lld weights a row",
            shape_text(g, &w.bytes->shape), (long long)depth->value);
  Node *in[7] = {p.x, p.routing.experts, w.bits ? w.bytes : ir_cast(g, w.bytes, dtype)};
  int count = 3;
  if (w.bits) {
    Shape shape = SHAPE(experts, n, sym_ceil_div(g, depth, sym_int(g, w.block)));
    in[count++] = ir_reshape_named(g, ir_cast(g, w.scales, dtype), shape, "scales");
    shape.dim[2] = sym_ceil_div(g, shape.dim[2], sym_int(g, 8 / w.bits));
    if (w.zeros) in[count++] = ir_reshape_named(g, ir_cast(g, w.zeros, U8), shape, "zero points");
  }
  if (p.bias)
    in[count++] = ir_reshape_named(g, ir_cast(g, p.bias, dtype), SHAPE(experts, n), "biases");
  if (p.routing.bounds) in[count++] = p.routing.bounds;
  Node proto = {OP_EXPERT_LINEAR,
                dtype,
                SHAPE(ir_dim(g, in[1], 0), n),
                count,
                in,
                .attrs.expert_linear = {w.bits, w.block, !!w.zeros, !!p.bias, !!p.routing.bounds}};
  return shape_is_empty(&w.bytes->shape) ? decompose_expert_linear(g, &proto) : ir_node(g, &proto);
}

ExpertLinear expert_linear_of_node(const Node *node) {
  Node *const *next = node->in + 3;
  ExpertLinear p = {node->in[0],
                    {node->in[1]},
                    {node->attrs.expert_linear.bits, node->attrs.expert_linear.block, node->in[2]}};
  if (p.weight.bits) p.weight.scales = *next++;
  if (node->attrs.expert_linear.has_zeros) p.weight.zeros = *next++;
  if (node->attrs.expert_linear.has_bias) p.bias = *next++;
  if (node->attrs.expert_linear.sorted) p.routing.bounds = *next;
  return p;
}

typedef struct {
  Node *rows, *experts;  // [tiles, width, k] and [tiles]
  ExpertFunction *function;
  const void *context;
} Turns;

static void take_turn(Graph *g, void *context, Node *index, Node **values) {
  const Turns *t = context;
  values[0] = t->function(g, t->context, ir_gather(g, t->rows, index, 0),
                          ir_gather(g, t->experts, index, 0));
}

Node *ir_by_expert(Graph *g, Node *x, Routing routing, ExpertFunction *function,
                   const void *context) {
  Sym *rows = ir_dim(g, routing.experts, 0);
  Node *repeats = ir_sym(g, I64, sym_div(g, rows, ir_dim(g, x, 0))), *result;
  Tiles tiles = {ir_cast(g, routing.experts, I64),
                 .token = ir_div(g, ir_iota_along(g, I64, rows, 0, 2), repeats)};
  if (routing.bounds && !guard_less(g, rows, ir_dim(g, routing.bounds, 0))) {
    Ragged by_expert = ragged_of_bounds(g, routing.bounds, rows);
    tiles = ragged_tiles(g, &by_expert);
  }
  Turns turns = {ir_gather(g, x, tiles.token, 0), tiles.sequence, function, context};
  ir_loop(g, ir_dim(g, tiles.sequence, 0), &result, 0, 1, take_turn, &turns);
  result = ir_flatten(g, result, 0, 2);
  return tiles.place ? ir_gather(g, result, tiles.place, 0) : result;
}

static Node *multiply(Graph *g, const void *context, Node *rows, Node *expert) {
  ExpertLinear p = *(const ExpertLinear *)context;
  Node **parts[] = {&p.weight.bytes, &p.weight.scales, &p.weight.zeros, &p.bias};
  for (int i = 0; i < COUNT_OF(parts); i++)
    if (*parts[i]) *parts[i] = ir_gather(g, *parts[i], expert, 0);
  PackedWeight w = p.weight;
  if (!w.bits) return ir_linear(g, rows, w.bytes, p.bias);
  Sym *bytes = sym_times(g, ir_dim(g, w.scales, 1), w.block * w.bits / 8);
  w.bytes = ir_pad(g, w.bytes, 1, sym_int(g, 0), sym_sub(g, bytes, ir_dim(g, w.bytes, 1)), NULL);
  return ir_packed_linear(g, rows, w, p.bias);
}

Node *decompose_expert_linear(Graph *g, Node *node) {
  ExpertLinear p = expert_linear_of_node(node);
  return ir_by_expert(g, p.x, p.routing, multiply, &p);
}

Node *ir_swiglu(Graph *g, Node *gate, Node *linear, Swiglu unit) {
  gate = ir_with(g, OP_MIN, gate, unit.limit);
  gate = ir_mul(g, gate, ir_unary(g, OP_SIGMOID, ir_with(g, OP_MUL, gate, unit.alpha)));
  linear = ir_with(g, OP_MAX, ir_with(g, OP_MIN, linear, unit.limit), -unit.limit);
  return ir_mul(g, gate, ir_with(g, OP_ADD, linear, unit.beta));
}

Node *ir_expert_swiglu(Graph *g, Node *product, Swiglu unit) {
  Node proto = *product;
  proto.op = OP_EXPERT_SWIGLU;
  proto.shape.dim[1] = sym_div(g, product->shape.dim[1], sym_int(g, 2));
  proto.attrs.expert_linear.alpha = unit.alpha;
  proto.attrs.expert_linear.beta = unit.beta;
  proto.attrs.expert_linear.limit = unit.limit;
  return ir_node(g, &proto);
}

Node *decompose_expert_swiglu(Graph *g, Node *node) {
  Node *both = ir_expert_linear(g, expert_linear_of_node(node)), *parts[2];
  for (int i = 0; i < 2; i++)
    parts[i] = ir_widen(g, ir_slice(g, both, 1, sym_int(g, i), node->shape.dim[1], 2));
  Swiglu unit = {node->attrs.expert_linear.alpha, node->attrs.expert_linear.beta,
                 node->attrs.expert_linear.limit};
  return ir_cast(g, ir_swiglu(g, parts[0], parts[1], unit), node->dtype);
}
