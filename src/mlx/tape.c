// Each value on a tape has a place, which is emptied after its last use. What the places hold is
// therefore all that an evaluation must compute and keep, whenever one comes.
#include "mlx/tape.h"

#include <string.h>

#include "base/stop.h"
#include "ir/by_node.h"
#include "mlx/player.h"
#include "runtime/last_uses.h"

enum {
  CALLS_PER_EVALUATION = 1024,  // in a loop; it bounds MLX's lazy graph
  ROWS_PER_BLOCK = 256,         // rows are joined as a loop goes, as each array has an overhead
};

typedef struct {
  const Node *node;
  int *operands;  // places
  const Tape *body;
  int first_result;  // of a loop: its results have the places from here
  ValueList finished;
} Entry;

struct Tape {
  const Region *region;
  int count, distinct_args, places;
  Entry *entries;  // each has the place of its own number
  int *args, *results;
  int most_operands;
};

static int *places_of(Graph *g, NodeCounts places, Node *const *nodes, int count) {
  int *found = NEW(g->arena, int, count);
  for (int i = 0; i < count; i++) found[i] = AT(places, nodes[i]);
  return found;
}

static void note_last_uses(Graph *g, Tape *tape) {
  LastUses uses =
      last_uses_begin(g->arena, tape->places, tape->results, tape->region->results.count);
  for (int n = tape->count - 1; n >= tape->distinct_args; n--) {
    Entry *entry = &tape->entries[n];
    int made = entry->body ? entry->body->region->results.count : 0;
    for (int i = 0; i < made; i++) last_uses_note(uses, entry->first_result + i, &entry->finished);
    for (int i = 0; i < entry->node->count; i++)
      last_uses_note(uses, entry->operands[i], &entry->finished);
  }
}

const Tape *tape_create(Graph *g, const Region *region) {
  NodeList order = region_order(g, region);
  Tape *tape = NEW(g->arena, Tape, 1);
  NodeCounts places = NEW_BY_NODE(g, int);
  *tape = (Tape){region, order.count, .places = order.count,
                 .entries = NEW(g->arena, Entry, order.count)};
  for (int n = 0; n < order.count; n++) AT(places, order.items[n]) = n;
  tape->args = places_of(g, places, region->args.items, region->args.count);
  tape->results = places_of(g, places, region->results.items, region->results.count);
  for (int i = 0; i < region->args.count; i++)
    tape->distinct_args = (int)max64(tape->distinct_args, tape->args[i] + 1);
  for (int n = tape->distinct_args; n < order.count; n++) {
    const Node *node = order.items[n];
    const Region *body = node_region(node);
    int *operands = places_of(g, places, node->in, node->count);
    if (node->op == OP_PICK)
      *operands = tape->entries[*operands].first_result + (int)node->attrs.pick.result;
    tape->entries[n] = (Entry){node, operands, body ? tape_create(g, body) : NULL, tape->places};
    tape->places += body ? body->results.count : 0;
    tape->most_operands = (int)max64(tape->most_operands, node->count);
  }
  note_last_uses(g, tape);
  return tape;
}

void tape_describe(const Tape *tape, Text *text) {
  for (int n = tape->distinct_args; n < tape->count; n++) {
    const Node *node = tape->entries[n].node;
    const OpInfo *info = &op_info[node->op];
    if (info->class == CLASS_LEAF || info->class == CLASS_VIEW || node->op == OP_PICK) continue;
    const char *name = node->op != OP_NATIVE                    ? info->name
                       : node->attrs.native.call == MLX_PROGRAM ? "map"
                                                                : node->attrs.native.name;
    text_add(text, "mlx %.*s\n", (int)strcspn(name, " "), name);
    if (tape->entries[n].body) tape_describe(tape->entries[n].body, text);
  }
}

// One stacked result of a loop that is under way.
typedef struct {
  MlxArrays *rows, *blocks;
} Stack;

// Room to play one tape, any number of times.
typedef struct Deck {
  const Tape *tape;
  MlxArray **values, **operands;
  struct Deck **bodies;
  Stack *stacks;  // by result
} Deck;

static Deck *deck_create(Player *p, const Tape *tape) {
  Deck deck = {tape, player_list(p, tape->places, true)->items,
               NEW(&p->arena, MlxArray *, tape->most_operands), NEW(&p->arena, Deck *, tape->count),
               NEW(&p->arena, Stack, tape->region->results.count)};
  return arena_copy(&p->arena, &deck, sizeof deck);
}

static void deck_clear(Player *p, Deck *deck) {
  for (int i = 0; i < deck->tape->places; i++) player_release(p, &deck->values[i]);
  player_clear(p, p->temporary);
}

// A view would keep all of its source alive.
static MlxArray *dense_result(Player *p, const Deck *deck, int result) {
  return player_call(
      p, (MlxCall){MLX_CONTIGUOUS, .count = 1, .in = &deck->values[deck->tape->results[result]]});
}

static void close_block(Player *p, Stack *stack) {
  MlxArray *block =
      player_call(p, (MlxCall){MLX_STACK, .count = stack->rows->count, .in = stack->rows->items});
  player_clear(p, stack->rows);
  player_set(p, player_own(p, stack->blocks), block);
}

static void add_row(Player *p, Stack *stack, MlxArray *row) {
  if (!stack->rows) *stack = (Stack){player_list(p, 0, true), player_list(p, 0, false)};
  if (stack->rows->count == ROWS_PER_BLOCK) {
    close_block(p, stack);
    player_evaluate(p);  // while the block is a temporary
  }
  player_set(p, player_own(p, stack->rows), row);
}

static void finish_stack(Player *p, Stack *stack, MlxArray **place) {
  close_block(p, stack);
  MlxArrays *blocks = stack->blocks;
  player_set(p, place,
             player_call(p, (MlxCall){OP_CONCAT, .count = blocks->count, .in = blocks->items}));
  player_clear(p, blocks);
}

static void play(Player *p, Deck *deck);

static void play_loop(Player *p, const Node *loop, Deck *body, MlxArray *const *operands,
                      MlxArray **results) {
  const Tape *tape = body->tape;
  int carried = (int)loop->attrs.loop.carried, count = tape->region->results.count;
  int64_t trips = sym_eval(loop->attrs.loop.trips, p->run->bindings);
  for (int i = 0; i < carried; i++) player_set(p, &results[i], operands[i]);
  for (int64_t trip = 0; trip < trips; trip++) {
    arena_check(&p->arena, stop_check());
    player_set(p, &body->values[tape->args[0]], player_number(p, I64, trip));
    for (int i = 0; i < loop->count; i++)
      player_set(p, &body->values[tape->args[1 + i]], i < carried ? results[i] : operands[i]);
    for (int i = 0; i < carried; i++) player_release(p, &results[i]);
    play(p, body);
    for (int i = 0; i < carried; i++) player_set(p, &results[i], body->values[tape->results[i]]);
    for (int i = carried; i < count; i++) add_row(p, &body->stacks[i], dense_result(p, body, i));
    deck_clear(p, body);
    if (p->pending_calls >= CALLS_PER_EVALUATION) player_evaluate(p);
  }
  p->origin = loop->origin;
  for (int i = carried; i < count; i++) finish_stack(p, &body->stacks[i], &results[i]);
}

// The arguments are in their places.
static void play(Player *p, Deck *deck) {
  const Tape *tape = deck->tape;
  for (int n = tape->distinct_args; n < tape->count; n++) {
    const Entry *entry = &tape->entries[n];
    const Node *node = entry->node;
    for (int i = 0; i < node->count; i++) deck->operands[i] = deck->values[entry->operands[i]];
    if (node->origin) p->origin = node->origin;
    if (entry->body) {
      if (!deck->bodies[n]) deck->bodies[n] = deck_create(p, entry->body);
      play_loop(p, node, deck->bodies[n], deck->operands, &deck->values[entry->first_result]);
    } else {
      player_set(p, &deck->values[n], translate(p, node, deck->operands));
    }
    player_clear(p, p->temporary);
    FOR_EACH (place, entry->finished) player_release(p, &deck->values[*place]);
  }
}

static void play_all(void *context) {
  Player *p = context;
  const TapeRun *run = p->run;
  const Region *region = run->tape->region;
  player_init(p);
  Deck *deck = deck_create(p, run->tape);
  for (int i = 0; i < region->args.count; i++)
    player_set(p, &deck->values[run->tape->args[i]],
               player_tensor(p, region->args.items[i], run->args[i], false));
  play(p, deck);
  MlxArrays *results = player_list(p, region->results.count, true);
  for (int i = 0; i < results->count; i++)
    player_set(p, &results->items[i], dense_result(p, deck, i));
  deck_clear(p, deck);
  player_evaluate(p);
  void **data = NEW(&p->arena, void *, results->count);
  for (int i = 0; i < results->count; i++) data[i] = p->mlx->data(results->items[i]);
  arena_check(&p->arena, run->deliver(run->context, data));
}

static Status play_job(const MlxBridge *mlx, void *context) {
  Player player = {.mlx = mlx, .run = context};
  Status status = arena_try(&player.arena, play_all, &player);
  player_deinit(&player);
  return status;
}

Status tape_run(const TapeRun *run) {
  return mlx_run(run->build, run->options, play_job, (void *)run);
}
