// Decides which nodes reach memory. Each one that does is the root of a kernel, which computes all
// that lies between it and other stored nodes: views, gathers and elementwise nodes as expressions,
// and either one anchor, a node with a kernel of its own, or any reductions over the same elements.
//
// The choice looks at structure and guards alone, never at the sizes of one run, so that it cannot
// make the bits of a result depend on what ran before.
#include "cuda/fusion.h"

// Bounds on one kernel, which keep its source, its arguments and the emitter's recursion small.
enum { MOST_NODES = 160, MOST_DEPTH = 96, MOST_REDUCTIONS = 8 };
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

// What leads up to a node.
typedef struct {
  int cost, scalar_nodes;
  bool reads_memory;
  bool decodes;  // it takes bytes to floats, with single numbers
  // Through elementwise nodes and reshapes that keep the size:
  Node *anchor;  // if each of them has one use
  int steps;     // from there
  const Node *reduction;
  bool joins_reductions;  // its operands follow different ones
} Past;

typedef struct {
  Scheduler *s;
  BY_NODE(Demand) demands;
  BY_NODE(Past) pasts;
  NodeCounts uses, weights;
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
  AT(p->demands, dense_source(p->s->g, node, &offset)).forced = true;
}

Fusion *fusion_of(Scheduler *s, const Node *node) {
  Fusion **fusion = &AT(s->placements, node).fusion;
  return *fusion ? *fusion : (*fusion = NEW(s->g->arena, Fusion, 1));
}

static bool is_map(const Node *node) { return op_info[node->op].class == CLASS_MAP; }

// Whether each element of `node` takes the element of `operand` that has its index.
static bool keeps_index(Graph *g, const Node *node, const Node *operand) {
  return (is_map(node) || node->op == OP_RESHAPE) &&
         sym_same(ir_size(g, node), ir_size(g, operand));
}

static bool decodes_bytes(const Placer *p, const Node *node) {
  if (node->op == OP_CAST) return node->dtype == F32 && dtype_is_byte(node->in[0]->dtype);
  if (node->op != OP_SUB && node->op != OP_MUL) return false;
  const Node *x = node->in[0];
  return AT(p->pasts, x).decodes && (x->op == OP_CAST || (x->op == OP_SUB && node->op == OP_MUL)) &&
         ir_as_number(node->in[1], &(double){0});
}

static void estimate_cost(Placer *p, const Node *node, Past *past) {
  bool is_slow =
      (node->op >= OP_SQRT && node->op <= OP_SIGMOID) || (node->op >= OP_DIV && node->op <= OP_POW);
  int64_t cost = is_map(node) ? (is_slow ? COST_SLOW_OP : 1) : node->op == OP_GATHER ? 3 : 0;
  if ((node->op == OP_DIV && node->dtype == F32) || node->op == OP_QUANTIZE)
    cost = COST_FLOAT_DIVISION;
  past->reads_memory = !is_expression(node) || node->op == OP_ARG || node->op == OP_CONST;
  for (int i = 0; is_expression(node) && i < node->count; i++) {
    // A thread computes a single number once. Where the work before a quantizer is too much to
    // repeat, its bytes are what is stored.
    const Past *before = &AT(p->pasts, node->in[i]);
    if (before->scalar_nodes > MOST_SCALAR_NODES && node->in[i]->op != OP_QUANTIZE)
      cost += before->cost;
    past->reads_memory |= before->reads_memory;
  }
  // Each part is written out, so that the code would double with each roll of a range.
  if (node->op == OP_CONCAT && !past->reads_memory) cost++;
  past->cost = (int)min64(cost, COST_SLOW_OP);
  int64_t nodes = sym_is(ir_size(p->s->g, node), 1) ? 0 : MOST_SCALAR_NODES + 1;
  for (int i = 0; is_map(node) && i < node->count; i++) {
    const Node *operand = node->in[i];
    while (operand->op == OP_RESHAPE) operand = operand->in[0];
    nodes += !i + AT(p->pasts, operand).scalar_nodes;
  }
  past->scalar_nodes = (int)min64(nodes, MOST_SCALAR_NODES + 1);
}

// The anchor that leads to `node` and to nothing else, or NULL.
static Node *anchor_behind(const Placer *p, const Node *node) {
  return AT(p->uses, node) == 1 ? AT(p->pasts, node).anchor : NULL;
}

static void study(Placer *p, Node *node) {
  Past *past = &AT(p->pasts, node);
  estimate_cost(p, node, past);
  past->decodes = decodes_bytes(p, node);
  if (!is_expression(node) && node->op != OP_REDUCE) past->anchor = node;
  if (node->op == OP_REDUCE && reduced_run(p->s->g, node).length) past->reduction = node;
  for (int i = 0; i < node->count; i++) {
    if (!keeps_index(p->s->g, node, node->in[i])) continue;
    const Past *before = &AT(p->pasts, node->in[i]);
    if (!past->anchor && (past->anchor = anchor_behind(p, node->in[i])))
      past->steps = before->steps + 1;
    past->joins_reductions |=
        past->reduction && before->reduction && past->reduction != before->reduction;
    if (!past->reduction) past->reduction = before->reduction;
  }
}

// ---- Groups of reductions

static Group *group_of(const Placer *p, const Demand *demand) {
  return &fusion_of(p->s, demand->root)->group;
}

// Whether the kernel of `demand` can take a reduction along `run`, beside what it has.
static bool admits(const Placer *p, const Demand *demand, Run run) {
  const Group *group = group_of(p, demand);
  if (demand->shared || (AT(p->s->placements, demand->root).anchor && !group->reductions.count))
    return false;
  return run.length && (!group->run.length || runs_are_same(group->run, run)) &&
         run_suits_blocks(p->s->g, run);
}

// Whether `node` spreads a statistic over the elements that the kernel can take it from.
static bool takes_statistic(Placer *p, const Node *node, const Node *operand, const Demand *own) {
  Graph *g = p->s->g;
  const Node *reduction = AT(p->pasts, operand).reduction;
  if (!reduction || !(is_map(node) || node->op == OP_BROADCAST)) return false;
  Group *group = group_of(p, own);
  Run run = reduced_run(g, reduction);
  if (own->index != (group->run.length ? group->element_index : AT(p->demands, own->root).index) ||
      !runs_are_same(spread_run(g, node, operand), run) || !admits(p, own, run))
    return false;
  if (!group->run.length)
    *group = (Group){run, own->index, ++p->next_index, .writes_elements = true};
  return true;
}

static bool is_at_totals(const Placer *p, const Demand *demand) {
  return !demand->shared && demand->index == group_of(p, demand)->total_index;
}

static bool joins_group(const Placer *p, const Node *node, const Demand *demand) {
  return node->op == OP_REDUCE && is_at_totals(p, demand) &&
         group_of(p, demand)->reductions.count < MOST_REDUCTIONS &&
         admits(p, demand, reduced_run(p->s->g, node));
}

static void add_anchor(Placer *p, Node *node, const Demand *demand) {
  Group *group = group_of(p, demand);
  if (!joins_group(p, node, demand)) {
    *group = (Group){0};
    Run run = node->op == OP_REDUCE ? reduced_run(p->s->g, node) : group->run;
    if (run.length) *group = (Group){run, ++p->next_index, demand->index};
  }
  AT(p->s->placements, demand->root).anchor = node;
  if (!group->run.length) return;
  // Users are placed before their operands, and reductions run in the other order.
  VEC_PUSH(p->s->g->arena, group->reductions, NULL);
  Node **reductions = group->reductions.items;
  for (int i = group->reductions.count - 1; i > 0; i--) reductions[i] = reductions[i - 1];
  reductions[0] = node;
}

// ---- Products that take in more than an epilogue

// Marks the nodes from `node` back to its anchor.
static void take_inside(Placer *p, Node *node) {
  const Node *anchor = AT(p->pasts, node).anchor;
  fusion_of(p->s, node)->is_inner = true;
  for (int i = 0; node != anchor && i < node->count; i++)
    if (anchor_behind(p, node->in[i]) == anchor) take_inside(p, node->in[i]);
}

// The kernel reads the bytes behind each factor, and so nothing between them may be stored.
static bool owns_factors(const Placer *p, const Node *product) {
  for (int side = 0; side < 2; side++) {
    const Node *x = product->in[side];
    if (AT(p->uses, x) > 1 || (x->op == OP_SUB && AT(p->uses, x->in[0]) > 1)) return false;
  }
  return true;
}

static const KernelOp *find_attention(Placer *p, Node *mixed, const Demand *demand) {
  if (mixed->op != OP_MATMUL || fusion_of(p->s, mixed)->is_inner) return NULL;
  Node *softmax = anchor_behind(p, mixed->in[0]);
  Node *scores = softmax && softmax->op == OP_SOFTMAX ? anchor_behind(p, softmax->in[0]) : NULL;
  if (!scores ||
      demand->depth + AT(p->pasts, mixed->in[0]).steps + AT(p->pasts, softmax->in[0]).steps >
          MOST_DEPTH ||
      !is_byte_attention(p->s->g, scores, softmax, mixed) || !owns_factors(p, scores) ||
      !owns_factors(p, mixed))
    return NULL;
  take_inside(p, mixed->in[0]);
  take_inside(p, softmax->in[0]);
  fusion_of(p->s, mixed)->scores = scores;
  fusion_of(p->s, mixed)->softmax = softmax;
  return &byte_attention;
}

// The anchor that can store `root` as it goes, if that is a transpose. For a product it must keep
// lanes together.
static const Node *find_permuted(const Placer *p, const Node *root) {
  enum { MOST_LANES = 8 };
  Node *anchor = root->op == OP_TRANSPOSE ? anchor_behind(p, root->in[0]) : NULL;
  if (!anchor) return NULL;
  const KernelOp *kernel = find_kernel_op(p->s->target, p->s->g, anchor);
  if (kernel && kernel->turns_result) return anchor;
  int last = ir_rank(root) - 1;
  bool keeps_lanes = root->attrs.transpose.perm[last] == last &&
                     sym_exact_div(p->s->g, root->shape.dim[last], sym_int(p->s->g, MOST_LANES));
  return keeps_lanes && anchor->op == OP_MATMUL ? anchor : NULL;
}

// ---- Placing

static void reach(Placer *p, const Node *operand, Demand from) {
  Demand *demand = &AT(p->demands, operand);
  demand->shared |= from.shared || (demand->reached && demand->index != from.index);
  demand->reached = true;
  demand->root = from.root;
  demand->index = from.index;
  demand->depth = (int)max64(demand->depth, from.depth + 1);
  if (from.repetition > demand->repetition) demand->repetition = from.repetition;
}

static void reach_operands(Placer *p, Node *node, Demand own) {
  Graph *g = p->s->g;
  const KernelOp *kernel = AT(p->s->placements, node).kernel;
  for (int i = 0; i < node->count; i++) {
    Node *operand = node->in[i];
    AT(p->s->placements, operand).users++;
    bool needs_memory = kernel                 ? kernel->in_memory >> i & 1
                        : node->op == OP_AFTER ? i == 1
                                               : !is_expression(node);
    // A folded norm, and the product of a sum, run inside the kernel that takes them.
    if (operand->op == OP_NORMED || (node->op == OP_SUMMED && !i)) {
      fusion_of(p->s, operand)->is_inner = true;
    } else if (needs_memory) {
      force(p, operand);
      continue;
    }
    Demand demand = own;
    bool same_size = sym_same(ir_size(g, node), ir_size(g, operand));
    bool spreads =
        is_map(node) || node->op == OP_BROADCAST || node->op == OP_WINDOWS || node->op == OP_GATHER;
    if (node->op == OP_REDUCE && group_of(p, &own)->run.length) {
      demand.index = group_of(p, &own)->element_index;
    } else if (!same_size && takes_statistic(p, node, operand, &own)) {
      demand.index = group_of(p, &own)->total_index;
    } else if (!keeps_index(g, node, operand)) {
      demand.index = ++p->next_index;
      if (spreads && !same_size && !demand.repetition) demand.repetition = REPEATED;
    }
    // Beside the work on each score, a little more on queries and keys does not count.
    if (kernel && kernel->read_often >> i & 1)
      demand.repetition = fusion_of(p->s, node)->is_inner ? REPEATED : OFTEN;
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

// Whether the node is better the end of the kernel before it, which runs anyway.
static bool ends_kernel(const Placer *p, const Node *node, const Demand *demand) {
  const Past *past = &AT(p->pasts, node);
  if (!AT(p->s->placements, demand->root).anchor) return false;
  bool is_quantized =
      past->anchor && (node->op == OP_QUANTIZE || (past->anchor->dtype == I32 && !past->decodes));
  return is_quantized || (past->joins_reductions && !is_at_totals(p, demand));
}

static bool joins_user(Placer *p, const Node *node, const Demand *demand) {
  if (fusion_of(p->s, node)->is_inner) return true;
  if (demand->forced || !demand->root || demand->depth > MOST_DEPTH) return false;
  if (op_info[node->op].class == CLASS_LEAF) return node->op == OP_HOST || node->op == OP_IOTA;
  if (op_info[node->op].class == CLASS_VIEW) return true;
  if (AT(p->weights, demand->root) + weight(node) > MOST_NODES) return false;
  const Past *past = &AT(p->pasts, node);
  if (is_expression(node)) {
    if (is_map(node) && past->scalar_nodes <= MOST_SCALAR_NODES) return true;
    if (!past->reads_memory && past->cost <= MOST_COST_REPEATED) return true;
    if (ends_kernel(p, node, demand)) return false;
    int most_cost = demand->repetition == OFTEN ? MOST_COST_OFTEN : MOST_COST_REPEATED;
    bool widens = node->op == OP_CAST && node->dtype == F32 && dtype_is_half(node->in[0]->dtype);
    return (!demand->shared || past->decodes || widens) &&
           (demand->repetition == ONCE || past->cost <= most_cost);
  }
  const KernelOp *kernel = AT(p->s->placements, node).kernel;
  if (kernel && node == fusion_of(p->s, demand->root)->permuted) return kernel->has_epilogue;
  return joins_group(p, node, demand) || (kernel && kernel->has_epilogue && !demand->shared &&
                                          demand->index == AT(p->demands, demand->root).index &&
                                          !AT(p->s->placements, demand->root).anchor);
}

// The kernel that stores a tensor can measure it on the way.
static void place_reach(Placer *p, Node *node) {
  Sym *offset;
  Node *x = node->in[0], *source = dense_source(p->s->g, x, &offset);
  fusion_of(p->s, node)->number = p->s->reach_count++;
  if (sym_same(ir_size(p->s->g, source), ir_size(p->s->g, x)))
    fusion_of(p->s, source)->reach = node;
}

static void place(Placer *p, Node *node) {
  Placement *placement = &AT(p->s->placements, node);
  Demand *demand = &AT(p->demands, node);
  if (!demand->reached && !demand->forced && node->op != OP_ARG) {  // a dense view of a stored node
    if (node->count) AT(p->s->placements, node->in[0]).users++;
    return;
  }
  if (!is_expression(node) && !(placement->kernel = find_attention(p, node, demand)))
    placement->kernel = find_kernel_op(p->s->target, p->s->g, node);
  if (!joins_user(p, node, demand)) {
    placement->stored = true;
    *demand = (Demand){.root = node, .index = ++p->next_index};
    fusion_of(p->s, node)->permuted = find_permuted(p, node);
  }
  AT(p->weights, demand->root) += weight(node);
  if (placement->kernel && !fusion_of(p->s, node)->is_inner) add_anchor(p, node, demand);
  if (node->op == OP_REACH) place_reach(p, node);
  reach_operands(p, node, *demand);
}

void place_nodes(Scheduler *s, const Region *region, NodeList order) {
  s->placements.table = node_table(s->g, sizeof(Placement));
  Placer p = {.s = s,
              .demands = NEW_BY_NODE(s->g, Demand),
              .pasts = NEW_BY_NODE(s->g, Past),
              .uses = count_uses(s->g, region, order),
              .weights = NEW_BY_NODE(s->g, int)};
  FOR_EACH (node, order) study(&p, *node);
  FOR_EACH (result, region->results) {
    force(&p, *result);
    AT(s->placements, *result).users++;
  }
  for (int n = order.count - 1; n >= 0; n--) place(&p, order.items[n]);
}
