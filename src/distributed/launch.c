#include "distributed/launch.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/arena.h"
#include "base/options.h"

enum { MAX_FILE_BYTES = 1 << 20 };

static const char *const names[] = {"any", "ring", "mpi", "nccl", "jaccl"};

const char *engine_name(Engine engine) { return names[engine]; }

Status engine_parse(const char *name, Engine *out_engine) {
  for (*out_engine = ENGINE_ANY; (int)*out_engine < COUNT_OF(names); ++*out_engine)
    if (!name || !strcasecmp(name, names[*out_engine])) return OK;
  return fail(STATUS_INVALID, "back end '%s' is none of any, ring, mpi, nccl and jaccl", name);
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

// Counts the lists in the outer one; 0 for another form. MLX parses the rest. For a ring each holds
// strings, and for JACCL also nulls and lists.
static int count_ranks(FILE *file, bool is_ring) {
  int depth = 0, lists = 0, filled = 0, previous = 0;
  for (int i = 0, c; (c = getc(file)) != EOF; i++) {
    depth += (c == '[') - (c == ']');
    if (i == MAX_FILE_BYTES || depth > (is_ring ? 2 : 3) || c == '{' || (c == '"' && depth < 2))
      return 0;
    lists += c == '[' && depth == 2;
    filled += c == '"' && previous == '[';
    if (!isspace(c)) previous = c;
  }
  return !depth && (lists == filled || !is_ring) ? lists : 0;
}

static Status read_rank(const char *source, Launch *io_launch) {
  TRY(read_number("MLX_RANK", &io_launch->rank));
  if (io_launch->rank < io_launch->size) return OK;
  return fail(STATUS_INVALID, "MLX_RANK is %d, but %s lists ranks 0 to %d", io_launch->rank, source,
              io_launch->size - 1);
}

static Status read_file(const char *name, const char *contents, const char *example,
                        Launch *io_launch) {
  const char *path = variable(name);
  FILE *file = fopen(path, "re");
  if (!file) return fail(STATUS_INVALID, "%s is '%s': %s", name, path, strerror(errno));
  io_launch->size = count_ranks(file, io_launch->engine == ENGINE_RING);
  fclose(file);
  if (io_launch->size) return read_rank(name, io_launch);
  return fail(STATUS_INVALID, "%s '%s' must hold a list of %s for each rank, in at most 1 MiB: %s",
              name, path, contents, example);
}

static Status read_ring(Launch *io_launch) {
  return read_file("MLX_HOSTFILE", "addresses", "[[\"127.0.0.1:5000\"], [\"127.0.0.1:5001\"]]",
                   io_launch);
}

static Status read_mpi(Launch *io_launch) {
  return read_number("OMPI_COMM_WORLD_SIZE", &io_launch->size);
}

static Status read_nccl(Launch *io_launch) {
  int port = 0;
  TRY(read_number("NCCL_PORT", &port));
  if (port < 1 || port > UINT16_MAX)
    return fail(STATUS_INVALID, "NCCL_PORT is %d, but must be from 1 to %d", port, UINT16_MAX);
  const char *host = variable("NCCL_HOST_IP");
  snprintf(io_launch->address, sizeof io_launch->address,
           strchr(host, ':') ? "[%.255s]:%d" : "%.255s:%d", host, port);
  TRY(read_number("MLX_WORLD_SIZE", &io_launch->size));
  return read_rank("MLX_WORLD_SIZE", io_launch);
}

static Status read_jaccl(Launch *io_launch) {
  if (!variable("MLX_JACCL_COORDINATOR"))
    return fail(STATUS_INVALID, "MLX_IBV_DEVICES is set, but MLX_JACCL_COORDINATOR is not");
  return read_file("MLX_IBV_DEVICES", "devices", "[[null, \"rdma_en2\"], [\"rdma_en2\", null]]",
                   io_launch);
}

Status launch_read(Engine wanted, Launch *out_launch) {
  static const struct {
    const char *sign;
    Status (*read)(Launch *io_launch);
  } launchers[] = {[ENGINE_RING] = {"MLX_HOSTFILE", read_ring},
                   [ENGINE_MPI] = {"OMPI_COMM_WORLD_SIZE", read_mpi},
                   [ENGINE_NCCL] = {"NCCL_HOST_IP", read_nccl},
                   [ENGINE_JACCL] = {"MLX_IBV_DEVICES", read_jaccl}};
  *out_launch = (Launch){ENGINE_ANY, 1};
  bool is_rank = variable("MLX_RANK");
  for (Engine engine = ENGINE_RING; (int)engine < COUNT_OF(launchers); engine++) {
    if (wanted != ENGINE_ANY && wanted != engine) continue;
    if (!variable(launchers[engine].sign) || (engine >= ENGINE_NCCL && !wanted && !is_rank))
      continue;
    out_launch->engine = engine;
    return launchers[engine].read(out_launch);
  }
  // A rank that cannot reach its group must not go on alone.
  if (!is_rank || wanted == ENGINE_RING || wanted == ENGINE_MPI) return OK;
  return fail(STATUS_INVALID, "MLX_RANK is set, but %s is not",
              launchers[wanted ? wanted : ENGINE_RING].sign);
}
