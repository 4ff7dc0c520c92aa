// Elementwise nodes in groups, each of which MLX compiles to one kernel. A group has one result and
// one shape, and numbers reach it as operands: MLX would print them into its source, rounded.
#include "ir/by_node.h"
#include "metal/lowering.h"

// Beside the operands, a kernel takes its result, their strides, its shape and its rank.
enum { OTHER_ARGUMENTS = 4, MOST_STEPS = 32 };

typedef struct {
  Node *root;
  int steps, most_operands;
  NodeList members;
} Group;

typedef struct {
  Group *group;
  Group *wanted_by;  // the group of its users
  bool is_shared;    // they are not all of one group
  int place;         // in the program that is being written, from 1
  Node *value;
} Fact;

typedef BY_NODE(Fact) Facts;

// Those that are one call of MLX, on the GPU.
static bool can_join(const Node *node) {
  if (op_info[node->op].class != CLASS_MAP || node->dtype == F64) return false;
  for (int i = 0; i < node->count; i++)
    if (node->in[i]->dtype == F64) return false;
  return node->op != OP_CHECK && node->op != OP_BITCAST && node->op != OP_REM &&
         (node->op != OP_DIV || dtype_is_float(node->dtype));
}

static void find_groups(Graph *g, NodeList order, Facts facts, int most_operands) {
  for (int n = order.count - 1; n >= 0; n--) {
    Node *node = order.items[n];
    Fact *fact = &AT(facts, node);
    if (can_join(node)) {
      Group *group = fact->is_shared ? NULL : fact->wanted_by;
      if (!group || !shape_same(&node->shape, &group->root->shape) || group->steps == MOST_STEPS ||
          group->most_operands + node->count - 1 > most_operands)
        group = arena_copy(g->arena, &(Group){node, .most_operands = 1}, sizeof *group);
      group->steps++, group->most_operands += node->count - 1;
      fact->group = group;
    }
    for (int i = 0; i < node->count; i++) {
      Fact *operand = &AT(facts, node->in[i]);
      operand->is_shared |=
          !fact->group || (operand->wanted_by && operand->wanted_by != fact->group);
      operand->wanted_by = fact->group;
    }
  }
}

// See MLX_PROGRAM for the text.
static Node *program_of(Graph *g, const Group *group, Facts facts) {
  NodeList operands = {0}, values = {0};
  FOR_EACH (member, group->members)
    for (int i = 0; i < (*member)->count; i++) {
      Node *x = (*member)->in[i];
      Fact *fact = &AT(facts, x);
      if (fact->group == group || fact->place) continue;
      VEC_PUSH(g->arena, operands, x);
      VEC_PUSH(g->arena, values, fact->value);
      fact->place = operands.count;
    }
  Text program = {.arena = g->arena};
  int places = operands.count;
  FOR_EACH (member, group->members) {
    text_add(&program, "%d %d %d ", (*member)->op, (*member)->dtype, (*member)->count);
    for (int i = 0; i < (*member)->count; i++)
      text_add(&program, "%d ", AT(facts, (*member)->in[i]).place - 1);
    AT(facts, *member).place = ++places;
  }
  FOR_EACH (x, operands) AT(facts, *x).place = 0;
  AT(facts, group->root).place = 0;
  return ir_node(g, &(Node){OP_NATIVE, group->root->dtype, group->root->shape, values.count,
                            values.items, .attrs.native = {program.chars, MLX_PROGRAM}});
}

static void group_region(Graph *g, Region *region, int most_operands) {
  NodeList order = region_order(g, region);
  Facts facts = NEW_BY_NODE(g, Fact);
  FOR_EACH (result, region->results) AT(facts, *result).is_shared = true;
  find_groups(g, order, facts, most_operands);
  FOR_EACH (each, order) {
    Node *node = *each;
    Fact *fact = &AT(facts, node);
    g->origin = node->origin;
    if (node_region(node)) group_region(g, node_region(node), most_operands);
    if (fact->group && fact->group->steps > 1) {
      VEC_PUSH(g->arena, fact->group->members, node);
      if (node == fact->group->root) fact->value = program_of(g, fact->group, facts);
      continue;
    }
    Node **operands = NEW(g->arena, Node *, node->count);
    bool changed = false;
    for (int i = 0; i < node->count; i++)
      changed |= (operands[i] = AT(facts, node->in[i]).value) != node->in[i];
    fact->value = changed ? ir_rebuild(g, node, operands) : node;
  }
  NodeList results = {0};
  FOR_EACH (result, region->results) VEC_PUSH(g->arena, results, AT(facts, *result).value);
  region->results = results;
}

const Region *native_group(Graph *g, const Region *region, int device, const Options *options) {
  if (!native_is_on(device, options)) return region;
  Region *grouped = arena_copy(g->arena, region, sizeof *region);
  group_region(g, grouped, mlx_capabilities(device)->kernel_arguments - OTHER_ARGUMENTS);
  return grouped;
}
