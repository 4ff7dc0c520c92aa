// Reductions, and so pooling. Either whole registers of results are combined with one position of
// the reduced axes after another, or each result folds the registers of its own elements.
#include <string.h>

#include "cpu/steps.h"

enum { READ_BY_TASK = 1 << 16, FEW = 32 };

typedef struct {
  const VectorCode *code;
  Op combine;
  View kept, reduced;  // of the same data
  char *out;
  int64_t results, terms, lanes, results_by_task;
} Reduction;

// Registers are combined in short stretches, and those pairwise, so that long sums keep their
// digits. A level is filled if its bit of `stretches` is set.
typedef struct {
  Register current, levels[40];
  int64_t added, stretches, count;
} Total;

static void combine(const Reduction *r, const void *a, const void *b, void *out, int64_t count) {
  lanes_apply(r->code, r->combine, r->kept.dtype, r->kept.dtype, (const void *[]){a, b, a}, out,
              count);
}

// Only the last register may have fewer lanes than the first.
static void total_add(const Reduction *r, Total *t, const void *lanes, int64_t count) {
  size_t size = lane_size(r->kept.dtype);
  if (t->added >= FEW && count == t->count) {
    int level = 0;
    for (; t->stretches >> level & 1; level++)
      combine(r, &t->levels[level], &t->current, &t->current, count);
    memcpy(&t->levels[level], &t->current, count * size);
    t->stretches++, t->added = 0;
  }
  if (t->added++) {
    combine(r, &t->current, lanes, &t->current, count);
  } else {
    memcpy(&t->current, lanes, count * size);
    t->count = count;
  }
}

static char *total_finish(const Reduction *r, Total *t) {
  for (int level = 0; t->stretches >> level; level++)
    if (t->stretches >> level & 1)
      combine(r, &t->levels[level], &t->current, &t->current, t->count);
  t->added = t->stretches = 0;
  return t->current.bytes;
}

static void reduce_across(void *context, size_t task) {
  const Reduction *r = context;
  Total total;
  Register spare;
  View kept = r->kept;
  total.added = total.stretches = total.count = 0;
  int64_t first = (int64_t)task * r->results_by_task;
  for (int64_t end = min64(first + r->results_by_task, r->results); first < end;
       first += r->lanes) {
    int64_t count = min64(r->lanes, end - first);
    for (int64_t term = 0; term < r->terms; term++) {
      kept.data = view_at(&r->kept, layout_offset(&r->reduced.layout, term));
      total_add(r, &total, lanes_load(r->code, &kept, first, count, &spare), count);
    }
    r->code->narrow(kept.dtype, total_finish(r, &total), r->out + first * dtype_size(kept.dtype),
                    count);
  }
}

static void reduce_along(void *context, size_t task) {
  const Reduction *r = context;
  Total total;
  Register spare;
  View terms = r->reduced;
  total.added = total.stretches = total.count = 0;
  int64_t result = (int64_t)task * r->results_by_task, size = lane_size(terms.dtype);
  for (int64_t end = min64(result + r->results_by_task, r->results); result < end; result++) {
    terms.data = view_at(&r->kept, layout_offset(&r->kept.layout, result));
    for (int64_t first = 0; first < r->terms; first += r->lanes) {
      int64_t count = min64(r->lanes, r->terms - first);
      total_add(r, &total, lanes_load(r->code, &terms, first, count, &spare), count);
    }
    char *lanes = total_finish(r, &total);
    for (int64_t left = total.count; left > 1; left -= left / 2)
      combine(r, lanes, lanes + (left - left / 2) * size, lanes, left / 2);
    r->code->narrow(terms.dtype, lanes, r->out + result * dtype_size(terms.dtype), 1);
  }
}

View run_reduce(Run *run, const Node *node, const View *const *in) {
  const Layout *source = &in[0]->layout;
  Layout kept = {0}, reduced = {0};
  for (int i = 0; i < source->rank; i++)
    layout_push(node->attrs.reduce.axes >> i & 1 ? &reduced : &kept, source->dims[i],
                source->strides[i]);
  View out = run_result(run);
  kept = layout_merged(&kept), reduced = layout_merged(&reduced);
  Reduction r = {run->code,
                 (Op)node->attrs.reduce.combine,
                 {in[0]->data, node->dtype, NULL, kept},
                 {in[0]->data, node->dtype, NULL, reduced},
                 out.data,
                 layout_count(&kept),
                 layout_count(&reduced),
                 REGISTER_BYTES / lane_size(node->dtype)};
  bool is_across = r.terms < FEW || (reduced.strides[reduced.rank - 1] != 1 && r.results >= 8);
  r.results_by_task = (int64_t)align_up(ceil_div(READ_BY_TASK, r.terms), is_across ? r.lanes : 1);
  workers_run(ceil_div(r.results, r.results_by_task), is_across ? reduce_across : reduce_along, &r);
  return out;
}
