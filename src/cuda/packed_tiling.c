#include "cuda/packed_tiling.h"

#include <math.h>

#include "cuda/hopper.h"

enum { BARRIER_BYTES = 512, MOST_STAGES = 12, LONG_DEPTH = 2048 };

static const PackedTiling shapes[] = {
    {16, 1, 2},  {32, 1, 2},  {32, 1, 1},  {32, 2, 1},  {32, 3, 1},  {32, 4, 1},
    {32, 8, 1},  {64, 1, 1},  {64, 2, 1},  {64, 3, 1},  {64, 4, 1},  {64, 8, 1},
    {80, 1, 1},  {96, 1, 1},  {128, 1, 1}, {128, 2, 1}, {128, 3, 1}, {128, 4, 1},
    {160, 1, 1}, {192, 1, 1}, {208, 1, 1}, {256, 1, 1}, {256, 2, 1}};

// As `Side` in kernels/packed_ring.cuh: for one row of weights.
static int side_bytes(const PackedTiling *t, const PackedLayer *layer, int field_bits) {
  int64_t span = max64(t->stage_depth / layer->block, 1) * field_bits;
  int64_t row_bits = ceil_div(layer->depth / layer->block * field_bits, 8) * 8;
  if (span >= 32 && row_bits % span == 0) return (int)span / 8;
  return !field_bits ? 0 : span == field_bits ? 4 : 4 * (int)ceil_div(span, 32) + 4;
}

static bool lay_out(PackedTiling *t, const Gpu *gpu, const PackedLayer *layer, int stage_depth) {
  if (layer->depth % stage_depth || stage_depth * layer->bits > 1024 ||
      (layer->block % stage_depth && stage_depth % layer->block))
    return false;
  t->stage_depth = stage_depth;
  // Long products run at the limit of the GPU's power, and less traffic from L2 saves some.
  bool is_long = t->rows >= 192 && layer->depth >= LONG_DEPTH && layer->columns >= LONG_DEPTH;
  t->sharers = is_long && t->blocks == 1 && !layer->experts ? 2 : 1;
  t->run_depth = t->rows <= 96 && t->resident == 1 ? stage_depth / 2 : 32;
  t->threads = t->resident > 1 || t->rows > 128 ? 384 : 512;
  int width = PACKED_TILE_WEIGHTS;
  int row = stage_depth * layer->bits / 8 + side_bytes(t, layer, layer->bits < 16 ? 16 : 0) +
            side_bytes(t, layer, layer->zero_bits);
  t->stage_bytes = (int)align_up(t->rows * stage_depth * 2 + width * row, 1024);
  t->head_bytes = (int)align_up(BARRIER_BYTES + 8 * (layer->experts + 1), 1024);
  int staged = t->blocks > 1 ? t->rows * (width + 4) * 4 : t->rows * (width + 8) * 2;
  int beside = t->head_bytes + (t->blocks > 1 ? 0 : staged);
  t->stages = (int)min64(MOST_STAGES, (shared_room(gpu, t->resident) - beside) / t->stage_bytes);
  t->shared_bytes = (int)max64(beside + t->stages * t->stage_bytes, t->head_bytes + staged);
  return t->stages >= (stage_depth > 64 ? 3 : 2) &&
         (t->blocks == 1 || (!layer->experts && layer->depth / stage_depth >= t->blocks));
}

static int64_t tiles_across(const PackedTiling *t, const PackedLayer *layer) {
  return ceil_div(ceil_div(layer->columns * layer->parts, PACKED_TILE_WEIGHTS), t->sharers) *
         t->sharers;
}

int64_t packed_clusters(const PackedTiling *t, const Gpu *gpu, const PackedLayer *layer,
                        int64_t rows) {
  int64_t tiles = (layer->experts ? rows : ceil_div(rows, t->rows)) * tiles_across(t, layer);
  return t->blocks > 1 ? tiles
                       : min64(tiles, (int64_t)t->resident * (gpu->multiprocessors / t->sharers) *
                                          t->sharers);
}

// Experts are taken to be chosen at random.
static double strips(const PackedTiling *t, const PackedLayer *layer, double rows) {
  if (!layer->experts) return ceil(rows / t->rows);
  if (!layer->is_sorted) return rows;
  double mean = rows / layer->experts, spread = 0.6 * sqrt(mean) + 0.1 * mean;
  double each = 1 - exp(-mean);
  for (int full = 1; full <= 4; full++) each += 1 / (1 + exp((full * t->rows - mean) / spread));
  return layer->experts * (mean > 3 * t->rows ? mean / t->rows + 0.5 : each);
}

// The constants are a fit to timings on an H100.
double packed_estimate(const PackedTiling *t, const Gpu *gpu, const PackedLayer *layer,
                       int64_t rows) {
  double blocks = ceil(strips(t, layer, (double)rows)) * (double)tiles_across(t, layer) * t->blocks;
  double waves = ceil(blocks / t->blocks / cluster_room(gpu, t->blocks));
  // For a depth of 64: decoding the weights, which overlaps with the products in part.
  double step = cbrt(pow(t->resident > 1 ? 0.2 : 0.22, 3) + pow(0.00228 * t->rows, 3));
  double mainloop = (double)layer->depth / 64 / t->blocks * step, writing = 0.012 * t->rows;
  if (t->blocks > 1) return waves * (mainloop + writing + 3.5);
  return waves * (mainloop + 0.5) + writing + 1.5;
}

PackedTilings packed_tilings(Arena *arena, const Gpu *gpu, const PackedLayer *layer, int64_t rows) {
  static const int counts[] = {32, 64, 128, 256, 512, 1024, 8192};
  PackedTiling all[COUNT_OF(shapes)];
  bool fits[COUNT_OF(shapes)], is_kept[COUNT_OF(shapes)] = {0};
  PackedTilings kept = {0};
  for (int i = 0; i < COUNT_OF(shapes); i++) {
    all[i] = shapes[i];
    fits[i] = lay_out(&all[i], gpu, layer, 128) || lay_out(&all[i], gpu, layer, 64);
  }
  for (int at = 0; at < COUNT_OF(counts); at++) {
    int64_t count = layer->experts ? (int64_t)counts[at] * layer->experts / 8 : counts[at];
    if (rows) count = rows;
    int best = 0;
    for (int i = 1; i < COUNT_OF(shapes); i++)
      if (fits[i] && packed_estimate(&all[i], gpu, layer, count) <
                         packed_estimate(&all[best], gpu, layer, count))
        best = i;
    if (!is_kept[best]) VEC_PUSH(arena, kept, all[best]);
    is_kept[best] = true;
  }
  return kept;
}
