#include "ir/indices.h"

Node *clamp_index(Graph *g, Node *index, Sym *size) {
  return ir_binary(g, OP_MIN, ir_with(g, OP_MAX, index, 0),
                   ir_sym(g, index->dtype, sym_plus(g, size, -1)));
}

Node *mirror_index(Graph *g, Node *index, Sym *size, bool at_centers) {
  Sym *period = sym_max(g, sym_times(g, sym_plus(g, size, -at_centers), 2), sym_int(g, 1));
  Node *last = ir_sym(g, I64, sym_plus(g, period, at_centers - 1));
  Node *opposite = ir_sub(g, ir_int(g, I64, at_centers - 1), index);
  index = ir_binary(g, OP_REM, ir_binary(g, OP_MAX, index, opposite), ir_sym(g, I64, period));
  return ir_binary(g, OP_MIN, index, ir_sub(g, last, index));
}

Node *index_is_inside(Graph *g, Node *index, Sym *size) {
  return ir_binary(g, OP_EQ, index, clamp_index(g, index, size));
}

Node *lies_between(Graph *g, Node *x, Node *lowest, Node *highest) {
  return ir_binary(g, OP_AND, ir_binary(g, OP_LE, lowest, x), ir_binary(g, OP_LE, x, highest));
}

static Node *check_range(Graph *g, Node *x, Op below, Sym *limit, const char *what) {
  x = ir_cast(g, x, I64);
  Node *ok = ir_binary(g, OP_AND, ir_binary(g, OP_LE, ir_int(g, I64, 0), x),
                       ir_binary(g, below, x, ir_sym(g, I64, limit)));
  return ir_check(g, x, ok, 0, what, limit);
}

Node *check_count(Graph *g, Node *count, Sym *most, const char *what) {
  return check_range(g, count, OP_LE, most, what);
}

Node *check_below(Graph *g, Node *place, Sym *size, const char *what) {
  return check_range(g, place, OP_LT, size, what);
}

Node *rows_of_entries(Graph *g, Node *x, Node *rows) {
  Sym *length = ir_dim(g, x, 1);
  Node *starts = ir_mul(g, ir_iota_along(g, I64, ir_dim(g, x, 0), 0, 2), ir_sym(g, I64, length));
  return ir_gather(g, ir_flatten(g, x, 0, 2), ir_add(g, starts, clamp_index(g, rows, length)), 0);
}

Node *zero_unless(Graph *g, Node *condition, Node *x) {
  while (ir_rank(condition) < ir_rank(x)) condition = ir_unsqueeze(g, condition, -1);
  return ir_select(g, condition, x, ir_int(g, x->dtype, 0));
}
