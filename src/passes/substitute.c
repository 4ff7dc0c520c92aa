#include "passes/substitute.h"

// Depth first, without recursion: models can be chains of any length.
void substitute(Graph *g, Region *region, NodeMap replacements) {
  NodeMap done = NEW_BY_NODE(g, Node *);
  NodeList stack = {0}, operands = {0};
  FOR_EACH (result, region->results) {
    VEC_PUSH(g->arena, stack, *result);
    while (stack.count) {
      Node *old = stack.items[stack.count - 1];
      Node *node = AT(replacements, old) ? AT(replacements, old) : old;
      int height = stack.count;
      operands.count = 0;
      for (int i = 0; !AT(done, old) && i < node->count; i++) {
        if (!AT(done, node->in[i])) VEC_PUSH(g->arena, stack, node->in[i]);
        VEC_PUSH(g->arena, operands, AT(done, node->in[i]));
      }
      if (stack.count > height) continue;
      if (!AT(done, old)) AT(done, old) = node->count ? ir_rebuild(g, node, operands.items) : node;
      stack.count--;
    }
    *result = AT(done, *result);
  }
}
