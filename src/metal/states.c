// The layers that carry a state, on Metal. Lengths and numbers of heads are arguments.
#include <string.h>

#include "ir/causal_conv.h"
#include "ir/gated_delta.h"
#include "ir/selective_scan.h"
#include "metal/kernel.h"

// A lane holds up to 64 elements of the state. Shorter sequences would leave half a chunk empty.
enum { MOST_SIZE = 256, TILE = 8, MOST_STEPS = 4, LANES = 32, SIMD_GROUPS = 4 };

static bool is_small(const Sym *size) { return sym_is_constant(size) && size->value <= MOST_SIZE; }

// ---- The gated delta rule

// Those that one SIMD-group takes.
static int columns_of(const GatedDelta *d, bool in_chunks) {
  return !in_chunks && d->value_major ? 1 : TILE;
}

static const char *delta_variant(Graph *g, const GatedDelta *d, bool in_chunks) {
  return arena_format(g->arena,
                      "%s sizes numbers query key value state decay beta bounds KEY_SIZE=%d "
                      "COLUMNS=%d HAS_BETA=%d HAS_BOUNDS=%d BY_CHANNEL=%d VALUE_MAJOR=%d "
                      "NORMALIZES=%d CAPTURED=%d",
                      in_chunks ? "delta_chunks" : "delta_steps", (int)ir_dim(g, d->key, 3)->value,
                      columns_of(d, in_chunks), d->beta != NULL, d->bounds != NULL,
                      !sym_is(ir_dim(g, d->decay, 3), 1), d->value_major, d->normalizes,
                      (int)d->captured);
}

// The kernel gives the state, the updates and the output, one after another.
static Node *delta_result(Metal *metal, Graph *g, const GatedDelta *d, const char *variant,
                          DeltaResult wanted) {
  static const DeltaResult order[] = {DELTA_STATE, DELTA_UPDATES, DELTA_OUTPUT};
  Sym *starts[DELTA_RESULTS], *counts[DELTA_RESULTS], *total = sym_int(g, 0);
  for (int i = 0; i < COUNT_OF(order); i++) {
    Shape shape = gated_delta_shape(g, d, order[i]);
    starts[order[i]] = total;
    total = sym_add(g, total, counts[order[i]] = shape_product(g, &shape, 0, shape.rank));
  }
  Sym *const *dim = d->value->shape.dim, *sequences = ir_dim(g, d->state, 0);
  Sym *sizes[] = {dim[1], sequences, dim[2], ir_dim(g, d->query, 2), ir_dim(g, d->key, 2), dim[3]};
  Node *table = metal_sizes(g, sizes, COUNT_OF(sizes));
  Node *in[] = {table,
                metal_numbers(g, d->scale, d->epsilon),
                d->query,
                d->key,
                d->value,
                d->state,
                d->decay,
                d->beta ? d->beta : d->decay,
                d->bounds ? d->bounds : table};
  int columns = SIMD_GROUPS * columns_of(d, strstr(variant, "delta_chunks") != NULL);
  Sym *groups =
      sym_mul(g, sym_mul(g, sequences, dim[2]), sym_ceil_div(g, dim[3], sym_int(g, columns)));
  Node *all = metal_launch(
      metal, g, (MetalLaunch){variant, COUNT_OF(in), in, SHAPE(total), groups, SIMD_GROUPS, F32});
  if (!all) return NULL;
  return ir_reshape(g, ir_slice(g, all, 0, starts[wanted], counts[wanted], 1),
                    gated_delta_shape(g, d, wanted));
}

// Sequences that end inside a chunk, shared heads, and values that end inside a threadgroup.
static Node *probe_delta(Metal *metal, Graph *g, const Node *node, const char *variant) {
  GatedDelta d = gated_delta_of_node(node);
  Sym *batch = sym_int(g, d.bounds ? 1 : 2), *length = sym_int(g, 19), *one = sym_int(g, 1);
  Sym *heads = sym_int(g, 2), *size = sym_int(g, d.key->shape.dim[3]->value);
  Shape gates = SHAPE(batch, length, heads, sym_is(d.decay->shape.dim[3], 1) ? one : size);
  d.scale = 0.5;
  d.query = metal_sample(g, d.query->dtype, SHAPE(batch, length, one, size), 0.1);
  d.key = metal_sample(g, d.key->dtype, d.query->shape, 0.1);
  d.value = metal_sample(g, d.value->dtype, SHAPE(batch, length, heads, sym_int(g, 35)), 1);
  d.decay = ir_with(g, OP_SUB, metal_sample(g, F32, gates, 0.1), 0.1);
  if (d.beta)
    d.beta = ir_with(g, OP_ADD, metal_sample(g, F32, SHAPE(batch, length, heads, one), 0.4), 0.5);
  if (d.bounds) d.bounds = metal_sizes(g, (Sym *[]){sym_int(g, 0), heads, heads, length}, 4);
  d.state = metal_sample(g, F32, gated_delta_shape(g, &d, DELTA_STATE), 1);
  GatedDelta wide = d;
  wide.value = ir_widen(g, d.value);
  Node *results[DELTA_RESULTS], *apart = ir_float(g, F32, 0);
  ir_gated_delta(g, wide, results);
  for (int i = 0; i < DELTA_RESULTS; i++) {
    if (shape_is_empty(&results[i]->shape)) continue;
    Node *ours = delta_result(metal, g, &d, variant, (DeltaResult)i);
    apart = ir_binary(g, OP_MAX, apart, metal_distance(g, ours, results[i]));
  }
  return apart;
}

static bool takes_chunks(Graph *g, const GatedDelta *d) {
  Sym *const *dim = d->value->shape.dim;
  Sym *most = sym_times(g, d->bounds ? ir_dim(g, d->state, 0) : sym_int(g, 1), MOST_STEPS);
  return sym_is(ir_dim(g, d->decay, 3), 1) && ir_dim(g, d->key, 3)->value % TILE == 0 &&
         !guard_less(g, dim[2], ir_dim(g, d->query, 2)) && guard_less(g, most, dim[1]);
}

Node *metal_gated_delta(Metal *metal, Graph *g, Node *pick) {
  const Node *node = pick->in[0];
  for (int i = 0; i < node->count; i++)
    if (node->in[i]->dtype == F64) return NULL;
  GatedDelta d = gated_delta_of_node(node);
  if (!is_small(ir_dim(g, d.key, 3))) return NULL;
  const char *variant = delta_variant(g, &d, takes_chunks(g, &d));
  if (!metal_trusts(metal, g, node, variant, probe_delta)) return NULL;
  Node *result = delta_result(metal, g, &d, variant, (DeltaResult)pick->attrs.pick.result);
  return result ? ir_cast(g, result, pick->dtype) : NULL;
}

// ---- The causal convolution

static Node *conv_result(Metal *metal, Graph *g, const CausalConv *c, const char *variant,
                         CausalResult wanted) {
  Sym *sizes[] = {shape_product(g, &c->x->shape, 0, 2), ir_dim(g, c->state, 0), ir_dim(g, c->x, 2),
                  ir_dim(g, c->weight, 0), sym_int(g, c->dilation)};
  Node *table = metal_sizes(g, sizes, COUNT_OF(sizes));
  Node *in[] = {table, c->x, c->weight, c->bias, c->state, c->bounds ? c->bounds : table};
  Sym *total = sym_add(g, ir_size(g, c->x), ir_size(g, c->state));
  Sym *groups = sym_ceil_div(g, total, sym_int(g, (int64_t)SIMD_GROUPS * LANES));
  Node *all = metal_launch(
      metal, g,
      (MetalLaunch){variant, COUNT_OF(in), in, SHAPE(total), groups, SIMD_GROUPS, c->x->dtype});
  if (!all) return NULL;
  const Node *like = wanted == CAUSAL_STATE ? c->state : c->x;
  Sym *start = wanted == CAUSAL_STATE ? ir_size(g, c->x) : sym_int(g, 0);
  return ir_reshape(g, ir_slice(g, all, 0, start, ir_size(g, like), 1), like->shape);
}

static Node *probe_conv(Metal *metal, Graph *g, const Node *node, const char *variant) {
  CausalConv c = causal_conv_of_node(node);
  Sym *three = sym_int(g, 3), *length = sym_int(g, 9), *channels = sym_int(g, 11);
  c.dilation = 2;
  c.x = metal_sample(g, c.x->dtype, SHAPE(c.bounds ? sym_int(g, 1) : three, length, channels), 1);
  c.weight = metal_sample(g, F32, SHAPE(three, channels), 0.4);
  c.bias = metal_sample(g, F32, SHAPE(channels), 0.4);
  c.state = metal_sample(g, c.x->dtype, SHAPE(three, channels, sym_int(g, 4)), 1);
  if (c.bounds) c.bounds = metal_sizes(g, (Sym *[]){sym_int(g, 0), three, three, length}, 4);
  Node *results[CAUSAL_RESULTS];
  ir_causal_conv(g, c, results);
  for (int i = 0; i < CAUSAL_RESULTS; i++)
    results[i] = metal_distance(g, conv_result(metal, g, &c, variant, (CausalResult)i), results[i]);
  return ir_binary(g, OP_MAX, results[CAUSAL_OUTPUT], results[CAUSAL_STATE]);
}

Node *metal_causal_conv(Metal *metal, Graph *g, Node *pick) {
  CausalConv c = causal_conv_of_node(pick->in[0]);
  if (!metal_type(pick->dtype)) return NULL;
  const char *variant = arena_format(
      g->arena,
      "causal_conv sizes x weight shift state bounds OUTPUT=%s HAS_BOUNDS=%d ACTIVATES=%d",
      metal_type(pick->dtype), c.bounds != NULL, c.activates);
  return metal_trusts(metal, g, pick->in[0], variant, probe_conv)
             ? conv_result(metal, g, &c, variant, (CausalResult)pick->attrs.pick.result)
             : NULL;
}

// ---- The selective scan

static int parts_of(const Node *scan) {
  int parts = 1;
  while (parts < LANES && parts < scan->in[SCAN_STATE]->shape.dim[3]->value) parts *= 2;
  return parts;
}

static Node *scan_result(Metal *metal, Graph *g, const Node *node, const char *variant) {
  enum { AXES = SCAN_SIZE };
  Sym *sizes[AXES * (1 + SCAN_STATE)] = {selective_scan_tokens(g, node)};
  Node *in[2 + SCAN_STATE];
  for (int axis = 1; axis < AXES; axis++) sizes[axis] = ir_dim(g, node, axis);
  for (int i = 0; i <= SCAN_STATE; i++) {
    const Shape *shape = &(in[1 + i] = node->in[i])->shape;
    for (int axis = 0; i < SCAN_STATE && axis < AXES; axis++)
      sizes[AXES * (1 + i) + axis] = sym_is(shape->dim[axis], 1)
                                         ? sym_int(g, 0)
                                         : shape_product(g, shape, axis + 1, SCAN_RANK);
  }
  in[0] = metal_sizes(g, sizes, COUNT_OF(sizes));
  Sym *groups = sym_ceil_div(g, shape_product(g, &node->shape, 1, AXES),
                             sym_int(g, SIMD_GROUPS * LANES / parts_of(node)));
  return metal_launch(
      metal, g, (MetalLaunch){variant, COUNT_OF(in), in, node->shape, groups, SIMD_GROUPS, F32});
}

static Node *probe_scan(Metal *metal, Graph *g, const Node *node, const char *variant) {
  int64_t size = node->in[SCAN_STATE]->shape.dim[3]->value;
  const int64_t dims[SCAN_STATE][SCAN_RANK] = {
      {5, 2, 3, 1, 1}, {1, 1, 3, 7, size}, {5, 2, 3, 7, 1}, {5, 2, 1, 1, size}, {5, 2, 3, 1, size}};
  Node *in[SCAN_STATE + 1];
  for (int i = 0; i < SCAN_STATE; i++)
    in[i] = metal_sample(g, F32, shape_of_ints(g, dims[i], SCAN_RANK), 0.5);
  in[SCAN_STATE] = metal_sample(g, F32, shape_of_ints(g, (int64_t[]){2, 3, 7, size}, 4), 1);
  Node *scan = ir_selective_scan(g, sym_int(g, 5), in, node->attrs.selective_scan.exponential);
  return metal_distance(g, scan_result(metal, g, scan, variant), scan);
}

Node *metal_selective_scan(Metal *metal, Graph *g, Node *node) {
  Sym *size = ir_dim(g, node->in[SCAN_STATE], 3);
  if (!is_small(size)) return NULL;
  const char *variant = arena_format(
      g->arena,
      "selective_scan sizes steps rate value key query state STATE_SIZE=%d PARTS=%d EXPONENTIAL=%d",
      (int)size->value, parts_of(node), (int)node->attrs.selective_scan.exponential);
  return metal_trusts(metal, g, node, variant, probe_scan) ? scan_result(metal, g, node, variant)
                                                           : NULL;
}
