// Large products by one matrix become linear layers, which take in their bias. Those that share an
// input run as one.
#include "passes/join_epilogues.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

// Below these a product gains less than a copy of its matrix, or one more plan, would cost.
enum { LEAST_WEIGHTS = 256 * 256, LEAST_ROWS = 256 };

// matmul(x, m) -> linear(x, transpose(m))
static Node *product_as_linear(Rewriter *r, Node *product) {
  Graph *g = r->g;
  Node *x = product->in[0], *matrix = product->in[1];
  Sym *depth = ir_dim(g, matrix, -2), *columns = ir_dim(g, matrix, -1);
  if (dtype_accumulator(product->dtype) != F32 ||
      !sym_same(ir_size(g, matrix), sym_mul(g, depth, columns)) ||
      !sym_exact_div(g, depth, sym_int(g, 8)) ||
      guard_less(g, ir_size(g, matrix), sym_int(g, LEAST_WEIGHTS)))
    return NULL;
  Node *weight = ir_move_axis(g, ir_reshape(g, matrix, SHAPE(depth, columns)), 0, 1);
  Sym *rows = shape_product(g, &x->shape, 0, ir_rank(x) - 1);
  if (weight->op == OP_TRANSPOSE && guard_less(g, rows, sym_int(g, LEAST_ROWS))) return NULL;
  return ir_linear(g, x, weight, NULL);
}

// linear(x, w) + bias -> linear(x, w, bias)
static Node *absorb_bias(Rewriter *r, Node *add) {
  for (int side = 0; side < 2; side++) {
    Node *linear = add->in[side], *bias = add->in[1 - side];
    if (linear->op != OP_LINEAR || linear->count > 2 || !used_once(r, linear)) continue;
    if (bias->op == OP_CONST && ir_rank(bias) == 1 &&
        sym_same(bias->shape.dim[0], ir_dim(r->g, linear, -1)))
      return ir_linear(r->g, linear->in[0], linear->in[1], bias);
  }
  return NULL;
}

// The weights of such layers were stacked when the model was loaded, so each is a slice of the
// stack.
static Node *stack_of(const Node *node) {
  if (!is_linear(node) || (node->count > 2 && node->in[2]->op != OP_CONST)) return NULL;
  const Node *weight = node->in[1];
  if (weight->op != OP_SLICE || weight->in[0]->op != OP_CONST || weight->attrs.slice.step[0] != 1 ||
      weight->attrs.slice.step[1] != 1 ||
      !sym_same(weight->shape.dim[1], weight->in[0]->shape.dim[1]))
    return NULL;
  return shape_is_static(&weight->shape) && sym_is_constant(weight->attrs.slice.start[0])
             ? weight->in[0]
             : NULL;
}

static int64_t first_row(const Node *linear) { return linear->in[1]->attrs.slice.start[0]->value; }
static int64_t row_count(const Node *linear) { return linear->in[1]->shape.dim[0]->value; }

// What the layers of one input and one stack come to together.
typedef struct {
  NodeList layers;
  bool tried, merges;
  Node *bias;
} Siblings;

static void plan_merge(Graph *g, Siblings *siblings, const Node *stack) {
  siblings->tried = true;
  NodeList biases = {0};
  bool has_bias = false;
  Map by_row = {0};
  FOR_EACH (layer, siblings->layers)
    *map_slot(g->arena, &by_row, &(int64_t){first_row(*layer)}, sizeof(int64_t)) = *layer;
  for (int64_t row = 0; row < stack->shape.dim[0]->value;) {
    Node *next = map_get(&by_row, &row, sizeof row);
    if (!next) return;
    Shape shape = SHAPE(next->in[1]->shape.dim[0]);
    has_bias |= next->count > 2;
    VEC_PUSH(g->arena, biases,
             next->count > 2
                 ? next->in[2]
                 : ir_table(g, stack->dtype, shape,
                            arena_alloc(g->arena, row_count(next), dtype_size(stack->dtype))));
    row += row_count(next);
  }
  siblings->merges = biases.count == siblings->layers.count;
  if (has_bias) siblings->bias = ir_concat(g, biases.items, biases.count, 0);
}

// linear(x, stack[a:b], bias) -> linear(x, stack, biases)[.., a:b]
static Node *merge_siblings(Rewriter *r, Node *linear) {
  Node *stack = stack_of(linear);
  Siblings *siblings = stack ? map_get(r->context, &stack->id, sizeof stack->id) : NULL;
  if (!siblings) return NULL;
  if (!siblings->tried) plan_merge(r->g, siblings, stack);
  if (!siblings->merges) return NULL;
  Node *merged = linear->op == OP_LINEAR ? ir_linear(r->g, linear->in[0], stack, siblings->bias)
                                         : ir_integer_linear(r->g, linear->in[0], stack);
  return ir_part(r->g, merged, -1, first_row(linear), row_count(linear));
}

static void find_siblings(Graph *g, const Region *region, Map *by_stack) {
  NodeList order = region_order(g, region);
  FOR_EACH (node, order) {
    if (node_region(*node)) find_siblings(g, node_region(*node), by_stack);
    Node *stack = stack_of(*node);
    if (!stack) continue;
    void **slot = map_slot(g->arena, by_stack, &stack->id, sizeof stack->id);
    if (!*slot) *slot = NEW(g->arena, Siblings, 1);
    Siblings *siblings = *slot;
    VEC_PUSH(g->arena, siblings->layers, *node);
    if (siblings->layers.items[0]->in[0] != (*node)->in[0]) siblings->tried = true;
  }
}

void fuse_linears(Graph *g, Region *region) {
  static const Rule biases[] = {{OP_MATMUL, product_as_linear}, {OP_ADD, absorb_bias}, {0}};
  static const Rule merges[] = {
      {OP_LINEAR, merge_siblings}, {OP_INTEGER_LINEAR, merge_siblings}, {0}};
  rewrite(g, region, biases, NULL);
  Map by_stack = {0};
  find_siblings(g, region, &by_stack);
  if (!by_stack.count) return;
  rewrite(g, region, merges, &by_stack);
  join_epilogues(g, region);
}
