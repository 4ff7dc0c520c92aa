// What the kernel of a product needs for the norms that are folded into it.
//
// Floor: that of the product, and one more store of its result if the sum itself is kept.
#include "cuda/folding.h"

// In elements of half precision. No tile is narrower than the first; the others are as in the
// kernel.
enum { LEAST_TILE = 16, PAIR = 4, UNIT = 8, LINE = 64 };

static int64_t moment_units(int64_t width) {
  return ceil_div(PAIR * (1 + ceil_div(width, LEAST_TILE)), UNIT);
}

int64_t record_width(int64_t width, bool keeps_sum) {
  return (int64_t)align_up((1 + keeps_sum) * width + UNIT * moment_units(width), LINE);
}

bool folds_norm(const Kernel *k) {
  return k->anchor->op == OP_SUMMED || k->node->in[0]->op == OP_NORMED;
}

static void define_normed(Kernel *k, Node *normed, Sym *columns, int lanes) {
  Node *record = normed->in[0];
  int64_t width = ir_dim(k->g, normed, -1)->value;
  kernel_input(k, "RECORDS", record);
  kernel_define(k, "MOMENTS", "(RECORDS + %d)",
                (int)((1 + normed->attrs.folded.keeps_sum) * width));
  kernel_size(k, "MOMENTS_PITCH", ir_dim(k->g, record, -1));
  kernel_define(k, "MOMENT_UNITS", "%du", (int)moment_units(width));
  kernel_define(k, "NORM_WIDTH", "%d", (int)width);
  kernel_float(k, "EPSILON", normed->attrs.folded.epsilon);
  kernel_float(k, "NORM_GAIN", normed->attrs.folded.largest_gain);
  kernel_reader(k, "read_spread", normed->in[1], SHAPE(columns), lanes);
  kernel_reader(k, "read_shift", normed->in[2], SHAPE(columns), lanes);
}

static void define_summed(Kernel *k, Node *summed, Shape extents, int lanes) {
  Node *addends = stored_rows(summed->in[1]);
  kernel_input(k, "ADDENDS", addends);
  kernel_define(k, "ADDEND", "(ADDENDS + %d)", (int)summed->attrs.folded.addend_start);
  kernel_size(k, "ADDEND_PITCH", ir_dim(k->g, addends, -1));
  kernel_output(k, "RECORD");
  kernel_size(k, "RECORD_PITCH", ir_dim(k->g, summed, -1));
  kernel_define(k, "KEEPS_SUM", "%d", (int)summed->attrs.folded.keeps_sum);
  if (summed->count == 2) return;
  kernel_reader(k, "read_gain", summed->in[2], SHAPE(extents.dim[1]), lanes);
  kernel_float(k, "GAIN_FACTOR", 1 / summed->attrs.folded.largest_gain);
}

void define_epilogue(Kernel *k, Shape extents, int lanes) {
  Node *summed = k->anchor->op == OP_SUMMED ? k->anchor : NULL;
  Node *normed = summed ? summed->in[1] : k->node->in[0];
  if (normed->op != OP_NORMED) normed = NULL;
  kernel_define(k, "FOLDS", "%d", folds_norm(k));
  kernel_define(k, "SUMMED", "%d", !!summed);
  kernel_define(k, "MEASURES", "%d", summed && summed->count > 2);
  kernel_define(k, "NORMED_INPUT", "%d", normed && !summed);
  kernel_define(k, "NORMED_ADDEND", "%d", normed && summed);
  if (normed) define_normed(k, normed, extents.dim[1], lanes);
  if (summed) define_summed(k, summed, extents, lanes);
  if (!summed) kernel_early_writer(k, "write", extents, lanes);
}

static void build_summed(Kernel *k) {
  k->node = k->node->in[0];
  AT(k->s->placements, k->node).kernel->build(k);
}

const KernelOp summed_kernels[] = {
    {OP_SUMMED, NULL, build_summed, .in_memory = 2},
    {0},
};
