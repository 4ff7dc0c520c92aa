// Every tiling gets an estimated time at each of some fifty counts of rows. The few that together
// come closest to the best at all of them are kept.
#include "cuda/linear_tiling.h"

#include <math.h>
#include <stdlib.h>

#include "cuda/hopper.h"

enum { MOST_TILINGS = 10, MOST_COUNTS = 64, LAST_COUNT = 16384 };
// As in the kernels.
enum { STAGE_ROW_BYTES = 128, BARRIER_BYTES = 1024, MOST_STAGES = 24, STREAM_THREADS = 384 };
static const double L2_BYTES = 50e6;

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
                             {64, 72},
                             {64, 96},
                             {128, 24},
                             {128, 32},
                             {128, 48},
                             {128, 64},
                             {128, 96},
                             {128, 128},
                             {128, 192},
                             {128, 256},
                             {128, 96, false, true},
                             {128, 128, false, true},
                             {128, 160, false, true},
                             {128, 192, false, true},
                             {128, 256, false, true}};
static const int splits[] = {1, 2, 3, 4, 6, 8};

static int left_rows(const Tiling *t) { return t->is_swapped ? t->columns : t->rows; }
static int right_rows(const Tiling *t) { return t->is_swapped ? t->rows : t->columns; }

// As SPLITS_RIGHT in the kernels.
static bool splits_right(const Tiling *t, const Layer *layer) {
  return layer->is_exact && (t->is_swapped || !layer->is_paired);
}

static int64_t block_steps(const Layer *layer, int blocks) {
  return ceil_div(ceil_div(layer->depth * layer->element_bytes, STAGE_ROW_BYTES), blocks);
}

// Fits the stages in shared memory so that `sharers` blocks can share a multiprocessor.
static bool lay_out(Tiling *t, const Gpu *gpu, const Layer *layer, int sharers) {
  int depth_groups = t->groups / (left_rows(t) / 64);
  int stage = (left_rows(t) + right_rows(t) * (1 + splits_right(t, layer))) * STAGE_ROW_BYTES;
  int stride = t->is_swapped ? t->columns + 4 : t->columns | 8;
  int parcel = depth_groups * (int)ceil_div(t->rows, t->blocks) * stride * 4;
  int vectors = layer->folds ? 3 : 1;
  t->head_bytes =
      (int)align_up(BARRIER_BYTES + 4 * vectors * t->columns + 8 * layer->folds * t->rows, 1024);
  int beside = t->head_bytes + (t->blocks - 1) * parcel;
  int room = shared_room(gpu, sharers);
  int64_t needed =
      t->is_streamed ? 0 : ceil_div((int64_t)t->blocks * parcel, stage);  // for the sums
  int64_t wanted = t->is_streamed
                       ? MOST_STAGES
                       : max64(needed, min64(MOST_STAGES, block_steps(layer, t->blocks)));
  t->stages = (int)min64(ceil_div(wanted, depth_groups), (room - beside) / stage / depth_groups) *
              depth_groups;
  t->shared_bytes = beside + t->stages * stage;
  t->resident = right_rows(t) > (layer->is_exact ? 32 : 128) ? 1 : sharers;  // as registers allow
  return t->stages >= max64(needed, min64(wanted, 3)) && (sharers == 1 || !t->is_streamed);
}

static bool make_tiling(Tiling *t, Tile tile, int blocks, const Layer *layer) {
  *t = (Tiling){tile.rows, tile.columns, tile.is_swapped, tile.is_streamed, 2, blocks};
  t->threads =
      t->is_streamed ? STREAM_THREADS : 128 * t->groups + (splits_right(t, layer) ? 128 : 64);
  t->lanes = t->is_streamed && !layer->is_paired ? MOST_LINEAR_LANES : 4;
  bool may_stream = layer->element_bytes == 2 || layer->is_paired;
  if (t->is_streamed && (blocks > 1 || !may_stream || layer->columns % (4LL * t->lanes)))
    return false;
  if (layer->element_bytes == 1 && t->columns > 32 && t->columns % 16)
    return false;  // no such product
  // Exact products keep two sets of sums in registers.
  if (layer->is_exact && right_rows(t) > (t->is_streamed ? 128 : 96)) return false;
  return blocks == 1 || block_steps(layer, 1) >= 2 * (int64_t)blocks;
}

static int64_t block_count(const Tiling *t, const Layer *layer, int64_t rows) {
  return ceil_div(rows, t->rows) * ceil_div(layer->columns, t->columns) * t->blocks;
}

int most_shared_bytes(const Tiling *t, const Gpu *gpu) {
  return (int)max64(t->shared_bytes, shared_room(gpu, 2) + BARRIER_BYTES);
}

// Blocks that start early go where there is room, often two to one multiprocessor while another
// gets none. That costs 2 us unless they mostly wait for memory, so they take over half of the
// room.
int tiling_shared_bytes(const Tiling *t, const Gpu *gpu, const Layer *layer, int64_t rows) {
  bool is_light = !layer->is_exact && t->rows * t->columns <= 64 * 64;
  if (is_light || block_count(t, layer, rows) / t->blocks > cluster_room(gpu, t->blocks))
    return t->shared_bytes;
  return most_shared_bytes(t, gpu);
}

// ---- Times, in microseconds. The constants are a fit to thousands of timings on an H100.

// Of one step. Splitting rows into pairs does not hide behind their products.
static double product_time(const Tiling *t, const Layer *layer) {
  double slabs = left_rows(t) / 64.0;
  if (!layer->is_exact) return 0.206 * t->rows * t->columns / 1e4;
  if (!splits_right(t, layer)) return slabs * (0.12 + 0.0016 * t->columns);
  // Those of TF32 are bound by the bytes that pass through shared memory, here in KiB.
  double traffic = slabs * (16 + 0.375 * right_rows(t)) + 0.375 * right_rows(t);
  return fmax(traffic / 172, 0.1 + 0.13 * slabs) * (layer->is_paired ? 0.75 : 1);
}

static double estimate(const Tiling *t, const Gpu *gpu, const Layer *layer, int64_t rows) {
  if (t->is_streamed && rows <= t->rows) return INFINITY;  // its tiles are whole
  double blocks = (double)block_count(t, layer, rows);
  double waves = ceil(blocks / t->blocks / cluster_room(gpu, t->blocks));
  double busy = fmin(blocks / gpu->multiprocessors, 1), area = t->rows * t->columns / 1e4;
  double steps = (double)block_steps(layer, t->blocks), slabs = left_rows(t) / 64.0;
  double loading = (0.09 + 0.06 * busy) * (t->rows + t->columns) / 100;
  if ((double)(rows + layer->columns) * (double)layer->depth * layer->element_bytes > L2_BYTES)
    loading *= 1.17;
  double step = fmax(loading, product_time(t, layer));
  if (t->rows == 64 && !layer->is_exact) step += 0.015;
  bool overlaps = t->resident > 1 && waves > 1;
  if (!t->is_streamed && !overlaps && steps > t->stages)
    step += (layer->is_exact ? 0.4 : 0.8) / (t->stages * t->stages);
  double writing = 1.1 * area / t->blocks;
  if (t->blocks > 1)
    writing += (t->blocks > 2 ? 0.3 : 0.14) + 3.7 * area / slabs * (t->blocks - 1) / t->blocks;
  // The more room a block takes, the less it overlaps with the kernels before and after it, but
  // the more of its weights it loads early.
  bool takes_room = tiling_shared_bytes(t, gpu, layer, rows) > gpu->shared_bytes / 2;
  double start = 1.15 + (layer->is_exact ? 0.15 * t->is_swapped : 0.3 * (busy + (t->blocks > 1))) +
                 (layer->is_exact ? 0.25 : -0.15) * takes_room +
                 0.1 * (t->shared_bytes > gpu->shared_bytes / 2);
  if (layer->is_paired && t->blocks == 1) start += 0.4;
  // Clusters that fill the GPU leave no multiprocessor on which the next kernel could start.
  if (!layer->is_exact && t->blocks > 1 && busy > 0.75) start += 0.2 * steps * step;
  if (t->is_streamed)
    return start + waves * (steps * step + 0.2 + (layer->is_paired ? 1 : 0.35) * area) + 0.4;
  double saved = overlaps && waves == 2 && t->blocks == 1 ? 0.25 * writing : 0;
  return start + waves * (steps * step + writing - saved) + 1.15 * (ceil(waves / t->resident) - 1);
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

typedef struct {
  int64_t rows;
  double weight;  // of its time in the choice
  const Candidate *chosen;
} Count;

typedef struct {
  Count counts[MOST_COUNTS];
  Candidate candidates[COUNT_OF(tiles) * COUNT_OF(splits) * 2];
  int count_total, candidate_total;
} Choice;

static void estimate_all(Choice *c, const Gpu *gpu, const Layer *layer) {
  for (int i = 0; i < COUNT_OF(c->candidates); i++) {
    Tiling *t = &c->candidates[c->candidate_total].tiling;
    c->candidate_total +=
        make_tiling(t, tiles[i / 2 / COUNT_OF(splits)], splits[i / 2 % COUNT_OF(splits)], layer) &&
        lay_out(t, gpu, layer, 2 - i % 2);
  }
  for (int64_t rows = 8; rows <= LAST_COUNT; rows = next_count(rows)) {
    if (rows < min64(layer->least_rows, LAST_COUNT)) continue;
    double least = INFINITY;
    for (Candidate *each = c->candidates; each < c->candidates + c->candidate_total; each++)
      least = fmin(least, each->times[c->count_total] = estimate(&each->tiling, gpu, layer, rows));
    bool is_common = !(rows & (rows - 1));
    c->counts[c->count_total++] = (Count){rows, (is_common ? 4 : 1) / least};
  }
}

static bool improves(const Choice *c, const Candidate *candidate, int at) {
  const Candidate *chosen = c->counts[at].chosen;
  return !chosen || candidate->times[at] + 0.08 < chosen->times[at];  // the model's own error
}

// The weighted time at all counts, if `candidate` joined the chosen ones.
static double loss_with(const Choice *c, const Candidate *candidate) {
  double loss = 0;
  for (int at = 0; at < c->count_total; at++)
    loss += (improves(c, candidate, at) ? candidate : c->counts[at].chosen)->times[at] *
            c->counts[at].weight;
  return loss;
}

static void choose(Choice *c) {
  double loss = INFINITY;
  for (int round = 0; round < MOST_TILINGS; round++) {
    const Candidate *next = NULL;
    loss *= 0.998;  // a smaller gain is not worth a kernel
    for (const Candidate *each = c->candidates; each < c->candidates + c->candidate_total; each++) {
      double with = loss_with(c, each);
      if (with < loss) loss = with, next = each;
    }
    if (!next) break;
    for (int at = 0; at < c->count_total; at++)
      if (improves(c, next, at)) c->counts[at].chosen = next;
  }
}

TilingRanges choose_tilings(Arena *arena, const Gpu *gpu, const Layer *layer) {
  // It is too large for a small thread's stack, and for every layer of a plan to keep.
  Choice *c = calloc(1, sizeof *c);
  if (!c) arena_raise(arena, out_of_memory());
  estimate_all(c, gpu, layer);
  choose(c);
  TilingRange found[MOST_COUNTS];
  int count = 0;
  for (const Count *each = c->counts, *last = each + c->count_total - 1; each <= last; each++)
    if (each == last || each->chosen != each[1].chosen)
      found[count++] = (TilingRange){each == last ? INT64_MAX : each->rows, each->chosen->tiling};
  free(c);
  TilingRanges ranges = {0};
  for (int i = 0; i < count; i++) VEC_PUSH(arena, ranges, found[i]);
  return ranges;
}
