// The IR's operations, and what elementwise ones do to single elements.
#pragma once

#include "base/dtype.h"

typedef enum {
#define OP(NAME, ...) OP_##NAME,
#include "ir/ops.def"
#undef OP
  OP_COUNT
} Op;

// `operand` is the type of `a` (of `b` for OP_SELECT), `result` that of the answer.
Scalar scalar_apply(Op op, DType operand, DType result, Scalar a, Scalar b, Scalar c);

// The element that leaves others unchanged under OP_ADD, OP_MUL, OP_MIN or OP_MAX.
Scalar scalar_identity(Op combine, DType dtype);
