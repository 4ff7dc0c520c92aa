// A region as steps on the CPU: kernels of our own on the caller's threads, and MLX for the nodes
// that have none.
#pragma once

#include "cpu/pool.h"
#include "cpu/vector.h"
#include "runtime/backend.h"

typedef struct Schedule Schedule;

// Whether there is a kernel for a node that could also be decomposed.
bool cpu_keeps(const Node *node);

const Schedule *cpu_schedule(Graph *g, const Region *region);  // raises on the graph's arena
void cpu_describe(const Schedule *schedule, Text *text);

MUST_USE Status cpu_run(const Schedule *schedule, const VectorCode *code, Pool *pool,
                        const Options *options, const Call *call);
