// Running sums, products and extremes. Lines that are too few to fill the GPU are cut into chunks,
// whose totals an earlier step finds.
//
// Floor: one read and one write of the tensor.
#include "cuda/kernel.h"
#include "cuda/native.h"

// A thread walks a chunk alone if it is short, or if neighbours in memory belong to other lines.
enum {
  SHORT_LENGTH = 17,
  ACROSS_LINES = 16,
  LONG_LENGTH = 2048,
  THREADS = 128,
  MOST_THREADS = 512
};
// Lines are cut when a thread would walk more than the first, or a block more than the second.
enum { MOST_FOR_THREAD = 64, MOST_FOR_BLOCK = 8192 };

typedef struct {
  Shape lines;  // [outer, length, inner]
  Sym *line_count, *chunk, *chunks;
  bool by_block;
} Walk;

static Walk plan_walk(Kernel *k) {
  Graph *g = k->g;
  Walk w = {lines_along(g, k->node, (int)k->node->attrs.cumulate.axis)};
  Sym *length = w.chunk = w.lines.dim[1];
  w.line_count = sym_mul(g, w.lines.dim[0], w.lines.dim[2]);
  w.chunks = sym_int(g, 1);
  w.by_block = guard_less(g, w.lines.dim[2], sym_int(g, ACROSS_LINES));
  int64_t wanted = (int64_t)k->target->gpu->multiprocessors * (w.by_block ? 4 : 1024);
  if (!guard_less(g, sym_int(g, w.by_block ? MOST_FOR_BLOCK : MOST_FOR_THREAD), length) ||
      !guard_less(g, w.line_count, sym_int(g, wanted / 2)))
    return w;
  // Each chunk first combines the totals before it, so a thread's are few.
  Sym *most = sym_min(g, sym_div(g, sym_int(g, wanted), w.line_count),
                      sym_int(g, w.by_block ? MOST_THREADS : MOST_FOR_THREAD));
  int64_t unit = w.by_block ? LONG_LENGTH : ACROSS_LINES;
  w.chunk = sym_times(g, sym_ceil_div(g, length, sym_times(g, most, unit)), unit);
  w.chunks = sym_ceil_div(g, length, w.chunk);
  return w;
}

static void add_variant(Kernel *k, Sym *condition, bool by_block, int threads, Sym *chunks) {
  Graph *g = k->g;
  kernel_variant(k, (Variant){condition,
                              "cumulate",
                              arena_format(g->arena, "#define BY_BLOCK %d\n#define THREADS %d\n",
                                           by_block, threads),
                              {by_block ? chunks : sym_ceil_div(g, chunks, sym_int(g, threads))},
                              threads});
}

static void add_walk(Kernel *k, const Walk *w, Buffer *totals, bool writes) {
  Graph *g = k->g;
  Node *node = k->node;
  Op combine = node->attrs.cumulate.combine;
  kernel_type(k, "T", node->dtype);
  kernel_size(k, "LINES", w->line_count);
  kernel_size(k, "LENGTH", w->lines.dim[1]);
  kernel_size(k, "INNER", w->lines.dim[2]);
  kernel_size(k, "CHUNK", w->chunk);
  kernel_size(k, "CHUNKS", w->chunks);
  kernel_define(k, "COMBINE", "op_%s", op_info[combine].name);
  kernel_define(k, "REVERSE", "%d", (int)node->attrs.cumulate.reverse);
  kernel_define(k, "EXCLUSIVE", "%d", (int)node->attrs.cumulate.exclusive);
  kernel_define(k, "WRITES", "%d", writes);
  if (totals) kernel_buffer(k, "TOTALS", dtype_accumulator(node->dtype), totals);
  kernel_reader(k, "read_identity",
                ir_scalar(g, node->dtype, scalar_identity(combine, node->dtype)),
                SHAPE(sym_int(g, 1)), 1);
  bool is_dense = sym_is(w->lines.dim[2], 1) && !node->attrs.cumulate.reverse;
  int lanes = is_dense ? kernel_lanes(k, w->lines.dim[1], 4) : 1;
  Shape extents = SHAPE(ir_size(g, node));
  kernel_define(k, "LANES", "%d", lanes);
  kernel_reader(k, "read", node->in[0], extents, lanes);
  kernel_writer(k, "write", extents, lanes);
  Sym *chunks = sym_mul(g, w->line_count, w->chunks);
  if (w->by_block && totals) {
    add_variant(k, NULL, true, MOST_THREADS, chunks);
    return;
  }
  add_variant(k, w->by_block ? sym_less(g, w->chunk, sym_int(g, SHORT_LENGTH)) : NULL, false,
              THREADS, chunks);
  add_variant(k, sym_less(g, w->chunk, sym_int(g, LONG_LENGTH)), true, THREADS, chunks);
  add_variant(k, NULL, true, MOST_THREADS, chunks);
}

static void build_cumulate(Kernel *k) {
  Graph *g = k->g;
  Walk w = plan_walk(k);
  Buffer *totals = NULL;
  if (!sym_is(w.chunks, 1)) {
    totals = scratch_buffer(k->s, sym_times(g, sym_mul(g, w.line_count, w.chunks), sizeof(double)));
    add_walk(k, &w, totals, false);
    kernel_next_step(k);
  }
  add_walk(k, &w, totals, true);
}

const KernelOp cumulate_kernels[] = {
    {OP_CUMULATE, NULL, build_cumulate, .has_epilogue = true},
    {0},
};
