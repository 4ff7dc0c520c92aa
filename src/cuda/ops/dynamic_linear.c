// A linear layer behind a dynamic quantizer. For few rows one kernel does both, each block
// quantizing the rows that it needs. For many, that work would be repeated too often: the bytes are
// stored, and the usual kernel takes them. Each run launches only the steps that suit it.
//
// Floor: a launch and one trip to L2, 1.5 us on an H100, as the weights load while the kernel
// before still runs; then 85 kB/us of floats into each multiprocessor.
#include <math.h>

#include "cuda/fusion.h"
#include "cuda/product.h"

// As in the kernel.
enum { STEP = 64, ROW_PADDING = 16, MOST_WARPS = 16, STATIC_BYTES = 2048 };
// What a thread can hold of the input, in groups of four, and of the result.
enum { MOST_OWN_INPUTS = 12, MOST_OWN_RESULTS = 16 };

typedef struct {
  int rows, columns, depth_warps;
  int threads, shared_bytes;
} Tile;

extern const KernelOp dynamic_linear_kernels[];

static bool accepts(const Target *target, Graph *g, Node *node) {
  return quantizes_dynamically(node->in[0]) && shape_is_static(&node->in[1]->shape) &&
         linear_is_aligned(target, g, node);
}

static bool make_tile(Tile *tile, const Gpu *gpu, int64_t depth, int rows, int columns) {
  int64_t steps = ceil_div(depth, STEP);
  int column_warps = columns / 16, depth_warps = (int)min64(steps, 12 / column_warps);
  if (column_warps > 6) depth_warps = column_warps * 2 <= MOST_WARPS && steps > 1 ? 2 : 1;
  int64_t bytes = (rows + columns) * (steps * STEP + ROW_PADDING) +
                  (int64_t)depth_warps * rows * (columns + 4) * 4;
  *tile = (Tile){rows, columns, depth_warps, 32 * column_warps * depth_warps, (int)bytes};
  return bytes + STATIC_BYTES <= gpu->shared_bytes &&
         rows * depth <= (int64_t)4 * MOST_OWN_INPUTS * tile->threads &&
         rows * columns <= MOST_OWN_RESULTS * tile->threads;
}

static Sym *block_count(Graph *g, const Product *p, const Tile *tile, Sym *rows) {
  return sym_times(g, sym_ceil_div(g, rows, sym_int(g, tile->rows)),
                   ceil_div(p->columns->value, tile->columns));
}

// The quickest tile with which `rows` rows take one wave of blocks; without rows if there is none.
static Tile choose_tile(Kernel *k, const Product *p, int64_t rows) {
  const Gpu *gpu = k->target->gpu;
  Tile best = {0}, tile;
  double least = INFINITY, depth = (double)p->depth->value;
  for (int height = 8; height <= 32; height *= 2)
    for (int width = 16; width <= 16 * MOST_WARPS; width += 16) {
      // In nanoseconds: reading and quantizing, weights that came late, and the epilogue.
      double time = 0.08 * height * depth + 0.008 * width * depth + 0.15 * height * width;
      if (time < least && make_tile(&tile, gpu, p->depth->value, height, width) &&
          block_count(k->g, p, &tile, sym_int(k->g, rows))->value <= gpu->multiprocessors)
        best = tile, least = time;
    }
  return best;
}

// The most rows that take one wave.
static int64_t capacity(Kernel *k, const Product *p, const Tile *tile) {
  return k->target->gpu->multiprocessors / ceil_div(p->columns->value, tile->columns) * tile->rows;
}

static void add_variant(Kernel *k, const Product *p, const Tile *tile, Sym *condition) {
  const char *defines =
      arena_format(k->g->arena, "constexpr int TILE_M = %d, TILE_N = %d, WARPS_K = %d;\n",
                   tile->rows, tile->columns, tile->depth_warps);
  // Blocks that start early would otherwise crowd onto the multiprocessors that are idle.
  int shared_bytes =
      (int)max64(tile->shared_bytes, k->target->gpu->shared_bytes / 3 + STATIC_BYTES);
  kernel_variant(k, (Variant){condition,
                              "dynamic_linear",
                              defines,
                              {block_count(k->g, p, tile, p->rows)},
                              tile->threads,
                              shared_bytes});
}

static void define_layer(Kernel *k, const Product *p) {
  Graph *g = k->g;
  Node *quantizer = k->node->in[0];
  int lanes = define_product(k, 4);
  kernel_input(k, "WEIGHT", k->node->in[1]);
  kernel_reader(k, "read_input", quantizer->in[0], SHAPE(p->rows, p->depth), 4);
  kernel_reader(k, "read_scale", quantizer->in[1], SHAPE(sym_int(g, 1)), 1);
  kernel_reader(k, "read_zero", quantizer->in[2], SHAPE(sym_int(g, 1)), 1);
  // Weights with zero points need the sums of the quantized rows.
  k->provided = ir_reduce(g, OP_ADD, ir_cast(g, quantizer, I32), axis_bit(ir_rank(quantizer) - 1));
  text_add(&k->source, "__forceinline__ i32 provided(Index row);\n");
  kernel_early_writer(k, "write", SHAPE(p->rows, p->columns), lanes);
  kernel_define(k, "SUMS_ROWS", "%d", k->asks_for_provided);
}

static int users_of(const Kernel *k, const Node *node) { return AT(k->s->placements, node).users; }

static void run_only_if(Kernel *k, const Node *stored, Sym *condition) {
  const Fusion *fusion = fusion_of(k->s, stored);
  for (int i = fusion->first_step; i < fusion->end_step; i++)
    k->s->schedule->steps.items[i]->condition = condition;
}

// What only this layer needs is stored only where the layer is not one kernel.
static void spare_steps(Kernel *k, Sym *are_many) {
  const Node *quantizer = k->node->in[0], *sums = k->provided;
  bool owns_sums = k->asks_for_provided && users_of(k, sums) == 1 && users_of(k, sums->in[0]) == 1;
  if (owns_sums) run_only_if(k, sums, are_many);
  if (users_of(k, quantizer) == 1 + owns_sums) run_only_if(k, quantizer, are_many);
}

static void build_apart(Kernel *k) {
  next_kernel_op(k->target, k->g, k->node, dynamic_linear_kernels)->build(k);
}

static void build_layer(Kernel *k) {
  static const int counts[] = {32, 128, 256, 512};  // each costs a kernel to compile
  Graph *g = k->g;
  Product p = product_of(g, k->node);
  Tile tiles[COUNT_OF(counts)];
  int count = 0;
  int64_t most_rows = 0;
  for (int i = 0; i < COUNT_OF(counts); i++)
    if (counts[i] > most_rows && (tiles[count] = choose_tile(k, &p, counts[i])).rows)
      most_rows = capacity(k, &p, &tiles[count++]);
  Sym *are_many = sym_less(g, sym_int(g, most_rows), p.rows);
  if (sym_is(are_many, 1) || !kernel_is_constant(k, k->node->in[1])) {
    build_apart(k);
    return;
  }
  if (!sym_is(are_many, 0)) {
    build_apart(k);
    k->step->condition = are_many;
    kernel_next_step(k);
  }
  k->step->condition = sym_sub(g, sym_int(g, 1), are_many);
  define_layer(k, &p);
  spare_steps(k, are_many);
  for (int i = 0; i < count; i++)
    add_variant(
        k, &p, &tiles[i],
        i + 1 < count ? sym_less(g, p.rows, sym_int(g, capacity(k, &p, &tiles[i]) + 1)) : NULL);
}

const KernelOp dynamic_linear_kernels[] = {
    {OP_INTEGER_LINEAR, accepts, build_layer, .in_memory = 3, .has_epilogue = true},
    {0},
};
