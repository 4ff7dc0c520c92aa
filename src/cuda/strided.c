#include "cuda/strided.h"

// Each axis of the result must lie inside one evenly spaced run of the operand's axes.
static bool reshape_strides(Graph *g, const Node *node, const Strided *from, Strided *to) {
  const Shape *old = &node->in[0]->shape;
  int next = old->rank - 1;
  Sym *left = sym_int(g, 1), *stride = NULL;
  for (int i = ir_rank(node) - 1; i >= 0; i--) {
    Sym *extent = node->shape.dim[i];
    if (sym_is(extent, 1)) continue;
    for (; next >= 0; next--) {
      if (sym_is(left, 1)) {
        stride = from->stride[next];
      } else if (!sym_is(old->dim[next], 1) &&
                 !sym_same(from->stride[next], sym_mul(g, stride, left))) {
        break;
      }
      left = sym_mul(g, left, old->dim[next]);
    }
    if (!stride || !(left = sym_exact_div(g, left, extent))) return false;
    to->stride[i] = stride;
    stride = sym_mul(g, stride, extent);
  }
  return true;
}

static bool follow_view(Graph *g, const Node *node, const Strided *from, Strided *to) {
  if (node->op == OP_RESHAPE) return reshape_strides(g, node, from, to);
  for (int i = 0, added = ir_rank(node) - ir_rank(node->in[0]); i < ir_rank(node); i++) {
    if (node->op == OP_TRANSPOSE) {
      to->stride[i] = from->stride[node->attrs.transpose.perm[i]];
    } else if (node->op == OP_BROADCAST) {
      if (i >= added) to->stride[i] = from->stride[i - added];
    } else if (node->op == OP_SLICE && node->attrs.slice.step[i] > 0) {
      to->offset = sym_add(g, to->offset, sym_mul(g, node->attrs.slice.start[i], from->stride[i]));
      to->stride[i] = sym_times(g, from->stride[i], node->attrs.slice.step[i]);
    } else {
      return false;
    }
  }
  return true;
}

bool find_strides(Kernel *k, Node *node, Strided *out_view) {
  Graph *g = k->g;
  Sym *zero = sym_int(g, 0);
  Strided view = {node, zero};
  if (node->op == OP_CONST || is_stored(k->s, node)) {
    for (int i = 0; i < ir_rank(node); i++)
      view.stride[i] = shape_product(g, &node->shape, i + 1, ir_rank(node));
  } else {
    Strided from;
    if (op_info[node->op].class != CLASS_VIEW || !find_strides(k, node->in[0], &from)) return false;
    view = (Strided){from.source, from.offset};
    if (!follow_view(g, node, &from, &view)) return false;
  }
  for (int i = 0; i < ir_rank(node); i++)
    if (!view.stride[i] || sym_is(node->shape.dim[i], 1)) view.stride[i] = zero;
  *out_view = view;
  return true;
}

bool strided_has_pieces(Graph *g, const Node *node, const Strided *view) {
  Sym *piece = sym_int(g, 16 / dtype_size(node->dtype));
  int last = ir_rank(node) - 1;
  for (int i = 0; i < last; i++)
    if (!sym_exact_div(g, view->stride[i], piece)) return false;
  return sym_is(view->stride[last], 1) && sym_exact_div(g, node->shape.dim[last], piece) &&
         sym_exact_div(g, view->offset, piece);
}
