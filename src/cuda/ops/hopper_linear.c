// Linear layers on Hopper, by the copy engine and warpgroup products, with the bias and any
// elementwise epilogue.
//
// Floors on an H100: 1.5 us for a launch and one trip to L2; 85 kB/us into one multiprocessor;
// 770 TFLOP/s in half precision, and in exact float32 a sixth of that, or with pairs a third.
#include <stddef.h>
#include <string.h>

#include "cuda/decoding.h"
#include "cuda/folding.h"
#include "cuda/hopper.h"
#include "cuda/launch.h"
#include "cuda/linear_tiling.h"
#include "cuda/pairs.h"
#include "cuda/product.h"

// The step's first operands. The weights that it fetches to L2 are those of the next layer.
enum { WORD_ROWS, WORD_INPUT, WORD_WEIGHT, WORD_NEXT_WEIGHT, WORD_NEXT_BYTES };
enum { MOST_PREFETCHED = 12 << 20, MOST_STEPS_AHEAD = 8, BOX_BYTES = 128 };

typedef struct {
  Layer layer;
  CUtensorMapDataType type;
  int64_t input_pitch;  // in elements
  TilingRanges ranges;  // one for each variant
} Plan;

bool is_hopper_linear(const Target *target, Graph *g, Node *node) {
  return target->gpu->architecture == 90 && shape_is_static(&node->in[1]->shape) &&
         linear_is_aligned(target, g, node) &&
         guard_less(g, product_of(g, node).rows, sym_int(g, INT32_MAX - 256));
}

static Status encode_map(CUtensorMap *out_map, const Plan *plan, uint64_t address, int64_t rows,
                         int64_t pitch, int box_rows, int lanes) {
  int bytes = plan->layer.element_bytes;
  return encode_boxes(out_map, address,
                      (Boxes){plan->type, bytes, rows, plan->layer.depth * bytes, pitch * bytes,
                              box_rows, BOX_BYTES, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, lanes});
}

static Status launch_linear(Launch *launch, const Step *step, uint64_t *words) {
  const Plan *plan = step->data;
  int64_t rows = (int64_t)words[WORD_ROWS];
  int chosen = 0;
  while (plan->ranges.items[chosen].most_rows < rows) chosen++;
  const Tiling *tiling = &plan->ranges.items[chosen].tiling;
  struct {
    CUtensorMap input, weight;
    uint64_t args[1 + MAX_OPERANDS];
  } parameters;
  TRY(encode_map(&parameters.input, plan, words[WORD_INPUT], rows, plan->input_pitch, tiling->rows,
                 0));
  TRY(encode_map(&parameters.weight, plan, words[WORD_WEIGHT], plan->layer.columns,
                 plan->layer.depth, tiling->columns, tiling->is_streamed ? tiling->lanes : 0));
  memcpy(parameters.args, words - 1, (1 + step->operands.count) * sizeof *words);
  int64_t tiles = ceil_div(rows, tiling->rows) * ceil_div(plan->layer.columns, tiling->columns);
  if (tiling->is_streamed) tiles = min64(tiles, launch->target->gpu->multiprocessors);
  Variant variant = step->variants.items[chosen];
  variant.shared_bytes = tiling_shared_bytes(tiling, launch->target->gpu, &plan->layer, rows);
  return launch_kernel(launch, &variant, (unsigned[]){(unsigned)tiles, tiling->blocks, 1},
                       &parameters);
}

// Lets the layer before this one fetch these weights.
static void announce_weights(Kernel *k) {
  Node *weight = k->node->in[1];
  if (!kernel_is_constant(k, weight)) return;
  const Schedule *schedule = k->s->schedule;
  for (int back = 2; back <= min64(schedule->steps.count, MOST_STEPS_AHEAD); back++) {
    Step *before = schedule->steps.items[schedule->steps.count - back];
    if (before->launch != launch_linear) continue;
    before->operands.items[WORD_NEXT_WEIGHT] = address_of(k->s, weight);
    before->operands.items[WORD_NEXT_BYTES] =
        number_operand(sym_min(k->g, node_bytes(k->g, weight), sym_int(k->g, MOST_PREFETCHED)));
    return;
  }
}

static void add_variant(Kernel *k, const Tiling *t, Sym *condition) {
  const char *defines = arena_format(
      k->g->arena,
      "constexpr int TILE_M = %d, TILE_N = %d, SWAPPED = %d, GROUPS = %d, BLOCKS = %d, "
      "STAGES = %d, RESIDENT = %d, HEAD_BYTES = %d, STREAMS = %d;\n",
      t->rows, t->columns, t->is_swapped, t->groups, t->blocks, t->stages, t->resident,
      t->head_bytes, t->is_streamed);
  kernel_variant(
      k, (Variant){condition, t->is_streamed ? "linear_stream" : "linear_hopper", defines,
                   .threads = t->threads, .shared_bytes = most_shared_bytes(t, k->target->gpu),
                   .cluster = {t->blocks > 1, t->blocks, 1}});
}

// The copy engine rounds to TF32, where tensor cores would cut short.
static CUtensorMapDataType map_type(const Layer *layer) {
  if (layer->element_bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  if (layer->element_bytes == 2) return CU_TENSOR_MAP_DATA_TYPE_UINT16;
  return layer->is_exact ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
}

// Another kernel takes fewer rows of half precision, as far as it can, and fewer fold no norm.
static int least_rows(Kernel *k, const Product *p) {
  if (folds_norm(k))
    return (int)(LEAST_FOLDED / (k->anchor->op == OP_SUMMED ? p->columns : p->depth)->value);
  bool is_wide =
      dtype_is_half(k->node->dtype) && guard_less(k->g, sym_int(k->g, MOST_THIN_ROWS), p->rows);
  return is_wide ? MOST_THIN_ROWS + 1 : 0;
}

// The source for the kernels whose threads take up to `lanes` columns.
static Text define_layer(Kernel *k, int lanes) {
  k->source = (Text){.arena = k->g->arena};
  kernel_define(k, "NEXT_WEIGHT", "((const char *)a.words[%d])", WORD_NEXT_WEIGHT);
  kernel_define(k, "NEXT_BYTES", "((u32)a.words[%d])", WORD_NEXT_BYTES);
  define_linear(k, lanes);
  return k->source;
}

static void build_linear(Kernel *k) {
  Graph *g = k->g;
  Node *node = k->node;
  Product p = product_of(g, node);
  Plan *plan = NEW(g->arena, Plan, 1);
  plan->layer = (Layer){p.columns->value,
                        p.depth->value,
                        dtype_size(node->in[0]->dtype),
                        product_is_exact(k->target, node),
                        pair_unit(g, node) != 0,
                        folds_norm(k),
                        least_rows(k, &p)};
  plan->input_pitch = ir_dim(g, stored_rows(node->in[0]), -1)->value;
  plan->type = map_type(&plan->layer);
  Step *step = kernel_library_step(k, NULL, launch_linear, plan);
  add_operand(k->s, step, number_operand(p.rows));
  add_operand(k->s, step, address_of(k->s, stored_rows(node->in[0])));
  add_operand(k->s, step, address_of(k->s, node->in[1]));
  // Without a value at first, so that no other argument comes to share these places.
  add_operand(k->s, step, (Operand){0});
  add_operand(k->s, step, (Operand){0});
  TilingRanges ranges = choose_tilings(g->arena, k->target->gpu, &plan->layer);
  Text sources[MOST_LINEAR_LANES + 1] = {0};
  FOR_EACH (range, ranges) {
    Text *source = &sources[range->tiling.lanes];
    if (!source->arena) *source = define_layer(k, range->tiling.lanes);
  }
  step->operands.items[WORD_NEXT_WEIGHT] = step->operands.items[WORD_NEXT_BYTES] =
      number_operand(sym_int(g, 0));
  announce_weights(k);

  FOR_EACH (range, ranges) {
    bool is_last = range == &ranges.items[ranges.count - 1];
    k->source = sources[range->tiling.lanes];
    add_variant(k, &range->tiling,
                is_last ? NULL : sym_less(g, p.rows, sym_int(g, range->most_rows + 1)));
    if (step->variants.count > plan->ranges.count) VEC_PUSH(g->arena, plan->ranges, *range);
  }
}

const KernelOp hopper_linear_kernels[] = {
    {OP_LINEAR, is_hopper_linear, build_linear, .in_memory = 3, .read_often = 4,
     .has_epilogue = true, .takes_pairs = true},
    {OP_INTEGER_LINEAR, is_hopper_linear, build_linear, .in_memory = 3, .has_epilogue = true},
    {0},
};
