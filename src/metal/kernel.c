#include "metal/kernel.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/stop.h"
#include "mlx/native.h"
#include "mlx/write_back.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

enum { LANES = 32, PROBE_BYTES = 256 << 20 };
enum { THREADS, UNSCATTERED };  // a node's settings

static bool fits_int(Graph *g, Sym *size) { return guard_less(g, size, sym_int(g, INT32_MAX)); }

Node *metal_launch(Metal *metal, Graph *g, MetalLaunch launch) {
  for (int i = 0; i < launch.count; i++)
    if (!fits_int(g, ir_size(g, launch.in[i]))) return NULL;
  if (!fits_int(g, shape_product(g, &launch.shape, 0, launch.shape.rank)) ||
      !fits_int(g, sym_times(g, launch.groups, (int64_t)launch.simd_groups * LANES)))
    return NULL;
  size_t length = strlen(launch.variant);
  void **text = map_slot(g->arena, &metal->texts, launch.variant, length);
  if (!*text) *text = arena_copy(g->arena, launch.variant, length + 1);
  double identity =
      (double)(hash_bytes(0, launch.variant, length) >> 11);  // hoisting ignores texts
  return ir_node(g,
                 &(Node){OP_NATIVE, launch.dtype, launch.shape, launch.count, launch.in,
                         .attrs.native = {*text,
                                          MLX_KERNEL,
                                          {(int64_t)launch.simd_groups * LANES, launch.unscattered},
                                          identity,
                                          launch.groups}});
}

const char *metal_type(DType dtype) {
  return dtype == F32 ? "float" : dtype == F16 ? "float16_t" : dtype == BF16 ? "bfloat16_t" : NULL;
}

Node *metal_sizes(Graph *g, Sym **sizes, int count) {
  return ir_host(g, I32, SHAPE(sym_int(g, count)), sizes);
}

Node *metal_numbers(Graph *g, double first, double second) {
  return ir_concat2(g, ir_with_rank(g, ir_float(g, F32, first), 1),
                    ir_with_rank(g, ir_float(g, F32, second), 1), 0);
}

static Node *skip_scatters(Rewriter *r, Node *native) {
  if (native->attrs.native.call != MLX_KERNEL) return NULL;
  Node proto = *native;
  proto.in = arena_copy(r->g->arena, (void *)native->in, native->count * sizeof(Node *));
  proto.attrs.native.settings[UNSCATTERED] = 0;
  for (int i = 0; i < native->count; i++) {
    const Node *scatter = replacing_scatter(native->in[i]);
    if (scatter && native->attrs.native.settings[UNSCATTERED] >> i & 1)
      proto.in[i] = ir_reshape(r->g, scatter->in[0], native->in[i]->shape);
  }
  return ir_node(r->g, &proto);
}

// gather(scatter(x, places, rows), wanted) -> rows where `wanted` is among `places`, else x
static Node *gather_past_scatter(Rewriter *r, Node *gather) {
  Graph *g = r->g;
  Node *scatter = gather->in[0], *wanted = gather->in[1];
  if (replacing_scatter(scatter) != scatter || gather->attrs.gather.axis || wanted->op != OP_ARG ||
      ir_rank(wanted) != 1 || ir_rank(gather) != 2 || !scatter->in[1]->count ||
      scatter->in[1]->dtype != wanted->dtype ||
      guard_less(g, ir_size(g, scatter),
                 sym_mul(g, ir_size(g, wanted), ir_size(g, scatter->in[1]))))
    return NULL;
  Node *is_same = ir_cast(g, ir_binary(g, OP_EQ, ir_unsqueeze(g, wanted, 1), scatter->in[1]), I32);
  Node *sources = ir_flatten(g, ir_argmax(g, is_same, 1, false), 0, 2);
  return ir_select(g, ir_cast(g, ir_reduce(g, OP_MAX, is_same, axis_bit(1)), BOOL),
                   ir_gather(g, scatter->in[2], sources, 0),
                   ir_gather(g, scatter->in[0], wanted, 0));
}

void metal_skip_scatters(Graph *g, Region *region) {
  static const Rule rules[] = {{OP_NATIVE, skip_scatters}, {OP_GATHER, gather_past_scatter}, {0}};
  rewrite(g, region, rules, NULL);
}

// ---- The check at first use

Node *metal_sample(Graph *g, DType dtype, Shape shape, double size) {
  Node *x = ir_iota(g, F32, shape_product(g, &shape, 0, shape.rank));
  x = ir_unary(g, OP_SIN, ir_with(g, OP_ADD, x, g->node_count));
  x = ir_with(g, OP_MUL, ir_unary(g, OP_SIN, ir_with(g, OP_MUL, x, 100)), size);
  return ir_reshape(g, ir_cast(g, x, dtype), shape);
}

Node *metal_distance(Graph *g, Node *a, Node *b) {
  double allowed = a->dtype == BF16 ? 2e-2 : a->dtype == F16 ? 3e-3 : 1e-3;
  Node *apart = ir_unary(g, OP_ABS, ir_widen(g, ir_sub(g, a, b)));
  apart = ir_reduce(g, OP_MAX, ir_flatten(g, apart, 0, ir_rank(a)), axis_bit(0));
  return ir_with(g, OP_DIV, apart, allowed);
}

typedef struct {
  Arena arena;
  Bindings bindings;
  Metal metal;
  const Node *node;
  const char *variant;
  MetalProbe *probe;
} Trial;

static bool keeps(const void *metal, Graph *g, Node *node) {
  (void)g;
  return mlx_keeps(node, ((const Metal *)metal)->device);
}

static Status judge(void *context, void *const *results) {
  (void)context;
  float apart = *(const float *)results[0];
  return apart <= 1 ? OK : fail(STATUS_INTERNAL, "its error is %g times the limit", apart);
}

// Metal shares the host's memory, so the tables that builders have made stay where they are.
static void place_tables(Graph *g, const Region *region) {
  NodeList order = region_order(g, region);
  FOR_EACH (node, order) {
    if (node_region(*node)) place_tables(g, node_region(*node));
    if ((*node)->op != OP_CONST) continue;
    Constant *table = (*node)->attrs.constant.data;
    table->device = (void *)table->host;
  }
}

static void run_trial(void *context) {
  Trial *trial = context;
  Graph *g = arena_copy(&trial->arena, &(Graph){&trial->arena}, sizeof *g);
  Region region = {0};
  VEC_PUSH(g->arena, region.results, trial->probe(&trial->metal, g, trial->node, trial->variant));
  pass_decompose(g, &region, keeps, &trial->metal);
  place_tables(g, &region);
  Options exact = *trial->metal.options;
  exact.precision = PRECISION_EXACT;
  const Tape *tape = tape_create(g, &region);
  arena_check(g->arena, bindings_reset(&trial->bindings, &g->symbols));
  arena_check(g->arena,
              tape_run(&(TapeRun){tape, &trial->bindings, NULL, MLX_BUILD_CPU, trial->metal.device,
                                  &exact, PROBE_BYTES, .deliver = judge}));
}

// It fails only for lack of memory, which says nothing about the kernel.
static Status try_kernel(Trial trial, bool *out_passed) {
  const bool *flag = stop_flag;
  stop_flag = NULL;
  Status status = arena_try(&trial.arena, run_trial, &trial);
  stop_flag = flag;
  bindings_deinit(&trial.bindings);
  arena_deinit(&trial.arena);
  *out_passed = !status;
  if (!status || status->code == STATUS_NO_MEMORY) return status;
  log_message(trial.metal.logger, LOG_WARNING,
              "The Metal kernel \"%s\" fails its check, so slower operations take its place: %s",
              trial.variant, status->message);
  status_free(status);
  return OK;
}

// Only small sizes and flags tell variants apart, so their number is bounded.
typedef struct Verdict {
  struct Verdict *next;
  uint64_t key;
  bool is_trusted;
} Verdict;

bool metal_trusts(Metal *metal, Graph *g, const Node *node, const char *variant,
                  MetalProbe *probe) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static Verdict *verdicts;
  if (metal->device == MLX_AS_METAL && !getenv(EMULATOR_VARIABLE)) return false;
  uint64_t key = hash_bytes(metal->device, variant, strlen(variant));
  for (int i = 0; i < node->count; i++) key = hash_word(key, node->in[i]->dtype);
  pthread_mutex_lock(&lock);
  Verdict *verdict = verdicts;
  while (verdict && verdict->key != key) verdict = verdict->next;
  bool is_trusted = verdict && verdict->is_trusted;
  Trial trial = {.metal = {metal->device, metal->options, metal->logger}, node, variant, probe};
  Status status = verdict ? OK : try_kernel(trial, &is_trusted);
  if (!verdict && !status && (verdict = malloc(sizeof *verdict))) {
    *verdict = (Verdict){verdicts, key, is_trusted};
    verdicts = verdict;
  }
  pthread_mutex_unlock(&lock);
  arena_check(g->arena, status);
  return is_trusted;
}
