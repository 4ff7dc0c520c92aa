#include "mlx/write_back.h"

#include <string.h>

#include "ir/build.h"

Node *replacing_scatter(Node *x) {
  if (x->op == OP_RESHAPE) x = x->in[0];
  return x->op == OP_SCATTER && x->attrs.scatter.combine == SCATTER_REPLACE ? x : NULL;
}

static int argument_number(const Region *region, const Node *x) {
  if (x->op == OP_RESHAPE) x = x->in[0];
  for (int i = 0; i < region->args.count; i++)
    if (region->args.items[i] == x) return i;
  return -1;
}

WriteBack write_back_plan(Graph *g, const Region *region) {
  int count = region->results.count;
  WriteBack plan = {{region->args}, count, NEW(g->arena, struct Patch, count)};
  FOR_EACH (result, region->results) VEC_PUSH(g->arena, plan.region.results, *result);
  for (int i = 0; i < count; i++) {
    const Node *scatter = replacing_scatter(region->results.items[i]);
    int arg =
        scatter && scatter->in[1]->dtype == I64 ? argument_number(region, scatter->in[0]) : -1;
    plan.patches[i].arg = arg;
    if (arg < 0) continue;
    plan.patches[i] = (struct Patch){arg, plan.region.results.count, scatter->in[2]};
    plan.region.results.items[i] = scatter->in[2];
    VEC_PUSH(g->arena, plan.region.results, scatter->in[1]);
  }
  return plan;
}

void write_back(const WriteBack *plan, const Call *call, void *const *computed) {
  for (int i = 0; i < plan->results; i++) {
    int arg = plan->patches[i].arg;
    const void *from = arg < 0 ? computed[i] : call->args[arg].data;
    if (from != call->results[i].data) memcpy(call->results[i].data, from, call->results[i].bytes);
  }
  for (int i = 0; i < plan->results; i++) {
    const struct Patch *patch = &plan->patches[i];
    if (patch->arg < 0) continue;
    int64_t dims[MAX_RANK], elements = shape_eval(&patch->rows->shape, call->bindings, dims);
    size_t bytes = dtype_bytes(patch->rows->dtype, elements / dims[0]);
    const int64_t *places = computed[patch->places];
    for (int64_t row = 0; row < dims[0]; row++)
      memcpy((char *)call->results[i].data + places[row] * bytes,
             (const char *)computed[i] + row * bytes, bytes);
  }
}
