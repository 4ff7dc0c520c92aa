// The normal form of symbolic integers: interning, bounds, sums and products.
#include <stdlib.h>
#include <string.h>

#include "ir/graph.h"

// Past these an expression is cut short, so that its cost and its evaluation's depth stay bounded.
enum { MAX_TERMS = 32, MAX_DEPTH = 400 };

Sym *sym_resolve(const Sym *sym) {
  while (sym->same) sym = sym->same;
  return (Sym *)sym;
}

bool sym_is_constant(const Sym *sym) {
  sym = sym_resolve(sym);
  return sym->count == 0 || (sym->count == 1 && !sym->terms[0].atoms[0]);
}

bool sym_is(const Sym *sym, int64_t value) { return sym_is_constant(sym) && sym->value == value; }
bool sym_same(const Sym *a, const Sym *b) { return sym_resolve(a) == sym_resolve(b); }

Atom *sym_as_atom(const Sym *sym) {
  bool alone = sym->count == 1 && sym->terms[0].factor == 1 && !sym->terms[0].atoms[1];
  return alone ? sym->terms[0].atoms[0] : NULL;
}

void sym_narrow(Sym *sym, int64_t lowest, int64_t highest) {
  sym = sym_resolve(sym);
  sym->lowest = max64(sym->lowest, lowest);
  sym->highest = min64(sym->highest, highest);
  Atom *atom = sym_as_atom(sym);
  if (atom) atom->lowest = sym->lowest, atom->highest = sym->highest;
}

static int64_t wrapping_mul(int64_t a, int64_t b) { return (int64_t)((uint64_t)a * (uint64_t)b); }
static int64_t wrapping_add(int64_t a, int64_t b) { return (int64_t)((uint64_t)a + (uint64_t)b); }

static int64_t saturate(__int128 value) {
  return value > INT64_MAX ? INT64_MAX : value < INT64_MIN ? INT64_MIN : (int64_t)value;
}

// The extreme values stand for "unbounded", and stay so.
static int64_t add_bound(int64_t a, int64_t b, int64_t unbounded) {
  return a == unbounded || b == unbounded ? unbounded : saturate((__int128)a + b);
}

static void add_term(Sym *sym, const Term *term) {
  int64_t value = term->factor, lowest = value, highest = value;
  for (Atom *const *atom = term->atoms; *atom; atom++) {
    int64_t corners[] = {saturate((__int128)lowest * (*atom)->lowest),
                         saturate((__int128)lowest * (*atom)->highest),
                         saturate((__int128)highest * (*atom)->lowest),
                         saturate((__int128)highest * (*atom)->highest)};
    lowest = min64(min64(corners[0], corners[1]), min64(corners[2], corners[3]));
    highest = max64(max64(corners[0], corners[1]), max64(corners[2], corners[3]));
    value = wrapping_mul(value, (*atom)->value);
    sym->varies |= (*atom)->varies;
    sym->depth = (int)max64(sym->depth, (*atom)->depth);
  }
  sym->value = wrapping_add(sym->value, value);
  sym->lowest = add_bound(sym->lowest, lowest, INT64_MIN);
  sym->highest = add_bound(sym->highest, highest, INT64_MAX);
}

static Sym *intern(Graph *g, const Term *terms, int count) {
  void **slot = map_slot(g->arena, &g->symbols.syms, terms, count * sizeof *terms);
  if (*slot) return sym_resolve(*slot);
  Sym *sym = *slot = NEW(g->arena, Sym, 1);
  sym->id = (int)g->symbols.syms.count;
  sym->count = count;
  sym->terms = arena_copy(g->arena, terms, count * sizeof *terms);
  for (int i = 0; i < count; i++) add_term(sym, &terms[i]);
  return sym;
}

static int compare_terms(const void *left, const void *right) {
  const Term *a = left, *b = right;
  for (int i = 0; a->atoms[i] || b->atoms[i]; i++)
    if (a->atoms[i] != b->atoms[i])
      return (a->atoms[i] ? a->atoms[i]->id : -1) - (b->atoms[i] ? b->atoms[i]->id : -1);
  return 0;
}

// A sum that no longer multiplies other atoms is spread out again.
static const Sym *lone_sum(const Term *term) {
  return term->atoms[0] && !term->atoms[1] && term->atoms[0]->kind == ATOM_SUM ? term->atoms[0]->a
                                                                               : NULL;
}

Sym *sym_of_terms(Graph *g, const Term *terms, int count) {
  int total = 0;
  for (int i = 0; i < count; i++) total += lone_sum(&terms[i]) ? lone_sum(&terms[i])->count : 1;
  Term nearby[8];
  Term *all = total <= COUNT_OF(nearby) ? nearby : NEW(g->arena, Term, total);
  total = 0;
  for (int i = 0; i < count; i++) {
    const Sym *sum = lone_sum(&terms[i]);
    if (!sum) all[total++] = terms[i];
    for (int j = 0; sum && j < sum->count; j++) {
      all[total] = sum->terms[j];
      all[total++].factor = wrapping_mul(sum->terms[j].factor, terms[i].factor);
    }
  }
  qsort(all, total, sizeof *all, compare_terms);
  int kept = 0;
  for (int i = 0; i < total;) {
    Term merged = all[i++];
    while (i < total && !compare_terms(&merged, &all[i]))
      merged.factor = wrapping_add(merged.factor, all[i++].factor);
    if (merged.factor) all[kept++] = merged;
  }
  return intern(g, all, kept);
}

Sym *sym_int(Graph *g, int64_t value) { return intern(g, &(Term){.factor = value}, value != 0); }

static Atom *new_atom(Graph *g, const Atom *proto) {
  Atom *atom = arena_copy(g->arena, proto, sizeof *proto);
  atom->id = g->symbols.atom_count++;
  return atom;
}

static Atom *intern_atom(Graph *g, Atom proto) {
  Sym *operands[] = {proto.a, proto.b, proto.c};
  int64_t values[3] = {0};
  for (int i = 0; i < 3 && operands[i]; i++) {
    values[i] = operands[i]->value;
    proto.varies |= operands[i]->varies;
    proto.depth = (int)max64(proto.depth, operands[i]->depth + 1);
  }
  proto.value = atom_compute(&proto, values[0], values[1], values[2]);
  void **slot = map_slot(g->arena, &g->symbols.atoms, &proto, offsetof(Atom, id));
  if (!*slot) *slot = new_atom(g, &proto);
  Atom *atom = *slot;
  atom->lowest = max64(atom->lowest, proto.lowest);
  atom->highest = min64(atom->highest, proto.highest);
  return atom;
}

static Sym *alone(Graph *g, Atom *atom) { return intern(g, &(Term){1, {atom}}, 1); }

Sym *sym_of_atom(Graph *g, Atom atom) {
  Sym *sym = alone(g, intern_atom(g, atom));
  return sym->depth > MAX_DEPTH && !sym->varies ? sym_int(g, guard_value(g, sym)) : sym;
}

Sym *sym_variable(Graph *g, int64_t value, int64_t lowest, int64_t highest) {
  VEC_PUSH(g->arena, g->symbols.traced, value);
  return alone(g, new_atom(g, &(Atom){.kind = ATOM_VARIABLE,
                                      .variable = g->symbols.variable_count++,
                                      .value = value,
                                      .lowest = lowest,
                                      .highest = highest}));
}

Sym *sym_index(Graph *g, const char *name, Sym *limit) {
  limit = sym_resolve(limit);
  if (sym_is(limit, 1)) return sym_int(g, 0);
  return alone(g, new_atom(g, &(Atom){.kind = ATOM_INDEX,
                                      .varies = true,
                                      .highest = limit->highest - 1,
                                      .limit = limit,
                                      .name = name}));
}

static Atom wrapper(AtomKind kind, Sym *sym) {
  return (Atom){.kind = kind, .a = sym, .lowest = sym->lowest, .highest = sym->highest};
}

Sym *sym_opaque(Graph *g, Sym *value) { return sym_of_atom(g, wrapper(ATOM_OPAQUE, value)); }

static int64_t common_factor(const Sym *sym) {
  int64_t divisor = 0;
  for (int i = 0; i < sym->count; i++) {
    if (sym->terms[i].factor == INT64_MIN) return 1;
    for (int64_t other = llabs(sym->terms[i].factor); other;) {
      int64_t rest = divisor % other;
      divisor = other;
      other = rest;
    }
  }
  return divisor ? divisor : 1;
}

Term sym_as_term(Graph *g, Sym *sym) {
  sym = sym_resolve(sym);
  if (sym->count < 2) return sym->count ? sym->terms[0] : (Term){0};
  int64_t factor = common_factor(sym);
  Term *terms = arena_copy(g->arena, sym->terms, sym->count * sizeof *terms);
  for (int i = 0; i < sym->count; i++) terms[i].factor /= factor;
  Sym *reduced = intern(g, terms, sym->count);
  if (sym->lowest > 0 && sym->highest < INT64_MAX) sym_narrow(reduced, 1, sym->highest / factor);
  if (reduced->count >= 2) return (Term){factor, {intern_atom(g, wrapper(ATOM_SUM, reduced))}};
  Term term = sym_as_term(g, reduced);  // a guard has replaced the sum
  term.factor = wrapping_mul(term.factor, factor);
  return term;
}

Sym *sym_add(Graph *g, Sym *a, Sym *b) {
  a = sym_resolve(a), b = sym_resolve(b);
  if (!a->count || !b->count) return a->count ? a : b;
  Term terms[2 * MAX_TERMS];
  int count = 0;
  Sym *sides[] = {a, b};
  for (int i = 0; i < 2; i++) {
    Sym *side = sides[i];
    if (side->count > MAX_TERMS) side = sym_opaque(g, side);
    memcpy(terms + count, side->terms, side->count * sizeof *terms);
    count += side->count;
  }
  return sym_of_terms(g, terms, count);
}

static int atom_count(const Term *term) {
  int count = 0;
  while (term->atoms[count]) count++;
  return count;
}

static Term shortened(Graph *g, Term term) {
  return sym_as_term(g, sym_opaque(g, intern(g, &term, 1)));
}

static Term multiply_terms(Graph *g, Term a, Term b) {
  if (atom_count(&a) + atom_count(&b) > MAX_FACTORS) a = shortened(g, a), b = shortened(g, b);
  Term product = {wrapping_mul(a.factor, b.factor), {0}};
  Atom **left = a.atoms, **right = b.atoms, **next = product.atoms;
  while (*left || *right)
    *next++ = !*right || (*left && (*left)->id < (*right)->id) ? *left++ : *right++;
  return product;
}

// Sizes that are sums stay whole as factors, so that products of sizes divide each other.
// Indices are multiplied out, so that their digits can be told apart again.
Sym *sym_mul(Graph *g, Sym *a, Sym *b) {
  a = sym_resolve(a), b = sym_resolve(b);
  if (b->varies && !a->varies) return sym_mul(g, b, a);
  Term scale = sym_as_term(g, b);
  if (!a->varies) {
    Term product = multiply_terms(g, sym_as_term(g, a), scale);
    return sym_of_terms(g, &product, 1);
  }
  Term *terms = NEW(g->arena, Term, a->count);
  for (int i = 0; i < a->count; i++) terms[i] = multiply_terms(g, a->terms[i], scale);
  return sym_of_terms(g, terms, a->count);
}

Sym *sym_plus(Graph *g, Sym *a, int64_t b) { return sym_add(g, a, sym_int(g, b)); }
Sym *sym_times(Graph *g, Sym *a, int64_t b) { return sym_mul(g, a, sym_int(g, b)); }
Sym *sym_sub(Graph *g, Sym *a, Sym *b) { return sym_add(g, a, sym_times(g, b, -1)); }
