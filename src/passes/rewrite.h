// The driver of all rewriting. A rule reads a node and returns its replacement, or NULL.
#pragma once

#include "ir/fused.h"

typedef struct Rewriter {
  Graph *g;
  void *context;  // the pass's own
  NodeCounts uses;
} Rewriter;

#define ANY_OP OP_COUNT

typedef struct Rule {
  Op root;  // or ANY_OP
  Node *(*apply)(Rewriter *r, Node *node);
} Rule;

// Applies `rules`, which end with a zeroed one, until none matches; also inside nested regions.
void rewrite(Graph *g, Region *region, const Rule *rules, void *context);

// Whether one node at most takes `node`, so that fusing it into that user computes nothing twice.
bool used_once(const Rewriter *r, const Node *node);
int use_count(const Rewriter *r, const Node *node);

// For a node of `op` with two operands of which one is a constant number: the other operand.
// That of OP_SUB, OP_DIV and OP_POW must come first.
Node *match_with_number(Node *node, Op op, double *out_number);

// `node` without casts between float types around it.
Node *without_float_casts(Node *node);
