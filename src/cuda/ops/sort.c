// The first places of a stable sort. Blocks sort runs of a line, and each further step merges eight
// runs into one. A run keeps only as many entries as the result takes.
//
// Floor: one read of the input. The network is bound by its shuffles instead, and a merge by the
// latency of its search.
#include "cuda/kernel.h"
#include "cuda/native.h"

enum { OWN = 4, FEW_THREADS = 128, MANY_THREADS = 512, MERGE_THREADS = 128, WAYS = 8 };

// Each line as sorted runs.
typedef struct {
  Sym *span, *count, *kept;  // a run stands for `span` elements, and holds the first `kept`
  Buffer *buffer;            // NULL if one run is the result
} Runs;

typedef struct {
  Shape lines;  // [outer, length, inner]
  Sym *line_count, *wanted;
} Sort;

static Sym *entry_count(Graph *g, const Sort *sort, const Runs *runs, Sym *each) {
  return sym_mul(g, sym_mul(g, sort->line_count, runs->count), each);
}

// Defines where a step leaves its runs of `span` elements.
static Runs define_runs(Kernel *k, const Sort *sort, Sym *span, bool is_last) {
  Graph *g = k->g;
  Node *x = k->node->in[0];
  Runs runs = {span, sym_int(g, 1), sort->wanted};
  if (is_last) {
    kernel_writer(k, "write", SHAPE(sort->lines.dim[0], sort->wanted, sort->lines.dim[2]), 1);
  } else {
    runs.count = sym_ceil_div(g, sort->lines.dim[1], span);
    runs.kept = sym_min(g, sort->wanted, span);
    Sym *entries = entry_count(g, sort, &runs, runs.kept);
    kernel_note_size(k, entries);
    runs.buffer = scratch_buffer(k->s, sym_times(g, entries, dtype_size(x->dtype) == 8 ? 16 : 8));
    kernel_buffer(k, "SORTED", U8, runs.buffer);
  }
  kernel_type(k, "T", x->dtype);
  kernel_size(k, "LENGTH", sort->lines.dim[1]);
  kernel_size(k, "INNER", sort->lines.dim[2]);
  kernel_size(k, "RUNS", runs.count);
  kernel_size(k, "KEPT", runs.kept);
  kernel_define(k, "FROM_END", "%d", (int)k->node->attrs.native.settings[1]);
  return runs;
}

static Runs sort_runs(Kernel *k, const Sort *sort) {
  Graph *g = k->g;
  Sym *length = sort->lines.dim[1], *span = sym_int(g, (int64_t)OWN * MANY_THREADS);
  bool is_last = !guard_less(g, span, length);
  for (int64_t half = span->value / 2; is_last && half >= OWN; half /= 2)
    span = sym_select(g, sym_less(g, sym_int(g, half), length), span, sym_int(g, half));
  Runs runs = define_runs(k, sort, span, is_last);
  Sym *slots = entry_count(g, sort, &runs, span);
  kernel_size(k, "SLOTS", slots);
  kernel_size(k, "SPAN", span);
  kernel_size(k, "LINES", sort->line_count);
  kernel_reader(k, "read", k->node->in[0], sort->lines, 1);
  for (int threads = FEW_THREADS; threads <= MANY_THREADS; threads *= 4) {
    Sym *tile = sym_int(g, (int64_t)OWN * threads);
    kernel_variant(
        k, (Variant){threads < MANY_THREADS ? sym_less(g, span, sym_plus(g, tile, 1)) : NULL,
                     "sort",
                     arena_format(g->arena, "#define THREADS %d\n", threads),
                     {sym_ceil_div(g, slots, tile)},
                     threads});
  }
  return runs;
}

static Runs merge_runs(Kernel *k, const Sort *sort, const Runs *old) {
  Graph *g = k->g;
  Sym *span = sym_times(g, old->span, WAYS), *slots = entry_count(g, sort, old, old->kept);
  kernel_next_step(k);
  Runs runs = define_runs(k, sort, span, !guard_less(g, span, sort->lines.dim[1]));
  kernel_size(k, "SLOTS", slots);

  kernel_size(k, "OLD_SPAN", old->span);
  kernel_size(k, "OLD_RUNS", old->count);
  kernel_size(k, "OLD_KEPT", old->kept);
  kernel_buffer(k, "OLD", U8, old->buffer);
  kernel_define(k, "WAYS", "%d", WAYS);
  kernel_define(k, "THREADS", "%d", MERGE_THREADS);
  kernel_variant(k, (Variant){.name = "sort_merge",
                              .grid = {sym_ceil_div(g, slots, sym_int(g, MERGE_THREADS))},
                              .threads = MERGE_THREADS});
  return runs;
}

static void build_sort(Kernel *k) {
  Graph *g = k->g;
  int axis = (int)k->node->attrs.native.settings[0];
  Sort sort = {lines_along(g, k->node->in[0], axis), .wanted = ir_dim(g, k->node, axis)};
  sort.line_count = sym_mul(g, sort.lines.dim[0], sort.lines.dim[2]);
  for (Runs runs = sort_runs(k, &sort); runs.buffer;) runs = merge_runs(k, &sort, &runs);
}

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target, (void)g;
  return node->attrs.native.name == NATIVE_SORT;
}

const KernelOp sort_kernels[] = {
    {OP_NATIVE, accepts, build_sort, .has_epilogue = true},
    {0},
};
