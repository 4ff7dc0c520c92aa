// Up to 16 rows times a packed or half-precision weight, as in a decoder's step.
//
// Floor: one pass over the weight, at 3 TB/s on an H100. For a small weight it is a launch and one
// trip to L2, as the weight loads while the kernels before are still running. Loading ahead to L2
// gains little: what a prefetch leaves there reaches the multiprocessors at only 3.5 TB/s.
#include "cuda/decoding.h"
#include "cuda/kernel.h"
#include "cuda/thin_tiling.h"

enum { MOST_ROW_BYTES = 1 << 24 };

static int64_t row_bytes(const Node *weight) {
  return weight->shape.dim[1]->value * dtype_size(weight->dtype);
}

bool is_thin_linear(const Target *target, Graph *g, Node *node) {
  (void)target;
  const Node *weight = node->in[1];
  bool has_type = node->op == OP_LINEAR ? dtype_is_half(node->dtype)
                                        : node->op == OP_PACKED_LINEAR && node->dtype != F64;
  return has_type && shape_is_static(&weight->shape) && row_bytes(weight) % THIN_CHUNK_BYTES == 0 &&
         row_bytes(weight) <= MOST_ROW_BYTES &&
         !guard_less(g, sym_int(g, MOST_THIN_ROWS),
                     shape_product(g, &node->shape, 0, ir_rank(node) - 1));
}

static ThinShape shape_of(Graph *g, const ThinLinear *layer, Sym *m) {
  const PackedWeight *w = layer->weights;
  int type_bits = dtype_bits(layer->x->dtype);
  ThinShape s = {.n = w->bytes->shape.dim[0]->value,
                 .depth = guard_value(g, ir_dim(g, layer->x, -1)),
                 .row_bytes = row_bytes(w->bytes),
                 .block = w->block,
                 .blocks = w->scales ? w->scales->shape.dim[1]->value : 1,
                 .bits = (int)w->bits,
                 .scale_bits = w->scales ? type_bits : 0,
                 .rows = 1,
                 .planes = layer->x->dtype == F32 ? 3 : 1,
                 .is_gated = layer->gating,
                 .is_normed = layer->is_normed};
  if (w->zeros) s.zero_bits = w->zeros->dtype == U8 ? s.bits : type_bits;
  while (guard_less(g, sym_int(g, s.rows), m)) s.rows = s.rows == 1 ? 4 : 2 * s.rows;
  return s;
}

// The `data` of a thin layer's step.
static const char leads, follows;

static bool follows_leader(const Kernel *k) {
  const Schedule *schedule = k->s->schedule;
  return schedule->steps.count > 1 &&
         schedule->steps.items[schedule->steps.count - 2]->data == &leads;
}

int final_thin_result(const Schedule *schedule) {
  const Step *last =
      schedule->steps.count ? schedule->steps.items[schedule->steps.count - 1] : NULL;
  if (!last || (last->data != &leads && last->data != &follows)) return -1;
  FOR_EACH (operand, last->operands) {
    const Buffer *buffer = operand->buffer;
    if (buffer && buffer->place == IN_RESULT && buffer->written == schedule->steps.count)
      return buffer->index;
  }
  return -1;
}

static void define_tiling(Kernel *k, const ThinShape *s, const ThinTiling *t) {
  const struct {
    const char *name;
    int64_t value;
  } numbers[] = {
      {"ROW_BYTES", s->row_bytes},
      {"BITS", s->bits},
      {"BLOCKS", s->blocks},
      {"ZERO_BITS", s->zero_bits},
      {"ROWS", s->rows},
      {"GATED", s->is_gated},
      {"BLOCK", t->block},
      {"RUN", common_divisor(t->block, t->step_fields)},
      {"GRID", t->grid},
      {"TILES", t->tiles},
      {"GROUPS", t->groups},
      {"SPAN", t->span},
      {"SPLIT", t->split},
      {"STEP_CHUNKS", t->step_chunks},
      {"PITCH", t->pitch},
      {"SCALE_PITCH", t->scales.pitch},
      {"SCALES_ALIGNED", t->scales.aligned},
      {"ZERO_PITCH", t->zeros.pitch},
      {"ZEROS_ALIGNED", t->zeros.aligned},
      {"STAGES", t->stages},
      {"HAS_COPY_ENGINE", t->has_copy_engine},
      {"FETCHERS", t->fetchers},
      {"IN_FLIGHT", t->in_flight},
      {"FIRST_IN_FLIGHT", t->first_in_flight},
      {"NEXT_PIECE", t->next_piece},
      {"REGISTERS", t->registers},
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
  ThinShape shape = shape_of(g, &layer, m);
  ThinTiling t = thin_tiling(k->target->gpu, &shape, follows_leader(k));
  k->step->data = t.is_leader ? &leads : &follows;
  Sym *n = sym_int(g, shape.n), *depth = sym_int(g, shape.depth);
  int lanes =
      kernel_lanes(k, depth, shape.bits == 8 ? 4 : THIN_CHUNK_BYTES / dtype_size(node->dtype));
  kernel_type(k, "T", node->dtype);
  kernel_type(k, "H", node->dtype == F16 ? F16 : BF16);
  kernel_size(k, "M", m);
  kernel_size(k, "N", n);
  kernel_define(k, "K", "%d", (int)depth->value);
  kernel_float(k, "EPSILON", layer.epsilon);
  kernel_define(k, "LANES", "%d", lanes);
  kernel_define(k, "NORMED", "%d", layer.is_normed);
  if (layer.gating) kernel_define(k, "GATING", "%s", layer.gating);
  kernel_define(k, "CONSTANT_WEIGHTS", "%d", define_weights(k, &layer));
  kernel_reader(k, "read_input", layer.x, SHAPE(m, depth), lanes);
  kernel_reader(k, "read_gain", layer.gain ? layer.gain : ir_full(g, node->dtype, SHAPE(depth), 1),
                SHAPE(depth), lanes);
  optional_reader(k, "read_bias", layer.bias, SHAPE(n));
  optional_reader(k, "read_addend", layer.addend, SHAPE(m, n));
  kernel_writer(k, "write", SHAPE(m, n), 1);
  define_tiling(k, &shape, &t);
  kernel_variant(k, (Variant){.name = t.is_single ? "thin_row" : "thin_linear",
                              .grid = {sym_int(g, t.grid)},
                              .threads = 32 * (t.split * t.groups + t.fetchers),
                              .shared_bytes = t.shared_bytes});
}

const KernelOp thin_linear_kernels[] = {
    {OP_THIN_LINEAR, NULL, build_thin_linear, .in_memory = ~0U << THIN_WEIGHTS,
     .read_often = 1 << THIN_INPUT | 1 << THIN_GAIN, .has_epilogue = true},
    {OP_PACKED_LINEAR, is_thin_linear, build_thin_linear, .in_memory = ~1U, .read_often = 1,
     .has_epilogue = true},
    {0},
};
