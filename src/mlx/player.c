#include "mlx/player.h"

#include <sys/mman.h>

#include "ir/build.h"

enum {
  MOST_PENDING_BYTES = 256 << 20,  // beside so much work, one more evaluation costs nothing
  LEAST_PROBED_BYTES = 1 << 20,
};

static void require(Player *p, const char *message) { arena_check(&p->arena, mlx_status(message)); }

// ---- Handles

void player_init(Player *p) {
  p->can = mlx_capabilities(p->run->device);
  p->temporary = player_list(p, 0, true);
  p->verdicts = player_list(p, 0, true);
  p->held = player_list(p, 0, false);
  p->foreign_bytes = p->mlx->memory().active;
}

void player_deinit(Player *p) {
  FOR_EACH (owner, p->owners) player_clear(p, owner->arrays);
  arena_deinit(&p->arena);
}

MlxArrays *player_list(Player *p, int count, bool is_lazy) {
  MlxArrays *list = NEW(&p->arena, MlxArrays, 1);
  *list = (MlxArrays){NEW(&p->arena, MlxArray *, count), count, count};
  VEC_PUSH(&p->arena, p->owners, {list, is_lazy});
  return list;
}

MlxArray **player_own(Player *p, MlxArrays *list) {
  VEC_PUSH(&p->arena, *list, NULL);
  return &list->items[list->count - 1];
}

void player_release(Player *p, MlxArray **place) {
  p->mlx->release(*place);
  *place = NULL;
}

void player_set(Player *p, MlxArray **place, MlxArray *array) {
  MlxArray *alias;
  require(p, p->mlx->alias(array, &alias));
  player_release(p, place);
  *place = alias;
}

void player_clear(Player *p, MlxArrays *list) {
  while (list->count) player_release(p, &list->items[--list->count]);
}

// ---- Evaluation and its memory

static void raise_failed_check(Player *p) {
  for (size_t i = 0; i < (size_t)p->checks.count; i++) {
    int64_t failed, value;
    require(p, p->mlx->read_int64(p->verdicts->items[2 * i], &failed));
    if (!failed) continue;
    require(p, p->mlx->read_int64(p->verdicts->items[2 * i + 1], &value));
    const Attrs *attrs = &p->checks.items[i]->attrs;
    Status failure =
        check_failure(attrs->check.what, value, sym_eval(attrs->check.limit, p->run->bindings));
    arena_raise(&p->arena, annotate(failure, "%s", attrs->check.origin));
  }
}

static _Noreturn void out_of_room(Player *p, size_t bytes, const char *why) {
  arena_raise(&p->arena, fail(STATUS_NO_MEMORY, "%s: %zu bytes are needed, %s",
                              p->origin ? p->origin : "a node", bytes, why));
}

// The system may grant less than there is room for, as under `ulimit -v`.
static void probe_allocator(Player *p) {
  if (!player_is_on_cpu(p) || p->pending_bytes < LEAST_PROBED_BYTES) return;
  void *pages =
      mmap(NULL, p->pending_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) out_of_room(p, p->pending_bytes, "which the system refuses");
  munmap(pages, p->pending_bytes);
}

static void measure_kept(Player *p) {
  size_t active = p->mlx->memory().active;
  p->kept_bytes = active > p->foreign_bytes ? active - p->foreign_bytes : 0;
}

static void evaluate_except(Player *p, const MlxArray *newest) {
  p->batch.count = 0;
  FOR_EACH (owner, p->owners)
    FOR_EACH (array, *owner->arrays) {
      if (!owner->is_lazy) break;
      if (*array && *array != newest) VEC_PUSH(&p->arena, p->batch, *array);
    }
  probe_allocator(p);
  require(p, p->mlx->evaluate(p->batch.items, p->batch.count,
                              p->run->options->precision != PRECISION_EXACT));
  raise_failed_check(p);
  player_clear(p, p->verdicts);
  p->checks.count = p->pending_calls = 0;
  p->pending_bytes = 0;
  measure_kept(p);
}

void player_evaluate(Player *p) { evaluate_except(p, NULL); }

static bool fits(const Player *p, size_t bytes) {
  return p->kept_bytes + p->pending_bytes + bytes <= p->run->room;
}

static void count_bytes(Player *p, size_t bytes, const MlxArray *newest) {
  bool is_due =
      !p->can->whole_segments && p->pending_bytes && p->pending_bytes + bytes > MOST_PENDING_BYTES;
  if (is_due || !fits(p, bytes)) evaluate_except(p, newest);
  if (!fits(p, bytes)) {  // MLX frees on other threads, a little later
    require(p, p->mlx->synchronize(p->run->device));
    measure_kept(p);
  }
  if (!fits(p, bytes))
    out_of_room(p, p->kept_bytes + p->pending_bytes + bytes,
                arena_format(&p->arena, "and there is room for %zu", p->run->room));
  p->pending_bytes += bytes;
}

// The most that MLX allocates for the call.
static size_t call_bytes(Player *p, const MlxCall *call, MlxArray *result) {
  size_t bytes = p->mlx->describe(result).bytes;
  int copied = 0;  // operands, which it may need dense
  switch (call->op) {
    case OP_BROADCAST:
    case OP_TRANSPOSE:
    case OP_SLICE:
      return bytes > p->run->room ? bytes : 0;  // a view takes nothing, but that one is no use
    case OP_WINDOWS: bytes = bytes > p->run->room ? bytes : 0, copied = 1; break;
    case OP_REDUCE: bytes *= 4; break;  // narrow integers are summed in 32 bits
    case OP_IOTA:
    case OP_ARGMAX:
    case OP_ARGSORT: bytes *= 2; break;  // in 32 bits first
    case OP_CUMULATE: bytes *= dtype_size(call->dtype) < 4 ? 9 : 2; break;
    case OP_MATMUL:
    case OP_CONV: copied = 2; break;
    case MLX_KERNEL: copied = call->count; break;
    default: break;
  }
  for (int i = 0; i < copied; i++) bytes += p->mlx->describe(call->in[i]).bytes;
  return bytes;
}

// ---- Calls

static int device_for(Player *p, const MlxCall *call) {
  bool is_double = call->dtype == F64;
  for (int i = 0; p->can->float64 != FLOAT64_NATIVE && i < call->count; i++)
    is_double |= p->mlx->describe(call->in[i]).dtype == F64;
  return is_double && p->can->float64 == FLOAT64_ON_CPU_STREAM ? MLX_CPU : p->run->device;
}

MlxArray *player_call(Player *p, MlxCall call) {
  call.device = device_for(p, &call);
  MlxArray **place = player_own(p, p->temporary);
  Status status = mlx_status(p->mlx->apply(&call, place));
  arena_check(&p->arena, p->origin ? annotate(status, "%s", p->origin) : status);
  count_bytes(p, call_bytes(p, &call, *place) + p->workspace_bytes, *place);
  p->workspace_bytes = 0;
  p->pending_calls++;
  return *place;
}

MlxArray *player_number(Player *p, DType dtype, Scalar value) {
  uint64_t bits = scalar_encode(value, dtype);
  MlxArray **place = player_own(p, p->temporary);
  require(p, p->mlx->literal(&bits, dtype, &(MlxInts){0}, place));
  return *place;
}

MlxArray *player_tensor(Player *p, const Node *node, void *data, bool copies) {
  MlxInts shape = player_shape(p, node);
  MlxArray **place = player_own(p, p->held);
  require(p, copies ? p->mlx->literal(data, node->dtype, &shape, place)
                    : p->mlx->wrap(data, node->dtype, &shape, place));
  return *place;
}

MlxInts player_shape(Player *p, const Node *node) {
  MlxInts shape = {.count = ir_rank(node)};
  shape_eval(&node->shape, p->run->bindings, shape.items);
  return shape;
}
