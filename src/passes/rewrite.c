#include "passes/rewrite.h"

// A round carries every rewrite through to its users, so that few are needed. This bounds the cost
// of rules that keep finding work.
enum { MAX_ROUNDS = 12, MAX_RULES_PER_NODE = 8 };

int use_count(const Rewriter *r, const Node *node) { return (int)max64(AT(r->uses, node), 1); }

bool used_once(const Rewriter *r, const Node *node) { return use_count(r, node) == 1; }

static Node *apply_rules(Rewriter *r, const Rule *rules, Node *node) {
  int applied = 0;
  for (const Rule *rule = rules; rule->apply && applied < MAX_RULES_PER_NODE;) {
    Node *replacement =
        rule->root == node->op || rule->root == ANY_OP ? rule->apply(r, node) : NULL;
    if (replacement && replacement != node) {
      node = replacement;
      rule = rules;
      applied++;
    } else {
      rule++;
    }
  }
  return node;
}

static bool rewrite_round(Rewriter *r, Region *region, const Rule *rules) {
  Graph *g = r->g;
  NodeList order = region_order(g, region);
  NodeMap replaced = NEW_BY_NODE(g, Node *);
  r->uses = (NodeCounts)NEW_BY_NODE(g, int);
  FOR_EACH (result, region->results) AT(r->uses, *result)++;
  FOR_EACH (each, order)
    for (int i = 0; i < (*each)->count; i++)
      if (!i || (*each)->in[i] != (*each)->in[i - 1]) AT(r->uses, (*each)->in[i])++;

  bool changed = false;
  NodeList operands = {0};
  FOR_EACH (each, order) {
    Node *old = *each, *node = old;
    g->origin = old->origin;
    if (node_region(old)) rewrite(g, node_region(old), rules, r->context);
    operands.count = 0;
    for (int i = 0; i < old->count; i++) VEC_PUSH(g->arena, operands, AT(replaced, old->in[i]));
    // Also with the same operands: guards recorded since may have made the node simpler.
    if (old->count) node = ir_rebuild(g, old, operands.items);
    AT(replaced, old) = node = apply_rules(r, rules, node);
    if (node == old) continue;
    // A node that simplifies to its operand hands its users over.
    bool is_operand = old->count && node == operands.items[0];
    int uses = use_count(r, old) - is_operand;
    AT(r->uses, node) += uses;
    changed = true;
  }
  FOR_EACH (result, region->results) *result = AT(replaced, *result);
  return changed;
}

void rewrite(Graph *g, Region *region, const Rule *rules, void *context) {
  Rewriter rewriter = {.g = g, .context = context};
  for (int round = 0; round < MAX_ROUNDS && rewrite_round(&rewriter, region, rules);) round++;
}

Node *match_with_number(Node *node, Op op, double *out_number) {
  if (node->op != op) return NULL;
  bool commutes = op != OP_SUB && op != OP_DIV && op != OP_POW;
  for (int side = 0; side <= commutes; side++)
    if (ir_as_number(node->in[1 - side], out_number) &&
        shape_same(&node->in[side]->shape, &node->shape))
      return node->in[side];
  return NULL;
}

Node *without_float_casts(Node *node) {
  while (node->op == OP_CAST && dtype_is_float(node->dtype) && dtype_is_float(node->in[0]->dtype))
    node = node->in[0];
  return node;
}
