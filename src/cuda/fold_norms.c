// Finds the norms that the products around them can compute: those of a product plus an addend,
// whose users are all products, or addends of further such sums.
#include <math.h>

#include "cuda/decoding.h"
#include "cuda/folding.h"
#include "passes/substitute.h"

// Uses count through reshapes that keep the rows.
typedef struct {
  int uses, absorbed_uses;
  bool varies;             // between runs, so it is not hoisted
  Node *product, *addend;  // of a sum
  bool is_summand;         // of a product
  bool feeds_product;      // of a norm
  double largest_gain;     // of a norm that may be folded
  Node *norm, *record;     // of a sum: the first such norm; its OP_SUMMED
} Fact;

typedef struct {
  Graph *g;
  const Target *target;
  BY_NODE(Fact) facts;
  NodeMap replacements;
} Folder;

static bool keeps_rows(const Node *node) {
  const Node *x = node->op == OP_RESHAPE ? node->in[0] : NULL;
  return x && ir_rank(x) && ir_rank(node) &&
         sym_same(x->shape.dim[ir_rank(x) - 1], node->shape.dim[ir_rank(node) - 1]);
}

static Node *bare(Node *node) {
  while (keeps_rows(node)) node = node->in[0];
  return node;
}

static Fact *fact_of(const Folder *f, Node *node) { return &AT(f->facts, bare(node)); }

static bool is_folding_product(const Folder *f, Node *node) {
  Sym *offset;
  return node->op == OP_LINEAR && dtype_is_half(node->dtype) && AT(f->facts, node->in[0]).varies &&
         dense_source(f->g, node->in[1], &offset)->op == OP_CONST && sym_is_constant(offset) &&
         !is_thin_linear(f->target, f->g, node) && is_hopper_linear(f->target, f->g, node);
}

static void study_sum(const Folder *f, Node *sum) {
  if (!shape_same(&sum->in[0]->shape, &sum->in[1]->shape)) return;
  for (int side = 0; side < 2 && !AT(f->facts, sum).product; side++) {
    Node *product = bare(sum->in[side]);
    if (AT(f->facts, product).uses > 1 || !is_folding_product(f, product) ||
        ir_dim(f->g, product, -1)->value % 8)
      continue;
    AT(f->facts, product).is_summand = true;
    AT(f->facts, sum).product = product;
    AT(f->facts, sum).addend = sum->in[1 - side];
    fact_of(f, sum->in[1 - side])->absorbed_uses++;
  }
}

// Or 0, unless the gain is at hand and finite.
static double largest_gain(const Node *gain) {
  const void *elements = gain->op == OP_CONST ? gain->attrs.constant.data->host : NULL;
  double largest = 0;
  for (int64_t i = 0; elements && i < shape_count_now(&gain->shape); i++) {
    double size = fabs(scalar_as_double(scalar_load(elements, gain->dtype, i)));
    if (!isfinite(size)) return 0;
    largest = fmax(largest, size);
  }
  return isnormal((float)largest) && isnormal((float)(1 / largest)) ? largest : 0;
}

static void study_norm(const Folder *f, Node *norm) {
  Fact *sum = fact_of(f, norm->in[0]);
  if (!sum->product || sum->norm || !norm->attrs.norm.centered || norm->count < 3 ||
      norm->in[2]->op != OP_CONST)
    return;
  // The folded norm sees a rounded sum. Where the mean is large, that may cost no more than the
  // rounding that there is anyway: of a sum with other users, or of an addend that is a norm.
  if (sum->uses == 1 && bare(sum->addend)->op != OP_NORM) return;
  if (guard_less(f->g, ir_size(f->g, norm), sym_int(f->g, LEAST_FOLDED))) return;
  AT(f->facts, norm).largest_gain = largest_gain(norm->in[1]);
  sum->norm = norm;
}

// Layers without a bias are left alone, as they may yet gate each other.
static void study_product(const Folder *f, Node *product) {
  Node *norm = bare(product->in[0]);
  if (!AT(f->facts, norm).largest_gain || AT(f->facts, product).is_summand || product->count < 3 ||
      !is_folding_product(f, product))
    return;
  AT(f->facts, norm).absorbed_uses++;
  AT(f->facts, norm).feeds_product = true;
}

static void study(const Folder *f, const Region *region, NodeList order) {
  FOR_EACH (each, order) {
    Node *node = *each;
    AT(f->facts, node).varies = node->op == OP_ARG;
    for (int i = 0; i < node->count; i++) {
      AT(f->facts, node).varies |= AT(f->facts, node->in[i]).varies;
      fact_of(f, node->in[i])->uses += !keeps_rows(node);
    }
  }
  FOR_EACH (result, region->results) fact_of(f, *result)->uses++;
  FOR_EACH (node, order) {
    if ((*node)->op == OP_ADD) study_sum(f, *node);
    if ((*node)->op == OP_NORM) study_norm(f, *node);
  }
  FOR_EACH (node, order)
    if ((*node)->op == OP_LINEAR) study_product(f, *node);
}

static bool is_folded(const Folder *f, Node *norm) {
  const Fact *fact = norm ? fact_of(f, norm) : NULL;
  return fact && fact->feeds_product && fact->absorbed_uses == fact->uses;
}

static Shape with_width(Graph *g, Shape shape, int64_t width) {
  shape.dim[shape.rank - 1] = sym_int(g, width);
  return shape;
}

// With the leading axes of `shape`.
static Node *as_rows(Graph *g, Node *x, Shape shape) {
  return ir_reshape(g, x, with_width(g, shape, ir_dim(g, x, -1)->value));
}

static int64_t sum_start(Graph *g, const Node *record) {
  return record->count > 2 ? ir_dim(g, record->in[0], -1)->value : 0;
}

// What a layer with `weight`, or none, makes of a norm's vector.
static Node *through(Graph *g, Node *weight, Node *vector) {
  if (!weight) return vector;
  Node *terms = ir_mul(g, ir_cast(g, weight, F32), ir_cast(g, vector, F32));
  return ir_reshape(g, ir_reduce(g, OP_ADD, terms, axis_bit(1)), SHAPE(weight->shape.dim[0]));
}

static Node *normed(const Folder *f, Node *norm, Shape shape, Node *weight) {
  Graph *g = f->g;
  Node *record = fact_of(f, norm->in[0])->record;
  Node *in[] = {as_rows(g, record, shape), through(g, weight, norm->in[1]),
                through(g, weight, norm->in[2])};
  Node node = {OP_NORMED, norm->dtype, shape, 3, in, record->attrs};
  node.attrs.folded.epsilon = norm->attrs.norm.epsilon;
  return ir_node(g, &node);
}

static void replace_sum(const Folder *f, Node *sum) {
  Graph *g = f->g;
  Fact *fact = &AT(f->facts, sum);
  bool measures = is_folded(f, fact->norm), has_normed = is_folded(f, fact->addend);
  if (!measures && !has_normed) return;
  Shape shape = fact->product->shape;
  int64_t width = ir_dim(g, sum, -1)->value;
  Node *before = fact_of(f, fact->addend)->record;
  Node *in[] = {fact->product,
                has_normed ? normed(f, bare(fact->addend), shape, NULL)
                           : as_rows(g, before ? before : fact->addend, shape),
                measures ? fact->norm->in[1] : NULL};
  bool keeps_sum = fact->uses > measures;
  if (measures) shape = with_width(g, shape, record_width(width, keeps_sum));
  double gain = measures ? AT(f->facts, fact->norm).largest_gain : 0;
  fact->record =
      ir_node(g, &(Node){OP_SUMMED, sum->dtype, shape, 2 + measures, in,
                         .attrs.folded = {gain, keeps_sum, before ? sum_start(g, before) : 0}});
  if (keeps_sum)
    AT(f->replacements, sum) =
        ir_reshape(g, ir_part(g, fact->record, -1, sum_start(g, fact->record), width), sum->shape);
}

static void replace_product(const Folder *f, Node *product) {
  Node *x = normed(f, bare(product->in[0]), product->in[0]->shape, product->in[1]);
  AT(f->replacements, product) = ir_rebuild_on(f->g, product, x);
}

void fold_norms(Graph *g, const Target *target, Region *region) {
  if (target->gpu->architecture != 90 || !target->options->enable_compile) return;
  NodeList order = region_order(g, region);
  Folder f = {g, target, NEW_BY_NODE(g, Fact), NEW_BY_NODE(g, Node *)};
  study(&f, region, order);
  FOR_EACH (each, order) {
    Node *node = *each;
    g->origin = node->origin;
    if (AT(f.facts, node).product) replace_sum(&f, node);
    if (node->op == OP_LINEAR && is_folded(&f, node->in[0])) replace_product(&f, node);
  }
  substitute(g, region, f.replacements);
}
