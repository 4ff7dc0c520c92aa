// Turns placed nodes into steps and buffers.
#include <limits.h>
#include <stdlib.h>

#include "cuda/scheduler.h"
#include "mlx/tape.h"

bool schedule_keeps(const Target *target, Graph *g, Node *node) {
  if (!target->options->enable_compile) return mlx_keeps(node, target->gpu->index);
  return find_kernel_op(target, g, node);
}

bool schedule_uses_kernels(const Target *target, Graph *g, const Region *region) {
  return target->options->enable_compile || !mlx_can_play(g, region, target->gpu->index);
}

Sym *node_bytes(Graph *g, const Node *node) {
  return sym_times(g, ir_size(g, node), dtype_size(node->dtype));
}

static Buffer *new_buffer(Scheduler *s, Buffer buffer) {
  return arena_copy(s->g->arena, &buffer, sizeof buffer);
}

Buffer *scratch_buffer(Scheduler *s, Sym *bytes) {
  return new_buffer(s, (Buffer){IN_ARENA, .bytes = bytes});
}

// An operation has at most this many results, unless it has a region.
enum { MOST_RESULTS = 8 };

static int most_results(const Node *several) {
  return node_region(several) ? node_region(several)->results.count : MOST_RESULTS;
}

static Buffer **place_of_result(Scheduler *s, const Node *several, int result) {
  Placement *placement = &AT(s->placements, several);
  if (!placement->several) placement->several = NEW(s->g->arena, Buffer *, most_results(several));
  return &placement->several[result];
}

static Buffer **place_of(Scheduler *s, const Node *stored) {
  if (stored->op == OP_PICK)
    return place_of_result(s, stored->in[0], (int)stored->attrs.pick.result);
  return &AT(s->placements, stored).buffer;
}

Buffer *result_buffer(Scheduler *s, Node *several, int result, Sym *bytes) {
  Buffer **buffer = place_of_result(s, several, result);
  return *buffer ? *buffer : (*buffer = scratch_buffer(s, bytes));
}

Buffer *buffer_of(Scheduler *s, Node *stored) {
  Buffer **buffer = place_of(s, stored);
  if (!*buffer && stored->op == OP_CONST) {
    Constant *constant = stored->attrs.constant.data;
    // Builders fold small constants into new ones, which nobody uploads after the passes.
    if (constant->bytes && !constant->device)
      arena_raise(s->g->arena, fail(STATUS_INTERNAL, "a constant is not on the GPU"));
    *buffer = new_buffer(s, (Buffer){IN_CONSTANT, .constant = constant});
  }
  return *buffer ? *buffer : (*buffer = scratch_buffer(s, node_bytes(s->g, stored)));
}

Operand buffer_address(Scheduler *s, Buffer *buffer) { return (Operand){buffer, sym_int(s->g, 0)}; }
Operand number_operand(Sym *value) { return (Operand){NULL, sym_resolve(value)}; }

Operand address_of(Scheduler *s, Node *node) {
  Sym *offset;
  Node *source = dense_source(s->g, node, &offset);
  return (Operand){buffer_of(s, source), offset};
}

Step *add_step(Scheduler *s, const char *name, const Node *node, StepFunction *launch) {
  Step *step = NEW(s->g->arena, Step, 1);
  *step =
      (Step){.name = name, .origin = node->origin ? node->origin : "an input", .launch = launch};
  VEC_PUSH(s->g->arena, s->schedule->steps, step);
  return step;
}

int add_operand(Scheduler *s, Step *step, Operand operand) {
  if (step->operands.count == MAX_OPERANDS)
    ir_refuse(s->g, "a step takes more than %d tensors and sizes", MAX_OPERANDS);
  VEC_PUSH(s->g->arena, step->operands, operand);
  return step->operands.count - 1;
}

// A result is written in place by the step that computes it, unless it has a home already.
static bool bind_result(Scheduler *s, Node *result, Buffer *buffer, bool is_aligned) {
  Sym *offset;
  Node *source = dense_source(s->g, result, &offset);
  if (source->op == OP_CONST || *place_of(s, source) ||
      !sym_same(ir_size(s->g, source), ir_size(s->g, result)))
    return false;
  if (!is_aligned && !sym_exact_div(s->g, node_bytes(s->g, result), sym_int(s->g, 16)))
    return false;
  *place_of(s, source) = buffer;
  return true;
}

// The node starts from a copy of the operand that it overwrites, unless it is that one's last user.
static void prepare_overwriting(Scheduler *s, Node *node, Node *operand) {
  Buffer **own = place_of(s, node);
  bool is_free = is_stored(s, operand) && AT(s->placements, operand).users == 1 &&
                 buffer_of(s, operand)->place == IN_ARENA;
  if (is_free && !*own) {
    *own = buffer_of(s, operand);
  } else {
    add_copy_step(s, operand, buffer_of(s, node));
  }
}

// The steps from `first` on store `root` in `outputs`.
static void end_steps(Scheduler *s, int first, const Node *root, Buffer *const *outputs,
                      int count) {
  for (int n = first; n < s->schedule->steps.count; n++) s->schedule->steps.items[n]->root = root;
  put_on_track(s, first, outputs, count);
}

typedef struct {
  Scheduler *s;
  Node *node;
} Turn;

static void add_steps(void *context) {
  Scheduler *s = ((Turn *)context)->s;
  Node *node = ((Turn *)context)->node;
  Placement *placement = &AT(s->placements, node);
  placement->had_turn = true;
  if (!placement->stored || node->op == OP_ARG || node->op == OP_CONST || node->op == OP_PICK)
    return;
  if (node->dtype && shape_is_empty(&node->shape)) return;
  s->g->origin = node->origin;
  int first = s->schedule->steps.count;
  if (placement->kernel && op_overwrites(node->op) >= 0)
    prepare_overwriting(s, node, node->in[op_overwrites(node->op)]);
  if (is_expression(node) || placement->kernel) {
    add_kernel_steps(s, node);
  } else if (node->op == OP_LOOP) {
    add_loop_step(s, node);
  } else {
    Region *region = NEW(s->g->arena, Region, 1);
    for (int i = 0; i < node->count; i++) VEC_PUSH(s->g->arena, region->args, node->in[i]);
    VEC_PUSH(s->g->arena, region->results, node);
    add_mlx_step(s, region, (Buffer *[]){buffer_of(s, node)});
  }
  end_steps(s, first, node, placement->several ? placement->several : &placement->buffer,
            placement->several ? most_results(node) : 1);
}

static void add_all_steps(Scheduler *s, const Region *region, NodeList order, Buffer **results,
                          int first_unaligned) {
  bool *bound = NEW(s->g->arena, bool, region->results.count);
  for (int i = 0; i < region->results.count; i++)
    bound[i] = bind_result(s, region->results.items[i], results[i], i < first_unaligned);
  FOR_EACH (node, order) {
    Status status = arena_try(s->g->arena, add_steps, &(Turn){s, *node});
    arena_check(s->g->arena, (*node)->origin ? annotate(status, "%s", (*node)->origin) : status);
  }
  for (int i = 0; i < region->results.count; i++) {
    if (bound[i] || shape_is_empty(&region->results.items[i]->shape)) continue;
    int first = s->schedule->steps.count;
    add_copy_step(s, region->results.items[i], results[i]);
    end_steps(s, first, region->results.items[i], &results[i], 1);
  }
}

bool schedule_has_only_kernels(const Schedule *schedule) {
  FOR_EACH (step, schedule->steps)
    if (!(*step)->variants.count) return false;
  return true;
}

typedef struct {
  int depth;
  Node *node;
} Result;

static int compare_depths(const void *left, const void *right) {
  const Result *a = left, *b = right;
  return a->depth != b->depth ? a->depth - b->depth : a->node->id - b->node->id;
}

// Shallow results come first. A layer then appends to its cache before the next layer runs, and its
// keys and values need not be kept until the logits are done.
static NodeList step_order(Graph *g, const Region *region) {
  NodeList order = region_order(g, region);
  NodeCounts depths = NEW_BY_NODE(g, int);
  int count = region->results.count;
  FOR_EACH (node, order)
    for (int i = 0; i < (*node)->count; i++)
      AT(depths, *node) = (int)max64(AT(depths, *node), AT(depths, (*node)->in[i]) + 1);
  Result *results = NEW(g->arena, Result, count);
  for (int i = 0; i < count; i++)
    results[i] = (Result){AT(depths, region->results.items[i]), region->results.items[i]};
  qsort(results, count, sizeof *results, compare_depths);
  Region sorted = {region->args};
  for (int i = 0; i < count; i++) VEC_PUSH(g->arena, sorted.results, results[i].node);
  return region_order(g, &sorted);
}

static void find_lives(Scheduler *s) {
  for (int n = 0; n < s->schedule->steps.count; n++)
    FOR_EACH (operand, s->schedule->steps.items[n]->operands) {
      Buffer *buffer = operand->buffer;
      if (!buffer || buffer->place != IN_ARENA) continue;
      if (!buffer->end_step) {
        buffer->first_step = n;
        VEC_PUSH(s->g->arena, s->in_arena, buffer);
      }
      buffer->end_step = n + 1;
    }
}

Schedule *schedule_create(Graph *g, const Target *target, const Region *region, int first_unaligned,
                          Modules *modules) {
  Scheduler s = {g, target, NEW(g->arena, Schedule, 1), modules, .nested_bytes = sym_int(g, 0)};
  s.is_body = first_unaligned != INT_MAX;
  s.schedule->launches = sym_int(g, 0);
  NodeList order = step_order(g, region);
  place_nodes(&s, region, order);
  for (int i = 0; i < region->args.count; i++)
    AT(s.placements, region->args.items[i]).buffer =
        new_buffer(&s, (Buffer){IN_ARGUMENT, i, .bytes = node_bytes(g, region->args.items[i])});
  Buffer **results = NEW(g->arena, Buffer *, region->results.count);
  for (int i = 0; i < region->results.count; i++)
    results[i] =
        new_buffer(&s, (Buffer){IN_RESULT, i, .bytes = node_bytes(g, region->results.items[i])});
  if (schedule_uses_kernels(target, g, region)) {
    add_all_steps(&s, region, order, results, first_unaligned);
  } else {
    add_mlx_step(&s, region, results);
  }
  find_lives(&s);
  if (!s.is_body) find_stages(&s, region, order, results);
  settle_tracks(&s);
  lay_out_arena(&s);
  s.schedule->launches = sym_plus(g, s.schedule->launches, s.schedule->steps.count);
  return s.schedule;
}

void schedule_print(const Schedule *schedule, int indent, Text *text) {
  const Stages *stages = &schedule->stages;
  if (stages->batch)
    text_add(text, "slices may take the first %d steps and the last %d\n", stages->head_end,
             schedule->steps.count - stages->tail_start);
  FOR_EACH (step, schedule->steps) {
    text_add(text, "%*sstep %s", indent, "", (*step)->name);
    if (schedule->tracks > 1) text_add(text, " on track %d", (*step)->track);
    text_add(text, " for %s\n", (*step)->origin);
  }
}
