// MoE and QMoE. Each pair of a token and a chosen expert is one row of the experts' products. So
// only the chosen experts are read, and they stay quantized.
#include <inttypes.h>
#include <math.h>

#include "ir/experts.h"
#include "ir/ragged.h"
#include "onnx/activations.h"
#include "onnx/attending.h"
#include "onnx/quantization.h"
#include "onnx/registry.h"
#include "onnx/storage_types.h"

enum { UP, DOWN, LINEAR, PROJECTIONS };  // fc1, fc2 and fc3
enum { FIRST_ZEROS = 11, MIXING = 14, FIRST_GLOBAL_SCALE, QUANTIZED_INPUTS = 17 };
// With this many experts for each row, few rows share one, and sorting them does not pay.
enum { SPARSE_EXPERTS = 4 };

typedef enum { RELU, GELU, SILU, IDENTITY, SQUARED_RELU, SWIGLU, GEGLU } Kind;
typedef enum { APART, INTERLEAVED, HALVES } Fusion;
typedef enum { FORMAT_INT, FORMAT_FP8, FORMAT_FP4, FORMAT_NVFP4, FORMAT_PLAIN } Format;

typedef struct {
  Lowering *l;
  Kind kind;
  Fusion fusion;
  Format format;
  int64_t chosen, block, bits[PROJECTIONS];
  Swiglu unit;
  bool limits_activated, normalizes, packed_by_depth;
  Routing routing;
} Mixture;

static int weight_input(const Mixture *m, int projection) {
  return 2 + projection * (m->format == FORMAT_PLAIN ? 2 : 3);
}

static void format_attributes(Lowering *l, Mixture *m) {
  static const char *const formats[] = {"int", "fp8", "fp4", "nvfp4", NULL};
  static const char *const overrides[] = {"fc1_expert_weight_bits", "fc2_expert_weight_bits",
                                          "fc3_expert_weight_bits"};
  int64_t layout = attr_int(l, "weights_prepacked", -1),
          bits = attr_int(l, "expert_weight_bits", 4);
  m->format = (Format)attr_choice(l, "quant_type", formats);
  m->block = attr_int(l, "block_size", 0);
  m->packed_by_depth = m->format == FORMAT_NVFP4 && layout == 1;
  attr_ignore(l, "accuracy_level");  // it only allows less precision
  if (m->block > MAX_DIMENSION || (m->block > 0 && m->block % BLOCK_UNIT))
    decline(l, "block_size is %" PRId64, m->block);
  for (int i = 0; i < PROJECTIONS; i++) {
    m->bits[i] = attr_int(l, overrides[i], bits);
    if (m->bits[i] != 2 && m->bits[i] != 4 && m->bits[i] != 8)
      decline(l, "weights of %" PRId64 " bits are not implemented", m->bits[i]);
  }
  if (input_type(l, 2) != (m->format == FORMAT_FP8 ? F8E4M3FN : U8))
    decline(l, "weights of %s do not fit its quant_type", dtype_name(input_type(l, 2)));
  if (m->format != FORMAT_INT) return;
  // Only the CPU provider runs float32. It reads weights as they are, and always normalizes.
  bool is_for_cpu = input_type(l, 0) == F32;
  m->normalizes |= is_for_cpu && !has_input(l, MIXING);
  if (layout == 1 || (layout && !is_for_cpu))
    decline(l,
            "its weights may be shuffled for CUDA's kernels, which cannot be seen from them; "
            "export it for the CPU in float32, or with weights_prepacked=0");
}

static Mixture mixture_attributes(Lowering *l) {
  static const char *const kinds[] = {"relu",  "gelu",   "silu",  "identity",
                                      "relu2", "swiglu", "geglu", NULL};
  int64_t fusion = attr_int(l, "swiglu_fusion", 0);
  Mixture m = {.l = l,
               .kind = (Kind)attr_choice(l, "activation_type", kinds),
               .format = FORMAT_PLAIN,
               .chosen = attr_int(l, "k", 1),
               .unit = {attr_float(l, "activation_alpha", 1), attr_float(l, "activation_beta", 0),
                        attr_float(l, "swiglu_limit", INFINITY)},
               .limits_activated = attr_int(l, "swiglu_limit_after_activation", 0),
               .normalizes = attr_int(l, "normalize_routing_weights", 0)};
  if (l->variant) format_attributes(l, &m);
  if (attr_int(l, "use_sparse_mixer", 0)) decline(l, "use_sparse_mixer is not implemented");
  if (m.kind >= SWIGLU) {
    if (fusion < APART || fusion > HALVES || !fusion != has_input(l, weight_input(&m, LINEAR)))
      decline(l, "swiglu_fusion is %" PRId64 ", but must be 0 with fc3, and 1 or 2 without",
              fusion);
    m.fusion = (Fusion)fusion;
  }
  return m;
}

// ---- Projections

// Input `index`, or with `expert` its part of it; NULL if the input is left out.
static Node *of_expert(const Mixture *m, int index, Node *expert) {
  Graph *g = m->l->g;
  Node *x = optional_input(m->l, index);
  if (!x) return NULL;
  if (!guard_equal(g, ir_dim(g, x, 0), ir_dim(g, input(m->l, 1), -1)))
    ir_fail(g, "input %d has shape %s, which lacks a part for each expert", index,
            shape_text(g, &x->shape));
  return storage_decode(g, expert ? ir_gather(g, x, expert, 0) : x, input_type(m->l, index));
}

static Node *required(const Mixture *m, int index, Node *expert) {
  input(m->l, index);  // or raises
  return of_expert(m, index, expert);
}

static Node *bias_of(const Mixture *m, int projection, Node *expert) {
  return of_expert(m, weight_input(m, projection + 1) - 1, expert);
}

static PackedWeight integer_weight(const Mixture *m, int projection, Sym *depth) {
  Graph *g = m->l->g;
  int first = weight_input(m, projection), bits = (int)m->bits[projection];
  PackedWeight w = {bits, m->block, required(m, first, NULL), required(m, first + 1, NULL),
                    of_expert(m, FIRST_ZEROS + projection, NULL)};
  if (ir_rank(w.scales) == 2 || guard_is(g, ir_dim(g, w.scales, 2), 1)) {
    w.block = (int64_t)align_up(guard_value(g, depth), BLOCK_UNIT);
    if (w.zeros && ir_rank(w.zeros) == 2)
      w.zeros = ir_unpack(g, w.zeros, bits, U8, ir_dim(g, w.bytes, 1));
  }
  if (w.block < 1) ir_fail(g, "it has scales for blocks, but no block_size");
  return w;
}

// [out, in] in float32. Float4 is stored as [in, out / 2], or has that shape and is [out, in / 2].
static Node *float_weight(const Mixture *m, int projection, Node *expert) {
  Graph *g = m->l->g;
  int first = weight_input(m, projection);
  Node *w = required(m, first, expert);
  if (m->format == FORMAT_FP8 && m->block > 0) {
    Node *scales = require_rank(g, required(m, first + 1, expert), 2, "an expert's scales");
    scales = per_block(g, scales, SHAPE(ir_dim(g, w, 0), ir_dim(g, scales, 1)), 0, m->block);
    return dequantize(g, (Quantized){w, per_block(g, scales, w->shape, 1, m->block)});
  }
  if (m->format != FORMAT_FP8) {
    w = ir_unpack(g, w, 4, U8, sym_times(g, ir_dim(g, w, 1), 2));
    w = m->packed_by_depth ? ir_reshape(g, w, SHAPE(ir_dim(g, w, 1), ir_dim(g, w, 0)))
                           : ir_move_axis(g, w, 0, 1);
    Node *scales = required(m, first + 1, expert);
    scales = per_block(g, scales, w->shape, 1, m->format == FORMAT_FP4 ? 32 : 16);
    w = dequantize(g, (Quantized){storage_decode(g, w, F4E2M1), scales});
  }
  return ir_mul(g, w, required(m, FIRST_GLOBAL_SCALE + (projection == DOWN), expert));
}

typedef struct {
  const Mixture *m;
  int projection;
} Projection;

static Node *project_by_floats(Graph *g, const void *context, Node *x, Node *expert) {
  const Projection *p = context;
  return ir_linear(g, x, ir_cast(g, float_weight(p->m, p->projection, expert), x->dtype),
                   bias_of(p->m, p->projection, expert));
}

static Node *project(const Mixture *m, int projection, Node *x) {
  Graph *g = m->l->g;
  int first = weight_input(m, projection);
  require_rank(g, input(m->l, first), 3, "the experts' weight");
  if (m->format != FORMAT_INT && m->format != FORMAT_PLAIN)
    return ir_by_expert(g, x, m->routing, project_by_floats, &(Projection){m, projection});
  PackedWeight weight = m->format == FORMAT_INT ? integer_weight(m, projection, ir_dim(g, x, 1))
                                                : (PackedWeight){.bytes = required(m, first, NULL)};
  return ir_expert_linear(g, (ExpertLinear){x, m->routing, weight, bias_of(m, projection, NULL)});
}

// `linear` is the other factor of a gated unit, or NULL.
static Node *activate(const Mixture *m, Node *x, Node *linear) {
  Graph *g = m->l->g;
  if (m->kind == RELU || m->kind == SQUARED_RELU) x = ir_with(g, OP_MAX, x, 0);
  if (m->kind == SQUARED_RELU) x = ir_mul(g, x, x);
  if (m->kind == GELU || m->kind == GEGLU) x = activation_tanh_gelu(g, x);
  if (m->kind == SILU) x = activation_swish(g, x, 1);
  if (m->kind == SWIGLU) {
    Swiglu unit = m->unit;
    if (!m->limits_activated) return ir_swiglu(g, x, linear, unit);
    x = ir_with(g, OP_MIN, activation_swish(g, x, unit.alpha), unit.limit);
    linear = ir_with(g, OP_MAX, ir_with(g, OP_MIN, linear, unit.limit), -unit.limit);
    linear = ir_with(g, OP_ADD, linear, unit.beta);
  }
  return linear ? ir_mul(g, x, linear) : x;
}

static Node *feed_forward(const Mixture *m, Node *x) {
  Graph *g = m->l->g;
  Node *up = project(m, UP, x), *linear = NULL;
  if (up->op == OP_EXPERT_LINEAR && m->fusion == INTERLEAVED && m->kind == SWIGLU &&
      !m->limits_activated && guard_is(g, sym_mod(g, ir_dim(g, up, 1), sym_int(g, 2)), 0))
    return project(m, DOWN, ir_expert_swiglu(g, up, m->unit));
  up = ir_widen(g, up);
  if (m->fusion) {
    int side = m->fusion == INTERLEAVED ? 2 : 1;
    Sym *half = sym_div(g, ir_dim(g, up, 1), sym_int(g, 2));
    Shape both = SHAPE(ir_dim(g, up, 0), half, half);
    both.dim[side] = sym_int(g, 2);
    up = ir_reshape(g, up, both);
    linear = ir_flatten(g, ir_part(g, up, side, 1, 1), 1, 3);
    up = ir_flatten(g, ir_part(g, up, side, 0, 1), 1, 3);
  } else if (has_input(m->l, weight_input(m, LINEAR))) {
    linear = ir_widen(g, project(m, LINEAR, x));
  }
  return project(m, DOWN, ir_cast(g, activate(m, up, linear), x->dtype));
}

// ---- Routing

// The shares [tokens, chosen] of the experts at `choices`, in float32.
static Node *shares(const Mixture *m, Node *logits, Node *choices) {
  Graph *g = m->l->g;
  if (m->normalizes && !has_input(m->l, MIXING))
    return ir_softmax(g, rows_of_entries(g, logits, choices), 1);
  Node *all = has_input(m->l, MIXING)
                  ? ir_reshape(g, ir_widen(g, input(m->l, MIXING)), logits->shape)
                  : ir_softmax(g, logits, 1);
  Node *taken = rows_of_entries(g, all, choices);
  if (!m->normalizes) return taken;
  Node *sum = ir_reduce(g, OP_ADD, taken, axis_bit(1));
  return ir_div(g, taken, ir_select(g, ir_with(g, OP_EQ, sum, 0), ir_float(g, F32, 1), sum));
}

// [pairs, hidden]: what the experts at `choices` [pairs] make of their tokens.
static Node *consult(Mixture *m, Node *x, Node *choices, Sym *experts) {
  Graph *g = m->l->g;
  m->routing = (Routing){choices};
  if (guard_is(g, ir_dim(g, x, 0), 1) ||
      !guard_less(g, experts, sym_times(g, ir_dim(g, choices, 0), SPARSE_EXPERTS)))
    return feed_forward(m, x);
  Node *sorted[GROUP_RESULTS];
  ir_group(g, choices, experts, sorted);
  m->routing = (Routing){sorted[GROUP_KEYS], sorted[GROUP_BOUNDS]};
  x = ir_gather(g, x, ir_div(g, sorted[GROUP_SOURCES], ir_int(g, I32, m->chosen)), 0);
  return ir_gather(g, feed_forward(m, x), sorted[GROUP_PLACES], 0);
}

static void lower_mixture(Lowering *l) {
  Mixture m = mixture_attributes(l);
  claim(l);
  Graph *g = l->g;
  Node *given = input(l, 0);
  Sym *hidden = ir_dim(g, given, -1), *experts = ir_dim(g, input(l, 1), -1);
  if (m.chosen < 1 || guard_less(g, experts, sym_int(g, m.chosen)))
    ir_fail(g, "it chooses %" PRId64 " of %" PRId64 " experts", m.chosen, experts->value);
  if (shape_is_empty(&given->shape)) {
    output(l, 0, given);
    return;
  }
  Node *x = ir_flatten(g, given, 0, ir_rank(given) - 1);
  Node *logits = ir_reshape(g, ir_widen(g, input(l, 1)), SHAPE(ir_dim(g, x, 0), experts));
  Node *choices = ir_top(g, logits, m.chosen);
  Node *y = consult(&m, x, ir_flatten(g, choices, 0, 2), experts);
  y = ir_reshape(g, ir_widen(g, y), SHAPE(ir_dim(g, x, 0), sym_int(g, m.chosen), hidden));
  y = ir_reduce(g, OP_ADD,
                ir_mul(g, y, ir_unsqueeze(g, shares(&m, logits, ir_cast(g, choices, I64)), 2)),
                axis_bit(1));
  output(l, 0, ir_reshape(g, ir_cast(g, y, given->dtype), given->shape));
}

const OnnxOp experts_ops[] = {
    {MICROSOFT, "MoE", 1, 1, 8, lower_mixture},
    {MICROSOFT, "QMoE", 1, 1, QUANTIZED_INPUTS, lower_mixture, .variant = true,
     .flags = TAKES_STORAGE},
    {0},
};
