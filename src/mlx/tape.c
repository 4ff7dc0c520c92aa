#include "mlx/tape.h"

#include "ir/build.h"
#include "mlx/player.h"

// A loop evaluates after about this many operations, which bounds MLX's lazy graph.
enum { OPERATIONS_PER_EVALUATION = 512 };

typedef struct {
  const Node *node;
  int *operands;  // places on the tape
  const Tape *body;
} Entry;

struct Tape {
  const Region *region;
  int count, distinct_args;
  Entry *entries;
  int *args, *results;
  int most_operands;
};

static int *places_of(Graph *g, const Map *places, Node *const *nodes, int count) {
  int *found = NEW(g->arena, int, count);
  for (int i = 0; i < count; i++) found[i] = *(int *)map_get(places, &nodes[i]->id, sizeof(int));
  return found;
}

const Tape *tape_create(Graph *g, const Region *region) {
  NodeList order = region_order(g, region);
  Tape *tape = NEW(g->arena, Tape, 1);
  Map places = {0};
  *tape =
      (Tape){.region = region, .count = order.count, .entries = NEW(g->arena, Entry, order.count)};
  for (int n = 0; n < order.count; n++)
    *map_slot(g->arena, &places, &order.items[n]->id, sizeof(int)) =
        arena_copy(g->arena, &n, sizeof n);
  tape->args = places_of(g, &places, region->args.items, region->args.count);
  tape->results = places_of(g, &places, region->results.items, region->results.count);
  for (int i = 0; i < region->args.count; i++)
    tape->distinct_args = (int)max64(tape->distinct_args, tape->args[i] + 1);
  for (int n = tape->distinct_args; n < order.count; n++) {
    const Node *node = order.items[n];
    const Region *body = node_region(node);
    tape->entries[n] = (Entry){node, places_of(g, &places, node->in, node->count),
                               body ? tape_create(g, body) : NULL};
    tape->most_operands = (int)max64(tape->most_operands, node->count);
  }
  return tape;
}

MlxArray **player_own(Player *p, MlxArrays *owner) {
  VEC_PUSH(&p->arena, *owner, NULL);
  return &owner->items[owner->count - 1];
}

static MlxArray *call_into(Player *p, MlxArrays *owner, MlxCall *call) {
  call->device = p->run->device;
  MlxArray **array = player_own(p, owner);
  arena_check(&p->arena, mlx_status(p->mlx->apply(call, array)));
  return *array;
}

MlxArray *player_call(Player *p, MlxCall call) { return call_into(p, &p->temporary, &call); }

MlxArray *player_alias(Player *p, MlxArrays *owner, MlxArray *array) {
  return call_into(p, owner, &(MlxCall){MLX_ALIAS, .count = 1, .in = &array});
}

MlxArray *player_number(Player *p, DType dtype, Scalar value) {
  uint64_t bits = scalar_encode(value, dtype);
  MlxArray **array = player_own(p, &p->temporary);
  arena_check(&p->arena, mlx_status(p->mlx->literal(&bits, dtype, &(MlxInts){0}, array)));
  return *array;
}

MlxInts player_shape(Player *p, const Node *node) {
  MlxInts shape = {.count = ir_rank(node)};
  shape_eval(&node->shape, p->run->bindings, shape.items);
  return shape;
}

static void release_from(Player *p, MlxArrays *arrays, int first) {
  while (arrays->count > first) p->mlx->release(arrays->items[--arrays->count]);
}

// Releases the temporaries from `first` on, but for `kept`, whose handles change.
static void keep_only(Player *p, int first, MlxArray **kept, int count) {
  int end = p->temporary.count;
  for (int i = 0; i < count; i++) kept[i] = player_alias(p, &p->temporary, kept[i]);
  for (int i = first; i < end; i++) p->mlx->release(p->temporary.items[i]);
  for (int i = 0; i < count; i++) p->temporary.items[first + i] = kept[i];
  p->temporary.count = first + count;
}

// Evaluates `arrays` with the checks so far, and raises the first of those that failed.
static void evaluate(Player *p, MlxArray *const *arrays, int count) {
  MlxArrays all = {0};
  for (int i = 0; i < count; i++) VEC_PUSH(&p->arena, all, arrays[i]);
  FOR_EACH (check, p->checks) {
    VEC_PUSH(&p->arena, all, check->failed);
    VEC_PUSH(&p->arena, all, check->value);
  }
  arena_check(&p->arena, mlx_status(p->mlx->evaluate(
                             all.items, all.count, p->run->options->precision != PRECISION_EXACT)));
  FOR_EACH (check, p->checks) {
    int64_t failed, value;
    arena_check(&p->arena, mlx_status(p->mlx->read_int64(check->failed, &failed)));
    if (!failed) continue;
    arena_check(&p->arena, mlx_status(p->mlx->read_int64(check->value, &value)));
    const Attrs *attrs = &check->node->attrs;
    Status failure =
        check_failure(attrs->check.what, value, sym_eval(attrs->check.limit, p->run->bindings));
    arena_raise(&p->arena, annotate(failure, "%s", attrs->check.origin));
  }
  p->checks.count = 0;
}

// Room to play one tape, any number of times.
typedef struct Deck {
  const Tape *tape;
  void **values;  // an array, or a list of them for a node with several results
  MlxArray **operands;
  struct Deck **bodies;
} Deck;

static Deck *deck_create(Player *p, const Tape *tape) {
  Deck deck = {tape, NEW(&p->arena, void *, tape->count),
               NEW(&p->arena, MlxArray *, tape->most_operands),
               NEW(&p->arena, Deck *, tape->count)};
  return arena_copy(&p->arena, &deck, sizeof deck);
}

static void play(Player *p, Deck *deck, MlxArray *const *args, MlxArray **out_results);

static MlxArray **play_loop(Player *p, const Node *loop, Deck *body, MlxArray *const *operands) {
  int carried = (int)loop->attrs.loop.carried, results = body->tape->region->results.count,
      stacked = results - carried;
  int64_t trips = sym_eval(loop->attrs.loop.trips, p->run->bindings);
  int64_t period = 1 + OPERATIONS_PER_EVALUATION / body->tape->count;
  MlxArray **args = NEW(&p->arena, MlxArray *, 1 + loop->count),
           **values = NEW(&p->arena, MlxArray *, results);
  MlxArray **rows = NEW(&p->arena, MlxArray *, stacked * trips);
  for (int i = 0; i < loop->count; i++) args[1 + i] = operands[i];
  for (int64_t trip = 0, first = p->temporary.count; trip < trips; trip++) {
    args[0] = player_number(p, I64, trip);
    play(p, body, args, values);
    for (int i = 0; i < stacked; i++)
      rows[i * trips + trip] = player_alias(p, &p->held, values[carried + i]);
    keep_only(p, (int)first, values, results);
    for (int i = 0; i < carried; i++) args[1 + i] = values[i];
    if ((trip + 1) % period == 0) evaluate(p, values, results);
  }
  for (int i = 0; i < stacked; i++)
    values[carried + i] =
        player_call(p, (MlxCall){MLX_STACK, .count = (int)trips, .in = rows + i * trips});
  return values;
}

// MLX's CPU allocator crashes where it should fail.
static void require_room(Player *p, const Node *node) {
  size_t bytes = dtype_bytes(node->dtype, shape_eval(&node->shape, p->run->bindings, NULL));
  if (bytes > p->run->room)
    arena_raise(&p->arena,
                fail(STATUS_NO_MEMORY, "%s: a tensor needs %zu bytes, and there is room for %zu",
                     node->origin ? node->origin : "a node", bytes, p->run->room));
}

static void play(Player *p, Deck *deck, MlxArray *const *args, MlxArray **out_results) {
  const Tape *tape = deck->tape;
  for (int i = 0; i < tape->region->args.count; i++) deck->values[tape->args[i]] = args[i];
  for (int n = tape->distinct_args; n < tape->count; n++) {
    const Entry *entry = &tape->entries[n];
    const Node *node = entry->node;
    for (int i = 0; i < node->count; i++) deck->operands[i] = deck->values[entry->operands[i]];
    require_room(p, node);
    if (entry->body && !deck->bodies[n]) deck->bodies[n] = deck_create(p, entry->body);
    if (node->op == OP_LOOP) {
      deck->values[n] = (void *)play_loop(p, node, deck->bodies[n], deck->operands);
    } else if (node->op == OP_PICK) {
      deck->values[n] = ((MlxArray **)deck->values[entry->operands[0]])[node->attrs.pick.result];
    } else {
      deck->values[n] = translate(p, node, deck->operands);
    }
  }
  for (int i = 0; i < tape->region->results.count; i++)
    out_results[i] = deck->values[tape->results[i]];
}

static void play_all(void *context) {
  Player *p = context;
  const TapeRun *run = p->run;
  const Region *region = run->tape->region;
  int count = region->results.count;
  MlxArray **args = NEW(&p->arena, MlxArray *, region->args.count),
           **results = NEW(&p->arena, MlxArray *, count);
  for (int i = 0; i < region->args.count; i++) {
    MlxInts shape = player_shape(p, region->args.items[i]);
    MlxArray **array = player_own(p, &p->held);
    arena_check(&p->arena, mlx_status(p->mlx->wrap(run->args[i], region->args.items[i]->dtype,
                                                   &shape, array)));
    args[i] = *array;
  }
  play(p, deck_create(p, run->tape), args, results);
  for (int i = 0; i < count; i++)
    results[i] = player_call(p, (MlxCall){MLX_CONTIGUOUS, .count = 1, .in = &results[i]});
  keep_only(p, 0, results, count);
  if (run->graph) {
    arena_check(&p->arena,
                mlx_status(p->mlx->record(results, count, run->device,
                                          run->options->precision != PRECISION_EXACT, run->graph)));
  } else {
    evaluate(p, results, count);
  }
  void **data = NEW(&p->arena, void *, count);
  for (int i = 0; i < count; i++) data[i] = p->mlx->data(results[i]);
  arena_check(&p->arena, run->deliver(run->context, data));
}

static Status play_job(const MlxBridge *mlx, void *context) {
  Player player = {.mlx = mlx, .run = context};
  Status status = arena_try(&player.arena, play_all, &player);
  release_from(&player, &player.temporary, 0);
  release_from(&player, &player.held, 0);
  arena_deinit(&player.arena);
  return status;
}

Status tape_run(const TapeRun *run) {
  // The other half of the limit is for plans and for our own pools.
  return mlx_run(run->build, (size_t)run->options->cache_limit_bytes / 2, play_job, (void *)run);
}
