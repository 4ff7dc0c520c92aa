// TfIdfVectorizer on integers. The host counts the n-grams, in a sorted copy of the pool.
#include <inttypes.h>
#include <stdlib.h>

#include "onnx/registry.h"

typedef enum { MODE_TF, MODE_IDF, MODE_TFIDF } Mode;

typedef struct {
  const int64_t *tokens;
  int64_t length, stride, column;
  float weight;
} Gram;

typedef struct {
  Mode mode;
  int64_t shortest, longest, most_skipped, columns;
  VEC(Gram) grams;
} Pool;

static int compare_grams(const void *left, const void *right) {
  const Gram *a = left, *b = right;
  if (a->length != b->length) return a->length < b->length ? -1 : 1;
  for (int64_t i = 0; i < a->length; i++) {
    int64_t x = a->tokens[i * a->stride], y = b->tokens[i * b->stride];
    if (x != y) return x < y ? -1 : 1;
  }
  return 0;
}

static void count_row(const Pool *pool, const int64_t *tokens, int64_t size, float *counts) {
  for (int64_t length = pool->shortest; length <= min64(pool->longest, size); length++) {
    int64_t widest = length == 1 ? 1 : min64(pool->most_skipped, (size - 1) / (length - 1) - 1) + 1;
    for (int64_t stride = 1; stride <= widest; stride++)
      for (int64_t at = 0; at + (length - 1) * stride < size; at++) {
        const Gram *found = bsearch(&(Gram){tokens + at, length, stride}, pool->grams.items,
                                    pool->grams.count, sizeof(Gram), compare_grams);
        if (!found) continue;
        float before = pool->mode == MODE_IDF ? 0 : counts[found->column];
        counts[found->column] = before + found->weight;
      }
  }
}

static Status count_grams(const void *settings, const HostTensor *x, HostTensor *counts) {
  const Pool *pool = settings;
  int64_t rows = x->dims[0], size = x->dims[1];
  TRY(host_tensor_create(F32, 2, (int64_t[]){rows, pool->columns}, counts));
  for (int64_t row = 0; size && pool->grams.count && row < rows; row++)
    count_row(pool, (const int64_t *)x->data + row * size, size,
              (float *)counts->data + row * pool->columns);
  return OK;
}

// `starts` holds the place in `tokens` of the first gram of each length, from 1.
static void fill_pool(Graph *g, Pool *pool, Ints tokens, Ints starts, Ints columns,
                      const OnnxAttr *weights) {
  if (pool->shortest < 1 || pool->longest < pool->shortest || pool->most_skipped < 0)
    ir_fail(g, "the lengths of the n-grams, or the skip count, are out of range");
  bool weighted = pool->mode != MODE_TF && weights && weights->count;
  if (weighted && weights->count != columns.count)
    ir_fail(g, "there are %d weights for %d n-grams", weights->count, columns.count);
  pool->longest = min64(pool->longest, starts.count);
  for (int i = 0; i < columns.count; i++) {
    if (columns.items[i] < 0 || columns.items[i] >= MAX_DIMENSION)
      ir_fail(g, "ngram_indexes holds %" PRId64, columns.items[i]);
    pool->columns = max64(pool->columns, columns.items[i] + 1);
  }
  for (int length = 1; length <= starts.count; length++) {
    int64_t at = starts.items[length - 1];
    int64_t end = length < starts.count ? starts.items[length] : tokens.count;
    if (at < 0 || end < at || end > tokens.count || (end - at) % length ||
        (end - at) / length > columns.count - pool->grams.count)
      ir_fail(g, "ngram_counts does not fit the pool and ngram_indexes");
    for (; at < end; at += length)
      VEC_PUSH(g->arena, pool->grams,
               {tokens.items + at, length, 1, columns.items[pool->grams.count],
                weighted ? weights->floats[pool->grams.count] : 1});
  }
  if (pool->grams.count) qsort(pool->grams.items, pool->grams.count, sizeof(Gram), compare_grams);
}

static void lower_tf_idf_vectorizer(Lowering *l) {
  Mode mode = attr_choice(l, "mode", (const char *[]){"TF", "IDF", "TFIDF", NULL});
  Pool pool = {mode, attr_int(l, "min_gram_length", 0), attr_int(l, "max_gram_length", 0),
               attr_int(l, "max_skip_count", 0)};
  Ints tokens = attr_ints(l, "pool_int64s"), starts = attr_ints(l, "ngram_counts");
  Ints columns = attr_ints(l, "ngram_indexes");
  const OnnxAttr *weights = attr_find(l, "weights", ATTR_FLOATS);
  claim(l);
  Graph *g = l->g;
  Node *x = input(l, 0), *rows = ir_with_rank(g, ir_cast(g, x, I64), 2), *y;
  fill_pool(g, &pool, tokens, starts, columns, weights);
  run_on_host(l, (HostCall){count_grams, arena_copy(g->arena, &pool, sizeof pool), 1, 1}, &rows,
              &y);
  Sym *width = sym_int(g, pool.columns);
  y = ir_reshape(g, y, ir_rank(x) == 2 ? SHAPE(ir_dim(g, x, 0), width) : SHAPE(width));
  output(l, 0, y);
}

const OnnxOp ngrams_ops[] = {
    {"", "TfIdfVectorizer", 9, OPSET_REVIEWED, 1, lower_tf_idf_vectorizer},
    {0},
};
