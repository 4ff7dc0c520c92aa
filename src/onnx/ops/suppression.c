// NonMaxSuppression. Each choice depends on all those before it, so it runs on the host.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "onnx/indexing.h"
#include "onnx/registry.h"

enum { BOXES, SCORES, MOST_BOXES, OVERLAP_LIMIT, SCORE_LIMIT, OPERANDS };

typedef struct {
  bool centered, has_score_limit;
} Settings;

typedef struct {
  float low[2], high[2], area, score;
  int64_t index;
} Box;

static Box read_box(const float *numbers, bool centered, float score, int64_t index) {
  Box box = {.score = score, .index = index};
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
static int compare_boxes(const void *left, const void *right) {
  const Box *a = left, *b = right;
  if (!isnan(a->score) != !isnan(b->score)) return isnan(a->score) ? 1 : -1;
  if (islessgreater(a->score, b->score)) return a->score < b->score ? 1 : -1;
  return a->index < b->index ? -1 : 1;
}

static float number(const HostTensor *scalar) { return *(const float *)scalar->data; }

// Leaves the chosen boxes of one image and class at the start of `boxes`, and gives their count.
static int64_t choose(const Settings *settings, const HostTensor *inputs, int64_t image,
                      int64_t class, Box *boxes) {
  int64_t total = inputs[SCORES].dims[2], most = *(const int64_t *)inputs[MOST_BOXES].data;
  const float *corners = (const float *)inputs[BOXES].data + image * total * 4;
  const float *scores =
      (const float *)inputs[SCORES].data + (image * inputs[SCORES].dims[1] + class) * total;
  int64_t count = 0, chosen = 0;
  for (int64_t i = 0; i < total; i++)
    if (!settings->has_score_limit || scores[i] > number(&inputs[SCORE_LIMIT]))
      boxes[count++] = read_box(corners + 4 * i, settings->centered, scores[i], i);
  qsort(boxes, count, sizeof *boxes, compare_boxes);
  for (int64_t i = 0; i < count && chosen < most; i++) {
    int64_t rival = 0;
    while (rival < chosen && !overlaps(&boxes[rival], &boxes[i], number(&inputs[OVERLAP_LIMIT])))
      rival++;
    if (rival == chosen) boxes[chosen++] = boxes[i];
  }
  return chosen;
}

static Status suppress(const void *settings, const HostTensor *inputs, HostTensor *triples) {
  float limit = number(&inputs[OVERLAP_LIMIT]);
  if (!(limit >= 0 && limit <= 1))
    return fail(STATUS_INVALID, "iou_threshold is %g, which is outside 0 to 1", limit);
  const int64_t *dims = inputs[SCORES].dims;
  int64_t most = min64(max64(*(const int64_t *)inputs[MOST_BOXES].data, 0), dims[2]);
  // Room for the most that there can be; pages that stay unused are never touched.
  TRY(host_tensor_create(I64, 2, (int64_t[]){dims[0] * dims[1] * most, 3}, triples));
  Box *boxes = calloc(dims[2] + 1, sizeof *boxes);
  if (!boxes) return out_of_memory();
  int64_t(*rows)[3] = triples->data, count = 0;
  for (int64_t pair = 0; most && pair < dims[0] * dims[1]; pair++) {
    int64_t image = pair / dims[1], class = pair % dims[1];
    int64_t chosen = choose(settings, inputs, image, class, boxes);
    for (int64_t i = 0; i < chosen; i++)
      memcpy(rows[count++], (int64_t[]){image, class, boxes[i].index}, sizeof *rows);
  }
  triples->dims[0] = count;
  free(boxes);
  return OK;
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
