// A session's options, parsed once. docs/options.md gives their meaning.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

typedef enum { DEVICE_AUTO, DEVICE_GPU, DEVICE_CPU, DEVICE_OFF } DevicePolicy;
typedef enum { PRECISION_EXACT, PRECISION_TF32, PRECISION_FP16 } Precision;
typedef enum { KV_CACHE_HOST, KV_CACHE_MIRROR } KvCache;
typedef enum { ADDED_ON_CPU, ADDED_AS_MODEL } AddedInitializers;

enum { MAX_OPTION_PATH = 4096 };

typedef struct Options {
  DevicePolicy device;
  int64_t device_id;
  Precision precision;
  bool enable_compile;
  int64_t cache_limit_bytes;
  int64_t memory_limit_bytes, wired_limit_bytes;
  bool device_tensors, device_tensors_is_given;
  KvCache kv_cache;
  AddedInitializers added_initializers;
  bool verbose;
  bool claim_debug;
  char dump_ir[MAX_OPTION_PATH];
  char trace[MAX_OPTION_PATH], gpu_capture[MAX_OPTION_PATH];
  bool trace_fine;
  int64_t gpu_capture_eval;
} Options;

typedef struct OptionEntry {
  const char *key, *value;
} OptionEntry;

// Reads a session's configuration, in which provider options are "ep.<provider>.NAME" and session
// entries "ep.mlx.NAME", and then the environment. Keys of other owners are passed over.
MUST_USE Status options_parse(const char *provider, const OptionEntry *entries, size_t count,
                              Options *out_options);

// A variable of the environment; NULL if it is unset or blank.
const char *variable(const char *name);
