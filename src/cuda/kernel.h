// Writing the step of one kernel: a hand-written template from kernels/, specialised by generated
// definitions. The template sees what is defined here by name, and `Args`, its one parameter, which
// it must call `a`. Static sizes become literals; dynamic ones, and all addresses, become
// arguments.
#pragma once

#include "cuda/scheduler.h"

struct Kernel {
  Graph *g;
  const Target *target;
  Node *node;  // the anchor; for a map, the root

  // A node whose elements the template gives, late, by `provided(index)`; and whether any is asked
  // for.
  const Node *provided;
  bool asks_for_provided;

  // The rest is private.
  Scheduler *s;
  Node *root, *anchor;
  const struct Group *group;  // if its reductions run together
  bool computes_root;         // false for a copy of a node that may be stored
  bool has_writer, stores_directly;
  Buffer *output;
  Step *step;
  Text source;
  VEC(Sym *) sizes;  // of the tensors that it indexes
};

// #define NAME ...
void kernel_define(Kernel *k, const char *name, const char *format, ...) PRINTF(3, 4);
void kernel_size(Kernel *k, const char *name, Sym *size);  // of type Index
void kernel_float(Kernel *k, const char *name, double value);
void kernel_type(Kernel *k, const char *name, DType dtype);  // as in memory; Wide<T> computes
void kernel_input(Kernel *k, const char *name, Node *node);  // const T *; an `in_memory` operand
void kernel_output(Kernel *k, const char *name);  // T *, for a kernel without an epilogue
void kernel_buffer(Kernel *k, const char *name, DType dtype, Buffer *buffer);
// Whether no step writes the node's memory, so that a kernel may load it before `await_inputs`.
bool kernel_is_constant(Kernel *k, Node *node);

// These define functions on the elements of a tensor, seen as one of shape `extents`, `lanes`
// neighbours at a time. The last coordinate counts groups of lanes, which must divide that extent.
//   void NAME(const Args &a, Index i0, .., Wide<T> (&out)[lanes])
// computes `node`, which is an operand or any expression of operands.
void kernel_reader(Kernel *k, const char *name, Node *node, Shape extents, int lanes);
//   void NAME(const Args &a, Index i0, .., const Wide<T> (&in)[lanes], Wide<U> (&out)[lanes])
// computes `to` from elements of `from`, a node that runs inside the kernel.
void kernel_between(Kernel *k, const char *name, const Node *from, Node *to, Shape extents,
                    int lanes);
//   void NAME(const Args &a, Index i0, .., const Wide<T> (&in)[lanes])
// takes elements of the anchor, and stores what the kernel's root makes of them. It is
//   NAME_store(a, i0, .., NAME_value(a, i0, .., in))
// and a kernel that calls NAME_value for several groups before it stores any has their loads in
// flight together.
void kernel_writer(Kernel *k, const char *name, Shape extents, int lanes);
// The same in two halves, so that what the epilogue reads can be on its way during the main work:
//   void NAME_early(const Args &a, Index i0, .., Kept &kept)
//   void NAME(const Args &a, Index i0, .., const Kept &kept, const Wide<T> (&in)[lanes])
void kernel_early_writer(Kernel *k, const char *name, Shape extents, int lanes);
// The functions of kernels/reductions.cu, on the elements that the kernel's group reduces.
void kernel_stages(Kernel *k, Shape extents, int lanes);

// For a reader. `ir_transpose` would go back behind a transpose that is stored, where nothing is.
Node *kernel_transposed(Kernel *k, Node *x, const int64_t *perm);

// The most lanes, up to `most`, that divide `extent` in every run.
int kernel_lanes(Kernel *k, Sym *extent, int most);

// Comes after all definitions. Variants that can never be chosen are dropped.
void kernel_variant(Kernel *k, Variant variant);
// Ends the step, and begins another for the same node.
void kernel_next_step(Kernel *k);
// Makes the step a library call on the operands that the caller then adds.
Step *kernel_library_step(Kernel *k, const char *name, StepFunction *launch, const void *data);

// The row that would run the node if `row` were not there.
const KernelOp *next_kernel_op(const Target *target, Graph *g, Node *node, const KernelOp *row);

void build_reductions(Kernel *k);  // ops/rows.c

// ---- For the code generator

const char *kernel_word(Kernel *k, Operand operand);  // the argument's text
// One that no other number shares, while there is room.
const char *kernel_own_word(Kernel *k, Sym *number);
const char *kernel_reach(Kernel *k, const Node *reach);  // the address of its slots
const char *cuda_type(DType dtype);
void kernel_note_size(Kernel *k, Sym *size);
