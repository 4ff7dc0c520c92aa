#include "cuda/sequences.h"

enum { MOST_OVERSHOOT = 256 };  // how far a kernel may count past the last token

void kernel_sequences(Kernel *k, Node *x, Node *bounds) {
  Graph *g = k->g;
  kernel_note_size(k, sym_plus(g, shape_product(g, &x->shape, 0, 2), MOST_OVERSHOOT));
  if (bounds) {
    kernel_input(k, "BOUNDS", bounds);
    kernel_size(k, "SEQUENCES", sym_plus(g, ir_size(g, bounds), -1));
  } else {
    kernel_size(k, "LENGTH", ir_dim(g, x, 1));
  }
}

Sym *sequence_slots(Graph *g, Node *x, Node *bounds, int size) {
  Sym *length = ir_dim(g, x, 1), *run = sym_int(g, size);
  return bounds ? sym_add(g, sym_div(g, length, run), sym_plus(g, ir_size(g, bounds), -1))
                : sym_mul(g, sym_ceil_div(g, length, run), ir_dim(g, x, 0));
}

void kernel_result(Kernel *k, const char *name, int result, DType dtype, Shape shape) {
  Sym *size = shape_product(k->g, &shape, 0, shape.rank);
  kernel_note_size(k, size);
  kernel_buffer(k, name, dtype,
                result_buffer(k->s, k->node, result, sym_times(k->g, size, dtype_size(dtype))));
}
