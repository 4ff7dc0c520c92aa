// Bringing integers into a range, and failing the run for those that are outside it.
#pragma once

#include "ir/build.h"

// The nearest of 0 to `size` - 1.
Node *clamp_index(Graph *g, Node *index, Sym *size);
// The int64 `index`, reflected at the rim of the outer elements of an axis, or at their centres.
Node *mirror_index(Graph *g, Node *index, Sym *size, bool at_centers);
Node *index_is_inside(Graph *g, Node *index, Sym *size);
Node *lies_between(Graph *g, Node *x, Node *lowest, Node *highest);  // of any type

// These give int64, or fail the run with `what`, a literal. Unlike an index, none may be negative.
Node *check_count(Graph *g, Node *count, Sym *most, const char *what);
Node *check_below(Graph *g, Node *place, Sym *size, const char *what);

// x [batch, length, ..] at `rows` [batch, count] of each entry, which are clamped.
Node *rows_of_entries(Graph *g, Node *x, Node *rows);
// `x` where `condition`, which lacks trailing axes of it, holds; elsewhere zeros.
Node *zero_unless(Graph *g, Node *condition, Node *x);
