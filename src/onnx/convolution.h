// What convolutions and pools share: the attributes of a sliding window, and the operations
// themselves on tensors laid out as in ONNX, [batch, channels, spatial..].
#pragma once

#include "onnx/registry.h"

typedef enum { PAD_EXPLICIT, PAD_VALID, PAD_SAME_UPPER, PAD_SAME_LOWER } AutoPad;

// A list that is empty has its default on every axis.
typedef struct Window {
  Ints kernel, strides, dilations, pads;
  AutoPad auto_pad;
  bool ceil_mode;  // of a pool
  int64_t groups;  // of a convolution
} Window;

// Before the claim. Both read kernel_shape, strides, dilations, pads and auto_pad.
Window convolution_attributes(Lowering *l);  // and group
Window pool_attributes(Lowering *l);         // and ceil_mode

// The window along one axis.
typedef struct WindowAxis {
  Sym *size, *taps, *span;  // `span` is how far the taps reach, with their dilation
  Sym *before, *after;      // padding
  int64_t stride, dilation;
} WindowAxis;

int spatial_axes(Graph *g, const Node *x);  // raises if there is none
// Entry `index` of the attribute `name`, which has `count` entries or none. `lowest` is the least
// that it may be, and its default.
int64_t window_setting(Graph *g, const char *name, Ints list, int count, int index, int64_t lowest);
// Spatial axis `axis` of `axes`, over `size` elements. NULL `taps` are those of kernel_shape.
WindowAxis window_axis(Graph *g, const Window *window, int axis, int axes, Sym *size, Sym *taps);
Sym *window_count(Graph *g, const WindowAxis *along);  // how many fit; it may be negative
Sym *window_reach(Graph *g, const WindowAxis *along, Sym *outputs);  // how far so many windows span
// Splits `axis` into [outputs, taps]. What lies outside `x` is the scalar `filler`, or 0 for NULL.
Node *slide_window(Graph *g, Node *x, int axis, const WindowAxis *along, Sym *outputs,
                   Node *filler);

// A vector of one element for each channel, shaped to broadcast against `x`.
Node *per_channel(Graph *g, Node *vector, const Node *x);

// ---- Convolution

// The permutation of a WeightLayout: [out, in, taps..] is stored as [out, taps.., in].
bool inputs_last(const OnnxNode *node, int rank, int64_t *out_perm);

// With weight [out, in / groups, taps..] and bias [out] or NULL, all of one type.
Node *convolve(Graph *g, Node *x, Node *weight, Node *bias, const Window *window);
// As ir_conv, on any number of spatial axes, each of which `along` describes.
Node *convolve_channels_last(Graph *g, Node *x, Node *weight, int64_t groups,
                             const WindowAxis *along);

// ---- Pooling

// A window on an input.
typedef struct Pool {
  int axes;
  WindowAxis along[MAX_RANK];
  Sym *outputs[MAX_RANK];
} Pool;

Pool pool_over(Graph *g, const Node *x, const Window *window);
// Combines the elements of each window, as ir_reduce does. Padding has no effect on the result.
Node *pool_reduce(Graph *g, Op combine, Node *x, const Pool *pool);
Node *average_pool(Graph *g, Node *x, const Window *window, bool count_padding);
Node *global_average_pool(Graph *g, Node *x);
