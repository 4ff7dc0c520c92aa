#include "cuda/attention_tiling.h"

#include "cuda/hopper.h"

enum { WARP_QUERIES = 16, GROUP_WARPS = 4, GROUP_QUERIES = GROUP_WARPS * WARP_QUERIES };
enum { ONES_BYTES = 2048, BARRIERS_BYTES = 1024, STAGES = 4, MOST_SPLITS = 4 };
enum { SHORT_KEYS = 128, LONG_KEYS = 256, VERY_LONG_KEYS = 1024 };

typedef struct {
  Kernel *k;
  Graph *g;
  const Gpu *gpu;
  AttentionWork work;
  int key_bytes, value_bytes;  // of a row in shared memory
  int widest;
} Chooser;

static Sym *exceeds(const Chooser *c, Sym *count, int64_t bound) {
  return sym_less(c->g, sym_int(c->g, bound), count);
}

static Sym *within(const Chooser *c, Sym *count, int64_t bound) {
  return sym_less(c->g, count, sym_int(c->g, bound + 1));
}

static Sym *both(const Chooser *c, Sym *a, Sym *b) { return sym_mul(c->g, a, b); }

static Sym *tile_count(const Chooser *c, int queries) {
  return sym_ceil_div(c->g, c->work.queries, sym_int(c->g, queries));
}

static Sym *block_count(const Chooser *c, int queries) {
  return sym_mul(c->g, c->work.heads, tile_count(c, queries));
}

// Blocks that start early crowd on the multiprocessors that the kernel before leaves first. So each
// claims too much memory for more than `crowd` to share one, which saves up to 2 us.
static void add_spread(const Chooser *c, Variant variant, int crowd) {
  if (c->gpu->architecture == 90) {
    variant.shared_bytes = (int)max64(variant.shared_bytes, shared_room(c->gpu, crowd + 1) + 1024);
    variant.most_shared_bytes = (int)c->gpu->shared_bytes;
  }
  kernel_variant(c->k, variant);
}

// ---- kernels/attention.cu

typedef struct {
  int key_warps, run, span;
  bool is_one_run;
  bool is_alone;  // only if each block has a multiprocessor to itself
  int resident;   // blocks that the registers of a multiprocessor must hold
  int warps;
} Split;

static int split_queries(const Split *s) { return WARP_QUERIES * s->warps / s->key_warps; }

// The tiles, or the partial sums that then take their place; and the mask.
static int split_bytes(const Chooser *c, const Split *s) {
  int keys = s->is_one_run ? s->span : 2 * s->span;
  int tiles = (split_queries(s) + keys) * c->key_bytes + keys * c->value_bytes;
  int sums = s->warps * WARP_QUERIES * ((int)align_up(c->work.value_size, 32) + 8);
  return (int)max64(tiles, sums * (int)sizeof(float)) + keys * (int)sizeof(float);
}

// Wide heads take fewer keys at once, and then fewer queries.
static void shrink(Split *s) {
  if (s->span == 16) {
    s->warps /= 2;
    return;
  }
  s->span /= 2;
  s->run = (int)max64(16, min64(s->run, s->span / s->key_warps));
  if (s->key_warps * s->run > s->span) s->key_warps /= 2, s->warps /= 2;
}

// It leaves room for the next kernel to start beside it. One run that does not fit is left out.
static void add_split(const Chooser *c, Sym *condition, Split s) {
  enum { UNLIMITED = 32, HALF_OF_HOPPER = 113 << 10 };
  if (!s.warps) s.warps = 8;
  while (split_bytes(c, &s) > min64(c->gpu->shared_bytes, HALF_OF_HOPPER)) {
    if (s.is_one_run) return;
    shrink(&s);
  }
  Sym *blocks = block_count(c, split_queries(&s));
  if (s.is_one_run) condition = both(c, condition, within(c, c->work.keys, s.span));
  if (s.is_alone) condition = both(c, condition, within(c, blocks, c->gpu->multiprocessors));
  const char *defines =
      arena_format(c->g->arena,
                   "constexpr int WARPS = %d, KEY_WARPS = %d, RUN = %d, SPAN = %d, ONE_RUN = %d, "
                   "RESIDENT = %d;\n",
                   s.warps, s.key_warps, s.run, s.span, s.is_one_run, (int)max64(s.resident, 1));
  add_spread(c,
             (Variant){condition, "attention", defines, {blocks}, 32 * s.warps, split_bytes(c, &s)},
             s.is_alone ? 1 : UNLIMITED);
}

// ---- kernels/attention_short.cu

// It is left out unless two blocks fit on a multiprocessor.
static void add_short(const Chooser *c, int tile) {
  Graph *g = c->g;
  int bytes = (2 * GROUP_QUERIES + tile) * c->key_bytes + (GROUP_QUERIES + tile) * c->value_bytes +
              ONES_BYTES + tile * (int)sizeof(float);
  int floats = tile + c->value_bytes / 2;  // of a query, in registers
  int resident = floats <= 128 ? 4 : floats <= 272 ? 3 : 2;
  while (resident > 1 && bytes > shared_room(c->gpu, resident)) resident--;
  if (resident < 2) return;
  int multiprocessors = c->gpu->multiprocessors;
  Sym *room = sym_div(g, sym_int(g, (int64_t)resident * multiprocessors), c->work.heads);
  Sym *tiles = tile_count(c, GROUP_QUERIES);
  Sym *passes = sym_ceil_div(g, tiles, sym_max(g, room, sym_int(g, 1)));
  Variant variant = {
      .name = "attention_short",
      .defines = arena_format(g->arena, "constexpr int WARPS = %d, TILE = %d, RESIDENT = %d;\n",
                              GROUP_WARPS, tile, resident),
      .grid = {c->work.heads, sym_ceil_div(g, tiles, passes)},
      .threads = 32 * GROUP_WARPS,
      .shared_bytes = bytes};
  Sym *blocks = sym_mul(g, variant.grid[0], variant.grid[1]), *fits = within(c, c->work.keys, tile);
  for (int crowd = 1; crowd <= resident + 1; crowd++) {
    Sym *is_enough = within(c, blocks, (int64_t)crowd * multiprocessors);
    variant.condition = crowd <= resident ? both(c, fits, is_enough) : fits;
    add_spread(c, variant, crowd);
  }
}

// A number of keys that varies takes only two of the tiles, as each is a kernel to compile.
static void add_shorts(const Chooser *c, int fewest, int most) {
  static const int tiles[] = {32, 64, 80, 96, SHORT_KEYS, 160, 192, 208, LONG_KEYS};
  for (int i = 0; i < COUNT_OF(tiles); i++)
    if (tiles[i] > fewest && tiles[i] <= most &&
        (tiles[i] == most || sym_is_constant(c->work.keys)))
      add_short(c, tiles[i]);
}

// ---- kernels/attention_hopper.cu

typedef struct {
  int groups, tile, resident;
} Turns;

static bool may_pair(const Chooser *c) {
  return c->work.is_causal && !c->work.is_masked && c->widest <= 64;
}

// A message has the sums of one warp.
static int turns_bytes(const Chooser *c, const Turns *t, int messages) {
  return GROUP_QUERIES * t->groups * c->key_bytes +
         STAGES * t->tile * (c->key_bytes + c->value_bytes) + ONES_BYTES + BARRIERS_BYTES +
         messages * 32 * (c->value_bytes + 16);
}

static Variant turns_variant(const Chooser *c, Sym *condition, const Turns *t) {
  int warps = GROUP_WARPS * t->groups;
  const char *defines = arena_format(
      c->g->arena,
      "constexpr int WARPS = %d, TILE = %d, STAGES = %d, RESIDENT = %d, MAY_PAIR = %d;\n", warps,
      t->tile, STAGES, t->resident, t->groups == 2 && may_pair(c));
  return (Variant){condition, "attention_hopper", defines, .threads = 32 * warps};
}

// Clusters of `splits` blocks share the keys.
static void add_turns(const Chooser *c, Sym *condition, const Turns *t, int splits, int crowd) {
  int owned_warps = (int)ceil_div((int64_t)GROUP_WARPS * t->groups, splits);
  Variant variant = turns_variant(c, condition, t);
  variant.shared_bytes = turns_bytes(c, t, owned_warps * (splits - 1));
  variant.grid[0] = block_count(c, GROUP_QUERIES * t->groups);
  variant.grid[1] = sym_int(c->g, splits);
  variant.cluster[0] = variant.cluster[2] = splits > 1;
  variant.cluster[1] = splits;
  if (splits == 1 || variant.shared_bytes <= shared_room(c->gpu, crowd))
    add_spread(c, variant, crowd);
}

// Two blocks share a tile with many keys and one with few, if each has a multiprocessor to itself.
// That evens out a prompt, but not a few queries after a long past.
static void add_pairs(const Chooser *c, Sym *condition, const Turns *t) {
  Graph *g = c->g;
  int rows = GROUP_QUERIES * t->groups;
  Sym *pairs = block_count(c, 2 * rows);
  condition = both(c, condition, within(c, pairs, c->gpu->multiprocessors / 2));
  condition = both(c, condition, exceeds(c, c->work.keys, LONG_KEYS));
  condition = both(c, condition, sym_less(g, c->work.keys, sym_times(g, c->work.tokens, 2)));
  Variant variant = turns_variant(c, condition, t);
  variant.shared_bytes = turns_bytes(c, t, GROUP_WARPS * t->groups);
  variant.grid[0] = pairs;
  variant.grid[2] = sym_int(g, 2);
  variant.cluster[0] = variant.cluster[1] = 1;
  variant.cluster[2] = 2;
  add_spread(c, variant, 1);
}

// Four warpgroups in step are up to 8% faster than two pairs, if they fill the GPU as well.
static void add_wide_turns(const Chooser *c, Sym *condition) {
  const Turns t = {4, 64, 1};
  Sym *blocks = block_count(c, t.groups * GROUP_QUERIES);
  condition = both(c, condition, exceeds(c, c->work.keys, VERY_LONG_KEYS));
  condition = both(c, condition, exceeds(c, c->work.queries, VERY_LONG_KEYS));
  for (int splits = MOST_SPLITS; splits; splits--) {
    int room = cluster_room(c->gpu, splits);
    Sym *fills = both(c, within(c, blocks, room), exceeds(c, blocks, room * 7 / 8));
    if (splits == 1) fills = sym_max(c->g, fills, exceeds(c, blocks, (int64_t)8 * room));
    add_turns(c, both(c, condition, fills), &t, splits, 1);
  }
}

// Blocks of one warpgroup finish soonest, if there is room for all splits that the keys call for.
// They also waste the least on many sequences that end after a few tiles.
static void add_narrow_turns(const Chooser *c, Sym *condition) {
  const Turns t = {1, 64, 4};
  Sym *blocks = block_count(c, GROUP_QUERIES);
  for (int splits = 1; splits <= MOST_SPLITS; splits++) {
    Sym *pays = within(c, blocks, cluster_room(c->gpu, splits));
    if (splits < MOST_SPLITS) pays = both(c, pays, within(c, c->work.keys, 2LL * t.tile * splits));
    add_turns(c, both(c, condition, pays), &t, splits, 1);
  }
  if (c->work.is_causal) return;
  condition = both(c, condition, within(c, c->work.keys, 7LL * t.tile));
  condition = both(c, condition, exceeds(c, blocks, 2LL * c->gpu->multiprocessors));
  add_turns(c, both(c, condition, within(c, blocks, 3LL * c->gpu->multiprocessors)), &t, 1, 3);
  add_turns(c, condition, &t, 1, t.resident);
}

// The keys are split if all blocks still run at once, and each gets a few tiles.
static void add_long(const Chooser *c, Sym *condition) {
  const Turns t = {2, c->widest > 128 ? 32 : 64, c->widest > 64 ? 1 : 2};
  if (c->widest <= 64) add_narrow_turns(c, condition);
  if (!c->work.is_causal && !c->work.is_masked && c->widest <= 64) add_wide_turns(c, condition);
  Sym *blocks = block_count(c, t.groups * GROUP_QUERIES);
  for (int crowd = 1; crowd <= t.resident; crowd++) {
    for (int splits = MOST_SPLITS; splits > 1; splits--) {
      int64_t fewest_keys = (int64_t)(crowd > 1 ? 4 : 1) * t.tile * splits;
      Sym *pays = both(c, within(c, blocks, (int64_t)crowd * cluster_room(c->gpu, splits)),
                       exceeds(c, c->work.keys, fewest_keys));
      add_turns(c, both(c, condition, pays), &t, splits, crowd);
    }
    if (crowd == 1 && may_pair(c)) add_pairs(c, condition, &t);
  }
  if (t.resident > 1)
    add_turns(c, both(c, condition, within(c, blocks, c->gpu->multiprocessors)), &t, 1, 1);
  add_turns(c, condition, &t, 1, t.resident);
}

// ---- The choice

static void add_floats(const Chooser *c, Sym *always) {
  int run = c->widest > 32 ? 16 : 32;
  // With all keys in one warp, its queries are split into their high and low parts less often.
  const Split whole = {1, 32, 32, .resident = c->widest > 32 ? 2 : 4, .warps = 4};
  int64_t room = (int64_t)whole.resident * c->gpu->multiprocessors;
  if (c->widest <= 64) add_split(c, exceeds(c, block_count(c, split_queries(&whole)), room), whole);
  add_split(c, always, (Split){4, run, 4 * run, .is_alone = true});
  add_split(c, always, (Split){4, run, 4 * run, .resident = c->widest > 32 ? 1 : 2});
}

static void add_halves(const Chooser *c, Sym *always) {
  Sym *is_many = exceeds(c, block_count(c, WARP_QUERIES), (int64_t)6 * c->gpu->multiprocessors);
  Sym *is_not_short = exceeds(c, c->work.keys, SHORT_KEYS);
  Split one_run = {4, 64, LONG_KEYS, true, true};
  if (c->gpu->architecture != 90) {
    add_split(c, is_many, (Split){1, 64, 64, .resident = c->widest <= 32 ? 3 : 1});
    one_run.is_alone = false;
    add_split(c, is_not_short, one_run);
  } else if (c->widest <= 64) {
    add_shorts(c, 0, SHORT_KEYS);
    add_split(c, always, one_run);
    add_shorts(c, SHORT_KEYS, LONG_KEYS);
    add_long(c, always);
    return;
  } else {
    add_shorts(c, 0, SHORT_KEYS);
    add_long(c, sym_max(c->g, is_many, exceeds(c, c->work.keys, LONG_KEYS)));
  }
  add_split(c, always, (Split){4, 32, 128, .is_alone = true});
  add_split(c, always, (Split){4, 32, 128});
}

void add_attention_variants(Kernel *k, const AttentionWork *work) {
  size_t bytes = dtype_size(work->dtype);
  const Chooser c = {k,
                     k->g,
                     k->target->gpu,
                     *work,
                     (int)align_up(work->head_size * bytes, 64),
                     (int)align_up(work->value_size * bytes, 64),
                     (int)max64(work->head_size, work->value_size)};
  Sym *always = sym_int(k->g, 1);
  if (work->is_cached && work->dtype != F32 && c.gpu->architecture == 90) {
    add_long(&c, always);
    return;
  }
  // One short sequence: the warps of a block share 16 queries and split the keys.
  add_split(&c, always, (Split){8, 16, SHORT_KEYS, .is_one_run = true, .is_alone = true});
  work->dtype == F32 ? add_floats(&c, always) : add_halves(&c, always);
}
