// Reductions over any axes, and the position of the largest or smallest element.
//
// Floor: one read of the input. When a few outputs each take many elements, several blocks share an
// output, and a second kernel combines what they found.
#include "cuda/kernel.h"

enum { THREADS = 256, SHORT_LENGTH = 32, LONG_LENGTH = 1024, LEAST_PER_THREAD = 8 };

// The input as [outputs, length], or with `across_rows`, when neighbours in memory belong to
// neighbouring outputs, as [length, outputs]. Lanes run along the second.
typedef struct {
  Node *elements;
  Shape matrix;
  bool across_rows;
  int lanes;
  Sym *outputs, *length;  // the one with the lanes counts groups of them
} Layout;

static Layout lay_out(Kernel *k, uint32_t axes) {
  Graph *g = k->g;
  Node *x = k->node->in[0];
  int innermost = 0, count = 0;
  for (int i = 0; i < ir_rank(x); i++) innermost = sym_is(x->shape.dim[i], 1) ? innermost : i;
  Layout layout = {.across_rows = !(axes & axis_bit(innermost))};
  int64_t perm[MAX_RANK] = {0};
  Sym *sides[] = {sym_int(g, 1), sym_int(g, 1)};
  for (int side = 0; side < 2; side++)
    for (int i = 0; i < ir_rank(x); i++) {
      if (!(axes & axis_bit(i)) == (side != layout.across_rows)) continue;
      perm[count++] = i;
      sides[side] = sym_mul(g, sides[side], x->shape.dim[i]);
    }
  layout.elements = kernel_transposed(k, x, perm);
  layout.matrix = SHAPE(sides[0], sides[1]);
  layout.lanes =
      ir_rank(x) ? kernel_lanes(k, x->shape.dim[innermost], dtype_size(x->dtype) < 4 ? 8 : 4) : 1;
  sides[1] = sym_div(g, sides[1], sym_int(g, layout.lanes));
  layout.outputs = sides[layout.across_rows];
  layout.length = sides[!layout.across_rows];
  return layout;
}

static void define_common(Kernel *k, const Layout *layout, Sym *splits, Buffer *partials) {
  Node *node = k->node;
  DType dtype = node->in[0]->dtype;
  Op combine = node->op == OP_REDUCE         ? node->attrs.reduce.combine
               : node->attrs.argmax.smallest ? OP_MIN
                                             : OP_MAX;
  int outputs_per_thread = layout->across_rows ? layout->lanes : 1;
  kernel_type(k, "T", dtype);
  kernel_size(k, "OUTPUTS", layout->outputs);
  kernel_size(k, "SPLITS", splits);
  kernel_buffer(k, "PARTIALS", U8, partials);
  kernel_define(k, "THREADS", "%d", THREADS);
  kernel_define(k, "OWN", "%d", outputs_per_thread);
  kernel_define(k, "COMBINE", "op_%s", op_info[combine].name);
  kernel_define(k, "FINDS_POSITION", "%d", node->op == OP_ARGMAX);
  kernel_reader(k, "read_identity", ir_scalar(k->g, dtype, scalar_identity(combine, dtype)),
                SHAPE(sym_int(k->g, 1)), 1);
  kernel_writer(k, "write", SHAPE(ir_size(k->g, node)), outputs_per_thread);
}

static Sym *blocks_for(Graph *g, Sym *outputs, int parts) {
  return sym_ceil_div(g, outputs, sym_int(g, THREADS / parts));
}

static void add_variant(Kernel *k, const char *name, Sym *condition, int parts, Sym *blocks,
                        Sym *splits) {
  kernel_variant(k, (Variant){condition,
                              name,
                              arena_format(k->g->arena, "#define PARTS %d\n", parts),
                              {blocks, splits},
                              THREADS});
}

static void build_alone(Kernel *k) {
  Graph *g = k->g;
  Node *node = k->node;
  Layout layout = lay_out(
      k, node->op == OP_REDUCE ? node->attrs.reduce.axes : axis_bit((int)node->attrs.argmax.axis));
  Sym *outputs = layout.outputs, *length = layout.length, *one = sym_int(g, 1);
  int some_parts = layout.across_rows ? 16 : 32, most_parts = layout.across_rows ? 64 : THREADS;
  Sym *is_long = sym_less(g, sym_int(g, LONG_LENGTH - 1), length),
      *blocks = blocks_for(g, outputs, most_parts);
  Sym *splits =
      sym_min(g, sym_div(g, length, sym_int(g, (int64_t)most_parts * LEAST_PER_THREAD)),
              sym_div(g, sym_int(g, 4 * (int64_t)k->target->gpu->multiprocessors), blocks));
  splits = sym_select(g, is_long, sym_max(g, splits, one), one);
  Sym *is_split = sym_less(g, one, splits);
  // A partial result is at most a value and a position.
  Buffer *partials = scratch_buffer(
      k->s, sym_select(g, is_split, sym_times(g, sym_mul(g, splits, ir_size(g, node)), 16),
                       sym_int(g, 0)));

  define_common(k, &layout, splits, partials);
  kernel_size(k, "LENGTH", length);
  kernel_define(k, "ACROSS_ROWS", "%d", layout.across_rows);
  kernel_define(k, "LANES", "%d", layout.lanes);
  kernel_reader(k, "read", layout.elements, layout.matrix, layout.lanes);
  add_variant(k, "reduce", is_long, most_parts, blocks, splits);
  add_variant(k, "reduce", sym_less(g, length, sym_int(g, SHORT_LENGTH)), 1,
              blocks_for(g, outputs, 1), NULL);
  add_variant(k, "reduce", NULL, some_parts, blocks_for(g, outputs, some_parts), NULL);
  if (sym_is(is_split, 0)) return;
  kernel_next_step(k);
  define_common(k, &layout, splits, partials);
  add_variant(k, "reduce_partials", NULL, 32, blocks_for(g, outputs, 32), is_split);
}

static void build_reduce(Kernel *k) { (k->group ? build_reductions : build_alone)(k); }

// Only for a tensor that no kernel of ours stores, such as an input.
static void build_reach(Kernel *k) {
  Graph *g = k->g;
  Node *x = k->node->in[0];
  int lanes = kernel_lanes(k, ir_size(g, x), 4);
  Sym *groups = sym_div(g, ir_size(g, x), sym_int(g, lanes));
  kernel_size(k, "GROUPS", groups);
  kernel_define(k, "LANES", "%d", lanes);
  kernel_input(k, "INPUT", x);
  kernel_define(k, "REACHES", "(%s)", kernel_reach(k, k->node));
  kernel_variant(k, (Variant){.name = "reach",
                              .grid = {sym_ceil_div(g, groups, sym_int(g, THREADS))},
                              .threads = THREADS});
}

const KernelOp reduce_kernels[] = {
    {OP_REACH, NULL, build_reach, .in_memory = 1},
    {OP_REDUCE, NULL, build_reduce, .has_epilogue = true},
    {OP_ARGMAX, NULL, build_alone, .has_epilogue = true},
    {0},
};
