// The text form of the IR:  %3 = linear float32[s0, 384] %0 %1
#include <inttypes.h>
#include <string.h>

#include "ir/by_node.h"

static void print_sym(const Sym *sym, Text *text);

static void print_atom(const Atom *atom, int depth, Text *text) {
  static const char *const names[] = {
      [ATOM_SUM] = "", [ATOM_OPAQUE] = "", [ATOM_DIV] = "floordiv", [ATOM_MOD] = "mod"};
  if (atom->kind == ATOM_VARIABLE || atom->kind == ATOM_INDEX) {
    text_add(text, "s%d", atom->variable);
  } else if (depth > 4) {  // shared parts would be repeated without bound
    text_add(text, "e%d", atom->id);
  } else {
    text_add(text, "%s(", atom->kind == ATOM_APPLY ? op_info[atom->op].name : names[atom->kind]);
    const Sym *operands[] = {atom->a, atom->b, atom->c};
    for (int i = 0; i < 3 && operands[i]; i++) {
      if (i) text_add(text, ", ");
      print_sym(operands[i], text);
    }
    text_add(text, ")");
  }
}

static void print_sym(const Sym *sym, Text *text) {
  if (!sym->count) text_add(text, "0");
  for (int i = 0; i < sym->count; i++) {
    const Term *term = &sym->terms[i];
    bool has_factor = term->factor != 1 || !term->atoms[0];
    if (i) text_add(text, " + ");
    if (has_factor) text_add(text, "%" PRId64, term->factor);
    for (int j = 0; term->atoms[j]; j++) {
      if (j || has_factor) text_add(text, "*");
      print_atom(term->atoms[j], term->atoms[j]->depth, text);
    }
  }
}

static void print_syms(Sym *const *syms, int64_t count, DType dtype, Text *text) {
  for (int64_t i = 0; i < count && syms[i]; i++) {
    if (i) text_add(text, ", ");
    if (dtype_is_float(dtype) && sym_is_constant(syms[i])) {
      text_add(text, "%.9g", scalar_as_double(syms[i]->value));
    } else {
      print_sym(sym_resolve(syms[i]), text);
    }
  }
}

static void print_attributes(const Node *node, Text *text) {
  for (AttrField field = {0}; attr_next(node->op, &field);) {
    if (!strchr("ifs", field.kind) || node->op == OP_ARG) continue;
    const int64_t *words = &node->attrs.words[field.first];
    int count = field.per_axis ? ir_rank(node) : field.words;
    text_add(text, " %.*s=%s", field.name_length, field.name, field.words > 1 ? "[" : "");
    if (field.kind == 's') print_syms((Sym *const *)words, count, I64, text);
    if (field.kind == 'f') text_add(text, "%.9g", scalar_as_double(words[0]));
    if (!strncmp(field.name, "combine:", strlen("combine:"))) {
      text_add(text, "%s", op_info[words[0]].name);
      continue;
    }
    for (int i = 0; field.kind == 'i' && i < count; i++)
      text_add(text, "%s%" PRId64, i ? ", " : "", words[i]);
    if (field.words > 1) text_add(text, "]");
  }
}

static void print_region(Graph *g, const Region *region, int indent, Text *text) {
  NodeList order = region_order(g, region);
  NodeCounts numbers = NEW_BY_NODE(g, int);
  for (int n = 0; n < order.count; n++) {
    const Node *node = order.items[n];
    AT(numbers, node) = n;
    text_add(text, "%*s%%%d = %s", indent, "", n, op_info[node->op].name);
    if (node->op == OP_NATIVE) text_add(text, " %s", node->attrs.native.name);
    if (node->dtype) {
      text_add(text, " %s[", dtype_name(node->dtype));
      print_syms(node->shape.dim, ir_rank(node), I64, text);
      text_add(text, "]");
    }
    for (int i = 0; i < node->count; i++) text_add(text, " %%%d", AT(numbers, node->in[i]));
    print_attributes(node, text);
    if (node->op == OP_HOST) {
      text_add(text, " {");
      print_syms(node->elements, shape_count_now(&node->shape), node->dtype, text);
      text_add(text, "}");
    }
    text_add(text, "\n");
    if (node_region(node)) print_region(g, node_region(node), indent + 2, text);
  }
  text_add(text, "%*sreturn", indent, "");
  FOR_EACH (result, region->results) text_add(text, " %%%d", AT(numbers, *result));
  text_add(text, "\n");
}

void region_print(Graph *g, const Region *region, Text *text) { print_region(g, region, 0, text); }
