// Runs the steps of a schedule in order. A place holds a view, and with it a reference to a block.
#include <string.h>

#include "base/stop.h"
#include "cpu/steps.h"

// The frames of a session may together keep as much as its cache limit.
enum { SHARES_OF_CACHE = 8 };

int64_t run_eval(const Run *run, const Sym *sym) { return sym_eval(sym, run->bindings); }

Layout run_shape(const Run *run, const Node *node) {
  int64_t dims[MAX_RANK];
  shape_eval(&node->shape, run->bindings, dims);
  return layout_dense(ir_rank(node), dims);
}

static void require(Run *run, Status status) {
  const char *origin = run->step ? run->step->node->origin : NULL;
  if (status) arena_raise(&run->arena, origin ? annotate(status, "%s", origin) : status);
}

View run_temporary(Run *run, DType dtype, const Layout *shape) {
  size_t bytes = dtype_size(dtype);
  for (int i = 0; i < shape->rank; i++)
    if (__builtin_mul_overflow(bytes, shape->dims[i], &bytes) || bytes > INT64_MAX)
      require(run, out_of_memory());
  Block *block = NULL;
  require(run, pool_take(run->pool, run->options, bytes, &block));
  VEC_PUSH(&run->arena, run->temporaries, block);
  return (View){block->data, dtype, block, layout_dense(shape->rank, shape->dims)};
}

// Where a result of the step is wanted, or NULL.
static char *destination_of(const Run *run, int result) {
  int wanted = run->step->wanted[result];
  return run->results && wanted ? run->results[wanted - 1].data : NULL;
}

View run_one_result(Run *run, int result, DType dtype, const Layout *shape) {
  char *data = destination_of(run, result);
  return data ? (View){data, dtype, NULL, layout_dense(shape->rank, shape->dims)}
              : run_temporary(run, dtype, shape);
}

View run_result(Run *run) {
  Layout shape = run_shape(run, run->step->node);
  return run_one_result(run, 0, run->step->node->dtype, &shape);
}

bool run_may_overwrite(const Run *run, const View *const *in, int operand) {
  const View *view = in[operand];
  const char *destination = destination_of(run, 0);
  if (!view->block || view->block->references > 1 || !layout_is_dense(&view->layout) ||
      (destination && destination != view->data))
    return false;
  for (int i = 0; i < run->step->operands.count; i++)
    if (i != operand && in[i] == view) return false;
  FOR_EACH (place, run->step->finished)
    if (*place == run->step->in[operand]) return true;
  return false;
}

View run_dense(Run *run, const View *view) {
  if (layout_is_dense(&view->layout))
    return (View){view->data, view->dtype, view->block,
                  layout_dense(view->layout.rank, view->layout.dims)};
  View dense = run_temporary(run, view->dtype, &view->layout);
  view_copy(&dense, view);
  return dense;
}

static Status deliver(void *context, void *const *results) {
  const View *out = context;
  memcpy(out->data, results[0], dtype_bytes(out->dtype, layout_count(&out->layout)));
  return OK;
}

View run_on_mlx(Run *run, const Node *node, const View *const *in) {
  void *args[MAX_RANK];  // more than any node that comes here has operands
  for (int i = 0; i < node->count; i++) args[i] = run_dense(run, in[i]).data;
  View out = run_result(run);
  if (run->options->memory_limit_bytes < INT64_MAX) pool_trim(run->pool, 0);
  arena_check(&run->arena, tape_run(&(TapeRun){run->step->tape, run->bindings, args, MLX_BUILD_CPU,
                                               MLX_CPU, run->options, host_room(run->options),
                                               .deliver = deliver, .context = &out}));
  return out;
}

// Room to run one schedule, any number of times.
typedef struct Deck {
  const Schedule *schedule;
  View *places;
  const View **operands;
  const Memory *results;  // where they are wanted, or NULL
  struct Deck **bodies;   // by step, once there is a loop
} Deck;

static Deck *deck_create(Run *run, const Schedule *schedule) {
  Deck deck = {schedule, NEW(&run->arena, View, schedule->places),
               NEW(&run->arena, const View *, schedule->most_operands)};
  return arena_copy(&run->arena, &deck, sizeof deck);
}

static void clear(View *place) {
  block_release(place->block);
  place->block = NULL;
}

static void set(View *place, View view) {
  block_retain(view.block);
  clear(place);
  *place = view;
}

static void write_result(const Deck *deck, int result, void *destination) {
  const View *value = &deck->places[deck->schedule->results[result]];
  View to = {destination, value->dtype,
             .layout = layout_dense(value->layout.rank, value->layout.dims)};
  if (value->data != to.data) view_copy(&to, value);
}

static void play(Run *run, Deck *deck);

static void play_loop(Run *run, const Step *step, Deck *outer, Deck *deck) {
  const Schedule *body = step->body;
  int carried = (int)step->node->attrs.loop.carried;
  int64_t trips = run_eval(run, step->node->attrs.loop.trips);
  for (int i = 0; i < carried; i++) set(&outer->places[step->out[i]], *outer->operands[i]);
  for (int i = carried; i < step->results; i++) {
    const Node *row = body->region->results.items[i];
    Layout shape = run_shape(run, row);
    View stack = run_temporary(run, row->dtype, &(Layout){2, {trips, layout_count(&shape)}});
    set(&outer->places[step->out[i]], stack);  // an OP_PICK gives it its shape
  }
  for (int64_t trip = 0; trip < trips; trip++) {
    require(run, stop_check());
    View index = run_temporary(run, I64, &(Layout){0});
    memcpy(index.data, &trip, sizeof trip);
    deck->places[body->args[0]] = index;
    run->temporaries.count--;  // the place has taken its reference
    for (int i = 0; i < step->operands.count; i++)
      set(&deck->places[body->args[1 + i]],
          i < carried ? outer->places[step->out[i]] : *outer->operands[i]);
    for (int i = 0; i < carried; i++) clear(&outer->places[step->out[i]]);
    play(run, deck);
    for (int i = 0; i < step->results; i++) {
      View *value = &outer->places[step->out[i]];
      if (i < carried) {
        set(value, deck->places[body->results[i]]);
      } else {
        write_result(deck, i, view_at(value, trip * value->layout.strides[0]));
      }
    }
    for (int i = 0; i < body->places; i++) clear(&deck->places[i]);
  }
}

static void play(Run *run, Deck *deck) {
  const Schedule *schedule = deck->schedule;
  int held = run->temporaries.count;
  for (int n = 0; n < schedule->steps.count; n++) {
    const Step *step = run->step = &schedule->steps.items[n];
    for (int i = 0; i < step->operands.count; i++) deck->operands[i] = &deck->places[step->in[i]];
    run->results = deck->results;
    if (step->body) {
      if (!deck->bodies) deck->bodies = NEW(&run->arena, Deck *, schedule->steps.count);
      if (!deck->bodies[n]) deck->bodies[n] = deck_create(run, step->body);
      play_loop(run, step, deck, deck->bodies[n]);
    } else if (step->several) {
      View results[MOST_RESULTS] = {0};
      step->several(run, step->node, deck->operands, results);
      for (int i = 0; i < step->results; i++) set(&deck->places[step->out[i]], results[i]);
    } else {
      View *place = &deck->places[*step->out];
      *place = step->function(run, step->node, deck->operands);
      block_retain(place->block);
    }
    while (run->temporaries.count > held)
      block_release(run->temporaries.items[--run->temporaries.count]);
    FOR_EACH (place, step->finished) clear(&deck->places[*place]);
  }
}

typedef struct {
  Run run;
  const Schedule *schedule;
  const Call *call;
} Job;

static void play_all(void *context) {
  Job *job = context;
  Run *run = &job->run;
  const Schedule *schedule = job->schedule;
  const Region *region = schedule->region;
  Deck *deck = deck_create(run, schedule);
  deck->results = job->call->results;
  for (int i = 0; i < region->args.count; i++)
    deck->places[schedule->args[i]] = (View){job->call->args[i].data, region->args.items[i]->dtype,
                                             NULL, run_shape(run, region->args.items[i])};
  for (int i = 0; i < region->results.count; i++) {
    int arg = schedule->overwritten[i];
    if (arg >= 0 && job->call->args[arg].data == deck->results[i].data)  // so it may be written
      deck->places[schedule->args[arg]].block =
          arena_copy(&run->arena, &(Block){.references = 1}, sizeof(Block));
  }
  play(run, deck);
  for (int i = 0; i < region->results.count; i++) write_result(deck, i, deck->results[i].data);
}

Status cpu_run(const Schedule *schedule, const VectorCode *code, Pool *pool, const Options *options,
               const Call *call) {
  Job job = {
      {.code = code, .pool = pool, .options = options, .bindings = call->bindings}, schedule, call};
  Status status = arena_try(&job.run.arena, play_all, &job);
  arena_deinit(&job.run.arena);
  pool_reclaim(pool);
  // Under a limit, idle blocks would take the room of other frames.
  bool keeps = !status && options->memory_limit_bytes == INT64_MAX;
  pool_trim(pool, keeps ? (size_t)options->cache_limit_bytes / SHARES_OF_CACHE : 0);
  return status;
}
