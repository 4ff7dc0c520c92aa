// Convolutions as matrix products on tensor cores.
//
// Floor for one small image: a launch (0.8 us) and a trip to L2 for the input and one for a
// residual, as the weights load while the kernel before still runs; about 2 us. For many images it
// is the larger of the arithmetic and the bytes.
#include <string.h>

#include "cuda/convolution.h"
#include "cuda/hopper.h"
#include "cuda/pairs.h"
#include "ir/fused_conv.h"

typedef struct {
  int rows, columns;
  int warps, teams;  // each team of `warps` warps takes a part of the depth
  int resident;      // this many blocks fit a multiprocessor
  // With at least `split_from` slabs the depth may be split over a cluster, in parts of at least
  // `least_slabs`. That costs 0.7 us, and a slab 0.13 us in half precision and 0.5 us in float32.
  int split_from, least_slabs;
} Tile;

// For many tiles; for about one on each multiprocessor; for few; and for so few and deep ones that
// the largest clusters leave multiprocessors idle.
typedef struct {
  Tile large, medium, small, narrow;
} Tiles;

static const Tiles hopper_half_tiles = {
    {128, 128, 8, 1, 2}, {128, 128, 8, 1, 1, 12, 3}, {64, 32, 4, 1, 2, 12, 3}};
// A warpgroup that multiplies floats idles while it splits them, so each block has two.
static const Tiles hopper_float_tiles = {.large = {128, 64, 8, 1, 2},
                                         .small = {64, 64, 4, 2, 1, 8, 2},
                                         .narrow = {64, 48, 4, 2, 1, 64, 2}};
static const Tiles other_tiles = {.large = {128, 64, 4, 1, 2}, .small = {64, 32, 4, 2, 2}};

enum { SLAB_BYTES = 128, MOST_STAGES = 9, LEAST_BROAD_USES = 256 };

static bool accepts_product(const Target *target, Graph *g, Node *node) {
  (void)target;
  return (dtype_accumulator(node->dtype) == F32 || node->op == OP_INTEGER_CONV) &&
         geometry_of(g, node).inputs % conv_channel_run(g, node) == 0;
}

static bool is_hopper(const Kernel *k) { return k->target->gpu->architecture == 90; }

static int64_t slab_count(const Kernel *k, const Geometry *c) {
  return ceil_div(c->depth * dtype_size(k->node->in[0]->dtype), SLAB_BYTES);
}

// The narrowest tile that covers a group's outputs as often as `tile` does, and suits the depth.
static Tile fitted(const Kernel *k, const Geometry *c, Tile tile) {
  static const int widths[] = {8, 16, 24, 32, 48, 64, 96, 128};
  int64_t needed = ceil_div(c->outputs, ceil_div(c->outputs, tile.columns));
  const int *width = widths;
  while (*width < needed || (!is_hopper(k) && *width % 16)) width++;
  tile.columns = *width;
  tile.teams = (int)min64(tile.teams, slab_count(k, c));
  if (slab_count(k, c) < tile.split_from) tile.split_from = 0;
  return tile;
}

static Sym *tile_count(Graph *g, const Geometry *c, Tile tile) {
  return sym_times(g, sym_ceil_div(g, c->rows, sym_int(g, tile.rows)),
                   ceil_div(c->outputs, tile.columns) * c->groups);
}

static Variant variant_of(Kernel *k, const Geometry *c, Tile tile) {
  enum { BARRIER_BYTES = 16, TILE_ALIGNMENT = 1024 };
  int stage_bytes = (tile.rows + tile.columns) * SLAB_BYTES;
  bool splits_columns = is_hopper(k) && k->node->dtype == F32 && !pair_unit(k->g, k->node);
  int low_bytes = splits_columns ? 2 * tile.columns * SLAB_BYTES : 0;
  int row_bytes = (tile.columns + 8) * (int)sizeof(float);
  int inbox_bytes =
      tile.split_from ? BARRIER_BYTES + (tile.rows + MOST_CLUSTER_BLOCKS) * row_bytes : 0;
  int room = (shared_room(k->target->gpu, tile.resident) - inbox_bytes) / tile.teams - low_bytes;
  int64_t fitting = min64(max64(room / stage_bytes, 2), MOST_STAGES);
  int stages = (int)min64(fitting, ceil_div(slab_count(k, c), tile.teams));
  int team_bytes =
      (int)align_up(max64(stages * stage_bytes + low_bytes, tile.rows * row_bytes), TILE_ALIGNMENT);
  const char *defines = arena_format(
      k->g->arena,
      "constexpr int TILE_M = %d, TILE_N = %d, WARPS = %d, TEAMS = %d, STAGES = %d, RESIDENT = %d, "
      "TEAM_BYTES = %d;\n#define SPLITS %d\n",
      tile.rows, tile.columns, tile.warps, tile.teams, stages, tile.resident, team_bytes,
      tile.split_from > 0);
  return (Variant){.name = "conv",
                   .defines = defines,
                   .grid = {tile_count(k->g, c, tile)},
                   .threads = 32 * tile.warps * tile.teams,
                   .shared_bytes = tile.teams * team_bytes + inbox_bytes};
}

// Has each block take a multiprocessor to itself. Blocks that start while the kernel before still
// runs would otherwise crowd onto the multiprocessors that it left idle.
static Variant alone(const Kernel *k, Variant variant) {
  variant.shared_bytes =
      (int)max64(variant.shared_bytes, shared_room(k->target->gpu, 2) + SLAB_BYTES);
  return variant;
}

// Blocks that can share a multiprocessor leave none out.
static int64_t cluster_count(const Kernel *k, Tile tile, int blocks) {
  const Gpu *gpu = k->target->gpu;
  return tile.resident > 1 ? gpu->multiprocessors / blocks : cluster_room(gpu, blocks);
}

// The variants of `tile` where `condition` holds, with the largest cluster that fits first.
static void add_tile(Kernel *k, const Geometry *c, Tile tile, Sym *condition) {
  Graph *g = k->g;
  Variant variant = variant_of(k, c, tile);
  if (tile.resident == 1) variant = alone(k, variant);
  int blocks =
      tile.split_from ? (int)min64(MOST_CLUSTER_BLOCKS, slab_count(k, c) / tile.least_slabs) : 1;
  for (; blocks > 1; blocks--) {
    Variant split = variant;
    Sym *fits = sym_less(g, variant.grid[0], sym_int(g, cluster_count(k, tile, blocks) + 1));
    split.condition = sym_mul(g, condition, fits);
    split.grid[1] = sym_int(g, blocks);
    split.cluster[0] = split.cluster[2] = 1, split.cluster[1] = blocks;
    kernel_variant(k, split);
  }
  variant.condition = condition;
  kernel_variant(k, variant);
}

static void add_tiles(Kernel *k, const Geometry *c, const Tiles *tiles) {
  Graph *g = k->g;
  int multiprocessors = k->target->gpu->multiprocessors;
  Tile large = fitted(k, c, tiles->large);
  Sym *count = tile_count(g, c, large);
  Variant variant = variant_of(k, c, large), single = alone(k, variant);
  variant.most_shared_bytes = single.shared_bytes;
  variant.condition = sym_less(g, sym_int(g, multiprocessors), count);
  kernel_variant(k, variant);
  if (!tiles->medium.rows) {
    single.condition = sym_less(g, sym_int(g, multiprocessors / 2), count);
    kernel_variant(k, single);
  } else if (slab_count(k, c) >= tiles->medium.split_from) {
    add_tile(k, c, fitted(k, c, tiles->medium),
             sym_less(g, sym_int(g, multiprocessors / 4), count));
  }
  if (tiles->narrow.rows && slab_count(k, c) >= tiles->narrow.split_from) {
    Tile narrow = fitted(k, c, tiles->narrow);
    Sym *clusters = sym_int(g, cluster_count(k, narrow, MOST_CLUSTER_BLOCKS) + 1);
    add_tile(k, c, narrow, sym_less(g, tile_count(g, c, narrow), clusters));
  }
  add_tile(k, c, fitted(k, c, tiles->small), sym_int(g, 1));
}

// A step's first two arguments name the weights of the next product, which it brings into L2.
static void chain_weights(Kernel *k) {
  enum { MOST_BYTES = 12 << 20, UNIT_BYTES = 16, MOST_STEPS_BETWEEN = 6 };
  Graph *g = k->g;
  Operand *before = NULL;
  const Schedule *schedule = k->s->schedule;
  for (int i = (int)max64(0, schedule->steps.count - 2 - MOST_STEPS_BETWEEN);
       i < schedule->steps.count - 1; i++)
    if (!strcmp(schedule->steps.items[i]->name, "conv"))
      before = schedule->steps.items[i]->operands.items;
  if (before && kernel_is_constant(k, k->node->in[1])) {
    before[0] = address_of(k->s, k->node->in[1]);
    int64_t bytes = guard_value(g, node_bytes(g, k->node->in[1]));
    before[1] = number_operand(sym_int(g, min64(bytes, MOST_BYTES) / UNIT_BYTES * UNIT_BYTES));
  }
  // No other argument comes to share the place of one without a value.
  for (int i = 0; i < 2; i++) add_operand(k->s, k->step, (Operand){0});
  kernel_define(k, "NEXT_WEIGHTS", "((const char *)a.words[0])");
  kernel_define(k, "NEXT_BYTES", "((u32)a.words[1])");
}

static void build_product(Kernel *k) {
  Graph *g = k->g;
  Geometry c = geometry_of(g, k->node);
  DType dtype = k->node->dtype;
  chain_weights(k);
  int lanes = kernel_lanes(k, sym_int(g, c.outputs), dtype == F32 ? 4 : 8);
  define_convolution(k, &c, lanes);
  kernel_define(k, "HAS_ZEROS", "%d", k->node->count > 3);
  if (k->node->count > 3)
    kernel_reader(k, "read_zeros", k->node->in[3], k->node->in[3]->shape, lanes);
  kernel_reader(k, "read_filler", dtype == I32 ? k->node->in[2] : ir_int(g, U8, 0),
                SHAPE(sym_int(g, 1)), 1);
  kernel_input(k, "INPUT", k->node->in[0]);
  kernel_define(k, "HOPPER", "%d", is_hopper(k));
  // Until the next convolution fills them in, the places that `chain_weights` has held.
  for (int i = 0; i < 2; i++) k->step->operands.items[i] = number_operand(sym_int(g, 0));
  // The broad kernel would wait for its inputs, unless it multiplies each by many weights.
  Sym *is_broad = suits_broad_conv(k->target, g, k->node);
  if (c.depth / c.inputs * c.outputs >= LEAST_BROAD_USES && !sym_is(is_broad, 0))
    add_broad_variant(k, &c, is_broad);
  const Tiles *hopper_tiles = dtype == F32 ? &hopper_float_tiles : &hopper_half_tiles;
  add_tiles(k, &c, is_hopper(k) ? hopper_tiles : &other_tiles);
}

const KernelOp conv_kernels[] = {
    {OP_CONV, accepts_product, build_product, .in_memory = 3, .has_epilogue = true,
     .takes_pairs = true},
    {OP_INTEGER_CONV, accepts_product, build_product, .in_memory = 3, .has_epilogue = true},
    {0},
};
