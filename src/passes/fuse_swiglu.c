// The gated unit of a decoder, for many rows in half precision.
#include <string.h>

#include "ir/packed_swiglu.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

enum { FEW_ROWS = 16 };

// The x of x * sigmoid(x), or NULL.
static Node *match_silu(Rewriter *r, Node *node) {
  if (!used_once(r, node)) return NULL;
  node = without_float_casts(node);
  for (int side = 0; node->op == OP_MUL && side < 2; side++) {
    Node *x = without_float_casts(node->in[side]), *gate = without_float_casts(node->in[1 - side]);
    if (gate->op == OP_SIGMOID && without_float_casts(gate->in[0]) == x) return x;
  }
  return NULL;
}

static bool are_alike(const Node *a, const Node *b) {
  if (a->op != OP_PACKED_LINEAR || b->op != a->op || a->in[0] != b->in[0] ||
      memcmp(a->attrs.words, b->attrs.words, sizeof a->attrs.words) != 0)
    return false;
  for (int i = 0; i < a->count; i++)
    if (a->in[i]->dtype != b->in[i]->dtype || !shape_same(&a->in[i]->shape, &b->in[i]->shape))
      return false;
  return true;
}

// silu(packed_linear(x, v)) * packed_linear(x, w) -> packed_swiglu(x, v, w)
static Node *fuse_unit(Rewriter *r, Node *product) {
  Graph *g = r->g;
  for (int side = 0; dtype_is_half(product->dtype) && side < 2; side++) {
    Node *gate = match_silu(r, product->in[side]), *linear = product->in[1 - side];
    if (gate && are_alike(gate, linear) && used_once(r, linear) && use_count(r, gate) <= 2 &&
        guard_less(g, sym_int(g, FEW_ROWS), shape_product(g, &gate->shape, 0, ir_rank(gate) - 1)))
      return ir_packed_swiglu(g, gate, linear);
  }
  return NULL;
}

void fuse_swiglu(Graph *g, Region *region) {
  static const Rule rules[] = {{OP_MUL, fuse_unit}, {0}};
  rewrite(g, region, rules, NULL);
}
