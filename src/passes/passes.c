// The order of the fusions, and the way back out of them.
#include "passes/passes.h"

#include "passes/rewrite.h"

void pass_fuse(Graph *g, Region *region) {
  static void (*const fusions[])(Graph *, Region *) = {fuse_norms, fuse_attention, fuse_linears};
  for (int i = 0; i < COUNT_OF(fusions); i++) {
    fusions[i](g, region);
    region_verify(g, region);
  }
}

typedef struct {
  bool (*keeps)(const void *context, Graph *g, Node *node);
  const void *context;
} Wishes;

static Node *decompose(Rewriter *r, Node *node) {
  const Wishes *wishes = r->context;
  Node *whole = node->op == OP_PICK ? node->in[0] : node;
  const OpInfo *info = &op_info[whole->op];
  if (!node->dtype || !info->decompose || wishes->keeps(wishes->context, r->g, whole)) return NULL;
  return info->decompose(r->g, node);
}

void pass_decompose(Graph *g, Region *region,
                    bool (*keeps)(const void *context, Graph *g, Node *node), const void *context) {
  static const Rule rules[] = {{ANY_OP, decompose}, {0}};
  rewrite(g, region, rules, &(Wishes){keeps, context});
  region_verify(g, region);
}
