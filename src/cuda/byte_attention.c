// Attention as QDQ models have it, on integer tensor cores: a product of bytes, a softmax and
// another product of bytes, with quantizers and any other elementwise nodes between them. Weights
// are rounded once their row's sum is known, so keys beyond one round of a block go by twice.
//
// Floor: a launch and one trip to L2, then the elementwise work on each score.
#include "cuda/fusion.h"
#include "cuda/product.h"

enum { QUERIES = 16, WARP_KEYS = 32, MOST_WARPS = 8, MOST_SIZE = 128, SIZE_UNIT = 8 };

// A factor of `product` as bytes, whose zero point is one number.
static bool match_bytes(Graph *g, const Node *product, int side, Quantized *out_parts) {
  Node *x = product->in[side];
  for (int i = 0; i < ir_rank(x) - 2; i++)
    if (!sym_same(x->shape.dim[i], product->shape.dim[i])) return false;
  return match_centered(g, x, out_parts) &&
         (!out_parts->zero_point || sym_is(ir_size(g, out_parts->zero_point), 1));
}

static bool is_head_size(const Sym *size) {
  return sym_is_constant(size) && size->value <= MOST_SIZE && size->value % SIZE_UNIT == 0;
}

bool is_byte_attention(Graph *g, const Node *scores, const Node *softmax, const Node *mixed) {
  if (scores->op != OP_MATMUL || softmax->op != OP_SOFTMAX || softmax->dtype != F32) return false;
  Quantized parts;
  for (int side = 0; side < 2; side++)
    if (!match_bytes(g, scores, side, &parts) || !match_bytes(g, mixed, side, &parts)) return false;
  Product first = product_of(g, scores), second = product_of(g, mixed);
  return is_head_size(first.depth) && is_head_size(second.columns) &&
         sym_same(first.rows, second.rows) && sym_same(first.columns, second.depth) &&
         sym_same(first.columns, ir_dim(g, softmax, -1));
}

// Defines the type NAME and NAME_zero, and gives the bytes.
static Node *define_factor(Kernel *k, const char *name, const Node *product, int side) {
  Graph *g = k->g;
  Quantized parts;
  match_bytes(g, product, side, &parts);
  DType dtype = parts.values->dtype;
  kernel_type(k, name, dtype);
  kernel_reader(k, arena_format(g->arena, "read_%s_zero", name),
                parts.zero_point ? parts.zero_point : ir_int(g, dtype, 0), SHAPE(sym_int(g, 1)), 1);
  return parts.values;
}

static Node *by_rows(Kernel *k, Node *columns) {
  int64_t perm[MAX_RANK] = {0}, last = ir_rank(columns) - 1;
  for (int i = 0; i <= last; i++) perm[i] = i < last - 1 ? i : 2 * last - 1 - i;
  return kernel_transposed(k, columns, perm);
}

static void build_attention(Kernel *k) {
  Graph *g = k->g;
  const Fusion *fusion = fusion_of(k->s, k->node);
  Product p = product_of(g, fusion->scores);
  Sym *value_size = ir_dim(g, k->node, -1);
  Shape scores = SHAPE(p.batches, p.rows, p.columns);
  int lanes = kernel_lanes(k, p.columns, 4);
  kernel_size(k, "QUERIES", p.rows);
  kernel_size(k, "KEYS", p.columns);
  kernel_size(k, "SIZE", p.depth);
  kernel_size(k, "VALUE_SIZE", value_size);
  kernel_define(k, "LANES", "%d", lanes);
  kernel_define(k, "MOST_WARPS", "%d", MOST_WARPS);
  kernel_reader(k, "read_query", define_factor(k, "Query", fusion->scores, 0),
                SHAPE(p.batches, p.rows, p.depth), SIZE_UNIT);
  kernel_reader(k, "read_key", by_rows(k, define_factor(k, "Key", fusion->scores, 1)),
                SHAPE(p.batches, p.columns, p.depth), SIZE_UNIT);
  kernel_reader(k, "read_value", define_factor(k, "Value", k->node, 1),
                SHAPE(p.batches, p.columns, value_size), 4);
  kernel_between(k, "score_of", fusion->scores, fusion->softmax->in[0], scores, lanes);
  kernel_between(k, "weight_of", fusion->softmax, define_factor(k, "Weight", k->node, 0), scores,
                 lanes);
  kernel_writer(k, "write", SHAPE(p.batches, p.rows, value_size), 4);
  Sym *blocks = sym_mul(g, p.batches, sym_ceil_div(g, p.rows, sym_int(g, QUERIES)));
  for (int warps = 1; warps <= MOST_WARPS; warps++) {
    Sym *covers = sym_less(g, p.columns, sym_int(g, warps * WARP_KEYS + 1));
    kernel_variant(
        k, (Variant){
               warps < MOST_WARPS ? covers : NULL, "byte_attention", NULL, {blocks}, 32 * warps});
  }
}

// The placer chooses it, for the second product, as it needs to know who uses the nodes between.
const KernelOp byte_attention = {OP_MATMUL, NULL, build_attention, .read_often = 3,
                                 .has_epilogue = true};
