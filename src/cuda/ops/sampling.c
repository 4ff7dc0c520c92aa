// Images sampled between their pixels: at given points, and over regions, with as many samples as
// each asks for. Channels lie last, so that neighbouring threads read neighbouring ones.
//
// Floor: each pixel of a point or region once from L2.
#include "cuda/kernel.h"

enum { THREADS = 128, FEW_CHANNELS = 8 };

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target, (void)g;
  return dtype_accumulator(node->dtype) == F32 && dtype_accumulator(node->in[1]->dtype) == F32;
}

// A launch that fills the GPU gains more from L1 than from overlapping its neighbours.
static void add_variants(Kernel *k, Variant variant) {
  Variant large = variant;
  large.condition =
      sym_less(k->g, sym_int(k->g, 16 * (int64_t)k->target->gpu->multiprocessors), variant.grid[0]);
  large.needs_cache = true;
  kernel_variant(k, large);
  kernel_variant(k, variant);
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
  add_variants(k, (Variant){NULL, "roi_align", defines, {blocks}, THREADS});
}

// Few channels are read where they lie, all by one thread.
static bool accepts_few(const Target *target, Graph *g, Node *node) {
  return accepts(target, g, node) && sym_is_constant(ir_dim(g, node, 3)) &&
         ir_dim(g, node, 3)->value < FEW_CHANNELS;
}

static void build_bilinear(Kernel *k) {
  Graph *g = k->g;
  Node *node = k->node, *x = node->in[0];
  Sym *channels = ir_dim(g, x, 3), *points = shape_product(g, &node->shape, 0, 3);
  int lanes = kernel_lanes(k, channels, 4);
  Sym *groups = sym_div(g, channels, sym_int(g, lanes));
  int own = accepts_few(k->target, g, node) ? (int)groups->value : 1;
  kernel_size(k, "IMAGES", ir_dim(g, x, 0));
  kernel_size(k, "HEIGHT", ir_dim(g, x, 1));
  kernel_size(k, "WIDTH", ir_dim(g, x, 2));
  kernel_size(k, "GROUPS", groups);
  kernel_size(k, "POINTS", shape_product(g, &node->shape, 1, 3));
  kernel_reader(k, "read", x, x->shape, lanes);
  kernel_reader(k, "read_row", node->in[1], SHAPE(points), 1);
  kernel_reader(k, "read_column", node->in[2], SHAPE(points), 1);
  kernel_writer(k, "write", SHAPE(points, channels), lanes);
  const char *defines =
      arena_format(g->arena, "constexpr int THREADS = %d, LANES = %d, OWN = %d, ZEROS = %d;\n",
                   THREADS, lanes, own, (int)node->attrs.bilinear.zeros);
  Sym *blocks = sym_ceil_div(g, sym_mul(g, points, groups), sym_int(g, (int64_t)THREADS * own));
  add_variants(k, (Variant){NULL, "bilinear", defines, {blocks}, THREADS});
}

const KernelOp sampling_kernels[] = {
    {OP_BILINEAR, accepts_few, build_bilinear, .read_often = 1, .has_epilogue = true},
    {OP_BILINEAR, accepts, build_bilinear, .in_memory = 1, .has_epilogue = true},
    {OP_ROI_ALIGN, accepts, build_roi_align, .in_memory = 1, .has_epilogue = true},
    {0},
};
