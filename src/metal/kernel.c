#include "metal/kernel.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/kernel_files.h"
#include "base/library.h"
#include "passes/passes.h"

// Under Metal's table on a CPU, it names a library that runs the kernels; see tests/metal.py.
#define EMULATOR_VARIABLE "ONNXRUNTIME_EP_MLX_TEST_METAL_EMULATOR"

enum { GROUP_THREADS = 128, PROBE_BYTES = 256 << 20 };
static const float most_disagreement = 1e-3F;

static bool fits_int(Graph *g, Sym *size) { return guard_less(g, size, sym_int(g, INT32_MAX)); }

Node *metal_launch(Metal *metal, Graph *g, MetalLaunch launch) {
  for (int i = 0; i < launch.count; i++)
    if (!fits_int(g, ir_size(g, launch.in[i]))) return NULL;
  if (!fits_int(g, shape_product(g, &launch.shape, 0, launch.shape.rank)) ||
      !fits_int(g, sym_times(g, launch.groups, GROUP_THREADS)))
    return NULL;
  size_t length = strlen(launch.variant);
  void **text = map_slot(g->arena, &metal->texts, launch.variant, length);
  if (!*text) *text = arena_copy(g->arena, launch.variant, length + 1);
  int64_t identity = (int64_t)hash_bytes(0, launch.variant, length);  // hoisting ignores texts
  return ir_node(g,
                 &(Node){OP_NATIVE, F32, launch.shape, launch.count, launch.in,
                         .attrs.native = {*text, MLX_KERNEL, {identity}, .groups = launch.groups}});
}

// ---- Playing

static const char *source_of(Arena *arena, const char *name) {
  const char *file = arena_format(arena, "%s.metal", name);
  int i = 0;
  while (strcmp(kernel_file_names[i], file) != 0) i++;
  return kernel_file_texts[i];
}

static void bind_emulator(Player *p, MlxKernel *kernel) {
  void *library;
  const char *path = getenv(EMULATOR_VARIABLE);
  arena_check(&p->arena, library_open(path ? path : EMULATOR_VARIABLE, &library));
  arena_check(&p->arena, library_bind(library, (const char *[]){"emulate_metal"}, 1,
                                      (void *)&kernel->emulate));
}

MlxArray *metal_translate(Player *p, const Node *native, MlxArray *const *in) {
  Arena *arena = &p->arena;
  char *rest = arena_format(arena, "%s", native->attrs.native.name), *name = strsep(&rest, " ");
  const char **inputs = NEW(arena, const char *, native->count);
  for (int i = 0; i < native->count; i++) inputs[i] = strsep(&rest, " ");
  Text header = {arena}, title = {arena};
  text_add(&header, "#include <metal_simdgroup_matrix>\n#define UNROLL _Pragma(\"unroll\")\n");
  while (rest) {
    const char *macro = strsep(&rest, "=");
    text_add(&header, "#define %s %s\n", macro, strsep(&rest, " "));
  }
  // MLX keeps one source for each name.
  text_add(&title, "%s_%llx", name, (unsigned long long)native->attrs.native.settings[0]);
  MlxKernel kernel = {title.chars,
                      header.chars,
                      source_of(arena, name),
                      inputs,
                      (int)sym_eval(native->attrs.native.groups, p->run->bindings),
                      GROUP_THREADS};
  if (p->run->device == MLX_AS_METAL) bind_emulator(p, &kernel);
  return player_call(p, (MlxCall){MLX_KERNEL, .count = native->count, .in = in,
                                  .shape = player_shape(p, native), .kernel = &kernel});
}

// ---- The check at first use

Node *metal_sample(Graph *g, DType dtype, Shape shape, double size) {
  Node *x = ir_iota(g, F32, shape_product(g, &shape, 0, shape.rank));
  x = ir_unary(g, OP_SIN, ir_with(g, OP_ADD, x, g->node_count));
  x = ir_with(g, OP_MUL, ir_unary(g, OP_SIN, ir_with(g, OP_MUL, x, 100)), size);
  return ir_reshape(g, ir_cast(g, x, dtype), shape);
}

Node *metal_distance(Graph *g, Node *a, Node *b) {
  Node *apart = ir_flatten(g, ir_unary(g, OP_ABS, ir_sub(g, a, b)), 0, ir_rank(a));
  return ir_reduce(g, OP_MAX, apart, axis_bit(0));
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
  return apart <= most_disagreement ? OK : fail(STATUS_INTERNAL, "it is wrong by %g", apart);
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

static bool passes(Trial trial) {
  Status status = arena_try(&trial.arena, run_trial, &trial);
  bool passed = !status;
  if (status)
    log_message(trial.metal.logger, LOG_WARNING,
                "The Metal kernel \"%s\" fails its check, so slower operations take its place: %s",
                trial.variant, status->message);
  status_free(status);
  bindings_deinit(&trial.bindings);
  arena_deinit(&trial.arena);
  return passed;
}

// Only key sizes and flags tell variants apart, so their number is bounded.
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
  if (!verdict && (verdict = malloc(sizeof *verdict))) {
    Trial trial = {.metal = {metal->device, metal->options, metal->logger}, node, variant, probe};
    *verdict = (Verdict){verdicts, key, passes(trial)};
    verdicts = verdict;
  }
  pthread_mutex_unlock(&lock);
  if (!verdict) arena_raise(g->arena, out_of_memory());
  return verdict->is_trusted;
}
