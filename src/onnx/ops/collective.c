// Operators that talk to the other ranks of the world group. Each is a call on the host, so it ends
// a segment, runs in program order, and is never folded, merged or dropped. With NCCL its
// tensors stay on the GPU.
#include <inttypes.h>

#include "onnx/communication.h"
#include "onnx/registry.h"

typedef struct {
  Operation operation;
  int64_t ranks;  // that the model is made for, or 0
  int64_t rank;   // that this file is made for, or -1
  int64_t tag, peer;
  HostTensor received;  // without data; it has no type if the operand gives the form
  const Communicator *communicator;
} Settings;

static Status join(const Settings *settings, Standing *out_standing) {
  TRY(settings->communicator->join(settings->ranks, out_standing));
  if (settings->rank < 0 || settings->rank == out_standing->rank) return OK;
  return fail(STATUS_INVALID, "the model is for rank %" PRId64 ", but this is rank %d",
              settings->rank, out_standing->rank);
}

static const HostTensor *operand(const Settings *settings, const HostTensor *inputs) {
  return settings->received.dtype ? &settings->received : inputs;
}

// A gather gains an axis in front, with a row for each rank.
static Status measure(const void *context, const HostTensor *inputs, HostTensor *y) {
  const Settings *settings = context;
  const HostTensor *x = operand(settings, inputs);
  Standing standing;
  TRY(join(settings, &standing));
  int ranks = standing.size, added = settings->operation == ALL_GATHER;
  if (x->rank + added > MAX_RANK) return fail(STATUS_UNSUPPORTED, "the operand has too many axes");
  *y = (HostTensor){x->dtype, x->rank + added, {ranks}};
  for (int i = 0; i < x->rank; i++) y->dims[added + i] = x->dims[i];
  if (settings->operation != SUM_SCATTER) return OK;
  if (!x->rank || x->dims[0] % ranks)
    return fail(STATUS_INVALID, "there is no first axis that divides among %d ranks", ranks);
  y->dims[0] /= ranks;
  return OK;
}

static Status communicate(const void *context, const HostTensor *inputs, HostTensor *y) {
  const Settings *settings = context;
  const HostTensor *x = operand(settings, inputs);
  size_t count = 1;
  for (int i = 0; i < x->rank; i++) count *= x->dims[i];
  return settings->communicator->exchange(
      settings->ranks, &(Exchange){settings->operation, x->dtype, count, settings->peer, x->data,
                                   y->data, settings->tag});
}

static Status communicate_on_host(const void *context, const HostTensor *inputs, HostTensor *y) {
  HostTensor form;
  TRY(measure(context, inputs, &form));
  if (((const Settings *)context)->operation != SEND)
    TRY(host_tensor_create(form.dtype, form.rank, form.dims, y));
  return communicate(context, inputs, y);
}

static int64_t peer_attribute(Lowering *l, const char *name) {
  if (!attr_find(l, name, ATTR_INT)) decline(l, "attribute '%s' is missing", name);
  return attr_int(l, name, 0);
}

static Settings read_settings(Lowering *l) {
  Settings settings = {l->variant, attr_int(l, "group_size", 0), attr_int(l, "rank", -1),
                       attr_int(l, "tag", 0)};
  if (l->variant == SEND) settings.peer = peer_attribute(l, "to");
  if (l->variant == RECEIVE) settings.peer = peer_attribute(l, "source");
  return settings;
}

// `x` is NULL for Recv, and so is the result for Send.
static Node *call(Lowering *l, const Settings *settings, Node *x) {
  Node *y = NULL;
  Settings *copy = arena_copy(l->g->arena, settings, sizeof *settings);
  copy->communicator = l->communicator;
  Standing standing = {0};
  arena_check(l->g->arena, join(copy, &standing));
  bool on_gpu = standing.takes_device_memory;
  run_on_host(l,
              (HostCall){on_gpu ? communicate : communicate_on_host, copy, x != NULL,
                         settings->operation != SEND, on_gpu ? measure : NULL},
              &x, &y);
  return y;
}

// What comes from the host has unknown sizes. Later nodes need to know them as the operand's.
static Node *with_shape(Graph *g, Node *y, Shape shape) {
  if (!shape_guard_equal(g, &y->shape, &shape))
    ir_fail(g, "the result has shape %s, not %s", shape_text(g, &y->shape), shape_text(g, &shape));
  return ir_reshape(g, y, shape);
}

static void lower_collective(Lowering *l) {
  Settings settings = read_settings(l);
  claim(l);
  Node *x = input(l, 0), *y = call(l, &settings, x);
  Shape shape = x->shape;
  if (l->variant == SUM_SCATTER) shape.dim[0] = y->shape.dim[0];
  output(l, 0, y ? with_shape(l->g, y, shape) : x);
}

static void gather_along(Lowering *l, int64_t axis) {
  Settings settings = read_settings(l);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0);
  if (!ir_rank(x)) x = ir_reshape(g, x, SHAPE(sym_int(g, 1)));
  int at = ir_axis(g, axis, ir_rank(x));
  Node *rows = call(l, &settings, x);
  Shape stacked = SHAPE(sym_int(g, guard_value(g, rows->shape.dim[0]))), joined = x->shape;
  int64_t perm[MAX_RANK] = {0};
  for (int i = 0; i < ir_rank(x); i++) {
    shape_push(g, &stacked, x->shape.dim[i]);
    perm[i + (i >= at)] = i + 1;
  }
  joined.dim[at] = sym_mul(g, stacked.dim[0], joined.dim[at]);
  output(l, 0, ir_reshape(g, ir_transpose(g, with_shape(g, rows, stacked), perm), joined));
}

static void lower_all_gather(Lowering *l) { gather_along(l, 0); }

static void lower_contrib_all_gather(Lowering *l) { gather_along(l, attr_int(l, "axis", 1)); }

static void lower_recv(Lowering *l) {
  Settings settings = read_settings(l);
  Ints dims = attr_ints(l, "shape");
  DType dtype = output_type(l, 0);
  if (attr_int(l, "dtype", dtype) != dtype) decline(l, "dtype is not the type of the output");
  if (dims.count > MAX_MODEL_RANK) decline(l, "shape has more than %d axes", MAX_MODEL_RANK);
  claim(l);
  Shape shape = {0};
  settings.received = (HostTensor){dtype, dims.count};
  for (int i = 0; i < dims.count; i++) {
    if (dims.items[i] < 0) ir_fail(l->g, "shape holds %" PRId64 ": use RecvLike", dims.items[i]);
    settings.received.dims[i] = dims.items[i];
    shape_push(l->g, &shape, sym_int(l->g, dims.items[i]));
  }
  output(l, 0, with_shape(l->g, call(l, &settings, NULL), shape));
}

// ep/schemas.c makes a schema of each row.
const OnnxOp collective_ops[] = {
    {DISTRIBUTED, "AllSum", 1, 1, 1, lower_collective, ALL_SUM},
    {DISTRIBUTED, "AllMax", 1, 1, 1, lower_collective, ALL_MAX},
    {DISTRIBUTED, "AllMin", 1, 1, 1, lower_collective, ALL_MIN},
    {DISTRIBUTED, "AllGather", 1, 1, 1, lower_all_gather, ALL_GATHER},
    {DISTRIBUTED, "SumScatter", 1, 1, 1, lower_collective, SUM_SCATTER},
    {DISTRIBUTED, "Send", 1, 1, 1, lower_collective, SEND},
    {DISTRIBUTED, "Recv", 1, 1, 0, lower_recv, RECEIVE},
    {DISTRIBUTED, "RecvLike", 1, 1, 1, lower_collective, RECEIVE},
    {MICROSOFT, "AllReduce", 1, 1, 1, lower_collective, ALL_SUM},
    {MICROSOFT, "AllGather", 1, 1, 1, lower_contrib_all_gather, ALL_GATHER},
    {MICROSOFT, "AllToAll", 1, 1, 1, lower_collective, ALL_TO_ALL},
    {0},
};
