// Division of symbolic integers. It undoes multiplication where it can, which is what makes
// reshapes of dynamic shapes, and the index arithmetic of generated kernels, come out simple.
#include "ir/graph.h"

static bool divide_term(Term a, const Term *b, Term *out_quotient) {
  if (b->factor <= 0 || a.factor % b->factor) return false;
  Term quotient = {a.factor / b->factor, {0}};
  Atom *const *wanted = b->atoms;
  Atom **next = quotient.atoms;
  for (Atom **atom = a.atoms; *atom; atom++) {
    if (*atom == *wanted) {
      wanted++;
    } else {
      *next++ = *atom;
    }
  }
  *out_quotient = quotient;
  return !*wanted;
}

// a = quotient * b + rest, where the rest has the terms that b does not divide.
typedef struct {
  Sym *quotient, *rest;
} Split;

static Split split(Graph *g, Sym *a, Sym *b) {
  Term divisor = sym_as_term(g, b), quotient;
  if (!a->varies && divide_term(sym_as_term(g, a), &divisor, &quotient))
    return (Split){sym_of_terms(g, &quotient, 1), sym_int(g, 0)};
  Term *divided = NEW(g->arena, Term, a->count), *others = NEW(g->arena, Term, a->count);
  int divided_count = 0, other_count = 0;
  for (int i = 0; i < a->count; i++) {
    if (divide_term(a->terms[i], &divisor, &quotient)) {
      divided[divided_count++] = quotient;
    } else {
      others[other_count++] = a->terms[i];
    }
  }
  return (Split){sym_of_terms(g, divided, divided_count), sym_of_terms(g, others, other_count)};
}

Sym *sym_exact_div(Graph *g, Sym *a, Sym *b) {
  Split parts = split(g, sym_resolve(a), b);
  return sym_is(parts.rest, 0) ? parts.quotient : NULL;
}

// The factors of a term that are sizes. Sets `out_index` to the one that varies, if just one does.
static Sym *stride_of(Graph *g, const Term *term, Atom **out_index) {
  Term stride = {term->factor, {0}};
  int sizes = 0, indices = 0;
  for (Atom *const *atom = term->atoms; *atom; atom++) {
    if ((*atom)->varies) {
      *out_index = indices++ ? NULL : *atom;
    } else {
      stride.atoms[sizes++] = *atom;
    }
  }
  return sym_of_terms(g, &stride, 1);
}

// The largest value of an index expression, in terms of sizes; NULL if it is not known.
static Sym *largest(Graph *g, Sym *a) {
  Sym *total = sym_int(g, 0);
  for (int i = 0; i < a->count; i++) {
    Sym *term = sym_of_terms(g, &a->terms[i], 1);
    if (term->varies) {
      Atom *index = NULL;
      Sym *stride = stride_of(g, &a->terms[i], &index);
      if (!index || !index->limit || stride->lowest < 0) return NULL;
      term = sym_sub(g, sym_mul(g, stride, index->limit), stride);
    }
    total = sym_add(g, total, term);
  }
  return total;
}

static bool is_digit(Graph *g, Sym *a, Sym *base) {
  if (a->lowest < 0) return false;
  if (a->highest < base->lowest) return true;
  Sym *most = a->varies ? largest(g, a) : NULL;
  return most && sym_sub(g, base, most)->lowest > 0;
}

static Split atoms_for(Graph *g, Sym *a, Sym *b) {
  Atom quotient = {.kind = ATOM_DIV, .a = a, .b = b, .lowest = INT64_MIN, .highest = INT64_MAX};
  Atom rest = quotient;
  rest.kind = ATOM_MOD;
  if (b->lowest > 0 || a->varies) {  // indices are divided by sizes alone
    int64_t least = max64(b->lowest, 1);
    quotient.lowest = a->lowest >= 0 ? a->lowest / b->highest : a->lowest;
    quotient.highest = a->highest == INT64_MAX ? INT64_MAX : max64(a->highest, 0) / least;
    rest.lowest = 0;
    rest.highest = b->highest - 1;
  }
  if (a->varies) {
    Sym *most = largest(g, a);
    quotient.limit = most ? sym_ceil_div(g, sym_plus(g, most, 1), b) : NULL;
    rest.limit = b;
  }
  return (Split){sym_of_atom(g, quotient), sym_of_atom(g, rest)};
}

static Split divide(Graph *g, Sym *a, Sym *b);

// (high * unit + low) / (count * unit) = high / count, where low is below the unit.
static bool divide_by_digits(Graph *g, Sym *a, Sym *b, Split *out_answer) {
  for (int i = 0; i < a->count; i++) {
    Atom *index = NULL;
    Sym *unit = stride_of(g, &a->terms[i], &index);
    Sym *count = index && !sym_is(unit, 1) ? sym_exact_div(g, b, unit) : NULL;
    if (!count) continue;
    Split digits = split(g, a, unit);
    if (digits.quotient->lowest < 0 || !is_digit(g, digits.rest, unit)) continue;
    Split high = divide(g, digits.quotient, count);
    *out_answer = (Split){high.quotient, sym_add(g, sym_mul(g, high.rest, unit), digits.rest)};
    return true;
  }
  return false;
}

static Split divide(Graph *g, Sym *a, Sym *b) {
  a = sym_resolve(a), b = sym_resolve(b);
  if (sym_is_constant(a) && sym_is_constant(b))
    return (Split){sym_int(g, atom_compute(&(Atom){.kind = ATOM_DIV}, a->value, b->value, 0)),
                   sym_int(g, atom_compute(&(Atom){.kind = ATOM_MOD}, a->value, b->value, 0))};
  if (b->lowest <= 0 && !a->varies) return atoms_for(g, a, b);
  Split parts = split(g, a, b);
  // Kernels divide unsigned numbers, so no negative part may be left to divide.
  if (a->varies && parts.rest->lowest < 0) return atoms_for(g, a, b);
  if (sym_is(parts.rest, 0) || is_digit(g, parts.rest, b)) return parts;
  Split tail;
  if (sym_is_constant(parts.rest) && sym_is_constant(b)) {
    tail = divide(g, parts.rest, b);
  } else if (!parts.rest->varies || !divide_by_digits(g, parts.rest, b, &tail)) {
    tail = atoms_for(g, parts.rest, b);
  }
  return (Split){sym_add(g, parts.quotient, tail.quotient), tail.rest};
}

Sym *sym_div(Graph *g, Sym *a, Sym *b) { return divide(g, a, b).quotient; }
Sym *sym_mod(Graph *g, Sym *a, Sym *b) { return divide(g, a, b).rest; }

Sym *sym_ceil_div(Graph *g, Sym *a, Sym *b) {
  Sym *exact = sym_exact_div(g, a, b);
  return exact ? exact : sym_div(g, sym_plus(g, sym_add(g, a, b), -1), b);
}
