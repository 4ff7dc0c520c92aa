// Linear layers on tensor cores, with the bias and any elementwise epilogue.
//
// Floor for a few rows: one launch (0.8 us) and one trip to L2 for the activations, as the weights
// load while the kernel before is still running. So small problems take small tiles, to fill the
// GPU, and split the depth among the warps of a block.
#include "cuda/kernel.h"

typedef struct {
  int rows, columns, depth_bytes;
  int row_warps, column_warps, depth_warps;
} Tile;

static const Tile half_tiles[] = {{128, 128, 128, 2, 4, 1},
                                  {64, 64, 256, 2, 2, 2},
                                  {32, 32, 512, 1, 1, 8},
                                  {16, 32, 512, 1, 1, 8}};
// Float32 holds two sets of accumulators.
static const Tile float_tiles[] = {{128, 64, 128, 4, 2, 1},
                                   {64, 64, 256, 2, 2, 2},
                                   {32, 32, 512, 1, 1, 8},
                                   {16, 32, 512, 1, 1, 8}};

enum { MOST_STAGES = 3, ROW_PADDING = 16 };

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target;
  return dtype_accumulator(node->dtype) == F32 &&
         sym_exact_div(g, ir_dim(g, node->in[1], 1), sym_int(g, 16 / dtype_size(node->dtype)));
}

static void add_variant(Kernel *k, const Tile *tile, Sym *m, Sym *n, bool is_last) {
  Graph *g = k->g;
  const Gpu *gpu = k->target->gpu;
  int stage_bytes = (tile->rows + tile->columns) * (tile->depth_bytes + ROW_PADDING);
  int stages = (int)min64(MOST_STAGES, gpu->shared_bytes / stage_bytes);
  Sym *blocks = sym_mul(g, sym_ceil_div(g, m, sym_int(g, tile->rows)),
                        sym_ceil_div(g, n, sym_int(g, tile->columns)));
  const char *defines = arena_format(g->arena,
                                     "constexpr int TILE_M = %d, TILE_N = %d, TILE_K_BYTES = %d, "
                                     "WARPS_M = %d, WARPS_N = %d, WARPS_K = %d, STAGES = %d;\n",
                                     tile->rows, tile->columns, tile->depth_bytes, tile->row_warps,
                                     tile->column_warps, tile->depth_warps, stages);
  // The largest tile that gives two in three multiprocessors a block.
  Sym *fills = is_last ? NULL : sym_less(g, sym_int(g, gpu->multiprocessors * 2 / 3), blocks);
  kernel_variant(k, (Variant){fills,
                              "linear",
                              defines,
                              {blocks},
                              32 * tile->row_warps * tile->column_warps * tile->depth_warps,
                              stages * stage_bytes});
}

static void build_linear(Kernel *k) {
  Graph *g = k->g;
  Node *node = k->node, *weight = node->in[1];
  Sym *m = shape_product(g, &node->shape, 0, ir_rank(node) - 1), *n = ir_dim(g, weight, 0);
  Node *bias = node->count > 2 ? node->in[2] : ir_full(g, node->dtype, SHAPE(n), 0);
  int lanes = kernel_lanes(k, n, 4);
  kernel_type(k, "T", node->dtype);
  kernel_size(k, "M", m);
  kernel_size(k, "N", n);
  kernel_size(k, "K", ir_dim(g, weight, 1));
  kernel_define(k, "LANES", "%d", lanes);
  kernel_define(k, "EXACT", "%d",
                node->dtype == F32 && k->target->options->precision == PRECISION_EXACT);
  kernel_define(k, "CONSTANT_WEIGHTS", "%d",
                kernel_is_constant(k, weight) && (node->count < 3 || kernel_is_constant(k, bias)));
  kernel_input(k, "INPUT", node->in[0]);
  kernel_input(k, "WEIGHT", weight);
  kernel_reader(k, "read_bias", bias, SHAPE(n), lanes);
  kernel_writer(k, "write", SHAPE(m, n), lanes);
  for (int i = 0; i < COUNT_OF(half_tiles); i++)
    add_variant(k, node->dtype == F32 ? &float_tiles[i] : &half_tiles[i], m, n,
                i == COUNT_OF(half_tiles) - 1);
}

const KernelOp linear_kernels[] = {
    {OP_LINEAR, accepts, build_linear, .in_memory = 3, .read_often = 4, .has_epilogue = true},
    {0},
};
