#include "distributed/launch.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/arena.h"

enum { MAX_HOSTFILE_BYTES = 1 << 20 };

static const char *const names[] = {"any", "ring", "mpi", "nccl", "jaccl"};

const char *engine_name(Engine engine) { return names[engine]; }

Status engine_parse(const char *name, Engine *out_engine) {
  for (*out_engine = ENGINE_ANY; (int)*out_engine < COUNT_OF(names); ++*out_engine)
    if (!name || !strcasecmp(name, names[*out_engine])) return OK;
  return fail(STATUS_INVALID, "back end '%s' is none of any, ring, mpi, nccl and jaccl", name);
}

static const char *variable(const char *name) {
  const char *value = getenv(name);
  return value && *value ? value : NULL;
}

static Status read_number(const char *name, int *out_number) {
  const char *text = variable(name);
  if (!text) return fail(STATUS_INVALID, "%s is not set", name);
  char *rest;
  long number = strtol(text, &rest, 10);
  if (rest == text || rest[strspn(rest, " \t")] || number < 0 || number > INT_MAX)
    return fail(STATUS_INVALID, "%s is '%s', but must be a whole number from 0", name, text);
  *out_number = (int)number;
  return OK;
}

// Counts the lists in the outer one that hold a string; 0 for another form. MLX parses the rest.
static int count_hosts(FILE *file) {
  int depth = 0, lists = 0, filled = 0, previous = 0;
  for (int i = 0, c; (c = getc(file)) != EOF; i++) {
    depth += (c == '[') - (c == ']');
    if (i == MAX_HOSTFILE_BYTES || depth > 2 || c == '{' || (c == '"' && depth != 2)) return 0;
    lists += c == '[' && depth == 2;
    filled += c == '"' && previous == '[';
    if (!isspace(c)) previous = c;
  }
  return !depth && lists == filled ? lists : 0;
}

static Status read_ring(Launch *out_launch) {
  const char *path = variable("MLX_HOSTFILE");
  FILE *file = fopen(path, "r");
  if (!file) return fail(STATUS_INVALID, "MLX_HOSTFILE is '%s': %s", path, strerror(errno));
  int size = count_hosts(file), rank = 0;
  fclose(file);
  if (!size)
    return fail(STATUS_INVALID,
                "MLX_HOSTFILE '%s' must hold a list of addresses for each rank, in at most 1 MiB: "
                "[[\"127.0.0.1:5000\"], [\"127.0.0.1:5001\"]]",
                path);
  TRY(read_number("MLX_RANK", &rank));
  if (rank >= size)
    return fail(STATUS_INVALID, "MLX_RANK is %d, but '%s' lists ranks 0 to %d", rank, path,
                size - 1);
  *out_launch = (Launch){ENGINE_RING, size};
  return OK;
}

static Status refuse(Engine engine) {
  return fail(STATUS_UNSUPPORTED, "the %s back end is not supported: use ring or mpi",
              names[engine]);
}

Status launch_read(Engine wanted, Launch *out_launch) {
  *out_launch = (Launch){ENGINE_ANY, 1};
  if (wanted == ENGINE_NCCL || wanted == ENGINE_JACCL) return refuse(wanted);
  if (wanted != ENGINE_MPI && variable("MLX_HOSTFILE")) return read_ring(out_launch);
  if (wanted != ENGINE_RING && variable("OMPI_COMM_WORLD_SIZE")) {
    out_launch->engine = ENGINE_MPI;
    return read_number("OMPI_COMM_WORLD_SIZE", &out_launch->size);
  }
  // A rank that cannot reach its group must not go on alone.
  if (wanted != ENGINE_ANY || !variable("MLX_RANK")) return OK;
  if (variable("NCCL_HOST_IP")) return refuse(ENGINE_NCCL);
  if (variable("MLX_IBV_DEVICES")) return refuse(ENGINE_JACCL);
  return fail(STATUS_INVALID, "MLX_RANK is set, but MLX_HOSTFILE is not");
}
