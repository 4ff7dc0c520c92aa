// A model as a flat list of instructions over numbered slots, so that a run can stop at any
// instruction and go on from it. An ONNX value's slot is its id; the others follow.
#pragma once

#include "onnx/registry.h"

typedef enum {
  DO_NODE,
  DO_BRANCH,      // to `target` if the condition is false
  DO_MERGE,       // ends `body` of a branch: sets the node's outputs, and goes to `target`
  DO_LOOP_ENTER,  // `target` is the DO_LOOP_EXIT
  DO_LOOP_TEST,   // goes on into the body, or to the DO_LOOP_EXIT at `target`
  DO_LOOP_NEXT,   // back to the DO_LOOP_TEST at `target`
  DO_LOOP_EXIT,
  DO_RETURN,
} InstructionKind;

// A loop's own slots, from `Instruction.slot`. The table is for its form to use. There is one value
// for each output of the node: what is carried, or the rows that have been stacked.
enum { LOOP_INDEX, LOOP_TRIPS, LOOP_CONDITION, LOOP_TABLE, LOOP_VALUES };

typedef struct Instruction {
  InstructionKind kind;
  const OnnxNode *node;
  const OnnxOp *op;
  const OnnxGraph *body;
  int target, slot;
} Instruction;

// The instructions between which a slot holds something that may still be needed.
typedef struct Life {
  int set, last_used;
} Life;

typedef struct Code {
  const OnnxModel *model;
  VEC(Instruction) instructions;
  VEC(Life) lives;  // by slot
  int saved_slot;   // the first of MAX_SAVED, for the lowering that stopped a segment
  int token_slot;
} Code;

// Every node must have been claimed. Raises on `arena`.
void code_init(Code *code, Arena *arena, const OnnxModel *model);

static inline bool code_is_live(const Code *code, int slot, int instruction) {
  return code->lives.items[slot].set < instruction &&
         instruction <= code->lives.items[slot].last_used;
}
