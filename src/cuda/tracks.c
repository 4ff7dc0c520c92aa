// Finds the steps that may run side by side. Each goes to the track on which it can start first,
// by a rough estimate of times at the sizes of the traced run. Tracks never change a result.
#include <math.h>

#include "cuda/scheduler.h"

// In microseconds on an H100: a short kernel; waiting for another track; the host's added work in
// launching a graph that is not one chain.
static const double STEP_TIME = 3, CROSSING_TIME = 0.5, BRANCHING_TIME = 10;
// A step that takes more bytes than this keeps the whole GPU busy, and is worth no more memory.
static const double FILLING_BYTES = 64e6, BYTES_EACH_MICROSECOND = 1e6;

bool progress_within(const Progress *a, const Progress *b) {
  for (int track = 0; track < MOST_TRACKS; track++)
    if (a->steps[track] > b->steps[track]) return false;
  return true;
}

static void progress_join(Progress *a, const Progress *b) {
  for (int track = 0; track < MOST_TRACKS; track++)
    a->steps[track] = (int)max64(a->steps[track], b->steps[track]);
}

static Step *last_of(const Scheduler *s, int steps) { return s->schedule->steps.items[steps - 1]; }
static double end_of(const Scheduler *s, int steps) { return steps ? last_of(s, steps)->end : 0; }

typedef struct {
  Buffer *const *outputs;
  int output_count, first;
  bool writes_result;
} Group;

// A result may lie where an argument that it is made from does.
static bool is_written(const Group *group, const Buffer *buffer) {
  if (buffer->place == IN_ARGUMENT) return group->writes_result;
  for (int i = 0; i < group->output_count; i++)
    if (group->outputs[i] == buffer) return true;
  return buffer->is_common || !buffer->written || buffer->written > group->first;
}

static void note_needs(const Scheduler *s, const Group *group, const Buffer *buffer,
                       Progress *needs) {
  if (is_written(group, buffer)) progress_join(needs, &buffer->used);
  if (!buffer->written) return;
  int *need = &needs->steps[last_of(s, buffer->written)->track];
  *need = (int)max64(*need, buffer->written);
}

static int earliest_track(const Scheduler *s, const Progress *needs, double *out_start) {
  int best = 0;
  for (int track = 0; track < MOST_TRACKS; track++) {
    int own = s->tracks.steps[track];
    double start = end_of(s, own);
    for (int other = 0; other < MOST_TRACKS; other++)
      if (other != track && needs->steps[other] > (own ? last_of(s, own)->after.steps[other] : 0))
        start = fmax(start, end_of(s, needs->steps[other]) + CROSSING_TIME);
    // A step that continues no work of this track will cost a crossing later.
    bool continues = own ? needs->steps[track] == own : !track;
    if (!continues) start += CROSSING_TIME;
    if (!track || start < *out_start) best = track, *out_start = start;
  }
  return best;
}

static double step_bytes(const Step *step) {
  double bytes = 0;
  FOR_EACH (operand, step->operands)
    if (operand->buffer && operand->buffer->place == IN_ARENA)
      bytes += (double)operand->buffer->bytes->value;
  return bytes;
}

static double step_time(const Step *step) {
  return STEP_TIME + step_bytes(step) / BYTES_EACH_MICROSECOND;
}

static void append(Scheduler *s, Step *step, int track, const Progress *needs) {
  step->track = track;
  if (s->tracks.steps[track]) step->after = last_of(s, s->tracks.steps[track])->after;
  step->after.steps[track] = s->tracks.steps[track];
  for (int other = 0; other < MOST_TRACKS; other++) {
    if (needs->steps[other] <= step->after.steps[other]) continue;
    progress_join(&step->after, &last_of(s, needs->steps[other])->after);
    step->after.steps[other] = step->awaits.steps[other] = needs->steps[other];
  }
}

void put_on_track(Scheduler *s, int first, Buffer *const *outputs, int output_count) {
  Group group = {outputs, output_count, first};
  for (int i = 0; i < output_count; i++)
    group.writes_result |= outputs[i] && outputs[i]->place == IN_RESULT;
  Step **steps = s->schedule->steps.items;
  Progress needs = {0};
  for (int n = first; n < s->schedule->steps.count; n++) {
    if (step_bytes(steps[n]) > FILLING_BYTES) progress_join(&needs, &s->tracks);
    FOR_EACH (operand, steps[n]->operands)
      if (operand->buffer && operand->buffer->place != IN_CONSTANT)
        note_needs(s, &group, operand->buffer, &needs);
  }
  double time = 0;
  int track = earliest_track(s, &needs, &time);
  for (int n = first; n < s->schedule->steps.count; n++) {
    append(s, steps[n], track, &needs);
    steps[n]->end = time += step_time(steps[n]);
    s->tracks.steps[track] = n + 1;
    FOR_EACH (operand, steps[n]->operands) {
      if (!operand->buffer || operand->buffer->place == IN_CONSTANT) continue;
      if (is_written(&group, operand->buffer)) operand->buffer->written = n + 1;
      operand->buffer->used.steps[track] = n + 1;
    }
  }
}

void settle_tracks(Scheduler *s) {
  Schedule *schedule = s->schedule;
  double one_after_another = 0, side_by_side = 0;
  FOR_EACH (step, schedule->steps) {
    one_after_another += step_time(*step);
    side_by_side = fmax(side_by_side, (*step)->end);
    schedule->tracks = (int)max64(schedule->tracks, (*step)->track + 1);
  }
  if (schedule_has_only_kernels(schedule) && !s->is_body &&
      side_by_side + BRANCHING_TIME < one_after_another)
    return;
  schedule->tracks = 1;
  for (int n = 0; n < schedule->steps.count; n++) {
    Step *step = schedule->steps.items[n];
    step->track = 0;
    step->after = (Progress){{n}};
    FOR_EACH (operand, step->operands)
      if (operand->buffer) operand->buffer->used = (Progress){{n + 1}};
  }
}
