// `precision=fp16`: float32 products take float16 operands and give float16 results, which halves
// their bytes and doubles their rate. Sums and all other arithmetic stay float32.
#include <math.h>

#include "cuda/schedule.h"
#include "ir/fused.h"

enum { LARGEST_HALF = 65504 };

// Rows of other lengths than a multiple of 16 bytes would miss the fast kernels.
static bool is_halved(Graph *g, const Node *node) {
  bool is_product = node->op == OP_LINEAR || node->op == OP_ATTENTION ||
                    (node->op == OP_CONV && node->attrs.conv.groups == 1);
  return is_product && node->dtype == F32 &&
         sym_exact_div(g, ir_dim(g, node->in[0], -1), sym_int(g, 8));
}

// The cast goes below views, where the kernel that computes the value can take it.
static Node *halved(Graph *g, Node *x) {
  if (op_info[x->op].class != CLASS_VIEW) return ir_cast(g, x, F16);
  Node view = *x;
  view.dtype = F16;
  return ir_rebuild(g, &view, (Node *[]){halved(g, x->in[0])});
}

static Node *in_half(Graph *g, const Node *product, Node **operands) {
  Node half = *product;
  half.dtype = F16;
  // A mask's huge numbers must not become infinite, or a row that is all masked would be NaN.
  if (product->op == OP_ATTENTION && product->count > 3) {
    Node *mask = operands[3];
    operands[3] = ir_select(g, ir_with(g, OP_EQ, mask, -INFINITY), mask,
                            ir_with(g, OP_MAX, mask, -LARGEST_HALF));
  }
  for (int i = 0; i < product->count; i++)
    if (operands[i]->dtype == F32) operands[i] = halved(g, operands[i]);
  return ir_cast(g, ir_rebuild(g, &half, operands), F32);
}

void halve_products(Graph *g, Region *region) {
  NodeList order = region_order(g, region);
  // A computed factor is rounded for all its users, so that it is stored once.
  NodeSet is_rounded = NEW_BY_NODE(g, bool);
  FOR_EACH (node, order) {
    if (!is_halved(g, *node)) continue;
    Node *x = (*node)->in[0];
    while (op_info[x->op].class == CLASS_VIEW) x = x->in[0];
    AT(is_rounded, x) = x->count > 0;
  }
  NodeMap replaced = NEW_BY_NODE(g, Node *);
  FOR_EACH (each, order) {
    Node *node = *each, **operands = NEW(g->arena, Node *, node->count);
    g->origin = node->origin;
    for (int i = 0; i < node->count; i++) operands[i] = AT(replaced, node->in[i]);
    Node *value = is_halved(g, node) ? in_half(g, node, operands)
                  : node->count      ? ir_rebuild(g, node, operands)
                                     : node;
    AT(replaced, node) = AT(is_rounded, node) ? ir_cast(g, ir_cast(g, value, F16), F32) : value;
  }
  FOR_EACH (result, region->results) *result = AT(replaced, *result);
}
