// Sampling images at points and over regions that are given at run time.
#include <inttypes.h>
#include <math.h>

#include "onnx/convolution.h"
#include "onnx/sampling.h"

// The pixels of [batch, channels, spatial..] as the table of `sample_maps`.
static Node *pixel_table(Graph *g, Node *x) {
  return ir_flatten(g, ir_move_axis(g, x, 1, -1), 0, ir_rank(x) - 1);
}

// A node whose channels lie last as ONNX has it, or NULL if the back end has no kernel for it.
static Node *if_kept(Graph *g, const Node *proto) {
  if (shape_is_empty(&proto->shape) || shape_is_empty(&proto->in[0]->shape)) return NULL;
  Node *y = ir_node(g, proto);
  return g->inputs.keeps(g->inputs.context, y) ? ir_move_axis(g, y, -1, 1) : NULL;
}

// ---- Grids, whose coordinates run from -1 to 1 and name the last axis first.

// The usual sampling as one node, or NULL.
static Node *sample_at_once(Graph *g, Node *x, const Filter *filter, const Points *points) {
  if (points->axes != 2 || filter->interpolation != SAMPLE_LINEAR ||
      filter->outside >= OUTSIDE_MIRROR)
    return NULL;
  Shape shape = points->place[0]->shape;
  shape.dim[3] = ir_dim(g, x, 1);
  Node *operands[] = {ir_move_axis(g, x, 1, -1), points->place[0], points->place[1]};
  return if_kept(g, &(Node){OP_BILINEAR, x->dtype, shape, 3, operands,
                            .attrs.bilinear = {filter->outside == OUTSIDE_ZERO}});
}

static void lower_grid_sample(Lowering *l) {
  static const char *const modes[] = {"linear", "bilinear", "nearest", "cubic", "bicubic", NULL};
  static const Interpolation interpolations[] = {SAMPLE_LINEAR, SAMPLE_LINEAR, SAMPLE_NEAREST,
                                                 SAMPLE_CUBIC, SAMPLE_CUBIC};
  static const char *const paddings[] = {"zeros", "border", "reflection", NULL};
  Filter filter = {interpolations[attr_choice(l, "mode", modes)],
                   attr_choice(l, "padding_mode", paddings), -0.75};
  bool align_corners = attr_int(l, "align_corners", 0);
  if (filter.outside == OUTSIDE_MIRROR && align_corners) filter.outside = OUTSIDE_MIRROR_CENTERS;
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *grid = input(l, 1);
  int axes = spatial_axes(g, x);
  if (ir_rank(grid) != ir_rank(x) || !guard_equal(g, ir_dim(g, grid, 0), ir_dim(g, x, 0)) ||
      !guard_is(g, ir_dim(g, grid, -1), axes))
    ir_fail(g, "grid %s does not fit input %s", shape_text(g, &grid->shape),
            shape_text(g, &x->shape));
  bool picks = filter.interpolation == SAMPLE_NEAREST;
  DType type = grid->dtype == F64 ? F64 : picks ? F32 : sampling_type(x->dtype);
  Points points = {.axes = axes, .map = ir_iota_along(g, I64, ir_dim(g, x, 0), 0, ir_rank(x))};
  for (int i = 0; i < axes; i++) {
    Sym *size = points.size[i] = ir_dim(g, x, i + 2);
    Node *place = ir_with(g, OP_ADD, ir_cast(g, ir_part(g, grid, -1, axes - 1 - i, 1), type), 1);
    place = ir_mul(g, place, ir_sym(g, type, sym_plus(g, size, -align_corners)));
    if (!align_corners) place = ir_with(g, OP_SUB, place, 1);
    points.place[i] = clamp_finite(g, ir_with(g, OP_MUL, place, 0.5));
  }
  Node *y = sample_at_once(g, x, &filter, &points);
  if (!y) {
    y = sample_maps(g, OP_ADD, pixel_table(g, x), &filter, &points);
    y = ir_move_axis(g, from_sampling_type(g, y, x->dtype), -1, 1);
  }
  output(l, 0, y);
}

static void lower_affine_grid(Lowering *l) {
  bool align_corners = attr_int(l, "align_corners", 0);
  claim(l);
  Graph *g = l->g;
  Node *theta = ir_widen(g, input(l, 0));
  Shape size = read_shape(l, input(l, 1));
  int axes = size.rank - 2;
  if (axes < 1 || !shape_guard_equal(g, &theta->shape,
                                     &SHAPE(size.dim[0], sym_int(g, axes), sym_int(g, axes + 1))))
    ir_fail(g, "theta %s does not fit size %s", shape_text(g, &theta->shape), shape_text(g, &size));
  for (int i = 0; i < axes; i++) theta = ir_unsqueeze(g, theta, 1);
  uint32_t column = axis_bit(axes + 2);
  Node *grid = ir_squeeze(g, ir_part(g, theta, -1, axes, 1), column);
  for (int i = 0; i < axes; i++) {
    Sym *count = size.dim[i + 2],
        *steps = sym_max(g, sym_plus(g, count, -align_corners), sym_int(g, 1));
    Node *place = ir_with(g, OP_MUL, ir_iota_along(g, theta->dtype, count, i + 1, axes + 2), 2);
    place = ir_div(g, ir_with(g, OP_ADD, place, !align_corners), ir_sym(g, theta->dtype, steps));
    Node *factor = ir_squeeze(g, ir_part(g, theta, -1, axes - 1 - i, 1), column);
    grid = ir_add(g, grid, ir_mul(g, factor, ir_with(g, OP_SUB, place, 1)));
  }
  output(l, 0, ir_cast(g, grid, input(l, 0)->dtype));
}

// ---- Regions. Each is cut into bins, and each bin combines a lattice of samples whose size
// depends on the region. Tensors here broadcast to [samples, regions, bins down, bins across,
// channels].

enum { REGION_RANK = 5 };
// Few samples are taken at once. More are taken in turns of about so many elements.
enum { FEW_SAMPLES = 16, ELEMENTS_AT_ONCE = 1 << 22 };

typedef struct Bins Bins;

struct Bins {
  Node *table, *image;         // the pixels, and the image of each region
  Sym *size[2];                // of the images; as the next, down and then across
  Node *count[2];              // int64: the lattice
  Node *start[2], *extent[2];  // of each bin
  Op combine;
  Node *(*sample)(Graph *g, const Bins *bins, Node *const *point);  // at a point of the lattice
  Sym *at_once;
};

static Node *combine_samples(Graph *g, const Bins *bins, Node *first) {
  Node *number = ir_add(g, ir_iota_along(g, I64, bins->at_once, 0, REGION_RANK), first);
  Node *across = ir_with(g, OP_MAX, bins->count[1], 1);
  Node *values = bins->sample(
      g, bins, (Node *[]){ir_div(g, number, across), ir_binary(g, OP_REM, number, across)});
  Node *exists = ir_binary(g, OP_LT, number, ir_mul(g, bins->count[0], bins->count[1]));
  Node *nothing = ir_scalar(g, values->dtype, scalar_identity(bins->combine, values->dtype));
  return ir_reduce(g, bins->combine, ir_select(g, exists, values, nothing), axis_bit(0));
}

static void take_turn(Graph *g, void *context, Node *index, Node **values) {
  const Bins *bins = context;
  Node *more = combine_samples(g, bins, ir_mul(g, index, ir_sym(g, I64, bins->at_once)));
  values[0] = ir_binary(g, bins->combine, values[0], more);
}

static Node *count_samples(Graph *g, Bins *bins) {
  for (int i = 0; i < 2; i++)
    bins->count[i] = ir_with(g, OP_MIN, ir_with(g, OP_MAX, bins->count[i], 0), MAX_BIN_SAMPLES + 1);
  return ir_mul(g, bins->count[0], bins->count[1]);
}

// The sum or the maximum of each bin; 0 for one without samples.
static Node *combine_bins(Lowering *l, Bins *bins) {
  Graph *g = l->g;
  Node *samples = count_samples(g, bins);
  Sym *one = sym_int(g, 1);
  Sym *most =
      sym_max(g, read_sym(l, ir_reduce(g, OP_MAX, samples, axes_from(0, ir_rank(samples)))), one);
  if (guard_less(g, sym_int(g, MAX_BIN_SAMPLES), most))
    ir_refuse(g, "a bin of a region is past the limit of %d samples", MAX_BIN_SAMPLES);
  bins->at_once = most;
  Node *total;
  if (sym_is_constant(most) && most->value <= FEW_SAMPLES) {
    total = combine_samples(g, bins, ir_int(g, I64, 0));
  } else {
    bins->at_once = one;
    total = combine_samples(g, bins, ir_int(g, I64, 0));
    Sym *room = sym_div(g, sym_int(g, ELEMENTS_AT_ONCE), sym_max(g, ir_size(g, total), one));
    bins->at_once = sym_max(g, sym_min(g, room, most), one);
    Node *nothing = ir_scalar(g, total->dtype, scalar_identity(bins->combine, total->dtype));
    total = ir_broadcast(g, nothing, total->shape);
    ir_loop(g, sym_ceil_div(g, most, bins->at_once), &total, 1, 0, take_turn, bins);
  }
  return ir_select(g, ir_with(g, OP_EQ, samples, 0), ir_int(g, total->dtype, 0), total);
}

static void output_bins(Lowering *l, Node *y) {
  y = ir_cast(l->g, y, output_type(l, 0));
  output(l, 0, ir_move_axis(l->g, ir_squeeze(l->g, y, axis_bit(0)), -1, 1));
}

static Node *per_region(Graph *g, Node *vector) {
  Sym *one = sym_int(g, 1);
  return ir_reshape(g, vector, SHAPE(one, ir_dim(g, vector, 0), one, one, one));
}

// The bins over the images `x`, for `regions` of `columns` numbers each, on the images `indices`.
static Bins bins_over(Graph *g, Node *x, const Node *regions, int columns, Node *indices) {
  if (ir_rank(x) != 4 ||
      !shape_guard_equal(g, &regions->shape, &SHAPE(ir_size(g, indices), sym_int(g, columns))))
    ir_fail(g, "input %s, regions %s and %" PRId64 " batch indices do not fit",
            shape_text(g, &x->shape), shape_text(g, &regions->shape), ir_size(g, indices)->value);
  Node *image = check_below(g, indices, ir_dim(g, x, 0), "a batch index is out of range");
  return (Bins){.table = pixel_table(g, x),
                .image = per_region(g, image),
                .size = {ir_dim(g, x, 2), ir_dim(g, x, 3)}};
}

// Column `index` of the regions, in pixels.
static Node *region_edge(Graph *g, Node *regions, int index, double scale) {
  return ir_with(g, OP_MUL, per_region(g, ir_widen(g, ir_part(g, regions, 1, index, 1))), scale);
}

static Node *interpolated_sample(Graph *g, const Bins *bins, Node *const *point) {
  DType type = bins->start[0]->dtype;
  Points points = {.axes = 2, .size = {bins->size[0], bins->size[1]}, .map = bins->image};
  Node *near = ir_int(g, BOOL, 1), *zero = ir_int(g, type, 0);
  for (int i = 0; i < 2; i++) {
    Node *share = ir_mul(g, ir_with(g, OP_ADD, ir_cast(g, point[i], type), 0.5), bins->extent[i]);
    Node *place = ir_add(g, bins->start[i], ir_div(g, share, ir_cast(g, bins->count[i], type)));
    Node *size = ir_sym(g, type, bins->size[i]);
    near = ir_binary(g, OP_AND, near, lies_between(g, place, ir_int(g, type, -1), size));
    points.place[i] = clamp_between(g, place, zero, ir_with(g, OP_SUB, size, 1));
  }
  Filter filter = {.interpolation = SAMPLE_LINEAR, .outside = OUTSIDE_EDGE};
  return ir_select(g, near, sample_maps(g, bins->combine, bins->table, &filter, &points), zero);
}

static void require_bins(Lowering *l, const int64_t *bins) {
  if (min64(bins[0], bins[1]) < 1)
    decline(l, "a region has %" PRId64 " by %" PRId64 " bins", bins[0], bins[1]);
}

// RoiAlign as one node, or NULL.
static Node *align_at_once(Lowering *l, Bins bins, Attrs attrs, const int64_t *pooled) {
  Graph *g = l->g;
  Node *x = input(l, 0), *regions = input(l, 1);
  if (attrs.roi_align.ratio > (int64_t)sqrt(MAX_BIN_SAMPLES)) return NULL;
  Node *samples = count_samples(g, &bins);
  samples = ir_check(g, samples, ir_with(g, OP_LE, samples, MAX_BIN_SAMPLES), -1,
                     "a bin of a region is past the limit of 16777216 samples", NULL);
  Node *images =
      ir_select(g, ir_with(g, OP_LT, samples, 0), ir_int(g, bins.image->dtype, 0), bins.image);
  Shape shape =
      SHAPE(ir_dim(g, regions, 0), sym_int(g, pooled[0]), sym_int(g, pooled[1]), ir_dim(g, x, 1));
  Node *operands[] = {ir_move_axis(g, x, 1, -1), regions,
                      ir_cast(g, ir_flatten(g, images, 0, REGION_RANK), I64)};
  return if_kept(g, &(Node){OP_ROI_ALIGN, x->dtype, shape, 3, operands, .attrs = attrs});
}

// In mode "max", ONNX takes the largest of a sample's four weighted pixels, not their sum.
static void lower_roi_align(Lowering *l) {
  static const char *const modes[] = {"avg", "max", NULL};
  static const char *const transforms[] = {"half_pixel", "output_half_pixel", NULL};
  bool averages = !attr_choice(l, "mode", modes);
  bool half_pixel =
      l->version >= 16 && !attr_choice(l, "coordinate_transformation_mode", transforms);
  int64_t pooled[] = {attr_int(l, "output_height", 1), attr_int(l, "output_width", 1)};
  int64_t ratio = attr_int(l, "sampling_ratio", 0);
  double scale = attr_float(l, "spatial_scale", 1);
  require_bins(l, pooled);
  claim(l);
  Graph *g = l->g;
  Node *regions = input(l, 1), *indices = input(l, 2);
  Bins bins = bins_over(g, input(l, 0), regions, 4, ir_flatten(g, indices, 0, ir_rank(indices)));
  bins.combine = averages ? OP_ADD : OP_MAX;
  bins.sample = interpolated_sample;
  for (int i = 0; i < 2; i++) {
    Node *start = ir_with(g, OP_SUB, region_edge(g, regions, 1 - i, scale), half_pixel ? 0.5 : 0);
    Node *end = ir_with(g, OP_SUB, region_edge(g, regions, 3 - i, scale), half_pixel ? 0.5 : 0);
    Node *extent = ir_with(g, OP_MAX, ir_sub(g, end, start), half_pixel ? -INFINITY : 1);
    Node *bin = ir_iota_along(g, start->dtype, sym_int(g, pooled[i]), i + 2, REGION_RANK);
    bins.extent[i] = ir_with(g, OP_DIV, extent, (double)pooled[i]);
    bins.start[i] = ir_add(g, start, ir_mul(g, bin, bins.extent[i]));
    bins.count[i] =
        ratio > 0 ? ir_int(g, I64, ratio) : whole_number(g, ir_unary(g, OP_CEIL, bins.extent[i]));
  }
  Attrs attrs = {.roi_align = {averages, half_pixel, max64(ratio, 0), scale}};
  Node *y = align_at_once(l, bins, attrs, pooled);
  if (y) {
    output(l, 0, y);
    return;
  }
  y = combine_bins(l, &bins);
  Node *samples = ir_with(g, OP_MAX, ir_mul(g, bins.count[0], bins.count[1]), 1);
  output_bins(l, averages ? ir_div(g, y, ir_cast(g, samples, y->dtype)) : y);
}

static Node *pixel_sample(Graph *g, const Bins *bins, Node *const *point) {
  Node *row = bins->image;
  for (int i = 0; i < 2; i++)
    row = ir_add(g, ir_mul(g, row, ir_sym(g, I64, bins->size[i])),
                 clamp_index(g, ir_add(g, bins->start[i], point[i]), bins->size[i]));
  return ir_gather(g, bins->table, ir_squeeze(g, row, axis_bit(REGION_RANK - 1)), 0);
}

static Node *round_away(Graph *g, Node *x) {
  Node *size = whole_number(g, ir_with(g, OP_ADD, ir_unary(g, OP_ABS, x), 0.5));
  return ir_select(g, ir_with(g, OP_LT, x, 0), ir_unary(g, OP_NEG, size), size);
}

static void lower_max_roi_pool(Lowering *l) {
  Ints pooled = attr_ints(l, "pooled_shape");
  double scale = attr_float(l, "spatial_scale", 1);
  if (pooled.count != 2) decline(l, "pooled_shape has %d entries in place of 2", pooled.count);
  require_bins(l, pooled.items);
  claim(l);
  Graph *g = l->g;
  Node *regions = input(l, 1);
  Bins bins = bins_over(g, input(l, 0), regions, 5,
                        whole_number(g, ir_widen(g, ir_part(g, regions, 1, 0, 1))));
  bins.combine = OP_MAX;
  bins.sample = pixel_sample;
  for (int i = 0; i < 2; i++) {
    Node *first = round_away(g, region_edge(g, regions, 2 - i, scale));
    Node *last = round_away(g, region_edge(g, regions, 4 - i, scale));
    Node *extent = ir_with(g, OP_MAX, ir_with(g, OP_ADD, ir_sub(g, last, first), 1), 1);
    extent = ir_with(g, OP_DIV, ir_cast(g, extent, F32), (double)pooled.items[i]);
    Node *bin = ir_iota_along(g, F32, sym_int(g, pooled.items[i]), i + 2, REGION_RANK);
    Node *edges[] = {ir_mul(g, bin, extent),
                     ir_unary(g, OP_CEIL, ir_mul(g, ir_with(g, OP_ADD, bin, 1), extent))};
    for (int j = 0; j < 2; j++)
      edges[j] =
          clamp_index(g, ir_add(g, first, whole_number(g, edges[j])), sym_plus(g, bins.size[i], 1));
    bins.start[i] = edges[0];
    bins.count[i] = ir_sub(g, edges[1], edges[0]);
  }
  output_bins(l, combine_bins(l, &bins));
}

const OnnxOp vision_ops[] = {
    {"", "GridSample", 16, OPSET_REVIEWED, 2, lower_grid_sample},
    {MICROSOFT, "GridSample", 1, 1, 2, lower_grid_sample},
    {"", "AffineGrid", 20, OPSET_REVIEWED, 2, lower_affine_grid},
    {"", "RoiAlign", 10, OPSET_REVIEWED, 3, lower_roi_align},
    {"", "MaxRoiPool", 1, OPSET_REVIEWED, 2, lower_max_roi_pool},
    {0},
};
