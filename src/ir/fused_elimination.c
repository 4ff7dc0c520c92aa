// Gauss-Jordan elimination with partial pivoting. One trip of a loop clears one column in every
// matrix of the batch.
#include "ir/fused.h"

static Shape scalars_of(Graph *g, const Node *a) {
  return SHAPE(ir_dim(g, a, 0), sym_int(g, 1), sym_int(g, 1));
}

Node *ir_eliminate(Graph *g, Node *a, bool inverts) {
  Shape shape = inverts ? a->shape : scalars_of(g, a);
  if (shape_is_empty(&a->shape)) return ir_full(g, a->dtype, shape, 1);
  return ir_node(g, &(Node){OP_ELIMINATE, a->dtype, shape, 1, &a, .attrs.eliminate = {inverts}});
}

// The carried values: [batch, n, n or more], and unless that is inverted [batch, 1, 1].
enum { MATRICES, DETERMINANTS, CARRIED };

static void clear_column(Graph *g, void *context, Node *index, Node **values) {
  const bool *inverts = context;
  Node *a = values[MATRICES], *k = ir_unsqueeze(g, index, 0);
  Node *rows = ir_iota_along(g, I64, ir_dim(g, a, 1), 1, 3);
  Node *one = ir_float(g, a->dtype, 1);
  Node *sizes = ir_unary(g, OP_ABS, ir_gather(g, a, k, 2));
  Node *candidates =
      ir_select(g, ir_binary(g, OP_LT, rows, index), ir_unary(g, OP_NEG, one), sizes);
  Node *chosen = ir_argmax(g, candidates, 1, false), *is_chosen = ir_binary(g, OP_EQ, rows, chosen);
  Node *first_rows =
      ir_mul(g, ir_iota_along(g, I64, ir_dim(g, a, 0), 0, 2), ir_sym(g, I64, ir_dim(g, a, 1)));
  Node *pivot_row =
      ir_gather(g, ir_flatten(g, a, 0, 2), ir_add(g, first_rows, ir_flatten(g, chosen, 1, 3)), 0);
  Node *pivot = ir_gather(g, pivot_row, k, 2);
  // A singular matrix has a determinant of 0, but no finite inverse.
  Node *unit_row = ir_div(g, pivot_row, *inverts ? pivot : ir_select(g, pivot, pivot, one));
  Node *swapped = ir_select(g, is_chosen, ir_gather(g, a, k, 1), a);
  Node *cleared = ir_sub(g, swapped, ir_mul(g, ir_gather(g, swapped, k, 2), unit_row));
  values[MATRICES] = ir_select(g, ir_binary(g, OP_EQ, rows, index), unit_row, cleared);
  if (*inverts) return;
  Node *factor =
      ir_select(g, ir_binary(g, OP_EQ, chosen, index), pivot, ir_unary(g, OP_NEG, pivot));
  values[DETERMINANTS] = ir_mul(g, values[DETERMINANTS], factor);
}

// The identity joins each matrix, and becomes its inverse.
static Node *with_identity(Graph *g, Node *a) {
  Sym *n = ir_dim(g, a, 1);
  Node *diagonal = ir_binary(g, OP_EQ, ir_iota_along(g, I32, n, 0, 2), ir_iota(g, I32, n));
  return ir_concat2(g, a, ir_broadcast(g, ir_cast(g, diagonal, a->dtype), a->shape), 2);
}

Node *decompose_eliminate(Graph *g, Node *node) {
  bool inverts = node->attrs.eliminate.inverts;
  Node *a = node->in[0];
  Sym *n = ir_dim(g, a, 1);
  Node *values[CARRIED] = {inverts ? with_identity(g, a) : a,
                           ir_full(g, a->dtype, scalars_of(g, a), 1)};
  ir_loop(g, n, values, inverts ? DETERMINANTS : CARRIED, 0, clear_column, &inverts);
  return inverts ? ir_slice(g, values[MATRICES], 2, n, n, 1) : values[DETERMINANTS];
}
