// Float32 convolutions that fill a Hopper GPU. The input and the result may have channels first.
//
// Floor: the arithmetic, at 400 TFLOP/s for each TF32 product and twice that for each in 16 bits;
// or one pass over the input and the result.
#include <inttypes.h>
#include <string.h>

#include "cuda/convolution.h"
#include "cuda/fusion.h"
#include "cuda/hopper.h"
#include "cuda/launch.h"
#include "cuda/pairs.h"
#include "cuda/product.h"

enum { FILTERS = 64, SLAB = 32, MOST_HALO = 24, THREADS = 512 };
// At about this depth a plain float32 sum errs as much as small products in bfloat16 do.
enum { LEAST_BRIEF_DEPTH = 1152 };

// kernels/broad_conv.cu says what these mean.
typedef struct {
  int places, tiles, job_filters;
  int64_t phases, shift, halo;
  Sym *lines, *pitch, *jobs;
} Plan;

static Plan plan_with(Graph *g, const Geometry *c, int places) {
  enum { X = MAX_CONV_AXES - 1 };
  Plan p = {places, ceil_div(c->outputs, FILTERS) % 2 ? 2 : 1, .phases = 1, .lines = c->lines};
  p.job_filters = 2 * FILTERS / p.tiles;
  while (p.phases < c->taps[X] && p.phases * c->dilation[X] % c->stride[X]) p.phases++;
  p.shift = p.phases * c->dilation[X] / c->stride[X];
  p.halo = (ceil_div(c->taps[X], p.phases) - 1) * p.shift;
  if (p.halo > MOST_HALO || !p.halo) p.phases = c->taps[X], p.shift = p.halo = 0;
  p.pitch = sym_plus(g, c->out[X], p.halo);
  if (c->stride[X] == 1 && p.halo) {  // the zeros behind a line are also those before the next
    Sym *after = sym_sub(g, p.pitch, sym_add(g, c->before[X], c->in[X]));
    Sym *common = sym_min(g, sym_min(g, c->before[X], after), sym_int(g, p.halo));
    p.pitch = sym_sub(g, p.pitch, sym_max(g, common, sym_int(g, 0)));
  }
  Sym *down =
      sym_ceil_div(g, sym_mul(g, p.lines, p.pitch), sym_int(g, (places - p.halo) * p.tiles));
  p.jobs = sym_times(g, down, c->groups * ceil_div(c->outputs, p.job_filters));
  return p;
}

// Of a fixed size, shorter tiles may take no more turns.
static Plan plan_of(const Target *target, Graph *g, const Geometry *c) {
  Plan usual = plan_with(g, c, 128);
  int blocks = target->gpu->multiprocessors;
  for (int places = 112; places < usual.places; places += 8) {
    Plan shorter = plan_with(g, c, places);
    if (sym_is_constant(shorter.jobs) &&
        ceil_div(shorter.jobs->value, blocks) == ceil_div(usual.jobs->value, blocks))
      return shorter;
  }
  return usual;
}

static bool mostly_fills(int64_t count, int64_t unit) {
  return 4 * count >= 3 * ceil_div(count, unit) * unit;
}

Sym *suits_broad_conv(const Target *target, Graph *g, const Node *node) {
  Geometry c = geometry_of(g, node);
  if (target->gpu->architecture != 90 || node->dtype != F32 || c.inputs % 4 ||
      c.depth > INT32_MAX || !mostly_fills(c.inputs, SLAB) || !mostly_fills(c.outputs, FILTERS))
    return sym_int(g, 0);
  Plan p = plan_with(g, &c, 128);
  Sym *fills = sym_less(g, sym_int(g, target->gpu->multiprocessors * 2 / 3), p.jobs);
  // Lines must not be mostly padding.
  return sym_mul(g, fills, sym_less(g, sym_times(g, p.pitch, 3), sym_times(g, c.out[2], 4)));
}

// What the launch needs. The step's other variants are launched as usual.
typedef struct {
  int64_t depth, filters;
  int job_filters, weight_word;
} Weights;

static Status launch_broad_conv(Launch *launch, const Step *step, uint64_t *words) {
  const Variant *variant = step->variants.items;
  if (variant->condition && !sym_eval(variant->condition, launch->bindings))
    return launch_kernel_step(launch, step, words);
  const Weights *w = step->data;
  struct {
    CUtensorMap weight;
    uint64_t args[1 + MAX_OPERANDS];
  } parameters;
  int64_t row_bytes = w->depth * (int64_t)sizeof(float);
  TRY(encode_boxes(
      &parameters.weight, words[w->weight_word],
      (Boxes){CU_TENSOR_MAP_DATA_TYPE_FLOAT32, sizeof(float), w->filters, row_bytes, row_bytes,
              w->job_filters, SLAB * sizeof(float), CU_TENSOR_MAP_L2_PROMOTION_L2_128B}));
  memcpy(parameters.args, words - 1, (1 + step->operands.count) * sizeof *words);
  unsigned blocks = (unsigned)sym_eval(variant->grid[0], launch->bindings);
  return launch_kernel(launch, variant, (unsigned[]){blocks, 1, 1}, &parameters);
}

static bool turns_result(Kernel *k) { return fusion_of(k->s, k->root)->permuted == k->node; }

void add_broad_variant(Kernel *k, const Geometry *c, Sym *condition) {
  Graph *g = k->g;
  Node *x = k->node->in[0];
  const Gpu *gpu = k->target->gpu;
  Plan p = plan_of(k->target, g, c);
  Weights w = {c->depth, c->groups * c->outputs, p.job_filters,
               add_operand(k->s, k->step, address_of(k->s, k->node->in[1]))};
  kernel_library_step(k, NULL, launch_broad_conv, arena_copy(g->arena, &w, sizeof w));
  Shape extents = SHAPE(ir_dim(g, x, 0), c->in[0], c->in[1], c->in[2], ir_dim(g, x, -1));
  kernel_reader(k, "read", x, extents, 4);
  kernel_reader(k, "read_element", x, SHAPE(ir_size(g, x)), 1);
  kernel_size(k, "LINES", p.lines);
  kernel_size(k, "PITCH", p.pitch);
  kernel_size(k, "JOBS", p.jobs);
  const char *defines =
      arena_format(g->arena,
                   "constexpr int PLACES = %d, TILES = %d, PHASES = %" PRId64 ", SHIFT = %" PRId64
                   ", HALO = %" PRId64
                   ", SHARED_BYTES = %d;\n"
                   "constexpr bool IS_BRIEF = %d, TURNS_INPUT = %d, TURNS_RESULT = %d;\n",
                   p.places, p.tiles, p.phases, p.shift, p.halo, gpu->shared_bytes,
                   product_is_exact(k->target, k->node) && c->depth >= LEAST_BRIEF_DEPTH &&
                       !pair_unit(g, k->node),
                   x->op == OP_TRANSPOSE && !is_stored(k->s, x), turns_result(k));
  Sym *blocks = sym_min(g, p.jobs, sym_int(g, gpu->multiprocessors));
  kernel_variant(k,
                 (Variant){condition, "broad_conv", defines, {blocks}, THREADS, gpu->shared_bytes});
}

// An input with channels first is read where it lies. With channels last, this kernel is one of the
// variants in conv.c, so that a network's plan serves every size.
static bool accepts(const Target *target, Graph *g, Node *node) {
  return node->in[0]->op == OP_TRANSPOSE && !guard_is(g, suits_broad_conv(target, g, node), 0);
}

static void build_broad_conv(Kernel *k) {
  Geometry c = geometry_of(k->g, k->node);
  define_convolution(k, &c, turns_result(k) ? 1 : kernel_lanes(k, sym_int(k->g, c.outputs), 4));
  add_broad_variant(k, &c, NULL);
}

const KernelOp broad_conv_kernels[] = {
    {OP_CONV, accepts, build_broad_conv, .in_memory = 2, .read_often = 1, .has_epilogue = true,
     .turns_result = true, .takes_pairs = true},
    {0},
};
