// Layers that carry a state of fixed size from token to token: linear attention under the gated
// delta rule, and the short causal convolution that feeds it. All of it computes in float32.
#include <inttypes.h>
#include <math.h>

#include "onnx/activations.h"
#include "onnx/attending.h"
#include "onnx/registry.h"

// For each token: state *= exp(decay); u = beta * (value - key . state), or the value itself
// without `beta`; state += key u^T; output = query . state.
typedef struct {
  Node *query, *key, *value;  // [batch, length, heads, size]; the value has the state's heads
  Node *decay, *beta;         // [batch, length, heads or 1, key size or 1], or NULL
  Node *state;                // [batch, heads, key size, value size], or NULL for zeros
  double scale;               // 0 for 1 / sqrt(key size)
} Recurrence;

typedef enum { RULE_GATED_DELTA, RULE_LINEAR, RULE_GATED, RULE_DELTA } Rule;

static Rule update_rule(Lowering *l) {
  static const char *const rules[] = {"gated_delta", "linear", "gated", "delta", NULL};
  attr_ignore(l, "chunk_size");
  return (Rule)attr_choice(l, "update_rule", rules);
}

static bool is_gated(Rule rule) { return rule == RULE_GATED || rule == RULE_GATED_DELTA; }
static bool is_delta(Rule rule) { return rule == RULE_DELTA || rule == RULE_GATED_DELTA; }

static Node *repeat_heads(Graph *g, Node *x, Sym *heads) {
  Sym *const *dim = x->shape.dim;
  if (guard_is(g, dim[2], 0) || !guard_is(g, sym_mod(g, heads, dim[2]), 0))
    ir_fail(g, "%" PRId64 " heads do not divide %" PRId64, dim[2]->value, heads->value);
  Shape spread = SHAPE(dim[0], dim[1], dim[2], sym_div(g, heads, dim[2]), dim[3]);
  return ir_flatten(g, ir_broadcast(g, ir_unsqueeze(g, x, 3), spread), 2, 4);
}

static void take_token(Graph *g, void *context, Node *index, Node **values) {
  const Recurrence *r = context;
  Node *state = values[0], *key = ir_unsqueeze(g, ir_gather(g, r->key, index, 1), 3);
  Node *update = ir_unsqueeze(g, ir_gather(g, r->value, index, 1), 2);
  if (r->decay)
    state =
        ir_mul(g, state, ir_unary(g, OP_EXP, ir_unsqueeze(g, ir_gather(g, r->decay, index, 1), 3)));
  if (r->beta) {
    Node *recalled = ir_reduce(g, OP_ADD, ir_mul(g, key, state), axis_bit(2));
    update =
        ir_mul(g, ir_unsqueeze(g, ir_gather(g, r->beta, index, 1), 3), ir_sub(g, update, recalled));
  }
  values[0] = state = ir_add(g, state, ir_mul(g, key, update));
  Sym *const *dim = state->shape.dim;
  Shape grouped = SHAPE(dim[0], dim[1], sym_div(g, ir_dim(g, r->query, 2), dim[1]), dim[2]);
  Node *query = ir_reshape(g, ir_gather(g, r->query, index, 1), grouped);
  values[1] = ir_flatten(g, ir_matmul(g, query, state), 1, 3);
}

// Gives [batch, length, the larger number of heads, value size], and replaces the state.
static Node *recur(Graph *g, Recurrence *r) {
  Sym *const *dim = r->value->shape.dim;
  Sym *size = ir_dim(g, r->query, 3), *heads = sym_max(g, dim[2], ir_dim(g, r->query, 2));
  Shape keys = SHAPE(dim[0], dim[1], dim[2], size), state = SHAPE(dim[0], dim[2], size, dim[3]);
  repeat_heads(g, r->value, heads);  // or raises
  r->query = ir_broadcast(g, repeat_heads(g, ir_widen(g, r->query), heads),
                          SHAPE(dim[0], dim[1], heads, size));
  r->key = ir_broadcast(g, repeat_heads(g, ir_widen(g, r->key), dim[2]), keys);
  r->value = ir_widen(g, r->value);
  Node **gates[] = {&r->decay, &r->beta};
  for (int i = 0; i < 2; i++) {
    if (!*gates[i]) continue;
    keys.dim[3] = i || guard_is(g, ir_dim(g, *gates[i], 3), 1) ? sym_int(g, 1) : size;
    *gates[i] = ir_broadcast(g, ir_widen(g, *gates[i]), keys);
  }
  if (r->state && !shape_guard_equal(g, &r->state->shape, &state))
    ir_fail(g, "the state has shape %s in place of %s (key size before value size)",
            shape_text(g, &r->state->shape), shape_text(g, &state));
  r->state = r->state ? ir_widen(g, r->state) : ir_full(g, F32, state, 0);
  if (guard_is(g, dim[1], 0)) return ir_full(g, F32, SHAPE(dim[0], dim[1], heads, dim[3]), 0);
  Node *values[2] = {r->state};
  if (guard_is(g, dim[1], 1)) {
    take_token(g, r, ir_int(g, I64, 0), values);
    values[1] = ir_unsqueeze(g, values[1], 0);
  } else {
    ir_loop(g, dim[1], values, 1, 1, take_token, r);
  }
  r->state = values[0];
  double scale = r->scale ? r->scale : 1 / sqrt((double)guard_value(g, size));
  return ir_with(g, OP_MUL, ir_move_axis(g, values[1], 0, 1), scale);
}

static void output_as_declared(Lowering *l, int index, Node *x) {
  if (has_output(l, index)) output(l, index, ir_cast(l->g, x, output_type(l, index)));
}

static Node *token_rows(Lowering *l, int index) {
  return require_rank(l->g, input(l, index), 3, "an input with a row for each token");
}

static void lower_linear_attention(Lowering *l) {
  int64_t query_heads = attr_int(l, "q_num_heads", 0), heads = attr_int(l, "kv_num_heads", 0);
  Rule rule = update_rule(l);
  Recurrence r = {.scale = attr_float(l, "scale", 0)};
  if (attr_int(l, "state_window", 0)) decline(l, "state_window is not implemented");
  if (has_output(l, 2)) decline(l, "the states of all tokens are not implemented");
  claim(l);
  Graph *g = l->g;
  r.query = split_heads(g, token_rows(l, 0), query_heads);
  Sym *key_heads = sym_div(g, ir_dim(g, token_rows(l, 1), 2), ir_dim(g, r.query, 3));
  r.key = split_heads(g, input(l, 1), guard_value(g, key_heads));
  r.value = split_heads(g, token_rows(l, 2), heads);
  r.state = optional_input(l, 3);
  if (is_gated(rule)) r.decay = split_heads(g, token_rows(l, 4), heads);
  if (is_delta(rule)) r.beta = ir_unsqueeze(g, token_rows(l, 5), 3);
  output_as_declared(l, 0, merge_heads(g, recur(g, &r)));
  output_as_declared(l, 1, r.state);
}

// ---- GatedDeltaNet

typedef enum { GATE_NONE, GATE_SOFTPLUS, GATE_QWEN, GATE_SIGMOID, GATE_KDA } Gate;

static Node *unit_length(Graph *g, Node *x) {
  x = ir_widen(g, x);
  Node *squares = ir_reduce(g, OP_ADD, ir_mul(g, x, x), axis_bit(ir_rank(x) - 1));
  return ir_div(g, x, ir_unary(g, OP_SQRT, ir_with(g, OP_ADD, squares, 1e-12)));
}

// `raw` is [tokens, heads, key size or 1].
static Node *activate_decay(Lowering *l, Node *raw, Gate gate, double lower_bound) {
  Graph *g = l->g;
  if (gate == GATE_NONE) return raw;
  int64_t heads = guard_value(g, ir_dim(g, raw, 1));
  Node *rate = ir_unary(g, OP_EXP, split_heads(g, input(l, 7), heads));
  Node *x =
      ir_add(g, raw, split_heads(g, ir_flatten(g, input(l, 8), 0, ir_rank(input(l, 8))), heads));
  if (gate < GATE_SIGMOID) return ir_mul(g, ir_unary(g, OP_NEG, rate), activation_softplus(g, x));
  return ir_with(g, OP_MUL, ir_unary(g, OP_SIGMOID, ir_mul(g, rate, x)), lower_bound);
}

// Each as [tokens, heads, size]. Gives the axes that spell the tokens.
static Shape take_tokens(Lowering *l, Recurrence *r) {
  Graph *g = l->g;
  Node **parts[] = {&r->query, &r->key, &r->value};
  Shape tokens = input(l, 0)->shape;
  tokens.rank -= has_input(l, 1) ? 2 : 1;
  if (tokens.rank != 1 && tokens.rank != 2)
    ir_fail(g, "the query has shape %s", shape_text(g, &input(l, 0)->shape));
  if (has_input(l, 1)) {
    for (int i = 0; i < 3; i++)
      *parts[i] = ir_flatten(g, require_rank(g, input(l, i), tokens.rank + 2, "a key or value"), 0,
                             tokens.rank);
    return tokens;
  }
  Node *packed = ir_flatten(g, input(l, 0), 0, tokens.rank);
  Sym *const *dim = require_rank(g, input(l, 6), 4, "initial_state")->shape.dim;
  Sym *values = sym_mul(g, dim[1], dim[2]), *keys = sym_sub(g, ir_dim(g, packed, 1), values);
  Sym *heads = sym_div(g, keys, sym_times(g, dim[3], 2));
  Node *both = ir_reshape(g, ir_slice(g, packed, 1, sym_int(g, 0), keys, 1),
                          SHAPE(ir_dim(g, packed, 0), sym_times(g, heads, 2), dim[3]));
  r->query = ir_slice(g, both, 1, sym_int(g, 0), heads, 1);
  r->key = ir_slice(g, both, 1, heads, heads, 1);
  r->value = split_heads(g, ir_slice(g, packed, 1, keys, values, 1), guard_value(g, dim[1]));
  return tokens;
}

// Sequences of one length.
static Node *recur_evenly(Graph *g, Recurrence *r, Sym *batch) {
  Node **parts[] = {&r->query, &r->key, &r->value, &r->decay, &r->beta};
  for (int i = 0; i < COUNT_OF(parts); i++) {
    if (!*parts[i]) continue;
    Sym *const *dim = (*parts[i])->shape.dim;
    *parts[i] = ir_reshape(g, *parts[i], SHAPE(batch, sym_div(g, dim[0], batch), dim[1], dim[2]));
  }
  return ir_flatten(g, recur(g, r), 0, 2);
}

// Sequences that start at `bounds`. They are padded with tokens of zeros, which keep the state.
static Node *recur_ragged(Lowering *l, Recurrence *r, Node *bounds) {
  Graph *g = l->g;
  Sym *zero = sym_int(g, 0), *one = sym_int(g, 1), *tokens = ir_dim(g, r->value, 0);
  Sym *batch = sym_plus(g, ir_dim(g, bounds, 0), -1);
  bounds = ir_cast(g, bounds, I64);
  Node *before = ir_pad(g, bounds, 0, one, zero, NULL);
  Node *steps = ir_sub(g, ir_pad(g, bounds, 0, zero, one, ir_sym(g, I64, tokens)), before);
  Node *place = ir_iota(g, I64, ir_dim(g, steps, 0));
  Node *is_inner = ir_binary(g, OP_AND, ir_cast(g, place, BOOL),
                             ir_binary(g, OP_LE, place, ir_sym(g, I64, batch)));
  Node *ok = ir_select(g, is_inner, ir_binary(g, OP_LE, ir_int(g, I64, 0), steps),
                       ir_with(g, OP_EQ, steps, 0));
  Node *faults = ir_reduce(g, OP_ADD, ir_cast(g, ir_unary(g, OP_NOT, ok), I64), axis_bit(0));
  Syms read = read_syms(l, ir_concat2(g, faults, ir_reduce(g, OP_MAX, steps, axis_bit(0)), 0));
  if (!guard_is(g, read.items[0], 0))
    ir_fail(g, "cu_seqlens does not rise from 0 to the number of tokens, %" PRId64, tokens->value);
  Sym *longest = read.items[1];
  Node *starts = ir_slice(g, bounds, 0, zero, batch, 1),
       *ends = ir_slice(g, bounds, 0, one, batch, 1);
  Node *rows = ir_add(g, ir_unsqueeze(g, starts, 1), ir_iota(g, I64, longest));
  rows = ir_select(g, ir_binary(g, OP_LT, rows, ir_unsqueeze(g, ends, 1)), rows,
                   ir_sym(g, I64, tokens));
  Node **parts[] = {&r->query, &r->key, &r->value, &r->decay, &r->beta};
  for (int i = 0; i < COUNT_OF(parts); i++) {
    if (!*parts[i]) continue;
    if (!guard_equal(g, ir_dim(g, *parts[i], 0), tokens))
      ir_fail(g, "the inputs differ in their number of tokens");
    *parts[i] = ir_gather(g, ir_pad(g, *parts[i], 0, zero, one, NULL), rows, 0);
  }
  // Each token lies further on by the padding of all sequences that end before it.
  Node *token = ir_iota_along(g, I64, tokens, 0, 2);
  Node *padding =
      ir_select(g, ir_binary(g, OP_LE, ends, token),
                ir_sub(g, ir_sym(g, I64, longest), ir_sub(g, ends, starts)), ir_int(g, I64, 0));
  Node *places = ir_add(g, token, ir_reduce(g, OP_ADD, padding, axis_bit(1)));
  return ir_gather(g, ir_flatten(g, recur(g, r), 0, 2), ir_flatten(g, places, 0, 2), 0);
}

static void lower_gated_delta_net(Lowering *l) {
  static const char *const gates[] = {"none", "softplus", "qwen", "sigmoid", "kda", NULL};
  static const char *const betas[] = {"none", "sigmoid", NULL};
  Rule rule = update_rule(l);
  Gate gate = (Gate)attr_choice(l, "gate_activation", gates);
  bool squashes = attr_choice(l, "beta_activation", betas),
       normalizes = attr_int(l, "qk_l2_norm", 0);
  double lower_bound = attr_float(l, "gate_lower_bound", -5);
  Recurrence r = {.scale = attr_float(l, "scale", 0)};
  if (attr_int(l, "state_update_capacity", 0) || has_input(l, 9) || has_output(l, 2))
    decline(l, "capturing state updates is not implemented");
  claim(l);
  Graph *g = l->g;
  Shape tokens = take_tokens(l, &r);
  if (normalizes) r.query = unit_length(g, r.query), r.key = unit_length(g, r.key);
  Shape by_head = SHAPE(ir_dim(g, r.value, 0), ir_dim(g, r.value, 1), sym_int(g, 1));
  if (is_delta(rule)) {
    r.beta = has_input(l, 5) ? ir_reshape(g, input(l, 5), by_head) : ir_full(g, F32, by_head, 1);
    if (squashes && has_input(l, 5)) r.beta = ir_unary(g, OP_SIGMOID, r.beta);
  }
  if (is_gated(rule)) {
    if (ir_rank(input(l, 4)) > tokens.rank + 1) by_head.dim[2] = ir_dim(g, r.key, 2);
    r.decay = activate_decay(l, ir_reshape(g, input(l, 4), by_head), gate, lower_bound);
  }
  if (has_input(l, 6))
    r.state = ir_move_axis(g, require_rank(g, input(l, 6), 4, "initial_state"), 2, 3);
  Sym *batch = tokens.rank == 2 ? tokens.dim[0] : r.state ? ir_dim(g, r.state, 0) : sym_int(g, 1);
  Node *y = has_input(l, 3) ? recur_ragged(l, &r, require_rank(g, input(l, 3), 1, "cu_seqlens"))
                            : recur_evenly(g, &r, batch);
  shape_extend(g, &tokens, &y->shape, 1, 3);
  output_as_declared(l, 0, ir_reshape(g, y, tokens));
  output_as_declared(l, 1, ir_move_axis(g, r.state, 2, 3));
}

// ---- The operators around the recurrence

static void lower_linear_attention_gate(Lowering *l) {
  claim(l);
  Graph *g = l->g;
  Node *x = ir_widen(g, input(l, 0));
  x = ir_add(g, x, ir_broadcast(g, input(l, 1), x->shape));
  output_as_declared(l, 0,
                     ir_mul(g, ir_broadcast(g, input(l, 2), x->shape), activation_softplus(g, x)));
  if (has_output(l, 1)) output_as_declared(l, 1, ir_unary(g, OP_SIGMOID, ir_widen(g, input(l, 3))));
}

static void lower_causal_conv(Lowering *l) {
  static const char *const activations[] = {"none", "silu", "swish", NULL};
  static const char *const unused[] = {"state_window", "state_update_capacity", "state_length",
                                       "input_channels", "input_channel_offset"};
  bool activates = attr_choice(l, "activation", activations);
  bool channels_last = attr_int(l, "channels_last", 0);
  int64_t dilation = attr_int(l, "dilation", 1),
          state_layout = attr_int(l, "state_channels_last", -1);
  for (int i = 0; i < COUNT_OF(unused); i++)
    if (attr_int(l, unused[i], 0)) decline(l, "%s is not implemented", unused[i]);
  if (attr_int(l, "ndim", 1) != 1) decline(l, "more than one spatial axis is not implemented");
  if (has_output(l, 2) || (state_layout != -1 && state_layout != channels_last))
    decline(l, "state_update, and a state in another layout than the input's, are not implemented");
  if (dilation < 1 || dilation > MAX_DIMENSION) decline(l, "dilation is %" PRId64, dilation);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *weight = require_rank(g, input(l, 1), 3, "the weight");
  int time = channels_last ? 1 : 2;
  Sym *length = ir_dim(g, x, time), *taps = ir_dim(g, weight, 2);
  Shape state = x->shape;
  state.dim[time] = sym_times(g, sym_plus(g, taps, -1), dilation);
  if (has_input(l, 3) && !shape_guard_equal(g, &input(l, 3)->shape, &state))
    ir_fail(g, "past_state has shape %s in place of %s", shape_text(g, &input(l, 3)->shape),
            shape_text(g, &state));
  Node *all =
      ir_concat2(g, has_input(l, 3) ? input(l, 3) : ir_full(g, x->dtype, state, 0), x, time);
  output(l, 1, ir_slice(g, all, time, length, state.dim[time], 1));
  all = channels_last ? ir_flatten(g, all, 2, ir_rank(all))
                      : ir_move_axis(g, require_rank(g, all, 3, "the input"), 1, 2);
  Sym *channels = ir_dim(g, all, 2);
  Node *windows =
      ir_windows(g, ir_widen(g, all), 1, length, taps, sym_int(g, 1), sym_int(g, dilation));
  weight = ir_move_axis(g, ir_reshape(g, ir_widen(g, weight), SHAPE(channels, taps)), 0, 1);
  Node *y = ir_flatten(g, ir_reduce(g, OP_ADD, ir_mul(g, windows, weight), axis_bit(2)), 1, 3);
  if (has_input(l, 2)) y = ir_add(g, y, ir_reshape(g, ir_widen(g, input(l, 2)), SHAPE(channels)));
  if (activates) y = activation_swish(g, y, 1);
  output_as_declared(l, 0, ir_reshape(g, ir_move_axis(g, y, 1, time), x->shape));
}

const OnnxOp linear_attention_ops[] = {
    {"", "LinearAttention", 27, OPSET_REVIEWED, 6, lower_linear_attention},
    {"", "CausalConvWithState", 27, OPSET_REVIEWED, 4, lower_causal_conv},
    {MICROSOFT, "LinearAttention", 1, 1, 6, lower_linear_attention},
    {MICROSOFT, "CausalConvWithState", 1, 1, 4, lower_causal_conv},
    {MICROSOFT, "GatedDeltaNet", 1, 1, 11, lower_gated_delta_net},
    {MICROSOFT, "LinearAttentionGate", 1, 1, 4, lower_linear_attention_gate},
    {0},
};
