// Rows times their experts' weights on any GPU, and in float32.
//
// Floor: one pass over the chosen experts. Operands skip shared memory, so with many rows for each
// expert the limit is L1, at about a quarter of what tensor cores can do.
#include "cuda/product.h"
#include "ir/experts.h"

enum { COLUMNS = 32, THREADS = 128 };

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target;
  Node *weight = expert_linear_of_node(node).weight.bytes;
  return dtype_accumulator(node->dtype) == F32 && shape_is_static(&weight->shape) &&
         weight->shape.dim[0]->value <= MOST_EXPERTS &&
         guard_value(g, ir_dim(g, node->in[0], 1)) % 8 == 0;
}

static void add_variant(Kernel *k, const ExpertLinear *p, int tile_rows, Sym *condition) {
  Graph *g = k->g;
  Sym *strips = ir_dim(g, k->node, 0),
      *across = sym_ceil_div(g, ir_dim(g, k->node, 1), sym_int(g, COLUMNS));
  if (p->routing.bounds)
    strips = sym_min(
        g, strips,
        sym_add(g, sym_div(g, strips, sym_int(g, tile_rows)), ir_dim(g, p->weight.bytes, 0)));
  kernel_variant(k, (Variant){condition,
                              "routed_linear",
                              arena_format(g->arena, "constexpr int TILE_M = %d;\n", tile_rows),
                              {sym_mul(g, strips, across)},
                              THREADS});
}

static void build_routed_linear(Kernel *k) {
  Graph *g = k->g;
  ExpertLinear p = expert_linear_of_node(k->node);
  PackedWeight w = p.weight;
  Sym *rows = ir_dim(g, k->node, 0), *experts = ir_dim(g, w.bytes, 0);
  kernel_type(k, "T", k->node->dtype);
  kernel_size(k, "M", rows);
  kernel_size(k, "REPEATS", sym_div(g, rows, ir_dim(g, p.x, 0)));
  text_add(&k->source,
           "constexpr u32 N = %d, K = %d, BLOCK = %d;\nconstexpr int BITS = %d, EXPERTS = %d;\n",
           (int)ir_dim(g, w.bytes, 1)->value, (int)ir_dim(g, p.x, 1)->value, (int)max64(w.block, 1),
           (int)w.bits, (int)experts->value);
  kernel_define(k, "EXACT", "%d", product_is_exact(k->target, k->node));
  kernel_input(k, "INPUT", p.x);
  kernel_input(k, "WEIGHT", w.bytes);
  if (w.scales) kernel_input(k, "SCALES", w.scales);
  if (w.zeros) kernel_input(k, "ZEROS", w.zeros);
  if (p.bias) kernel_reader(k, "read_bias", p.bias, SHAPE(ir_size(g, p.bias)), 1);
  if (!p.bias) kernel_define(k, "read_bias(...)", "(void)0");
  if (p.routing.bounds) kernel_input(k, "BOUNDS", p.routing.bounds);
  if (!p.routing.bounds) kernel_input(k, "CHOICES", p.routing.experts);
  kernel_writer(k, "write", k->node->shape, 1);
  if (p.routing.bounds) add_variant(k, &p, 48, sym_less(g, sym_times(g, experts, 16), rows));
  add_variant(k, &p, 16, NULL);
}

const KernelOp routed_linear_kernels[] = {
    {OP_EXPERT_LINEAR, accepts, build_routed_linear, .in_memory = ~0u, .has_epilogue = true},
    {0},
};
