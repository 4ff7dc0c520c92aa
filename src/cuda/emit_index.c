// Where the code generator finds an element in an operand.
#include <inttypes.h>

#include "cuda/emitter.h"

const char *declare(Emitter *e, const char *type, const char *value) {
  const char *name = FORMAT(e, "v%d", e->names++);
  text_add(&e->body->text, "    const %s %s = %s;\n", type, name, value);
  return name;
}

static const char *size_text(Emitter *e, Sym *size) {
  size = sym_resolve(size);
  if (sym_is_constant(size)) return FORMAT(e, "(Index)%" PRId64, size->value);
  return FORMAT(e, "(Index)%s", kernel_word(e->k, number_operand(size)));
}

static const char *atom_text(Emitter *e, const Atom *atom) {
  if (atom->name) return atom->name;
  const char *known = map_get(&e->body->atoms, &atom->id, sizeof atom->id);
  if (known) return known;
  const char *value = index_text(e, atom->a);
  if (atom->b)
    value =
        FORMAT(e, "(%s) %c %s", value, atom->kind == ATOM_DIV ? '/' : '%', size_text(e, atom->b));
  const char *name = declare(e, "Index", value);
  *map_slot(e->g->arena, &e->body->atoms, &atom->id, sizeof atom->id) = (void *)name;
  return name;
}

static const char *offset_text(Emitter *e, Sym *offset) {
  if (!e->passes_offsets || sym_is(offset, 0) || e->k->step->operands.count > MAX_OPERANDS / 2)
    return size_text(e, offset);
  return FORMAT(e, "(Index)%s", kernel_own_word(e->k, offset));
}

const char *index_text(Emitter *e, Sym *index) {
  index = sym_resolve(index);
  if (!index->varies) return offset_text(e, index);
  Text sum = {.arena = e->g->arena};
  Sym *fixed = sym_int(e->g, 0);
  for (int i = 0; i < index->count; i++) {
    Term stride = {index->terms[i].factor, {0}};
    Text indices = {.arena = e->g->arena};
    for (Atom **atom = index->terms[i].atoms, **next = stride.atoms; *atom; atom++) {
      if ((*atom)->varies) text_add(&indices, " * %s", atom_text(e, *atom));
      if (!(*atom)->varies) *next++ = *atom;
    }
    Sym *size = sym_of_terms(e->g, &stride, 1);
    if (indices.length) text_add(&sum, "%s%s + ", size_text(e, size), indices.chars);
    if (!indices.length) fixed = sym_add(e->g, fixed, size);
  }
  return FORMAT(e, "%s%s", text_chars(&sum), offset_text(e, fixed));
}

Sym *lane_group(Emitter *e, Sym *index) {
  return e->lanes > 1 ? sym_exact_div(e->g, sym_sub(e->g, index, e->lane), sym_int(e->g, e->lanes))
                      : NULL;
}

// One axis of a node, as it steps through an operand.
typedef struct {
  Sym *extent, *stride;
  bool reversed;
  Sym *before, *inside;  // if set, the operand covers only `inside` elements from `before` on
} Axis;

// Outside the operand it gives a valid coordinate all the same, so that loads need no branch.
static Sym *shift_inside(Emitter *e, const Axis *axis, Sym *coordinate, Position *position) {
  Graph *g = e->g;
  Sym *lanes = sym_int(g, e->lanes), *group = lane_group(e, coordinate);
  Sym *before = sym_exact_div(g, axis->before, lanes),
      *inside = sym_exact_div(g, axis->inside, lanes);
  bool by_group = group && before && inside;
  if (!by_group) group = coordinate, before = axis->before, inside = axis->inside;
  const char *shifted = declare(e, "Index", index_text(e, sym_sub(g, group, before)));
  const char *fits = declare(e, "bool", FORMAT(e, "%s < %s", shifted, size_text(e, inside)));
  position->inside = position->inside ? FORMAT(e, "%s && %s", position->inside, fits) : fits;
  Sym *valid = sym_index(g, declare(e, "Index", FORMAT(e, "%s ? %s : 0", fits, shifted)), inside);
  return by_group ? sym_add(g, sym_mul(g, valid, lanes), e->lane) : valid;
}

static bool continues(Graph *g, const Axis *outer, const Axis *inner) {
  return !outer->inside && !inner->inside && !outer->reversed && !inner->reversed &&
         sym_same(outer->stride, sym_mul(g, inner->stride, inner->extent));
}

static Position follow(Emitter *e, const Axis *axes, int count, Sym *index) {
  Graph *g = e->g;
  Position position = {sym_int(g, 0), NULL};
  Sym *unit = sym_int(g, 1);
  for (int i = count - 1; i >= 0;) {
    Axis axis = axes[i--];
    if (sym_is(axis.extent, 1) && !axis.inside) continue;
    for (; i >= 0 &&
           ((sym_is(axes[i].extent, 1) && !axes[i].inside) || continues(g, &axes[i], &axis));
         i--)
      axis.extent = sym_mul(g, axis.extent, axes[i].extent);
    Sym *coordinate = sym_div(g, index, unit);
    if (i >= 0) coordinate = sym_mod(g, coordinate, axis.extent);
    unit = sym_mul(g, unit, axis.extent);
    if (axis.inside) coordinate = shift_inside(e, &axis, coordinate, &position);
    if (axis.reversed) {
      const char *mirrored = index_text(e, sym_sub(g, sym_plus(g, axis.extent, -1), coordinate));
      coordinate =
          sym_index(g, declare(e, "Index", FORMAT(e, "opaque(%s)", mirrored)), axis.extent);
    }
    position.index = sym_add(g, position.index, sym_mul(g, coordinate, axis.stride));
  }
  return position;
}

// The axes of `node` over an operand of its rank or less, broadcasting.
static void aligned_axes(Graph *g, const Node *node, const Node *operand, Axis *out_axes) {
  for (int i = ir_rank(node) - 1, at = ir_rank(operand) - 1; i >= 0; i--, at--) {
    bool is_spread = at < 0 || sym_is(operand->shape.dim[at], 1);
    out_axes[i] = (Axis){
        node->shape.dim[i],
        is_spread ? sym_int(g, 0) : shape_product(g, &operand->shape, at + 1, ir_rank(operand))};
  }
}

// As in an unrolled loop, or behind stacked weights. Literal offsets would give each its own
// kernel.
static bool is_one_of_many_slices(const Scheduler *s, const Node *node) {
  enum { FEW_USERS = 8 };
  return node->op == OP_SLICE && AT(s->placements, node->in[0]).users > FEW_USERS;
}

Sym *operand_index(Emitter *e, const Node *node, const Node *operand, Sym *index) {
  Graph *g = e->g;
  if (node->op == OP_RESHAPE) return index;
  e->passes_offsets |= is_one_of_many_slices(e->k->s, node);
  Axis axes[MAX_RANK], source[MAX_RANK];
  Sym *offset = sym_int(g, 0);
  aligned_axes(g, node, operand, axes);
  aligned_axes(g, operand, operand, source);
  for (int i = 0; i < ir_rank(node); i++) {
    if (node->op == OP_TRANSPOSE) {
      axes[i].stride = source[node->attrs.transpose.perm[i]].stride;
    } else if (node->op == OP_WINDOWS) {
      int split = (int)node->attrs.windows.axis;
      axes[i].stride = source[i - (i > split)].stride;
      if (i == split || i == split + 1)
        axes[i].stride =
            sym_mul(g, axes[i].stride,
                    i == split ? node->attrs.windows.stride : node->attrs.windows.dilation);
    } else if (node->op == OP_SLICE) {
      int64_t step = node->attrs.slice.step[i];
      Sym *first = node->attrs.slice.start[i];
      if (step < 0) first = sym_add(g, first, sym_times(g, sym_plus(g, axes[i].extent, -1), step));
      offset = sym_add(g, offset, sym_mul(g, first, axes[i].stride));
      axes[i].stride = sym_times(g, axes[i].stride, step < 0 ? -step : step);
      axes[i].reversed = step < 0;
    }
  }
  return sym_add(g, offset, follow(e, axes, ir_rank(node), index).index);
}

Position find_in_part(Emitter *e, const Node *node, const Node *part, Sym *const *before,
                      Sym *index) {
  Axis axes[MAX_RANK];
  aligned_axes(e->g, node, part, axes);
  for (int i = 0; i < ir_rank(node); i++)
    if (before[i] && !sym_same(node->shape.dim[i], part->shape.dim[i]))
      axes[i].before = before[i], axes[i].inside = part->shape.dim[i];
  return follow(e, axes, ir_rank(node), index);
}

void split_gathered(Emitter *e, const Node *gather, Sym *index, Sym **out_which, Sym **out_rest) {
  Graph *g = e->g;
  const Node *x = gather->in[0];
  int axis = (int)gather->attrs.gather.axis;
  Sym *zero = sym_int(g, 0), *one = sym_int(g, 1), *count = ir_size(g, gather->in[1]);
  Sym *outer = shape_product(g, &x->shape, 0, axis),
      *inner = shape_product(g, &x->shape, axis + 1, ir_rank(x));
  Sym *table = sym_mul(g, ir_dim(g, x, axis), inner);
  *out_which = follow(e, (Axis[]){{outer, zero}, {count, one}, {inner, zero}}, 3, index).index;
  *out_rest = follow(e, (Axis[]){{outer, table}, {count, zero}, {inner, one}}, 3, index).index;
}
