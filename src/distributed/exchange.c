#include "distributed/exchange.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/arena.h"
#include "distributed/watchdog.h"

enum { TEXT_BYTES = 128, INTENTS_PER_COPY = 64 };

// What the engines lack is a sum or a gather of which each rank keeps its share.
static const struct {
  const char *name;
  MoveKind move;
  bool keeps_share;
} operations[] = {
    [ALL_SUM] = {"all_sum", MOVE_SUM},
    [ALL_MAX] = {"all_max", MOVE_MAX},
    [ALL_MIN] = {"all_min", MOVE_MIN},
    [ALL_GATHER] = {"all_gather", MOVE_GATHER},
    [SUM_SCATTER] = {"sum_scatter", MOVE_SUM, true},
    [ALL_TO_ALL] = {"all_to_all", MOVE_GATHER, true},
    [SEND] = {"send", MOVE_SEND},
    [RECEIVE] = {"recv", MOVE_RECEIVE},
};

typedef struct {
  int64_t operation, dtype, count, tag;
} Intent;

static int rows_of(const Group *group, MoveKind kind) {
  return kind == MOVE_GATHER ? group->members.size : 1;
}

// Another rank's intent may be any bytes at all.
static void describe(const Intent *intent, char out_text[TEXT_BYTES]) {
  bool is_known = intent->operation >= 0 && intent->operation < COUNT_OF(operations);
  snprintf(out_text, TEXT_BYTES, "%s on %" PRId64 " of %s with tag %" PRId64,
           is_known ? operations[intent->operation].name : "something else", intent->count,
           dtype_name((DType)intent->dtype), intent->tag);
}

static Status disagree(const Intent *ours, int64_t rank, const Intent *theirs) {
  char expected[TEXT_BYTES], found[TEXT_BYTES];
  describe(ours, expected);
  describe(theirs, found);
  return watchdog_give_up(fail(STATUS_INVALID,
                               "the ranks are out of step: rank %" PRId64
                               " calls %s, and this one expects %s",
                               rank, found, expected));
}

static Status agree(const Group *group, const Exchange *e) {
  Intent ours = {e->operation == RECEIVE ? SEND : e->operation, e->dtype, (int64_t)e->count,
                 e->tag};
  MoveKind kind = ours.operation == SEND ? operations[e->operation].move : MOVE_GATHER;
  const char *rows = NULL;
  TRY(group->carrier->move(&group->members, &(Move){kind, U8, sizeof ours, (int)e->peer}, &ours,
                           &rows));
  Intent theirs[INTENTS_PER_COPY];
  for (int row = 0, count = rows_of(group, kind); row < count; row++) {
    int place = row % INTENTS_PER_COPY;
    if (!place)
      TRY(group->carrier->copy(theirs, rows + row * sizeof ours,
                               min64(count - row, INTENTS_PER_COPY) * sizeof ours));
    if (memcmp(&theirs[place], &ours, sizeof ours) != 0)
      return disagree(&ours, kind == MOVE_GATHER ? row : e->peer, &theirs[place]);
  }
  return OK;
}

// `piece` stands for the operand's bytes from `start`.
static Status deliver(const Group *group, const Exchange *e, const Move *move, const char *piece,
                      int64_t start) {
  int64_t length = (int64_t)dtype_bytes(e->dtype, move->count);
  bool keeps_share = operations[e->operation].keeps_share;
  int64_t kept = (int64_t)e->count * dtype_size(e->dtype) / (keeps_share ? group->members.size : 1);
  int64_t first = keeps_share ? kept * group->members.rank : 0;
  int64_t from = max64(start, first), to = min64(start + length, first + kept);
  for (int row = 0; from < to && row < rows_of(group, move->kind); row++)
    TRY(group->carrier->copy((char *)e->out + row * kept + from - first,
                             piece + row * length + from - start, to - from));
  return OK;
}

static Status transfer(const Group *group, const Exchange *e) {
  TRY(agree(group, e));
  int size = dtype_size(e->dtype);
  int64_t count = (int64_t)e->count, step = max64(PIECE_BYTES / size / group->members.size, 1);
  for (int64_t done = 0; done < count; done += step) {
    Move next = {operations[e->operation].move, e->dtype, (int)min64(step, count - done),
                 (int)e->peer};
    const char *in = e->operation == RECEIVE ? NULL : (const char *)e->in + done * size,
               *piece = NULL;
    TRY(group->carrier->move(&group->members, &next, in, &piece));
    if (e->operation != SEND) TRY(deliver(group, e, &next, piece, done * size));
  }
  return OK;
}

static Status check_peer(const Group *group, int64_t peer) {
  int rank = group->members.rank, size = group->members.size;
  if (peer < 0 || peer >= size || peer == rank)
    return fail(STATUS_INVALID, "%" PRId64 " is no other rank: this is rank %d in a group of %d",
                peer, rank, size);
  if (group->engine == ENGINE_RING && (rank + 1) % size != peer && (peer + 1) % size != rank)
    return fail(STATUS_UNSUPPORTED,
                "the ring back end links neighbours only, not ranks %d and %" PRId64 ": use mpi",
                rank, peer);
  return OK;
}

static Status check(const Group *group, const Exchange *e) {
  if (!e->dtype || dtype_carrier(e->dtype) != e->dtype)
    return fail(STATUS_INVALID, "type %d (%s) cannot be exchanged", e->dtype, dtype_name(e->dtype));
  if (e->count > (size_t)INT64_MAX / 64 / group->members.size)
    return fail(STATUS_INVALID, "%zu elements fit no memory", e->count);
  if (e->count && ((!e->in && e->operation != RECEIVE) || (!e->out && e->operation != SEND)))
    return fail(STATUS_INVALID, "a buffer is NULL");
  if (operations[e->operation].keeps_share && e->count % group->members.size)
    return fail(STATUS_INVALID, "%zu elements do not divide among %d ranks", e->count,
                group->members.size);
  return e->operation == SEND || e->operation == RECEIVE ? check_peer(group, e->peer) : OK;
}

static Status run(Group *group, const Exchange *e) {
  if (!group) return fail(STATUS_INVALID, "the group is NULL");
  TRY(check(group, e));
  if (!group->members.handle) {
    if (e->count) memmove(e->out, e->in, e->count * dtype_size(e->dtype));
    return OK;
  }
  TRY(watchdog_take_turn());
  Status status = transfer(group, e);
  watchdog_end_turn();
  return status;
}

Status exchange(Group *group, const Exchange *e) {
  return annotate(run(group, e), "%s", operations[e->operation].name);
}
