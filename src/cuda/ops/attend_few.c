// Attention of up to 16 queries for each sequence to a cache, dense or paged, split over the keys.
//
// Floor: one pass over the filled rows. For a short context it is a launch and one trip to L2, and
// a cluster joins its parts on the chip. A long one fills the GPU, and a second kernel joins them.
#include "cuda/decoding.h"
#include "cuda/kernel.h"

enum { TILE = 16, MOST_SIZE = 256, MOST_BLOCKS_YZ = 65535, MOST_WARPS = 8, MOST_STAGES = 3 };
enum { CLUSTER = 8, CLUSTER_KEYS = 2048, PART_BYTES = 32, MERGE_THREADS = 128, MERGE_LANES = 8 };
enum { FEW_REGISTERS = 112 };  // what a thin layer beside it leaves

typedef struct {
  CachedAttention a;
  bool appends;
  Sym *batch, *queries, *cache_rows, *row_tiles;
  int heads, key_heads, size, most_rows;
  int cluster, warps, stages, shared_bytes, registers;
  Sym *splits;
  Buffer *output, *parts;
} Plan;

static int tile_bytes(const Node *keys) {
  return TILE * ((int)keys->shape.dim[3]->value * dtype_size(keys->dtype) + 16);
}

bool has_few_queries(const Target *target, Graph *g, Node *node) {
  CachedAttention a = cached_attention_of_node(node);
  Sym *const *dim = a.query->shape.dim;
  if (a.query->dtype == F64 || guard_less(g, sym_int(g, TILE), dim[1])) return false;
  int64_t size = guard_value(g, dim[3]);
  return size % TILE == 0 && size <= MOST_SIZE && guard_is(g, ir_dim(g, a.values, 3), size) &&
         guard_value(g, dim[2]) <= MOST_BLOCKS_YZ &&
         5 * tile_bytes(a.keys) <= target->gpu->shared_bytes &&
         !guard_less(g, sym_int(g, MOST_BLOCKS_YZ), dim[0]) &&
         guard_less(g,
                    a.table ? sym_mul(g, ir_dim(g, a.table, 1), ir_dim(g, a.keys, 1))
                            : ir_dim(g, a.keys, 2),
                    sym_int(g, INT32_MAX));
}

static bool sees_more_than(Graph *g, const CachedAttention *a, int64_t keys) {
  return (!a->window || !a->causal || a->window > keys) &&
         guard_less(g, sym_int(g, keys), a->longest);
}

// The longest context enters only through guards, so that a step replays as the context grows.
static void divide_keys(Kernel *k, Plan *p) {
  Graph *g = k->g;
  const Gpu *gpu = k->target->gpu;
  Sym *units = sym_mul(g, p->batch, sym_times(g, p->row_tiles, p->key_heads));
  int tile = tile_bytes(p->a.keys), fixed = (p->appends ? 3 : 1) * tile;
  int inbox = (p->most_rows * p->size / 4 + CLUSTER + 1) * PART_BYTES;
  p->splits = sym_int(g, 1);
  bool is_short = gpu->architecture == 90 && !sees_more_than(g, &p->a, CLUSTER_KEYS);
  if (is_short) {
    int blocks = CLUSTER;
    while (blocks > 1 && guard_less(g, sym_int(g, gpu->multiprocessors / blocks), units))
      blocks /= 2;
    if (blocks > 1) p->cluster = blocks, p->splits = sym_int(g, blocks), fixed += inbox;
  } else if (sees_more_than(g, &p->a, 2 * MOST_WARPS * TILE)) {
    p->splits = sym_max(g, p->splits, sym_div(g, sym_int(g, gpu->multiprocessors), units));
  }
  // A short context leaves room for the kernels around it.
  int tiles = (gpu->shared_bytes - fixed) / (2 * tile);
  int beside = (gpu->shared_bytes / 2 - fixed) / (2 * tile);
  p->warps = (int)min64(MOST_WARPS, is_short && beside >= MOST_WARPS / 2 ? beside : tiles);
  p->stages = is_short ? 1 : (int)min64(MOST_STAGES, tiles / p->warps);
  p->registers = is_short && p->size <= 128 && p->a.keys->dtype != F32 ? FEW_REGISTERS : 255;
  p->shared_bytes = fixed + p->warps * p->stages * 2 * tile;
}

// What attend_merge.cuh needs.
static void define_results(Kernel *k, const Plan *p) {
  kernel_type(k, "T", p->a.keys->dtype);
  kernel_define(k, "SIZE", "%d", p->size);
  kernel_define(k, "HEADS", "%d", p->heads);
  kernel_define(k, "HAS_SINKS", "%d", !!p->a.sinks);
  if (p->a.sinks) kernel_reader(k, "read_sink", p->a.sinks, p->a.sinks->shape, 1);
  kernel_note_size(k, ir_size(k->g, p->a.query));
  kernel_buffer(k, "OUTPUT", p->a.keys->dtype, p->output);
  if (p->parts) kernel_buffer(k, "PARTS", U8, p->parts);
}

static void head_reader(Kernel *k, const char *name, Node *heads, Sym *size) {
  kernel_reader(k, name, heads, SHAPE(sym_div(k->g, ir_size(k->g, heads), size), size), 4);
}

void define_caches(Kernel *k, Node *const *pasts, int first_result) {
  Buffer *caches[2];
  k->s->schedule->steps.count--;  // the copies come first
  for (int i = 0; i < 2; i++) {
    caches[i] = result_buffer(k->s, k->node, first_result + i, node_bytes(k->g, pasts[i]));
    add_copy_step(k->s, pasts[i], caches[i]);
  }
  kernel_next_step(k);
  for (int i = 0; i < 2; i++) kernel_buffer(k, i ? "VALUES" : "KEYS", pasts[i]->dtype, caches[i]);
}

static void define_append(Kernel *k, const Plan *p) {
  static const char *const names[][2] = {{"QUERY_EPSILON", "read_raw_query"},
                                         {"KEY_EPSILON", "read_raw_key"}};
  define_caches(k, k->node->in + CACHED_KEYS, APPEND_CACHES);
  // No step before this one writes a cache that the caller gave as both past and present.
  bool are_given = p->a.keys->op == OP_ARG && p->a.values->op == OP_ARG && !k->s->is_body;
  if (are_given)
    kernel_input(k, "PAST_KEYS", p->a.keys), kernel_input(k, "PAST_VALUES", p->a.values);
  kernel_define(k, "IS_AT_REST",
                are_given ? "(KEYS == PAST_KEYS && VALUES == PAST_VALUES)" : "false");
  Sym *size = sym_int(k->g, p->size);
  head_reader(k, "read_key", p->a.new_keys, size);
  head_reader(k, "read_value", p->a.new_values, size);
  for (int i = 0; i < 2; i++) {
    if (!p->a.norms[i].raw) continue;
    kernel_float(k, names[i][0], p->a.norms[i].epsilon);
    head_reader(k, names[i][1], p->a.norms[i].raw, size);
  }
}

static void define_attention(Kernel *k, const Plan *p) {
  Graph *g = k->g;
  const CachedAttention *a = &p->a;
  if (p->appends) {
    define_append(k, p);
  } else {
    kernel_input(k, "KEYS", a->keys);
    kernel_input(k, "VALUES", a->values);
    kernel_define(k, "IS_AT_REST", "false");
  }
  define_results(k, p);
  head_reader(k, "read_query", a->query, sym_int(g, p->size));
  kernel_input(k, "FIRST", a->first);
  if (!p->appends || a->lengths != a->first) kernel_input(k, "LENGTHS", a->lengths);
  kernel_size(k, "QUERIES", p->queries);
  kernel_size(k, "CACHE_ROWS", p->cache_rows);
  kernel_define(k, "CAPACITY", a->table ? "(CACHE_ROWS * TABLE_WIDTH)" : "CACHE_ROWS");
  if (a->table) kernel_input(k, "TABLE", a->table);
  if (a->table) kernel_size(k, "TABLE_WIDTH", ir_dim(g, a->table, 1));
  kernel_float(k, "SCALE", a->scale);
  if (a->softcap > 0) kernel_float(k, "SOFTCAP", a->softcap);
  kernel_define(k, "WINDOW", "%uu", a->window < INT32_MAX ? (unsigned)a->window : 0);
  kernel_define(k, "CAUSAL", "%d", a->causal);
  kernel_define(k, "APPENDS", "%d", p->appends);
  kernel_define(k, "REGISTERS", "%d", p->registers);
  kernel_define(k, "CLUSTER", "%d", p->cluster);
  kernel_define(k, "EXACT", "%d",
                a->keys->dtype == F32 && k->target->options->precision == PRECISION_EXACT);
}

static void add_merge_step(Kernel *k, const Plan *p, Sym *items) {
  Graph *g = k->g;
  kernel_next_step(k);
  define_results(k, p);
  kernel_size(k, "ITEMS", items);
  kernel_size(k, "SPLITS", p->splits);
  kernel_define(k, "THREADS", "%d", MERGE_THREADS);
  Sym *blocks = sym_ceil_div(g, items, sym_int(g, MERGE_THREADS / MERGE_LANES));
  kernel_variant(k, (Variant){.name = "attend_merge",
                              .grid = {sym_mul(g, blocks, sym_less(g, sym_int(g, 1), p->splits))},
                              .threads = MERGE_THREADS});
}

static void build_attend_few(Kernel *k) {
  Graph *g = k->g;
  Plan p = {cached_attention_of_node(k->node), k->node->op == OP_APPEND_ATTEND};
  Sym *const *dim = p.a.query->shape.dim;
  bool is_single = guard_is(g, dim[1], 1);
  p.batch = dim[0], p.queries = sym_resolve(dim[1]);
  p.heads = (int)dim[2]->value, p.size = (int)dim[3]->value;
  p.key_heads = (int)guard_value(g, ir_dim(g, p.a.keys, p.a.table ? 2 : 1));
  p.cache_rows = ir_dim(g, p.a.keys, p.a.table ? 1 : 2);
  p.most_rows = is_single ? (int)min64(TILE, p.heads / p.key_heads) : TILE;
  p.row_tiles = sym_ceil_div(g, sym_times(g, p.queries, p.heads / p.key_heads), sym_int(g, TILE));
  divide_keys(k, &p);
  Sym *items = sym_div(g, ir_size(g, p.a.query), sym_int(g, 4));
  p.output = p.appends ? result_buffer(k->s, k->node, APPEND_ATTENDED,
                                       sym_times(g, items, 4 * dtype_size(p.a.keys->dtype)))
                       : k->output;
  if (!p.cluster)
    p.parts = scratch_buffer(k->s, sym_mul(g, items, sym_times(g, p.splits, PART_BYTES)));
  define_attention(k, &p);
  const char *defines = arena_format(
      g->arena, "constexpr int KEY_HEADS = %d, MOST_ROWS = %d, WARPS = %d, STAGES = %d;\n",
      p.key_heads, p.most_rows, p.warps, p.stages);
  kernel_variant(k, (Variant){NULL,
                              "attend_few",
                              defines,
                              {p.splits, sym_times(g, p.row_tiles, p.key_heads), p.batch},
                              32 * p.warps,
                              p.shared_bytes,
                              {p.cluster, 1, 1}});
  if (!p.cluster && !sym_is(p.splits, 1)) add_merge_step(k, &p, items);
}

enum { POSITIONS = 1 << CACHED_FIRST | 1 << CACHED_LENGTHS | 1 << CACHED_TABLE };

const KernelOp attend_few_kernels[] = {
    {OP_APPEND_ATTEND, NULL, build_attend_few, .in_memory = POSITIONS},
    {OP_CACHED_ATTENTION, has_few_queries, build_attend_few,
     .in_memory = POSITIONS | 1 << CACHED_KEYS | 1 << CACHED_VALUES},
    {0},
};
