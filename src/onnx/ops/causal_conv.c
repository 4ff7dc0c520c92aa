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

static void lower_causal_conv(Lowering *l) {
  static const char *const unused[] = {"state_length", "input_channels", "input_channel_offset"};
  CausalConv conv = conv_attributes(l);
  bool channels_last = attr_int(l, "channels_last", 0);
  int64_t window = kept_tokens(l, "state_window"), layout = attr_int(l, "state_channels_last", -1);
  for (int i = 0; i < COUNT_OF(unused); i++)
    if (attr_int(l, unused[i], 0)) decline(l, "%s is not implemented", unused[i]);
  if (attr_int(l, "ndim", 1) != 1) decline(l, "more than one spatial axis is not implemented");
  if (layout != -1 && layout != channels_last)
    decline(l, "a state in another layout than the input's is not implemented");
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  int time = channels_last ? 1 : 2;
  Sym *length = ir_dim(g, x, time), *zero = sym_int(g, 0);
  Shape shape = x->shape, slots = SHAPE(sym_int(g, window));
  shape.dim[time] = state_length(l, &conv);
  shape_extend(g, &slots, &shape, 0, shape.rank);
  Node *state = state_input(l, 3, window ? slots : shape);
  if (window) state = ir_reshape(g, ir_part(g, state, 0, window - 1, 1), shape);
  Node *all = ir_concat2(g, state, x, time);
  output(
      l, 1,
      ir_reshape(g, last_states(g, all, time, length, max64(window, 1)), window ? slots : shape));
  all = channels_last ? ir_flatten(g, all, 2, ir_rank(all))
                      : ir_move_axis(g, require_rank(g, all, 3, "the input"), 1, 2);
  Node *windows =
      ir_windows(g, all, 1, length, tap_count(l), sym_int(g, 1), sym_int(g, conv.dilation));
  Node *y = weigh(l, &conv, windows, optional_input(l, 2));
  output(l, 0, ir_reshape(g, ir_move_axis(g, y, 1, time), x->shape));
  if (!has_output(l, 2)) return;
  Sym *capacity = sym_int(g, conv.captured), *taken = sym_min(g, length, capacity);
  Node *first = ir_slice(g, all, 1, shape.dim[time], taken, 1);
  output(l, 2, ir_pad(g, first, 1, zero, sym_sub(g, capacity, taken), NULL));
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

static void lower_ragged_causal_conv(Lowering *l) {
  CausalConv conv = conv_attributes(l);
  attr_ignore(l, "group_size");  // these two belong to kernel_delta
  attr_ignore(l, "delta_offset");
  if (has_input(l, 6) || has_input(l, 7))
    decline(l, "kernel_delta and previous_mask are not implemented");
  claim(l);
  Graph *g = l->g;
  Node *x = require_rank(g, input(l, 0), 2, "the input");
  Ragged r = ragged_of_bounds(g, input(l, 2), ir_dim(g, x, 0));
  Sym *batch = ir_dim(g, r.counts, 0), *held = state_length(l, &conv);
  Node *state = state_input(l, 4, SHAPE(batch, ir_dim(g, x, 1), held));
  Node *reach = ir_sym(g, I64, held), *each = ir_iota(g, I64, batch);
  Node *taps = ir_mul(g, ir_iota(g, I64, tap_count(l)), ir_int(g, I64, conv.dilation));
  taps = ir_add(g, ir_unsqueeze(g, ir_sub(g, r.offset, reach), 1), taps);
  output(l, 0, weigh(l, &conv, samples(g, x, state, &r, r.sequence, taps), optional_input(l, 3)));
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
