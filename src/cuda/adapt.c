// Rewrites that suit the kernels here, and no other back end.
#include "cuda/schedule.h"
#include "passes/rewrite.h"

// scatter(x, i, u) -> scatter(x, i[order], u[order]), so that one thread combines all updates of an
// element, in their order, and no atomics are needed.
static Node *sort_updates(Rewriter *r, Node *scatter) {
  if (scatter->attrs.scatter.combine == SCATTER_REPLACE || scatter->attrs.scatter.sorted)
    return NULL;
  Graph *g = r->g;
  Node *order = ir_argsort(g, ir_cast(g, scatter->in[1], I32), 0), sorted = *scatter;
  sorted.attrs.scatter.sorted = true;
  return ir_rebuild(g, &sorted,
                    (Node *[]){scatter->in[0], ir_gather(g, scatter->in[1], order, 0),
                               ir_gather(g, scatter->in[2], order, 0)});
}

void adapt_to_kernels(Graph *g, Region *region) {
  static const Rule rules[] = {{OP_SCATTER, sort_updates}, {0}};
  rewrite(g, region, rules, NULL);
}
