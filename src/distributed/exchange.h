// The operations of a group, on host memory; with NCCL, also on a GPU's.
//
// The engines move bytes blindly, so ranks first tell each other what they are about to do, and
// any difference is an error. Data then goes in pieces, which bounds the copies made on the way.
#pragma once

#include "distributed/group.h"
#include "onnx/communication.h"

MUST_USE Status exchange(Group *group, const Exchange *e);
