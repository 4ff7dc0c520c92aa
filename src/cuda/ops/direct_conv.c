// Convolutions whose groups have too few inputs for tensor cores.
//
// Floor: one pass over the input and the result.
#include <inttypes.h>

#include "cuda/convolution.h"

enum { THREADS = 128, MOST_LANES = 4, MOST_SLAB_THREADS = 8, MOST_RUN = 4, MOST_SPAN = 20 };

static bool accepts(const Target *target, Graph *g, Node *node) {
  int64_t bytes = geometry_of(g, node).depth * MOST_SLAB_THREADS * MOST_LANES * 4;
  return dtype_accumulator(node->dtype) == F32 && bytes <= target->gpu->shared_bytes;
}

static void build_direct(Kernel *k) {
  Graph *g = k->g;
  Geometry c = geometry_of(g, k->node);
  int64_t channels = c.groups * c.outputs;
  int lanes = kernel_lanes(k, sym_int(g, c.inputs == 1 && c.outputs == 1 ? channels : c.outputs),
                           MOST_LANES);
  int64_t slabs = ceil_div(channels / lanes, MOST_SLAB_THREADS);
  int slab_threads = (int)ceil_div(channels / lanes, slabs), runs = THREADS / slab_threads;
  bool overlaps = (MOST_RUN - 1) * c.stride[2] + (c.taps[2] - 1) * c.dilation[2] < MOST_SPAN;
  int run = overlaps ? MOST_RUN : 1;
  define_convolution(k, &c, lanes);
  kernel_input(k, "INPUT", k->node->in[0]);
  kernel_size(k, "BATCH", ir_dim(g, k->node, 0));
  kernel_define(k, "RUN", "%d", run);
  kernel_define(k, "TAPS_AT_ONCE", "%" PRId64, overlaps ? c.taps[2] : 1);
  kernel_define(k, "SLAB_THREADS", "%d", slab_threads);
  kernel_define(k, "THREADS", "%d", slab_threads * runs);
  Sym *all_runs = sym_mul(g, c.lines, sym_ceil_div(g, c.out[2], sym_int(g, run)));
  kernel_variant(
      k, (Variant){.name = "conv_direct",
                   .grid = {sym_times(g, sym_ceil_div(g, all_runs, sym_int(g, runs)), slabs)},
                   .threads = slab_threads * runs,
                   .shared_bytes = (int)c.depth * slab_threads * lanes * 4});
}

const KernelOp direct_conv_kernels[] = {
    {OP_CONV, accepts, build_direct, .in_memory = 3, .has_epilogue = true},
    {0},
};
