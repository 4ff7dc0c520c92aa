// LSTM and GRU in one kernel for all steps.
//
// Floor of a step: one pass over a block's share of the weights in shared memory (0.6 us for 256
// units on a cluster of 8) and one barrier. As a loop, a step is three launches.
#include "ir/recurrence.h"

#include "cuda/kernel.h"

// Past this many sequences, a product on tensor cores in each step is faster.
enum { THREADS = 512, MOST_SEQUENCES = 32, MOST_HIDDEN = 512, MOST_CLUSTER = 8 };

// What one block of a cluster takes.
typedef struct {
  int cluster, units, weight_bytes;
} Share;

static Share share_of(const Gpu *gpu, Graph *g, const Node *node) {
  int hidden = (int)ir_dim(g, node, 3)->value, cluster = 1;
  while (gpu->architecture >= 90 && cluster < MOST_CLUSTER && hidden > 16 * cluster && hidden > 32)
    cluster *= 2;
  int units = (int)ceil_div(hidden, cluster),
      rows = cell_gates(node->attrs.recurrence.cell) * units;
  return (Share){cluster, units, rows * ((int)align_up(hidden, 32) + 8) * (int)sizeof(float)};
}

// Weights that do not stay in shared memory are better spread over the whole GPU in each step.
static bool accepts(const Target *target, Graph *g, Node *node) {
  enum { STATE_BYTES = 6 << 10 };
  Sym *hidden = ir_dim(g, node, 3);
  return node->dtype == F32 && sym_is_constant(hidden) && hidden->value <= MOST_HIDDEN &&
         share_of(target->gpu, g, node).weight_bytes + STATE_BYTES <= target->gpu->shared_bytes &&
         !guard_less(g, sym_int(g, MOST_SEQUENCES), ir_dim(g, node, 2));
}

static void build_recurrence(Kernel *k) {
  static const char *const readers[] = {"read_input", "read_weight", "read_hidden", "read_extra",
                                        "read_length"};
  Graph *g = k->g;
  Node *node = k->node;
  Share share = share_of(k->target->gpu, g, node);
  int cluster = share.cluster;
  kernel_size(k, "STEPS", ir_dim(g, node->in[0], 0));
  kernel_size(k, "HIDDEN", ir_dim(g, node, 3));
  kernel_define(k, "GATES", "%d", cell_gates(node->attrs.recurrence.cell));
  kernel_define(k, "UNITS", "%d", share.units);
  kernel_define(k, "CLUSTER", "%d", cluster);
  kernel_define(k, "THREADS", "%d", THREADS);
  kernel_define(k, "REVERSE", "%d", (int)node->attrs.recurrence.reverse);
  kernel_define(k, "CONSTANT_WEIGHTS", "%d", kernel_is_constant(k, node->in[1]));
  for (int i = 0; i < node->count; i++)
    kernel_reader(k, readers[i], node->in[i], node->in[i]->shape, 1);
  kernel_writer(k, "write", node->shape, 1);
  kernel_variant(k,
                 (Variant){.name = "recurrence",
                           .grid = {sym_times(g, ir_dim(g, node, 2), cluster), ir_dim(g, node, 1)},
                           .threads = THREADS,
                           .shared_bytes = share.weight_bytes,
                           .cluster = {cluster > 1 ? cluster : 0, 1, 1}});
}

const KernelOp recurrence_kernels[] = {
    {OP_RECURRENCE, accepts, build_recurrence, .read_often = 2},
    {0},
};
