// OP_LOOP as a step: the body is a schedule of its own, launched once for each trip.
#include <stdlib.h>

#include "base/stop.h"
#include "cuda/launch.h"
#include "cuda/scheduler.h"

// The step's words: the trips, the table of indices, the node's operands, and two for each result.
// Those two are its address, and a spare buffer if it is carried or else the bytes of one row.
enum { WORD_TRIPS, WORD_INDICES, WORD_OPERANDS };

typedef struct {
  const Schedule *body;
  int operands, carried, results;
} Loop;

void add_loop_step(Scheduler *s, Node *node) {
  Graph *g = s->g;
  const Region *body = node->attrs.loop.body;
  Sym *trips = node->attrs.loop.trips;
  Loop *loop = NEW(g->arena, Loop, 1);
  *loop = (Loop){.operands = node->count,
                 .carried = (int)node->attrs.loop.carried,
                 .results = body->results.count};
  loop->body = schedule_create(g, s->target, body, loop->carried, s->modules);
  s->nested_bytes = sym_max(g, s->nested_bytes, loop->body->bytes);
  s->schedule->launches =
      sym_add(g, s->schedule->launches, sym_mul(g, trips, loop->body->launches));

  // Each index has 16 bytes, the alignment of an argument.
  Node *indices = ir_broadcast(g, ir_iota_along(g, I64, trips, 0, 2), SHAPE(trips, sym_int(g, 2)));
  Buffer *table = scratch_buffer(s, node_bytes(g, indices));
  add_copy_step(s, indices, table);

  Step *step = add_step(s, "loop", node, launch_loop_step);
  step->data = loop;
  add_operand(s, step, number_operand(trips));
  add_operand(s, step, buffer_address(s, table));
  for (int i = 0; i < node->count; i++) add_operand(s, step, address_of(s, node->in[i]));
  for (int i = 0; i < loop->results; i++) {
    Sym *bytes = node_bytes(g, body->results.items[i]);
    bool is_carried = i < loop->carried;
    add_operand(s, step,
                buffer_address(
                    s, result_buffer(s, node, i, is_carried ? bytes : sym_mul(g, bytes, trips))));
    add_operand(s, step,
                is_carried ? buffer_address(s, scratch_buffer(s, bytes)) : number_operand(bytes));
  }
}

// Carried values alternate between two buffers, so that the last trip writes the result.
static Status launch_trips(Launch *launch, const Loop *loop, const uint64_t *words, void **args,
                           void **results) {
  const uint64_t *places = words + WORD_OPERANDS + loop->operands;
  for (int i = 0; i < loop->operands; i++) args[1 + i] = device_pointer(words[WORD_OPERANDS + i]);
  for (uint64_t trip = 0, trips = words[WORD_TRIPS]; trip < trips; trip++) {
    TRY(stop_check());
    args[0] = device_pointer(words[WORD_INDICES] + 2 * sizeof(int64_t) * trip);
    for (size_t i = 0; i < (size_t)loop->results; i++)
      results[i] =
          device_pointer(i < (size_t)loop->carried ? places[2 * i + (trips - 1 - trip) % 2]
                                                   : places[2 * i] + trip * places[2 * i + 1]);
    TRY(launch_schedule(launch, loop->body));
    for (int i = 0; i < loop->carried; i++) args[1 + i] = results[i];
  }
  return OK;
}

Status launch_loop_step(Launch *launch, const Step *step, uint64_t *words) {
  const Loop *loop = step->data;
  void **addresses = (void **)calloc(1 + loop->operands + loop->results, sizeof(void *));
  if (!addresses) return out_of_memory();
  void *const *args = launch->args, *const *results = launch->results;
  launch->args = addresses;
  launch->results = addresses + 1 + loop->operands;
  Status status = launch_trips(launch, loop, words, addresses, addresses + 1 + loop->operands);
  launch->args = args;
  launch->results = results;
  free((void *)addresses);
  return status;
}
