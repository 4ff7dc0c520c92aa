#include "cuda/kernel.h"

#include <inttypes.h>

#include "cuda/fusion.h"
#include "cuda/launch.h"
#include "cuda/turn.h"

#define FAMILY(name) extern const KernelOp name##_kernels[];  // ends with a zeroed row
#include "cuda/families.def"
#undef FAMILY

const KernelOp *next_kernel_op(const Target *target, Graph *g, Node *node, const KernelOp *row) {
  static const KernelOp *const families[] = {
#define FAMILY(name) name##_kernels,
#include "cuda/families.def"
#undef FAMILY
  };
  for (int i = 0; i < COUNT_OF(families); i++)
    for (const KernelOp *each = families[i]; each->build; each++) {
      if (!row && each->op == node->op && (!each->accepts || each->accepts(target, g, node)))
        return each;
      if (each == row) row = NULL;
    }
  return NULL;
}

static void build_map(Kernel *k);

const KernelOp *find_kernel_op(const Target *target, Graph *g, Node *node) {
  static const KernelOp generated = {OP_QUANTIZE, NULL, build_map};
  return node->op == generated.op ? &generated : next_kernel_op(target, g, node, NULL);
}

const char *cuda_type(DType dtype) {
  static const char *const names[DTYPE_COUNT] = {
      [BOOL] = "bool", [U8] = "u8",     [I8] = "i8",     [U16] = "u16", [I16] = "i16",
      [U32] = "u32",   [I32] = "i32",   [U64] = "u64",   [I64] = "i64", [F16] = "f16",
      [BF16] = "bf16", [F32] = "float", [F64] = "double"};
  return names[dtype];
}

const char *kernel_word(Kernel *k, Operand operand) {
  int place = 0;
  const Operand *known = k->step->operands.items;
  while (place < k->step->operands.count &&
         (known[place].buffer != operand.buffer || known[place].value != operand.value))
    place++;
  if (place == k->step->operands.count) add_operand(k->s, k->step, operand);
  return arena_format(k->g->arena, "a.words[%d]", place);
}

const char *kernel_own_word(Kernel *k, Sym *number) {
  if (k->step->operands.count > MAX_OPERANDS / 4) return kernel_word(k, number_operand(number));
  return arena_format(k->g->arena, "a.words[%d]",
                      add_operand(k->s, k->step, number_operand(number)));
}

const char *kernel_reach(Kernel *k, const Node *reach) {
  Sym *offset = sym_int(k->g, (int64_t)fusion_of(k->s, reach)->number * REACH_BYTES);
  return arena_format(k->g->arena, "(Reaches *)%s",
                      kernel_word(k, (Operand){k->s->reaches, offset}));
}

void kernel_note_size(Kernel *k, Sym *size) {
  FOR_EACH (known, k->sizes)
    if (*known == size) return;
  VEC_PUSH(k->g->arena, k->sizes, size);
}

void kernel_define(Kernel *k, const char *name, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  text_add(&k->source, "#define %s %s\n", name, arena_format_va(k->g->arena, format, arguments));
  va_end(arguments);
}

void kernel_size(Kernel *k, const char *name, Sym *size) {
  kernel_note_size(k, size);
  if (sym_is_constant(size)) {
    kernel_define(k, name, "((Index)%" PRId64 ")", size->value);
  } else {
    kernel_define(k, name, "((Index)%s)", kernel_word(k, number_operand(size)));
  }
}

void kernel_float(Kernel *k, const char *name, double value) {
  Sym *bits = sym_int(k->g, (int64_t)scalar_encode(scalar_of_double(value), F32));
  kernel_define(k, name, "__uint_as_float((u32)%s)", kernel_word(k, number_operand(bits)));
}

void kernel_type(Kernel *k, const char *name, DType dtype) {
  text_add(&k->source, "using %s = %s;\n", name, cuda_type(dtype));
}

void kernel_input(Kernel *k, const char *name, Node *node) {
  kernel_note_size(k, ir_size(k->g, node));
  kernel_define(k, name, "((const %s *)%s)", cuda_type(node->dtype),
                kernel_word(k, address_of(k->s, node)));
}

void kernel_buffer(Kernel *k, const char *name, DType dtype, Buffer *buffer) {
  kernel_define(k, name, "((%s *)%s)", cuda_type(dtype),
                kernel_word(k, buffer_address(k->s, buffer)));
}

void kernel_output(Kernel *k, const char *name) {
  kernel_note_size(k, ir_size(k->g, k->root));
  kernel_buffer(k, name, k->root->dtype, k->output);
  k->stores_directly = true;
}

bool kernel_is_constant(Kernel *k, Node *node) {
  Sym *offset;
  return dense_source(k->g, node, &offset)->op == OP_CONST;
}

Node *kernel_transposed(Kernel *k, Node *x, const int64_t *perm) {
  if (x->op != OP_TRANSPOSE || !is_stored(k->s, x)) return ir_transpose(k->g, x, perm);
  Node view = {OP_TRANSPOSE, x->dtype, x->shape, 1, arena_copy(k->g->arena, &x, sizeof(Node *))};
  for (int i = 0; i < ir_rank(x); i++)
    view.shape.dim[i] = x->shape.dim[view.attrs.transpose.perm[i] = perm[i]];
  view.id = k->g->node_count++;
  return arena_copy(k->g->arena, &view, sizeof view);
}

int kernel_lanes(Kernel *k, Sym *extent, int most) {
  while (most > 1 && !sym_exact_div(k->g, extent, sym_int(k->g, most))) most /= 2;
  return most;
}

// Indices are 32 bits wide unless a tensor needs more.
static const char *index_type(Kernel *k) {
  FOR_EACH (size, k->sizes)
    if (guard_less(k->g, sym_int(k->g, INT32_MAX), *size)) return "u64";
  return "u32";
}

void kernel_variant(Kernel *k, Variant variant) {
  Step *step = k->step;
  bool is_settled =
      step->variants.count && !step->variants.items[step->variants.count - 1].condition;
  if (is_settled || (variant.condition && sym_is(variant.condition, 0))) return;
  if (variant.condition && sym_is_constant(variant.condition)) variant.condition = NULL;
  Arena *arena = k->g->arena;
  const char *source = arena_format(
      arena,
      "#define INDEX %s\n#define WORDS %d\n#include \"prelude.cuh\"\n%s%s#include \"%s.cu\"\n",
      index_type(k), step->operands.count, text_chars(&k->source),
      variant.defines ? variant.defines : "", variant.name);
  Modules *modules = k->s->modules;
  VEC_PUSH(arena, *modules, NULL);
  int shared_bytes = (int)max64(variant.shared_bytes, variant.most_shared_bytes);
  arena_check(arena, module_acquire(k->target->gpu, variant.name, source, shared_bytes,
                                    &modules->items[modules->count - 1]));
  variant.module = modules->items[modules->count - 1];
  step->name = variant.name;
  VEC_PUSH(arena, step->variants, variant);
}

void kernel_next_step(Kernel *k) {
  k->step = add_step(k->s, NULL, k->node, launch_kernel_step);
  k->source = (Text){.arena = k->g->arena};
  k->sizes.count = 0;
}

Step *kernel_library_step(Kernel *k, const char *name, StepFunction *launch, const void *data) {
  k->step->name = name;
  k->step->launch = launch;
  k->step->data = data;
  return k->step;
}

enum { MAP_THREADS = 256 };

static void build_map(Kernel *k) {
  if (build_turning_map(k)) return;
  Graph *g = k->g;
  Sym *size = ir_size(g, k->root);
  // A copy may go to an address that is aligned only to its own size, which the lanes divide.
  int lanes = kernel_lanes(k, size, dtype_size(k->root->dtype) < 4 ? 8 : 4);
  Sym *groups = sym_div(g, size, sym_int(g, lanes));
  kernel_size(k, "GROUPS", groups);
  kernel_writer(k, "compute", SHAPE(size), lanes);
  kernel_variant(k, (Variant){.name = "map",
                              .grid = {sym_ceil_div(g, groups, sym_int(g, MAP_THREADS))},
                              .threads = MAP_THREADS});
}

static void add_steps(Kernel *k, void (*build)(Kernel *k)) {
  k->g = k->s->g;
  k->target = k->s->target;
  k->node = k->anchor ? k->anchor : k->root;
  kernel_next_step(k);
  build(k);
}

void add_copy_step(Scheduler *s, Node *node, Buffer *buffer) {
  add_steps(&(Kernel){.s = s, .root = node, .output = buffer}, build_map);
  Sym *offset;
  Node *source = dense_source(s->g, node, &offset);
  if (source->op != OP_ARG || !sym_is(offset, 0)) return;
  Step *step = s->schedule->steps.items[s->schedule->steps.count - 1];
  for (int i = 0; i < step->operands.count; i++) {
    if (step->operands.items[i].buffer == buffer_of(s, source)) step->copy_from = i;
    if (step->operands.items[i].buffer == buffer) step->copy_to = i;
  }
}

// One step clears the slots of all OP_REACH nodes.
static void clear_reaches(Scheduler *s) {
  Graph *g = s->g;
  Sym *bytes = sym_int(g, (int64_t)s->reach_count * REACH_BYTES);
  s->reaches = scratch_buffer(s, bytes);
  s->reaches->is_common = true;
  add_copy_step(s, ir_full(g, U32, SHAPE(sym_div(g, bytes, sym_int(g, 4))), 0), s->reaches);
}

void add_kernel_steps(Scheduler *s, Node *root) {
  Fusion *fusion = fusion_of(s, root);
  if (!s->reaches && (fusion->reach || root->op == OP_REACH)) clear_reaches(s);
  if (fusion->is_measured) return;
  Node *anchor = AT(s->placements, root).anchor;
  Kernel k = {.s = s,
              .root = root,
              .anchor = anchor,
              .group = is_group(&fusion->group) ? &fusion->group : NULL,
              .computes_root = true,
              .output = root->dtype ? buffer_of(s, root) : NULL};
  fusion->first_step = s->schedule->steps.count;
  add_steps(&k, anchor ? AT(s->placements, anchor).kernel->build : build_map);
  fusion->end_step = s->schedule->steps.count;
  if (fusion->reach) fusion_of(s, fusion->reach)->is_measured = k.has_writer && !k.stores_directly;
}
