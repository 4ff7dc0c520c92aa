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

// argsort(float64 x) -> argsort(an int64 that sorts as x does), as MLX has no float64 here.
static Node *sort_doubles_as_integers(Rewriter *r, Node *sort) {
  Graph *g = r->g;
  Node *x = sort->in[0];
  if (x->dtype != F64) return NULL;
  Node *size = ir_bitcast(g, ir_unary(g, OP_ABS, x), I64);
  Node *key = ir_select(g, ir_with(g, OP_LT, x, 0), ir_unary(g, OP_NEG, size), size);
  key = ir_select(g, ir_is_nan(g, x), ir_int(g, I64, INT64_MAX), key);
  return ir_argsort(g, key, sort->attrs.argsort.axis);
}

void adapt_to_kernels(Graph *g, Region *region) {
  static const Rule rules[] = {
      {OP_SCATTER, sort_updates}, {OP_ARGSORT, sort_doubles_as_integers}, {0}};
  rewrite(g, region, rules, NULL);
}
