#include "ir/variables.h"

enum { UNKNOWN, DOES_NOT, DOES };

Mentions mentions_create(Graph *g) {
  return (Mentions){NEW(g->arena, bool, g->symbols.variable_count),
                    NEW(g->arena, bool, g->symbols.variable_count),
                    NEW(g->arena, uint8_t, g->symbols.atom_count), g->symbols.atom_count};
}

static bool any_mentions(Mentions *m, Sym *const *syms, int64_t count) {
  bool found = false;
  for (int64_t i = 0; i < count && syms[i]; i++) found |= sym_mentions(m, syms[i]);
  return found;
}

static bool atom_mentions(Mentions *m, const Atom *atom) {
  if (atom->kind == ATOM_VARIABLE) {
    m->is_met[atom->variable] = true;
    return m->is_wanted[atom->variable];
  }
  uint8_t *known = atom->id < m->atoms ? &m->known[atom->id] : &(uint8_t){UNKNOWN};
  if (*known == UNKNOWN)
    *known = any_mentions(m, (Sym *[]){atom->a, atom->b, atom->c}, 3) ? DOES : DOES_NOT;
  return *known == DOES;
}

bool sym_mentions(Mentions *m, const Sym *sym) {
  bool found = false;
  sym = sym_resolve(sym);
  for (int i = 0; i < sym->count; i++)
    for (Atom *const *atom = sym->terms[i].atoms; *atom; atom++) found |= atom_mentions(m, *atom);
  return found;
}

bool settings_mention(Mentions *m, const Node *node) {
  bool found =
      node->op == OP_HOST && any_mentions(m, node->elements, shape_count_now(&node->shape));
  for (AttrField field = {0}; attr_next(node->op, &field);)
    if (field.kind == 's')
      found |= any_mentions(m, (Sym *const *)&node->attrs.words[field.first], field.words);
  return found;
}

static void meet_variables(Graph *g, Mentions *m, const Region *region) {
  NodeList order = region_order(g, region);
  FOR_EACH (node, order) {
    any_mentions(m, (*node)->shape.dim, ir_rank(*node));
    settings_mention(m, *node);
    if (node_region(*node)) meet_variables(g, m, node_region(*node));
  }
}

const bool *region_variables(Graph *g, const Region *region) {
  Mentions m = mentions_create(g);
  meet_variables(g, &m, region);
  return m.is_met;
}
