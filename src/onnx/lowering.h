// What the function of an ONNX operator sees. One function is both its claim and its lowering:
//
//   static void lower_softmax(Lowering *l) {
//     int64_t axis = attr_int(l, "axis", -1);     // attributes and types; `decline` if need be
//     claim(l);                                   // partitioning leaves here
//     output(l, 0, ir_softmax(l->g, input(l, 0), axis));
//   }
//
// Every attribute must be asked for before `claim`: one that is not declines the node. What is
// claimed must run for every legal shape. Errors are raised (base/arena.h), and gain the node's
// name.
#pragma once

#include "ir/fused.h"
#include "onnx/model.h"

// The newest opset whose changes have been reviewed.
enum { OPSET_REVIEWED = 28 };

typedef enum { VALUE_NONE, VALUE_TENSOR, VALUE_SEQUENCE } ValueKind;

// The tensors of a sequence that an earlier segment has left in a slot. Each enters this segment
// only if it is asked for, so one plan serves every length. See sequences.h.
typedef struct HeldSequence {
  int slot;
  Sym *length;
  Node *(*enter)(void *context, int slot, Sym *position);
  void *context;
} HeldSequence;

// An ONNX value while it is traced. An optional is its content, or VALUE_NONE. A tensor of a
// storage type has the type's carrier in the IR, with one element for each of its own.
typedef struct Value {
  ValueKind kind;
  int count;  // 1 for a tensor
  Node **items;
  const HeldSequence *held;  // if set, its tensors come before `items`
  NodeList *store;           // if set, `items` are its first ones; longer sequences share it
} Value;

Value tensor_value(Graph *g, Node *node);

// A dense tensor in host memory.
typedef struct HostTensor {
  DType dtype;
  int rank;
  int64_t dims[MAX_RANK];
  void *data;
} HostTensor;

// Computes on the host what has no form in the IR. It sets each output with `host_tensor_create`.
typedef Status HostFunction(const void *settings, const HostTensor *inputs, HostTensor *outputs);
MUST_USE Status host_tensor_create(DType dtype, int rank, const int64_t *dims,
                                   HostTensor *out_tensor);

typedef struct HostCall {
  HostFunction *function;
  const void *settings;  // in the graph's arena
  int inputs, outputs;
  // Optional: sets the type and sizes of each output. `function` then finds its inputs wherever
  // they are, and its outputs ready in the back end's memory.
  HostFunction *measure;
} HostCall;

enum { MAX_SAVED = 24 };

typedef struct Lowering {
  Graph *g;
  const OnnxNode *node;
  int version;
  int64_t variant;                          // from the operator's row
  const struct Communicator *communicator;  // once claimed

  // The rest is for the tracer and this module.
  bool claiming, claimed;
  uint64_t attrs_read;
  Value *inputs, *outputs;
  // A lowering that needs a value from the device stops the segment, and starts over in the next.
  // What it has read or kept so far is saved, and handed back in the same order.
  struct Saved {
    Node *node;
    bool on_host;
  } saved[MAX_SAVED];
  int saved_count, restored_count;
  Node *restored[MAX_SAVED];
  HostCall host_call;  // on the last of the saved values
} Lowering;

// ---- Types and attributes: these work before the claim too.

static inline int input_count(const Lowering *l) { return l->node->inputs.count; }
static inline int output_count(const Lowering *l) { return l->node->outputs.count; }
bool has_input(const Lowering *l, int index);
bool has_output(const Lowering *l, int index);
bool input_is_constant(const Lowering *l, int index);
DType input_type(const Lowering *l, int index);  // DTYPE_NONE if it is left out
DType output_type(const Lowering *l, int index);

typedef struct Ints {
  int count;
  const int64_t *items;
} Ints;

// An attribute of another type declines the node. Lists that are absent are empty.
const OnnxAttr *attr_find(Lowering *l, const char *name, AttrType type);  // or NULL
int64_t attr_int(Lowering *l, const char *name, int64_t fallback);
double attr_float(Lowering *l, const char *name, double fallback);
const char *attr_string(Lowering *l, const char *name, const char *fallback);
Ints attr_ints(Lowering *l, const char *name);
// The place of a string attribute among `choices`, which end with NULL. The first is the default.
int attr_choice(Lowering *l, const char *name, const char *const *choices);
// For an attribute that cannot change the result, such as a hint.
void attr_ignore(Lowering *l, const char *name);

_Noreturn void decline(Lowering *l, const char *format, ...) PRINTF(2, 3);
void claim(Lowering *l);

// ---- Values: only after the claim.

Node *input(Lowering *l, int index);
Node *optional_input(Lowering *l, int index);     // or NULL
Value input_value(Lowering *l, int index);        // of any kind
void output(Lowering *l, int index, Node *node);  // does nothing if the model leaves it out
void output_value(Lowering *l, int index, Value value);
Node *tensor_node(Graph *g, const OnnxTensor *tensor);  // of an attribute

// The elements of a tensor of `dtype`, from its bytes as ONNX packs them, and the reverse.
Node *unpack_storage(Graph *g, Node *bytes, DType dtype, Shape shape);
Node *pack_storage(Graph *g, Node *x, DType dtype);

// ---- Reading values on the host. What comes from the device ends the segment; the function then
// runs again from its start, and these calls must come in the same order.

typedef struct Syms {
  int count;
  Sym **items;
} Syms;

Syms read_syms(Lowering *l, Node *x);  // integers, with no guard on their values
Sym *read_sym(Lowering *l, Node *x);   // of a tensor with one element
Shape read_shape(Lowering *l, Node *x);
Ints read_ints(Lowering *l, Node *x);  // the plan is tied to these values, as in the next two
int64_t read_int(Lowering *l, Node *x);
const double *read_doubles(Lowering *l, Node *x, int *out_count);
// `x` as an OP_HOST or a small constant: builders keep arithmetic on it on the host.
Node *read_node(Lowering *l, Node *x);
// Returns `x`. If a later read ends the segment, `x` is not computed a second time.
Node *keep(Lowering *l, Node *x);
void run_on_host(Lowering *l, HostCall call, Node **inputs, Node **out_outputs);

// A list of axes that older versions take as an attribute and newer ones as an input.
Ints axes_operand(Lowering *l, Ints attribute, int input_index);
uint32_t axes_set(Graph *g, Ints axes, int rank);  // raises on a repeat
