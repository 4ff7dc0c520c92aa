// QDQ models spell integer arithmetic as floats between dequantizers and quantizers. Products and
// convolutions go back to the bytes, where the back end has units for them.
#include <math.h>

#include "ir/quantized.h"
#include "passes/join_epilogues.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

enum { MOST_MOVES = 8, MOST_SIBLINGS = 8 };

typedef struct {
  Keeps *keeps;
  const void *context;
} Units;

static bool is_kept(Rewriter *r, Node *node) {
  const Units *units = r->context;
  return units->keeps(units->context, r->g, node);
}

static bool is_single(Graph *g, const Node *x) { return !x || sym_is(ir_size(g, x), 1); }

static bool is_per_tensor(Graph *g, const Quantized *q) {
  return is_single(g, q->scale) && is_single(g, q->zero_point);
}

// `node`, which moves or picks elements of its first operand, on `bytes`.
static Node *on_bytes(Graph *g, const Node *node, Node *bytes, Node *second) {
  Node proto = *node;
  proto.dtype = bytes->dtype;
  return ir_rebuild(g, &proto, (Node *[]){bytes, second});
}

// ---- Quantizing again

static bool are_same_number(const Node *a, const Node *b) {
  double number = 0;
  return (!a || ir_as_number(a, &number)) && ir_is_number(b, number);
}

// What `quantizer` makes of `x`, if that was dequantized with the same parameters, and then at most
// moved, or picked by its size.
static Node *bytes_behind(Graph *g, const Node *quantizer, Node *x, int moves) {
  Quantized q;
  if (match_dequantized(g, x, &q))
    return q.values->dtype == quantizer->dtype && are_same_number(q.scale, quantizer->in[1]) &&
                   are_same_number(q.zero_point, quantizer->in[2])
               ? q.values
               : NULL;
  bool picks = x->op == OP_REDUCE &&
               (x->attrs.reduce.combine == OP_MAX || x->attrs.reduce.combine == OP_MIN);
  bool keeps_values = op_info[x->op].class == CLASS_VIEW || x->op == OP_GATHER || picks ||
                      (x->op == OP_PAD && ir_as_number(x->in[1], &(double){0}) &&
                       !ir_is_number(ir_is_nan(g, x->in[1]), 1));
  Node *bytes = keeps_values && moves ? bytes_behind(g, quantizer, x->in[0], moves - 1) : NULL;
  if (!bytes) return NULL;
  if (x->op != OP_PAD) return on_bytes(g, x, bytes, x->in[x->count - 1]);
  Node *zero_point = ir_cast(g, per_tensor(g, quantizer->in[2]), bytes->dtype);
  return on_bytes(g, x, bytes,
                  quantize(g, x->in[1], per_tensor(g, quantizer->in[1]), zero_point, bytes->dtype));
}

// quantize(move(dequantize(bytes))) -> move(bytes)
static Node *skip_round_trip(Rewriter *r, Node *quantizer) {
  Node *x = quantizer->in[0];
  return shape_same(&x->shape, &quantizer->shape) ? bytes_behind(r->g, quantizer, x, MOST_MOVES)
                                                  : NULL;
}

// x == x -> true, for dequantized bytes. Exporters look for NaN among the weights of attention.
static Node *never_nan(Rewriter *r, Node *equal) {
  Quantized q;
  double scale;
  if (equal->in[0] != equal->in[1] || !match_dequantized(r->g, equal->in[0], &q)) return NULL;
  return ir_as_number(q.scale, &scale) && isfinite(scale) ? ir_full(r->g, BOOL, equal->shape, 1)
                                                          : NULL;
}

// ---- Products

static bool only_adds_leading_axes(Graph *g, Node *node) {
  return node->op == OP_RESHAPE && ir_rank(node) > ir_rank(node->in[0]) &&
         node == ir_with_rank(g, node->in[0], ir_rank(node));
}

static Node *transposed_like(Graph *g, const Node *transpose, Node *parameter) {
  if (is_single(g, parameter)) return parameter;
  return ir_transpose(g, ir_with_rank(g, parameter, ir_rank(transpose)),
                      transpose->attrs.transpose.perm);
}

// As match_dequantized, but also through views. Parameters with one element become scalars.
static bool match_factor(Graph *g, Node *x, Quantized *q, int moves) {
  if (match_dequantized(g, x, q)) {
    if (is_single(g, q->scale)) q->scale = per_tensor(g, q->scale);
    if (is_single(g, q->zero_point)) q->zero_point = per_tensor(g, q->zero_point);
    return true;
  }
  bool pads = x->op == OP_PAD && ir_is_number(x->in[1], 0);
  if ((!pads && op_info[x->op].class != CLASS_VIEW) || !moves ||
      !match_factor(g, x->in[0], q, moves - 1))
    return false;
  if (x->op == OP_TRANSPOSE) {
    q->scale = transposed_like(g, x, q->scale);
    q->zero_point = transposed_like(g, x, q->zero_point);
  } else if (!is_per_tensor(g, q) && !only_adds_leading_axes(g, x)) {
    return false;
  }
  Node *filler = q->zero_point ? q->zero_point : ir_int(g, q->values->dtype, 0);
  q->values = on_bytes(g, x, q->values, filler);
  return true;
}

// Whether the parameters of `q` vary at most along `axis`. They then become vectors.
static bool take_along(Graph *g, Quantized *q, int axis) {
  Node **parameters[] = {&q->scale, &q->zero_point};
  for (int i = 0; i < COUNT_OF(parameters); i++) {
    if (is_single(g, *parameters[i])) continue;
    Node *whole = ir_with_rank(g, *parameters[i], ir_rank(q->values));
    if (!sym_same(ir_size(g, whole), ir_dim(g, whole, axis))) return false;
    *parameters[i] = ir_flatten(g, whole, 0, ir_rank(whole));
  }
  return true;
}

static Node *product_of_bytes(Rewriter *r, const Node *node, Node *right) {
  Graph *g = r->g;
  Quantized a, b;
  if (!match_factor(g, node->in[0], &a, MOST_MOVES) || !is_per_tensor(g, &a) ||
      !match_factor(g, right, &b, MOST_MOVES) || !take_along(g, &b, -1))
    return NULL;
  Shape matrix = SHAPE(ir_dim(g, right, -2), ir_dim(g, right, -1));
  if (!sym_same(ir_size(g, right), shape_product(g, &matrix, 0, 2))) {
    // Both factors are activations. With the scales outside, they are whole numbers.
    Node *sums = ir_matmul(g, center(g, a.values, a.zero_point, F32),
                           center(g, b.values, b.zero_point, F32));
    return ir_mul(g, sums, ir_mul(g, a.scale, b.scale));
  }
  b.values = ir_reshape(g, b.values, matrix);
  return is_kept(r, ir_integer_linear(g, a.values, ir_move_axis(g, b.values, 0, 1)))
             ? quantized_product(g, a, b)
             : NULL;
}

static bool is_scaled(Graph *g, Node *factor) {
  Quantized q;
  return match_factor(g, factor, &q, MOST_MOVES) && !ir_is_number(q.scale, 1);
}

// matmul(dequantize(a), dequantize(b)) -> dequantize(integer_linear(a, b))
static Node *integer_matmul(Rewriter *r, Node *node) {
  bool has_scale = is_scaled(r->g, node->in[0]) || is_scaled(r->g, node->in[1]);
  return has_scale ? product_of_bytes(r, node, node->in[1]) : NULL;
}

// The same for a linear layer.
static Node *integer_layer(Rewriter *r, Node *node) {
  Node *product = product_of_bytes(r, node, ir_move_axis(r->g, node->in[1], 0, 1));
  return product && node->count > 2 ? ir_add(r->g, product, node->in[2]) : product;
}

// Whether the back end runs such a convolution of bytes. Without groups, its channels will be
// aligned.
static bool has_integer_conv(Rewriter *r, const Node *conv, Node *x, Node *weight) {
  Graph *g = r->g;
  Shape inputs = x->shape, filters = weight->shape;
  if (conv->attrs.conv.groups == 1)
    inputs.dim[inputs.rank - 1] = filters.dim[filters.rank - 1] = sym_int(g, 16);
  return is_kept(r, ir_integer_conv(g, conv, ir_full(g, x->dtype, inputs, 0),
                                    ir_full(g, weight->dtype, filters, 0), NULL));
}

// conv(dequantize(x), dequantize(w)) -> dequantize(integer_conv(x, w))
static Node *integer_conv(Rewriter *r, Node *conv) {
  Graph *g = r->g;
  Quantized x, w;
  if (!match_factor(g, conv->in[0], &x, MOST_MOVES) || !is_per_tensor(g, &x) ||
      !match_factor(g, conv->in[1], &w, MOST_MOVES) || !take_along(g, &w, 0) ||
      !has_integer_conv(r, conv, x.values, w.values))
    return NULL;
  Node *sums = integer_convolution(g, conv, x.values, x.zero_point, w.values, w.zero_point);
  return ir_mul(g, ir_cast(g, sums, F32), ir_mul(g, x.scale, w.scale));
}

void fuse_quantized(Graph *g, Region *region, Keeps *keeps, const void *context) {
  static const Rule rules[] = {{OP_QUANTIZE, skip_round_trip}, {OP_EQ, never_nan},
                               {OP_MATMUL, integer_matmul},    {OP_LINEAR, integer_layer},
                               {OP_CONV, integer_conv},        {0}};
  rewrite(g, region, rules, &(Units){keeps, context});
}

// ---- Once the layout is settled

// reach(x in another order) -> reach(x)
static Node *reach_of_source(Rewriter *r, Node *reach) {
  Node *x = reach->in[0];
  return x->op == OP_TRANSPOSE || x->op == OP_RESHAPE ? ir_rebuild(r->g, reach, x->in) : NULL;
}

// The layers of one input whose weights are constants of one type, in the model's order.
static NodeList *siblings_of(Graph *g, Map *families, const Node *layer) {
  const Node *weight = layer->in[1];
  while (weight->op == OP_TRANSPOSE || weight->op == OP_QUANTIZE) weight = weight->in[0];
  if (weight->op != OP_CONST) return NULL;
  int key[] = {layer->in[0]->id, layer->in[1]->dtype};
  void **slot = map_slot(g->arena, families, key, sizeof key);
  return *slot ? *slot : (*slot = NEW(g->arena, NodeList, 1));
}

// integer_linear(x, w) -> integer_linear(x, concat(all weights for x))[.., a:b]
static Node *merge_layers(Rewriter *r, Node *layer) {
  Graph *g = r->g;
  const NodeList *siblings = map_get(r->context, &layer->in[1]->id, sizeof layer->in[1]->id);
  if (!siblings || siblings->count < 2 || siblings->count > MOST_SIBLINGS) return NULL;
  Node *weights[MOST_SIBLINGS];
  Sym *start = NULL, *end = sym_int(g, 0);
  for (int i = 0; i < siblings->count; i++) {
    weights[i] = siblings->items[i]->in[1];
    if (weights[i] == layer->in[1]) start = end;
    end = sym_add(g, end, ir_dim(g, weights[i], 0));
  }
  Node *merged = ir_integer_linear(g, layer->in[0], ir_concat(g, weights, siblings->count, 0));
  return ir_slice(g, merged, -1, start, ir_dim(g, layer, -1), 1);
}

// Weights behind a dequantizer were not stacked when the model was loaded.
static void merge_siblings(Graph *g, Region *region) {
  static const Rule rules[] = {{OP_INTEGER_LINEAR, merge_layers}, {0}};
  Map families = {0}, by_weight = {0};
  NodeList order = region_order(g, region);
  bool has_siblings = false;
  FOR_EACH (layer, order) {
    NodeList *siblings =
        (*layer)->op == OP_INTEGER_LINEAR ? siblings_of(g, &families, *layer) : NULL;
    if (!siblings) continue;
    // Layers that share their weights follow the first of them.
    void **slot = map_slot(g->arena, &by_weight, &(*layer)->in[1]->id, sizeof(int));
    if (*slot) continue;
    *slot = siblings;
    VEC_PUSH(g->arena, *siblings, *layer);
    has_siblings |= siblings->count > 1;
  }
  if (!has_siblings) return;
  rewrite(g, region, rules, &by_weight);
  join_epilogues(g, region);
}

void arrange_quantized(Graph *g, Region *region) {
  static const Rule rules[] = {{OP_REACH, reach_of_source}, {0}};
  rewrite(g, region, rules, NULL);
  merge_siblings(g, region);
}
