// RNN, GRU and LSTM, and ONNX Runtime's LSTM with quantized weights.
#include <math.h>
#include <strings.h>

#include "ir/recurrence.h"
#include "onnx/activations.h"
#include "onnx/indexing.h"
#include "onnx/quantization.h"
#include "onnx/registry.h"

enum {
  X,
  W,
  R,
  BIAS,
  LENGTHS,
  FIRST_HIDDEN,
  FIRST_CELL,
  PEEPHOLES,
  W_SCALE,
  W_ZERO,
  R_SCALE,
  R_ZERO
};
enum { MOST_ACTIVATIONS = 3 };

typedef struct {
  Cell cell;
  int directions;
  bool reverse, batch_first, is_usual;
  int64_t hidden;  // 0 if the model does not say
  double clip;
  Activation activations[2][MOST_ACTIVATIONS];
  CellVariant variant;
} Layer;

static Node *activate(Graph *g, const void *context, int direction, int which, Node *x) {
  const Layer *layer = context;
  if (isfinite(layer->clip) && which < 2)
    x = ir_with(g, OP_MIN, ir_with(g, OP_MAX, x, -layer->clip), layer->clip);
  return activation_apply(g, &layer->activations[direction][which], x);
}

// Each activation that has a parameter takes the next one of that list.
static void take_parameter(const OnnxAttr *list, int *next, double *parameter) {
  if (list && *next < list->count) *parameter = list->floats[(*next)++];
}

static void read_activations(Lowering *l, Layer *layer) {
  const OnnxAttr *names = attr_find(l, "activations", ATTR_STRINGS);
  const OnnxAttr *alphas = attr_find(l, "activation_alpha", ATTR_FLOATS),
                 *betas = attr_find(l, "activation_beta", ATTR_FLOATS);
  int each = 1 + (int)layer->cell, next_alpha = 0, next_beta = 0;
  if (names && names->count && names->count < each * layer->directions)
    decline(l, "it names too few activations");
  for (int i = 0; i < each * layer->directions; i++) {
    const char *usual = i % each || layer->cell == CELL_RNN ? "Tanh" : "Sigmoid";
    const char *name = names && names->count ? names->strings[i] : usual;
    const Activation *known = activation_find(name);
    if (!known) decline(l, "activation %s is unknown", name);
    Activation *activation = &layer->activations[i / each][i % each];
    *activation = *known;
    if (known->parameters > 0) take_parameter(alphas, &next_alpha, &activation->alpha);
    if (known->parameters > 1) take_parameter(betas, &next_beta, &activation->beta);
    layer->is_usual &= !strcasecmp(name, usual);
  }
}

static void read_layer(Lowering *l, Layer *layer) {
  int direction =
      attr_choice(l, "direction", (const char *[]){"forward", "reverse", "bidirectional", NULL});
  *layer = (Layer){.cell = (Cell)l->variant,
                   .directions = direction == 2 ? 2 : 1,
                   .reverse = direction == 1,
                   .batch_first = attr_int(l, "layout", 0),
                   .hidden = attr_int(l, "hidden_size", 0),
                   .clip = attr_float(l, "clip", INFINITY),
                   .variant = {.activate = activate, .context = layer}};
  if (layer->cell == CELL_LSTM) layer->variant.coupled = attr_int(l, "input_forget", 0);
  if (layer->cell == CELL_GRU) layer->variant.resets_state = !attr_int(l, "linear_before_reset", 0);
  layer->is_usual = layer->cell != CELL_RNN && !isfinite(layer->clip) && !layer->variant.coupled &&
                    !layer->variant.resets_state && !has_input(l, PEEPHOLES);
  read_activations(l, layer);
}

static Node *fitting(Lowering *l, Node *x, const char *name, Shape shape) {
  return ir_widen(l->g, require_shape(l->g, x, shape, name));
}

// Zeros if it is left out.
static Node *operand(Lowering *l, int index, const char *name, Shape shape, bool batch_first) {
  Graph *g = l->g;
  if (!has_input(l, index)) return ir_full(g, dtype_accumulator(input_type(l, X)), shape, 0);
  return fitting(l, batch_first ? ir_move_axis(g, input(l, index), 0, 1) : input(l, index), name,
                 shape);
}

static Node *sequence_lengths(Lowering *l, Sym *steps, Sym *batch) {
  Graph *g = l->g;
  return has_input(l, LENGTHS) ? checked_lengths(g, input(l, LENGTHS), batch, steps)
                               : ir_broadcast(g, ir_sym(g, I64, steps), SHAPE(batch));
}

// Adds the two biases, but for that of a GRU's candidate's product, which goes into `extra`.
static Node *joint_bias(Lowering *l, Recurrence *r, Sym *rows, Sym *size) {
  Graph *g = l->g;
  Node *both = operand(l, BIAS, "B", SHAPE(ir_dim(g, r->hidden, 0), sym_times(g, rows, 2)), false);
  Node *recurrent = ir_slice(g, both, 1, rows, rows, 1);
  if (r->cell == CELL_GRU) {
    Sym *zero = sym_int(g, 0), *gates = sym_times(g, size, 2);
    r->extra = ir_broadcast(g, ir_unsqueeze(g, ir_slice(g, recurrent, 1, gates, size, 1), 1),
                            r->hidden->shape);
    recurrent = ir_pad(g, ir_slice(g, recurrent, 1, zero, gates, 1), 1, zero, size, NULL);
  }
  return ir_flatten(g, ir_add(g, ir_slice(g, both, 1, sym_int(g, 0), rows, 1), recurrent), 0, 2);
}

static void set_outputs(Lowering *l, const Layer *layer, const Recurrence *r, Node *states) {
  Graph *g = l->g;
  Sym *steps = ir_dim(g, r->input, 0);
  states = ir_cast(g, states, input_type(l, X));
  Node *all = ir_slice(g, states, 0, sym_int(g, 0), steps, 1);
  output(l, 0, layer->batch_first ? ir_move_axis(g, all, 2, 0) : all);
  for (int i = 0; i < 2; i++) {
    Node *last = ir_reshape(g, ir_slice(g, states, 0, sym_plus(g, steps, i), sym_int(g, 1), 1),
                            r->hidden->shape);
    // As ONNX Runtime has it, an empty sequence ends in zeros.
    if (has_input(l, LENGTHS))
      last = ir_select(g, ir_unsqueeze(g, r->lengths, 1), last, ir_float(g, last->dtype, 0));
    output(l, 1 + i, layer->batch_first ? ir_move_axis(g, last, 0, 1) : last);
  }
}

static void lower_layer(Lowering *l, Layer *layer, Node *x, Node *input_weight, Node *weight) {
  Graph *g = l->g;
  if (ir_rank(x) != 3)
    ir_fail(g, "X has shape %s, which has not three axes", shape_text(g, &x->shape));
  x = ir_widen(g, layer->batch_first ? ir_move_axis(g, x, 0, 1) : x);
  Sym *size = ir_dim(g, weight, -1), *rows = sym_times(g, size, cell_gates(layer->cell));
  Sym *directions = sym_int(g, layer->directions), *steps = ir_dim(g, x, 0),
      *batch = ir_dim(g, x, 1);
  if (layer->hidden && !guard_is(g, size, layer->hidden))
    ir_fail(g, "R has shape %s, which does not fit hidden_size", shape_text(g, &weight->shape));
  Shape state = SHAPE(directions, batch, size);
  Recurrence r = {.cell = layer->cell,
                  .reverse = layer->reverse,
                  .weight = fitting(l, weight, "R", SHAPE(directions, rows, size)),
                  .hidden = operand(l, FIRST_HIDDEN, "initial_h", state, layer->batch_first),
                  .extra = operand(l, FIRST_CELL, "initial_c", state, layer->batch_first),
                  .lengths = sequence_lengths(l, steps, batch),
                  .variant = layer->is_usual ? NULL : &layer->variant};
  if (has_input(l, PEEPHOLES))
    layer->variant.peepholes =
        operand(l, PEEPHOLES, "P", SHAPE(directions, sym_times(g, size, 3)), false);
  input_weight =
      ir_flatten(g, fitting(l, input_weight, "W", SHAPE(directions, rows, ir_dim(g, x, 2))), 0, 2);
  r.input = ir_reshape(g, ir_linear(g, x, input_weight, joint_bias(l, &r, rows, size)),
                       SHAPE(steps, batch, directions, rows));
  set_outputs(l, layer, &r, ir_recurrence(g, &r));
}

static void lower_recurrent(Lowering *l) {
  Layer layer;
  read_layer(l, &layer);
  claim(l);
  lower_layer(l, &layer, input(l, X), input(l, W), input(l, R));
}

static Node *as_if_quantized(Graph *g, Node *x) {
  return dequantize(g, quantize_dynamically(g, x));
}

// From [directions, in, out], with a scale for each direction or for each of its outputs.
static Node *dequantized_weight(Lowering *l, int index, int scale_index) {
  Node *parameters[2];
  for (int i = 0; i < 2; i++) {
    Node *given = input(l, scale_index + i);
    parameters[i] =
        ir_reshape(l->g, given,
                   SHAPE(ir_dim(l->g, given, 0),
                         shape_product(l->g, &given->shape, 1, ir_rank(given)), sym_int(l->g, 1)));
  }
  return dequantize(
      l->g, (Quantized){ir_move_axis(l->g, input(l, index), 1, 2), parameters[0], parameters[1]});
}

// The input is quantized as a whole, and the state at each step.
static void lower_quantized_lstm(Lowering *l) {
  Layer layer;
  read_layer(l, &layer);
  claim(l);
  layer.is_usual = false;
  layer.variant.before_product = as_if_quantized;
  lower_layer(l, &layer, as_if_quantized(l->g, input(l, X)), dequantized_weight(l, W, W_SCALE),
              dequantized_weight(l, R, R_SCALE));
}

const OnnxOp recurrent_ops[] = {
    {"", "RNN", 7, OPSET_REVIEWED, FIRST_HIDDEN + 1, lower_recurrent, CELL_RNN},
    {"", "GRU", 7, OPSET_REVIEWED, FIRST_HIDDEN + 1, lower_recurrent, CELL_GRU},
    {"", "LSTM", 7, OPSET_REVIEWED, PEEPHOLES + 1, lower_recurrent, CELL_LSTM},
    {MICROSOFT, "DynamicQuantizeLSTM", 1, 1, R_ZERO + 1, lower_quantized_lstm, CELL_LSTM},
    {0},
};
