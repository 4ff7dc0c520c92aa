// The code generator's statements for each kind of node.
#include <inttypes.h>
#include <math.h>

#include "cuda/emitter.h"

static const char *emit_load(Emitter *e, Node *node, Sym *index) {
  const char *memory = FORMAT(e, "(const %s *)%s", cuda_type(node->dtype),
                              kernel_word(e->k, buffer_address(e->k->s, buffer_of(e->k->s, node))));
  Sym *group = lane_group(e, index);
  if (group)
    return FORMAT(e, "widen(load_whole<%d>(%s, %s).lanes[lane])", e->lanes, memory,
                  index_text(e, group));
  return FORMAT(e, "widen((%s)[%s])", memory, index_text(e, index));
}

// Most numbers are arguments, so that layers which differ only in them share a kernel.
static const char *number_text(Emitter *e, Sym *number, DType dtype) {
  const char *type = wide_type(dtype);
  if (!dtype_is_float(dtype) && !dtype_is_byte(dtype) && sym_is_constant(number) &&
      (dtype == I64 || dtype == U64 || (number->value >= -1 && number->value <= 1)))
    return FORMAT(e, "(%s)%" PRIu64 "ull", type, (uint64_t)number->value);
  if (dtype_accumulator(dtype) == F32)
    number = sym_apply(e->g, OP_BITCAST, F32, U32, number, NULL, NULL);
  const char *word = dtype == F32 || dtype_is_byte(dtype)
                         ? kernel_own_word(e->k, number)
                         : kernel_word(e->k, number_operand(number));
  return FORMAT(e, "from_bits<%s>(%s)", type, word);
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

// Both sides are computed, which lets the loads of all lanes go out together.
static const char *emit_choice(Emitter *e, Node *part, Position position, const char *otherwise) {
  const char *value = emit(e, part, position.index);
  return otherwise && position.inside ? FORMAT(e, "%s ? %s : %s", position.inside, value, otherwise)
                                      : value;
}

// What is declared inside the branch is unknown outside it.
static void emit_branch(Emitter *e, Node *part, Position position, const char *variable) {
  Map values = e->body->values, atoms = e->body->atoms;
  e->body->values = e->body->atoms = (Map){0};
  text_add(&e->body->text, "    if (%s) {\n", position.inside ? position.inside : "true");
  const char *value = emit(e, part, position.index);
  text_add(&e->body->text, "    %s = %s;\n    }\n", variable, value);
  e->body->values = values, e->body->atoms = atoms;
}

static const char *emit_concat(Emitter *e, const Node *node, Sym *index) {
  enum { MOST_WITHOUT_BRANCHES = 4 };
  int64_t axis = node->attrs.concat.axis;
  Sym *before[MAX_RANK] = {0};
  before[axis] = sym_int(e->g, 0);
  bool branches = node->count > MOST_WITHOUT_BRANCHES;
  const char *value = branches ? FORMAT(e, "v%d", e->names++) : NULL;
  if (branches) text_add(&e->body->text, "    %s %s = 0;\n", wide_type(node->dtype), value);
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
  Sym *inner = shape_product(g, &x->shape, axis + 1, ir_rank(x)), *which, *rest;
  split_gathered(e, node, index, &which, &rest);
  const char *chosen = FORMAT(e, "opaque(Index(%s))", emit(e, indices, which));
  Sym *row = sym_index(g, declare(e, "Index", chosen), ir_dim(g, x, axis));
  return emit(e, x, sym_add(g, rest, sym_mul(g, row, inner)));
}

static const char *emit_check(Emitter *e, const Node *node, const char *value, const char *ok) {
  const char *words[3];
  Sym *record[] = {sym_int(e->g, (intptr_t)node->attrs.check.origin),
                   sym_int(e->g, (intptr_t)node->attrs.check.what), node->attrs.check.limit};
  for (int i = 0; i < 3; i++) words[i] = kernel_word(e->k, number_operand(record[i]));
  e->body->has_checks = true;
  text_add(&e->body->text, "    if (!%s && !failure.what) failure = {%s, %s, (i64)%s, (i64)%s};\n",
           ok, words[0], words[1], words[2], value);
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

// `form` is a method of Quantizer.
static const char *emit_quantize(Emitter *e, const Node *node, Sym *index, const char *form) {
  const char *in[3];
  for (int i = 0; i < 3; i++)
    in[i] = emit(e, node->in[i], operand_index(e, node, node->in[i], index));
  return FORMAT(e, "Quantizer<%s, %d>(%s, %s).%s(%s)", cuda_type(node->dtype),
                quantizes_dynamically(node), in[1], in[2], form, in[0]);
}

static bool is_modest(const Node *x) {
  double number;
  return ir_as_number(x, &number) && fabs(number) > 0x1p-40 && fabs(number) < 0x1p40;
}

// Whether no part of a quotient comes near the ends of float32, where it would need a slow path.
static bool divides_safely(Graph *g, const Node *division) {
  Quantized x;
  return is_modest(division->in[1]) && match_dequantized(g, division->in[0], &x) &&
         is_modest(x.scale);
}

static const char *emit_map(Emitter *e, const Node *node, Sym *index) {
  if (node->op == OP_QUANTIZE) return emit_quantize(e, node, index, "byte");
  if (node->op == OP_CAST && node->dtype == F32 && node->in[0]->op == OP_QUANTIZE &&
      is_computed(e->k, node->in[0]))
    return emit_quantize(e, node->in[0], index, "level");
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
    case OP_DIV:
      return FORMAT(e, "%s(%s)", divides_safely(e->g, node) ? "ordinary_quotient" : "op_div",
                    operands.chars);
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

// One number throughout is never loaded. A kernel that builds it in place of an absent weight reads
// it before `await_inputs`, when a step that stores the same node may still be running.
static bool is_filled(const Node *node) {
  if (node->op == OP_BROADCAST) node = node->in[0];
  return node->op == OP_HOST && shape_count_now(&node->shape) == 1;
}

bool is_computed(const Kernel *k, const Node *node) {
  return !is_stored(k->s, node) || is_filled(node) || (node == k->root && k->computes_root);
}

static const char *compute(Emitter *e, Node *node, Sym *index) {
  const Kernel *k = e->k;
  kernel_note_size(e->k, ir_size(e->g, node));
  for (int i = 0; k->group && i < k->group->reductions.count; i++)
    if (node == k->group->reductions.items[i]) return FORMAT(e, "totals[%d][lane %% OWN]", i);
  if (node == e->given) return "in[lane]";
  if (node == k->provided) {
    e->k->asks_for_provided = true;
    return FORMAT(e, "provided(%s)", index_text(e, index));
  }
  if (node->op == OP_REACH)
    return FORMAT(e, "load_reach(%s, %s)", kernel_reach(e->k, node), index_text(e, index));
  if (!is_computed(k, node)) return emit_load(e, node, index);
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

static const char *variable_in(const Body *body, const Node *node, Sym *index) {
  int key[] = {node->id, sym_resolve(index)->id};
  return map_get(&body->values, key, sizeof key);
}

bool is_known(const Body *body, const Node *node, Sym *index) {
  return variable_in(body, node, index);
}

// The element as an earlier function hands it on, or NULL if none computed it.
static const char *emit_kept(Emitter *e, const Node *node, Sym *index) {
  FOR_EACH (body, e->earlier) {
    const char *name = variable_in(*body, node, index);
    if (!name) continue;
    void **is_kept = map_slot(e->g->arena, &e->kept_names, &name, sizeof name);
    if (!*is_kept) {
      *is_kept = *body;
      text_add(&e->kept, "  %s %s[%d];\n", wide_type(node->dtype), name, e->lanes);
      text_add(&(*body)->text, "    kept.%s[lane] = %s;\n", name, name);
    }
    return FORMAT(e, "kept.%s[lane]", name);
  }
  return NULL;
}

bool waits(Emitter *e, const Node *node) {
  if (node == e->k->provided) return true;
  if (!is_computed(e->k, node)) return false;
  if (!is_expression(node) || node == e->given) return true;
  bool *known = map_get(&e->waiting, &node->id, sizeof node->id);
  if (known) return *known;
  known = NEW(e->g->arena, bool, 1);
  for (int i = 0; i < node->count; i++) *known |= waits(e, node->in[i]);
  *map_slot(e->g->arena, &e->waiting, &node->id, sizeof node->id) = known;
  return *known;
}

// A single number is computed before the loop over lanes, which spares the compiler its copies.
static const char *emit_in_head(Emitter *e, Node *node) {
  Body *body = e->body;
  e->body = body->head;
  const char *name = emit(e, node, sym_int(e->g, 0));
  e->body = body;
  return name;
}

const char *emit(Emitter *e, Node *node, Sym *index) {
  index = sym_resolve(index);
  // Each use of a number is an argument of its own, whether or not two happen to be equal.
  if (node->op == OP_HOST && node->dtype == F32 && sym_is_constant(index) &&
      is_computed(e->k, node))
    return declare(e, "float", emit_host(e, node, index));
  const char *name = variable_in(e->body, node, index);
  if (name) return name;
  const char *value = e->body->head ? emit_kept(e, node, index) : NULL;
  if (!value && e->body->head && sym_is(ir_size(e->g, node), 1) && !waits(e, node))
    value = emit_in_head(e, node);
  name = declare(e, wide_type(node->dtype), value ? value : compute(e, node, index));
  int key[] = {node->id, index->id};
  *map_slot(e->g->arena, &e->body->values, key, sizeof key) = (void *)name;
  return name;
}
