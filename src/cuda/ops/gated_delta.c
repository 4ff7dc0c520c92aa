// The gated delta rule. Long sequences in half precision go in chunks on tensor cores: one kernel
// finds the terms of all chunks at once, and a second carries the states through them. All else
// goes token by token in float32.
//
// Floors on an H100, with 16 key heads and 32 heads of size 128. One token: a launch, a trip to L2
// and 4 MB of state, or 2 us. 8,192 tokens: 201 MB of inputs and outputs, or 67 us. The terms add
// 280 MB to that, and a state's 128 chunks follow each other at 1,024 tensor-core cycles: 75 us.
#include "ir/gated_delta.h"

#include "cuda/sequences.h"

enum { STEP_VALUES = 32, MOST_STEP_KEY_SIZE = 256, MOST_STEP_FLOATS = 1280 };
enum { CHUNK = 64, CHUNK_VALUES = 64, MOST_CHUNK_KEY_SIZE = 128, LEAST_MEAN_LENGTH = 32 };
enum { SQUARE_BYTES = 8192, COLUMNS_BYTES = 5 * CHUNK * 4 + 16, MOST_STAGES = 3, GROUP = 128 };
enum { TERMS_SHARED_BYTES = 53 << 10, PARTS = 4, LEAST_PARTED_LENGTH = 6144 };

typedef struct {
  GatedDelta d;
  int64_t query_heads, key_heads, heads, key_size, value_size;
  int64_t queries;  // that read one state
  bool by_channel;
  Sym *tokens, *states;
  Sequences sequences;  // those of the kernel that is being added
} Delta;

static Delta delta_of(Graph *g, const Node *node) {
  GatedDelta d = gated_delta_of_node(node);
  Delta delta = {d,
                 guard_value(g, ir_dim(g, d.query, 2)),
                 guard_value(g, ir_dim(g, d.key, 2)),
                 guard_value(g, ir_dim(g, d.value, 2)),
                 guard_value(g, ir_dim(g, d.key, 3)),
                 guard_value(g, ir_dim(g, d.value, 3)),
                 .by_channel = !guard_is(g, ir_dim(g, d.decay, 3), 1),
                 .tokens = shape_product(g, &d.value->shape, 0, 2),
                 .states = ir_dim(g, d.state, 0),
                 .sequences = {ir_dim(g, d.value, 0), ir_dim(g, d.value, 1), d.bounds}};
  delta.queries = ceil_div(delta.query_heads, delta.heads);
  return delta;
}

static bool accepts(const Target *target, Graph *g, Node *node) {
  (void)target;
  for (int i = 0; i < DELTA_STATE_OPERAND; i++)
    if (node->in[i]->dtype == F64) return false;
  Delta delta = delta_of(g, node);
  return delta.key_size <= MOST_STEP_KEY_SIZE && delta.key_size * delta.value_size <= INT32_MAX &&
         (delta.queries + 2) * (int64_t)align_up(delta.key_size, 64) <= MOST_STEP_FLOATS;
}

static void define_result(Kernel *k, const Delta *delta, const char *name, DeltaResult result) {
  kernel_result(k, name, result, result == DELTA_OUTPUT ? delta->d.value->dtype : F32,
                gated_delta_shape(k->g, &delta->d, result));
}

static void define_reader(Kernel *k, const Delta *delta, const char *name, Node *x, int lanes) {
  kernel_reader(k, name, x, SHAPE(delta->tokens, ir_dim(k->g, x, 2), ir_dim(k->g, x, 3)), lanes);
}

static void define_sizes(Kernel *k, const Delta *delta) {
  const GatedDelta *d = &delta->d;
  kernel_define(k, "KEY_HEADS", "%d", (int)delta->key_heads);
  kernel_define(k, "HEADS", "%d", (int)delta->heads);
  kernel_define(k, "KEY_SIZE", "%d", (int)delta->key_size);
  kernel_define(k, "VALUE_SIZE", "%d", (int)delta->value_size);
  kernel_define(k, "HAS_BETA", "%d", d->beta != NULL);
  kernel_define(k, "NORMALIZES", "%d", d->normalizes);
  kernel_float(k, "EPSILON", d->epsilon);
  kernel_define(k, "VALUE_MAJOR", "%d", d->value_major);
  kernel_float(k, "SCALE", d->scale);
  kernel_sequences(k, &delta->sequences);
}

// All operands with a row for each token, but the value.
static void define_readers(Kernel *k, const Delta *delta, int lanes) {
  define_reader(k, delta, "read_query", delta->d.query, lanes);
  define_reader(k, delta, "read_key", delta->d.key, lanes);
  define_reader(k, delta, "read_decay", delta->d.decay, delta->by_channel ? lanes : 1);
  if (delta->d.beta) define_reader(k, delta, "read_beta", delta->d.beta, 1);
}

// Gives the blocks of a kernel in which each holds `values` values of a state.
static Sym *define_states(Kernel *k, const Delta *delta, int values) {
  kernel_input(k, "STATE", delta->d.state);
  define_result(k, delta, "OUTPUT", DELTA_OUTPUT);
  define_result(k, delta, "NEW_STATE", DELTA_STATE);
  return sym_times(k->g, delta->states, delta->heads * ceil_div(delta->value_size, values));
}

// For kernels/delta_steps.cuh.
static void define_steps(Kernel *k, const Delta *delta, int captured, bool is_single,
                         bool only_captures) {
  int key_lanes = kernel_lanes(k, ir_dim(k->g, delta->d.key, 3), 4);
  int value_lanes = kernel_lanes(k, ir_dim(k->g, delta->d.value, 3), 4);
  kernel_define(k, "THREADS", "%d", GROUP);
  kernel_define(k, "QUERY_HEADS", "%d", (int)delta->query_heads);
  kernel_define(k, "QUERIES", "%d", (int)delta->queries);
  kernel_define(k, "KEY_LANES", "%d", key_lanes);
  kernel_define(k, "VALUE_LANES", "%d", value_lanes);
  kernel_define(k, "BY_CHANNEL", "%d", delta->by_channel);
  kernel_define(k, "CAPTURED", "%d", captured);
  kernel_define(k, "IS_SINGLE", "%d", is_single);
  kernel_define(k, "ONLY_CAPTURES", "%d", only_captures);
  define_readers(k, delta, key_lanes);
  define_reader(k, delta, "read_value", delta->d.value, value_lanes);
}

static void add_steps(Kernel *k, const Delta *delta, bool only_captures) {
  bool is_single = !delta->d.bounds && guard_is(k->g, delta->sequences.length, 1);
  define_sizes(k, delta);
  define_steps(k, delta, (int)delta->d.captured, is_single, only_captures);
  if (delta->d.captured) define_result(k, delta, "UPDATES", DELTA_UPDATES);
  Sym *blocks = define_states(k, delta, STEP_VALUES);
  kernel_variant(k, (Variant){.name = "delta_steps", .grid = {blocks}, .threads = GROUP});
}

// The memory between the two kernels of the chunked form.
typedef struct {
  int vectors_bytes, terms_bytes;  // of one chunk, for a key head and for a head
  Buffer *vectors, *terms;
} Between;

static void define_chunks(Kernel *k, const Delta *delta, const Between *between) {
  define_sizes(k, delta);
  kernel_define(k, "IS_HOPPER", "%d", k->target->gpu->architecture == 90);
  kernel_define(k, "VECTORS_BYTES", "%d", between->vectors_bytes);
  kernel_define(k, "TERMS_BYTES", "%d", between->terms_bytes);
  kernel_buffer(k, "ALL_VECTORS", U8, between->vectors);
  kernel_buffer(k, "ALL_TERMS", U8, between->terms);
}

static void add_terms(Kernel *k, const Delta *delta, const Between *between) {
  Sym *slots = sequence_slots(k->g, &delta->sequences, CHUNK);
  define_chunks(k, delta, between);
  kernel_define(k, "SHARED_BYTES", "%d", TERMS_SHARED_BYTES);
  define_readers(k, delta, 8);
  kernel_variant(k, (Variant){.name = "delta_terms",
                              .grid = {sym_times(k->g, slots, delta->key_heads)},
                              .threads = GROUP,
                              .shared_bytes = TERMS_SHARED_BYTES});
}

static void add_carrying(Kernel *k, const Delta *delta, const Between *between) {
  const GatedDelta *d = &delta->d;
  int stage_bytes =
      (int)align_up(between->vectors_bytes + SQUARE_BYTES + between->terms_bytes, 1024);
  int handover_bytes = between->vectors_bytes / 2 + SQUARE_BYTES + GROUP * (int)sizeof(float);
  int stages =
      (int)min64(MOST_STAGES, (k->target->gpu->shared_bytes - handover_bytes) / stage_bytes);
  define_chunks(k, delta, between);
  kernel_type(k, "T", d->value->dtype);
  kernel_define(k, "STAGES", "%d", stages);
  kernel_define(k, "STAGE_BYTES", "%d", stage_bytes);
  kernel_define(k, "HANDOVER_BYTES", "%d", handover_bytes);
  define_steps(k, delta, 0, false, false);
  define_reader(k, delta, "read_values", d->value, 8);
  Sym *blocks = define_states(k, delta, CHUNK_VALUES);
  kernel_variant(k, (Variant){.name = "delta_chunks",
                              .grid = {blocks},
                              .threads = 3 * GROUP,
                              .shared_bytes = stages * stage_bytes + handover_bytes});
}

// The state of one sequence leaves multiprocessors idle. If it is long, it goes in parts, and those
// multiprocessors find the terms of the next part meanwhile.
static int count_parts(Kernel *k, const Delta *delta) {
  const Gpu *gpu = k->target->gpu;
  bool pays =
      gpu->architecture >= 90 && !delta->d.bounds &&
      2 * delta->heads * ceil_div(delta->value_size, CHUNK_VALUES) <= gpu->multiprocessors &&
      !guard_less(k->g, delta->sequences.length, sym_int(k->g, LEAST_PARTED_LENGTH)) &&
      guard_is(k->g, delta->states, 1);
  return pays ? PARTS : 1;
}

static void add_chunks(Kernel *k, Delta delta) {
  Graph *g = k->g;
  Sym *slots = sequence_slots(g, &delta.sequences, CHUNK), *rest = delta.sequences.length;
  Between between = {2 * (int)ceil_div(delta.key_size, 64) * SQUARE_BYTES,
                     (delta.d.beta ? 2 : 1) * SQUARE_BYTES + COLUMNS_BYTES};
  between.vectors =
      scratch_buffer(k->s, sym_times(g, slots, delta.key_heads * between.vectors_bytes));
  between.terms = scratch_buffer(k->s, sym_times(g, slots, delta.heads * between.terms_bytes));
  int parts = count_parts(k, &delta);
  Sym *each = sym_times(g, sym_div(g, slots, sym_int(g, parts)), CHUNK);
  for (int part = 0; part < parts; part++, rest = sym_sub(g, rest, each)) {
    if (!delta.d.bounds) delta.sequences.first = sym_times(g, each, part);
    delta.sequences.length = part + 1 < parts ? each : rest;
    if (part) kernel_next_step(k);
    add_terms(k, &delta, &between);
    kernel_next_step(k);
    add_carrying(k, &delta, &between);
  }
}

static bool goes_in_chunks(Graph *g, const Delta *delta) {
  return dtype_size(delta->d.value->dtype) == 2 && !delta->by_channel &&
         delta->query_heads == delta->key_heads && delta->key_size <= MOST_CHUNK_KEY_SIZE &&
         delta->key_size % 8 == 0 && delta->value_size % 8 == 0 &&
         !guard_less(g, delta->tokens, sym_times(g, delta->states, LEAST_MEAN_LENGTH));
}

static void build_gated_delta(Kernel *k) {
  Delta delta = delta_of(k->g, k->node);
  if (!goes_in_chunks(k->g, &delta)) {
    add_steps(k, &delta, false);
    return;
  }
  if (delta.d.captured) {
    add_steps(k, &delta, true);
    kernel_next_step(k);
  }
  add_chunks(k, delta);
}

static bool lacks_beta(const Target *target, Graph *g, Node *node) {
  return !node->attrs.gated_delta.has_beta && accepts(target, g, node);
}

// The state is in memory, and so are the bounds, which are the last operand.
const KernelOp gated_delta_kernels[] = {
    {OP_GATED_DELTA, lacks_beta, build_gated_delta, .in_memory = 1 << 3 | 1 << 5},
    {OP_GATED_DELTA, accepts, build_gated_delta, .in_memory = 1 << 3 | 1 << 6},
    {0},
};
