// Attention to a cache whose filled length is known only on the device.
#pragma once

#include "ir/fused.h"

// Another way to heads that were normalised and then rotated, which needs no kernel for the norm:
// `scaled`, of float32, divided by the root of the mean square of each head of `raw`.
typedef struct LateNorm {
  Node *scaled, *raw;
  double epsilon;
} LateNorm;

// Query i of an entry stands at position first + i. It sees the keys below the entry's length that
// its window and `causal` allow, and gives zeros if there are none. Other rows may hold anything.
// With a table, a query at or past the length is padding, and may give anything.
typedef struct CachedAttention {
  Node *query;  // [batch, queries, heads, size]
  // They hold the queries' own tokens already: [batch, key heads, rows, size], or with a table
  // [blocks, rows of a block, key heads, size].
  Node *keys, *values;
  Node *first, *lengths;  // int64 [batch], from 0; no length is above `longest`
  Node *table;            // NULL, or int64 [batch, width]: each entry's blocks, all in range
  Node *sinks;            // NULL, or [heads]: a score that joins the softmax but has no value
  // NULL, or [batch, queries, key heads, size]: a promise that each cache is an OP_SCATTER of just
  // these rows to the queries' positions, so that one kernel may append and attend.
  Node *new_keys, *new_values;
  LateNorm norms[2];  // of the query and the new keys, or zeroed
  Sym *longest;
  double scale, softcap;  // a softcap of 0 is none
  int64_t window;         // how many positions a query sees, up to its own; 0 for all
  bool causal;
} CachedAttention;

// The node's operands. One that is absent repeats `first`.
enum {
  CACHED_QUERY,
  CACHED_KEYS,
  CACHED_VALUES,
  CACHED_FIRST,
  CACHED_LENGTHS,
  CACHED_TABLE,
  CACHED_SINKS,
  CACHED_NEW_KEYS,
  CACHED_NEW_VALUES,
  CACHED_NORMS,
  CACHED_OPERANDS = CACHED_NORMS + 4
};

// Gives [batch, queries, heads, value size].
Node *ir_cached_attention(Graph *g, CachedAttention attention);
CachedAttention cached_attention_of_node(const Node *node);

Node *decompose_cached_attention(Graph *g, Node *node);
