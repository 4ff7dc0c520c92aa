// Reads a tree of products, views and at most one sum as an Einstein summation, so that a pattern
// need not know how an exporter has spelled it. Axes are named by letters; those of size 1 have
// none.
#pragma once

#include "ir/build.h"

// `names` are in the order of the node's elements. One of its axes may merge several.
typedef struct Factor {
  Node *node;
  const char *names;
} Factor;

enum { MOST_FACTORS = 12, MOST_NAMES = 26 };

typedef struct Factors {
  int count;
  Factor items[MOST_FACTORS];
} Factors;

typedef struct Naming {
  Graph *g;
  NodeSet is_special;  // it holds all users of a special node
  int count;
  Sym *sizes[MOST_NAMES];
  const char *parts[MOST_NAMES];  // the two names into which one has been split, or NULL
} Naming;

typedef struct Summation {
  const char *names;  // of the result
  char summed;        // or 0
  Factor special;     // there is one at most; sums without it are not taken apart
  Factors others;
} Summation;

Factor factor_named(Naming *n, Node *node);  // with new names
// An operand of an elementwise node, or one without a node if the names do not fit its axes.
Factor factor_operand(Naming *n, Factor x, int operand);
Node *without_precision_casts(Node *node);  // between float32 and half precision
bool summation_of(Naming *n, Factor x, Summation *out);
// Replaces each name of `from` by the one at its place in `to`.
void summation_rename(Naming *n, Summation *s, const char *from, const char *to);

Sym *name_size(const Naming *n, char name);  // 1 for a '.'
// `x` is a leading axis and then `names`. Gives that axis, and one for each letter of `order`,
// which has all of `names`.
Node *in_named_order(const Naming *n, Node *x, const char *names, const char *order);
