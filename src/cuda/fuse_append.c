// Attention of a few queries takes in the two scatters that append to its caches, and the norms of
// its heads.
#include <string.h>

#include "cuda/decoding.h"
#include "passes/substitute.h"

enum { MOST_VISITS = 4096 };

// Also true if it would take too long to tell.
static bool may_need(const Node *node, const Node *other, int *visits) {
  if (node->id <= other->id) return node == other;
  if (++*visits > MOST_VISITS) return true;
  for (int i = 0; i < node->count; i++)
    if (may_need(node->in[i], other, visits)) return true;
  return false;
}

// The scatter behind cache `index`, if the attention can be computed without it.
static Node *appending_scatter(const Node *attention, int index) {
  Node *cache = attention->in[index], *scatter = cache->op == OP_RESHAPE ? cache->in[0] : cache;
  if (scatter->op != OP_SCATTER) return NULL;
  for (int i = 0; i < attention->count; i++) {
    const Node *operand = attention->in[i];
    if (i != index && may_need(operand, scatter, &(int){0})) return NULL;
  }
  return scatter;
}

static bool lengths_follow(const CachedAttention *a) {
  const Node *sum = a->lengths;
  return sum->op == OP_ADD && sum->in[0] == a->first && sum->in[1]->op == OP_HOST &&
         !ir_rank(sum->in[1]) && sym_same(*sum->in[1]->elements, a->query->shape.dim[1]);
}

static Node *append_attend(Graph *g, const Node *attention, Node *const *scatters) {
  CachedAttention a = cached_attention_of_node(attention);
  Node *in[CACHED_OPERANDS], proto = *attention;
  memcpy((void *)in, (void *)attention->in, sizeof in);
  if (lengths_follow(&a)) in[CACHED_LENGTHS] = a.first;
  for (int i = 0; i < 2; i++) {
    in[CACHED_KEYS + i] = ir_reshape(g, scatters[i]->in[0], in[CACHED_KEYS + i]->shape);
    if (a.norms[i].scaled) in[i ? CACHED_NEW_KEYS : CACHED_QUERY] = a.norms[i].scaled;
    in[CACHED_NORMS + 2 * i] = a.first;
  }
  proto.op = OP_APPEND_ATTEND, proto.dtype = DTYPE_NONE, proto.shape = SCALAR_SHAPE, proto.in = in;
  return ir_node(g, &proto);
}

static bool fuse_append(Graph *g, Node *attention, NodeMap replacements) {
  Node *scatters[2];
  for (int i = 0; i < 2; i++) {
    scatters[i] = appending_scatter(attention, CACHED_KEYS + i);
    if (!scatters[i] || AT(replacements, scatters[i])) return false;
  }
  Node *fused = append_attend(g, attention, scatters);
  AT(replacements, attention) =
      ir_pick(g, fused, APPEND_ATTENDED, attention->dtype, attention->shape);
  for (int i = 0; i < 2; i++)
    AT(replacements, scatters[i]) =
        ir_pick(g, fused, APPEND_CACHES + i, attention->dtype, scatters[i]->shape);
  return true;
}

// What is read by the scatters alone need not be stored.
static Node *without_new_rows(Graph *g, const Node *attention) {
  Node *in[CACHED_OPERANDS];
  for (int i = 0; i < CACHED_OPERANDS; i++)
    in[i] = attention->in[i < CACHED_NEW_KEYS ? i : CACHED_FIRST];
  return ir_rebuild(g, attention, in);
}

// Any other attention's two scatters become one kernel.
static bool pair_scatters(Graph *g, const Node *attention, NodeMap replacements) {
  Node *keys = appending_scatter(attention, CACHED_KEYS);
  Node *values = appending_scatter(attention, CACHED_VALUES);
  if (!keys || !values || AT(replacements, keys) || AT(replacements, values) ||
      keys->in[1] != values->in[1] || !shape_same(&keys->shape, &values->shape) ||
      keys->attrs.scatter.combine != SCATTER_REPLACE ||
      values->attrs.scatter.combine != SCATTER_REPLACE)
    return false;
  Node *in[] = {keys->in[0], values->in[0], keys->in[1], keys->in[2], values->in[2]};
  Node *both = ir_node(g, &(Node){OP_APPEND, DTYPE_NONE, SCALAR_SHAPE, COUNT_OF(in), in});
  AT(replacements, keys) = ir_pick(g, both, 0, keys->dtype, keys->shape);
  AT(replacements, values) = ir_pick(g, both, 1, values->dtype, values->shape);
  return true;
}

void fuse_appends(Graph *g, const Target *target, Region *region) {
  NodeList order = region_order(g, region);
  NodeMap replacements = NEW_BY_NODE(g, Node *);
  bool has_changed = false;
  FOR_EACH (each, order) {
    Node *node = *each;
    if (node->op != OP_CACHED_ATTENTION) continue;
    g->origin = node->origin;
    bool has_new_rows = cached_attention_of_node(node).new_keys;
    has_changed |= has_new_rows;
    if (has_new_rows && has_few_queries(target, g, node) && fuse_append(g, node, replacements))
      continue;
    if (has_new_rows) AT(replacements, node) = without_new_rows(g, node);
    has_changed |= pair_scatters(g, node, replacements);
  }
  if (has_changed) substitute(g, region, replacements);
}
