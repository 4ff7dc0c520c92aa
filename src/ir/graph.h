// The IR: immutable, interned nodes with symbolic shapes.
//
// A Graph is the pool that holds the nodes and symbols of one plan, in one arena. Builders
// (build.h, fused.h) raise on that arena when their operands do not fit. Once a plan is compiled
// its graph is only read, from any thread.
#pragma once

#include "ir/sym.h"

typedef struct Node Node;

// Limits on tensors: MLX holds a dimension in 32 bits.
#define MAX_DIMENSION INT32_MAX
#define MAX_ELEMENTS ((int64_t)1 << 40)

// The most samples in one bin of a region of an image.
enum { MAX_BIN_SAMPLES = 1 << 24 };

// Tensors up to this size are folded on the host while the graph is built.
enum { MAX_FOLDED = 64 };

typedef struct Shape {
  int rank;
  Sym *dim[MAX_RANK];
} Shape;

typedef VEC(Node *) NodeList;

// A closed function: its results depend on nothing but its arguments and leaves.
typedef struct Region {
  NodeList args, results;
} Region;

// Dense elements that never change. Their owner outlives the graph.
typedef struct Constant {
  uint64_t key;  // tells it from every other constant of the session
  size_t bytes;
  const void *host;  // NULL for a large one whose only copy is on the device
  void *device;      // where the back end reads it; for a table, set when the plan is compiled
  double unit;       // not 0 where the back end holds the elements in a form of its own
} Constant;

// The attributes of each operation, as ops.def lists them. Every field is 8 bytes.
typedef union Attrs {
  int64_t words[2 * MAX_RANK];
  struct {
    int64_t number;
  } arg;
  struct {
    Constant *data;
  } constant;
  struct {
    const char *what, *origin;
    Sym *limit;
    int64_t harmless;
  } check;
  struct {
    int64_t perm[MAX_RANK];
  } transpose;
  struct {
    Sym *start[MAX_RANK];
    int64_t step[MAX_RANK];
  } slice;
  struct {
    int64_t axis;
    Sym *stride, *dilation;
  } windows;
  struct {
    int64_t axis;
  } concat, gather, argsort;
  struct {
    Sym *before[MAX_RANK];
  } pad;
  struct {
    int64_t combine, axes;
  } reduce;
  struct {
    int64_t axis, smallest;
  } argmax;
  struct {
    int64_t combine, axis, reverse, exclusive;
  } cumulate;
  struct {
    int64_t combine, sorted;
    Sym *group;
  } scatter;
  struct {
    int64_t cell, reverse;
  } recurrence;
  struct {
    int64_t averages, half_pixel, ratio;
    double scale;
  } roi_align;
  struct {
    int64_t zeros;
  } bilinear;
  struct {
    Region *body;
    Sym *trips;
    int64_t carried;
  } loop;
  struct {
    int64_t result;
  } pick;
  struct {
    const char *name;
    int64_t call, settings[2];
    double number;
    Sym *groups;
  } native;
  struct {
    double epsilon;
    int64_t centered, scaled, shifted;
  } norm;
  struct {
    double scale;
    int64_t causal, zero_rows, replaces;
  } attention;
  struct {
    Sym *longest;
    double scale, softcap;
    int64_t window, causal;
    double epsilons[2];
  } cached_attention;  // also of OP_APPEND_ATTEND
  struct {
    int64_t bits, block, is_normed;
    double epsilon;
    const char *gating;
  } thin_linear;
  struct {
    double largest_gain;
    int64_t keeps_sum, addend_start;
    double epsilon;  // of OP_NORMED
  } folded;
  struct {
    int64_t groups, stride[3], dilation[3];
    Sym *before[3];
  } conv;
  struct {
    int64_t seeded, seed, site;
  } random;
  struct {
    int64_t inverts;
  } eliminate;
  struct {
    int64_t bits;
  } unpack;
  struct {
    int64_t is_dynamic;
  } quantize;
  struct {
    double scale;
    int64_t has_beta, normalizes, value_major, captured;
    double epsilon;
  } gated_delta;
  struct {
    int64_t dilation, activates;
  } causal_conv;
  struct {
    int64_t exponential;
  } selective_scan;
  struct {
    int64_t bits, block, has_zeros, has_bias;
  } packed_linear;
  struct {
    Sym *groups;
  } group;
  struct {
    int64_t bits, block, has_zeros, has_bias, sorted;
    double alpha, beta, limit;  // of OP_EXPERT_SWIGLU
  } expert_linear;
  struct {
    int64_t bits, axis, block;
  } dequantize;
} Attrs;

struct Node {
  Op op;
  DType dtype;  // DTYPE_NONE for a node with several results, which are read through OP_PICK
  Shape shape;
  int count;  // of operands
  Node **in;
  Attrs attrs;
  Sym **elements;  // of OP_HOST
  // The fields above identify it.
  int id;              // above that of each operand
  const char *origin;  // the model's node that first gave rise to it, for messages
};

typedef enum { CLASS_LEAF, CLASS_MAP, CLASS_VIEW, CLASS_MOVE, CLASS_WHOLE } OpClass;

typedef struct OpInfo {
  const char *name;
  OpClass class;
  const char *attributes;
  // The same value in simpler nodes. For several results, `node` is the OP_PICK.
  Node *(*decompose)(Graph *g, Node *node);
} OpInfo;

extern const OpInfo op_info[OP_COUNT];

// One field of an operation's attributes.
typedef struct AttrField {
  const char *name;
  int name_length;
  char kind;
  int first, words;  // its place in Attrs.words
  bool per_axis;
  const char *rest;
} AttrField;

// Steps `field`, zeroed at first, to the next field of `op`.
bool attr_next(Op op, AttrField *field);

// The operand whose memory the result may overwrite, when nothing else needs it; or -1.
int op_overwrites(Op op);

struct Graph {
  Arena *arena;
  Symbols symbols;
  Map nodes, tables, check_origins;
  int node_count, arg_count, site_count;
  const char *origin;  // given to new nodes
  // Effects are threaded through this node, so that they are not merged, dropped or reordered.
  // Its elements are uint64 {how often the session has drawn, the session's entropy}.
  Node *token;
  // Set by whoever traces. It makes the first token when one is needed, and turns an argument that
  // is at hand on the host into an OP_HOST (with `commit` false it only says whether it could).
  // `keeps` says whether the back end runs a node as it is.
  struct GraphInputs {
    Node *(*token)(void *context);
    Node *(*to_host)(void *context, Node *arg, bool commit);
    bool (*keeps)(void *context, Node *node);
    void *context;
  } inputs;
};

// Raises an error: the model or its inputs are wrong.
_Noreturn void ir_fail(Graph *g, const char *format, ...) PRINTF(2, 3);
// Raises an error: they are legal, but past a limit of ours.
_Noreturn void ir_refuse(Graph *g, const char *format, ...) PRINTF(2, 3);

// The node that `proto` describes, or a simpler one with its value. Checks the size limits.
Node *ir_node(Graph *g, const Node *proto);
// `node` on other operands of the same types.
Node *ir_rebuild(Graph *g, const Node *node, Node **operands);
Node *ir_rebuild_on(Graph *g, const Node *node, Node *first);  // the other operands stay

// ---- Shapes

#define SHAPE(...) ((Shape){(int)(sizeof((Sym *[]){__VA_ARGS__}) / sizeof(Sym *)), {__VA_ARGS__}})
#define SCALAR_SHAPE ((Shape){0})

static inline int ir_rank(const Node *x) { return x->shape.rank; }
Sym *ir_dim(Graph *g, const Node *x,
            int64_t axis);                      // negative from the end; raises if there is none
Sym *ir_size(Graph *g, const Node *x);          // its number of elements
int ir_axis(Graph *g, int64_t axis, int rank);  // from 0; raises if it is out of range

Shape shape_of_ints(Graph *g, const int64_t *dims, int rank);
void shape_push(Graph *g, Shape *shape, Sym *dim);
void shape_extend(Graph *g, Shape *shape, const Shape *source, int from, int to);
Sym *shape_product(Graph *g, const Shape *shape, int from, int to);
Shape shape_broadcast(Graph *g, const Shape *a, const Shape *b);
bool shape_same(const Shape *a, const Shape *b);  // in every run
bool shape_guard_equal(Graph *g, const Shape *a, const Shape *b);
bool shape_is_static(const Shape *shape);
bool shape_is_empty(const Shape *shape);      // of a node, it is the same in every run
int64_t shape_count_now(const Shape *shape);  // in the run being traced: for heuristics only
int64_t shape_eval(const Shape *shape, Bindings *bindings, int64_t *out_dims);  // gives the count
const char *shape_text(Graph *g, const Shape *shape);  // "[2, 3]", for messages
// These give `x`, or raise with a message that calls it `name`.
Node *require_rank(Graph *g, Node *x, int rank, const char *name);
Node *require_shape(Graph *g, Node *x, Shape shape, const char *name);

// ---- Traversal

// The nodes that the results need, each after its operands. It stops at the region's arguments.
NodeList region_order(Graph *g, const Region *region);
NodeList region_order_from(Graph *g, const Region *region, int first_id);  // none that is older
Region *node_region(const Node *node);                                     // or NULL

// The text form. Raises STATUS_INTERNAL from `region_verify` if an invariant is broken.
void region_print(Graph *g, const Region *region, Text *text);
void region_verify(Graph *g, const Region *region);
