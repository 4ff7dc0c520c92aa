// Tries each way to divide a thin layer, and takes the one with the least estimated time.
#include "cuda/thin_tiling.h"

#include "base/arena.h"
#include "cuda/hopper.h"

enum { LEAST_STAGES = 3, FETCHERS = 2, DIGIT_BYTES = 960 };
// A weight of this size takes longer to load than the kernels ahead of it leave it time for.
enum { STREAMING_BYTES = 6 << 20 };
// For each multiprocessor: what is on its way from device memory at first and later on, and what
// remains to be asked for when the next kernel may start.
enum { FIRST_BYTES_IN_FLIGHT = 36 << 10, BYTES_IN_FLIGHT = 54 << 10, LEAD_BYTES = 40 << 10 };
// A multiprocessor has four schedulers, each with this many registers for a lane of all its warps.
// A single row of a small layer takes few, so that the kernels of a whole decoder layer fit.
enum { SCHEDULERS = 4, LANE_REGISTERS = 512, MOST_REGISTERS = 255, FEW_REGISTERS = 64 };
// Those that a thread needs beside the input and the weights.
enum { WORKING_REGISTERS = 44 };

// What a block may take of a multiprocessor.
typedef struct {
  int shared_bytes, blocks;
} Share;

static bool is_streamed(const ThinShape *s) {
  return s->n * s->row_bytes * (1 + s->is_gated) >= STREAMING_BYTES;
}

static int column_tiles(const ThinShape *s) { return (int)ceil_div(s->rows, 8); }
static int pieces(const ThinTiling *t) { return t->rounds * t->turns; }

static ThinStrip plan_strip(const ThinShape *s, const ThinTiling *t, int item_bits) {
  if (!item_bits) return (ThinStrip){0};
  int64_t fields = (int64_t)t->split * t->step_fields;
  int64_t bits = (ceil_div(fields, t->block) + (fields % t->block != 0)) * item_bits;
  int64_t stride = t->step_fields % t->block ? item_bits : t->step_fields / t->block * item_bits;
  int64_t aligned = common_divisor(ceil_div(s->blocks * item_bits, 8),
                                   common_divisor(stride % 8 ? 1 : stride / 8, THIN_CHUNK_BYTES));
  int64_t reach = ceil_div(bits, 8) + (stride % 8 != 0) + THIN_CHUNK_BYTES - aligned;
  return (ThinStrip){(int)(ceil_div(reach, THIN_CHUNK_BYTES) | 1) * THIN_CHUNK_BYTES, (int)aligned};
}

static int stages_of(const ThinTiling *t, int piece_bytes, int bytes) {
  return (int)min64(t->stages, max64(1, (bytes + piece_bytes / 2) / piece_bytes));
}

// Padding spreads the rows over the banks. With one chunk none collide, but copies that land across
// sectors of 32 bytes cost device memory up to a twentieth of its speed.
static int row_padding(const ThinShape *s) {
  return THIN_CHUNK_BYTES * (!is_streamed(s) ? 1 : s->bits == 16 ? 4 : 2);
}

static bool plan_ring(const ThinShape *s, Share share, ThinTiling *t) {
  t->scales = plan_strip(s, t, s->scale_bits);
  t->zeros = plan_strip(s, t, s->zero_bits);
  int round_bytes = t->split * t->step_chunks * THIN_CHUNK_BYTES;
  t->pitch = round_bytes + row_padding(s);
  int stage = t->groups * THIN_TILE_ROWS * (t->pitch + t->scales.pitch + t->zeros.pitch) + 16;
  int fixed = t->split * t->groups * (t->is_single ? DIGIT_BYTES : 0) +
              t->split * s->rows * (t->tiles * THIN_TILE_ROWS + 5) * (int)sizeof(float);
  t->stages = (int)min64(pieces(t), (share.shared_bytes - fixed) / stage);
  t->shared_bytes = fixed + t->stages * stage;
  t->fetchers = t->has_copy_engine && (is_streamed(s) || t->stages < pieces(t)) ? FETCHERS : 0;
  int piece = (int)(stage * s->row_bytes / t->rounds / round_bytes);  // on average
  t->first_in_flight = stages_of(t, piece, FIRST_BYTES_IN_FLIGHT);
  t->in_flight = stages_of(t, piece, BYTES_IN_FLIGHT);
  t->next_piece = (int)max64(0, pieces(t) - 1 - LEAD_BYTES / piece);
  return t->stages >= min64(pieces(t), LEAST_STAGES);
}

static int least_chunks(const ThinShape *s, const ThinTiling *t) {
  return t->is_single ? 8 : s->bits == 16 ? 4 : 2;
}

// Blocks of ten warps have two on some schedulers and three on the others, which leaves 224
// registers there to the kernel beside them. So other layers that stream keep to that.
static int thread_registers(const ThinShape *s, Share share, const ThinTiling *t) {
  int warps = t->split * t->groups + t->fetchers, registers = LANE_REGISTERS / share.blocks;
  if (t->is_single && !is_streamed(s)) return FEW_REGISTERS;
  if (share.blocks > 1 && t->fetchers) registers = warps == 9 || warps == 10 ? 288 : 224;
  return (int)min64(MOST_REGISTERS, registers / ceil_div(warps, SCHEDULERS) / 8 * 8);
}

static bool plan_registers(const ThinShape *s, Share share, ThinTiling *t) {
  t->registers = thread_registers(s, share, t);
  int step = t->is_single ? 18 : t->step_fields / 8 * s->planes * column_tiles(s);
  int fitting = (t->registers - WORKING_REGISTERS - 2 * t->step_chunks) / step;
  int most_span = !t->is_single && !is_streamed(s) ? 1 : s->bits == 16 ? 4 : 2;
  t->span = (int)max64(1, min64(min64(fitting, t->rounds), most_span));
  return fitting > 0 || t->step_chunks == least_chunks(s, t);
}

// Completes a tiling whose step, split and groups are set. False if it does not fit.
static bool lay_out(const ThinShape *s, Share share, ThinTiling *t) {
  t->step_fields = t->step_chunks * THIN_CHUNK_BYTES * 8 / s->bits;
  int64_t steps = ceil_div(s->depth, t->step_fields);
  t->rounds = (int)ceil_div(steps, t->split);
  t->turns = (int)ceil_div(t->tiles, t->groups);
  t->block = s->blocks > 1 ? s->block : steps * t->step_fields;
  return t->split <= steps && plan_ring(s, share, t) && plan_registers(s, share, t);
}

// Rough cycles of a block, from the instructions of an item and of a step of the input. While it
// waits for device memory, its own work counts for little.
static int64_t estimate(const ThinShape *s, Share share, const ThinTiling *t) {
  enum { LOAD = 400, COPY = 25, WITHOUT_OVERLAP = 6000, BYTES_EACH_CYCLE = 12, STRETCH_BYTES = 96 };
  int64_t words = t->step_fields / 32, columns = (int64_t)column_tiles(s) * s->planes;
  int64_t item = t->is_single ? 150 : 30 + 30 * columns + words * (20 + 8 * columns);
  int64_t input = t->is_single ? 120 : words * columns * (s->is_normed ? 48 : 16);
  int64_t copies = (int64_t)t->groups * 8 * (1 + !!s->scale_bits + !!s->zero_bits);
  // A warp alone leaves most cycles unused.
  int64_t pace = ceil_div((int64_t)t->split * t->groups, SCHEDULERS) + 2;
  int64_t work = ceil_div(t->rounds, t->span) * LOAD + t->rounds * input * pace +
                 pieces(t) * max64(item * pace, t->fetchers ? COPY * copies : 0);
  int64_t row_bytes = s->row_bytes + ceil_div(t->rounds, t->span) * STRETCH_BYTES;
  int64_t memory = is_streamed(s) ? row_bytes * t->tiles * THIN_TILE_ROWS / BYTES_EACH_CYCLE : 0;
  return max64(work, memory) + work / 4 + (share.blocks == 1 ? WITHOUT_OVERLAP : 0);
}

// More would leave too few registers for each. A small layer's depth may take further warps.
static int most_warps(const ThinShape *s, const ThinTiling *t) {
  if (is_streamed(s)) return 10;
  return !t->is_single ? 16 : t->groups > 1 ? 12 : 20;
}

// Lowers `least`, and sets `best`, if a tiling within the share is faster.
static void search(const ThinShape *s, Share share, ThinTiling *best, int64_t *least) {
  ThinTiling t = *best;
  for (t.step_chunks = s->bits == 16 ? 16 : 8; t.step_chunks >= least_chunks(s, &t);
       t.step_chunks /= 2)
    for (t.groups = 1; t.groups <= t.tiles; t.groups++)
      for (t.split = most_warps(s, &t) / t.groups; t.split; t.split--) {
        int64_t cycles = lay_out(s, share, &t) ? estimate(s, share, &t) : INT64_MAX;
        if (cycles < *least) *least = cycles, *best = t;
      }
}

ThinTiling thin_tiling(const Gpu *gpu, const ThinShape *s, bool follows_leader) {
  int64_t tiles = ceil_div(s->n, THIN_TILE_ROWS / (1 + s->is_gated)), least = INT64_MAX;
  int64_t most_tiles = s->rows == 1 ? 32 : 16;  // their sums stay in shared memory
  int64_t waves = ceil_div(tiles, gpu->multiprocessors * most_tiles);
  ThinTiling t = {
      .is_single = s->rows == 1 && s->bits == 4 && (s->blocks == 1 || s->block % 32 == 0),
      .has_copy_engine = gpu->architecture >= 90,
      .grid = min64(tiles, waves * gpu->multiprocessors)};
  t.tiles = (int)ceil_div(tiles, t.grid);
  bool leads = t.tiles > 1 && !follows_leader;
  int half = shared_room(gpu, 2) + (leads ? RESERVED_BYTES : -RESERVED_BYTES);
  // Before Hopper no kernel starts early, so none needs the other half.
  if (t.has_copy_engine) search(s, (Share){half, 2}, &t, &least);
  int64_t beside_others = least;
  if (!t.has_copy_engine || !t.is_single) search(s, (Share){gpu->shared_bytes, 1}, &t, &least);
  t.is_leader = leads && least == beside_others;
  if (least == beside_others && (leads || is_streamed(s))) t.shared_bytes = half;
  return t;
}
