// Decides which nodes reach memory. Each one that does is the root of a kernel, which computes all
// that lies between it and other stored nodes: views, gathers and elementwise nodes as expressions,
// and at most one anchor, a node with a kernel of its own.
//
// The choice looks at structure alone, never at the sizes of one run, so that it cannot make the
// bits of a result depend on what ran before.
#include "cuda/scheduler.h"

// Bounds on one kernel, which keep its source, its arguments and the emitter's recursion small.
enum { MOST_NODES = 160, MOST_DEPTH = 96 };
// The most work that is done again rather than stored, by how often an element is needed.
enum { COST_FLOAT_DIVISION = 8, COST_SLOW_OP = 64, MOST_COST_REPEATED = 40, MOST_COST_OFTEN = 2 };

// Arithmetic on single numbers, such as a quantizer's scale, is done again by each of its users up
// to this many nodes, which costs less than a launch.
enum { MOST_SCALAR_NODES = 32 };

typedef enum { ONCE, REPEATED, OFTEN } Repetition;

// How the users that have been placed so far reach a node.
typedef struct {
  bool reached, shared, forced;
  Node *root;
  int index;  // users with one number ask for the same element at the same time
  int depth;
  Repetition repetition;
} Demand;

typedef struct {
  Scheduler *s;
  Demand *demands;
  int *costs, *weights, *scalar_nodes;
  bool *reads_memory;
  int next_index;
} Placer;

bool is_expression(const Node *node) {
  return op_info[node->op].class != CLASS_WHOLE || node->op == OP_AFTER;
}

static Sym *dense_slice_offset(Graph *g, const Node *slice) {
  const Node *x = slice->in[0];
  for (int i = 0; i < ir_rank(x); i++)
    if (slice->attrs.slice.step[i] != 1 || (i && !sym_same(slice->shape.dim[i], x->shape.dim[i])))
      return NULL;
  Sym *row = sym_times(g, shape_product(g, &x->shape, 1, ir_rank(x)), dtype_size(x->dtype));
  Sym *offset = sym_mul(g, slice->attrs.slice.start[0], row);
  return sym_exact_div(g, offset, sym_int(g, 16)) ? offset : NULL;
}

Node *dense_source(Graph *g, Node *node, Sym **out_offset) {
  for (*out_offset = sym_int(g, 0);; node = node->in[0]) {
    Sym *offset = node->op == OP_SLICE ? dense_slice_offset(g, node) : NULL;
    if (offset) *out_offset = sym_add(g, *out_offset, offset);
    if (!offset && node->op != OP_RESHAPE) return node;
  }
}

static void force(Placer *p, Node *node) {
  Sym *offset;
  p->demands[dense_source(p->s->g, node, &offset)->id].forced = true;
}

static void estimate_cost(Placer *p, const Node *node) {
  bool is_slow =
      (node->op >= OP_SQRT && node->op <= OP_SIGMOID) || (node->op >= OP_DIV && node->op <= OP_POW);
  int64_t cost = op_info[node->op].class == CLASS_MAP ? (is_slow ? COST_SLOW_OP : 1)
                 : node->op == OP_GATHER              ? 3
                                                      : 0;
  if (node->op == OP_DIV && node->dtype == F32) cost = COST_FLOAT_DIVISION;
  p->reads_memory[node->id] = !is_expression(node) || node->op == OP_ARG || node->op == OP_CONST;
  for (int i = 0; is_expression(node) && i < node->count; i++) {
    cost += p->costs[node->in[i]->id];
    p->reads_memory[node->id] |= p->reads_memory[node->in[i]->id];
  }
  p->costs[node->id] = (int)min64(cost, COST_SLOW_OP);
  int64_t nodes = sym_is(ir_size(p->s->g, node), 1) ? 0 : MOST_SCALAR_NODES + 1;
  for (int i = 0; op_info[node->op].class == CLASS_MAP && i < node->count; i++) {
    const Node *operand = node->in[i];
    while (operand->op == OP_RESHAPE) operand = operand->in[0];
    nodes += !i + p->scalar_nodes[operand->id];
  }
  p->scalar_nodes[node->id] = (int)min64(nodes, MOST_SCALAR_NODES + 1);
}

static void reach(Placer *p, const Node *operand, Demand from) {
  Demand *demand = &p->demands[operand->id];
  demand->shared |= from.shared || (demand->reached && demand->index != from.index);
  demand->reached = true;
  demand->root = from.root;
  demand->index = from.index;
  demand->depth = (int)max64(demand->depth, from.depth + 1);
  if (from.repetition > demand->repetition) demand->repetition = from.repetition;
}

static void reach_operands(Placer *p, Node *node, Demand own) {
  Graph *g = p->s->g;
  const KernelOp *kernel = p->s->placements[node->id].kernel;
  for (int i = 0; i < node->count; i++) {
    Node *operand = node->in[i];
    p->s->placements[operand->id].users++;
    bool needs_memory = kernel                 ? kernel->in_memory >> i & 1
                        : node->op == OP_AFTER ? i == 1
                                               : !is_expression(node);
    if (needs_memory) {
      force(p, operand);
      continue;
    }
    Demand demand = own;
    bool same_size = sym_same(ir_size(g, node), ir_size(g, operand));
    bool spreads = op_info[node->op].class == CLASS_MAP || node->op == OP_BROADCAST ||
                   node->op == OP_WINDOWS || node->op == OP_GATHER;
    if (!(same_size && (op_info[node->op].class == CLASS_MAP || node->op == OP_RESHAPE)))
      demand.index = ++p->next_index;
    if (spreads && !same_size && !demand.repetition) demand.repetition = REPEATED;
    if (kernel && kernel->read_often >> i & 1) demand.repetition = OFTEN;
    reach(p, operand, demand);
  }
}

// The arguments and statements that the node adds to a kernel.
static int weight(const Node *node) {
  int total = 1;
  for (int i = 0; i < node->count; i++)
    total += node->in[i]->op == OP_HOST ? (int)shape_count_now(&node->in[i]->shape) : 1;
  return total / 2 + 1;
}

static bool joins_user(Placer *p, const Node *node, const Demand *demand) {
  if (demand->forced || !demand->root || demand->depth > MOST_DEPTH) return false;
  if (op_info[node->op].class == CLASS_LEAF) return node->op == OP_HOST || node->op == OP_IOTA;
  if (op_info[node->op].class == CLASS_VIEW) return true;
  if (p->weights[demand->root->id] + weight(node) > MOST_NODES) return false;
  int cost = p->costs[node->id];
  if (is_expression(node)) {
    if (op_info[node->op].class == CLASS_MAP && p->scalar_nodes[node->id] <= MOST_SCALAR_NODES)
      return true;
    if (!p->reads_memory[node->id] && cost <= MOST_COST_REPEATED) return true;
    return !demand->shared &&
           (demand->repetition == ONCE ||
            cost <= (demand->repetition == OFTEN ? MOST_COST_OFTEN : MOST_COST_REPEATED));
  }
  const KernelOp *kernel = p->s->placements[node->id].kernel;
  return kernel && kernel->has_epilogue && !demand->shared &&
         demand->index == p->demands[demand->root->id].index &&
         !p->s->placements[demand->root->id].anchor;
}

static void place(Placer *p, Node *node) {
  Placement *placement = &p->s->placements[node->id];
  Demand *demand = &p->demands[node->id];
  if (!demand->reached && !demand->forced && node->op != OP_ARG) {  // a dense view of a stored node
    if (node->count) p->s->placements[node->in[0]->id].users++;
    return;
  }
  if (!is_expression(node)) placement->kernel = find_kernel_op(p->s->target, p->s->g, node);
  if (!joins_user(p, node, demand)) {
    placement->stored = true;
    *demand = (Demand){.root = node, .index = ++p->next_index};
  }
  p->weights[demand->root->id] += weight(node);
  if (placement->kernel) p->s->placements[demand->root->id].anchor = node;
  reach_operands(p, node, *demand);
}

void place_nodes(Scheduler *s, const Region *region, NodeList order) {
  Arena *arena = s->g->arena;
  int count = s->placed = s->g->node_count;
  s->placements = NEW(arena, Placement, count);
  Placer p = {.s = s,
              .demands = NEW(arena, Demand, count),
              .costs = NEW(arena, int, count),
              .weights = NEW(arena, int, count),
              .scalar_nodes = NEW(arena, int, count),
              .reads_memory = NEW(arena, bool, count)};
  FOR_EACH (node, order) estimate_cost(&p, *node);
  FOR_EACH (result, region->results) {
    force(&p, *result);
    s->placements[(*result)->id].users++;
  }
  for (int n = order.count - 1; n >= 0; n--) place(&p, order.items[n]);
}
