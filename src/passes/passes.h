// The passes between tracing and a back end. Each replaces the results of a region.
#pragma once

#include "ir/graph.h"

// Whether a back end runs, as it is, a node that could also be decomposed.
typedef bool Keeps(const void *context, Graph *g, Node *node);

// Finds the fused nodes in what exporters spell out.
void pass_fuse(Graph *g, Region *region, Keeps *keeps, const void *context);
// Its parts.
void fuse_scans(Graph *g, Region *region);
void fuse_packed(Graph *g, Region *region);
void fuse_unit_lengths(Graph *g, Region *region);
void fuse_quantized(Graph *g, Region *region, Keeps *keeps, const void *context);
void arrange_quantized(Graph *g, Region *region);
void fuse_norms(Graph *g, Region *region);
void fuse_attention(Graph *g, Region *region);
void fuse_linears(Graph *g, Region *region);
void keep_channels_first(Graph *g, Region *region);  // for a region of one convolution
void sink_transposes(Graph *g, Region *region);
void align_channels(Graph *g, Region *region);

// Computes `values`, which depend on constants alone, and sets `out_constants`. `keys` identify
// the values across the plans of a session.
typedef void ComputeConstants(void *context, NodeList values, const uint64_t *keys,
                              Constant **out_constants);

// Replaces what depends on weights alone, and is no larger than they are, by its value.
void pass_hoist(Graph *g, Region *region, ComputeConstants *compute, void *context);

// Decomposes each node that has a decomposition and that `keeps` does not want.
void pass_decompose(Graph *g, Region *region, Keeps *keeps, const void *context);
