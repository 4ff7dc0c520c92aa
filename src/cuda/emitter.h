// The state of the code generator, for its own files. It writes an element of any expression of
// views, gathers and elementwise nodes as straight-line CUDA. A position is one flat, row-major
// index, held as a Sym, whose simplifier cancels the divisions that views introduce and shows where
// neighbouring lanes load as a vector.
#pragma once

#include "cuda/fusion.h"
#include "cuda/kernel.h"

// The body of one function, which loops over the lanes.
typedef struct Body {
  Text text;
  Map values, atoms;
  bool has_checks;
  struct Body *head;  // what comes before the loop; NULL in a head
} Body;

typedef struct Emitter {
  Kernel *k;
  Graph *g;
  Body *body;
  VEC(Body *) earlier;  // functions on the same element that run before this one
  Text kept;            // the members of the struct in which those hand values on
  Map kept_names, waiting;
  Sym *lane;
  int lanes, names;
  const Node *given;    // the function takes its elements as `in`
  bool passes_offsets;  // the constant terms of indices are arguments
} Emitter;

#define FORMAT(e, ...) arena_format((e)->g->arena, __VA_ARGS__)

static inline const char *wide_type(DType dtype) { return cuda_type(dtype_accumulator(dtype)); }

// ---- emit_index.c

const char *declare(Emitter *e, const char *type, const char *value);  // gives the variable
const char *index_text(Emitter *e, Sym *index);
// For an index of the form lanes * group + lane: the group. Else NULL.
Sym *lane_group(Emitter *e, Sym *index);

// Where an element lies in an operand, and a condition for it to lie inside at all.
typedef struct Position {
  Sym *index;
  const char *inside;
} Position;

// The index in an operand of a view or an elementwise node.
Sym *operand_index(Emitter *e, const Node *node, const Node *operand, Sym *index);
// Where an element of `node` lies in `part`, which begins at `before` on each axis that has one.
Position find_in_part(Emitter *e, const Node *node, const Node *part, Sym *const *before,
                      Sym *index);
// For an element of a gather: its place among the indices, and in the table if it took row 0.
void split_gathered(Emitter *e, const Node *gather, Sym *index, Sym **out_which, Sym **out_rest);

// ---- emit.c

const char *emit(Emitter *e, Node *node, Sym *index);  // gives a variable with the element
bool is_computed(const Kernel *k, const Node *node);   // by this kernel, and not loaded
bool waits(Emitter *e, const Node *node);              // for the kernel's anchor or reductions
bool is_known(const Body *body, const Node *node, Sym *index);
