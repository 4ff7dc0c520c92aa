// Strided tensors in host memory. The IR's views only change a layout; kernels read any layout.
#pragma once

#include "base/arena.h"
#include "base/dtype.h"

typedef struct Layout {
  int rank;
  int64_t dims[MAX_RANK], strides[MAX_RANK];  // in elements
} Layout;

typedef struct View {
  char *data;
  DType dtype;
  struct Block *block;  // that holds the data; NULL if it outlasts the run and must not be written
  Layout layout;
} View;

Layout layout_dense(int rank, const int64_t *dims);
void layout_push(Layout *layout, int64_t dim, int64_t stride);
Layout layout_axes(const Layout *layout, int from, int to);
int64_t layout_count(const Layout *layout);
bool layout_is_dense(const Layout *layout);
// The same elements in the same order, with as few axes as can be, but at least one.
Layout layout_merged(const Layout *layout);
Layout layout_broadcast(const Layout *layout, const Layout *shape);
// Sets the strides with which `io_shape` names the same elements, if there are any.
bool layout_reshape(const Layout *layout, Layout *io_shape);

int64_t layout_offset(const Layout *layout, int64_t index);
// Those of `count` elements from `first` on. The layout is merged, as are all below.
void layout_offsets(const Layout *layout, int64_t first, int64_t count, int64_t *out_offsets);
void copy_out(const char *data, const Layout *layout, int size, int64_t first, int64_t count,
              void *out_elements);

static inline char *view_at(const View *view, int64_t offset) {
  return view->data + offset * dtype_size(view->dtype);
}

// Between views of one type and as many elements, on all workers.
void view_copy(const View *to, const View *from);
