// Every tiling gets an estimated time at each of some fifty counts of rows. The few that together
// come closest to the best at all of them are kept.
#include "cuda/linear_tiling.h"

#include <math.h>

enum { MOST_TILINGS = 8, MOST_COUNTS = 64, LAST_COUNT = 16384 };
// As in the kernels.
enum { STAGE_ROW_BYTES = 128, HEAD_BYTES = 2048, MOST_STAGES = 24, STREAM_THREADS = 512 };

typedef struct {
  int rows, columns;
  bool is_swapped, is_streamed;
} Tile;

static const Tile tiles[] = {{8, 64, true},
                             {16, 64, true},
                             {32, 64, true},
                             {32, 128, true},
                             {64, 16},
                             {64, 24},
                             {64, 32},
                             {64, 48},
                             {64, 64},
                             {64, 96},
                             {128, 32},
                             {128, 48},
                             {128, 64},
                             {128, 96},
                             {128, 128},
                             {128, 192},
                             {128, 128, false, true},
                             {128, 192, false, true}};
static const int splits[] = {1, 2, 3, 4, 6, 8};

static int left_rows(const Tiling *t) { return t->is_swapped ? t->columns : t->rows; }
static int right_rows(const Tiling *t) { return t->is_swapped ? t->rows : t->columns; }

static int64_t block_steps(const Layer *layer, int blocks) {
  return ceil_div(ceil_div(layer->depth * layer->element_bytes, STAGE_ROW_BYTES), blocks);
}

// Stages take under half of the shared memory where that leaves three, so that the next kernel can
// start beside this one.
static bool lay_out(Tiling *t, const Gpu *gpu, const Layer *layer) {
  int depth_groups = t->groups / (left_rows(t) / 64);
  int stage = (left_rows(t) + right_rows(t) * (1 + layer->is_exact)) * STAGE_ROW_BYTES;
  int stride = t->is_swapped ? t->columns + 4 : t->columns | 8;
  int sums = t->is_streamed
                 ? t->rows * (t->columns + 8) * 2
                 : depth_groups * t->blocks * (int)ceil_div(t->rows, t->blocks) * stride * 4;
  int beside = HEAD_BYTES + (t->is_streamed || t->blocks > 1 ? sums : 0);
  int64_t wanted = t->is_streamed ? MOST_STAGES : min64(MOST_STAGES, block_steps(layer, t->blocks));
  wanted = ceil_div(wanted, depth_groups) * depth_groups;
  bool is_light = !t->is_streamed && right_rows(t) <= (layer->is_exact ? 64 : 128);
  for (int share = is_light ? 2 : 1; share; share--) {
    int room = (gpu->shared_bytes + 1024) / share - 1024;
    t->stages = (int)min64(wanted, (room - beside) / stage / depth_groups * depth_groups);
    t->shared_bytes = (int)max64(beside + t->stages * stage, HEAD_BYTES + sums);
    t->resident = layer->is_exact && right_rows(t) > 32 ? 1 : share;
    if (t->stages >= min64(wanted, 3) && t->shared_bytes <= room) return true;
  }
  return false;
}

static bool make_tiling(Tiling *t, Tile tile, int blocks, const Gpu *gpu, const Layer *layer) {
  *t = (Tiling){tile.rows, tile.columns, tile.is_swapped, tile.is_streamed, 2, blocks};
  t->threads = t->is_streamed ? STREAM_THREADS : 128 * t->groups + (layer->is_exact ? 128 : 64);
  if (t->is_streamed && (blocks > 1 || layer->element_bytes != 2)) return false;
  if (layer->is_exact && right_rows(t) > 96) return false;  // for lack of registers
  return (blocks == 1 || block_steps(layer, 1) >= 2 * blocks) && lay_out(t, gpu, layer);
}

// In microseconds, from a fit to timings on an H100.
static double estimate(const Tiling *t, const Gpu *gpu, const Layer *layer, int64_t rows) {
  double blocks =
      (double)(ceil_div(rows, t->rows) * ceil_div(layer->columns, t->columns) * t->blocks);
  // Large clusters leave some multiprocessors of each group unused.
  int usable = gpu->multiprocessors * (t->blocks <= 2 ? 11 : t->blocks <= 4 ? 10 : 8) / 11;
  double waves = ceil(blocks / usable), area = t->rows * t->columns;
  double loading = (t->rows + t->columns) * STAGE_ROW_BYTES / 85e3;
  double multiplying = area * (layer->is_exact ? 3.6 : 1) / 48e3;
  double main = fmax(loading, multiplying) * (double)block_steps(layer, t->blocks);
  double writing = area / t->blocks / 12e3 + (t->blocks > 1 ? 0.3 + area / 12e3 : 0);
  if (t->is_streamed) return 2 + waves * (main + 0.3) + writing;
  return 1.2 + waves * (main + writing) + (waves - 1) * (t->resident > 1 ? 0.3 : 1.2);
}

// Finer where few tiles make the choice matter.
static int64_t next_count(int64_t rows) {
  return rows + (rows < 32     ? rows
                 : rows < 256  ? 32
                 : rows < 768  ? 64
                 : rows < 2048 ? 128
                 : rows < 4096 ? 512
                               : rows);
}

typedef struct {
  Tiling tiling;
  double times[MOST_COUNTS];
} Candidate;

TilingRanges choose_tilings(Arena *arena, const Gpu *gpu, const Layer *layer) {
  int64_t counts[MOST_COUNTS];
  double best[MOST_COUNTS], kept[MOST_COUNTS];
  const Candidate *chosen[MOST_COUNTS] = {0};
  int count = 0, total = 0;
  for (int64_t rows = 8; rows <= LAST_COUNT; rows = next_count(rows))
    counts[count] = rows, best[count] = INFINITY, kept[count++] = 1e30;
  Candidate candidates[COUNT_OF(tiles) * COUNT_OF(splits)];
  for (int i = 0; i < COUNT_OF(candidates); i++) {
    Candidate *c = &candidates[total];
    if (!make_tiling(&c->tiling, tiles[i / COUNT_OF(splits)], splits[i % COUNT_OF(splits)], gpu,
                     layer))
      continue;
    for (int at = 0; at < count; at++)
      best[at] = fmin(best[at], c->times[at] = estimate(&c->tiling, gpu, layer, counts[at]));
    total++;
  }
  for (int round = 0; round < MOST_TILINGS; round++) {
    const Candidate *next = NULL;
    double least = INFINITY, now = 0;
    for (const Candidate *c = candidates; c < candidates + total; c++) {
      double loss = now = 0;
      for (int at = 0; at < count; at++) {
        double weight = (counts[at] & (counts[at] - 1) ? 1 : 4) / best[at];
        loss += fmin(kept[at], c->times[at]) * weight, now += kept[at] * weight;
      }
      if (loss < least) least = loss, next = c;
    }
    if (least > 0.992 * now) break;
    for (int at = 0; at < count; at++)
      if (next->times[at] < kept[at]) kept[at] = next->times[at], chosen[at] = next;
  }
  TilingRanges ranges = {0};
  for (int at = 0; at < count; at++)
    if (at == count - 1 || chosen[at] != chosen[at + 1])
      VEC_PUSH(arena, ranges,
               (TilingRange){at == count - 1 ? INT64_MAX : counts[at], chosen[at]->tiling});
  return ranges;
}
