// Norms, softmax and any other reductions over the same rows: some threads for each row. What leads
// up to a row (embedding lookups, a residual sum) is computed as it is read, and what follows as it
// is written.
//
// Floor: one read and one write of the tensor; for a few rows, one launch and one trip to L2. There
// a thread takes as little as it can, and has its weights before its input is ready.
#include "cuda/fusion.h"
#include "cuda/kernel.h"

// A thread keeps this many elements in registers at most. Longer rows are read once for each pass.
enum { MOST_HELD = 32, BLOCK_THREADS = 128, MOST_THREADS = 1024 };
enum { LONG_ROW = 16384, LONG_THREADS = 512, CLUSTER_BLOCKS = 8 };

typedef struct {
  Kernel *k;
  const char *name;
  Sym *rows;
  int lanes;
  int least_rows;  // in a block
} Rows;

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target, (void)g;
  return node->dtype != F64;
}

static void add_variant(const Rows *r, Sym *condition, int row_threads, int64_t held, int parts) {
  Graph *g = r->k->g;
  int threads = (int)max64(max64(1, r->least_rows), BLOCK_THREADS / row_threads) * row_threads;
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

static void define_rows(Rows r, Sym *groups) {
  kernel_size(r.k, "ROWS", r.rows);
  kernel_size(r.k, "GROUPS", groups);
  kernel_define(r.k, "LANES", "%d", r.lanes);
}

static void add_variants(Rows r, Sym *width) {
  Graph *g = r.k->g;
  add_cluster_variant(&r, width);
  if (sym_is_constant(width)) {
    add_static_variants(&r, width->value / r.lanes);
    return;
  }
  for (int threads = 32; threads <= 256; threads *= 8)
    add_variant(&r, sym_less(g, width, sym_int(g, threads * 8 + 1)), threads, 8 / r.lanes, 1);
  add_variant(&r, NULL, LONG_THREADS, 0, 1);
}

static bool checks_inside(Kernel *k, const Node *node, NodeSet seen) {
  if (is_stored(k->s, node) || AT(seen, node)) return false;
  AT(seen, node) = true;
  for (int i = 0; i < node->count; i++)
    if (checks_inside(k, node->in[i], seen)) return true;
  return node->op == OP_CHECK;
}

// A reader that may report keeps the compiler from sharing its work, such as an embedding's checks,
// between the groups of a row. So a second one gives a NaN in place of the report.
static void define_readers(Kernel *k, Node *x, Shape extents, int lanes) {
  kernel_reader(k, "read", x, extents, lanes);
  if (!checks_inside(k, x, (NodeSet)NEW_BY_NODE(k->g, bool))) return;
  kernel_define(k, "CHECKS", "1");
  kernel_define(k, "report(...)", "out[0] = __int_as_float(-1)");
  kernel_reader(k, "read_quietly", x, extents, lanes);
  text_add(&k->source, "#undef report\n");
}

static void build_rows(Kernel *k, const char *name, int lanes) {
  Graph *g = k->g;
  Node *x = k->node->in[0];
  Rows r = {k, name, shape_product(g, &x->shape, 0, ir_rank(x) - 1), lanes};
  Sym *width = ir_dim(g, x, -1);
  define_rows(r, sym_div(g, width, sym_int(g, lanes)));
  define_readers(k, x, SHAPE(r.rows, width), lanes);
  kernel_writer(k, "write", SHAPE(r.rows, width), lanes);
  add_variants(r, width);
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

// Rows that run down the tensor. Those of a block lie side by side, so that a warp reads whole
// lines.
static void add_column_variant(Rows r, Sym *length) {
  enum { HELD_GROUPS = 4, LIKELY_LENGTH = 128 };
  int64_t likely = sym_is_constant(length) ? length->value : LIKELY_LENGTH;
  int side_by_side = 32 / r.lanes, row_threads = 1;
  while (row_threads * HELD_GROUPS < likely && row_threads * side_by_side < LONG_THREADS)
    row_threads *= 2;
  r.least_rows = side_by_side;
  add_variant(&r, NULL, row_threads, sym_is_constant(length) ? ceil_div(likely, row_threads) : 0,
              1);
}

static void define_combining(Kernel *k) {
  Text combine = {.arena = k->g->arena}, neutral = {.arena = k->g->arena};
  for (int i = 0; i < k->group->reductions.count; i++) {
    Op op = (Op)k->group->reductions.items[i]->attrs.reduce.combine;
    text_add(&combine, "STAGE == %d ? op_%s(x, y) : ", i, op_info[op].name);
    text_add(&neutral, "STAGE == %d ? %s : ", i,
             op == OP_ADD   ? "0"
             : op == OP_MUL ? "1"
             : op == OP_MIN ? "INFINITY"
                            : "-INFINITY");
  }
  kernel_define(k, "STAGES", "%d", k->group->reductions.count);
  kernel_define(k, "COMBINED", "(%s0)", combine.chars);
  kernel_define(k, "NEUTRAL", "(%s0)", neutral.chars);
}

void build_reductions(Kernel *k) {
  Graph *g = k->g;
  Run run = k->group->run;
  bool is_across = !sym_is(run.inner, 1);
  int lanes = kernel_lanes(k, is_across ? run.inner : run.length, 4);
  Sym *groups = sym_div(g, is_across ? run.inner : run.length, sym_int(g, lanes));
  Rows r = {k, "reductions", is_across ? sym_mul(g, run.outer, groups) : run.outer, lanes};
  define_rows(r, is_across ? run.length : groups);
  define_combining(k);
  kernel_define(k, "OWN", "%d", is_across ? lanes : 1);
  kernel_define(k, "WRITES_ELEMENTS", "%d", k->group->writes_elements);
  if (is_across) kernel_size(k, "ACROSS", groups);
  kernel_stages(
      k, is_across ? SHAPE(run.outer, run.length, run.inner) : SHAPE(run.outer, run.length), lanes);
  (is_across ? add_column_variant : add_variants)(r, run.length);
}

const KernelOp rows_kernels[] = {
    {OP_SOFTMAX, accepts, build_softmax, .has_epilogue = true},
    {OP_NORM, accepts, build_norm, .read_often = 6, .has_epilogue = true},
    {0},
};
