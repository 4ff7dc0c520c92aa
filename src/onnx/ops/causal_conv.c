// The short causal convolution that feeds linear attention. Its state is its last input samples.
#include <inttypes.h>

#include "onnx/activations.h"
#include "onnx/attending.h"
#include "onnx/ragged.h"
#include "onnx/registry.h"

typedef struct {
  bool activates;
  int64_t dilation, captured;
} CausalConv;

static CausalConv conv_attributes(Lowering *l) {
  static const char *const activations[] = {"none", "silu", "swish", NULL};
  CausalConv conv = {attr_choice(l, "activation", activations), attr_int(l, "dilation", 1),
                     kept_tokens(l, "state_update_capacity")};
  if (conv.dilation < 1 || conv.dilation > MAX_DIMENSION)
    decline(l, "dilation is %" PRId64, conv.dilation);
  return conv;
}

static Sym *tap_count(Lowering *l) {
  return ir_dim(l->g, require_rank(l->g, input(l, 1), 3, "the weight"), 2);
}

static Sym *state_length(Lowering *l, const CausalConv *conv) {
  return sym_times(l->g, sym_plus(l->g, tap_count(l), -1), conv->dilation);
}

static Node *state_input(Lowering *l, int index, Shape shape) {
  if (!has_input(l, index)) return ir_full(l->g, input_type(l, 0), shape, 0);
  if (!shape_guard_equal(l->g, &input(l, index)->shape, &shape))
    ir_fail(l->g, "past_state has shape %s in place of %s",
            shape_text(l->g, &input(l, index)->shape), shape_text(l->g, &shape));
  return input(l, index);
}

// From `windows` [.., taps, channels] to [.., channels].
static Node *weigh(Lowering *l, const CausalConv *conv, Node *windows, Node *bias) {
  Graph *g = l->g;
  Sym *channels = ir_dim(g, windows, -1);
  uint32_t taps = axis_bit(ir_rank(windows) - 2);
  Node *weight = ir_reshape(g, ir_widen(g, input(l, 1)), SHAPE(channels, tap_count(l)));
  Node *terms = ir_mul(g, ir_widen(g, windows), ir_move_axis(g, weight, 0, 1));
  Node *y = ir_squeeze(g, ir_reduce(g, OP_ADD, terms, taps), taps);
  if (bias) y = ir_add(g, y, ir_reshape(g, ir_widen(g, bias), SHAPE(channels)));
  return ir_cast(g, conv->activates ? activation_swish(g, y, 1) : y, output_type(l, 0));
}

// The states after each of the last `window` tokens; zeros for tokens that there are not.
static Node *last_states(Graph *g, Node *all, int time, Sym *length, int64_t window) {
  Node *states[MOST_KEPT_TOKENS];
  Sym *size = sym_sub(g, ir_dim(g, all, time), length);
  for (int i = 0; i < window; i++) {
    Sym *taken = sym_plus(g, length, i + 1 - window), *zero = sym_int(g, 0);
    Node *state = ir_slice(g, all, time, sym_max(g, taken, zero), size, 1);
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

// Gives the past samples followed by `x`, and sets the present state.
static Node *with_history(Lowering *l, const Layouts *layouts, Node *x, Sym *held) {
  Graph *g = l->g;
  int time = layouts->time, state_time = layouts->state_time;
  int64_t window = layouts->window;
  Shape shape = ir_move_axis(g, x, time, state_time)->shape, slots = SHAPE(sym_int(g, window));
  shape.dim[state_time] = held;
  shape_extend(g, &slots, &shape, 0, shape.rank);
  Node *state = state_input(l, 3, window ? slots : shape);
  if (window) state = ir_reshape(g, ir_part(g, state, 0, window - 1, 1), shape);
  Node *all = ir_concat2(g, ir_move_axis(g, state, state_time, time), x, time);
  Node *states = last_states(g, all, time, ir_dim(g, x, time), max64(window, 1));
  output(l, 1,
         ir_reshape(g, ir_move_axis(g, states, 1 + time, 1 + state_time), window ? slots : shape));
  return all;
}

static void lower_causal_conv(Lowering *l) {
  CausalConv conv = conv_attributes(l);
  Layouts layouts = layout_attributes(l);
  claim(l);
  Graph *g = l->g;
  Node *x = chosen_channels(l, &layouts);
  Sym *length = ir_dim(g, x, layouts.time), *reach = state_length(l, &conv);
  Sym *held = layouts.history ? sym_int(g, layouts.history) : reach;
  if (guard_less(g, held, reach))
    ir_fail(g, "state_length is %" PRId64 ", but the taps reach back %" PRId64, held->value,
            reach->value);
  Node *all = with_history(l, &layouts, x, held);
  all = ir_flatten(g, ir_move_axis(g, all, layouts.time, 1), 2, ir_rank(all));
  Node *seen = ir_slice(g, all, 1, sym_sub(g, held, reach), sym_add(g, reach, length), 1);
  Node *windows =
      ir_windows(g, seen, 1, length, tap_count(l), sym_int(g, 1), sym_int(g, conv.dilation));
  Node *y = weigh(l, &conv, windows, optional_input(l, 2));
  output(l, 0, ir_reshape(g, ir_move_axis(g, y, 1, layouts.time), x->shape));
  if (!has_output(l, 2)) return;
  Sym *capacity = sym_int(g, conv.captured), *taken = sym_min(g, length, capacity);
  Node *first = ir_slice(g, all, 1, held, taken, 1);
  output(l, 2, ir_pad(g, first, 1, sym_int(g, 0), sym_sub(g, capacity, taken), NULL));
}

// The samples at `offsets` [n, m] of each of the n `sequences`; negative ones are in its state.
static Node *samples(Graph *g, Node *x, Node *state, const Ragged *r, Node *sequences,
                     Node *offsets) {
  Node *all = ir_concat2(g, x, ir_flatten(g, ir_move_axis(g, state, 1, 2), 0, 2), 0);
  sequences = ir_unsqueeze(g, sequences, 1);
  Node *held = ir_mul(g, ir_with(g, OP_ADD, sequences, 1), ir_sym(g, I64, ir_dim(g, state, 2)));
  Node *origin =
      ir_select(g, ir_with(g, OP_LT, offsets, 0), ir_add(g, held, ir_sym(g, I64, ir_dim(g, x, 0))),
                ir_gather(g, r->starts, sequences, 0));
  return ir_gather(g, all, clamp_below(g, ir_add(g, origin, offsets), ir_dim(g, all, 0)), 0);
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
  if (!shape_guard_equal(g, &mask->shape, &SHAPE(tokens, one)))
    ir_fail(g, "previous_mask has shape %s in place of [tokens, 1]", shape_text(g, &mask->shape));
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
  CausalConv conv = conv_attributes(l);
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
  Sym *batch = ir_dim(g, r.counts, 0), *held = state_length(l, &conv);
  Node *state = state_input(l, 4, SHAPE(batch, ir_dim(g, x, 1), held));
  Node *reach = ir_sym(g, I64, held), *each = ir_iota(g, I64, batch);
  Node *taps = ir_mul(g, ir_iota(g, I64, tap_count(l)), ir_int(g, I64, conv.dilation));
  taps = ir_add(g, ir_unsqueeze(g, ir_sub(g, r.offset, reach), 1), taps);
  Node *windows = samples(g, x, state, &r, r.sequence, taps);
  output(l, 0,
         is_dynamic ? weigh_dynamically(l, windows, group, first_delta)
                    : weigh(l, &conv, windows, optional_input(l, 3)));
  Node *last = ir_add(g, ir_unsqueeze(g, ir_sub(g, r.counts, reach), 1), ir_iota(g, I64, held));
  output(l, 1, ir_move_axis(g, samples(g, x, state, &r, each, last), 1, 2));
  if (!has_output(l, 2)) return;
  Node *slots = ir_iota(g, I64, sym_int(g, conv.captured));
  Node *first = samples(g, x, state, &r, each, slots);
  output(l, 2, zero_unless(g, captured_slots(l, 5, r.counts, conv.captured), first));
}

const OnnxOp causal_conv_ops[] = {
    {"", "CausalConvWithState", 27, OPSET_REVIEWED, 4, lower_causal_conv},
    {MICROSOFT, "CausalConvWithState", 1, 1, 4, lower_causal_conv},
    {MICROSOFT, "VarlenCausalConvWithState", 1, 1, 8, lower_ragged_causal_conv},
    {0},
};
