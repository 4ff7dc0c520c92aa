// Linear attention and GatedDeltaNet, which carry a state of fixed size from token to token.
#include <math.h>

#include "ir/causal_conv.h"
#include "ir/gated_delta.h"
#include "onnx/activations.h"
#include "onnx/attending.h"
#include "onnx/ragged.h"
#include "onnx/registry.h"

enum { TOKEN_PARTS = 5 };

// The operands with a row for each token. Some may be NULL.
static Node **token_part(GatedDelta *r, int index) {
  return (Node * *[TOKEN_PARTS]){&r->query, &r->key, &r->value, &r->decay, &r->beta}[index];
}

typedef enum { RULE_GATED_DELTA, RULE_LINEAR, RULE_GATED, RULE_DELTA } Rule;

static Rule update_rule(Lowering *l) {
  static const char *const rules[] = {"gated_delta", "linear", "gated", "delta", NULL};
  attr_ignore(l, "chunk_size");
  return (Rule)attr_choice(l, "update_rule", rules);
}

static bool is_gated(Rule rule) { return rule == RULE_GATED || rule == RULE_GATED_DELTA; }
static bool is_delta(Rule rule) { return rule == RULE_DELTA || rule == RULE_GATED_DELTA; }

// A scale of 0 stands for 1 / sqrt(key size).
static void recur(Graph *g, GatedDelta r, Node **out_results) {
  if (!r.scale) r.scale = 1 / sqrt((double)guard_value(g, ir_dim(g, r.query, 3)));
  ir_gated_delta(g, r, out_results);
}

// The last `window` tokens go one by one, and the state gains an axis with the state after each.
static void recur_with_window(Graph *g, GatedDelta r, int64_t window, Node **out_results) {
  Node *outputs[MOST_KEPT_TOKENS + 1], *states[MOST_KEPT_TOKENS + 1];
  Sym *length = ir_dim(g, r.value, 1);
  if (r.state) {
    require_rank(g, r.state, 5, "past_state");
    if (!guard_is(g, ir_dim(g, r.state, 0), window))
      ir_fail(g, "past_state has shape %s, but state_window is %d", shape_text(g, &r.state->shape),
              (int)window);
    r.state = ir_squeeze(g, ir_part(g, r.state, 0, window - 1, 1), axis_bit(0));
  }
  int steps = (int)guard_value(g, sym_min(g, length, sym_int(g, window)));
  for (int step = 0; step <= steps; step++) {
    GatedDelta part = r;
    Sym *start = step ? sym_plus(g, length, step - 1 - steps) : sym_int(g, 0);
    Sym *count = step ? sym_int(g, 1) : sym_plus(g, length, -steps);
    for (int i = 0; i < TOKEN_PARTS; i++) {
      Node **x = token_part(&part, i);
      if (*x && !guard_equal(g, ir_dim(g, *x, 1), length))
        ir_fail(g, "the inputs differ in their number of tokens");
      if (*x) *x = ir_slice(g, *x, 1, start, count, 1);
    }
    recur(g, part, out_results);
    outputs[step] = out_results[DELTA_OUTPUT];
    states[step] = ir_unsqueeze(g, r.state = out_results[DELTA_STATE], 0);
  }
  Node *kept = steps ? ir_concat(g, states + 1, steps, 0) : states[0];
  out_results[DELTA_OUTPUT] = ir_concat(g, outputs, steps + 1, 1);
  out_results[DELTA_STATE] =
      ir_pad(g, kept, 0, sym_int(g, window - max64(steps, 1)), sym_int(g, 0), NULL);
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
  GatedDelta r = {.scale = attr_float(l, "scale", 0)};
  int64_t window = kept_tokens(l, "state_window");
  claim(l);
  Graph *g = l->g;
  r.query = split_heads(g, token_rows(l, 0), query_heads);
  Sym *key_heads = sym_div(g, ir_dim(g, token_rows(l, 1), 2), ir_dim(g, r.query, 3));
  r.key = split_heads(g, input(l, 1), guard_value(g, key_heads));
  r.value = split_heads(g, token_rows(l, 2), heads);
  r.state = optional_input(l, 3);
  if (is_gated(rule)) r.decay = split_heads(g, token_rows(l, 4), heads);
  if (is_delta(rule)) r.beta = ir_unsqueeze(g, token_rows(l, 5), 3);
  Node *results[DELTA_RESULTS];
  if (window) {
    recur_with_window(g, r, window, results);
  } else {
    recur(g, r, results);
  }
  output_as_declared(l, 0, merge_heads(g, results[DELTA_OUTPUT]));
  output_as_declared(l, 1, results[DELTA_STATE]);
}

// ---- GatedDeltaNet

typedef enum { GATE_NONE, GATE_SOFTPLUS, GATE_QWEN, GATE_SIGMOID, GATE_KDA } Gate;

// `raw` is [tokens, heads, key size or 1].
static Node *activate_decay(Lowering *l, Node *raw, Gate gate, double lower_bound) {
  Graph *g = l->g;
  if (gate == GATE_NONE) return raw;
  int64_t heads = guard_value(g, ir_dim(g, raw, 1));
  Node *rate = ir_unary(g, OP_EXP, split_heads(g, ir_widen(g, input(l, 7)), heads));
  Node *x = ir_add(
      g, raw,
      split_heads(g, ir_flatten(g, ir_widen(g, input(l, 8)), 0, ir_rank(input(l, 8))), heads));
  if (gate < GATE_SIGMOID) return ir_mul(g, ir_unary(g, OP_NEG, rate), activation_softplus(g, x));
  return ir_with(g, OP_MUL, ir_unary(g, OP_SIGMOID, ir_mul(g, rate, x)), lower_bound);
}

// Each as [tokens, heads, size]. Gives the axes that spell the tokens.
static Shape take_tokens(Lowering *l, GatedDelta *r) {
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

// `r` has one axis for the tokens of all sequences, which becomes [batch, length].
static void recur_in_batch(Graph *g, GatedDelta r, Sym *batch, Node **out_results) {
  for (int i = 0; i < TOKEN_PARTS; i++) {
    Node **x = token_part(&r, i);
    if (!*x) continue;
    Sym *const *dim = (*x)->shape.dim;
    *x = ir_reshape(g, *x, SHAPE(batch, sym_div(g, dim[0], batch), dim[1], dim[2]));
  }
  recur(g, r, out_results);
}

// For each sequence, the gates, then the keys, then the updates of its first tokens.
static Node *capture(Lowering *l, GatedDelta r, Node *updates, const Ragged *ragged) {
  Graph *g = l->g;
  Sym *tokens = ir_dim(g, r.value, 0);
  if (!r.captured) return ir_flatten(g, updates, 1, 4);
  Node *wanted = input(l, 9);
  if (has_input(l, 10))
    wanted = zero_unless(g, ir_cast(g, ir_reshape(g, input(l, 10), SCALAR_SHAPE), BOOL), wanted);
  Node *is_taken = captured_slots(g, wanted, ragged->counts, r.captured);
  if (!r.decay) r.decay = ir_full(g, F32, SHAPE(tokens, ir_dim(g, r.value, 1), sym_int(g, 1)), 0);
  Node *keys = captured_rows(g, ir_cast(g, r.key, F32), ragged, is_taken);
  Node *parts[] = {captured_rows(g, ir_unary(g, OP_EXP, r.decay), ragged, is_taken),
                   r.normalizes ? ir_unit_length(g, keys, r.epsilon) : keys,
                   zero_unless(g, is_taken, updates)};
  for (int i = 0; i < COUNT_OF(parts); i++) parts[i] = ir_flatten(g, parts[i], 1, 4);
  return ir_concat(g, parts, COUNT_OF(parts), 1);
}

// The operator's cumulative lengths, or those of `batch` sequences of one length.
static Ragged find_sequences(Lowering *l, Sym *tokens, Sym *batch) {
  Graph *g = l->g;
  if (has_input(l, 3)) return ragged_of_bounds(g, input(l, 3), tokens);
  Node *length = ir_sym(g, I64, sym_div(g, tokens, batch));
  return ragged_of_bounds(g, ir_mul(g, ir_iota(g, I64, sym_plus(g, batch, 1)), length), tokens);
}

static void lower_gated_delta_net(Lowering *l) {
  static const char *const gates[] = {"none", "softplus", "qwen", "sigmoid", "kda", NULL};
  static const char *const betas[] = {"none", "sigmoid", NULL};
  Rule rule = update_rule(l);
  Gate gate = (Gate)attr_choice(l, "gate_activation", gates);
  bool squashes = attr_choice(l, "beta_activation", betas);
  double lower_bound = attr_float(l, "gate_lower_bound", -5);
  GatedDelta r = {.scale = attr_float(l, "scale", 0),
                  .normalizes = attr_int(l, "qk_l2_norm", 0),
                  .value_major = true,
                  .epsilon = 1e-12};
  int64_t capacity = kept_tokens(l, "state_update_capacity");
  if (has_output(l, 2)) r.captured = capacity;
  claim(l);
  Graph *g = l->g;
  Shape tokens = take_tokens(l, &r);
  Shape by_head = SHAPE(ir_dim(g, r.value, 0), ir_dim(g, r.value, 1), sym_int(g, 1));
  if (is_delta(rule)) {
    r.beta = has_input(l, 5) ? ir_reshape(g, ir_widen(g, input(l, 5)), by_head)
                             : ir_full(g, F32, by_head, 1);
    if (squashes && has_input(l, 5)) r.beta = ir_unary(g, OP_SIGMOID, r.beta);
  }
  if (is_gated(rule)) {
    if (ir_rank(input(l, 4)) > tokens.rank + 1) by_head.dim[2] = ir_dim(g, r.key, 2);
    r.decay =
        activate_decay(l, ir_reshape(g, ir_widen(g, input(l, 4)), by_head), gate, lower_bound);
  }
  if (has_input(l, 6)) r.state = require_rank(g, input(l, 6), 4, "initial_state");
  Sym *batch = tokens.rank == 2 ? tokens.dim[0] : r.state ? ir_dim(g, r.state, 0) : sym_int(g, 1);
  Node *results[DELTA_RESULTS];
  Ragged ragged = {0};
  if (has_input(l, 3) || has_output(l, 2)) ragged = find_sequences(l, by_head.dim[0], batch);
  if (has_input(l, 3)) r.bounds = rising_bounds(g, &ragged);
  recur_in_batch(g, r, r.bounds ? sym_int(g, 1) : batch, results);
  shape_extend(g, &tokens, &results[DELTA_OUTPUT]->shape, 2, 4);
  output_as_declared(l, 0, ir_reshape(g, results[DELTA_OUTPUT], tokens));
  output_as_declared(l, 1, results[DELTA_STATE]);
  if (has_output(l, 2)) output(l, 2, capture(l, r, results[DELTA_UPDATES], &ragged));
}

static void lower_linear_attention_gate(Lowering *l) {
  claim(l);
  Graph *g = l->g;
  Node *x = ir_widen(g, input(l, 0));
  x = ir_add(g, x, ir_broadcast(g, input(l, 1), x->shape));
  output_as_declared(l, 0,
                     ir_mul(g, ir_broadcast(g, input(l, 2), x->shape), activation_softplus(g, x)));
  if (has_output(l, 1)) output_as_declared(l, 1, ir_unary(g, OP_SIGMOID, ir_widen(g, input(l, 3))));
}

const OnnxOp linear_attention_ops[] = {
    {"", "LinearAttention", 27, OPSET_REVIEWED, 6, lower_linear_attention},
    {MICROSOFT, "LinearAttention", 1, 1, 6, lower_linear_attention},
    {MICROSOFT, "GatedDeltaNet", 1, 1, 11, lower_gated_delta_net},
    {MICROSOFT, "LinearAttentionGate", 1, 1, 4, lower_linear_attention_gate},
    {0},
};
