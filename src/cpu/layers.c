// Linear layers, matrix products and convolutions, as batches of products.
#include <string.h>

#include "cpu/product.h"
#include "cpu/steps.h"

enum { MOST_NIBBLE_ROWS = 8, NIBBLES_BY_TASK = 1 << 17, PRODUCTS_BY_TASK = 1 << 18 };

typedef struct {
  Product first;
  Layout left, right, out;  // where each product's parts are
  int64_t tasks_by_product, tasks, joined;
} Batch;

static void compute_batch(void *context, size_t index) {
  const Batch *b = context;
  Product p = b->first;
  int64_t task = (int64_t)index * b->joined;
  for (int64_t end = min64(task + b->joined, b->tasks); task < end; task++) {
    int64_t item = task / b->tasks_by_product;
    p.left = b->first.left + layout_offset(&b->left, item);
    if (item)
      p.right.data =
          b->first.right.data + layout_offset(&b->right, item) * dtype_size(p.right.dtype);
    p.out = b->first.out + layout_offset(&b->out, item);
    product_task(&p, task % b->tasks_by_product);
  }
}

static void run_batch(Batch *b) {
  Product *p = &b->first;
  p->rows = layout_merged(&p->rows), p->depth = layout_merged(&p->depth);
  b->tasks_by_product = product_tasks(p);
  b->tasks = b->tasks_by_product * layout_count(&b->out);
  int64_t outputs =
      ceil_div(max64(layout_count(&p->rows), TILE_ROWS) * p->columns, b->tasks_by_product);
  b->joined = ceil_div(ceil_div(PRODUCTS_BY_TASK, outputs), layout_count(&p->depth));
  workers_run(ceil_div(b->tasks, b->joined), compute_batch, b);
}

// The rows of `x` times `right`, as the step's value.
static View multiply_rows(Run *run, const View *x, Factor right, const View *bias) {
  View left = run_as_floats(run, x), out = run_float_result(run);
  int last = left.layout.rank - 1;
  int64_t columns = out.layout.dims[out.layout.rank - 1];
  run_batch(&(Batch){{run->code, (const float *)left.data, layout_axes(&left.layout, 0, last),
                      layout_axes(&left.layout, last, last + 1), right, columns,
                      bias ? run_dense_floats(run, bias) : NULL, (float *)out.data, columns}});
  return run_narrowed(run, &out);
}

// A view with a stride of 1 along one of its last two axes.
static View as_matrices(Run *run, const View *view) {
  const int64_t *strides = view->layout.strides + view->layout.rank - 2;
  return strides[0] == 1 || strides[1] == 1 ? *view : run_dense(run, view);
}

View run_linear(Run *run, const Node *node, const View *const *in) {
  View w = as_matrices(run, in[1]);
  return multiply_rows(run, in[0],
                       (Factor){w.data, w.dtype, w.layout.strides[1], w.layout.strides[0]},
                       node->count > 2 ? in[2] : NULL);
}

View run_matmul(Run *run, const Node *node, const View *const *in) {
  int axes = ir_rank(node) - 2;
  View w = as_matrices(run, in[1]);
  Factor right = {w.data, w.dtype, w.layout.strides[axes], w.layout.strides[axes + 1]};
  Layout rights = layout_axes(&w.layout, 0, axes);
  if (layout_count(&rights) == 1) return multiply_rows(run, in[0], right, NULL);
  View x = run_as_floats(run, in[0]), out = run_float_result(run);
  Layout lefts = layout_axes(&x.layout, 0, axes), outs = layout_axes(&out.layout, 0, axes);
  int64_t columns = out.layout.dims[axes + 1];
  run_batch(&(Batch){{run->code, (const float *)x.data, layout_axes(&x.layout, axes, axes + 1),
                      layout_axes(&x.layout, axes + 1, axes + 2), right, columns, NULL,
                      (float *)out.data, columns},
                     layout_broadcast(&lefts, &outs),
                     layout_broadcast(&rights, &outs),
                     outs});
  return run_narrowed(run, &out);
}

// ---- Quantized weights

typedef struct {
  const VectorCode *code;
  const Quantized *weight;
  const float *x, *bias;
  float *out;
  int64_t rows, columns, padded_depth, columns_by_task;
} NibbleProduct;

static void dot_nibbles(void *context, size_t task) {
  const NibbleProduct *p = context;
  int64_t first = (int64_t)task * p->columns_by_task;
  int64_t count = min64(p->columns_by_task, p->columns - first);
  for (int64_t row = 0; row < p->rows; row++) {
    float *out = p->out + row * p->columns + first;
    p->code->dot_nibbles(p->weight, p->x + row * p->padded_depth, first, count, out);
    for (int64_t i = 0; p->bias && i < count; i++) out[i] += p->bias[first + i];
  }
}

// A few rows are multiplied straight from the packed bytes.
static View multiply_nibbles(Run *run, const View *x, const Quantized *weight, const View *bias) {
  int64_t depth = x->layout.dims[x->layout.rank - 1], rows = layout_count(&x->layout) / depth;
  int64_t padded = weight->blocks * weight->block, lanes = run->code->lanes;
  const float *from = run_dense_floats(run, x);
  float *sorted = (float *)run_temporary(run, F32, &(Layout){2, {rows, padded}}).data;
  if (padded > depth) memset(sorted, 0, rows * padded * sizeof *sorted);
  for (int64_t row = 0; row < rows; row++)
    for (int64_t k = 0; k < depth; k++) {
      int64_t inner = k & (2 * lanes - 1);
      sorted[row * padded + k - inner + (inner >> 1) + (inner & 1) * lanes] = *from++;
    }
  View out = run_float_result(run);
  NibbleProduct p = {run->code,
                     weight,
                     sorted,
                     bias ? run_dense_floats(run, bias) : NULL,
                     (float *)out.data,
                     rows,
                     layout_count(&out.layout) / rows,
                     padded,
                     (int64_t)align_up(ceil_div(NIBBLES_BY_TASK, padded), MOST_LANES)};
  workers_run(ceil_div(p.columns, p.columns_by_task), dot_nibbles, &p);
  return run_narrowed(run, &out);
}

View run_packed_linear(Run *run, const Node *node, const View *const *in) {
  PackedWeight w = packed_weight(node);
  Quantized weight = {(const uint8_t *)run_dense(run, in[1]).data,
                      .scales = run_dense_floats(run, in[2]), .bits = w.bits, .block = w.block,
                      .blocks = in[2]->layout.dims[1]};
  if (w.zeros && w.zeros->dtype == U8) {
    weight.packed_zeros = (const uint8_t *)run_dense(run, in[3]).data;
  } else if (w.zeros) {
    weight.zeros = run_dense_floats(run, in[3]);
  }
  const View *bias = packed_bias(node) ? in[node->count - 1] : NULL;
  const Layout *x = &in[0]->layout;
  if (w.bits == 4 && w.block % (2L * run->code->lanes) == 0 &&
      layout_count(x) <= MOST_NIBBLE_ROWS * x->dims[x->rank - 1])
    return multiply_nibbles(run, in[0], &weight, bias);
  return multiply_rows(run, in[0], (Factor){.quantized = &weight}, bias);
}

// ---- Convolution

// The input as float32 with its padding written out, so that every window lies inside.
static View padded_input(Run *run, const Node *node, const View *const *in, const Layout *out) {
  View x = run_as_floats(run, in[0]);
  Layout shape = x.layout;
  int64_t before[MAX_RANK] = {0};
  bool is_padded = false;
  for (int i = 1; i < shape.rank - 1; i++) {
    int64_t span = (out->dims[i] - 1) * node->attrs.conv.stride[i - 1] +
                   (in[1]->layout.dims[i] - 1) * node->attrs.conv.dilation[i - 1] + 1;
    before[i] = run_eval(run, node->attrs.conv.before[i - 1]);
    shape.dims[i] = max64(span, before[i] + shape.dims[i]);
    is_padded |= shape.dims[i] > x.layout.dims[i];
  }
  if (!is_padded) return x.layout.strides[shape.rank - 1] == 1 ? x : run_dense(run, &x);
  View padded = run_temporary(run, F32, &shape);
  pad_into(&padded, &x, before, &(float){0});
  return padded;
}

typedef struct {
  const VectorCode *code;
  DepthwiseLine first;
  Layout lines;
  int64_t pixels_by_task, tasks_by_line;
} Depthwise;

static void convolve_line(void *context, size_t task) {
  const Depthwise *d = context;
  DepthwiseLine line = d->first;
  int64_t number = (int64_t)task / d->tasks_by_line;
  int64_t pixel = (int64_t)task % d->tasks_by_line * d->pixels_by_task;
  line.x += layout_offset(&d->lines, number) + pixel * line.pixel_stride;
  line.out += (number * line.pixels + pixel) * line.channels;
  line.pixels = min64(d->pixels_by_task, line.pixels - pixel);
  d->code->depthwise(&line);
}

static void convolve_depthwise(Run *run, const View *x, const View *weight, const Layout *pixels,
                               const Layout *window, const View *out) {
  int64_t channels = weight->layout.dims[0], taps = layout_count(window);
  View by_tap = {weight->data, weight->dtype, NULL, {2, {taps, channels}, {1, taps}}};
  int64_t *offsets = (int64_t *)run_temporary(run, I64, &(Layout){1, {taps}}).data;
  layout_offsets(window, 0, taps, offsets);
  int last = pixels->rank - 1;
  Depthwise d = {run->code,
                 {(const float *)x->data, run_dense_floats(run, &by_tap), offsets, taps, channels,
                  pixels->dims[last], pixels->strides[last], (float *)out->data},
                 layout_axes(pixels, 0, last),
                 (int64_t)align_up(ceil_div(PRODUCTS_BY_TASK, taps * channels), 8)};
  d.tasks_by_line = ceil_div(d.first.pixels, d.pixels_by_task);
  workers_run(layout_count(&d.lines) * d.tasks_by_line, convolve_line, &d);
}

View run_conv(Run *run, const Node *node, const View *const *in) {
  View out = run_float_result(run), x = padded_input(run, node, in, &out.layout);
  View weight = run_dense(run, in[1]);
  int last = ir_rank(node) - 1;
  Layout pixels = layout_axes(&x.layout, 0, 1), window = {0};
  for (int i = 1; i < last; i++) {
    int64_t stride = x.layout.strides[i];
    layout_push(&pixels, out.layout.dims[i], stride * node->attrs.conv.stride[i - 1]);
    layout_push(&window, weight.layout.dims[i], stride * node->attrs.conv.dilation[i - 1]);
  }
  int64_t groups = node->attrs.conv.groups, channels = weight.layout.dims[last];
  int64_t filters = weight.layout.dims[0] / groups, depth = weight.layout.strides[0];
  if (groups > 1 && channels == 1 && filters == 1) {
    convolve_depthwise(run, &x, &weight, &pixels, &window, &out);
    return run_narrowed(run, &out);
  }
  layout_push(&window, channels, 1);
  run_batch(&(Batch){{run->code,
                      (const float *)x.data,
                      pixels,
                      window,
                      {weight.data, weight.dtype, 1, depth},
                      filters,
                      NULL,
                      (float *)out.data,
                      groups * filters},
                     {1, {groups}, {channels}},
                     {1, {groups}, {filters * depth}},
                     {1, {groups}, {filters}}});
  return run_narrowed(run, &out);
}
