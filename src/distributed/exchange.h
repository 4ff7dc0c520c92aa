// The operations of a group, on host memory; with NCCL, also on a GPU's.
//
// The engines move bytes blindly, so ranks first tell each other what they are about to do, and
// any difference is an error. Data then goes in pieces, which bounds the copies made on the way.
#pragma once

#include "distributed/group.h"

typedef enum {
  ALL_SUM,
  ALL_MAX,
  ALL_MIN,
  ALL_GATHER,
  SUM_SCATTER,
  ALL_TO_ALL,
  SEND,
  RECEIVE,
} Operation;

typedef struct Exchange {
  Operation operation;
  DType dtype;
  size_t count;  // of each rank's operand, or of what is received
  int64_t peer;
  const void *in;
  void *out;
  int64_t tag;  // tells apart calls that look alike
} Exchange;

MUST_USE Status exchange(Group *group, const Exchange *e);
