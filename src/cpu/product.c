#include "cpu/product.h"

#include <string.h>

enum {
  PANEL_DEPTH =
      256,  // so many products of bytes sum to less than 2^24, which float32 holds exactly
  MOST_ROWS = 128 * TILE_ROWS,  // of a task, which lays out a panel once for all of them
  LEAST_ROWS = 32 * TILE_ROWS,  // down to which tasks shrink, while they are few
  ENOUGH_TASKS = 16,
  MOST_DOTTED_ROWS = 3,  // for so few, laying out costs more than it saves
  DOTTED_DEPTH = 1024,
  DOTTED_BY_TASK = 1 << 16,  // elements of the right factor
};

static bool is_along_depth(const Factor *f) { return f->quantized || f->depth_stride == 1; }

static bool is_dotted(const Product *p) {
  return layout_count(&p->rows) <= MOST_DOTTED_ROWS && is_along_depth(&p->right) &&
         layout_is_dense(&p->depth);
}

static int64_t columns_by_task(const Product *p) {
  return is_dotted(p) ? (int64_t)align_up(ceil_div(DOTTED_BY_TASK, p->depth.dims[0]), 4)
                      : p->code->panel_width;
}

static int64_t rows_by_task(const Product *p, int64_t panels) {
  int64_t rows = layout_count(&p->rows);
  int64_t parts = max64(ceil_div(rows, MOST_ROWS), min64(ENOUGH_TASKS / panels, rows / LEAST_ROWS));
  return (int64_t)align_up(ceil_div(rows, parts), TILE_ROWS);
}

int64_t product_tasks(const Product *p) {
  int64_t panels = ceil_div(p->columns, columns_by_task(p));
  return ceil_div(layout_count(&p->rows), rows_by_task(p, panels)) * panels;
}

// A stretch of one column, of a factor that lies along its depth.
static const float *read_column(const Product *p, int64_t column, int64_t first, int64_t count,
                                float *spare) {
  const Factor *f = &p->right;
  int64_t offset = column * f->column_stride + first;
  if (f->quantized) {
    p->code->dequantize(f->quantized, column, first, count, spare);
  } else if (f->dtype == F32) {
    return (const float *)f->data + offset;
  } else {
    p->code->to_floats(f->dtype, f->data + offset * dtype_size(f->dtype), spare, count);
  }
  return spare;
}

static void dot_columns(const Product *p, int64_t column, int64_t end) {
  _Alignas(64) float spare[4][DOTTED_DEPTH];
  int64_t rows = layout_count(&p->rows), depth = p->depth.dims[0], offsets[MOST_DOTTED_ROWS];
  layout_offsets(&p->rows, 0, rows, offsets);
  bool is_integer = dtype_is_integer(p->right.dtype);
  int64_t stretch = is_integer ? PANEL_DEPTH : DOTTED_DEPTH;
  for (; column < end; column += 4)
    for (int64_t first = 0; first < depth; first += stretch) {
      int64_t count = min64(stretch, depth - first), width = min64(4, end - column);
      const float *lines[4] = {0};
      for (int i = 0; i < 4; i++)
        lines[i] = i < width ? read_column(p, column + i, first, count, spare[i]) : lines[0];
      for (int64_t row = 0; row < rows; row++) {
        float sums[4], *out = p->out + row * p->out_stride + column;
        p->code->dot(p->left + offsets[row] + first, lines, count, sums);
        for (int i = 0; is_integer && i < width; i++)
          ((uint32_t *)out)[i] = (int32_t)sums[i] + (first ? ((uint32_t *)out)[i] : 0);
        for (int i = 0; !is_integer && i < width; i++)
          out[i] = sums[i] + (first ? out[i] : p->bias ? p->bias[column + i] : 0);
      }
    }
}

// Sets the tile's panel, whose size it has.
static void lay_out(const Product *p, int64_t column, int64_t first, float *panel, Tile *t) {
  const Factor *f = &p->right;
  int lanes = p->code->lanes;
  t->panel = panel, t->panel_stride = (int64_t)align_up(t->columns, lanes);
  if (is_along_depth(f)) {
    _Alignas(64) float spare[MOST_LANES][PANEL_DEPTH];
    const float *lines[MOST_LANES] = {0};
    for (int done = 0; done < t->columns; done += lanes) {
      for (int i = 0; i < lanes; i++)
        lines[i] = done + i < t->columns
                       ? read_column(p, column + done + i, first, t->depth, spare[i])
                       : lines[0];
      p->code->transpose(lines, t->depth, panel + done, t->panel_stride);
    }
    return;
  }
  int64_t size = dtype_size(f->dtype);
  const char *data = f->data + (first * f->depth_stride + column) * size;
  if (f->dtype == F32 && t->columns == t->panel_stride &&
      (f->depth_stride == t->columns || layout_count(&p->rows) <= TILE_ROWS)) {
    t->panel = (const float *)data, t->panel_stride = f->depth_stride;
    return;
  }
  if (t->columns < t->panel_stride) memset(panel, 0, t->depth * t->panel_stride * sizeof *panel);
  for (int64_t k = 0; k < t->depth; k++)
    p->code->to_floats(f->dtype, data + k * f->depth_stride * size, panel + k * t->panel_stride,
                       t->columns);
}

static void multiply_panels(const Product *p, int64_t row, int64_t rows, int64_t column,
                            int columns) {
  _Alignas(64) float panel[PANEL_DEPTH * MOST_PANEL_WIDTH];
  int64_t row_offsets[MOST_ROWS], offsets[PANEL_DEPTH], depth = layout_count(&p->depth);
  int64_t stretch = (int64_t)align_up(ceil_div(depth, ceil_div(depth, PANEL_DEPTH)), MOST_LANES);
  layout_offsets(&p->rows, row, rows, row_offsets);
  Tile t = {.offsets = offsets,
            .out_stride = p->out_stride,
            .columns = columns,
            .is_integer = dtype_is_integer(p->right.dtype)};
  for (int64_t first = 0; first < depth; first += stretch) {
    t.depth = min64(stretch, depth - first);
    layout_offsets(&p->depth, first, t.depth, offsets);
    lay_out(p, column, first, panel, &t);
    for (int64_t done = 0; done < rows; done += TILE_ROWS) {
      t.row_count = (int)min64(TILE_ROWS, rows - done);
      for (int i = 0; i < TILE_ROWS; i++)
        t.rows[i] = p->left + row_offsets[done + (i < t.row_count ? i : 0)];
      t.out = p->out + (row + done) * p->out_stride + column;
      t.start = first ? t.out : p->bias ? p->bias + column : NULL;
      t.start_stride = first ? p->out_stride : 0;
      p->code->multiply(&t);
    }
  }
}

void product_task(const Product *p, int64_t task) {
  int64_t width = columns_by_task(p), panels = ceil_div(p->columns, width);
  int64_t column = task % panels * width, end = min64(column + width, p->columns);
  if (is_dotted(p)) {
    dot_columns(p, column, end);
    return;
  }
  int64_t height = rows_by_task(p, panels), row = task / panels * height;
  multiply_panels(p, row, min64(height, layout_count(&p->rows) - row), column, (int)(end - column));
}
