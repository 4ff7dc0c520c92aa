// Leaves, views, and the steps that move elements of any type.
#include <string.h>

#include "cpu/steps.h"

enum { GATHERED_BY_TASK = 1 << 15 };

View run_leaf(Run *run, const Node *node, const View *const *in) {
  (void)in;
  if (node->op == OP_CONST)
    return (View){node->attrs.constant.data->device, node->dtype, NULL, run_shape(run, node)};
  View out = run_result(run);
  for (int64_t i = 0, count = layout_count(&out.layout); i < count; i++) {
    if (node->op == OP_IOTA && node->dtype == I64) {
      ((int64_t *)out.data)[i] = i;
      continue;
    }
    Scalar value =
        node->op == OP_HOST ? run_eval(run, node->elements[i]) : scalar_cast(i, I64, node->dtype);
    scalar_store(out.data, node->dtype, i, value);
  }
  return out;
}

View run_view(Run *run, const Node *node, const View *const *in) {
  const Attrs *attrs = &node->attrs;
  const Layout *source = &in[0]->layout;
  View out = {in[0]->data, node->dtype, in[0]->block, run_shape(run, node)};
  int64_t *strides = out.layout.strides;
  switch (node->op) {
    case OP_BROADCAST: out.layout = layout_broadcast(source, &out.layout); break;
    case OP_TRANSPOSE:
      for (int i = 0; i < source->rank; i++) strides[i] = source->strides[attrs->transpose.perm[i]];
      break;
    case OP_SLICE:
      for (int i = 0; i < source->rank; i++) {
        out.data = view_at(&out, run_eval(run, attrs->slice.start[i]) * source->strides[i]);
        strides[i] = out.layout.dims[i] > 1 ? source->strides[i] * attrs->slice.step[i] : 0;
      }
      break;
    case OP_WINDOWS:
      for (int i = 0; i < out.layout.rank; i++)
        strides[i] = out.layout.dims[i] > 1 ? source->strides[i - (i > attrs->windows.axis)] : 0;
      strides[attrs->windows.axis] *= run_eval(run, attrs->windows.stride);
      strides[attrs->windows.axis + 1] *= run_eval(run, attrs->windows.dilation);
      break;
    default:  // the same elements in the same order
      if (layout_is_dense(source) || layout_reshape(source, &out.layout)) break;
      out = run_result(run);
      view_copy(&out, in[0]);
  }
  return out;
}

View run_concat(Run *run, const Node *node, const View *const *in) {
  int64_t axis = node->attrs.concat.axis;
  View out = run_result(run), part = out;
  for (int i = 0; i < node->count; i++) {
    part.layout.dims[axis] = in[i]->layout.dims[axis];
    view_copy(&part, in[i]);
    part.data = view_at(&part, part.layout.dims[axis] * part.layout.strides[axis]);
  }
  return out;
}

static void fill(View part, int axis, int64_t first, int64_t count, const void *filler) {
  if (!count) return;
  part.data = view_at(&part, first * part.layout.strides[axis]);
  part.layout.dims[axis] = count;
  view_copy(&part,
            &(View){(char *)filler, part.dtype, .layout = {1, {layout_count(&part.layout)}}});
}

void pad_into(const View *to, const View *x, const int64_t *before, const void *filler) {
  View inner = *to;
  for (int i = 0; i < to->layout.rank; i++) {
    int64_t end = before[i] + x->layout.dims[i];
    fill(inner, i, 0, before[i], filler);
    fill(inner, i, end, to->layout.dims[i] - end, filler);
    inner.data = view_at(&inner, before[i] * inner.layout.strides[i]);
    inner.layout.dims[i] = x->layout.dims[i];
  }
  view_copy(&inner, x);
}

View run_pad(Run *run, const Node *node, const View *const *in) {
  Layout shape = run_shape(run, node);
  if (layout_count(&shape) == layout_count(&in[0]->layout)) return *in[0];
  int64_t before[MAX_RANK] = {0};
  for (int i = 0; i < shape.rank; i++) before[i] = run_eval(run, node->attrs.pad.before[i]);
  View out = run_result(run);
  pad_into(&out, in[0], before, in[1]->data);
  return out;
}

static inline int64_t index_at(const View *indices, int64_t i) {
  return indices->dtype == I64 ? ((const int64_t *)indices->data)[i]
                               : scalar_load(indices->data, indices->dtype, i);
}

// Each index, under each outer position, picks one row.
typedef struct {
  View indices;
  const char *x;
  char *out;
  Layout outer, row;
  int64_t stride, index_count, row_size, rows, rows_by_task;
  int size;
} Gather;

static void gather_rows(void *context, size_t task) {
  const Gather *g = context;
  int64_t first = (int64_t)task * g->rows_by_task, end = min64(first + g->rows_by_task, g->rows);
  int64_t outer = first / g->index_count, i = first % g->index_count, bytes = g->row_size * g->size;
  bool is_dense = layout_is_dense(&g->row);
  for (int64_t row = first; row < end; outer++, i = 0) {
    const char *x = g->x + layout_offset(&g->outer, outer) * g->size;
    for (; i < g->index_count && row < end; i++, row++) {
      const char *from = x + index_at(&g->indices, i) * g->stride * g->size;
      if (!is_dense) {
        copy_out(from, &g->row, g->size, 0, g->row_size, g->out + row * bytes);
      } else if (bytes == sizeof(float)) {
        memcpy(g->out + row * bytes, from, sizeof(float));
      } else {
        memcpy(g->out + row * bytes, from, bytes);
      }
    }
  }
}

View run_gather(Run *run, const Node *node, const View *const *in) {
  int axis = (int)node->attrs.gather.axis;
  const Layout *source = &in[0]->layout;
  Layout row = layout_axes(source, axis + 1, source->rank);
  if (!axis && !in[1]->layout.rank)  // as when a loop takes its expert or its token
    return (View){view_at(in[0], index_at(in[1], 0) * source->strides[0]), node->dtype,
                  in[0]->block, row};
  View out = run_result(run);
  Gather g = {run_dense(run, in[1]),        in[0]->data,         out.data,
              layout_axes(source, 0, axis), layout_merged(&row), source->strides[axis],
              layout_count(&in[1]->layout), layout_count(&row),  .size = dtype_size(node->dtype)};
  g.rows = layout_count(&g.outer) * g.index_count;
  g.rows_by_task = ceil_div(GATHERED_BY_TASK, g.row_size);
  workers_run(ceil_div(g.rows, g.rows_by_task), gather_rows, &g);
  return out;
}

// On one thread, as the order of the updates counts.
static void scatter_into(Run *run, Op combine, const View *out, const View *indices,
                         const View *updates) {
  int64_t count = layout_count(&indices->layout), row = out->layout.strides[0];
  int64_t size = dtype_size(out->dtype), most = REGISTER_BYTES / sizeof(Scalar);
  for (int64_t i = 0; i < count; i++) {
    char *to = out->data + index_at(indices, i) * row * size;
    const char *from = updates->data + i * row * size;
    if (combine == SCATTER_REPLACE) memcpy(to, from, row * size);
    for (int64_t done = 0; combine != SCATTER_REPLACE && done < row; done += most) {
      int64_t n = min64(most, row - done);
      Register old, update;
      run->code->widen(out->dtype, to + done * size, &old, n);
      run->code->widen(out->dtype, from + done * size, &update, n);
      lanes_apply(run->code, combine, out->dtype, out->dtype, (const void *[]){&old, &update, &old},
                  &old, n);
      run->code->narrow(out->dtype, &old, to + done * size, n);
    }
  }
}

View run_scatter(Run *run, const Node *node, const View *const *in) {
  Op combine = (Op)node->attrs.scatter.combine;
  View indices = run_dense(run, in[1]), updates = run_dense(run, in[2]);
  if (combine != SCATTER_REPLACE && dtype_is_half(node->dtype)) {
    View x = run_as_floats(run, in[0]);
    updates = run_as_floats(run, &updates);
    scatter_into(run, combine, &x, &indices, &updates);
    return run_narrowed(run, &x);
  }
  View out = run_may_overwrite(run, in, 0) ? run_dense(run, in[0]) : run_result(run);
  if (out.data != in[0]->data) view_copy(&out, in[0]);
  scatter_into(run, combine, &out, &indices, &updates);
  return out;
}
