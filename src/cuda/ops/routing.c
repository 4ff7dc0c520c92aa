// Choosing experts, and sorting rows by them.
//
// Floor of each: one launch and one trip to L2. The sort is one block, for 2 us per 4096 keys.
#include "cuda/kernel.h"
#include "ir/experts.h"

enum { TOP_WARPS = 4, COUNTERS = 11 << 10 };

static bool is_few(Graph *g, Sym *experts) {
  return !guard_less(g, sym_int(g, MOST_EXPERTS), experts) && guard_value(g, experts);
}

static bool accepts_top(const Target *target, Graph *g, Node *node) {
  (void)target;
  return is_few(g, ir_dim(g, node->in[0], 1));
}

static void build_top(Kernel *k) {
  Graph *g = k->g;
  Node *scores = k->node->in[0];
  Sym *rows = ir_dim(g, scores, 0);
  kernel_size(k, "ROWS", rows);
  kernel_define(k, "WIDTH", "%d", (int)ir_dim(g, scores, 1)->value);
  kernel_define(k, "COUNT", "%d", (int)ir_dim(g, k->node, 1)->value);
  kernel_reader(k, "read_score", scores, scores->shape, 1);
  kernel_output(k, "OUTPUT");
  kernel_variant(k, (Variant){.name = "top",
                              .grid = {sym_ceil_div(g, rows, sym_int(g, TOP_WARPS))},
                              .threads = 32 * TOP_WARPS});
}

static bool accepts_group(const Target *target, Graph *g, Node *node) {
  (void)target;
  return is_few(g, node->attrs.group.groups);
}

static void build_group(Kernel *k) {
  static const char *const names[GROUP_RESULTS] = {"SORTED", "SOURCES", "PLACES", "BOUNDS"};
  Graph *g = k->g;
  Node *keys = k->node->in[0];
  int groups = (int)k->node->attrs.group.groups->value, warps = (int)min64(32, COUNTERS / groups);
  kernel_size(k, "SIZE", ir_size(g, keys));
  kernel_define(k, "GROUPS", "%d", groups);
  kernel_define(k, "WARPS", "%d", warps);
  kernel_input(k, "KEYS", keys);
  for (int i = 0; i < GROUP_RESULTS; i++) {
    Sym *count = i == GROUP_BOUNDS ? sym_int(g, groups + 1) : ir_size(g, keys);
    kernel_buffer(k, names[i], I32, result_buffer(k->s, k->node, i, sym_times(g, count, 4)));
  }
  kernel_variant(k, (Variant){.name = "group", .threads = 32 * warps});
}

const KernelOp routing_kernels[] = {
    {OP_TOP, accepts_top, build_top},
    {OP_GROUP, accepts_group, build_group, .in_memory = 1},
    {0},
};
