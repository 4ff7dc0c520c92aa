// NonMaxSuppression. Each choice depends on all those before it, so it runs on the host.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/parallel.h"
#include "onnx/indexing.h"
#include "onnx/registry.h"

enum { BOXES, SCORES, MOST_BOXES, OVERLAP_LIMIT, SCORE_LIMIT, OPERANDS };
// Starting a thread costs about as much as looking at this many scores.
enum { LEAST_SHARE = 1 << 16, MOST_SHARES = 8 };

typedef struct {
  bool centered, has_score_limit;
} Settings;

typedef struct {
  float score;
  int32_t index;
} Candidate;

typedef struct {
  float low[2], high[2], area;
} Box;

static Box read_box(const float *numbers, bool centered) {
  Box box;
  for (int i = 0; i < 2; i++) {
    box.low[i] = centered ? numbers[i] - numbers[i + 2] / 2 : fminf(numbers[i], numbers[i + 2]);
    box.high[i] = centered ? numbers[i] + numbers[i + 2] / 2 : fmaxf(numbers[i], numbers[i + 2]);
  }
  box.area = (box.high[0] - box.low[0]) * (box.high[1] - box.low[1]);
  return box;
}

static bool overlaps(const Box *a, const Box *b, float limit) {
  float shared = 1;
  for (int i = 0; i < 2; i++) {
    float low = a->low[i] > b->low[i] ? a->low[i] : b->low[i];
    float high = a->high[i] < b->high[i] ? a->high[i] : b->high[i];
    if (high <= low) return false;
    shared *= high - low;
  }
  return shared / (a->area + b->area - shared) > limit;
}

// Falling scores with NaN last, then rising indices.
static bool comes_before(const Candidate *a, const Candidate *b) {
  if (!isnan(a->score) != !isnan(b->score)) return !isnan(a->score);
  return islessgreater(a->score, b->score) ? a->score > b->score : a->index < b->index;
}

// Candidates wait in a heap, as most are never reached.
static void sift_down(Candidate *heap, int64_t count, int64_t at) {
  Candidate sinking = heap[at];
  for (int64_t child; (child = 2 * at + 1) < count; at = child) {
    child += child + 1 < count && comes_before(&heap[child + 1], &heap[child]);
    if (!comes_before(&heap[child], &sinking)) break;
    heap[at] = heap[child];
  }
  heap[at] = sinking;
}

static float number(const HostTensor *scalar) { return *(const float *)scalar->data; }

typedef struct {
  const Settings *settings;
  const HostTensor *inputs;
  int64_t pairs, most;  // of an image and a class; boxes for each
  int shares;
  int64_t (*rows)[3], *counts;  // each pair has room for `most` rows
} Work;

static void choose(const Work *work, int64_t pair, Candidate *heap, Box *chosen) {
  const HostTensor *inputs = work->inputs;
  int64_t classes = inputs[SCORES].dims[1], total = inputs[SCORES].dims[2], count = 0, found = 0;
  const float *corners = (const float *)inputs[BOXES].data + pair / classes * total * 4;
  const float *scores = (const float *)inputs[SCORES].data + pair * total;
  float least = number(&inputs[SCORE_LIMIT]), limit = number(&inputs[OVERLAP_LIMIT]);
  for (int32_t i = 0; i < total; i++) {
    heap[count] = (Candidate){scores[i], i};
    count += !work->settings->has_score_limit || scores[i] > least;
  }
  for (int64_t i = count / 2; i--;) sift_down(heap, count, i);
  while (count && found < work->most) {
    int64_t index = heap[0].index, rival = 0;
    heap[0] = heap[--count];
    sift_down(heap, count, 0);
    chosen[found] = read_box(corners + 4 * index, work->settings->centered);
    while (rival < found && !overlaps(&chosen[rival], &chosen[found], limit)) rival++;
    if (rival == found)
      memcpy(work->rows[pair * work->most + found++],
             (int64_t[]){pair / classes, pair % classes, index}, sizeof *work->rows);
  }
  work->counts[pair] = found;
}

static Status choose_share(void *context, int share) {
  const Work *work = context;
  Candidate *heap = calloc(work->inputs[SCORES].dims[2], sizeof *heap);
  Box *chosen = calloc(work->most, sizeof *chosen);
  Status status = heap && chosen ? OK : out_of_memory();
  for (int64_t pair = share; heap && chosen && pair < work->pairs; pair += work->shares)
    choose(work, pair, heap, chosen);
  free(heap);
  free(chosen);
  return status;
}

static Status suppress(const void *settings, const HostTensor *inputs, HostTensor *triples) {
  float limit = number(&inputs[OVERLAP_LIMIT]);
  if (!(limit >= 0 && limit <= 1))
    return fail(STATUS_INVALID, "iou_threshold is %g, which is outside 0 to 1", limit);
  const int64_t *dims = inputs[SCORES].dims;
  Work work = {settings, inputs, dims[0] * dims[1],
               min64(max64(*(const int64_t *)inputs[MOST_BOXES].data, 0), dims[2])};
  // Room for the most that there can be; pages that stay unused are never touched.
  TRY(host_tensor_create(I64, 2, (int64_t[]){work.pairs * work.most, 3}, triples));
  if (!triples->dims[0]) return OK;
  work.shares = (int)min64(min64(work.pairs, MOST_SHARES), work.pairs * dims[2] / LEAST_SHARE + 1);
  work.rows = triples->data;
  if (!(work.counts = calloc(work.pairs, sizeof *work.counts))) return out_of_memory();
  Status status = parallel_for(work.shares, choose_share, &work);
  triples->dims[0] = 0;
  for (int64_t pair = 0; pair < work.pairs; triples->dims[0] += work.counts[pair++])
    memmove(work.rows + triples->dims[0], work.rows + pair * work.most,
            work.counts[pair] * sizeof *work.rows);
  free(work.counts);
  return status;
}

static void lower_non_max_suppression(Lowering *l) {
  Settings settings = {attr_int(l, "center_point_box", 0), has_input(l, SCORE_LIMIT)};
  claim(l);
  Graph *g = l->g;
  Node *operands[OPERANDS] = {input(l, BOXES), input(l, SCORES)}, *triples;
  Node *boxes = operands[BOXES], *scores = operands[SCORES];
  if (ir_rank(scores) != 3 ||
      !shape_guard_equal(g, &boxes->shape,
                         &SHAPE(scores->shape.dim[0], scores->shape.dim[2], sym_int(g, 4))))
    ir_fail(g, "boxes of shape %s do not fit scores of shape %s", shape_text(g, &boxes->shape),
            shape_text(g, &scores->shape));
  for (int i = 0; i < OPERANDS; i++) {
    DType dtype = i == MOST_BOXES ? I64 : F32;
    if (i >= MOST_BOXES) operands[i] = has_input(l, i) ? scalar_input(l, i) : ir_int(g, dtype, 0);
    operands[i] = ir_cast(g, operands[i], dtype);
  }
  HostCall call = {suppress, arena_copy(g->arena, &settings, sizeof settings), OPERANDS, 1};
  run_on_host(l, call, operands, &triples);
  guard_value(g, ir_dim(g, triples, 1));
  output(l, 0, triples);
}

const OnnxOp suppression_ops[] = {
    {"", "NonMaxSuppression", 10, OPSET_REVIEWED, OPERANDS, lower_non_max_suppression},
    {0},
};
