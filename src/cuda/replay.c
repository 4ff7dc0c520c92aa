// Work that repeats is recorded once, and from then on launched as one CUDA graph.
#include <stdlib.h>
#include <string.h>

#include "base/counters.h"
#include "cuda/frame.h"

static void drop(Recording *recording) {
  if (recording->graph) driver.cuGraphExecDestroy(recording->graph);
  free(recording->key);
  *recording = (Recording){0};
}

void frame_drop_recordings(DeviceFrame *frame) {
  for (int i = 0; i < MOST_RECORDINGS; i++) drop(&frame->recordings[i]);
}

static Status record(Recording *recording, Launch launch, const char *dump_path,
                     Status (*enqueue)(Launch *launch, void *context), void *context) {
  Recorder recorder = {0};
  TRY(CU(cuGraphCreate, &recorder.graph, 0));
  CUgraph graph = recorder.graph;
  launch.recorder = &recorder;
  Status status = enqueue(&launch, context);
  if (!status && dump_path)
    status = annotate(CU(cuGraphDebugDotPrint, graph, dump_path, CU_GRAPH_DEBUG_DOT_FLAGS_VERBOSE),
                      "option gpu_capture: %s", dump_path);
  if (!status) status = CU(cuGraphInstantiateWithFlags, &recording->graph, graph, 0);
  driver.cuGraphDestroy(graph);
  return status;
}

Status frame_capture(DeviceFrame *frame, Launch *launch, const char *path,
                     Status (*enqueue)(Launch *launch, void *context), void *context) {
  Recording recording = {0};
  Status status = record(&recording, *launch, path, enqueue, context);
  driver.cuProfilerStart();
  if (!status) status = CU(cuGraphLaunch, recording.graph, frame->stream);
  if (!status) status = CU(cuStreamSynchronize, frame->stream);
  driver.cuProfilerStop();
  drop(&recording);
  return status;
}

// The recording of this key, or else the one that has gone unused the longest.
static Recording *find(DeviceFrame *frame, const uint64_t *key, int key_words, uint64_t hash,
                       bool *out_found) {
  Recording *oldest = frame->recordings;
  for (Recording *each = frame->recordings; each < frame->recordings + MOST_RECORDINGS; each++) {
    *out_found = each->hash == hash && each->key_words == key_words &&
                 !memcmp(each->key, key, key_words * sizeof *key);
    if (*out_found) return each;
    if (each->last_used < oldest->last_used) oldest = each;
  }
  return oldest;
}

// Says whether the key has been seen lately.
static bool note_sighting(DeviceFrame *frame, uint64_t hash) {
  for (int i = 0; i < MOST_SIGHTINGS; i++)
    if (frame->sightings[i] == hash) return true;
  frame->sightings[frame->sighted++ % MOST_SIGHTINGS] = hash;
  return false;
}

Status frame_launch(DeviceFrame *frame, Launch *launch, const uint64_t *key, int key_words,
                    Status (*enqueue)(Launch *launch, void *context), void *context) {
  uint64_t hash = hash_bytes(0, key, key_words * sizeof *key);
  bool found = false;
  Recording *recording = find(frame, key, key_words, hash, &found);
  frame->clock++;
  if (!found) {
    // A graph still in use is not given up for a newcomer: with more shapes than room, each would
    // be recorded again and again, at several times the cost of launching it.
    bool has_room =
        !recording->graph || frame->clock - recording->last_used > (uint64_t)16 * MOST_RECORDINGS;
    if (!note_sighting(frame, hash) || !has_room) return enqueue(launch, context);
    drop(recording);
    *recording =
        (Recording){.key = calloc(key_words, sizeof *key), .key_words = key_words, .hash = hash};
    Status status =
        recording->key ? record(recording, *launch, NULL, enqueue, context) : out_of_memory();
    if (status) {
      drop(recording);
      return status;
    }
    memcpy(recording->key, key, key_words * sizeof *key);
  }
  recording->last_used = frame->clock;
  launch->after_kernel = false;
  counters.replays++;
  return CU(cuGraphLaunch, recording->graph, frame->stream);
}
