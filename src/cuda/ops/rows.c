// Norms and softmax: a group of threads for each row. What leads up to a row (embedding lookups, a
// residual sum) is computed as it is read, and what follows as it is written.
//
// Floor: one read and one write of the tensor; for a few rows, one launch and one trip to L2. There
// a thread takes as little as it can, and has its weights before its input is ready.
#include "cuda/kernel.h"

// A thread keeps this many elements in registers at most. Longer rows are read once for each pass.
enum { MOST_HELD = 32, BLOCK_THREADS = 128, MOST_THREADS = 1024 };
enum { LONG_ROW = 16384, LONG_THREADS = 512, CLUSTER_BLOCKS = 8 };

typedef struct {
  Kernel *k;
  const char *name;
  Sym *rows;
  int lanes;
} Rows;

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target, (void)g;
  return node->dtype != F64;
}

static void add_variant(const Rows *r, Sym *condition, int row_threads, int64_t held, int parts) {
  Graph *g = r->k->g;
  int threads = (int)max64(1, BLOCK_THREADS / row_threads) * row_threads;
  bool has_room = held * r->lanes <= (threads > 256 ? 8 : 24);  // for a norm's scale and shift
  const char *defines = arena_format(
      g->arena,
      "constexpr int THREADS = %d, ROW_THREADS = %d, HELD = %d, HAS_ROOM = %d;\n#define PARTS %d\n",
      threads, row_threads, held * r->lanes <= MOST_HELD ? (int)held : 0, has_room, parts);
  Sym *blocks = sym_ceil_div(g, r->rows, sym_int(g, threads / row_threads));
  kernel_variant(r->k, (Variant){condition,
                                 r->name,
                                 defines,
                                 {blocks, sym_int(g, parts)},
                                 threads,
                                 .cluster = {parts > 1, parts, 1}});
}

// The fewest threads with which none takes more than `each` groups, as far as a block allows.
static int threads_for(int64_t groups, int each) {
  int64_t wanted = ceil_div(groups, each);
  if (wanted > 32) return (int)min64(MOST_THREADS, (int64_t)align_up(wanted, 32));
  int threads = 1;
  while (threads < wanted) threads *= 2;
  return threads;
}

static void add_static_variants(const Rows *r, int64_t groups) {
  Graph *g = r->k->g;
  int few = threads_for(groups, 1), many = threads_for(groups, 12 / dtype_size(r->k->node->dtype));
  // Rows are few while all their threads start at once, with room for the next kernel.
  int64_t most_rows = (int64_t)r->k->target->gpu->multiprocessors * 1024 / few;
  if (few > 32 && many < few)
    add_variant(r, sym_less(g, sym_int(g, most_rows), r->rows), many, ceil_div(groups, many), 1);
  add_variant(r, NULL, few, ceil_div(groups, few), 1);
}

// Rows that are long, and too few to fill the GPU, each take a cluster.
static void add_cluster_variant(const Rows *r, Sym *width) {
  Graph *g = r->k->g;
  const Gpu *gpu = r->k->target->gpu;
  if (gpu->architecture != 90) return;
  Sym *pays = sym_mul(g, sym_less(g, sym_int(g, LONG_ROW), width),
                      sym_less(g, r->rows, sym_int(g, gpu->multiprocessors)));
  int64_t held = ceil_div(width->value / r->lanes, (int64_t)LONG_THREADS * CLUSTER_BLOCKS);
  add_variant(r, pays, LONG_THREADS, sym_is_constant(width) ? held : 0, CLUSTER_BLOCKS);
}

static void build_rows(Kernel *k, const char *name, int lanes) {
  Graph *g = k->g;
  Node *x = k->node->in[0];
  Rows r = {k, name, shape_product(g, &x->shape, 0, ir_rank(x) - 1), lanes};
  Sym *width = ir_dim(g, x, -1), *groups = sym_div(g, width, sym_int(g, lanes));
  kernel_size(k, "ROWS", r.rows);
  kernel_size(k, "GROUPS", groups);
  kernel_define(k, "LANES", "%d", lanes);
  kernel_reader(k, "read", x, SHAPE(r.rows, width), lanes);
  kernel_writer(k, "write", SHAPE(r.rows, width), lanes);
  add_cluster_variant(&r, width);
  if (sym_is_constant(groups)) {
    add_static_variants(&r, groups->value);
    return;
  }
  for (int threads = 32; threads <= 256; threads *= 8)
    add_variant(&r, sym_less(g, width, sym_int(g, threads * 8 + 1)), threads, 8 / lanes, 1);
  add_variant(&r, NULL, LONG_THREADS, 0, 1);
}

static int row_lanes(Kernel *k) { return kernel_lanes(k, ir_dim(k->g, k->node, -1), 4); }

static void build_softmax(Kernel *k) { build_rows(k, "softmax", row_lanes(k)); }

static void build_norm(Kernel *k) {
  Graph *g = k->g;
  Node *node = k->node;
  Shape row = SHAPE(ir_dim(g, node, -1));
  Node *scale = node->attrs.norm.scaled ? node->in[1] : ir_full(g, node->dtype, row, 1);
  Node *shift =
      node->attrs.norm.shifted ? node->in[node->count - 1] : ir_full(g, node->dtype, row, -0.0);
  bool is_constant = true;
  for (int i = 1; i < node->count; i++) is_constant &= kernel_is_constant(k, node->in[i]);
  kernel_reader(k, "read_scale", scale, row, row_lanes(k));
  kernel_reader(k, "read_shift", shift, row, row_lanes(k));
  kernel_define(k, "CONSTANT_VECTORS", "%d", is_constant);
  kernel_define(k, "CENTERED", "%d", (int)node->attrs.norm.centered);
  kernel_float(k, "EPSILON", node->attrs.norm.epsilon);
  build_rows(k, "norm_rows", row_lanes(k));
}

const KernelOp rows_kernels[] = {
    {OP_SOFTMAX, accepts, build_softmax, .has_epilogue = true},
    {OP_NORM, accepts, build_norm, .read_often = 6, .has_epilogue = true},
    {0},
};
