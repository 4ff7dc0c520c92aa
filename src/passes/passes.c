// The order of the fusions, and the way back out of them.
#include "passes/passes.h"

#include "passes/rewrite.h"

static int count_convolutions(Graph *g, const Region *region) {
  NodeList order = region_order(g, region);
  int count = 0;
  FOR_EACH (node, order) {
    count += (*node)->op == OP_CONV || (*node)->op == OP_INTEGER_CONV;
    if (node_region(*node)) count += count_convolutions(g, node_region(*node));
  }
  return count;
}

// Whether some norm takes groups of channels that lie last.
static bool norms_turned_groups(Graph *g, const Region *region) {
  NodeList order = region_order(g, region);
  FOR_EACH (node, order) {
    if ((*node)->op != OP_NORM || (*node)->count > 1 || (*node)->in[0]->op != OP_RESHAPE) continue;
    Node *x = (*node)->in[0]->in[0];
    while (op_info[x->op].class == CLASS_MAP) x = x->in[0];
    if (ir_rank(x) > 3 && x->op == OP_TRANSPOSE && x == ir_move_axis(g, x->in[0], -1, 1))
      return true;
  }
  return false;
}

static void arrange_convolutions(Graph *g, Region *region) {
  int count = count_convolutions(g, region);
  if (!count && !norms_turned_groups(g, region)) return;
  if (count == 1) keep_channels_first(g, region);
  sink_transposes(g, region);
  align_channels(g, region);
}

void pass_fuse(Graph *g, Region *region, Keeps *keeps, const void *context) {
  static void (*const fusions[])(Graph *, Region *) = {
      fuse_scans,     fuse_packed,          fuse_unit_lengths, fuse_norms,
      fuse_attention, arrange_convolutions, fuse_linears,      arrange_quantized};
  fuse_quantized(g, region, keeps, context);
  for (int i = 0; i < COUNT_OF(fusions); i++) {
    fusions[i](g, region);
    region_verify(g, region);
  }
}

typedef struct {
  Keeps *keeps;
  const void *context;
} Wishes;

static Node *decompose(Rewriter *r, Node *node) {
  const Wishes *wishes = r->context;
  Node *whole = node->op == OP_PICK ? node->in[0] : node;
  const OpInfo *info = &op_info[whole->op];
  if (!node->dtype || !info->decompose || wishes->keeps(wishes->context, r->g, whole)) return NULL;
  return info->decompose(r->g, node);
}

void pass_decompose(Graph *g, Region *region, Keeps *keeps, const void *context) {
  static const Rule rules[] = {{ANY_OP, decompose}, {0}};
  rewrite(g, region, rules, &(Wishes){keeps, context});
  region_verify(g, region);
}
