// Comparisons of symbolic integers, the guards that decide them, and general operations.
#include "ir/graph.h"

static Sym *applied(Graph *g, Op op, Sym *a, Sym *b, Sym *c, int64_t lowest, int64_t highest) {
  return sym_of_atom(
      g, (Atom){ATOM_APPLY, op, I64, I64, a, b, c, .lowest = lowest, .highest = highest});
}

// Whether a <= b - margin in every run.
static bool always_below(Graph *g, Sym *a, Sym *b, int margin) {
  if ((__int128)a->highest + margin <= b->lowest) return true;
  // The difference is exact only where it cannot wrap.
  bool small = a->lowest > INT64_MIN / 2 && b->lowest > INT64_MIN / 2 &&
               (a->lowest >= 0 || b->highest < INT64_MAX / 2) &&
               (b->lowest >= 0 || a->highest < INT64_MAX / 2);
  return (a == b && !margin) || (small && sym_sub(g, b, a)->lowest >= margin);
}

Sym *sym_less(Graph *g, Sym *a, Sym *b) {
  a = sym_resolve(a), b = sym_resolve(b);
  if (always_below(g, a, b, 1)) return sym_int(g, 1);
  if (always_below(g, b, a, 0)) return sym_int(g, 0);
  return applied(g, OP_LT, a, b, NULL, 0, 1);
}

Sym *sym_equal(Graph *g, Sym *a, Sym *b) {
  a = sym_resolve(a), b = sym_resolve(b);
  if (a == b) return sym_int(g, 1);
  if (always_below(g, a, b, 1) || always_below(g, b, a, 1)) return sym_int(g, 0);
  return a->id < b->id ? applied(g, OP_EQ, a, b, NULL, 0, 1) : applied(g, OP_EQ, b, a, NULL, 0, 1);
}

Sym *sym_min(Graph *g, Sym *a, Sym *b) {
  a = sym_resolve(a), b = sym_resolve(b);
  if (always_below(g, a, b, 0)) return a;
  if (always_below(g, b, a, 0)) return b;
  return applied(g, OP_MIN, a, b, NULL, min64(a->lowest, b->lowest), min64(a->highest, b->highest));
}

Sym *sym_max(Graph *g, Sym *a, Sym *b) {
  a = sym_resolve(a), b = sym_resolve(b);
  if (always_below(g, b, a, 0)) return a;
  if (always_below(g, a, b, 0)) return b;
  return applied(g, OP_MAX, a, b, NULL, max64(a->lowest, b->lowest), max64(a->highest, b->highest));
}

Sym *sym_select(Graph *g, Sym *condition, Sym *if_true, Sym *if_false) {
  if_true = sym_resolve(if_true), if_false = sym_resolve(if_false);
  if (sym_is_constant(condition) || if_true == if_false)
    return condition->value ? if_true : if_false;
  return applied(g, OP_SELECT, sym_resolve(condition), if_true, if_false,
                 min64(if_true->lowest, if_false->lowest),
                 max64(if_true->highest, if_false->highest));
}

// What the operation gives on unbounded integers, where the normal form can say; else NULL.
static Sym *apply_exactly(Graph *g, Op op, Sym *a, Sym *b) {
  switch (op) {
    case OP_CAST: return a;
    case OP_NEG: return sym_times(g, a, -1);
    case OP_ADD: return sym_add(g, a, b);
    case OP_SUB: return sym_sub(g, a, b);
    case OP_MUL: return sym_mul(g, a, b);
    case OP_DIV: return a->lowest >= 0 && b->lowest > 0 ? sym_div(g, a, b) : NULL;
    case OP_REM: return a->lowest >= 0 && b->lowest > 0 ? sym_mod(g, a, b) : NULL;
    case OP_MIN: return sym_min(g, a, b);
    case OP_MAX: return sym_max(g, a, b);
    case OP_EQ: return sym_equal(g, a, b);
    case OP_LT: return sym_less(g, a, b);
    case OP_LE: return sym_sub(g, sym_int(g, 1), sym_less(g, b, a));
    default: return NULL;
  }
}

static bool is_plain_integer(DType dtype) { return !dtype_is_float(dtype) && dtype != U64; }

Sym *sym_apply(Graph *g, Op op, DType operand, DType result, Sym *a, Sym *b, Sym *c) {
  if (op == OP_SELECT) return sym_select(g, a, b, c);
  a = sym_resolve(a), b = b ? sym_resolve(b) : NULL;
  Scalar value = scalar_apply(op, operand, result, a->value, b ? b->value : 0, 0);
  if (sym_is_constant(a) && (!b || sym_is_constant(b))) return sym_int(g, value);
  bool ranged = is_plain_integer(result);
  int64_t lowest = ranged ? scalar_lowest(result) : INT64_MIN;
  int64_t highest = ranged ? scalar_highest(result) : INT64_MAX;
  Sym *exact = ranged && is_plain_integer(operand) ? apply_exactly(g, op, a, b) : NULL;
  if (exact && exact->lowest >= lowest && exact->highest <= highest) return exact;
  // Sizes pass through int32 in many exports; that they fit is worth a guard.
  if (exact && result == I32 && exact->value == value &&
      !guard_less(g, exact, sym_int(g, lowest)) && !guard_less(g, sym_int(g, highest), exact))
    return exact;
  return sym_of_atom(
      g, (Atom){ATOM_APPLY, op, operand, result, a, b, .lowest = lowest, .highest = highest});
}

bool guard(Graph *g, Sym *condition) {
  condition = sym_resolve(condition);
  bool holds = condition->value != 0;
  if (sym_is_constant(condition)) return holds;
  VEC_PUSH(g->arena, g->symbols.guards, {condition, holds});
  if (!holds || (condition->lowest == 0 && condition->highest == 1))
    condition->same = sym_int(g, holds);
  return holds;
}

bool guard_equal(Graph *g, Sym *a, Sym *b) {
  if (!guard(g, sym_equal(g, a, b))) return false;
  a = sym_resolve(a), b = sym_resolve(b);
  if (a == b) return true;
  bool keep_a = sym_is_constant(a) || (!sym_is_constant(b) && a->id < b->id);
  (keep_a ? b : a)->same = keep_a ? a : b;
  return true;
}

bool guard_is(Graph *g, Sym *a, int64_t value) { return guard_equal(g, a, sym_int(g, value)); }
bool guard_less(Graph *g, Sym *a, Sym *b) { return guard(g, sym_less(g, a, b)); }
bool guard_negative(Graph *g, Sym *a) { return guard_less(g, a, sym_int(g, 0)); }

int64_t guard_value(Graph *g, Sym *a) {
  a = sym_resolve(a);
  if (sym_is_constant(a)) return a->value;
  // Not through sym_equal, which would refuse to build on an expression at the limit of depth.
  Sym *value = sym_int(g, a->value);
  VEC_PUSH(g->arena, g->symbols.guards, {sym_sub(g, a, value), false});
  a->same = value;
  return a->value;
}
