// Something for each node, zeroed at first. A table costs only for the nodes that are asked for,
// as a graph may hold thousands of small regions. Its entries never move.
#pragma once

#include "ir/graph.h"

enum { NODES_PER_PAGE = 16 };

typedef struct NodeTable {
  Arena *arena;
  size_t entry_bytes;
  struct NodePage {
    int number;
    char *entries;  // NULL for a vacant place
  } * pages;
  int count, capacity;
} NodeTable;

#define BY_NODE(Type) \
  union {             \
    NodeTable *table; \
    Type *typed;      \
  }
#define NEW_BY_NODE(g, Type) \
  { node_table(g, sizeof(Type)) }
#define AT(by_node, node) (*(__typeof__((by_node).typed))node_entry((by_node).table, node))

typedef BY_NODE(Node *) NodeMap;
typedef BY_NODE(bool) NodeSet;
typedef BY_NODE(int) NodeCounts;

NodeTable *node_table(Graph *g, size_t entry_bytes);
void *node_entry(NodeTable *table, const Node *node) __attribute__((returns_nonnull));

// How often each node is an operand in `order`, or a result of the region.
NodeCounts count_uses(Graph *g, const Region *region, NodeList order);
