// The elements that reductions must share to run in one kernel.
#include "cuda/fusion.h"

static Run run_of_axes(Graph *g, const Shape *shape, uint32_t axes) {
  if (!axes) return (Run){0};
  int first = __builtin_ctz(axes), end = 32 - __builtin_clz(axes);
  for (int i = first; i < end; i++)
    if (!(axes & axis_bit(i)) && !sym_is(shape->dim[i], 1)) return (Run){0};
  return (Run){shape_product(g, shape, 0, first), shape_product(g, shape, first, end),
               shape_product(g, shape, end, shape->rank)};
}

Run reduced_run(Graph *g, const Node *reduce) {
  if (dtype_accumulator(reduce->dtype) != F32) return (Run){0};
  return run_of_axes(g, &reduce->in[0]->shape, (uint32_t)reduce->attrs.reduce.axes);
}

Run spread_run(Graph *g, const Node *node, const Node *operand) {
  uint32_t axes = 0;
  for (int i = 0, at = ir_rank(operand) - ir_rank(node); i < ir_rank(node); i++, at++)
    if (!sym_is(node->shape.dim[i], 1) && (at < 0 || sym_is(operand->shape.dim[at], 1)))
      axes |= axis_bit(i);
  return run_of_axes(g, &node->shape, axes);
}

bool runs_are_same(Run a, Run b) {
  return a.length && b.length && sym_same(a.outer, b.outer) && sym_same(a.length, b.length) &&
         sym_same(a.inner, b.inner);
}

bool run_suits_blocks(Graph *g, Run run) {
  enum { SHORT_ROW = 1 << 16, MANY_ROWS = 16, SHORT_COLUMN = 1024, MANY_COLUMNS = 2048 };
  bool is_row = sym_is(run.inner, 1);
  Sym *is_long = sym_less(g, sym_int(g, is_row ? SHORT_ROW : SHORT_COLUMN), run.length);
  Sym *are_few =
      sym_less(g, sym_mul(g, run.outer, run.inner), sym_int(g, is_row ? MANY_ROWS : MANY_COLUMNS));
  return !guard(g, sym_mul(g, is_long, are_few));
}
