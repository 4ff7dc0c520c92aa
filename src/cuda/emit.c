// The code generator: an element of any expression of views, gathers and elementwise nodes, as
// straight-line CUDA. A position is one flat, row-major index, held as a Sym, whose simplifier
// cancels the divisions that views introduce and shows where neighbouring lanes load as a vector.
#include <inttypes.h>

#include "cuda/kernel.h"

typedef struct {
  Kernel *k;
  Graph *g;
  Text body;
  Map values, atoms;
  Sym *lane;
  int lanes, names;
  bool is_writer, has_checks;
} Emitter;

#define FORMAT(e, ...) arena_format((e)->g->arena, __VA_ARGS__)

static const char *declare(Emitter *e, const char *type, const char *value) {
  const char *name = FORMAT(e, "v%d", e->names++);
  text_add(&e->body, "    const %s %s = %s;\n", type, name, value);
  return name;
}

static const char *wide_type(DType dtype) { return cuda_type(dtype_accumulator(dtype)); }

// ---- Indices

static const char *index_text(Emitter *e, Sym *index);

static const char *atom_text(Emitter *e, const Atom *atom) {
  if (atom->name) return atom->name;
  const char *known = map_get(&e->atoms, &atom->id, sizeof atom->id);
  if (known) return known;
  const char *value = index_text(e, atom->a);
  if (atom->b)
    value =
        FORMAT(e, "(%s) %c %s", value, atom->kind == ATOM_DIV ? '/' : '%', index_text(e, atom->b));
  const char *name = declare(e, "Index", value);
  *map_slot(e->g->arena, &e->atoms, &atom->id, sizeof atom->id) = (void *)name;
  return name;
}

static const char *index_text(Emitter *e, Sym *index) {
  index = sym_resolve(index);
  if (sym_is_constant(index)) return FORMAT(e, "(Index)%" PRId64, index->value);
  if (!index->varies) return FORMAT(e, "(Index)%s", kernel_word(e->k, number_operand(index)));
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
    if (indices.length) text_add(&sum, "%s%s + ", index_text(e, size), indices.chars);
    if (!indices.length) fixed = sym_add(e->g, fixed, size);
  }
  return FORMAT(e, "%s%s", text_chars(&sum), index_text(e, fixed));
}

// For an index of the form lanes * group + lane: the group. Else NULL.
static Sym *lane_group(Emitter *e, Sym *index) {
  return e->lanes > 1 ? sym_exact_div(e->g, sym_sub(e->g, index, e->lane), sym_int(e->g, e->lanes))
                      : NULL;
}

// One axis of a node, as it steps through an operand.
typedef struct {
  Sym *extent, *stride;
  bool reversed;
  Sym *before, *inside;  // if set, the operand covers only `inside` elements from `before` on
} Axis;

// Where an element lies in an operand, and a condition for it to lie inside at all.
typedef struct {
  Sym *index;
  const char *inside;
} Position;

// Outside the operand it gives a valid coordinate all the same, so that loads need no branch.
static Sym *shift_inside(Emitter *e, const Axis *axis, Sym *coordinate, Position *position) {
  Graph *g = e->g;
  Sym *lanes = sym_int(g, e->lanes), *group = lane_group(e, coordinate);
  Sym *before = sym_exact_div(g, axis->before, lanes),
      *inside = sym_exact_div(g, axis->inside, lanes);
  bool by_group = group && before && inside;
  if (!by_group) group = coordinate, before = axis->before, inside = axis->inside;
  const char *shifted = declare(e, "Index", index_text(e, sym_sub(g, group, before)));
  const char *fits = declare(e, "bool", FORMAT(e, "%s < %s", shifted, index_text(e, inside)));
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

// The index in an operand of a view or an elementwise node.
static Sym *operand_index(Emitter *e, const Node *node, const Node *operand, Sym *index) {
  Graph *g = e->g;
  if (node->op == OP_RESHAPE) return index;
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

// ---- Values

static const char *emit(Emitter *e, Node *node, Sym *index);

static const char *emit_load(Emitter *e, Node *node, Sym *index) {
  const char *memory = FORMAT(e, "(const %s *)%s", cuda_type(node->dtype),
                              kernel_word(e->k, buffer_address(e->k->s, buffer_of(e->k->s, node))));
  Sym *group = lane_group(e, index);
  if (group)
    return FORMAT(e, "widen(load<%d>(%s, %s).lanes[lane])", e->lanes, memory, index_text(e, group));
  return FORMAT(e, "widen((%s)[%s])", memory, index_text(e, index));
}

// Most numbers are arguments, so that layers which differ only in them share a kernel.
static const char *number_text(Emitter *e, Sym *number, DType dtype) {
  const char *type = wide_type(dtype);
  if (!dtype_is_float(dtype) && sym_is_constant(number) &&
      (dtype == I64 || dtype == U64 || (number->value >= -1 && number->value <= 1)))
    return FORMAT(e, "(%s)%" PRIu64 "ull", type, (uint64_t)number->value);
  if (dtype_accumulator(dtype) == F32)
    number = sym_apply(e->g, OP_BITCAST, F32, U32, number, NULL, NULL);
  return FORMAT(e, "from_bits<%s>(%s)", type, kernel_word(e->k, number_operand(number)));
}

static const char *emit_host(Emitter *e, const Node *node, Sym *index) {
  int64_t last = shape_count_now(&node->shape) - 1;
  if (sym_is_constant(index)) return number_text(e, node->elements[index->value], node->dtype);
  const char *at = last ? declare(e, "Index", index_text(e, index)) : NULL;
  Text choice = {.arena = e->g->arena};
  for (int64_t i = 0; i < last; i++)
    text_add(&choice, "%s == %" PRId64 " ? %s : ", at, i,
             number_text(e, node->elements[i], node->dtype));
  return FORMAT(e, "%s%s", text_chars(&choice), number_text(e, node->elements[last], node->dtype));
}

// Where an element of `node` lies in `part`, which begins at `before` on each axis that has one.
static Position find_in_part(Emitter *e, const Node *node, const Node *part, Sym *const *before,
                             Sym *index) {
  Axis axes[MAX_RANK];
  aligned_axes(e->g, node, part, axes);
  for (int i = 0; i < ir_rank(node); i++)
    if (before[i] && !sym_same(node->shape.dim[i], part->shape.dim[i]))
      axes[i].before = before[i], axes[i].inside = part->shape.dim[i];
  return follow(e, axes, ir_rank(node), index);
}

// Both sides are computed, which lets the loads of all lanes go out together.
static const char *emit_choice(Emitter *e, Node *part, Position position, const char *otherwise) {
  const char *value = emit(e, part, position.index);
  return otherwise && position.inside ? FORMAT(e, "%s ? %s : %s", position.inside, value, otherwise)
                                      : value;
}

// What is declared inside the branch is unknown outside it.
static void emit_branch(Emitter *e, Node *part, Position position, const char *variable) {
  Map values = e->values, atoms = e->atoms;
  e->values = e->atoms = (Map){0};
  text_add(&e->body, "    if (%s) {\n", position.inside ? position.inside : "true");
  const char *value = emit(e, part, position.index);
  text_add(&e->body, "    %s = %s;\n    }\n", variable, value);
  e->values = values, e->atoms = atoms;
}

static const char *emit_concat(Emitter *e, const Node *node, Sym *index) {
  enum { MOST_WITHOUT_BRANCHES = 4 };
  int64_t axis = node->attrs.concat.axis;
  Sym *before[MAX_RANK] = {0};
  before[axis] = sym_int(e->g, 0);
  bool branches = node->count > MOST_WITHOUT_BRANCHES;
  const char *value = branches ? FORMAT(e, "v%d", e->names++) : NULL;
  if (branches) text_add(&e->body, "    %s %s = 0;\n", wide_type(node->dtype), value);
  for (int i = 0; i < node->count; i++) {
    Position position = find_in_part(e, node, node->in[i], before, index);
    if (branches) emit_branch(e, node->in[i], position, value);
    if (!branches) value = emit_choice(e, node->in[i], position, value);
    before[axis] = sym_add(e->g, before[axis], node->in[i]->shape.dim[axis]);
  }
  return value;
}

static const char *emit_pad(Emitter *e, const Node *node, Sym *index) {
  const char *padding = emit(e, node->in[1], sym_int(e->g, 0));
  return emit_choice(e, node->in[0],
                     find_in_part(e, node, node->in[0], node->attrs.pad.before, index), padding);
}

static const char *emit_gather(Emitter *e, const Node *node, Sym *index) {
  Graph *g = e->g;
  Node *x = node->in[0], *indices = node->in[1];
  int axis = (int)node->attrs.gather.axis;
  Sym *zero = sym_int(g, 0), *one = sym_int(g, 1), *rows = ir_dim(g, x, axis),
      *count = ir_size(g, indices);
  Sym *outer = shape_product(g, &x->shape, 0, axis),
      *inner = shape_product(g, &x->shape, axis + 1, ir_rank(x));
  Sym *which = follow(e, (Axis[]){{outer, zero}, {count, one}, {inner, zero}}, 3, index).index;
  Sym *rest =
      follow(e, (Axis[]){{outer, sym_mul(g, rows, inner)}, {count, zero}, {inner, one}}, 3, index)
          .index;
  const char *chosen = FORMAT(e, "opaque(Index(%s))", emit(e, indices, which));
  Sym *row = sym_index(g, declare(e, "Index", chosen), rows);
  return emit(e, x, sym_add(g, rest, sym_mul(g, row, inner)));
}

static const char *emit_check(Emitter *e, const Node *node, const char *value, const char *ok) {
  const char *words[3];
  Sym *record[] = {sym_int(e->g, (intptr_t)node->attrs.check.origin),
                   sym_int(e->g, (intptr_t)node->attrs.check.what), node->attrs.check.limit};
  for (int i = 0; i < 3; i++) words[i] = kernel_word(e->k, number_operand(record[i]));
  e->has_checks = true;
  text_add(&e->body, "    if (!%s && !failure.what) failure = {%s, %s, (i64)%s, (i64)%s};\n", ok,
           words[0], words[1], words[2], value);
  return FORMAT(e, "%s ? %s : %" PRId64, ok, value, node->attrs.check.harmless);
}

// GELU is most of the work in many epilogues. Its division becomes a product, which erf does not
// magnify, and between half-precision tensors a shorter erf serves.
static const char *emit_erf(Emitter *e, const Node *node, Sym *index, bool plus_one) {
  const Kernel *k = e->k;
  Node *x = node->in[0];
  double divisor = 0;
  bool is_scaled = x->op == OP_DIV && !is_stored(k->s, x) && ir_as_number(x->in[1], &divisor) &&
                   divisor >= 1 && divisor <= 2;
  const char *value =
      is_scaled ? FORMAT(e, "%s * %s", emit(e, x->in[0], operand_index(e, x, x->in[0], index)),
                         number_text(e, sym_int(e->g, scalar_of_double((float)(1 / divisor))), F32))
                : emit(e, x, index);
  bool is_half = dtype_is_half(node->dtype) ||
                 (k->anchor && dtype_is_half(k->anchor->dtype) && dtype_is_half(k->root->dtype));
  if (!plus_one) return FORMAT(e, "%s(%s)", is_half ? "short_erf" : "op_erf", value);
  return FORMAT(e, "%s(%s)", is_half ? "short_erf_plus_one" : "1 + op_erf", value);
}

static const char *emit_map(Emitter *e, const Node *node, Sym *index) {
  if (node->op == OP_ERF && node->dtype != F64) return emit_erf(e, node, index, false);
  for (int i = 0; node->op == OP_ADD && node->dtype != F64 && i < 2; i++)
    if (node->in[i]->op == OP_ERF && !is_stored(e->k->s, node->in[i]) &&
        ir_is_number(node->in[1 - i], 1))
      return emit_erf(e, node->in[i], operand_index(e, node, node->in[i], index), true);
  const char *in[3] = {"", "", ""};
  Text operands = {.arena = e->g->arena};
  for (int i = 0; i < node->count; i++) {
    in[i] = emit(e, node->in[i], operand_index(e, node, node->in[i], index));
    text_add(&operands, "%s%s", i ? ", " : "", in[i]);
  }
  const char *from = cuda_type(node->in[0]->dtype), *to = cuda_type(node->dtype);
  switch (node->op) {
    case OP_CHECK: return emit_check(e, node, in[0], in[1]);
    // Half precision is rounded first, as the operand may not have passed through memory.
    case OP_CAST:
      return FORMAT(
          e, "widen(convert<%s>(%s))", to,
          dtype_is_float(node->dtype) ? in[0] : FORMAT(e, "widen(convert<%s>(%s))", from, in[0]));
    case OP_BITCAST: return FORMAT(e, "widen(bit_cast<%s>(convert<%s>(%s)))", to, from, in[0]);
    default: return FORMAT(e, "op_%s(%s)", op_info[node->op].name, operands.chars);
  }
}

static const char *compute(Emitter *e, Node *node, Sym *index) {
  const Kernel *k = e->k;
  kernel_note_size(e->k, ir_size(e->g, node));
  if (node == k->anchor && e->is_writer) return "in[lane]";
  if (is_stored(k->s, node) && !(node == k->root && k->computes_root))
    return emit_load(e, node, index);
  switch (node->op) {
    case OP_CONST: return emit_load(e, node, index);
    case OP_HOST: return emit_host(e, node, index);
    case OP_IOTA: return index_text(e, index);
    case OP_AFTER: return emit(e, node->in[0], index);
    case OP_CONCAT: return emit_concat(e, node, index);
    case OP_GATHER: return emit_gather(e, node, index);
    case OP_PAD: return emit_pad(e, node, index);
    default: break;
  }
  if (op_info[node->op].class == CLASS_MAP) return emit_map(e, node, index);
  if (op_info[node->op].class != CLASS_VIEW)
    arena_raise(e->g->arena,
                fail(STATUS_INTERNAL, "%s is read where it is not stored", op_info[node->op].name));
  return emit(e, node->in[0], operand_index(e, node, node->in[0], index));
}

static const char *emit(Emitter *e, Node *node, Sym *index) {
  index = sym_resolve(index);
  int key[] = {node->id, index->id};
  const char *name = map_get(&e->values, key, sizeof key);
  if (name) return name;
  name = declare(e, wide_type(node->dtype), compute(e, node, index));
  *map_slot(e->g->arena, &e->values, key, sizeof key) = (void *)name;
  return name;
}

// ---- Functions

// A writer stores what NAME_value gives.
static void define_store(Emitter *e, const char *name, int rank, const char *in, Sym *group) {
  Kernel *k = e->k;
  const char *type = cuda_type(k->root->dtype);
  Text parameters = {.arena = e->g->arena}, coordinates = {.arena = e->g->arena};
  for (int i = 0; i < rank; i++) {
    text_add(&parameters, ", Index i%d", i);
    text_add(&coordinates, ", i%d", i);
  }
  text_add(&k->source,
           "__forceinline__ void %s_store(const Args &a%s, const Lanes<%s, %d> &result) {\n"
           "  store((%s *)%s, %s, result);\n}\n",
           name, parameters.chars, type, e->lanes, type,
           kernel_word(k, buffer_address(k->s, k->output)), index_text(e, group));
  text_add(&k->source,
           "__forceinline__ void %s(const Args &a%s%s) {\n  %s_store(a%s, %s_value(a%s%s));\n}\n",
           name, parameters.chars, in, name, coordinates.chars, name, coordinates.chars,
           *in ? ", in" : "");
}

static void define_function(Emitter *e, const char *name, Node *node, const Shape *extents) {
  Graph *g = e->g;
  Kernel *k = e->k;
  Text parameters = {.arena = g->arena};
  Sym *lanes = sym_int(g, e->lanes), *group = sym_int(g, 0);
  for (int i = 0; i < extents->rank; i++) {
    Sym *extent = i == extents->rank - 1 ? sym_div(g, extents->dim[i], lanes) : extents->dim[i];
    group = sym_add(g, sym_mul(g, group, extent), sym_index(g, FORMAT(e, "i%d", i), extent));
    text_add(&parameters, ", Index i%d", i);
  }
  e->lane = sym_index(g, "lane", lanes);
  const char *value = emit(e, node, sym_add(g, sym_mul(g, group, lanes), e->lane)),
             *type = cuda_type(node->dtype);
  const char *in =
      k->anchor ? FORMAT(e, ", const %s (&in)[%d]", wide_type(k->anchor->dtype), e->lanes) : "";

  Text *source = &k->source;
  if (e->is_writer) {
    text_add(source,
             "__forceinline__ auto %s_value(const Args &a%s%s) {\n  Lanes<%s, %d> result;\n", name,
             parameters.chars, in, type, e->lanes);
  } else {
    text_add(source, "__forceinline__ void %s(const Args &a%s, %s (&out)[%d]) {\n", name,
             parameters.chars, wide_type(node->dtype), e->lanes);
  }
  if (e->has_checks) text_add(source, "  Failure failure = {};\n");
  text_add(source, "#pragma unroll\n  for (Index lane = 0; lane < %d; lane++) {\n%s", e->lanes,
           text_chars(&e->body));
  if (e->is_writer) text_add(source, "    result.lanes[lane] = convert<%s>(%s);\n", type, value);
  if (!e->is_writer) text_add(source, "    out[lane] = %s;\n", value);
  text_add(source, "  }\n%s%s}\n",
           e->has_checks ? "  if (failure.what) report(a.status, failure);\n" : "",
           e->is_writer ? "  return result;\n" : "");
  if (e->is_writer) define_store(e, name, extents->rank, in, group);
}

void kernel_reader(Kernel *k, const char *name, Node *node, Shape extents, int lanes) {
  define_function(&(Emitter){k, k->g, {.arena = k->g->arena}, .lanes = lanes}, name, node,
                  &extents);
}

void kernel_writer(Kernel *k, const char *name, Shape extents, int lanes) {
  define_function(&(Emitter){k, k->g, {.arena = k->g->arena}, .lanes = lanes, .is_writer = true},
                  name, k->root, &extents);
}
