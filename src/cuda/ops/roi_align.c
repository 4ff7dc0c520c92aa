// RoiAlign in one kernel, which takes as many samples as each region asks for.
//
// Floor: each pixel of each region once from L2.
#include "cuda/kernel.h"

enum { THREADS = 128 };

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target, (void)g;
  return dtype_accumulator(node->dtype) == F32 && dtype_accumulator(node->in[1]->dtype) == F32;
}

static void build_roi_align(Kernel *k) {
  Graph *g = k->g;
  Node *node = k->node, *x = node->in[0];
  int lanes = kernel_lanes(k, ir_dim(g, x, 3), 4);
  kernel_size(k, "HEIGHT", ir_dim(g, x, 1));
  kernel_size(k, "WIDTH", ir_dim(g, x, 2));
  kernel_size(k, "GROUPS", sym_div(g, ir_dim(g, x, 3), sym_int(g, lanes)));
  static const char *const sizes[] = {"REGIONS", "DOWN", "ACROSS"};
  for (int i = 0; i < COUNT_OF(sizes); i++) kernel_size(k, sizes[i], ir_dim(g, node, i));
  kernel_float(k, "SCALE", node->attrs.roi_align.scale);
  kernel_input(k, "INPUT", x);
  kernel_reader(k, "read_region", node->in[1], node->in[1]->shape, 4);
  kernel_reader(k, "read_image", node->in[2], node->in[2]->shape, 1);
  kernel_writer(k, "write", SHAPE(ir_size(g, node)), lanes);
  const char *defines = arena_format(
      g->arena,
      "constexpr u32 THREADS = %d, LANES = %d, MOST_SAMPLES = %d, AVERAGES = %d, HALF_PIXEL = %d, "
      "RATIO = %d;\n",
      THREADS, lanes, MAX_BIN_SAMPLES, (int)node->attrs.roi_align.averages,
      (int)node->attrs.roi_align.half_pixel, (int)node->attrs.roi_align.ratio);
  Sym *blocks = sym_ceil_div(g, ir_size(g, node), sym_int(g, (int64_t)THREADS * lanes));
  kernel_variant(k, (Variant){NULL, "roi_align", defines, {blocks}, THREADS});
}

const KernelOp roi_align_kernels[] = {
    {OP_ROI_ALIGN, accepts, build_roi_align, .in_memory = 1, .has_epilogue = true},
    {0},
};
