// Elements as lanes (vector.h): loading them, and every elementwise operation on them. What has no
// vector code takes the C library's function, or the IR's own definition.
#include <math.h>
#include <string.h>

#include "cpu/steps.h"

enum { CONVERTED_BY_TASK = 1 << 16 };

int lane_size(DType dtype) { return dtype == I64 || dtype == U64 || dtype == U32 ? 8 : 4; }

// The elements where they lie, if that is side by side; else a copy in `spare`.
static const void *gather(const View *view, int64_t first, int64_t count, Register *spare) {
  const Layout *layout = &view->layout;
  int size = dtype_size(view->dtype), last = layout->rank - 1;
  if (layout->strides[last] == 1 &&
      (!last || first % layout->dims[last] + count <= layout->dims[last]))
    return view->data + layout_offset(layout, first) * size;
  copy_out(view->data, layout, size, first, count, (void *)spare);
  return spare;
}

const void *lanes_load(const VectorCode *code, const View *view, int64_t first, int64_t count,
                       Register *spare) {
  if (dtype_size(view->dtype) == lane_size(view->dtype)) return gather(view, first, count, spare);
  Register narrow;
  code->widen(view->dtype, gather(view, first, count, &narrow), spare, count);
  return spare;
}

static Scalar lane_get(const void *lanes, DType dtype, int64_t i) {
  if (dtype_is_float(dtype)) return scalar_of_double(((const float *)lanes)[i]);
  return lane_size(dtype) == 4 ? ((const int32_t *)lanes)[i] : ((const int64_t *)lanes)[i];
}

static void lane_set(void *lanes, DType dtype, int64_t i, Scalar value) {
  if (dtype_is_float(dtype)) {
    ((float *)lanes)[i] = (float)scalar_as_double(value);
  } else if (lane_size(dtype) == 4) {
    ((int32_t *)lanes)[i] = (int32_t)value;
  } else {
    ((int64_t *)lanes)[i] = value;
  }
}

#define EACH(To, From, expression)      \
  for (int64_t i = 0; i < count; i++) { \
    From x = ((const From *)in[0])[i];  \
    ((To *)out)[i] = (To)(expression);  \
  }                                     \
  return true

static bool cast_lanes(DType from, DType to, const void *const *in, void *out, int64_t count) {
  bool from_float = dtype_is_float(from), to_float = dtype_is_float(to);
  bool from_long = lane_size(from) == 8, to_long = lane_size(to) == 8;
  if (to == BOOL && !from_long) {
    if (from_float) {
      EACH (int32_t, float, x != 0)
        ;
    }
    EACH (int32_t, int32_t, x != 0)
      ;
  }
  if (to == BOOL || from == U64 || (from_float && to_long)) return false;
  if (from_float == to_float && from_long == to_long) {
    memmove(out, in[0], count * lane_size(to));
    return true;
  }
  if (from_float) {
    for (int64_t i = 0; i < count; i++)
      if (!(fabsf(((const float *)in[0])[i]) < 0x1p31F)) return false;
    EACH (int32_t, float, x)
      ;
  }
  if (to_float && from_long) {
    EACH (float, int64_t, x)
      ;
  }
  if (to_float) {
    EACH (float, int32_t, x)
      ;
  }
  if (to_long) {
    EACH (int64_t, int32_t, x)
      ;
  }
  EACH (int32_t, int64_t, x)
    ;
}

static bool call_library(Op op, const void *const *in, void *out, int64_t count) {
  static float (*const functions[OP_COUNT])(float) = {
      [OP_SQRT] = sqrtf, [OP_LOG] = logf,     [OP_SIN] = sinf,
      [OP_COS] = cosf,   [OP_LOG1P] = log1pf, [OP_EXPM1] = expm1f};
  if (op == OP_POW) {
    EACH (float, float, powf(x, ((const float *)in[1])[i]))
      ;
  }
  if (!functions[op]) return false;
  EACH (float, float, functions[op](x))
    ;
}

static bool apply_quickly(const VectorCode *code, Op op, DType operand, DType result,
                          const void *const *in, void *out, int64_t count) {
  if (op == OP_CAST) return cast_lanes(operand, result, in, out, count);
  if (dtype_is_float(operand))
    return code->map_floats(op, in, out, count) || call_library(op, in, out, count);
  if (op == OP_NOT && operand == BOOL) {
    EACH (int32_t, int32_t, !x)
      ;
  }
  if (operand == U64 && op == OP_SHR) {
    EACH (uint64_t, uint64_t, x >> ((const uint64_t *)in[1])[i] % 64)
      ;
  }
  if (operand == U64 && (op == OP_MIN || op == OP_MAX || op == OP_LT || op == OP_LE)) return false;
  if (operand == BOOL && op == OP_ADD) op = OP_OR;
  return (lane_size(operand) == 4 ? code->map_words : code->map_longs)(op, in, out, count);
}

void lanes_apply(const VectorCode *code, Op op, DType operand, DType result, const void *const *in,
                 void *out, int64_t count) {
  if (!apply_quickly(code, op, operand, result, in, out, count)) {
    for (int64_t i = 0; i < count; i++)
      lane_set(out, result, i,
               scalar_apply(op, operand, result, lane_get(in[0], operand, i),
                            lane_get(in[1], operand, i), 0));
  } else if (dtype_is_integer(result) && dtype_size(result) < lane_size(result)) {
    Register wrapped;
    code->narrow(result, out, &wrapped, count);
    code->widen(result, &wrapped, out, count);
  }
}

// ---- Whole tensors as float32

typedef struct {
  const VectorCode *code;
  View from, to;  // one is float32, and `to` is dense
  int64_t count;
} Conversion;

static void convert_part(void *context, size_t task) {
  const Conversion *c = context;
  int64_t first = (int64_t)task * CONVERTED_BY_TASK, most = REGISTER_BYTES / sizeof(float);
  for (int64_t end = min64(first + CONVERTED_BY_TASK, c->count); first < end; first += most) {
    Register spare;
    int64_t count = min64(most, end - first);
    const void *lanes = lanes_load(c->code, &c->from, first, count, &spare);
    if (dtype_is_integer(c->from.dtype)) {
      cast_lanes(c->from.dtype, F32, &lanes, view_at(&c->to, first), count);
    } else {
      c->code->narrow(c->to.dtype, lanes, view_at(&c->to, first), count);
    }
  }
}

static View convert(const Run *run, const View *from, View to) {
  Conversion conversion = {run->code, *from, to, layout_count(&to.layout)};
  conversion.from.layout = layout_merged(&from->layout);
  workers_run(ceil_div(conversion.count, CONVERTED_BY_TASK), convert_part, &conversion);
  return to;
}

View run_as_floats(Run *run, const View *view) {
  return view->dtype == F32 ? *view : convert(run, view, run_temporary(run, F32, &view->layout));
}

const float *run_dense_floats(Run *run, const View *view) {
  View floats = run_as_floats(run, view);
  return (const float *)run_dense(run, &floats).data;
}

View run_float_result(Run *run) {
  if (!dtype_is_half(run->step->node->dtype)) return run_result(run);
  Layout shape = run_shape(run, run->step->node);
  return run_temporary(run, F32, &shape);
}

View run_narrowed(Run *run, const View *floats) {
  return dtype_is_half(run->step->node->dtype) ? convert(run, floats, run_result(run)) : *floats;
}
