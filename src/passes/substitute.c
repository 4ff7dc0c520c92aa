#include "passes/substitute.h"

// Depth first, without recursion: models can be chains of any length.
void substitute(Graph *g, Region *region, Node *const *replacements, int count) {
  Node **done = NEW(g->arena, Node *, g->node_count);
  NodeList stack = {0}, operands = {0};
  FOR_EACH (result, region->results) {
    VEC_PUSH(g->arena, stack, *result);
    while (stack.count) {
      Node *old = stack.items[stack.count - 1];
      Node *node = old->id < count && replacements[old->id] ? replacements[old->id] : old;
      int height = stack.count;
      operands.count = 0;
      for (int i = 0; !done[old->id] && i < node->count; i++) {
        if (!done[node->in[i]->id]) VEC_PUSH(g->arena, stack, node->in[i]);
        VEC_PUSH(g->arena, operands, done[node->in[i]->id]);
      }
      if (stack.count > height) continue;
      if (!done[old->id]) done[old->id] = node->count ? ir_rebuild(g, node, operands.items) : node;
      stack.count--;
    }
    *result = done[(*result)->id];
  }
}
