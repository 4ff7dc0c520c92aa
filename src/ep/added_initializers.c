#include "ep/added_initializers.h"

#include <string.h>

#include "base/map.h"

typedef struct {
  Arena *arena;
  const OnnxModel *model;
  OrtSessionOptions *copy;
  OrtValue *sample;
  bool *is_added;  // by value
} Search;

// Session options do not list their initializers, but refuse a second one of a name.
static void mark_added(void *context) {
  const Search *s = context;
  Map first_of_name = {0};
  FOR_EACH (each, s->model->values) {
    const OnnxValue *value = *each;
    if (!value->is_constant) continue;
    void **first = map_slot(s->arena, &first_of_name, value->name, strlen(value->name));
    Status refusal = *first ? OK : ORT(AddInitializer, s->copy, value->name, s->sample);
    s->is_added[value->id] = *first ? s->is_added[((OnnxValue *)*first)->id] : refusal != OK;
    *first = (void *)value;
    status_free(refusal);
  }
}

static Status search(Search *s, const OrtSessionOptions *session) {
  static float number;
  OrtAllocator *allocator;
  TRY(ORT(GetAllocatorWithDefaultOptions, &allocator));
  TRY(ORT(CreateTensorWithDataAsOrtValue, allocator->Info(allocator), &number, sizeof number, NULL,
          0, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &s->sample));
  TRY(ORT(CloneSessionOptions, session, &s->copy));
  return arena_try(s->arena, mark_added, s);
}

static const OnnxValue *added_among(const OnnxValues *values, const bool *is_added) {
  FOR_EACH (value, *values)
    if (*value && is_added[(*value)->id]) return *value;
  return NULL;
}

static const OnnxValue *added_in(const OnnxNode *node, const bool *is_added) {
  const OnnxValue *found = added_among(&node->inputs, is_added);
  FOR_EACH (attr, node->attrs) {
    if (!attr->graph) continue;
    if (!found) found = added_among(&attr->graph->outputs, is_added);
    FOR_EACH (inner, attr->graph->nodes)
      if (!found) found = added_in(inner, is_added);
  }
  return found;
}

const OnnxValue **find_added_initializers(Arena *arena, const OrtSessionOptions *session,
                                          const OnnxModel *model) {
  Search s = {arena, model, .is_added = NEW(arena, bool, model->values.count)};
  Status status = search(&s, session);
  ort->ReleaseSessionOptions(s.copy);
  ort->ReleaseValue(s.sample);
  arena_check(arena, status);
  const OnnxValue **found = NEW(arena, const OnnxValue *, model->graph.nodes.count);
  for (int i = 0; i < model->graph.nodes.count; i++)
    found[i] = added_in(&model->graph.nodes.items[i], s.is_added);
  return found;
}
