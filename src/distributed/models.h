// The world group, as a model's collective operators use it.
#pragma once

#include "onnx/communication.h"

extern const Communicator world_communicator;

// Fails if the graph is for another number of ranks than were started.
MUST_USE Status check_ranks(const OnnxGraph *graph);
