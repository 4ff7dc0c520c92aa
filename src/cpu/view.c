#include "cpu/view.h"

#include <string.h>

#include "base/workers.h"

enum { COPIED_BY_TASK = 1 << 16 };

Layout layout_dense(int rank, const int64_t *dims) {
  Layout layout = {rank};
  for (int64_t i = rank - 1, stride = 1; i >= 0; stride *= dims[i--])
    layout.dims[i] = dims[i], layout.strides[i] = stride;
  return layout;
}

void layout_push(Layout *layout, int64_t dim, int64_t stride) {
  layout->dims[layout->rank] = dim;
  layout->strides[layout->rank++] = stride;
}

Layout layout_axes(const Layout *layout, int from, int to) {
  Layout part = {0};
  for (int i = from; i < to; i++) layout_push(&part, layout->dims[i], layout->strides[i]);
  return part;
}

int64_t layout_count(const Layout *layout) {
  int64_t count = 1;
  for (int i = 0; i < layout->rank; i++) count *= layout->dims[i];
  return count;
}

bool layout_is_dense(const Layout *layout) {
  for (int64_t i = layout->rank - 1, stride = 1; i >= 0; stride *= layout->dims[i--])
    if (layout->dims[i] > 1 && layout->strides[i] != stride) return false;
  return true;
}

Layout layout_merged(const Layout *layout) {
  Layout merged = {0};
  for (int i = 0; i < layout->rank; i++) {
    int64_t dim = layout->dims[i], stride = layout->strides[i];
    if (dim == 1) continue;
    if (merged.rank && merged.strides[merged.rank - 1] == dim * stride)
      dim *= merged.dims[--merged.rank];
    layout_push(&merged, dim, stride);
  }
  if (!merged.rank) layout_push(&merged, 1, 1);
  return merged;
}

Layout layout_broadcast(const Layout *layout, const Layout *shape) {
  Layout spread = *shape;
  for (int i = 0, own = layout->rank - shape->rank; i < shape->rank; i++, own++)
    spread.strides[i] = own >= 0 && layout->dims[own] > 1 ? layout->strides[own] : 0;
  return spread;
}

bool layout_reshape(const Layout *layout, Layout *io_shape) {
  Layout rest = layout_merged(layout);
  for (int i = io_shape->rank - 1, axis = rest.rank - 1; i >= 0; i--) {
    int64_t dim = io_shape->dims[i];
    if (rest.dims[axis] == 1 && axis) axis--;
    if (rest.dims[axis] % dim) return false;
    io_shape->strides[i] = rest.strides[axis];
    rest.dims[axis] /= dim, rest.strides[axis] *= dim;
  }
  return true;
}

int64_t layout_offset(const Layout *layout, int64_t index) {
  int64_t offset = 0;
  for (int i = layout->rank - 1; i > 0 && index; index /= layout->dims[i--])
    offset += index % layout->dims[i] * layout->strides[i];
  return index ? offset + index * layout->strides[0] : offset;
}

// Walks a layout by runs along its last axis.
typedef struct {
  const Layout *layout;
  int64_t at[MAX_RANK];
  int64_t offset, stride, left;  // of the current run
} Cursor;

static inline void cursor_init(Cursor *c, const Layout *layout, int64_t index) {
  int last = layout->rank - 1;
  c->layout = layout, c->offset = 0, c->stride = layout->strides[last];
  for (int i = last; i >= 0; i--) {
    bool carries = index >= layout->dims[i];
    c->at[i] = carries ? index % layout->dims[i] : index;
    index = carries ? index / layout->dims[i] : 0;
    c->offset += c->at[i] * layout->strides[i];
  }
  c->left = layout->dims[last] - c->at[last];
}

static inline void cursor_advance(Cursor *c, int64_t count) {
  const Layout *layout = c->layout;
  c->offset += count * c->stride;
  if (c->left -= count) return;
  c->left = layout->dims[layout->rank - 1];
  c->offset -= c->left * c->stride;
  for (int i = layout->rank - 2; i >= 0; i--) {
    c->offset += layout->strides[i];
    if (++c->at[i] < layout->dims[i]) return;
    c->offset -= layout->dims[i] * layout->strides[i];
    c->at[i] = 0;
  }
}

void layout_offsets(const Layout *layout, int64_t first, int64_t count, int64_t *out_offsets) {
  Cursor c;
  cursor_init(&c, layout, first);
  for (int64_t run; count; count -= run, cursor_advance(&c, run)) {
    run = min64(count, c.left);
    for (int64_t i = 0; i < run; i++) *out_offsets++ = c.offset + i * c.stride;
  }
}

#define COPY_EACH(size) \
  for (int64_t i = 0; i < count; i++, to += to_step, from += from_step) memcpy(to, from, size)

static inline void copy_run(char *to, int64_t to_step, const char *from, int64_t from_step,
                            int size, int64_t count) {
  enum { SHORT = 16 };
  if (to_step == size && from_step == size) {
    memcpy(to, from, count * size);
  } else if (to_step == size && !from_step && count > SHORT) {  // doubles what it has filled
    copy_run(to, size, from, 0, size, SHORT);
    for (int64_t done = SHORT; done < count; done *= 2)
      memcpy(to + done * size, to, min64(done, count - done) * size);
  } else if (size == 4) {
    COPY_EACH(4);
  } else if (size == 8) {
    COPY_EACH(8);
  } else if (size == 2) {
    COPY_EACH(2);
  } else {
    COPY_EACH(1);
  }
}

void copy_out(const char *data, const Layout *layout, int size, int64_t first, int64_t count,
              void *out_elements) {
  Cursor c;
  cursor_init(&c, layout, first);
  char *to = out_elements;
  for (int64_t run; count; count -= run, to += run * size, cursor_advance(&c, run)) {
    run = min64(count, c.left);
    copy_run(to, size, data + c.offset * size, c.stride * size, size, run);
  }
}

typedef struct {
  char *to;
  const char *from;
  Layout to_layout, from_layout;
  int64_t count;
  int size;
} Copy;

static void copy_part(void *context, size_t index) {
  const Copy *c = context;
  int64_t first = (int64_t)index * COPIED_BY_TASK, count = min64(COPIED_BY_TASK, c->count - first);
  Cursor to, from;
  cursor_init(&to, &c->to_layout, first);
  cursor_init(&from, &c->from_layout, first);
  for (int64_t run; count; count -= run, cursor_advance(&to, run), cursor_advance(&from, run)) {
    run = min64(count, min64(to.left, from.left));
    copy_run(c->to + to.offset * c->size, to.stride * c->size, c->from + from.offset * c->size,
             from.stride * c->size, c->size, run);
  }
}

void view_copy(const View *to, const View *from) {
  Copy copy = {to->data,
               from->data,
               layout_merged(&to->layout),
               layout_merged(&from->layout),
               layout_count(&to->layout),
               dtype_size(to->dtype)};
  workers_run(ceil_div(copy.count, COPIED_BY_TASK), copy_part, &copy);
}
