#include "cuda/thin_tiling.h"

#include "base/arena.h"

enum { MOST_TILES = 16, WARPS = 16, MOST_CHUNKS = 8, SUM_BYTES = 80, STATIC_BYTES = 256 };
// For one row. A weight that streams wants deep rings, and a small one many warps.
enum { STREAMING_BYTES = 6 << 20, STREAMING_WARPS = 8, MOST_SPLIT = 20, SMALL_WARPS = 12 };
enum { DIGIT_BYTES = 960, RESERVED_BYTES = 1024 };

static bool is_streamed(const ThinShape *s) {
  return s->n * s->row_bytes * (1 + s->is_gated) >= STREAMING_BYTES;
}

static ThinStrip plan_strip(const ThinShape *s, const ThinTiling *t, int item_bits) {
  if (!item_bits) return (ThinStrip){0};
  bool is_regular = t->step_fields % t->block == 0 || t->block % t->step_fields == 0;
  int64_t bits = (ceil_div(t->step_fields, t->block) + !is_regular) * item_bits;
  int64_t stride = is_regular ? bits : item_bits;
  int64_t aligned = common_divisor(ceil_div(s->blocks * item_bits, 8),
                                   common_divisor(ceil_div(stride, 8), THIN_CHUNK_BYTES));
  int64_t reach = ceil_div(bits, 8) + (stride % 8 != 0) + THIN_CHUNK_BYTES - aligned;
  return (ThinStrip){(int)ceil_div(reach, THIN_CHUNK_BYTES), (int)aligned};
}

// Gives the rounds.
static int plan_steps(const ThinShape *s, ThinTiling *t, int chunks, int most_split) {
  t->step_chunks = chunks;
  t->step_fields = chunks * THIN_CHUNK_BYTES * 8 / s->bits;
  t->steps = (int)ceil_div(s->row_bytes, (int64_t)chunks * THIN_CHUNK_BYTES);
  t->block = s->blocks > 1 ? s->block : (int64_t)t->steps * t->step_fields;
  t->scales = plan_strip(s, t, s->scale_bits);
  t->zeros = plan_strip(s, t, s->zero_bits);
  t->stage_bytes =
      THIN_TILE_ROWS * THIN_CHUNK_BYTES * (chunks + t->scales.pieces + t->zeros.pieces);
  int rounds = (int)ceil_div(t->steps, most_split);
  t->split = (int)ceil_div(t->steps, rounds);
  return rounds;
}

// The next kernel's loads take over as this one's run out. A leader lets it start a little sooner,
// before any of its own blocks has left.
static void plan_ring(ThinTiling *t, int items, int ring_bytes) {
  t->stages = (int)min64(items, ring_bytes / t->stage_bytes);
  t->ring_bytes = t->stages * t->stage_bytes;
  t->next_item =
      items == t->stages ? -1 : (int)max64(0, items - t->stages - (t->is_leader ? 2 : 1));
}

static bool tile_one_row(const Gpu *gpu, const ThinShape *s, bool follows_leader, ThinTiling *t) {
  if (s->rows > 1 || s->bits != 4 || (s->blocks > 1 && s->block % 32)) return false;
  int rounds = plan_steps(s, t, MOST_CHUNKS, is_streamed(s) ? STREAMING_WARPS : MOST_SPLIT);
  // Two steps together read longer stretches of each row.
  t->span = rounds > 1 && t->steps % 2 == 0 ? 2 : 1;
  rounds = (int)ceil_div(rounds, t->span);
  t->split = (int)ceil_div(t->steps / t->span, rounds);
  int groups = (is_streamed(s) ? STREAMING_WARPS : SMALL_WARPS) / t->split;
  int turns = (int)ceil_div(t->tiles, max64(groups, 1));
  t->warps = t->split * (int)ceil_div(t->tiles, turns);
  t->is_leader = t->tiles > 1 && !follows_leader;
  int half = (gpu->shared_bytes - RESERVED_BYTES) / 2;
  int room = half + (t->is_leader ? RESERVED_BYTES : -RESERVED_BYTES);
  if (gpu->architecture < 90) room = gpu->shared_bytes;  // no kernel starts early
  int fixed = t->warps * DIGIT_BYTES + (t->tiles * THIN_TILE_ROWS + 1) * (t->split | 1) * 4;
  plan_ring(t, rounds * turns * t->span, (room - fixed) / t->warps);
  bool reserves = gpu->architecture >= 90 && (t->is_leader || is_streamed(s));
  t->shared_bytes = reserves ? room : fixed + t->warps * t->ring_bytes;
  return t->stages > 0;
}

// False if two stages and a round of the input do not fit. A small layer leaves room for others.
static bool divide_memory(const Gpu *gpu, const ThinShape *s, ThinTiling *t, int rounds) {
  int room = gpu->shared_bytes - STATIC_BYTES, warps = t->tiles * t->split;
  int least_ring = (int)max64(min64(2, rounds) * t->stage_bytes, (int64_t)s->columns * SUM_BYTES);
  int padding = s->bits == 2 ? 8 : 128 / s->bits;  // spreads the columns over the banks
  int fitting =
      ((room - warps * least_ring) / (2 * s->columns) - padding) / 64 * 64 / t->step_fields;
  if (fitting < t->split) return false;
  int64_t slabs = ceil_div(rounds, fitting / t->split);
  t->slab_steps = t->steps <= fitting ? t->steps : (int)ceil_div(rounds, slabs) * t->split;
  t->input_stride = (int)align_up((size_t)t->slab_steps * t->step_fields, 64) + padding;
  int input_bytes = 2 * s->columns * t->input_stride;
  plan_ring(t, rounds, (room - input_bytes) / warps);
  t->ring_bytes = (int)max64(t->ring_bytes, least_ring);
  t->shared_bytes = warps * t->ring_bytes + input_bytes;
  if (is_streamed(s)) t->shared_bytes = (int)max64(t->shared_bytes, gpu->shared_bytes / 2 + 1);
  return true;
}

// Steps are as long as they can be without leaving warps idle.
static void tile_rows(const Gpu *gpu, const ThinShape *s, ThinTiling *t) {
  int split = WARPS / t->tiles, chunks = MOST_CHUNKS, least = INT32_MAX;
  for (int each = MOST_CHUNKS; each >= 2; each /= 2) {
    int cost = plan_steps(s, t, each, split) * (each + 2);
    if (cost < least) least = cost, chunks = each;
  }
  t->warps = WARPS, t->is_leader = false;
  while (!divide_memory(gpu, s, t, plan_steps(s, t, chunks, split)) && (chunks > 2 || split > 1)) {
    if (chunks == 2) split /= 2;
    if (chunks > 2) chunks /= 2;
  }
}

ThinTiling thin_tiling(const Gpu *gpu, const ThinShape *shape, bool follows_leader) {
  int64_t tiles = ceil_div(shape->n, THIN_TILE_ROWS / (1 + shape->is_gated));
  int64_t waves = ceil_div(tiles, (int64_t)gpu->multiprocessors * MOST_TILES);
  ThinTiling t = {.grid = min64(tiles, waves * gpu->multiprocessors)};
  t.tiles = (int)ceil_div(tiles, t.grid);
  t.is_single = tile_one_row(gpu, shape, follows_leader, &t);
  if (!t.is_single) tile_rows(gpu, shape, &t);
  t.resident =
      t.warps <= WARPS && (t.is_single || (shape->columns <= 8 && !is_streamed(shape))) ? 2 : 1;
  return t;
}
