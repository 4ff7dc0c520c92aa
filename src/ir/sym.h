// Symbolic integers with a current value: sizes, elements of host tensors, and kernel indices.
//
// A Sym is an interned sum of products of atoms, so equal expressions are one pointer. Its `value`
// is what it comes to in the run that is being traced. Code may branch on a Sym only through the
// functions under "Guards", which record what a later run must satisfy to reuse the plan.
// Floats ride along as opaque Scalars, and meet only `sym_apply`.
#pragma once

#include "base/map.h"
#include "ir/op.h"

typedef struct Graph Graph;
typedef struct Sym Sym;

typedef enum {
  ATOM_VARIABLE,  // bound by each run
  ATOM_INDEX,     // a kernel's coordinate, from 0 to below `limit`; it has no value on the host
  ATOM_SUM,       // `a`, as one factor of a product
  ATOM_OPAQUE,    // `a`, grown too large to take apart again
  ATOM_DIV,       // rounds down; by 0 it gives 0, as does ATOM_MOD
  ATOM_MOD,
  ATOM_APPLY,  // scalar_apply
} AtomKind;

typedef struct Atom {
  AtomKind kind;
  Op op;
  DType operand, result;
  Sym *a, *b, *c;
  // The fields above identify it.
  int id, depth;
  int variable;  // its place in a run's variables
  bool varies;   // depends on an index
  int64_t value, lowest, highest;
  Sym *limit;        // if it varies: a size that it stays below, or NULL
  const char *name;  // of an index, in kernel source
} Atom;

enum { MAX_FACTORS = 7 };

typedef struct Term {
  int64_t factor;
  Atom *atoms[MAX_FACTORS + 1];  // by id, then NULLs
} Term;

struct Sym {
  int id, depth;
  bool varies;
  int64_t value, lowest, highest;
  Sym *same;  // a guard has made it equal to this one
  int count;
  Term *terms;  // a constant part has no atoms and comes first; zero has no terms
};

typedef struct Guard {
  const Sym *condition;
  bool holds;
} Guard;

typedef struct Symbols {
  Map syms, atoms;
  int atom_count, variable_count;
  VEC(int64_t) traced;  // each variable's value in the run that is being traced
  VEC(Guard) guards;
} Symbols;

// ---- Making

Sym *sym_int(Graph *g, int64_t value);
Sym *sym_variable(Graph *g, int64_t value, int64_t lowest, int64_t highest);
Sym *sym_index(Graph *g, const char *name, Sym *limit);

Sym *sym_opaque(Graph *g, Sym *value);  // the same, but never taken for a constant

Sym *sym_add(Graph *g, Sym *a, Sym *b);
Sym *sym_sub(Graph *g, Sym *a, Sym *b);
Sym *sym_mul(Graph *g, Sym *a, Sym *b);
Sym *sym_div(Graph *g, Sym *a, Sym *b);  // rounds down
Sym *sym_mod(Graph *g, Sym *a, Sym *b);  // has the sign of b
Sym *sym_ceil_div(Graph *g, Sym *a, Sym *b);
Sym *sym_min(Graph *g, Sym *a, Sym *b);
Sym *sym_max(Graph *g, Sym *a, Sym *b);
Sym *sym_plus(Graph *g, Sym *a, int64_t b);
Sym *sym_times(Graph *g, Sym *a, int64_t b);
// Conditions are 0 or 1.
Sym *sym_less(Graph *g, Sym *a, Sym *b);
Sym *sym_equal(Graph *g, Sym *a, Sym *b);
Sym *sym_select(Graph *g, Sym *condition, Sym *if_true, Sym *if_false);
// Any elementwise operation, on any type. Operands that it lacks are NULL.
Sym *sym_apply(Graph *g, Op op, DType operand, DType result, Sym *a, Sym *b, Sym *c);

// ---- What holds in every run of the plan. These record nothing.

Sym *sym_resolve(const Sym *sym);
bool sym_is_constant(const Sym *sym);
bool sym_is(const Sym *sym, int64_t value);
bool sym_same(const Sym *a, const Sym *b);
Sym *sym_exact_div(Graph *g, Sym *a, Sym *b);  // NULL unless b is seen to divide a
Atom *sym_as_atom(const Sym *sym);             // NULL unless it is one atom alone

// ---- Guards

bool guard(Graph *g, Sym *condition);
bool guard_equal(Graph *g, Sym *a, Sym *b);
bool guard_is(Graph *g, Sym *a, int64_t value);
bool guard_less(Graph *g, Sym *a, Sym *b);
bool guard_negative(Graph *g, Sym *a);
int64_t guard_value(Graph *g, Sym *a);  // ties the plan to this one value

// ---- Evaluation in a run

// One run's variables, and the atoms computed from them so far. One thread uses it at a time.
typedef struct Bindings {
  int64_t *variables;
  struct Memo {
    uint64_t epoch;
    int64_t value;
  } * memo;
  int capacity;
  uint64_t epoch;
  bool overflowed;
} Bindings;

// Makes room for `symbols` and forgets what was computed. The caller then sets the variables.
MUST_USE Status bindings_reset(Bindings *bindings, const Symbols *symbols);
void bindings_deinit(Bindings *bindings);
int64_t sym_eval(const Sym *sym, Bindings *bindings);
bool guards_hold(const Symbols *symbols, Bindings *bindings);

// ---- For the files of this module

Sym *sym_of_terms(Graph *g, const Term *terms, int count);   // in any order, with repeats
Sym *sym_of_atom(Graph *g, Atom atom);                       // `lowest` and `highest` are given
Term sym_as_term(Graph *g, Sym *sym);                        // wraps a sum in an atom
void sym_narrow(Sym *sym, int64_t lowest, int64_t highest);  // guards have made sure of these
int64_t atom_compute(const Atom *atom, int64_t a, int64_t b, int64_t c);
