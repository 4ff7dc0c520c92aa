// Linear layers on the tensor cores of any GPU, with the bias and any elementwise epilogue.
//
// Floor for a few rows: one launch (0.8 us) and one trip to L2 for the activations, as the weights
// load while the kernel before is still running. So small problems take small tiles, to fill the
// GPU, and split the depth among the warps of a block.
#include "cuda/product.h"

typedef struct {
  int rows, columns, depth_bytes;
  int row_warps, column_warps, depth_warps;
} Tile;

static const Tile half_tiles[] = {{128, 128, 128, 2, 4, 1},
                                  {64, 64, 256, 2, 2, 2},
                                  {32, 32, 512, 1, 1, 8},
                                  {16, 32, 512, 1, 1, 8}};
// Float32 holds three sets of accumulators.
static const Tile float_tiles[] = {{128, 64, 128, 4, 2, 1},
                                   {64, 64, 256, 2, 2, 2},
                                   {32, 32, 512, 1, 1, 8},
                                   {16, 32, 512, 1, 1, 8}};

enum { MOST_STAGES = 3, ROW_PADDING = 16 };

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
  Product p = product_of(k->g, k->node);
  define_linear(k, 4);
  for (int i = 0; i < COUNT_OF(half_tiles); i++)
    add_variant(k, k->node->dtype == F32 ? &float_tiles[i] : &half_tiles[i], p.rows, p.columns,
                i == COUNT_OF(half_tiles) - 1);
}

const KernelOp linear_kernels[] = {
    {OP_LINEAR, linear_is_aligned, build_linear, .in_memory = 3, .read_often = 4,
     .has_epilogue = true},
    {OP_INTEGER_LINEAR, linear_is_aligned, build_linear, .in_memory = 3, .has_epilogue = true},
    {0},
};
