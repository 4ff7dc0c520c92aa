// Many rows times packed weights on Hopper, and rows times their experts' weights, packed or not.
// No decoded weight reaches memory.
//
// Floors on an H100: one pass over the weights that are used, at 3 TB/s, and 770 TFLOP/s.
#include <string.h>

#include "cuda/decoding.h"
#include "cuda/folding.h"
#include "cuda/hopper.h"
#include "cuda/launch.h"
#include "cuda/packed_tiling.h"
#include "ir/experts.h"

// The step's first operands. They begin with the addresses and sizes of the next layer's weights
// and scales, which it fetches to L2 if they are small.
enum { NEXT_COUNT = 4, WORD_ROWS = 2 * NEXT_COUNT, WORD_INPUT_ROWS, WORD_INPUT, WORD_WEIGHTS };
enum { MOST_PREFETCHED = 4 << 20, MOST_STEPS_AHEAD = 8 };
enum { LEAST_LANES = 4, MOST_SIZE = 1 << 24 };

// The operands of any of the nodes.
typedef struct {
  ThinLinear l;
  Sym *rows;
  Routing routing;
} Factors;

typedef struct {
  PackedLayer layer;
  PackedTilings tilings;  // one for each variant
} Plan;

static Factors factors_of(Graph *g, Node *node) {
  Sym *rows = shape_product(g, &node->shape, 0, ir_rank(node) - 1);
  if (node->op != OP_EXPERT_LINEAR && node->op != OP_EXPERT_SWIGLU)
    return (Factors){thin_linear_of_node(node), rows};
  ExpertLinear p = expert_linear_of_node(node);
  if (!p.weight.bits) p.weight.bits = DENSE_BITS;
  return (Factors){{p.x, {p.weight}, p.bias}, rows, p.routing};
}

static PackedLayer layer_of(Graph *g, const Factors *f) {
  PackedWeight w = f->l.weights[0];
  int64_t depth = ir_dim(g, f->l.x, -1)->value;
  return (PackedLayer){.columns = ir_dim(g, w.bytes, -2)->value,
                       .depth = depth,
                       .block = w.scales ? w.block : depth,
                       .bits = (int)w.bits,
                       .zero_bits = !w.zeros               ? 0
                                    : w.zeros->dtype == U8 ? (int)w.bits
                                                           : 16,
                       .parts = f->l.gating ? 2 : 1,
                       .experts = f->routing.experts ? (int)ir_dim(g, w.bytes, 0)->value : 0,
                       .is_sorted = f->routing.bounds};
}

static bool accepts(const Target *target, Graph *g, Node *node) {
  if (target->gpu->architecture != 90 || !dtype_is_half(node->dtype)) return false;
  Factors f = factors_of(g, node);
  if (!shape_is_static(&f.l.weights[0].bytes->shape)) return false;
  guard_value(g, ir_dim(g, f.l.x, -1));
  PackedLayer l = layer_of(g, &f);
  return l.depth % 64 == 0 && l.depth % l.block == 0 && (l.block % 64 == 0 || 64 % l.block == 0) &&
         l.columns % LEAST_LANES == 0 && l.experts <= MOST_EXPERTS && l.depth < MOST_SIZE &&
         l.columns * max64(l.experts, 1) < MOST_SIZE &&
         (l.experts || guard_less(g, sym_int(g, MOST_THIN_ROWS), f.rows)) &&
         guard_less(g, f.rows, sym_int(g, MOST_SIZE)) &&
         guard_less(g, ir_size(g, node), sym_int(g, (int64_t)MOST_SIZE << 10));
}

static Boxes of_bytes(int64_t rows, int64_t row_bytes, int box_rows, int box_bytes) {
  return (Boxes){
      CU_TENSOR_MAP_DATA_TYPE_UINT8,     1, rows, row_bytes, row_bytes, box_rows, box_bytes,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B};
}

static Status launch_product(Launch *launch, const Step *step, uint64_t *words) {
  const Plan *plan = step->data;
  const PackedLayer *l = &plan->layer;
  const Gpu *gpu = launch->target->gpu;
  int64_t rows = (int64_t)words[WORD_ROWS];
  const PackedTiling *t = plan->tilings.items;
  FOR_EACH (other, plan->tilings)
    if (packed_estimate(other, gpu, l, rows) < packed_estimate(t, gpu, l, rows)) t = other;
  struct {
    CUtensorMap input, weights[2];
    uint64_t args[1 + MAX_OPERANDS];
  } parameters;
  TRY(encode_boxes(
      &parameters.input, words[WORD_INPUT],
      of_bytes((int64_t)words[WORD_INPUT_ROWS], l->depth * 2, t->rows / t->sharers, 128)));
  int64_t row_bytes = l->depth * l->bits / 8;
  for (int i = 0; i < l->parts; i++)
    TRY(encode_boxes(&parameters.weights[i], words[WORD_WEIGHTS + i],
                     of_bytes(l->columns * max64(l->experts, 1), row_bytes,
                              PACKED_TILE_WEIGHTS / l->parts, t->stage_depth * l->bits / 8)));
  memcpy(parameters.args, words - 1, (1 + step->operands.count) * sizeof *words);
  return launch_kernel(launch, &step->variants.items[t - plan->tilings.items],
                       (unsigned[]){(unsigned)packed_clusters(t, gpu, l, rows), t->blocks, 1},
                       &parameters);
}

// Defines SCALES_0, ZEROS_0 and so on, and `read_bias`. Says whether all weights are constants.
static bool define_weights(Kernel *k, const ThinLinear *l, int lanes) {
  Graph *g = k->g;
  bool is_constant = !l->bias || kernel_is_constant(k, l->bias);
  for (int i = 0; i < 4; i++) {
    PackedWeight w = l->weights[l->gating ? i / 2 : 0];
    Node *side = i % 2 ? w.zeros : w.scales;
    const char *name = arena_format(g->arena, i % 2 ? "ZEROS_%d" : "SCALES_%d", i / 2);
    if (!side) kernel_define(k, name, "(const void *)nullptr");
    if (side) kernel_input(k, name, side);
    is_constant &= kernel_is_constant(k, w.bytes) && (!side || kernel_is_constant(k, side));
  }
  if (l->bias) kernel_reader(k, "read_bias", l->bias, SHAPE(ir_size(g, l->bias)), lanes);
  if (!l->bias) kernel_define(k, "read_bias(...)", "(void)0");
  if (l->gating) kernel_define(k, "GATING", "%s", l->gating);
  return is_constant;
}

// Lets the layer before this one fetch these weights, which are constants.
static void announce_weights(Kernel *k, const ThinLinear *l) {
  const Schedule *schedule = k->s->schedule;
  Step *before = NULL;
  for (int back = (int)min64(schedule->steps.count, MOST_STEPS_AHEAD); back >= 2; back--)
    if (schedule->steps.items[schedule->steps.count - back]->launch == launch_product)
      before = schedule->steps.items[schedule->steps.count - back];
  if (!before || node_bytes(k->g, l->weights->bytes)->value > MOST_PREFETCHED) return;
  for (int i = 0; i < (l->gating ? 4 : 2); i++) {
    Node *next = i % 2 ? l->weights[i / 2].scales : l->weights[i / 2].bytes;
    if (!next) continue;
    before->operands.items[i] = address_of(k->s, next);
    before->operands.items[NEXT_COUNT + i] =
        number_operand(sym_int(k->g, node_bytes(k->g, next)->value / 16 * 16));
  }
}

static void add_variant(Kernel *k, const PackedTiling *t, Sym *rows) {
  const char *defines = arena_format(
      k->g->arena,
      "using Staged = %s;\nconstexpr int TILE_M = %d, BLOCKS = %d, SHARERS = %d, RESIDENT = %d, "
      "RUN_K = %d, STAGE_K = %d, STAGES = %d, STAGE_BYTES = %d, HEAD_BYTES = %d, THREADS = %d;\n",
      t->blocks > 1 ? "float" : "T", t->rows, t->blocks, t->sharers, t->resident, t->run_depth,
      t->stage_depth, t->stages, t->stage_bytes, t->head_bytes, t->threads);
  // The launch chooses; the condition only keeps the later variants.
  kernel_variant(k,
                 (Variant){rows, "packed_hopper", defines, .threads = t->threads,
                           .shared_bytes = t->shared_bytes,
                           .cluster = {t->blocks * t->sharers > 1 ? t->sharers : 0, t->blocks, 1}});
}

static void define_layer(Kernel *k, const Factors *f, const PackedLayer *l, Sym *input_rows) {
  Graph *g = k->g;
  int lanes = kernel_lanes(k, sym_int(g, l->columns), 8);
  kernel_type(k, "T", k->node->dtype);
  kernel_size(k, "M", f->rows);
  kernel_size(k, "REPEATS", sym_div(g, f->rows, input_rows));
  text_add(&k->source,
           "constexpr u32 N = %d, K = %d, BLOCK = %d;\n"
           "constexpr int BITS = %d, ZERO_BITS = %d, PARTS = %d, LANES = %d, EXPERTS = %d;\n",
           (int)l->columns, (int)l->depth, (int)l->block, l->bits, l->zero_bits, l->parts, lanes,
           l->experts);
  bool is_constant = define_weights(k, &f->l, lanes);
  kernel_define(k, "LOADS_EARLY", "%d", is_constant && !l->experts);
  if (is_constant && !l->experts) announce_weights(k, &f->l);
  kernel_define(k, "NEXT_COUNT", "%d", NEXT_COUNT);
  kernel_define(k, "NEXT_ADDRESS(i)", "((const char *)a.words[i])");
  kernel_define(k, "NEXT_BYTES(i)", "((u32)a.words[NEXT_COUNT + (i)])");
  if (l->is_sorted) kernel_input(k, "BOUNDS", f->routing.bounds);
  if (l->experts && !l->is_sorted) kernel_input(k, "CHOICES", f->routing.experts);
  int results = k->node->op == OP_EXPERT_SWIGLU ? lanes / 2 : lanes;
  if (results < lanes) {
    kernel_float(k, "ALPHA", k->node->attrs.expert_linear.alpha);
    kernel_float(k, "BETA", k->node->attrs.expert_linear.beta);
    kernel_float(k, "LIMIT", k->node->attrs.expert_linear.limit);
  }
  kernel_define(k, "RESULTS", "%d", results);
  define_epilogue(k, SHAPE(f->rows, ir_dim(g, k->node, -1)), results);
}

static void build_product(Kernel *k) {
  Graph *g = k->g;
  const Gpu *gpu = k->target->gpu;
  Factors f = factors_of(g, k->node);
  Plan *plan = NEW(g->arena, Plan, 1);
  PackedLayer l = plan->layer = layer_of(g, &f);
  Sym *input_rows = shape_product(g, &f.l.x->shape, 0, ir_rank(f.l.x) - 1);
  Step *step = kernel_library_step(k, NULL, launch_product, plan);
  // Without a value at first, so that no other argument comes to share these places.
  for (int i = 0; i < WORD_ROWS; i++) add_operand(k->s, step, (Operand){0});
  add_operand(k->s, step, number_operand(f.rows));
  add_operand(k->s, step, number_operand(input_rows));
  add_operand(k->s, step, address_of(k->s, f.l.x));
  for (int i = 0; i < l.parts; i++) add_operand(k->s, step, address_of(k->s, f.l.weights[i].bytes));
  define_layer(k, &f, &l, input_rows);
  for (int i = 0; i < WORD_ROWS; i++) step->operands.items[i] = number_operand(sym_int(g, 0));
  plan->tilings = packed_tilings(g->arena, gpu, &l, sym_is_constant(f.rows) ? f.rows->value : 0);
  FOR_EACH (tiling, plan->tilings) add_variant(k, tiling, f.rows);
}

const KernelOp hopper_packed_kernels[] = {
    {OP_PACKED_LINEAR, accepts, build_product, .in_memory = ~0u, .has_epilogue = true},
    {OP_GATED_LINEAR, accepts, build_product, .in_memory = ~0u, .has_epilogue = true},
    {OP_EXPERT_LINEAR, accepts, build_product, .in_memory = ~0u, .has_epilogue = true},
    {OP_EXPERT_SWIGLU, accepts, build_product, .in_memory = ~0u, .has_epilogue = true},
    {0},
};
