// What the passes need of a convolution node.
#pragma once

#include "ir/fused.h"

// `x`, with spatial axis `axis` of the node's input padded and split into outputs and taps.
Node *conv_windows(Graph *g, const Node *conv, Node *x, int axis);
// The factors of each group: [groups, output positions, depth] and [groups, depth, filters].
Node *conv_window_matrices(Graph *g, const Node *node);
Node *conv_filter_matrices(Graph *g, const Node *node);
// How many input channels matrix units take at a time: 16 bytes, or with one tap at most 8.
int64_t conv_channel_run(Graph *g, const Node *conv);
