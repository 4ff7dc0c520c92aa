// The short causal convolution that feeds linear attention. Its state is its last input samples.
#include <inttypes.h>

#include "ir/causal_conv.h"
#include "onnx/attending.h"
#include "onnx/ragged.h"
#include "onnx/registry.h"

typedef struct {
  bool activates;
  int64_t dilation, captured;
} Settings;

static Settings conv_attributes(Lowering *l) {
  static const char *const activations[] = {"none", "silu", "swish", NULL};
  Settings conv = {attr_choice(l, "activation", activations), attr_int(l, "dilation", 1),
                   kept_tokens(l, "state_update_capacity")};
  if (conv.dilation < 1 || conv.dilation > MAX_DIMENSION)
    decline(l, "dilation is %" PRId64, conv.dilation);
  return conv;
}

static Sym *tap_count(Lowering *l) {
  return ir_dim(l->g, require_rank(l->g, input(l, 1), 3, "the weight"), 2);
}

static Sym *state_length(Lowering *l, const Settings *conv) {
  return sym_times(l->g, sym_plus(l->g, tap_count(l), -1), conv->dilation);
}

static Node *state_input(Lowering *l, int index, Shape shape) {
  if (!has_input(l, index)) return ir_full(l->g, input_type(l, 0), shape, 0);
  return require_shape(l->g, input(l, index), shape, "past_state");
}

// The operands but for the state and the bounds. `x` is [batch, length, channels].
static CausalConv conv_of(Lowering *l, const Settings *conv, Node *x, Node *bias) {
  Graph *g = l->g;
  Shape channels = SHAPE(ir_dim(g, x, 2));
  Node *weight = ir_reshape(g, ir_cast(g, input(l, 1), F32), SHAPE(channels.dim[0], tap_count(l)));
  bias = bias ? ir_reshape(g, ir_cast(g, bias, F32), channels) : ir_full(g, F32, channels, 0);
  return (CausalConv){x, ir_move_axis(g, weight, 0, 1), bias, .dilation = conv->dilation,
                      .activates = conv->activates};
}

// The states after each of the last `window` tokens; zeros for tokens that there are not.
static Node *last_states(Graph *g, Node *all, Sym *length, int64_t window) {
  Node *states[MOST_KEPT_TOKENS];
  Sym *size = sym_sub(g, ir_dim(g, all, 1), length);
  for (int i = 0; i < window; i++) {
    Sym *taken = sym_plus(g, length, i + 1 - window), *zero = sym_int(g, 0);
    Node *state = ir_slice(g, all, 1, sym_max(g, taken, zero), size, 1);
    if (i + 1 < window) state = zero_unless(g, ir_sym(g, BOOL, sym_less(g, zero, taken)), state);
    states[i] = ir_unsqueeze(g, state, 0);
  }
  return ir_concat(g, states, (int)window, 0);
}

// What CausalConvWithState has beyond the form with variable lengths.
typedef struct {
  int time, state_time;  // the axes of the samples
  int64_t window, history, channels, first_channel;
} Layouts;

static int64_t size_attribute(Lowering *l, const char *name) {
  int64_t size = attr_int(l, name, 0);
  if (size < 0 || size > MAX_DIMENSION) decline(l, "%s is %" PRId64, name, size);
  return size;
}

static Layouts layout_attributes(Lowering *l) {
  bool channels_last = attr_int(l, "channels_last", 0);
  int64_t state_last = attr_int(l, "state_channels_last", -1);
  Layouts layouts = {channels_last ? 1 : 2,
                     (state_last == -1 ? channels_last : state_last) ? 1 : 2,
                     kept_tokens(l, "state_window"),
                     size_attribute(l, "state_length"),
                     size_attribute(l, "input_channels"),
                     size_attribute(l, "input_channel_offset")};
  if (attr_int(l, "ndim", 1) != 1)
    decline(l, "the schema defines neither padding nor a state for more than one spatial axis");
  if (!channels_last && (layouts.channels || layouts.first_channel))
    decline(l, "a slice of the channels needs channels_last");
  return layouts;
}

static Node *chosen_channels(Lowering *l, const Layouts *layouts) {
  Graph *g = l->g;
  Node *x = input(l, 0);
  if (layouts->time == 2 || layouts->state_time == 2) require_rank(g, x, 3, "the input");
  if (!layouts->channels && !layouts->first_channel) return x;
  Sym *all = ir_dim(g, require_rank(g, x, 3, "the input"), 2);
  Sym *count = layouts->channels ? sym_int(g, layouts->channels) : all;
  if (guard_less(g, all, sym_plus(g, count, layouts->first_channel)))
    ir_fail(g, "an input of shape %s lacks %" PRId64 " channels from input_channel_offset %" PRId64,
            shape_text(g, &x->shape), count->value, layouts->first_channel);
  return ir_slice(g, x, 2, sym_int(g, layouts->first_channel), count, 1);
}

// As [batch, held, channels]. `out_shape` receives that of the present state.
static Node *past_samples(Lowering *l, const Layouts *layouts, Node *x, Sym *held,
                          Shape *out_shape) {
  Graph *g = l->g;
  int64_t window = layouts->window;
  Shape shape = ir_move_axis(g, x, layouts->time, layouts->state_time)->shape;
  Shape slots = SHAPE(sym_int(g, window));
  shape.dim[layouts->state_time] = held;
  shape_extend(g, &slots, &shape, 0, shape.rank);
  *out_shape = window ? slots : shape;
  Node *state = state_input(l, 3, *out_shape);
  if (window) state = ir_reshape(g, ir_part(g, state, 0, window - 1, 1), shape);
  return ir_flatten(g, ir_move_axis(g, state, layouts->state_time, 1), 2, shape.rank);
}

static void lower_causal_conv(Lowering *l) {
  Settings conv = conv_attributes(l);
  Layouts layouts = layout_attributes(l);
  claim(l);
  Graph *g = l->g;
  Node *x = chosen_channels(l, &layouts);
  Sym *length = ir_dim(g, x, layouts.time), *reach = state_length(l, &conv);
  Sym *held = layouts.history ? sym_int(g, layouts.history) : reach;
  if (guard_less(g, held, reach))
    ir_fail(g, "state_length is %" PRId64 ", but the taps reach back %" PRId64, held->value,
            reach->value);
  Shape shape;
  Node *past = past_samples(l, &layouts, x, held, &shape), *results[CAUSAL_RESULTS];
  Node *rows = ir_flatten(g, ir_move_axis(g, x, layouts.time, 1), 2, ir_rank(x));
  CausalConv c = conv_of(l, &conv, rows, optional_input(l, 2));
  c.state = ir_move_axis(g, ir_slice(g, past, 1, sym_sub(g, held, reach), reach, 1), 1, 2);
  ir_causal_conv(g, c, results);
  output(l, 0, ir_reshape(g, ir_move_axis(g, results[CAUSAL_OUTPUT], 1, layouts.time), x->shape));
  Node *present =
      layouts.window || !guard_equal(g, held, reach)
          ? last_states(g, ir_concat2(g, past, rows, 1), length, max64(layouts.window, 1))
          : ir_move_axis(g, results[CAUSAL_STATE], 1, 2);
  output(l, 1, ir_reshape(g, ir_move_axis(g, present, -2, layouts.state_time - 3), shape));
  if (!has_output(l, 2)) return;
  Sym *zero = sym_int(g, 0), *capacity = sym_int(g, conv.captured),
      *taken = sym_min(g, length, capacity);
  Node *first = ir_slice(g, rows, 1, zero, taken, 1);
  output(l, 2, ir_pad(g, first, 1, zero, sym_sub(g, capacity, taken), NULL));
}

// Computed in float32 and then rounded, so that no back end carries more digits on.
static Node *rounded(Graph *g, Op op, Node *a, Node *b) {
  return ir_cast(g, ir_binary(g, op, ir_widen(g, a), ir_widen(g, b)), a->dtype);
}

// Two taps, to which each token adds a delta for each `group` of channels. `windows` is
// [tokens, 2, channels]. The schema fixes the order of the operations, and that each one rounds.
static Node *weigh_dynamically(Lowering *l, Node *windows, int64_t group, int64_t first_delta) {
  Graph *g = l->g;
  Sym *tokens = ir_dim(g, windows, 0), *channels = ir_dim(g, windows, 2), *one = sym_int(g, 1);
  Sym *size = sym_int(g, group), *groups = sym_div(g, channels, size), *two = sym_int(g, 2);
  Node *deltas = require_rank(g, input(l, 6), 3, "kernel_delta"), *mask = input(l, 7);
  if (!guard_is(g, tap_count(l), 2) || !guard_equal(g, sym_mul(g, groups, size), channels))
    ir_fail(g, "kernel_delta needs two taps and whole groups, but the weight has shape %s",
            shape_text(g, &input(l, 1)->shape));
  if (!shape_guard_equal(g, &deltas->shape, &SHAPE(tokens, ir_dim(g, deltas, 1), groups)) ||
      guard_less(g, ir_dim(g, deltas, 1), sym_int(g, first_delta + 2)))
    ir_fail(g, "kernel_delta has shape %s in place of [tokens, delta_offset + 2 or more, groups]",
            shape_text(g, &deltas->shape));
  require_shape(g, mask, SHAPE(tokens, one), "previous_mask");
  Node *weight = ir_reshape(g, input(l, 1), SHAPE(groups, size, two)), *products[2];
  for (int tap = 0; tap < 2; tap++) {
    Node *base = ir_reshape(g, ir_part(g, weight, 2, tap, 1), SHAPE(groups, size));
    Node *delta = ir_move_axis(g, ir_part(g, deltas, 1, first_delta + 1 - tap, 1), 1, 2);
    products[tap] = rounded(g, OP_MUL, ir_flatten(g, rounded(g, OP_ADD, base, delta), 1, 3),
                            ir_flatten(g, ir_part(g, windows, 1, tap, 1), 1, 3));
  }
  return rounded(g, OP_ADD, products[1], rounded(g, OP_MUL, products[0], mask));
}

static void lower_ragged_causal_conv(Lowering *l) {
  Settings conv = conv_attributes(l);
  int64_t group = attr_int(l, "group_size", 1), first_delta = size_attribute(l, "delta_offset");
  bool is_dynamic = has_input(l, 6) || has_input(l, 7);
  if (is_dynamic && (group < 1 || group > MAX_DIMENSION))
    decline(l, "group_size is %" PRId64, group);
  if (is_dynamic && (has_input(l, 6) != has_input(l, 7) || has_input(l, 3) || conv.activates ||
                     conv.dilation > 1))
    decline(l, "kernel_delta goes with previous_mask, and with no bias, activation or dilation");
  claim(l);
  Graph *g = l->g;
  Node *x = require_rank(g, input(l, 0), 2, "the input");
  Ragged r = ragged_of_bounds(g, input(l, 2), ir_dim(g, x, 0));
  CausalConv c = conv_of(l, &conv, ir_unsqueeze(g, x, 0), optional_input(l, 3));
  c.state = state_input(l, 4, SHAPE(ir_size(g, r.counts), ir_dim(g, x, 1), state_length(l, &conv)));
  c.bounds = rising_bounds(g, &r);
  Node *results[CAUSAL_RESULTS];
  ir_causal_conv(g, c, results);
  output(l, 0,
         is_dynamic
             ? weigh_dynamically(l, ir_flatten(g, causal_windows(g, &c), 0, 2), group, first_delta)
             : ir_flatten(g, results[CAUSAL_OUTPUT], 0, 2));
  output(l, 1, results[CAUSAL_STATE]);
  if (has_output(l, 2))
    output(l, 2,
           captured_rows(
               g, x, &r,
               captured_slots(g, conv.captured ? input(l, 5) : r.counts, r.counts, conv.captured)));
}

const OnnxOp causal_conv_ops[] = {
    {"", "CausalConvWithState", 27, OPSET_REVIEWED, 4, lower_causal_conv},
    {MICROSOFT, "CausalConvWithState", 1, 1, 4, lower_causal_conv},
    {MICROSOFT, "VarlenCausalConvWithState", 1, 1, 8, lower_ragged_causal_conv},
    {0},
};
