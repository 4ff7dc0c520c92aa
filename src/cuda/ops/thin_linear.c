// Up to 16 rows times a packed or half-precision weight, as in a decoder's step.
//
// Floor: one pass over the weight, at 3 TB/s on an H100. For a small weight it is a launch and one
// trip to L2, as the weight loads while the kernels before are still running.
#include "cuda/decoding.h"
#include "cuda/kernel.h"

enum { TILE_ROWS = 16, CHUNK_BYTES = 16, SUM_BYTES = 80, MOST_DEPTH = 1 << 24 };

// As in kernels/thin_weights.cuh.
typedef struct {
  int pieces, aligned;
} Strip;

typedef struct {
  int64_t n, depth, row_bytes, block, blocks, grid;
  int room;
  int bits, zero_bits, rows, columns;
  int warps, tiles, split, step_chunks, step_fields, steps, rounds;
  Strip scales, zeros;
  int stages, stage_bytes, ring_bytes, slab_steps, input_stride;
} Tiling;

static int64_t row_bytes(const Node *weight) {
  return weight->shape.dim[1]->value * dtype_size(weight->dtype);
}

bool is_thin_linear(const Target *target, Graph *g, Node *node) {
  (void)target;
  const Node *weight = node->in[1];
  bool has_type = node->op == OP_LINEAR ? dtype_is_half(node->dtype)
                                        : node->op == OP_PACKED_LINEAR && node->dtype != F64;
  return has_type && shape_is_static(&weight->shape) && row_bytes(weight) % CHUNK_BYTES == 0 &&
         row_bytes(weight) <= MOST_DEPTH &&
         !guard_less(g, sym_int(g, MOST_THIN_ROWS),
                     shape_product(g, &node->shape, 0, ir_rank(node) - 1));
}

static int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : a; }

static Strip plan_strip(const Tiling *t, int item_bits) {
  if (!item_bits) return (Strip){0};
  bool is_regular = t->step_fields % t->block == 0 || t->block % t->step_fields == 0;
  int64_t bits = (ceil_div(t->step_fields, t->block) + !is_regular) * item_bits;
  int64_t stride = is_regular ? bits : item_bits;
  int64_t aligned = common_divisor(ceil_div(t->blocks * item_bits, 8),
                                   common_divisor(ceil_div(stride, 8), CHUNK_BYTES));
  int64_t reach = ceil_div(bits, 8) + (stride % 8 != 0) + CHUNK_BYTES - aligned;
  return (Strip){(int)ceil_div(reach, CHUNK_BYTES), (int)aligned};
}

// Each multiprocessor gets one block where the weight allows. Steps are as long as they can be
// without leaving warps idle.
static void divide_work(Tiling *t, const Gpu *gpu, bool is_gated) {
  int64_t tiles = ceil_div(t->n, is_gated ? TILE_ROWS / 2 : TILE_ROWS);
  t->warps = 16;
  int64_t wave = (int64_t)gpu->multiprocessors;
  t->grid = min64(tiles, wave * ceil_div(tiles, wave * t->warps));
  t->tiles = (int)ceil_div(tiles, t->grid);
  int64_t least = INT64_MAX;
  for (int chunks = 8; chunks >= 2; chunks /= 2) {
    int64_t steps = ceil_div(t->row_bytes, chunks * CHUNK_BYTES);
    int64_t rounds = ceil_div(steps, t->warps / t->tiles), cost = rounds * (chunks + 2);
    if (cost >= least) continue;
    least = cost;
    t->step_chunks = chunks, t->steps = (int)steps, t->rounds = (int)rounds;
  }
  t->split = (int)ceil_div(t->steps, t->rounds);
  t->step_fields = t->step_chunks * CHUNK_BYTES * 8 / t->bits;
}

static int input_bytes(const Tiling *t) { return t->columns * t->input_stride * 2; }
static int shared_bytes(const Tiling *t) {
  return t->tiles * t->split * t->ring_bytes + input_bytes(t);
}

// Half of the shared memory is left to the next kernel, unless the input needs it.
static bool divide_memory(Tiling *t, const Gpu *gpu) {
  int all = gpu->shared_bytes - 256, warps = t->tiles * t->split;
  t->stage_bytes = TILE_ROWS * CHUNK_BYTES * (t->step_chunks + t->scales.pieces + t->zeros.pieces);
  int least_ring =
      (int)max64(min64(2, t->rounds) * t->stage_bytes, (int64_t)t->columns * SUM_BYTES);
  int padding = t->bits == 2 ? 8 : 128 / t->bits;  // spreads the columns over the banks
  int fitting = ((all - warps * least_ring) / (2 * t->columns) - padding) / t->step_fields;
  if (fitting < t->split) return false;
  int64_t slabs = ceil_div(t->rounds, fitting / t->split);
  t->slab_steps = t->steps <= fitting ? t->steps : (int)ceil_div(t->rounds, slabs) * t->split;
  t->input_stride = (int)align_up((size_t)t->slab_steps * t->step_fields, 64) + padding;
  int room = t->room;
  if (warps * least_ring + input_bytes(t) > room) room = all;
  t->stages = (int)min64(t->rounds, (room - input_bytes(t)) / (warps * t->stage_bytes));
  t->ring_bytes = (int)max64((int64_t)t->stages * t->stage_bytes, least_ring);
  return t->stages >= min64(2, t->rounds) && shared_bytes(t) <= all;
}

static Tiling choose_tiling(Kernel *k, const ThinLinear *layer, Sym *m) {
  Graph *g = k->g;
  const PackedWeight *w = layer->weights;
  int type_bits = dtype_bits(k->node->dtype);
  Tiling t = {.n = w->bytes->shape.dim[0]->value,
              .depth = guard_value(g, ir_dim(g, layer->x, -1)),
              .row_bytes = row_bytes(w->bytes),
              .blocks = w->scales ? w->scales->shape.dim[1]->value : 1,
              .bits = (int)w->bits,
              .zero_bits = !w->zeros               ? 0
                           : w->zeros->dtype == U8 ? (int)w->bits
                                                   : type_bits,
              .rows = 1};
  while (guard_less(g, sym_int(g, t.rows), m)) t.rows = t.rows == 1 ? 4 : 2 * t.rows;
  t.columns = t.rows * (k->node->dtype == F32 ? 3 : 1);
  const Schedule *schedule = k->s->schedule;
  const Step *before =
      schedule->steps.count > 1 ? schedule->steps.items[schedule->steps.count - 2] : NULL;
  bool follows =
      before && before->variants.count && before->variants.items[0].shared_bytes == 114 * 1024;
  t.room = follows ? 111 : 114 * 1024;
  divide_work(&t, k->target->gpu, layer->gating);
  for (;;) {
    t.block = t.blocks > 1 ? w->block : (int64_t)t.steps * t.step_fields;
    t.scales = plan_strip(&t, w->scales ? type_bits : 0), t.zeros = plan_strip(&t, t.zero_bits);
    if (divide_memory(&t, k->target->gpu)) return t;
    if (t.step_chunks > 2) {
      t.step_chunks /= 2, t.step_fields /= 2;
      t.steps = (int)ceil_div(t.row_bytes, (int64_t)t.step_chunks * CHUNK_BYTES);
    } else {
      t.split = (t.split + 1) / 2;
    }
    t.rounds = (int)ceil_div(t.steps, t.split);
  }
}

static void define_tiling(Kernel *k, const Tiling *t) {
  int next_round = t->rounds <= t->stages
                       ? -1
                       : (int)max64(0, t->rounds - t->stages - (t->room == 114 * 1024 ? 2 : 1));
  const struct {
    const char *name;
    int64_t value;
  } numbers[] = {
      {"K", t->depth},
      {"GRID", t->grid},
      {"ROW_BYTES", t->row_bytes},
      {"BITS", t->bits},
      {"BLOCK", t->block},
      {"BLOCKS", t->blocks},
      {"RUN", common_divisor(t->block, t->step_fields)},
      {"ZERO_BITS", t->zero_bits},
      {"ROWS", t->rows},
      {"WARPS", t->warps},
      {"RESIDENT", t->columns > 8 ? 1 : 2},
      {"TILES", t->tiles},
      {"SPLIT", t->split},
      {"STEP_CHUNKS", t->step_chunks},
      {"SCALE_PIECES", t->scales.pieces},
      {"SCALES_ALIGNED", t->scales.aligned},
      {"ZERO_PIECES", t->zeros.pieces},
      {"ZEROS_ALIGNED", t->zeros.aligned},
      {"STAGES", t->stages},
      {"STAGE_BYTES", t->stage_bytes},
      {"RING_BYTES", t->ring_bytes},
      {"SLAB_STEPS", t->slab_steps},
      {"INPUT_STRIDE", t->input_stride},
      {"NEXT_ROUND", next_round},
  };
  for (int i = 0; i < COUNT_OF(numbers); i++)
    kernel_define(k, numbers[i].name, "(%lld)", (long long)numbers[i].value);
}

// Gives whether they are all constant.
static bool define_weights(Kernel *k, const ThinLinear *layer) {
  static const char *const names[][3] = {{"WEIGHT", "SCALES", "ZEROS"},
                                         {"OTHER_WEIGHT", "OTHER_SCALES", "OTHER_ZEROS"}};
  bool is_constant = (!layer->gain || kernel_is_constant(k, layer->gain)) &&
                     (!layer->bias || kernel_is_constant(k, layer->bias));
  for (int i = 0; i < 2; i++) {
    const PackedWeight *w = &layer->weights[layer->gating ? i : 0];
    Node *parts[] = {w->bytes, w->scales, w->zeros};
    for (int part = 0; part < COUNT_OF(parts) && parts[part]; part++) {
      kernel_input(k, names[i][part], parts[part]);
      is_constant &= kernel_is_constant(k, parts[part]);
    }
  }
  return is_constant;
}

static void optional_reader(Kernel *k, const char *name, Node *node, Shape extents) {
  if (node) kernel_reader(k, name, node, extents, 1);
  if (!node) kernel_define(k, arena_format(k->g->arena, "%s(...)", name), "(void)0");
}

static void build_thin_linear(Kernel *k) {
  Graph *g = k->g;
  Node *node = k->node;
  ThinLinear layer = thin_linear_of_node(node);
  Sym *m = shape_product(g, &node->shape, 0, ir_rank(node) - 1);
  Tiling t = choose_tiling(k, &layer, m);
  Sym *n = sym_int(g, t.n), *depth = sym_int(g, t.depth);
  int lanes = kernel_lanes(k, depth, CHUNK_BYTES / dtype_size(node->dtype));
  kernel_type(k, "T", node->dtype);
  kernel_type(k, "H", node->dtype == F16 ? F16 : BF16);
  kernel_size(k, "M", m);
  kernel_size(k, "N", n);
  kernel_float(k, "EPSILON", layer.epsilon);
  kernel_define(k, "LANES", "%d", lanes);
  kernel_define(k, "NORMED", "%d", layer.is_normed);
  kernel_define(k, "GATED", "%d", !!layer.gating);
  if (layer.gating) kernel_define(k, "GATING", "%s", layer.gating);
  kernel_define(k, "CONSTANT_WEIGHTS", "%d", define_weights(k, &layer));
  kernel_reader(k, "read_input", layer.x, SHAPE(m, depth), lanes);
  kernel_reader(k, "read_gain", layer.gain ? layer.gain : ir_full(g, node->dtype, SHAPE(depth), 1),
                SHAPE(depth), lanes);
  optional_reader(k, "read_bias", layer.bias, SHAPE(n));
  optional_reader(k, "read_addend", layer.addend, SHAPE(m, n));
  kernel_writer(k, "write", SHAPE(m, n), 1);
  define_tiling(k, &t);
  bool is_large = t.n * t.row_bytes * (layer.gating ? 2 : 1) >= 6000 * 1000;
  kernel_variant(k, (Variant){.name = "thin_linear",
                              .grid = {sym_int(g, t.grid)},
                              .threads = 32 * t.warps,
                              .shared_bytes = (int)max64(shared_bytes(&t), is_large ? t.room : 0)});
}

const KernelOp thin_linear_kernels[] = {
    {OP_THIN_LINEAR, NULL, build_thin_linear, .in_memory = ~0U << THIN_WEIGHTS,
     .read_often = 1 << THIN_INPUT | 1 << THIN_GAIN, .has_epilogue = true},
    {OP_PACKED_LINEAR, is_thin_linear, build_thin_linear, .in_memory = ~1U, .read_often = 1,
     .has_epilogue = true},
    {0},
};
