// Decoding attention on Metal. MLX's kernel takes neither lengths on the device nor a table of
// blocks, so it would need a copy of the cache at each step.
#include "ir/cached_attention.h"
#include "metal/kernel.h"

// More queries are a prompt, for MLX's tiled kernel. A threadgroup has a thread for each value.
enum { MOST_QUERIES = 8, GROUPS = 16, MOST_SIZE = 256 };
enum { KEYS_INPUT = 3, VALUES_INPUT };

static Node *launch(Metal *metal, Graph *g, const Node *node, const char *variant) {
  CachedAttention a = cached_attention_of_node(node);
  Sym *const *dim = node->shape.dim;
  Sym *const *cache = a.keys->shape.dim, *blocks = a.table ? ir_dim(g, a.table, 1) : sym_int(g, 0);
  Sym *sizes[] = {dim[1],
                  dim[2],
                  cache[a.table ? 2 : 1],
                  cache[a.table ? 1 : 2],
                  blocks,
                  sym_int(g, min64(a.window, INT32_MAX))};
  Node *in[] = {metal_sizes(g, sizes, COUNT_OF(sizes)),
                metal_numbers(g, a.scale, a.softcap),
                a.query,
                a.keys,
                a.values,
                a.first,
                a.lengths,
                node->in[CACHED_TABLE],
                node->in[CACHED_SINKS],
                node->in[CACHED_NEW_KEYS],
                node->in[CACHED_NEW_VALUES]};
  return metal_launch(
      metal, g,
      (MetalLaunch){variant, COUNT_OF(in), in, node->shape, shape_product(g, &node->shape, 0, 3),
                    GROUPS, node->dtype, a.new_keys ? 1 << KEYS_INPUT | 1 << VALUES_INPUT : 0});
}

// Two queries of two entries, whose caches are full.
static Node *probe(Metal *metal, Graph *g, const Node *node, const char *variant) {
  enum {
    BATCH = 2,
    QUERIES = 2,
    HEADS = 4,
    KEY_HEADS = 2,
    BLOCK = 7,
    BLOCKS = 5,
    ROWS = BLOCK * BLOCKS
  };
  CachedAttention a = cached_attention_of_node(node);
  Node **caches[] = {&a.keys, &a.values}, **added[] = {&a.new_keys, &a.new_values};
  Sym *batch = sym_int(g, BATCH);
  a.scale = 0.3, a.softcap = 3, a.window = ROWS - 5, a.longest = sym_int(g, ROWS);
  a.first = ir_full(g, I64, SHAPE(batch), ROWS - QUERIES);
  a.lengths = ir_full(g, I64, SHAPE(batch), ROWS);
  if (a.sinks) a.sinks = metal_sample(g, a.sinks->dtype, SHAPE(sym_int(g, HEADS)), 2);
  if (a.table)
    a.table = ir_reshape(g, ir_iota(g, I64, sym_times(g, batch, BLOCKS)),
                         SHAPE(batch, sym_int(g, BLOCKS)));
  Shape shape =
      shape_of_ints(g, (int64_t[]){BATCH, QUERIES, HEADS, a.query->shape.dim[3]->value}, 4);
  a.query = metal_sample(g, node->dtype, shape, 1);
  for (int i = 0; i < COUNT_OF(caches); i++) {
    int64_t size = (*caches[i])->shape.dim[3]->value;
    Node *rows = metal_sample(g, node->dtype,
                              shape_of_ints(g, (int64_t[]){BATCH, ROWS, KEY_HEADS, size}, 4), 1);
    shape = shape_of_ints(g, (int64_t[]){(int64_t)BATCH * BLOCKS, BLOCK, KEY_HEADS, size}, 4);
    *caches[i] = a.table ? ir_reshape(g, rows, shape) : ir_move_axis(g, rows, 1, 2);
    if (*added[i]) *added[i] = ir_part(g, rows, 1, ROWS - QUERIES, QUERIES);
  }
  Node *sample = ir_cached_attention(g, a);
  return metal_distance(g, launch(metal, g, sample, variant), sample);
}

Node *metal_cached_attention(Metal *metal, Graph *g, Node *node) {
  CachedAttention a = cached_attention_of_node(node);
  if (!metal_type(node->dtype) || guard_less(g, sym_int(g, MOST_QUERIES), ir_dim(g, node, 1)))
    return NULL;
  int64_t size = guard_value(g, ir_dim(g, a.query, 3)),
          value_size = guard_value(g, ir_dim(g, node, 3));
  if (max64(size, value_size) > MOST_SIZE) return NULL;
  const char *variant = arena_format(
      g->arena,
      "cached_attention sizes numbers query keys values firsts lengths table sinks new_keys "
      "new_values OUTPUT=%s KEY_SIZE=%d VALUE_SIZE=%d GROUPS=%d CAUSAL=%d PAGED=%d HAS_SINKS=%d "
      "APPENDS=%d",
      metal_type(node->dtype), (int)size, (int)value_size, GROUPS, a.causal, a.table != NULL,
      a.sinks != NULL, a.new_keys != NULL);
  return metal_trusts(metal, g, node, variant, probe) ? launch(metal, g, node, variant) : NULL;
}
