// Work on weights alone is done once for the session, not in each run.
#include "passes/passes.h"
#include "passes/rewrite.h"

// A hoisted value may outgrow the weights that it comes from by this factor: enough to widen half
// precision, but not to expand quantized weights.
enum { MAX_GROWTH = 2, FREE_BYTES = 16 << 10 };
// More numbers than this count as a weight: a kernel finds one sooner in a table than among them.
enum { FEW_NUMBERS = 16 };

typedef struct {
  bool constant, wanted;
  int64_t weight_bytes;
  uint64_t key;
  Node *value;
} Fact;

typedef struct {
  Graph *g;
  BY_NODE(Fact) facts;
  NodeList values;
  VEC(uint64_t) keys;
} Hoister;

static bool mix_syms(Sym *const *syms, int64_t count, uint64_t *key) {
  for (int64_t i = 0; i < count && syms[i]; i++) {
    if (!sym_is_constant(syms[i])) return false;
    *key = hash_word(*key, syms[i]->value);
  }
  return true;
}

static bool mix_attributes(const Node *node, uint64_t *key) {
  for (AttrField field = {0}; attr_next(node->op, &field);) {
    const int64_t *words = &node->attrs.words[field.first];
    if (field.kind == 's' && !mix_syms((Sym *const *)words, field.words, key)) return false;
    if (field.kind == 'i' || field.kind == 'f')
      *key = hash_bytes(*key, words, field.words * sizeof *words);
    if (field.kind == 'c') *key = hash_word(*key, node->attrs.constant.data->key);
    if (field.kind == 'r') return false;
  }
  return node->op != OP_HOST || mix_syms(node->elements, shape_count_now(&node->shape), key);
}

static Fact examine(const Hoister *h, const Node *node) {
  Fact fact = {.key = hash_word(node->op, node->dtype << 8 | ir_rank(node))};
  if (node->op == OP_ARG || node->op == OP_UNPACK || !node->dtype ||
      !mix_syms(node->shape.dim, ir_rank(node), &fact.key) || !mix_attributes(node, &fact.key))
    return (Fact){0};
  int64_t bytes = (int64_t)dtype_bytes(node->dtype, shape_count_now(&node->shape));
  if (node->op == OP_CONST || (node->op == OP_HOST && shape_count_now(&node->shape) > FEW_NUMBERS))
    fact.weight_bytes = bytes;
  for (int i = 0; i < node->count; i++) {
    // What is widened only to be summed may outgrow its weights, as it is not kept.
    bool is_summed_wide = node->op == OP_REDUCE && node->in[i]->op == OP_CAST;
    const Fact *operand = &AT(h->facts, (is_summed_wide ? node->in[i]->in[0] : node->in[i]));
    if (!operand->constant) return (Fact){0};
    fact.weight_bytes = min64(fact.weight_bytes + operand->weight_bytes, MAX_ELEMENTS);
    fact.key = hash_word(fact.key, operand->key);
  }
  fact.constant = !fact.weight_bytes || bytes <= MAX_GROWTH * fact.weight_bytes + FREE_BYTES;
  return fact;
}

static void want(Hoister *h, Node *node) {
  if (!AT(h->facts, node).constant) return;
  // Back ends read these views in place.
  while (node->op == OP_RESHAPE || node->op == OP_BROADCAST || node->op == OP_SLICE)
    node = node->in[0];
  Fact *fact = &AT(h->facts, node);
  if (fact->wanted || !fact->weight_bytes || node->op == OP_CONST) return;
  fact->wanted = true;
  VEC_PUSH(h->g->arena, h->values, node);
  VEC_PUSH(h->g->arena, h->keys, fact->key);
}

static void find_values(Hoister *h, const Region *region) {
  NodeList order = region_order(h->g, region);
  FOR_EACH (each, order) {
    Node *node = *each;
    Fact *fact = &AT(h->facts, node);
    if (!fact->constant) *fact = examine(h, node);
    for (int i = 0; !fact->constant && i < node->count; i++) want(h, node->in[i]);
    if (node_region(node)) find_values(h, node_region(node));
  }
  FOR_EACH (result, region->results) want(h, *result);
}

// Not by the rewriting driver, which would first rebuild a value on its hoisted operands.
static void replace_values(Hoister *h, Region *region) {
  NodeList order = region_order(h->g, region);
  FOR_EACH (each, order) {
    Node *node = *each;
    Fact *fact = &AT(h->facts, node);
    if (fact->value) continue;
    if (node_region(node)) replace_values(h, node_region(node));
    Node **operands = NEW(h->g->arena, Node *, node->count);
    for (int i = 0; i < node->count; i++) operands[i] = AT(h->facts, node->in[i]).value;
    fact->value = node->count ? ir_rebuild(h->g, node, operands) : node;
  }
  FOR_EACH (result, region->results) *result = AT(h->facts, *result).value;
}

void pass_hoist(Graph *g, Region *region, ComputeConstants *compute, void *context) {
  Hoister h = {.g = g, .facts = NEW_BY_NODE(g, Fact)};
  find_values(&h, region);
  if (!h.values.count) return;
  Constant **constants = NEW(g->arena, Constant *, h.values.count);
  compute(context, h.values, h.keys.items, constants);
  for (int i = 0; i < h.values.count; i++) {
    const Node *value = h.values.items[i];
    AT(h.facts, value).value = ir_constant(g, value->dtype, value->shape, constants[i]);
  }
  replace_values(&h, region);
  region_verify(g, region);
}
