// Norms and softmax: a group of threads for each row. What leads up to a row (embedding lookups, a
// residual sum) is computed as it is read, and what follows as it is written.
//
// Floor: one read and one write of the tensor; for a few rows, one launch and two trips to L2.
#include "cuda/kernel.h"

// A thread keeps this many elements in registers at most. Longer rows are read once for each pass.
enum { MOST_HELD = 32, BLOCK_THREADS = 128, MOST_THREADS = 1024 };

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target, (void)g;
  return node->dtype != F64;
}

static void add_variant(Kernel *k, const char *name, Sym *condition, Sym *rows, int row_threads,
                        int held) {
  int threads = (int)max64(row_threads, BLOCK_THREADS);
  kernel_variant(
      k, (Variant){condition,
                   name,
                   arena_format(k->g->arena,
                                "#define THREADS %d\n#define ROW_THREADS %d\n#define HELD %d\n",
                                threads, row_threads, held),
                   {sym_ceil_div(k->g, rows, sym_int(k->g, threads / row_threads))},
                   threads});
}

static void build_rows(Kernel *k, const char *name, int lanes) {
  Graph *g = k->g;
  Node *x = k->node->in[0];
  Sym *rows = shape_product(g, &x->shape, 0, ir_rank(x) - 1), *width = ir_dim(g, x, -1);
  Sym *groups = sym_div(g, width, sym_int(g, lanes));
  kernel_size(k, "ROWS", rows);
  kernel_size(k, "GROUPS", groups);
  kernel_define(k, "LANES", "%d", lanes);
  kernel_reader(k, "read", x, SHAPE(rows, width), lanes);
  kernel_writer(k, "write", SHAPE(rows, width), lanes);
  if (!sym_is_constant(groups)) {
    add_variant(k, name, sym_less(g, groups, sym_int(g, 32 * 8 / lanes + 1)), rows, 32, 8 / lanes);
    add_variant(k, name, NULL, rows, 256, 0);
    return;
  }
  int threads = 1;
  while (threads < MOST_THREADS && (threads < 32 ? threads : threads * 3) < groups->value)
    threads *= 2;
  int64_t held = ceil_div(groups->value, threads);
  add_variant(k, name, NULL, rows, threads, held * lanes <= MOST_HELD ? (int)held : 0);
}

static int row_lanes(Kernel *k) {
  return kernel_lanes(k, ir_dim(k->g, k->node, -1), 16 / dtype_size(k->node->dtype));
}

static void build_softmax(Kernel *k) { build_rows(k, "softmax", row_lanes(k)); }

static void build_norm(Kernel *k) {
  Graph *g = k->g;
  Node *node = k->node;
  Shape row = SHAPE(ir_dim(g, node, -1));
  Node *scale = node->attrs.norm.scaled ? node->in[1] : ir_full(g, node->dtype, row, 1);
  Node *shift =
      node->attrs.norm.shifted ? node->in[node->count - 1] : ir_full(g, node->dtype, row, -0.0);
  kernel_reader(k, "read_scale", scale, row, row_lanes(k));
  kernel_reader(k, "read_shift", shift, row, row_lanes(k));
  kernel_define(k, "CENTERED", "%d", (int)node->attrs.norm.centered);
  kernel_float(k, "EPSILON", node->attrs.norm.epsilon);
  build_rows(k, "norm_rows", row_lanes(k));
}

const KernelOp rows_kernels[] = {
    {OP_SOFTMAX, accepts, build_softmax, .has_epilogue = true},
    {OP_NORM, accepts, build_norm, .read_often = 6, .has_epilogue = true},
    {0},
};
