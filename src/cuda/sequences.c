#include "cuda/sequences.h"

enum { MOST_OVERSHOOT = 256 };  // how far a kernel may count past the last token

void kernel_sequences(Kernel *k, const Sequences *s) {
  Graph *g = k->g;
  Sym *first = s->first ? sym_opaque(g, s->first) : sym_int(g, 0);
  kernel_note_size(k,
                   sym_plus(g, sym_add(g, first, sym_mul(g, s->batch, s->length)), MOST_OVERSHOOT));
  kernel_size(k, "FIRST_TOKEN", first);
  if (s->bounds) {
    kernel_input(k, "BOUNDS", s->bounds);
    kernel_size(k, "SEQUENCES", sym_plus(g, ir_size(g, s->bounds), -1));
  } else {
    kernel_size(k, "LENGTH", s->length);
  }
}

Sym *sequence_slots(Graph *g, const Sequences *s, int size) {
  Sym *run = sym_int(g, size);
  return s->bounds ? sym_add(g, sym_div(g, s->length, run), sym_plus(g, ir_size(g, s->bounds), -1))
                   : sym_mul(g, sym_ceil_div(g, s->length, run), s->batch);
}

void kernel_result(Kernel *k, const char *name, int result, DType dtype, Shape shape) {
  Sym *size = shape_product(k->g, &shape, 0, shape.rank);
  kernel_note_size(k, size);
  kernel_buffer(k, name, dtype,
                result_buffer(k->s, k->node, result, sym_times(k->g, size, dtype_size(dtype))));
}
