// Symbolic integers in a run.
#include <stdlib.h>

#include "ir/sym.h"

int64_t atom_compute(const Atom *atom, int64_t a, int64_t b, int64_t c) {
  if (atom->kind == ATOM_APPLY) return scalar_apply(atom->op, atom->operand, atom->result, a, b, c);
  if (atom->kind != ATOM_DIV && atom->kind != ATOM_MOD) return a;
  int64_t quotient = scalar_apply(OP_DIV, I64, I64, a, b, 0);
  int64_t rest = scalar_apply(OP_REM, I64, I64, a, b, 0);
  bool rounded_up = rest && (rest < 0) != (b < 0);
  return atom->kind == ATOM_DIV ? quotient - rounded_up : rest + (rounded_up ? b : 0);
}

Status bindings_reset(Bindings *bindings, const Symbols *symbols) {
  if (symbols->atom_count >= bindings->capacity) {
    bindings_deinit(bindings);
    int capacity = 2 * symbols->atom_count + 1;
    bindings->variables = calloc(capacity, sizeof *bindings->variables);
    bindings->memo = calloc(capacity, sizeof *bindings->memo);
    if (!bindings->variables || !bindings->memo) return out_of_memory();
    bindings->capacity = capacity;
  }
  bindings->epoch++;
  bindings->overflowed = false;
  return OK;
}

void bindings_deinit(Bindings *bindings) {
  free(bindings->variables);
  free(bindings->memo);
  *bindings = (Bindings){0};
}

static int64_t atom_eval(const Atom *atom, Bindings *bindings) {
  if (atom->kind == ATOM_VARIABLE) return bindings->variables[atom->variable];
  struct Memo *memo = &bindings->memo[atom->id];
  if (memo->epoch != bindings->epoch) {
    memo->value =
        atom_compute(atom, sym_eval(atom->a, bindings), atom->b ? sym_eval(atom->b, bindings) : 0,
                     atom->c ? sym_eval(atom->c, bindings) : 0);
    memo->epoch = bindings->epoch;
  }
  return memo->value;
}

int64_t sym_eval(const Sym *sym, Bindings *bindings) {
  int64_t total = 0;
  for (int i = 0; i < sym->count; i++) {
    int64_t product = sym->terms[i].factor;
    for (Atom *const *atom = sym->terms[i].atoms; *atom; atom++) {
      int64_t value = atom_eval(*atom, bindings);
      bindings->overflowed |= __builtin_mul_overflow(product, value, &product);
    }
    bindings->overflowed |= __builtin_add_overflow(total, product, &total);
  }
  return total;
}

// A size that has wrapped could pass its guard, so any overflow sends the run back to lowering.
bool guards_hold(const Symbols *symbols, Bindings *bindings) {
  FOR_EACH (each, symbols->guards)
    if ((sym_eval(each->condition, bindings) != 0) != each->holds) return false;
  return !bindings->overflowed;
}
