// Several results of a segment that are equal parts of one tensor, in one launch.
//
// Floor: one read and one write of each.
#include "cuda/kernel.h"
#include "cuda/native.h"

enum { THREADS = 256 };

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target, (void)g;
  return node->attrs.native.name == NATIVE_COPIES;
}

static void build_copies(Kernel *k) {
  Graph *g = k->g;
  Node *first = k->node->in[0];
  Sym *size = ir_size(g, first);
  int lanes = kernel_lanes(k, size, dtype_size(first->dtype) < 4 ? 8 : 4);
  Text calls = {.arena = g->arena};
  for (int i = 0; i < k->node->count; i++) {
    const char *reader = arena_format(g->arena, "read_%d", i),
               *output = arena_format(g->arena, "OUTPUT_%d", i);
    kernel_reader(k, reader, k->node->in[i], SHAPE(size), lanes);
    kernel_buffer(k, output, first->dtype, result_buffer(k->s, k->node, i, node_bytes(g, first)));
    text_add(&calls, "%scopy(%d, %s, %s)", i ? ", " : "", i, reader, output);
  }
  Sym *groups = sym_div(g, size, sym_int(g, lanes));
  kernel_type(k, "T", first->dtype);
  kernel_size(k, "GROUPS", groups);
  kernel_define(k, "LANES", "%d", lanes);
  kernel_define(k, "THREADS", "%d", THREADS);
  kernel_define(k, "COPIES", "%s", text_chars(&calls));
  Sym *blocks = sym_ceil_div(g, groups, sym_int(g, THREADS));
  kernel_variant(
      k, (Variant){.name = "copies", .grid = {blocks, sym_int(g, k->node->count)}, THREADS});
}

const KernelOp copies_kernels[] = {
    {OP_NATIVE, accepts, build_copies},
    {0},
};
