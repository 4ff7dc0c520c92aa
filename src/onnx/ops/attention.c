// The standard Attention operator, and rotary position embeddings.
#include <inttypes.h>
#include <math.h>

#include "onnx/attending.h"
#include "onnx/registry.h"

// From [batch, heads, length, size] or [batch, length, heads * size].
static Node *as_heads(Graph *g, Node *x, int64_t heads) {
  if (ir_rank(x) == 4) return swap_heads(g, x);
  return split_heads(g, require_rank(g, x, 3, "an input without an axis of heads"), heads);
}

static Node *laid_out_like(Graph *g, Node *heads, const Node *model) {
  return ir_rank(model) == 4 ? swap_heads(g, heads) : merge_heads(g, heads);
}

// A mask that is too short hides the remaining keys.
static void apply_mask(Graph *g, Attending *a, Node *mask) {
  if (!dtype_is_float(mask->dtype) && mask->dtype != BOOL) mask = ir_cast(g, mask, a->query->dtype);
  Sym *missing = ir_rank(mask) ? sym_sub(g, ir_dim(g, a->key, 1), ir_dim(g, mask, -1)) : NULL;
  if (missing && guard_less(g, sym_int(g, 0), missing))
    mask = ir_pad(g, mask, -1, sym_int(g, 0), missing,
                  mask->dtype == BOOL ? NULL : ir_float(g, mask->dtype, -INFINITY));
  if (mask->dtype == BOOL) {
    attending_restrict(g, a, mask);
  } else {
    attending_add_bias(g, a, mask);
  }
}

static void lower_attention(Lowering *l) {
  int64_t heads = attr_int(l, "q_num_heads", 0), key_heads = attr_int(l, "kv_num_heads", 0);
  int64_t left = attr_int(l, "left_window_size", -1), right = attr_int(l, "right_window_size", -1);
  int64_t stage = attr_int(l, "qk_matmul_output_mode", 0);
  bool causal = attr_int(l, "is_causal", 0);
  bool in_double = attr_int(l, "softmax_precision", 0) == F64;  // it is never below float32
  bool is_flat = attr_float(l, "scale", 1) == 0;
  Attending a = {.scale = attr_float(l, "scale", 0),
                 .softcap = attr_float(l, "softcap", 0),
                 .zero_rows = ZERO_MASKED_ROWS};
  if (stage < 0 || stage >= SCORE_STAGES) decline(l, "qk_matmul_output_mode is %" PRId64, stage);
  if (min64(left, right) < -1) decline(l, "a window size is below -1");
  if (has_input(l, 4) != has_input(l, 5)) decline(l, "it has only one of past_key and past_value");
  claim(l);
  Graph *g = l->g;
  a.query = as_heads(g, input(l, 0), heads);
  a.key = as_heads(g, input(l, 1), key_heads);
  a.value = as_heads(g, input(l, 2), key_heads);
  Sym *past = has_input(l, 4) ? ir_dim(g, input(l, 4), 2) : sym_int(g, 0);
  if (has_input(l, 4)) {
    a.key = swap_heads(g, ir_concat2(g, input(l, 4), swap_heads(g, a.key), 2));
    a.value = swap_heads(g, ir_concat2(g, input(l, 5), swap_heads(g, a.value), 2));
  }
  output(l, 1, swap_heads(g, a.key));
  output(l, 2, swap_heads(g, a.value));
  if (has_input(l, 3)) apply_mask(g, &a, input(l, 3));
  Node *first = ir_sym(g, I64, past);
  if (has_input(l, 6)) {
    attending_restrict(g, &a, keys_below(g, ir_dim(g, a.key, 1), input(l, 6)));
    if (!has_input(l, 4)) first = ir_sub(g, input(l, 6), ir_sym(g, I64, ir_dim(g, a.query, 1)));
    if (causal) right = 0;
  } else if (causal) {
    a.causal_offset = past;
  }
  attending_window(g, &a, first, left, right);
  if (is_flat) a.query = ir_with(g, OP_MUL, a.query, 0);
  if (in_double) a.query = ir_cast(g, a.query, F64), a.key = ir_cast(g, a.key, F64);
  Node *scores[SCORE_STAGES];
  if (has_output(l, 3)) a.out_scores = scores;
  output(l, 0, laid_out_like(g, ir_cast(g, attend(g, a), output_type(l, 0)), input(l, 0)));
  if (a.out_scores) output(l, 3, ir_cast(g, scores[stage], output_type(l, 3)));
}

typedef struct {
  int64_t heads, channels;  // 0 if they follow from the shapes
  bool interleaved;
} Rotary;

static Rotary rotary_attributes(Lowering *l) {
  Rotary r = {attr_int(l, "num_heads", 0), attr_int(l, "rotary_embedding_dim", 0),
              attr_int(l, "interleaved", 0)};
  if (r.channels < 0 || r.channels % 2) decline(l, "rotary_embedding_dim is %" PRId64, r.channels);
  return r;
}

// Without `num_heads`, the tables span a whole head.
static Node *rotary_heads(Lowering *l, const Rotary *r, const Node *table) {
  Graph *g = l->g;
  Node *x = input(l, 0);
  if (r->heads || ir_rank(x) == 4) return as_heads(g, x, r->heads);
  Sym *heads = sym_div(g, ir_dim(g, x, -1), sym_times(g, ir_dim(g, table, -1), 2));
  return as_heads(g, x, guard_value(g, heads));
}

static void output_rotated(Lowering *l, const Rotary *r, Node *x, Node *cosines, Node *sines) {
  Graph *g = l->g;
  Sym *pairs = sym_div(g, r->channels ? sym_int(g, r->channels) : ir_dim(g, x, 3), sym_int(g, 2));
  Node *y = rotate_heads(g, x, ir_slice(g, cosines, -1, sym_int(g, 0), pairs, 1),
                         ir_slice(g, sines, -1, sym_int(g, 0), pairs, 1), r->interleaved);
  output(l, 0, laid_out_like(g, y, input(l, 0)));
}

static void lower_rotary_embedding(Lowering *l) {
  Rotary r = rotary_attributes(l);
  claim(l);
  Node *cosines = input(l, 1), *sines = input(l, 2);
  if (has_input(l, 3)) {
    cosines = rotary_rows(l->g, cosines, input(l, 3));
    sines = rotary_rows(l->g, sines, input(l, 3));
  }
  output_rotated(l, &r, rotary_heads(l, &r, cosines), cosines, sines);
}

// One position alone is that of the first token.
static void lower_contrib_rotary_embedding(Lowering *l) {
  Rotary r = rotary_attributes(l);
  attr_ignore(l, "is_packed_batching");  // it only lifts a check of the length
  attr_ignore(l, "scale");               // ONNX Runtime's kernels do not apply it
  claim(l);
  Graph *g = l->g;
  Node *x = rotary_heads(l, &r, input(l, 2)), *positions = input(l, 1);
  if (ir_rank(positions) < 2)
    positions = ir_add(g, ir_reshape(g, positions, SCALAR_SHAPE), ir_iota(g, I64, ir_dim(g, x, 1)));
  output_rotated(l, &r, x, rotary_rows(g, input(l, 2), positions),
                 rotary_rows(g, input(l, 3), positions));
}

// Which of the three streams of positions each frequency follows.
static Node *frequency_streams(Graph *g, const int64_t *sections, bool alternating) {
  Node *i = ir_iota(g, I64, sym_int(g, sections[0] + sections[1] + sections[2]));
  Node *streams = ir_int(g, I64, 0);
  for (int stream = 1; stream < 3; stream++) {
    Node *follows =
        alternating
            ? ir_binary(g, OP_AND, ir_with(g, OP_EQ, ir_with(g, OP_REM, i, 3), stream),
                        ir_binary(g, OP_LT, i, ir_int(g, I64, 3 * sections[stream])))
            : ir_binary(g, OP_LE, ir_int(g, I64, sections[0] + (stream - 1) * sections[1]), i);
    streams = ir_select(g, follows, ir_int(g, I64, stream), streams);
  }
  return streams;
}

static void lower_multimodal_rotary_embedding(Lowering *l) {
  Rotary r = rotary_attributes(l);
  Ints sections = attr_ints(l, "mrope_section");
  int64_t layout = attr_int(l, "mrope_layout", 0);
  double scale = attr_float(l, "scale", 1);
  attr_ignore(l, "is_packed_batching");
  if (layout != 0 && layout != 1) decline(l, "mrope_layout is %" PRId64, layout);
  for (int i = 0; i < 3; i++)
    if (sections.count != 3 || sections.items[i] < 0 || sections.items[i] > MAX_DIMENSION)
      decline(l, "mrope_section does not hold three sizes");
  claim(l);
  Graph *g = l->g;
  Node *positions = require_rank(g, input(l, 1), 3, "position_ids");
  Node *streams = frequency_streams(g, sections.items, layout);
  Node *tables[2] = {0};
  for (int i = 0; i < 2; i++) {
    for (int stream = 0; stream < 3; stream++) {
      Node *rows =
          rotary_rows(g, input(l, 2 + i), ir_flatten(g, ir_part(g, positions, 0, stream, 1), 0, 2));
      rows = ir_slice(g, rows, -1, sym_int(g, 0), ir_dim(g, streams, 0), 1);
      tables[i] = stream ? ir_select(g, ir_with(g, OP_EQ, streams, stream), rows, tables[i]) : rows;
    }
    tables[i] = ir_with(g, OP_MUL, ir_widen(g, tables[i]), scale);
  }
  output_rotated(l, &r, rotary_heads(l, &r, input(l, 2)), tables[0], tables[1]);
}

const OnnxOp attention_ops[] = {
    {"", "Attention", 23, OPSET_REVIEWED, 7, lower_attention},
    {"", "RotaryEmbedding", 23, OPSET_REVIEWED, 4, lower_rotary_embedding},
    {MICROSOFT, "RotaryEmbedding", 1, 1, 4, lower_contrib_rotary_embedding},
    {MICROSOFT, "MRotaryEmbedding", 1, 1, 4, lower_multimodal_rotary_embedding},
    {0},
};
