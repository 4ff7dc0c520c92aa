// A node has the batch if one axis's size is a multiple of the batch's. Its entries are equal
// stretches of that axis.
#include "ir/batch.h"

#include "ir/variables.h"

enum { NO_AXIS = -1, TANGLED = -2 };

typedef struct {
  Graph *g;
  Sym *size;
  Mentions mentions;
} Finder;

static int batch_axis(Finder *f, const Node *node) {
  int found = NO_AXIS;
  for (int i = 0; i < ir_rank(node); i++) {
    if (!sym_mentions(&f->mentions, node->shape.dim[i])) continue;
    Sym *each = sym_exact_div(f->g, node->shape.dim[i], f->size);
    if (found != NO_AXIS || !each || sym_mentions(&f->mentions, each)) return TANGLED;
    found = i;
  }
  return found;
}

static bool only_first_is_in_batch(Finder *f, const Node *node) {
  for (int i = 1; i < node->count; i++)
    if (batch_axis(f, node->in[i]) != NO_AXIS) return false;
  return true;
}

// For a node with the batch on `axis`, none of whose operands is tangled.
static bool keeps_apart(Finder *f, const Node *node, int axis) {
  const Node *x = node->count ? node->in[0] : node;
  int before = batch_axis(f, x), last = ir_rank(node) - 1;
  switch (node->op) {
    case OP_ARG: return !axis && sym_same(node->shape.dim[0], f->size);
    case OP_RESHAPE:
      return before >= 0 && sym_same(shape_product(f->g, &x->shape, 0, before),
                                     shape_product(f->g, &node->shape, 0, axis));
    case OP_BROADCAST:
    case OP_TRANSPOSE:
    case OP_REDUCE:
    case OP_ARGMAX: return true;
    case OP_SLICE:
      return node->attrs.slice.step[axis] == 1 &&
             sym_same(node->shape.dim[axis], x->shape.dim[axis]);
    case OP_PAD:
      return sym_is(node->attrs.pad.before[axis], 0) &&
             sym_same(node->shape.dim[axis], x->shape.dim[axis]);
    case OP_WINDOWS: return before >= 0 && before != node->attrs.windows.axis;
    case OP_CONCAT: return axis != node->attrs.concat.axis;
    case OP_GATHER: return before != node->attrs.gather.axis;
    case OP_CUMULATE: return axis != node->attrs.cumulate.axis;
    case OP_MATMUL: return axis < last - 1;
    case OP_SOFTMAX:
    case OP_NORM:
    case OP_LINEAR:
    case OP_INTEGER_LINEAR:
    case OP_PACKED_LINEAR: return axis != last && only_first_is_in_batch(f, node);
    case OP_SUMMED:
    case OP_NORMED: return axis != last;
    case OP_INTEGER_CONV:
    case OP_CONV: return !axis && only_first_is_in_batch(f, node);
    case OP_ATTENTION: return !axis;
    default: return op_info[node->op].class == CLASS_MAP;
  }
}

static bool is_separable(Finder *f, const Node *node, int axis) {
  if (axis == TANGLED || !node->dtype || op_overwrites(node->op) >= 0 ||
      settings_mention(&f->mentions, node))
    return false;
  for (int i = 0; i < node->count; i++) {
    int own = batch_axis(f, node->in[i]);
    if (own == TANGLED || (own != NO_AXIS && axis == NO_AXIS)) return false;
  }
  return axis == NO_AXIS || keeps_apart(f, node, axis);
}

const Batch *region_batch(Graph *g, const Region *region) {
  const Node *first = region->results.items[0];
  if (!ir_rank(first) || sym_is_constant(first->shape.dim[0])) return NULL;
  Finder f = {g, sym_resolve(first->shape.dim[0]), mentions_create(g)};
  FOR_EACH (each, region->args) {
    const Node *arg = *each;
    const Atom *atom = ir_rank(arg) ? sym_as_atom(arg->shape.dim[0]) : NULL;
    if (atom && atom->kind == ATOM_VARIABLE && sym_same(arg->shape.dim[0], f.size))
      f.mentions.is_wanted[atom->variable] = true;
  }
  if (!sym_mentions(&f.mentions, f.size)) return NULL;
  FOR_EACH (result, region->results)
    if (!ir_rank(*result) || !sym_same((*result)->shape.dim[0], f.size)) return NULL;
  NodeList order = region_order(g, region);
  Batch batch = {f.size, f.mentions.is_wanted, NEW_BY_NODE(g, BatchLayout), NEW_BY_NODE(g, bool)};
  FOR_EACH (each, order) {
    const Node *node = *each;
    int axis = batch_axis(&f, node);
    AT(batch.mixes, node) = !is_separable(&f, node, axis);
    bool leads = axis >= 0 && sym_is(shape_product(g, &node->shape, 0, axis), 1);
    AT(batch.layouts, node) = axis == NO_AXIS ? BATCH_ABSENT
                              : leads         ? BATCH_OUTERMOST
                                              : BATCH_INSIDE;
  }
  return arena_copy(g->arena, &batch, sizeof batch);
}
