// Activation functions, for their own operators and for those that name one in an attribute.
//
// Each gives the type of `x`, computes half precision in float32, and does not overflow on the way
// to a result that is in range.
#pragma once

#include "ir/build.h"

Node *activation_gelu(Graph *g, Node *x);
Node *activation_tanh_gelu(Graph *g, Node *x);
Node *activation_softplus(Graph *g, Node *x);
Node *activation_swish(Graph *g, Node *x, double alpha);  // x * sigmoid(alpha * x)
Node *activation_log_softmax(Graph *g, Node *x, int64_t axis);
// log(x). If `x` is the sum of a log-softmax that is spelled out, it is as accurate as that one.
Node *activation_log(Graph *g, Node *x);

typedef struct Activation Activation;

struct Activation {
  const char *name;  // of the ONNX operator
  Node *(*function)(Graph *g, Node *x, const Activation *self);
  int parameters;  // how many of the next two it uses
  double alpha, beta;
};

// The activation with its default parameters, or NULL. Case does not matter. Copy it to set them.
// Selu's are alpha and gamma, Shrink's lambd and bias, and Clip's min and max.
const Activation *activation_find(const char *name);
Node *activation_apply(Graph *g, const Activation *activation, Node *x);
