#include "ir/by_node.h"

enum { FIRST_CAPACITY = 4 };

NodeTable *node_table(Graph *g, size_t entry_bytes) {
  NodeTable table = {g->arena, entry_bytes, NEW(g->arena, struct NodePage, FIRST_CAPACITY), 0,
                     FIRST_CAPACITY};
  return arena_copy(g->arena, &table, sizeof table);
}

// Page numbers come in long runs, which a multiple of the golden ratio spreads evenly.
static struct NodePage *probe(const NodeTable *table, int number) {
  for (uint64_t at = (uint64_t)(number * 0x9E3779B9U) * table->capacity >> 32;; at++) {
    struct NodePage *page = &table->pages[at & (table->capacity - 1)];
    if (!page->entries || page->number == number) return page;
  }
}

static void grow(NodeTable *table) {
  const NodeTable old = *table;
  table->pages = NEW(table->arena, struct NodePage, 2 * old.capacity);
  table->capacity *= 2;
  for (int i = 0; i < old.capacity; i++)
    if (old.pages[i].entries) *probe(table, old.pages[i].number) = old.pages[i];
}

void *node_entry(NodeTable *table, const Node *node) {
  int number = node->id / NODES_PER_PAGE;
  struct NodePage *page = probe(table, number);
  if (!page->entries) {
    if (2 * ++table->count > table->capacity) grow(table);
    page = probe(table, number);
    *page =
        (struct NodePage){number, arena_alloc(table->arena, NODES_PER_PAGE, table->entry_bytes)};
  }
  return page->entries + node->id % NODES_PER_PAGE * table->entry_bytes;
}

NodeCounts count_uses(Graph *g, const Region *region, NodeList order) {
  NodeCounts uses = NEW_BY_NODE(g, int);
  FOR_EACH (node, order)
    for (int i = 0; i < (*node)->count; i++) AT(uses, (*node)->in[i])++;
  FOR_EACH (result, region->results) AT(uses, *result)++;
  return uses;
}
