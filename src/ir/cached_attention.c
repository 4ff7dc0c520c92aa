#include "ir/cached_attention.h"

#include "ir/attending.h"

static bool caches_fit(Graph *g, const CachedAttention *a) {
  Sym *const *query = a->query->shape.dim, *const *keys = a->keys->shape.dim;
  Sym *key_heads = keys[a->table ? 2 : 1];
  bool fits = a->keys->dtype == a->query->dtype && a->values->dtype == a->query->dtype &&
              guard_equal(g, query[3], keys[3]) && key_heads->value > 0 &&
              guard_is(g, sym_mod(g, query[2], key_heads), 0) &&
              guard_equal(g, query[0], a->table ? ir_dim(g, a->table, 0) : keys[0]);
  for (int i = 0; i < 3; i++) fits = fits && guard_equal(g, keys[i], ir_dim(g, a->values, i));
  return fits;
}

Node *ir_cached_attention(Graph *g, CachedAttention a) {
  if (ir_rank(a.query) != 4 || ir_rank(a.keys) != 4 || ir_rank(a.values) != 4 || !caches_fit(g, &a))
    ir_fail(g, "query %s does not fit caches %s and %s", shape_text(g, &a.query->shape),
            shape_text(g, &a.keys->shape), shape_text(g, &a.values->shape));
  Sym *const *dim = a.query->shape.dim;
  a.first = ir_reshape(g, a.first, SHAPE(dim[0]));
  a.lengths = ir_reshape(g, a.lengths, SHAPE(dim[0]));
  if (a.sinks) a.sinks = ir_reshape(g, a.sinks, SHAPE(dim[2]));
  Node *in[] = {
      a.query,       a.keys,     a.values,     a.first,           a.lengths,      a.table,
      a.sinks,       a.new_keys, a.new_values, a.norms[0].scaled, a.norms[0].raw, a.norms[1].scaled,
      a.norms[1].raw};
  for (int i = 0; i < CACHED_OPERANDS; i++) in[i] = in[i] ? in[i] : a.first;
  return ir_node(g,
                 &(Node){OP_CACHED_ATTENTION, a.query->dtype,
                         SHAPE(dim[0], dim[1], dim[2], ir_dim(g, a.values, 3)), CACHED_OPERANDS, in,
                         .attrs.cached_attention = {a.longest,
                                                    a.scale,
                                                    a.softcap,
                                                    a.window,
                                                    a.causal,
                                                    {a.norms[0].epsilon, a.norms[1].epsilon}}});
}

static Node *optional(const Node *node, int index) {
  return node->in[index] == node->in[CACHED_FIRST] ? NULL : node->in[index];
}

static LateNorm late_norm(const Node *node, int which) {
  return (LateNorm){optional(node, CACHED_NORMS + 2 * which),
                    optional(node, CACHED_NORMS + 2 * which + 1),
                    node->attrs.cached_attention.epsilons[which]};
}

CachedAttention cached_attention_of_node(const Node *node) {
  return (CachedAttention){node->in[CACHED_QUERY],
                           node->in[CACHED_KEYS],
                           node->in[CACHED_VALUES],
                           node->in[CACHED_FIRST],
                           node->in[CACHED_LENGTHS],
                           optional(node, CACHED_TABLE),
                           optional(node, CACHED_SINKS),
                           optional(node, CACHED_NEW_KEYS),
                           optional(node, CACHED_NEW_VALUES),
                           {late_norm(node, 0), late_norm(node, 1)},
                           node->attrs.cached_attention.longest,
                           node->attrs.cached_attention.scale,
                           node->attrs.cached_attention.softcap,
                           node->attrs.cached_attention.window,
                           node->attrs.cached_attention.causal};
}

// [batch, longest, key heads, size], with zeros from each entry's length on.
static Node *filled_rows(Graph *g, const CachedAttention *a, Node *cache) {
  Sym *zero = sym_int(g, 0);
  Node *rows = a->table ? ir_slice(g, ir_flatten(g, ir_gather(g, cache, a->table, 0), 1, 3), 1,
                                   zero, a->longest, 1)
                        : swap_heads(g, ir_slice(g, cache, 2, zero, a->longest, 1));
  Node *is_filled = ir_move_axis(g, keys_below(g, a->longest, a->lengths), 3, 1);
  return ir_select(g, is_filled, rows, ir_int(g, rows->dtype, 0));
}

Node *decompose_cached_attention(Graph *g, Node *node) {
  CachedAttention c = cached_attention_of_node(node);
  // A prompt attends to its own rows, with no need of the cache.
  if (c.new_keys && c.causal && !c.window && ir_is_number(c.first, 0) &&
      sym_same(c.longest, ir_dim(g, c.query, 1)))
    return attend(g, (Attending){c.query, c.new_keys, c.new_values, c.scale, c.softcap,
                                 .causal_offset = sym_int(g, 0), .sinks = c.sinks});
  Attending a = {c.query,
                 filled_rows(g, &c, c.keys),
                 filled_rows(g, &c, c.values),
                 c.scale,
                 c.softcap,
                 .visible = keys_below(g, c.longest, c.lengths),
                 .sinks = c.sinks,
                 .zero_rows = ZERO_MASKED_ROWS};
  attending_window(g, &a, c.first, c.window - 1, c.causal ? 0 : -1);
  return attend(g, a);
}
