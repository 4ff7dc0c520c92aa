// Mamba's selective scan in one kernel, whose reads compute the operands where that pays.
//
// Floor: an exponential for each token and element of the state, or with few channels the latency
// of one multiply-add for each token. As a loop, a token is several launches.
#include "ir/selective_scan.h"

#include "cuda/kernel.h"

enum { THREADS = 128, WARP = 32, MOST_SIZE = 256 };

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target;
  Sym *size = ir_dim(g, node->in[SCAN_STATE], 3);
  return sym_is_constant(size) && size->value <= MOST_SIZE;
}

static void build_selective_scan(Kernel *k) {
  static const char *const readers[] = {"read_step", "read_rate", "read_value", "read_key",
                                        "read_query"};
  Graph *g = k->g;
  Node *node = k->node, *state = node->in[SCAN_STATE];
  Sym *channels = shape_product(g, &state->shape, 0, 3);
  int parts = 1;
  while (parts < WARP && parts < ir_dim(g, state, 3)->value) parts *= 2;
  kernel_size(k, "TOKENS", selective_scan_tokens(g, node));
  kernel_size(k, "HEADS", ir_dim(g, state, 1));
  kernel_size(k, "CHANNELS", ir_dim(g, state, 2));
  kernel_size(k, "ALL_CHANNELS", channels);
  kernel_define(k, "SIZE", "%d", (int)ir_dim(g, state, 3)->value);
  kernel_define(k, "PARTS", "%d", parts);
  kernel_define(k, "THREADS", "%d", THREADS);
  kernel_define(k, "EXPONENTIAL", "%d", (int)node->attrs.selective_scan.exponential);
  for (int i = 0; i < SCAN_STATE; i++) {
    int axes = 0;
    for (int axis = 0; axis < SCAN_RANK; axis++)
      axes |= !sym_is(ir_dim(g, node->in[i], axis), 1) << axis;
    kernel_define(k, arena_format(g->arena, "%s_AXES", readers[i]), "%d", axes);
    kernel_reader(k, readers[i], node->in[i], node->in[i]->shape, 1);
  }
  kernel_reader(k, "read_state", state, state->shape, 1);
  kernel_writer(k, "write", node->shape, 1);
  kernel_variant(k, (Variant){.name = "selective_scan",
                              .grid = {sym_ceil_div(g, channels, sym_int(g, THREADS / parts))},
                              .threads = THREADS});
}

const KernelOp selective_scan_kernels[] = {
    {OP_SELECTIVE_SCAN, accepts, build_selective_scan,
     .read_often =
         1U << SCAN_STEP | 1U << SCAN_RATE | 1U << SCAN_VALUE | 1U << SCAN_KEY | 1U << SCAN_QUERY},
    {0},
};
