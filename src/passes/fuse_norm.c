// Layer norm and RMS norm, as exporters spell them out. Statistics of half precision that are part
// of no such norm are kept in float32 all the same: a square overflows float16 from 256 on.
#include "passes/passes.h"
#include "passes/rewrite.h"

// How many nodes a statistic may lie behind its sum.
enum { MOST_STEPS = 12 };

static Node *without_widening(Node *x) {
  return x->op == OP_CAST && dtype_is_half(x->in[0]->dtype) && x->dtype == F32 ? x->in[0] : x;
}

// A statistic without the casts and reshapes around it. `fits` checks its final shape.
static Node *bare(Node *node) {
  while ((node = without_float_casts(node))->op == OP_RESHAPE) node = node->in[0];
  return node;
}

// The sum, if `node` is a mean.
static Node *match_mean(Graph *g, Node *node) {
  node = bare(node);
  double factor;
  Node *scaled = match_with_number(node, OP_MUL, &factor);
  if (!scaled && node->op != OP_DIV) return NULL;
  Node *sum = bare(scaled ? scaled : node->in[0]);
  if (sum->op != OP_REDUCE || sum->attrs.reduce.combine != OP_ADD) return NULL;
  Sym *count = sym_int(g, 1);
  for (int i = 0; i < ir_rank(sum); i++)
    if (sum->attrs.reduce.axes >> i & 1) count = sym_mul(g, count, sum->in[0]->shape.dim[i]);
  if (!dtype_is_float(node->dtype)) return NULL;
  if (!scaled)
    return bare(node->in[1]) == ir_sym(g, node->dtype, count) ||
                   (sym_is_constant(count) && ir_is_number(node->in[1], (double)count->value))
               ? sum
               : NULL;
  Node *inverse = ir_float(g, node->dtype, 1 / (double)count->value);
  return sym_is_constant(count) && ir_is_number(inverse, factor) ? sum : NULL;
}

static Node *match_square(Node *node) {
  node = without_float_casts(node);
  return node->op == OP_MUL && node->in[0] == node->in[1] ? node->in[0] : NULL;
}

// Whether `statistic` broadcasts as `sum` does.
static bool fits(const Node *statistic, const Node *sum) {
  int missing = ir_rank(sum) - ir_rank(statistic);
  for (int i = 0; missing >= 0 && i < ir_rank(sum); i++)
    if (i < missing ? !sym_is(sum->shape.dim[i], 1)
                    : !sym_same(sum->shape.dim[i], statistic->shape.dim[i - missing]))
      return false;
  return missing >= 0;
}

// What a norm measures: the mean square of `x` over the axes of `sum`, perhaps about its mean.
typedef struct {
  Node *x, *sum;
  bool centered;
  double epsilon;
} Spread;

static bool is_mean_of(Graph *g, Node *mean, const Spread *s, Node *x) {
  Node *sum = match_mean(g, mean);
  return sum && sum->attrs.reduce.axes == s->sum->attrs.reduce.axes &&
         without_widening(sum->in[0]) == without_widening(x);
}

// x, if `node` is x - mean(x).
static Node *match_centered(Graph *g, Node *node, const Spread *s) {
  node = without_widening(node);
  bool is =
      node->op == OP_SUB && fits(node->in[1], s->sum) && is_mean_of(g, node->in[1], s, node->in[0]);
  return is ? without_widening(node->in[0]) : NULL;
}

// mean(x^2), mean((x - mean(x))^2) or mean(x^2) - mean(x)^2, perhaps kept from being negative.
static bool match_variance(Graph *g, Node *node, Spread *s) {
  double bound;
  Node *unbounded = match_with_number(bare(node), OP_MAX, &bound);
  node = bare(unbounded && bound == 0 ? unbounded : node);
  s->sum = match_mean(g, node->op == OP_SUB ? node->in[0] : node);
  Node *squared = s->sum ? match_square(s->sum->in[0]) : NULL;
  if (!squared) return false;
  if (node->op == OP_SUB) {
    Node *mean = match_square(bare(node->in[1]));
    s->x = without_widening(squared);
    return s->centered = mean && is_mean_of(g, mean, s, squared);
  }
  s->x = match_centered(g, squared, s);
  s->centered = s->x;
  if (!s->x) s->x = without_widening(squared);
  return true;
}

// Whether `node` to the power of `exponent` is 1 / sqrt(variance + epsilon).
static bool match_spread(Graph *g, Node *node, double exponent, Spread *s) {
  Node *base = bare(node), *inner;
  for (double power;; base = bare(inner), exponent *= power) {
    if (base->op == OP_SQRT) {
      inner = base->in[0], power = 0.5;
    } else if (base->op == OP_DIV && ir_is_number(base->in[0], 1)) {
      inner = base->in[1], power = -1;
    } else if (!(inner = match_with_number(base, OP_POW, &power))) {
      break;
    }
  }
  if (exponent != -0.5) return false;
  inner = match_with_number(base, OP_ADD, &s->epsilon);
  if (!inner) s->epsilon = 0;
  return match_variance(g, inner ? inner : base, s) && fits(node, s->sum);
}

// Over trailing axes or over one; NULL for others.
static Node *norm_over_axes(Graph *g, const Spread *s, DType dtype) {
  Node *x = ir_cast(g, s->x, dtype_is_half(dtype) && s->x->dtype != dtype ? F32 : dtype);
  uint32_t axes = (uint32_t)s->sum->attrs.reduce.axes;
  int first = __builtin_ctz(axes), rank = ir_rank(x);
  for (int i = first; i < rank; i++)
    if (sym_is(x->shape.dim[i], 1)) axes |= axis_bit(i);
  bool is_trailing = axes == axes_from(first, rank);
  if (!is_trailing && s->sum->attrs.reduce.axes != axis_bit(first)) return NULL;
  Node *rows = is_trailing ? ir_flatten(g, x, first, rank) : ir_move_axis(g, x, first, -1);
  Node *norm = ir_norm(g, rows, NULL, NULL, s->epsilon, s->centered);
  norm = is_trailing ? ir_reshape(g, norm, x->shape) : ir_move_axis(g, norm, -1, first);
  return ir_cast(g, norm, dtype);
}

static Node *norm_if_deviations(Graph *g, Node *node, const Spread *s) {
  Node *x = s->centered ? match_centered(g, node, s) : without_widening(node);
  return x == s->x ? norm_over_axes(g, s, node->dtype) : NULL;
}

// `node` * `statistic` ^ `exponent`, where `node` may have been given the norm's scale already.
static Node *normalised(Graph *g, Node *node, Node *statistic, double exponent) {
  Spread s;
  if (!match_spread(g, statistic, exponent, &s)) return NULL;
  Node *norm = norm_if_deviations(g, node, &s);
  for (int side = 0; !norm && node->op == OP_MUL && side < 2; side++)
    if ((norm = norm_if_deviations(g, node->in[side], &s)))
      norm = ir_mul(g, norm, node->in[1 - side]);
  return norm;
}

// d / sqrt(variance + epsilon) -> norm(x), where d is x or x - mean(x)
static Node *norm_of_quotient(Rewriter *r, Node *div) {
  return normalised(r->g, div->in[0], div->in[1], -1);
}

// d * (variance + epsilon)^-0.5 -> norm(x), also with the scale in the second factor
static Node *norm_of_factors(Graph *g, Node *node, Node *factor) {
  Node *norm = normalised(g, node, factor, 1);
  factor = without_float_casts(factor);
  for (int side = 0; !norm && factor->op == OP_MUL && side < 2; side++)
    if ((norm = normalised(g, node, factor->in[side], 1)))
      norm = ir_mul(g, norm, ir_cast(g, factor->in[1 - side], norm->dtype));
  return norm;
}

static Node *norm_of_product(Rewriter *r, Node *mul) {
  Node *norm = norm_of_factors(r->g, mul->in[0], mul->in[1]);
  return norm ? norm : norm_of_factors(r->g, mul->in[1], mul->in[0]);
}

// x * factor + (shift - mean * factor) -> norm(x) + shift, as TensorFlow writes it
static Node *norm_of_affine(Rewriter *r, Node *add) {
  for (int choice = 0; choice < 8; choice++) {
    Node *scaled = add->in[choice & 1], *offset = add->in[1 - (choice & 1)];
    if (scaled->op != OP_MUL || offset->op != OP_SUB || offset->in[1]->op != OP_MUL) continue;
    int left = choice >> 1 & 1, right = choice >> 2;
    Node *factor = scaled->in[1 - left], *mean = offset->in[1]->in[right];
    if (factor != offset->in[1]->in[1 - right] || !match_mean(r->g, mean)) continue;
    Node *norm = norm_of_factors(r->g, ir_sub(r->g, scaled->in[left], mean), factor);
    if (norm) return ir_add(r->g, norm, offset->in[0]);
  }
  return NULL;
}

// half(norm(float32(x))) -> norm(x), whose statistics are float32 anyway
static Node *narrow_norm(Rewriter *r, Node *cast) {
  Node *norm = cast->in[0];
  if (norm->op != OP_NORM || norm->count > 1 || !used_once(r, norm)) return NULL;
  Node *x = without_widening(norm->in[0]);
  return x->dtype == cast->dtype
             ? ir_norm(r->g, x, NULL, NULL, norm->attrs.norm.epsilon, norm->attrs.norm.centered)
             : NULL;
}

// norm(x) * scale -> norm(x, scale), and norm(x, scale) + shift -> norm(x, scale, shift)
static Node *absorb_vector(Rewriter *r, Node *node) {
  Graph *g = r->g;
  for (int side = 0; side < 2; side++) {
    Node *norm = node->in[side], *vector = node->in[1 - side];
    if (norm->op != OP_NORM || !used_once(r, norm) || norm->attrs.norm.shifted) continue;
    Sym *width = ir_dim(g, norm, -1);
    if (!ir_rank(vector) || ir_rank(vector) > ir_rank(norm) ||
        !sym_same(ir_dim(g, vector, -1), width) || !sym_same(ir_size(g, vector), width))
      continue;
    Node *scale = norm->attrs.norm.scaled ? norm->in[1] : NULL;
    if (node->op == OP_MUL && scale) continue;
    vector = ir_reshape(g, vector, SHAPE(width));
    return ir_norm(g, norm->in[0], node->op == OP_MUL ? vector : scale,
                   node->op == OP_ADD ? vector : NULL, norm->attrs.norm.epsilon,
                   norm->attrs.norm.centered);
  }
  return NULL;
}

// ---- Statistics in float32

// Whether `node` follows from a sum by operations that keep its size.
static bool is_statistic(Graph *g, const Node *node, int *steps) {
  if (node->op == OP_REDUCE) return node->attrs.reduce.combine == OP_ADD;
  if (op_info[node->op].class != CLASS_MAP && node->op != OP_RESHAPE) return false;
  for (int i = 0; i < node->count; i++)
    if (node->in[i]->count && sym_same(ir_size(g, node), ir_size(g, node->in[i])) &&
        --*steps >= 0 && is_statistic(g, node->in[i], steps))
      return true;
  return false;
}

// The float32 statistic of which `node` is the rounding, or NULL.
static Node *unrounded(Graph *g, Node *node) {
  Node *cast = node->op == OP_RESHAPE ? node->in[0] : node;
  if (cast->op != OP_CAST || !dtype_is_half(cast->dtype) || cast->in[0]->dtype != F32 ||
      !is_statistic(g, cast->in[0], &(int){MOST_STEPS}))
    return NULL;
  return ir_reshape(g, cast->in[0], node->shape);
}

// sum(x * x) -> half(sum(float32(x) * float32(x)))
static Node *widen_squares(Rewriter *r, Node *sum) {
  Graph *g = r->g;
  Node *x = match_square(without_widening(sum->in[0]));
  if (!x || !dtype_is_half(x->dtype) || sum->attrs.reduce.combine != OP_ADD || sum->dtype == F64)
    return NULL;
  x = ir_widen(g, x);
  return ir_cast(g, ir_reduce(g, OP_ADD, ir_mul(g, x, x), sum->attrs.reduce.axes), sum->dtype);
}

// f(half(statistic), ..) -> half(f(statistic, ..))
static Node *widen_statistic(Rewriter *r, Node *node) {
  Graph *g = r->g;
  if (node->op == OP_CAST) return node->dtype == F32 ? unrounded(g, node->in[0]) : NULL;
  bool is_arithmetic = node->op == OP_SQRT || (node->op >= OP_ADD && node->op <= OP_MAX);
  if (!is_arithmetic || !dtype_is_half(node->dtype)) return NULL;
  Node *wide[2] = {0};
  for (int i = 0; i < node->count; i++) wide[i] = unrounded(g, node->in[i]);
  if (!wide[0] && !wide[1]) return NULL;
  for (int i = 0; i < node->count; i++) wide[i] = wide[i] ? wide[i] : ir_widen(g, node->in[i]);
  Node *result =
      wide[1] ? ir_binary(g, node->op, wide[0], wide[1]) : ir_unary(g, node->op, wide[0]);
  return ir_cast(g, result, node->dtype);
}

void fuse_norms(Graph *g, Region *region) {
  static const Rule norms[] = {{OP_DIV, norm_of_quotient},
                               {OP_MUL, norm_of_product},
                               {OP_ADD, norm_of_affine},
                               {OP_CAST, narrow_norm},
                               {OP_MUL, absorb_vector},
                               {OP_ADD, absorb_vector},
                               {0}};
  static const Rule statistics[] = {{OP_REDUCE, widen_squares}, {ANY_OP, widen_statistic}, {0}};
  rewrite(g, region, norms, NULL);
  rewrite(g, region, statistics, NULL);
}
