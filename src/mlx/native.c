#include "mlx/native.h"

#include <stdlib.h>
#include <string.h>

#include "base/kernel_files.h"
#include "base/library.h"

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

static MlxArray *launch_kernel(Player *p, const Node *native, MlxArray *const *in) {
  Arena *arena = &p->arena;
  char *rest = arena_format(arena, "%s", native->attrs.native.name), *name = strsep(&rest, " ");
  const char **inputs = NEW(arena, const char *, native->count);
  for (int i = 0; i < native->count; i++) inputs[i] = strsep(&rest, " ");
  Text header = {arena}, title = {arena};
  text_add(
      &header,
      "#include <metal_simdgroup_matrix>\n#define UNROLL _Pragma(\"clang loop unroll(full)\")\n");
  while (rest) {
    const char *macro = strsep(&rest, "=");
    text_add(&header, "#define %s %s\n", macro, strsep(&rest, " "));
  }
  // MLX keeps one source for each name.
  text_add(&title, "%s_%llx", name, (unsigned long long)native->attrs.native.number);
  MlxKernel kernel = {title.chars,
                      header.chars,
                      source_of(arena, name),
                      inputs,
                      (int)sym_eval(native->attrs.native.groups, p->run->bindings),
                      (int)native->attrs.native.settings[0]};
  if (p->run->device == MLX_AS_METAL) bind_emulator(p, &kernel);
  return player_call(p,
                     (MlxCall){MLX_KERNEL, .count = native->count, .in = in, .dtype = native->dtype,
                               .shape = player_shape(p, native), .kernel = &kernel});
}

static MlxArray *call2(Player *p, MlxCall call, MlxArray *a, MlxArray *b) {
  call.count = 2, call.in = (MlxArray *[]){a, b};
  return player_call(p, call);
}

static MlxArray *packed_offsets(Player *p, const Node *node, MlxArray *const *in) {
  MlxArray *ones = player_number(p, U8, (1 << node->attrs.native.settings[0]) - 1);
  MlxArray *bytes = call2(p, (MlxCall){OP_GATHER, .axis = ir_rank(node) - 1}, in[1], in[2]);
  MlxArray *shifted = call2(p, (MlxCall){OP_SHR}, bytes, in[3]);
  MlxArray *zeros = call2(p, (MlxCall){OP_AND, .dtype = node->dtype}, shifted, ones);
  MlxArray *product = call2(p, (MlxCall){OP_MUL}, zeros, in[0]);
  return player_call(p, (MlxCall){OP_NEG, .count = 1, .in = &product});
}

static MlxArray *operand(Player *p, const Node *node, int index, MlxArray *x) {
  int call = (int)node->attrs.native.call;
  MlxCall on_x = {.count = 1, .in = &x};
  if (call == MLX_PROGRAM) {
    // MLX traces a program once for each rank, so the shapes may differ in nothing else.
    if (!ir_rank(node->in[index]) || shape_same(&node->in[index]->shape, &node->shape)) return x;
    on_x.op = OP_BROADCAST, on_x.shape = player_shape(p, node);
  } else if (p->run->device == MLX_AS_METAL && dtype_is_half(node->in[index]->dtype)) {
    on_x.op = OP_CAST, on_x.dtype = F32;  // as Metal's kernels do inside, and the CPU's do not
  } else if (index && (call == MLX_LAYER_NORM || call == MLX_RMS_NORM)) {
    on_x.op = MLX_CONTIGUOUS;  // their stride is unsigned
  } else {
    return x;
  }
  return player_call(p, on_x);
}

MlxArray *native_translate(Player *p, const Node *node, MlxArray *const *in) {
  const Attrs *attrs = &node->attrs;
  if (attrs->native.call == PACKED_OFFSETS) return packed_offsets(p, node, in);
  if (attrs->native.call == MLX_KERNEL) return launch_kernel(p, node, in);
  MlxArray *operands[METAL_KERNEL_ARGUMENTS];
  for (int i = 0; i < node->count; i++) operands[i] = operand(p, node, i, in[i]);
  return player_call(
      p,
      (MlxCall){(int)attrs->native.call, .count = node->count, .in = operands, .dtype = node->dtype,
                .settings = {(int)attrs->native.settings[0], (int)attrs->native.settings[1]},
                .number = (float)attrs->native.number, .program = attrs->native.name});
}
