// A linear layer of few rows takes in the norm before it, the layer that it gates, and the residual
// after it. Each would otherwise cost a launch, which is most of a small layer's time.
#include "cuda/decoding.h"
#include "cuda/scheduler.h"
#include "passes/rewrite.h"

enum { MOST_GATING_NODES = 64 };
// Every block norms the whole input, which from this many elements in several rows on takes longer
// than a kernel of its own.
enum { SEPARATELY_NORMED = 16384 };

static Node *optional(const Node *node, int index) {
  return node->in[index] == node->in[THIN_WEIGHTS] ? NULL : node->in[index];
}

ThinLinear thin_linear_of_node(const Node *node) {
  if (node->op == OP_PACKED_LINEAR)
    return (ThinLinear){node->in[0], {packed_weight(node)}, packed_bias(node)};
  if (node->op == OP_LINEAR)
    return (ThinLinear){
        node->in[0], {{DENSE_BITS, .bytes = node->in[1]}}, node->count > 2 ? node->in[2] : NULL};
  ThinLinear layer = {
      node->in[THIN_INPUT],
      .bias = optional(node, THIN_BIAS),
      .addend = optional(node, THIN_ADDEND),
      .is_normed = node->attrs.thin_linear.is_normed,
      .gain = optional(node, THIN_GAIN),
      .epsilon = node->attrs.thin_linear.epsilon,
      .gating = *node->attrs.thin_linear.gating ? node->attrs.thin_linear.gating : NULL};
  for (int i = 0, at = THIN_WEIGHTS; i < 2; i++, at += 3)
    layer.weights[i] = (PackedWeight){node->attrs.thin_linear.bits, node->attrs.thin_linear.block,
                                      node->in[at], optional(node, at + 1), optional(node, at + 2)};
  return layer;
}

// A node of the type and shape of `like`.
static Node *thin_linear(Graph *g, const ThinLinear *layer, const Node *like) {
  const PackedWeight *w = layer->weights;
  Node *in[] = {layer->x,    layer->gain, layer->bias, layer->addend, w[0].bytes,
                w[0].scales, w[0].zeros,  w[1].bytes,  w[1].scales,   w[1].zeros};
  for (int i = 0; i < THIN_OPERANDS; i++) in[i] = in[i] ? in[i] : w->bytes;
  return ir_node(g,
                 &(Node){OP_THIN_LINEAR, like->dtype, like->shape, THIN_OPERANDS, in,
                         .attrs.thin_linear = {w->bits, w->block, layer->is_normed, layer->epsilon,
                                               layer->gating ? layer->gating : ""},
                         .origin = like->origin});
}

// ---- Gating

typedef struct {
  Rewriter *r;
  Text text;
  Node *factors[2];
  int nodes;
} Gating;

static bool is_product(const Rewriter *r, Node *node) {
  return (node->op == OP_LINEAR || node->op == OP_PACKED_LINEAR) &&
         is_thin_linear(r->context, r->g, node);
}

static bool is_layer(const Node *node) {
  return node->op == OP_LINEAR || node->op == OP_PACKED_LINEAR;
}

// A product, or a stretch of its columns.
static bool is_factor(const Rewriter *r, Node *node) {
  if (node->op != OP_SLICE) return is_layer(node);
  for (int i = 0; i < ir_rank(node); i++)
    if (node->attrs.slice.step[i] != 1 || !sym_is_constant(node->attrs.slice.start[i]) ||
        (i < ir_rank(node) - 1 && !sym_same(node->shape.dim[i], node->in[0]->shape.dim[i])))
      return false;
  return sym_is_constant(ir_dim(r->g, node, -1)) && is_layer(node->in[0]);
}

// Writes `node` as an expression of at most two factors, if it is one.
static bool spell(Gating *gating, Node *node) {
  double number;
  if (++gating->nodes > MOST_GATING_NODES || dtype_accumulator(node->dtype) != F32) return false;
  if (ir_as_number(node, &number)) {
    text_add(&gating->text, "__uint_as_float(%uu)",
             (unsigned)scalar_encode(scalar_of_double(number), F32));
    return true;
  }
  if (is_factor(gating->r, node)) {
    int which = gating->factors[0] && gating->factors[0] != node;
    if (gating->factors[which] && gating->factors[which] != node) return false;
    gating->factors[which] = node;
    text_add(&gating->text, "%c", "xy"[which]);
    return true;
  }
  if (node->op == OP_CAST)
    return dtype_size(node->dtype) != dtype_size(node->in[0]->dtype) && spell(gating, node->in[0]);
  if (!(node->op >= OP_SQRT && node->op <= OP_SIGMOID) &&
      !(node->op >= OP_ADD && node->op <= OP_MAX) && node->op != OP_NEG)
    return false;
  text_add(&gating->text, "op_%s(", op_info[node->op].name);
  for (int i = 0; i < node->count; i++) {
    if (!spell(gating, node->in[i])) return false;
    text_add(&gating->text, "%s", i + 1 < node->count ? ", " : ")");
  }
  return true;
}

// Raises `out_is_view` only while each part of the weight can be read where it lies.
static ThinLinear factor_layer(Graph *g, const Node *factor, bool *out_is_view) {
  if (factor->op != OP_SLICE) return thin_linear_of_node(factor);
  ThinLinear layer = thin_linear_of_node(factor->in[0]);
  Node **parts[] = {&layer.weights->bytes, &layer.weights->scales, &layer.weights->zeros};
  for (int i = 0; i < COUNT_OF(parts) && *parts[i]; i++) {
    Sym *offset;
    *parts[i] = ir_slice(g, *parts[i], 0, factor->attrs.slice.start[ir_rank(factor) - 1],
                         ir_dim(g, factor, -1), 1);
    *out_is_view &= dense_source(g, *parts[i], &offset)->op == OP_CONST;
  }
  return layer;
}

static bool are_alike(const PackedWeight *a, const PackedWeight *b) {
  return a->bits == b->bits && a->block == b->block &&
         (a->zeros ? a->zeros->dtype : 0) == (b->zeros ? b->zeros->dtype : 0);
}

// f(x * w, x * v), for an elementwise f that ends in a product
static Node *fuse_gating(Rewriter *r, Node *root) {
  Gating gating = {r, {.arena = r->g->arena}};
  if (!spell(&gating, root) || !gating.factors[1]) return NULL;
  ThinLinear layers[2];
  bool fits = true, is_thin = true;
  for (int i = 0; i < 2; i++) {
    Node *factor = gating.factors[i];
    is_thin &= is_product(r, factor->op == OP_SLICE ? factor->in[0] : factor);
    layers[i] = factor_layer(r->g, gating.factors[i], &fits);
    fits &= !layers[i].bias && gating.factors[i]->dtype == root->dtype &&
            shape_same(&gating.factors[i]->shape, &root->shape);
  }
  if (!fits || layers[0].x != layers[1].x || !are_alike(layers[0].weights, layers[1].weights))
    return NULL;
  layers->weights[1] = layers[1].weights[0];
  layers->gating = gating.text.chars;
  Node *fused = thin_linear(r->g, layers, root), wide = *fused;
  if (is_thin) return fused;
  wide.op = OP_GATED_LINEAR;
  return find_kernel_op(r->context, r->g, &wide) ? ir_node(r->g, &wide) : NULL;
}

// ---- Norms and residuals

static Node *take_product(Rewriter *r, Node *node) {
  if (!is_product(r, node)) return NULL;
  ThinLinear layer = thin_linear_of_node(node);
  return thin_linear(r->g, &layer, node);
}

static Node *fuse_norm(Rewriter *r, Node *node) {
  ThinLinear layer = thin_linear_of_node(node);
  Node *norm = layer.x->op == OP_RESHAPE ? layer.x->in[0] : layer.x;
  if (layer.is_normed || norm->op != OP_NORM || norm->attrs.norm.centered ||
      norm->attrs.norm.shifted || norm->in[0]->dtype != norm->dtype ||
      !sym_same(ir_dim(r->g, norm, -1), ir_dim(r->g, layer.x, -1)))
    return NULL;
  Sym *size = ir_size(r->g, norm);
  if (guard_less(r->g, ir_dim(r->g, norm, -1), size) &&
      !guard_less(r->g, size, sym_int(r->g, SEPARATELY_NORMED)))
    return NULL;
  layer.x = norm->in[0];
  layer.is_normed = true;
  layer.gain = norm->attrs.norm.scaled ? norm->in[1] : NULL;
  layer.epsilon = norm->attrs.norm.epsilon;
  return thin_linear(r->g, &layer, node);
}

// As an operand it is read before the product, and not after.
static Node *fuse_addend(Rewriter *r, Node *add) {
  for (int side = 1; side >= 0; side--) {
    Node *product = add->in[side], *other = add->in[1 - side];
    if (product->op != OP_THIN_LINEAR || product == other || !used_once(r, product) ||
        !shape_same(&product->shape, &add->shape))
      continue;
    ThinLinear layer = thin_linear_of_node(product);
    if (!layer.bias && !layer.gating && other->op == OP_CONST && ir_rank(other) == 1 &&
        sym_same(other->shape.dim[0], ir_dim(r->g, add, -1))) {
      layer.bias = other;
    } else if (!layer.addend && shape_same(&other->shape, &add->shape)) {
      layer.addend = other;
    } else {
      continue;
    }
    return thin_linear(r->g, &layer, product);
  }
  return NULL;
}

void fuse_thin_linears(Graph *g, const Target *target, Region *region) {
  static const Rule gatings[] = {{OP_MUL, fuse_gating}, {0}};
  static const Rule rules[] = {{OP_LINEAR, take_product},
                               {OP_PACKED_LINEAR, take_product},
                               {OP_THIN_LINEAR, fuse_norm},
                               {OP_ADD, fuse_addend},
                               {0}};
  rewrite(g, region, gatings, (void *)target);
  rewrite(g, region, rules, (void *)target);
}
