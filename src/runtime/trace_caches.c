// Puts windows in place of the caches of an attention node while it is lowered. See caches.h.
#include <string.h>

#include "ir/fold.h"
#include "runtime/host_values.h"
#include "runtime/tracer.h"

// The inputs of GroupQueryAttention, and those in which PagedAttention differs.
enum { QUERY, KEY, PAST_KEY = 3, PAST_VALUE, LAST_POSITIONS, TOTAL, BIAS = 10, QUERY_LENGTHS = 16 };
enum { BOUNDS = 5, PAST_LENGTHS, BLOCK_TABLE, SLOTS = 10 };
enum { PRESENT_KEY = 1, SCORES = 3 };

// Up to this many new tokens are a step of decoding. The new rows of so many caches fit one kernel.
enum { MOST_DECODED_TOKENS = 16, MOST_CARRIED = 48 };

static bool is_operator(const OnnxNode *node, const char *op) {
  return !strcmp(node->op, op) && !strcmp(node->domain, MICROSOFT);
}

static bool slides(const OnnxNode *node) {
  const OnnxAttr *attribute = onnx_attr(node, "sliding_window_cache");
  return attribute && attribute->ints[0];
}

static bool has_rank(Lowering *l, int index, int rank) {
  return has_input(l, index) && ir_rank(input(l, index)) == rank &&
         !shape_is_empty(&input(l, index)->shape);
}

// The back ends that stage host memory are those that replay.
static bool replays(const Tracer *t) { return t->context->backend->methods->stages_host_memory; }

static bool is_replayed(const Tracer *t, const CacheGroup *group) {
  Graph *g = t->g;
  return replays(t) && guard_less(g, group->tokens, group->total) &&
         !guard_less(g, sym_int(g, MOST_DECODED_TOKENS), group->tokens);
}

// Ends the segment, so that the next one finds the lengths on the host, for all layers at once.
static _Noreturn void fetch_lengths(Tracer *t) {
  for (int i = LAST_POSITIONS; i <= TOTAL; i++) {
    const OnnxValue *value = t->lowering.node->inputs.items[i];
    if (value && !value->is_constant) set_slot(t, value->id, t->lowering.inputs[i])->to_host = true;
  }
  arena_raise(t->g->arena, fail(STATUS_STOP, "the lengths are needed from the device"));
}

static bool describe_dense(Tracer *t, CacheGroup *group) {
  Graph *g = t->g;
  Lowering *l = &t->lowering;
  Node *total = move_to_host(g, input(l, TOTAL));
  if (has_input(l, QUERY_LENGTHS) || !has_rank(l, QUERY, 3) ||
      (has_input(l, KEY) && !has_rank(l, KEY, 3)) || !total || shape_count_now(&total->shape) != 1)
    return false;
  Sym *const *dim = input(l, PAST_KEY)->shape.dim;
  group->entries = dim[0], group->lanes = dim[1], group->capacity = dim[2], group->width = dim[3];
  if (slides(l->node)) group->capacity = sym_int(g, MAX_DIMENSION);  // it never fills up
  group->tokens = ir_dim(g, input(l, QUERY), 1);
  group->total = sym_apply(g, OP_CAST, total->dtype, I64, *host_elements(g, total), NULL, NULL);
  Node *positions = group->last_positions = input(l, LAST_POSITIONS);
  if (guard_less(g, group->capacity, group->total) || guard_less(g, group->total, group->tokens) ||
      !guard_equal(g, ir_size(g, positions), group->entries))
    return false;
  if (claim_host_value(t->plan, t->slots, positions)) return true;
  if (!l->node->inputs.items[LAST_POSITIONS]->is_constant && dtype_is_signed(positions->dtype) &&
      is_replayed(t, group))
    fetch_lengths(t);
  return false;
}

static bool describe_paged(Tracer *t, CacheGroup *group) {
  Graph *g = t->g;
  Lowering *l = &t->lowering;
  if (has_input(l, SLOTS) || !has_rank(l, QUERY, 2) || !has_rank(l, BLOCK_TABLE, 2)) return false;
  Sym *const *dim = input(l, PAST_KEY)->shape.dim;
  group->entries = dim[0], group->lanes = sym_int(g, 1);
  group->capacity = group->window_rows = dim[1], group->width = sym_mul(g, dim[2], dim[3]);
  group->tokens = ir_dim(g, input(l, QUERY), 0);
  group->bounds = input(l, BOUNDS);
  group->past_lengths = input(l, PAST_LENGTHS);
  group->block_table = input(l, BLOCK_TABLE);
  Sym *sequences = ir_dim(g, group->block_table, 0);
  return guard_equal(g, ir_size(g, group->bounds), sym_plus(g, sequences, 1)) &&
         guard_equal(g, ir_size(g, group->past_lengths), sequences) &&
         claim_host_value(t->plan, t->slots, group->bounds) &&
         claim_host_value(t->plan, t->slots, group->past_lengths) &&
         claim_host_value(t->plan, t->slots, group->block_table);
}

static int supply(Tracer *t, DType dtype, Shape shape) {
  VEC_PUSH(t->g->arena, t->plan->supplied, ir_arg(t->g, dtype, shape));
  return t->plan->supplied.count - 1;
}

static bool same_group(const CacheGroup *a, const CacheGroup *b) {
  return a->dtype == b->dtype && a->last_positions == b->last_positions && a->bounds == b->bounds &&
         a->past_lengths == b->past_lengths && a->block_table == b->block_table &&
         sym_same(a->entries, b->entries) && sym_same(a->lanes, b->lanes) &&
         sym_same(a->capacity, b->capacity) && sym_same(a->width, b->width) &&
         sym_same(a->tokens, b->tokens) && (!a->total || sym_same(a->total, b->total));
}

static CacheGroup *join_group(Tracer *t, CacheGroup group) {
  Graph *g = t->g;
  FOR_EACH (known, t->plan->cache_groups)
    if (same_group(known, &group)) return known;
  Sym *rows = group.tokens;
  if (group.total) {
    int64_t window_rows = cache_window_rows(group.total->value, group.capacity->value);
    group.window_rows = sym_variable(g, window_rows, 1, MAX_DIMENSION);
    group.positions = supply(t, I64, group.last_positions->shape);
    rows = sym_mul(g, sym_mul(g, group.entries, group.lanes), rows);
  }
  group.places = supply(t, I64, SHAPE(rows));
  VEC_PUSH(g->arena, t->plan->cache_groups, group);
  return &t->plan->cache_groups.items[t->plan->cache_groups.count - 1];
}

static bool is_model_output(const Tracer *t, const OnnxValue *value) {
  FOR_EACH (each, t->context->code.model->graph.outputs)
    if (*each == value) return true;
  return false;
}

static bool needs_window(Tracer *t, int cache) {
  Lowering *l = &t->lowering;
  const PlanTensor *past = traced_input(t, input(l, PAST_KEY + cache));
  const Backend *backend = t->context->backend;
  return (!backend->updates_host_memory || backend->options.kv_cache == KV_CACHE_MIRROR) &&
         !slides(l->node) && past && !input_tensor(t, past)->memory.on_device &&
         is_model_output(t, onnx_value(&l->node->outputs, PRESENT_KEY + cache));
}

static void open_window(Tracer *t, CacheGroup *group, int cache) {
  Graph *g = t->g;
  Value *value = &t->lowering.inputs[PAST_KEY + cache];
  PlanTensor *past = traced_input(t, value->items[0]);
  past->on_host = true;
  Shape shape = past->arg->shape;
  if (group->total) shape.dim[2] = group->window_rows;
  int window = supply(t, group->dtype, shape);
  VEC_PUSH(g->arena, group->caches, {(int)(past - t->plan->tensors.items), window, .result = -1});
  *value = tensor_value(g, t->plan->supplied.items[window]);
}

static Node *as_rows(Graph *g, const CacheGroup *group, Node *cache, Sym *rows) {
  Sym *lanes = sym_mul(g, group->entries, group->lanes);
  return ir_reshape(g, cache, SHAPE(sym_mul(g, lanes, rows), group->width));
}

// The node's output becomes the whole new cache, for any node that reads it.
static void close_window(Tracer *t, const CacheGroup *group, Cache *cache, Value *output) {
  Graph *g = t->g;
  Node *past = t->plan->tensors.items[cache->tensor].arg;
  Node *places = t->plan->supplied.items[group->places], *rows = ir_sym(g, I64, group->window_rows);
  cache->updated = output->items[0];
  cache->added = ir_gather(g, as_rows(g, group, cache->updated, group->window_rows), places, 0);
  places = ir_add(g, ir_mul(g, ir_div(g, places, rows), ir_sym(g, I64, group->capacity)),
                  ir_binary(g, OP_REM, places, rows));
  Node *whole = as_rows(g, group, past, group->capacity);
  cache->present =
      ir_reshape(g, ir_scatter(g, SCATTER_REPLACE, whole, places, cache->added), past->shape);
  *output = tensor_value(g, cache->present);
}

static void steady_lengths(Tracer *t, const CacheGroup *group) {
  Graph *g = t->g;
  Lowering *l = &t->lowering;
  l->inputs[LAST_POSITIONS] = tensor_value(g, t->plan->supplied.items[group->positions]);
  if (!has_input(l, BIAS) && !has_output(l, SCORES) && is_replayed(t, group))
    l->inputs[TOTAL] = tensor_value(g, ir_sym(g, I32, group->window_rows));
}

// The number of the node's caches, if they are alike; or 0.
static int count_caches(Lowering *l) {
  if (!has_rank(l, PAST_KEY, 4)) return 0;
  if (!has_input(l, PAST_VALUE)) return 1;
  const Node *keys = input(l, PAST_KEY), *values = input(l, PAST_VALUE);
  return keys->dtype == values->dtype && shape_guard_equal(l->g, &keys->shape, &values->shape) ? 2
                                                                                               : 0;
}

void lower_with_caches(Tracer *t, const OnnxOp *op) {
  Lowering *l = &t->lowering;
  bool is_dense = is_operator(l->node, "GroupQueryAttention");
  if ((!is_dense && !is_operator(l->node, "PagedAttention")) || t->regions || l->restored_count ||
      t->plan->timed_node) {
    op->lower(l);
    return;
  }
  l->claimed = true;
  if (is_dense && shape_count_now(&input(l, TOTAL)->shape) == 1 &&
      !move_to_host(t->g, input(l, TOTAL)))
    fetch_lengths(t);
  int count = count_caches(l), windows = 0;
  for (int i = 0; i < count; i++) windows += needs_window(t, i);
  CacheGroup found = {l->node, count ? input(l, PAST_KEY)->dtype : DTYPE_NONE}, *group = NULL;
  if (count && (windows == count || (is_dense && replays(t))) &&
      (is_dense ? describe_dense : describe_paged)(t, &found))
    group = join_group(t, found);
  if (!group || windows < count) windows = 0;
  if (group && is_dense) steady_lengths(t, group);
  for (int i = 0; i < windows; i++) open_window(t, group, i);
  l->claimed = false;
  op->lower(l);
  for (int i = 0; i < windows; i++)
    close_window(t, group, &group->caches.items[group->caches.count - windows + i],
                 &l->outputs[PRESENT_KEY + i]);
}

bool take_cache_output(Tracer *t, const Node *node) {
  FOR_EACH (group, t->plan->cache_groups)
    FOR_EACH (cache, group->caches) {
      if (cache->present != node || cache->result >= 0) continue;
      cache->result = t->plan->results.count;
      return true;
    }
  return false;
}

static void carry_rows(Tracer *t, Cache **caches, int count) {
  Node *parts[MOST_CARRIED];
  for (int i = 0; i < count; i++) parts[i] = caches[i]->added;
  Node *rows = ir_concat(t->g, parts, count, 0);
  int carrier =
      add_result(t, (PlanResult){rows, rows->dtype, rows->shape, .to_host = true, .output = -1});
  for (int i = 0; i < count; i++) caches[i]->carrier = carrier, caches[i]->part = i;
}

void add_cache_results(Tracer *t) {
  FOR_EACH (group, t->plan->cache_groups) {
    Cache *waiting[MOST_CARRIED];
    int count = 0;
    FOR_EACH (cache, group->caches) {
      if (cache->result < 0) continue;
      Node *window = cache->updated;
      add_result(t, (PlanResult){window, window->dtype, window->shape, .output = -1,
                                 .window = &cache->window});
      waiting[count++] = cache;
      if (count == MOST_CARRIED) carry_rows(t, waiting, count), count = 0;
    }
    if (count) carry_rows(t, waiting, count);
  }
}
