// Rewrites that suit the kernels here, and no other back end.
#include "cuda/native.h"
#include "cuda/turn.h"
#include "passes/rewrite.h"

const char NATIVE_SORT[] = "sort", NATIVE_TURN[] = "turn", NATIVE_COPIES[] = "copies";

// From this many elements on, a pass that turns a tensor costs less than reading it across memory.
enum { LEAST_TURNED = 1 << 19 };

// scatter(x, i, u) -> scatter(x, i[order], u[order]), so that one thread combines all updates of an
// element, in their order, and no atomics are needed.
static Node *sort_updates(Rewriter *r, Node *scatter) {
  if (scatter->attrs.scatter.combine == SCATTER_REPLACE || scatter->attrs.scatter.sorted)
    return NULL;
  Graph *g = r->g;
  Node *indices = ir_cast(g, scatter->in[1], I32), sorted = *scatter;
  Sym *group = scatter->attrs.scatter.group, *groups = sym_div(g, ir_size(g, indices), group);
  Node *order = ir_argsort(g, ir_reshape(g, indices, SHAPE(groups, group)), 1);
  Node *first = ir_mul(g, ir_iota_along(g, I64, groups, 0, 2), ir_sym(g, I64, group));
  order = ir_cast(g, ir_flatten(g, ir_add(g, order, first), 0, 2), I32);
  sorted.attrs.scatter.sorted = true;
  return ir_rebuild(g, &sorted,
                    (Node *[]){scatter->in[0], ir_gather(g, indices, order, 0),
                               ir_gather(g, scatter->in[2], order, 0)});
}

// argsort(x) -> sort(x)
static Node *whole_sort(Rewriter *r, Node *argsort) {
  return ir_node(r->g, &(Node){OP_NATIVE, I64, argsort->shape, 1, argsort->in,
                               .attrs.native = {NATIVE_SORT, 0, {argsort->attrs.argsort.axis}}});
}

// sort(x)[:k] -> a sort of k places, and likewise from the end
static Node *shorter_sort(Rewriter *r, Node *slice) {
  Node *whole = slice->in[0];
  if (whole->op != OP_NATIVE || whole->attrs.native.name != NATIVE_SORT || !used_once(r, whole))
    return NULL;
  int64_t axis = whole->attrs.native.settings[0];
  Node shorter = *whole;
  shorter.shape.dim[axis] = slice->shape.dim[axis];
  const int64_t *steps = slice->attrs.slice.step;
  bool from_end = steps[axis] == -1;
  for (int i = 0; i < ir_rank(slice); i++)
    if (steps[i] != (i == axis && from_end ? -1 : 1)) return NULL;
  Sym *start = from_end ? sym_plus(r->g, whole->in[0]->shape.dim[axis], -1) : sym_int(r->g, 0);
  if (!sym_same(slice->attrs.slice.start[axis], start) ||
      !shape_same(&slice->shape, &shorter.shape))
    return NULL;
  shorter.attrs.native.settings[1] ^= from_end;
  return ir_node(r->g, &shorter);
}

// f(transpose(x)) -> f(turn(x)), where f reads whole rows of the transpose: a softmax, a norm, or a
// gather that may take much of it.
static Node *store_turn(Rewriter *r, Node *node) {
  Graph *g = r->g;
  Node *rows = node->in[0], *transpose = rows->op == OP_RESHAPE ? rows->in[0] : rows;
  int64_t least = sym_resolve(ir_size(g, rows))->lowest;
  if (least < LEAST_TURNED || !is_plain_turn(g, transpose)) return NULL;
  if (node->op == OP_GATHER && (node->attrs.gather.axis == ir_rank(rows) - 1 ||
                                sym_resolve(ir_size(g, node))->highest < least / 4))
    return NULL;
  int64_t axis = transpose->attrs.transpose.perm[ir_rank(transpose) - 1];
  if (transpose != ir_move_axis(g, transpose->in[0], axis, -1)) return NULL;
  Node *turned = ir_node(g, &(Node){OP_NATIVE, rows->dtype, transpose->shape, 1, transpose->in,
                                    .attrs.native = {NATIVE_TURN, 0, {axis}}});
  return ir_rebuild_on(g, node, ir_reshape(g, turned, rows->shape));
}

static bool are_like_parts(const Node *a, const Node *b) {
  return a->op == OP_SLICE && b->op == OP_SLICE && a->in[0] == b->in[0] &&
         shape_same(&a->shape, &b->shape);
}

// Results that are parts of one tensor, as those of a Split are, leave it together.
static void join_parts(Graph *g, NodeList results) {
  enum { LEAST_PARTS = 3, MOST_PARTS = 8 };
  for (int first = 0, count; first < results.count; first += count) {
    Node **parts = results.items + first;
    for (count = 1; count < min64(MOST_PARTS, results.count - first); count++)
      if (!are_like_parts(parts[0], parts[count])) break;
    if (count < LEAST_PARTS) continue;
    g->origin = parts[0]->origin;
    Node *copies = ir_node(g, &(Node){OP_NATIVE, DTYPE_NONE, .count = count, .in = parts,
                                      .attrs.native = {NATIVE_COPIES}});
    for (int i = 0; i < count; i++)
      parts[i] = ir_pick(g, copies, i, parts[i]->dtype, parts[i]->shape);
  }
}

void adapt_to_kernels(Graph *g, Region *region) {
  static const Rule rules[] = {{OP_SCATTER, sort_updates},
                               {OP_ARGSORT, whole_sort},
                               {OP_SLICE, shorter_sort},
                               {OP_GATHER, store_turn},
                               {OP_SOFTMAX, store_turn},
                               {OP_NORM, store_turn},
                               {0}};
  rewrite(g, region, rules, NULL);
  join_parts(g, region->results);
}
