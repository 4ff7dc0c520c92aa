// Convolutions: as matrix products on tensor cores, or directly where a group has few inputs. The
// weight's shape is compiled in, and the input's is an argument.
//
// Floor for one small image: a launch (0.8 us) and a trip to L2 for the input and one for a
// residual, as the weights load while the kernel before still runs; about 2 us. For many images it
// is the larger of the arithmetic and the bytes. Direct convolution is bound by its bytes.
#include <inttypes.h>
#include <string.h>

#include "cuda/product.h"
#include "ir/fused_conv.h"

// A convolution with three spatial axes; those that the node lacks come first, and are 1 long.
typedef struct {
  int64_t groups, inputs, outputs;  // the channels of one group
  int64_t taps[MAX_CONV_AXES], stride[MAX_CONV_AXES], dilation[MAX_CONV_AXES];
  Sym *in[MAX_CONV_AXES], *out[MAX_CONV_AXES], *before[MAX_CONV_AXES];
  Sym *rows;      // output positions
  int64_t depth;  // the weights of one filter
} Geometry;

static Geometry geometry_of(Graph *g, const Node *node) {
  Node *weight = node->in[1];
  int axes = ir_rank(node) - 2;
  Geometry c = {.groups = node->attrs.conv.groups,
                .rows = shape_product(g, &node->shape, 0, axes + 1)};
  c.depth = c.inputs = guard_value(g, ir_dim(g, weight, -1));
  c.outputs = guard_value(g, ir_dim(g, weight, 0)) / c.groups;
  for (int i = 0; i < MAX_CONV_AXES; i++) {
    int own = i - (MAX_CONV_AXES - axes);
    c.depth *= c.taps[i] = own < 0 ? 1 : guard_value(g, ir_dim(g, weight, own + 1));
    c.stride[i] = own < 0 ? 1 : node->attrs.conv.stride[own];
    c.dilation[i] = own < 0 ? 1 : node->attrs.conv.dilation[own];
    c.in[i] = own < 0 ? sym_int(g, 1) : ir_dim(g, node->in[0], own + 1);
    c.out[i] = own < 0 ? sym_int(g, 1) : ir_dim(g, node, own + 1);
    c.before[i] = own < 0 ? sym_int(g, 0) : node->attrs.conv.before[own];
  }
  return c;
}

// Whether a window may reach outside the input along an axis.
static bool is_padded(Graph *g, const Geometry *c, int axis) {
  Sym *last = sym_plus(g, sym_times(g, sym_plus(g, c->out[axis], -1), c->stride[axis]),
                       (c->taps[axis] - 1) * c->dilation[axis]);
  return !sym_is(c->before[axis], 0) || !sym_is(sym_less(g, last, c->in[axis]), 1);
}

static void define_axis(Kernel *k, const Geometry *c, int axis) {
  Arena *arena = k->g->arena;
  char name = "ZYX"[axis];
  kernel_size(k, arena_format(arena, "IN_%c", name), c->in[axis]);
  kernel_size(k, arena_format(arena, "OUT_%c", name), c->out[axis]);
  kernel_size(k, arena_format(arena, "BEFORE_%c", name), c->before[axis]);
  kernel_size(k, arena_format(arena, "TAPS_%c", name), sym_int(k->g, c->taps[axis]));
  kernel_size(k, arena_format(arena, "STRIDE_%c", name), sym_int(k->g, c->stride[axis]));
  kernel_size(k, arena_format(arena, "DILATION_%c", name), sym_int(k->g, c->dilation[axis]));
  kernel_define(k, arena_format(arena, "PADDED_%c", name), "%d", is_padded(k->g, c, axis));
}

// What the epilogue reads, as far as `budget` nodes show.
typedef struct {
  int budget;
  Text prefetches;  // of element `i` of each weight that has one for a channel
  bool has_residual;
} Epilogue;

static void survey(Kernel *k, Node *node, Epilogue *epilogue) {
  if (node == k->node || epilogue->budget-- <= 0) return;
  if (node->op == OP_CONST && sym_same(ir_size(k->g, node), ir_dim(k->g, k->node, -1))) {
    text_add(&epilogue->prefetches, "prefetch((const %s *)%s + (i)), ", cuda_type(node->dtype),
             kernel_word(k, address_of(k->s, node)));
  } else if (node != k->root && is_stored(k->s, node)) {
    epilogue->has_residual = true;
  } else {
    for (int i = 0; i < node->count; i++) survey(k, node->in[i], epilogue);
  }
}

static void define_convolution(Kernel *k, const Geometry *c, int lanes) {
  Graph *g = k->g;
  Node *node = k->node;
  Sym *channels = sym_int(g, c->groups * c->outputs);
  kernel_type(k, "T", node->in[0]->dtype);
  kernel_type(k, "W", node->in[1]->dtype);
  kernel_size(k, "GROUPS", sym_int(g, c->groups));
  kernel_size(k, "INPUTS", sym_int(g, c->inputs));
  kernel_size(k, "OUTPUTS", sym_int(g, c->outputs));
  for (int axis = 0; axis < MAX_CONV_AXES; axis++) define_axis(k, c, axis);
  kernel_define(k, "LANES", "%d", lanes);
  kernel_define(k, "CONSTANT_WEIGHTS", "%d", kernel_is_constant(k, node->in[1]));
  kernel_input(k, "INPUT", node->in[0]);
  kernel_input(k, "WEIGHT", node->in[1]);
  kernel_writer(k, "write", SHAPE(c->rows, channels), lanes);
  Epilogue epilogue = {.budget = 32, .prefetches = {.arena = g->arena}};
  survey(k, k->root, &epilogue);
  kernel_define(k, "PREFETCH_BIASES(i)", "(%svoid())", text_chars(&epilogue.prefetches));
  // Rows go through the epilogue together to overlap their loads, at the price of longer code.
  kernel_define(k, "MOST_BATCH", "%d", epilogue.has_residual ? 8 : 2);
}

// ---- On tensor cores

typedef struct {
  int rows, columns;
  int warps, teams;  // each team of `warps` warps takes a part of the depth
  int resident;      // this many blocks fit a multiprocessor
  // With at least `split_from` slabs the depth may be split over a cluster, in parts of at least
  // `least_slabs`. That costs 0.7 us, and a slab 0.13 us in half precision and 0.5 us in float32.
  int split_from, least_slabs;
} Tile;

// For many tiles; for about one on each multiprocessor; and for few.
typedef struct {
  Tile large, medium, small;
} Tiles;

static const Tiles hopper_half_tiles = {
    {128, 128, 8, 1, 2}, {128, 128, 8, 1, 1, 12, 3}, {64, 32, 4, 1, 2, 12, 3}};
// A warpgroup that multiplies floats idles while it splits them, so each block has two.
static const Tiles hopper_float_tiles = {.large = {128, 64, 8, 1, 2},
                                         .small = {64, 64, 4, 2, 1, 8, 2}};
// In place of two large ones it splits each input once, which pays where the depth outweighs an
// epilogue that no other block hides.
static const Tile wide_exact_tile = {128, 128, 8, 1, 1};
static const Tiles other_tiles = {.large = {128, 64, 4, 1, 2}, .small = {64, 32, 4, 2, 2}};

enum { SLAB_BYTES = 128, MOST_STAGES = 9, MOST_SPLIT = 8 };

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

static int room_of(const Kernel *k, int resident) {
  enum { RESERVED_BYTES = 1024 };
  return (k->target->gpu->shared_bytes + RESERVED_BYTES) / resident - RESERVED_BYTES;
}

static Variant variant_of(Kernel *k, const Geometry *c, Tile tile) {
  enum { BARRIER_BYTES = 16, TILE_ALIGNMENT = 1024 };
  int stage_bytes = (tile.rows + tile.columns) * SLAB_BYTES;
  int low_bytes = is_hopper(k) && k->node->dtype == F32 ? 2 * tile.columns * SLAB_BYTES : 0;
  int row_bytes = (tile.columns + 8) * (int)sizeof(float);
  int inbox_bytes = tile.split_from ? BARRIER_BYTES + (tile.rows + MOST_SPLIT) * row_bytes : 0;
  int room = (room_of(k, tile.resident) - inbox_bytes) / tile.teams - low_bytes;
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
  variant.shared_bytes = (int)max64(variant.shared_bytes, room_of(k, 2) + SLAB_BYTES);
  return variant;
}

// How many clusters of `blocks` blocks run at once. A cluster lies within one group of 16 or 18
// multiprocessors, which leaves some out where a block has one to itself.
static int64_t cluster_count(const Kernel *k, Tile tile, int blocks) {
  static const int of_132[MOST_SPLIT + 1] = {0, 132, 66, 39, 30, 22, 17, 15, 15};
  int multiprocessors = k->target->gpu->multiprocessors;
  return tile.resident > 1 ? multiprocessors / blocks : of_132[blocks] * multiprocessors / 132;
}

// The variants of `tile` where `condition` holds, with the largest cluster that fits first.
static void add_tile(Kernel *k, const Geometry *c, Tile tile, Sym *condition) {
  Graph *g = k->g;
  Variant variant = variant_of(k, c, tile);
  if (tile.resident == 1) variant = alone(k, variant);
  int blocks = tile.split_from ? (int)min64(MOST_SPLIT, slab_count(k, c) / tile.least_slabs) : 1;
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

static bool takes_wide_tile(const Kernel *k, const Geometry *c) {
  enum { LEAST_SLABS = 16 };
  return is_hopper(k) && product_is_exact(k->target, k->node) &&
         c->outputs % wide_exact_tile.columns == 0 && slab_count(k, c) >= LEAST_SLABS;
}

static void add_tiles(Kernel *k, const Geometry *c, const Tiles *tiles) {
  Graph *g = k->g;
  int multiprocessors = k->target->gpu->multiprocessors;
  Tile large = fitted(k, c, tiles->large);
  Sym *count = tile_count(g, c, large);
  Variant variant = variant_of(k, c, large), single = alone(k, variant);
  variant.most_shared_bytes = single.shared_bytes;
  if (takes_wide_tile(k, c)) variant = variant_of(k, c, wide_exact_tile);
  variant.condition = sym_less(g, sym_int(g, multiprocessors), count);
  kernel_variant(k, variant);
  if (!tiles->medium.rows) {
    single.condition = sym_less(g, sym_int(g, multiprocessors / 2), count);
    kernel_variant(k, single);
  } else if (slab_count(k, c) >= tiles->medium.split_from) {
    add_tile(k, c, fitted(k, c, tiles->medium),
             sym_less(g, sym_int(g, multiprocessors / 4), count));
  }
  add_tile(k, c, fitted(k, c, tiles->small), sym_int(g, 1));
}

// A step's first two arguments name the weights of the next product, which it brings into L2.
static void chain_weights(Kernel *k) {
  enum { MOST_BYTES = 12 << 20, MOST_STEPS_BETWEEN = 6 };
  Graph *g = k->g;
  Operand *before = NULL;
  const Schedule *schedule = k->s->schedule;
  for (int i = (int)max64(0, schedule->steps.count - 2 - MOST_STEPS_BETWEEN);
       i < schedule->steps.count - 1; i++)
    if (!strcmp(schedule->steps.items[i]->name, "conv"))
      before = schedule->steps.items[i]->operands.items;
  if (before && kernel_is_constant(k, k->node->in[1])) {
    before[0] = address_of(k->s, k->node->in[1]);
    before[1] = number_operand(sym_min(g, node_bytes(g, k->node->in[1]), sym_int(g, MOST_BYTES)));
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
  bool is_pointwise = c.depth == c.inputs;
  for (int i = 0; i < MAX_CONV_AXES; i++)
    is_pointwise &= c.stride[i] == 1 && !is_padded(g, &c, i) && sym_same(c.in[i], c.out[i]);
  chain_weights(k);
  define_convolution(k, &c, kernel_lanes(k, sym_int(g, c.outputs), dtype == F32 ? 4 : 8));
  kernel_reader(k, "read_filler", dtype == I32 ? k->node->in[2] : ir_int(g, U8, 0),
                SHAPE(sym_int(g, 1)), 1);
  kernel_size(k, "ROWS", c.rows);
  kernel_define(k, "IS_POINTWISE", "%d", is_pointwise);
  kernel_define(k, "EXACT", "%d", product_is_exact(k->target, k->node));
  kernel_define(k, "HOPPER", "%d", is_hopper(k));
  // Until the next convolution fills them in, the places that `chain_weights` has held.
  for (int i = 0; i < 2; i++) k->step->operands.items[i] = number_operand(sym_int(g, 0));
  const Tiles *hopper_tiles = dtype == F32 ? &hopper_float_tiles : &hopper_half_tiles;
  add_tiles(k, &c, is_hopper(k) ? hopper_tiles : &other_tiles);
}

// ---- Directly

enum {
  DIRECT_THREADS = 128,
  DIRECT_LANES = 4,
  MOST_SLAB_THREADS = 8,
  MOST_RUN = 4,
  MOST_SPAN = 20
};

static bool accepts_direct(const Target *target, Graph *g, Node *node) {
  int64_t bytes = geometry_of(g, node).depth * MOST_SLAB_THREADS * DIRECT_LANES * 4;
  return dtype_accumulator(node->dtype) == F32 && bytes <= target->gpu->shared_bytes;
}

static void build_direct(Kernel *k) {
  Graph *g = k->g;
  Geometry c = geometry_of(g, k->node);
  int64_t channels = c.groups * c.outputs;
  int lanes = kernel_lanes(k, sym_int(g, c.inputs == 1 && c.outputs == 1 ? channels : c.outputs),
                           DIRECT_LANES);
  int64_t slabs = ceil_div(channels / lanes, MOST_SLAB_THREADS);
  int slab_threads = (int)ceil_div(channels / lanes, slabs), runs = DIRECT_THREADS / slab_threads;
  bool overlaps = (MOST_RUN - 1) * c.stride[2] + (c.taps[2] - 1) * c.dilation[2] < MOST_SPAN;
  int run = overlaps ? MOST_RUN : 1;
  define_convolution(k, &c, lanes);
  kernel_size(k, "BATCH", ir_dim(g, k->node, 0));
  kernel_define(k, "RUN", "%d", run);
  kernel_define(k, "TAPS_AT_ONCE", "%" PRId64, overlaps ? c.taps[2] : 1);
  kernel_define(k, "SLAB_THREADS", "%d", slab_threads);
  kernel_define(k, "THREADS", "%d", slab_threads * runs);
  Sym *lines = shape_product(g, &k->node->shape, 0, ir_rank(k->node) - 2);
  Sym *all_runs = sym_mul(g, lines, sym_ceil_div(g, c.out[2], sym_int(g, run)));
  kernel_variant(
      k, (Variant){.name = "conv_direct",
                   .grid = {sym_times(g, sym_ceil_div(g, all_runs, sym_int(g, runs)), slabs)},
                   .threads = slab_threads * runs,
                   .shared_bytes = (int)c.depth * slab_threads * lanes * 4});
}

const KernelOp conv_kernels[] = {
    {OP_CONV, accepts_product, build_product, .in_memory = 3, .has_epilogue = true},
    {OP_INTEGER_CONV, accepts_product, build_product, .in_memory = 3, .has_epilogue = true},
    {OP_CONV, accepts_direct, build_direct, .in_memory = 3, .has_epilogue = true},
    {0},
};
