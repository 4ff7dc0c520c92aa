// MLX computes every result in new memory. So where a result is an argument with some rows
// replaced, as a cache is, MLX gives only those rows, and the host puts them in their places.
#pragma once

#include "runtime/backend.h"

typedef struct WriteBack {
  Region region;  // for MLX: the results, or their new rows; and then the places of those
  int results;
  struct Patch {
    int arg, places;  // -1 for a whole result; else among the arguments and the region's results
    const Node *rows;
  } * patches;
} WriteBack;

WriteBack write_back_plan(Graph *g, const Region *region);
// `computed` are the results of the plan's region.
void write_back(const WriteBack *plan, const Call *call, void *const *computed);

// If `x` is another value with some rows replaced, the OP_SCATTER that does it; else NULL.
Node *replacing_scatter(Node *x);
