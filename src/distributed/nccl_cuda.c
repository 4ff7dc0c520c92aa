// Groups on NCCL, whose data stays in GPU memory.
//
// This calls the library that MLX's CUDA build brings, without MLX's wrapper: that ends the process
// at any error of NCCL's, cannot abort a kernel that waits for a dead peer, and lacks send and
// recv.
#include <stdio.h>
#include <stdlib.h>

#include "base/library.h"
#include "cuda/kernel.h"
#include "cuda/modules.h"
#include "cuda/usable.h"
#include "distributed/carrier.h"
#include "distributed/watchdog.h"

#define WHEEL_LIBRARY "../nvidia/nccl/lib/libnccl.so.2"

enum { THREADS = 256, LEAVING_SECONDS = 5, ABORTING_SECONDS = 60 };

// As in nccl.h.
enum { NCCL_SUM = 0, NCCL_MAX = 2, NCCL_BYTE = 1 };
typedef struct {
  char bytes[128];
} UniqueId;

static struct {
  const char *(*error_string)(int result);
  const char *(*last_error)(void *comm);
  int (*unique_id)(UniqueId *out_id);
  int (*init)(void **out_comm, int size, UniqueId id, int rank);
  int (*split)(void *comm, int color, int key, void **out_comm, void *config);
  int (*rank)(void *comm, int *out_rank);
  int (*size)(void *comm, int *out_size);
  int (*async_error)(void *comm, int *out_result);
  int (*abort)(void *comm);
  int (*destroy)(void *comm);
  int (*all_reduce)(const void *in, void *out, size_t count, int type, int op, void *comm,
                    CUstream stream);
  int (*all_gather)(const void *in, void *out, size_t count, int type, void *comm, CUstream stream);
  int (*send)(const void *in, size_t count, int type, int peer, void *comm, CUstream stream);
  int (*recv)(void *out, size_t count, int type, int peer, void *comm, CUstream stream);
} nccl;

// NCCL touches only this memory, as it may outlast the caller's patience and the caller's buffers.
static struct {
  Gpu *gpu;
  CUstream stream;
  char *piece, *wide;  // of PIECE_BYTES, and twice that
  Request world;
  _Atomic(bool) has_aborted;
  Module *combine[DTYPE_COUNT][DTYPE_COUNT];
} room;

static Status check(Engine engine) {
  (void)engine;
  static const char *const names[] = {
      "ncclGetErrorString", "ncclGetLastError", "ncclGetUniqueId", "ncclCommInitRank",
      "ncclCommSplit",      "ncclCommUserRank", "ncclCommCount",   "ncclCommGetAsyncError",
      "ncclCommAbort",      "ncclCommDestroy",  "ncclAllReduce",   "ncclAllGather",
      "ncclSend",           "ncclRecv"};
  Gpu *gpus;
  int count;
  TRY(annotate(cuda_usable_gpus(&gpus, &count), "the nccl back end needs an NVIDIA GPU"));
  if (nccl.recv) return OK;
  void *library;
  TRY(annotate(library_is_beside(WHEEL_LIBRARY) ? library_open_beside(WHEEL_LIBRARY, &library)
                                                : library_open("libnccl.so.2", &library),
               "NCCL does not load (pip install nvidia-nccl-cu13 brings it)"));
  return library_bind(library, names, COUNT_OF(names), &nccl);
}

static Status nccl_status(int result) {
  if (!result) return OK;
  return fail(STATUS_PLATFORM, "NCCL: %s. %s", nccl.error_string(result), nccl.last_error(NULL));
}

// ---- On the watchdog's thread, where the GPU's context stays current

static Status describe(Membership *group) {
  TRY(nccl_status(nccl.rank(group->handle, &group->rank)));
  return nccl_status(nccl.size(group->handle, &group->size));
}

// With NCCL_COMM_ID set, each rank derives the same id from rank 0's address.
static Status join(void *context) {
  Request *r = context;
  TRY(gpu_enter(room.gpu));
  UniqueId id;
  if (setenv("NCCL_COMM_ID", r->launch.address, 1)) return out_of_memory();
  int result = nccl.unique_id(&id);
  if (!result) result = nccl.init(&r->members.handle, r->launch.size, id, r->launch.rank);
  unsetenv("NCCL_COMM_ID");
  TRY(nccl_status(result));
  return describe(&r->members);
}

static Status split(void *context) {
  Request *r = context;
  void *parent = r->members.handle;
  TRY(nccl_status(nccl.split(parent, r->color, r->key, &r->members.handle, NULL)));
  return describe(&r->members);
}

// What this rank has sent may still be on its way, and this lets it arrive.
static Status release(void *context) {
  return nccl_status(nccl.destroy(((Request *)context)->members.handle));
}

static Status combine(DType from, DType to, const void *in, void *out, const Move *move, int rows) {
  Module **module = &room.combine[from][to];
  char source[128];
  if (!*module) {
    snprintf(source, sizeof source,
             "#include \"prelude.cuh\"\nusing In = %s;\nusing Out = %s;\n#include \"combine.cu\"\n",
             cuda_type(from), cuda_type(to));
    TRY(module_acquire(room.gpu, "combine", source, 0, module));
  }
  if (!module_function(*module)) TRY(modules_load(module, 1));
  struct {
    void *out;
    const void *in;
    int count, rows, takes_least;
  } parameter = {out, in, move->count, rows, move->kind == MOVE_MIN};
  CUlaunchConfig config = {ceil_div(move->count, THREADS), 1, 1, THREADS, 1, 1, 0, room.stream};
  return CU(cuLaunchKernelEx, &config, module_function(*module), (void *[]){&parameter}, NULL);
}

// Halves would be rounded at each rank, and NCCL has no integers of 16 bits.
static Status enqueue_sum(void *comm, const Move *move) {
  static const int types[DTYPE_COUNT] = {[I8] = 0,  [U8] = 1,  [BOOL] = 1, [I32] = 2, [U32] = 3,
                                         [I64] = 4, [U64] = 5, [F32] = 7,  [F64] = 8};
  DType dtype = move->dtype;
  DType wide = dtype_size(dtype) != 2 ? dtype : dtype_is_float(dtype) ? F32 : I32;
  char *data = wide == dtype ? room.piece : room.wide;
  if (wide != dtype) TRY(combine(dtype, wide, room.piece, data, move, 1));
  TRY(nccl_status(nccl.all_reduce(data, data, move->count, types[wide],
                                  dtype == BOOL ? NCCL_MAX : NCCL_SUM, comm, room.stream)));
  return wide == dtype ? OK : combine(wide, dtype, data, room.piece, move, 1);
}

// Extremes are taken here, as NCCL's own lose a NaN.
static Status enqueue(const Membership *group, const Move *move) {
  void *comm = group->handle;
  size_t bytes = dtype_bytes(move->dtype, move->count);
  if (move->kind == MOVE_SUM) return enqueue_sum(comm, move);
  if (move->kind == MOVE_SEND)
    return nccl_status(nccl.send(room.piece, bytes, NCCL_BYTE, move->peer, comm, room.stream));
  if (move->kind == MOVE_RECEIVE)
    return nccl_status(nccl.recv(room.piece, bytes, NCCL_BYTE, move->peer, comm, room.stream));
  TRY(nccl_status(nccl.all_gather(room.piece, room.wide, bytes, NCCL_BYTE, comm, room.stream)));
  if (move->kind == MOVE_GATHER) return OK;
  return combine(move->dtype, move->dtype, room.wide, room.piece, move, group->size);
}

static Status await_stream(void *comm) {
  CUresult state;
  while ((state = driver.cuStreamQuery(room.stream)) == CUDA_ERROR_NOT_READY) {
    int result = 0;
    TRY(nccl_status(nccl.async_error(comm, &result)));
    TRY(nccl_status(result));
    if (watchdog_has_given_up()) return fail(STATUS_PLATFORM, "nobody waits for the result");
  }
  return cuda_status(state, "cuStreamQuery");
}

// A kernel that is left waiting for a peer would hang whoever next waits for the whole GPU.
static Status move_piece(void *context) {
  const Request *r = context;
  Status status = enqueue(&r->members, &r->move);
  if (!status) status = await_stream(r->members.handle);
  if (!status) return OK;
  room.has_aborted = true;
  nccl.abort(r->members.handle);
  return status;
}

// ---- On the caller's thread

static Status make_room(void) {
  if (!room.stream) TRY(CU(cuStreamCreate, &room.stream, CU_STREAM_NON_BLOCKING));
  if (!room.piece) TRY(CU(cuMemAlloc, (CUdeviceptr *)&room.piece, (size_t)3 * PIECE_BYTES));
  room.wide = room.piece + PIECE_BYTES;
  return OK;
}

// An abort that is under way must end before the libraries that it uses do, or the process crashes.
// Any other call may be waiting for a peer for good.
static void leave(void) {
  if (watchdog_await(LEAVING_SECONDS)) watchdog_run_last(release, &room.world, LEAVING_SECONDS);
  if (room.has_aborted) watchdog_await(ABORTING_SECONDS);
}

static Status ask_join(const Launch *launch, Membership *out_group) {
  Gpu *gpus;
  int count;
  TRY(cuda_gpus(&gpus, &count));
  room.gpu = &gpus[launch->rank % count];
  TRY(gpu_open(room.gpu, DEFAULT_POOL_BYTES));
  TRY(gpu_enter(room.gpu));
  Status status = make_room();
  gpu_leave();
  TRY(status);
  room.world = (Request){.launch = *launch};
  TRY(watchdog_ask(join, &room.world, sizeof room.world));
  *out_group = room.world.members;
  return atexit(leave) ? out_of_memory() : OK;
}

static Status copy(void *to, const void *from, size_t bytes, bool waits) {
  TRY(gpu_enter(room.gpu));
  Status status = CU(cuMemcpyAsync, device_address(to), device_address(from), bytes, room.stream);
  if (!status && waits) status = CU(cuStreamSynchronize, room.stream);
  gpu_leave();
  return status;
}

static Status ask_move(const Membership *group, const Move *move, const void *in,
                       const char **out_result) {
  TRY(watchdog_check());  // the stream of a dead group may never move again
  Status status = in ? copy(room.piece, in, dtype_bytes(move->dtype, move->count), false) : OK;
  if (status) return watchdog_give_up(status);
  *out_result = move->kind == MOVE_GATHER ? room.wide : room.piece;
  return watchdog_ask(move_piece, &(Request){.members = *group, .move = *move}, sizeof(Request));
}

static Status copy_result(void *to, const void *from, size_t bytes) {
  Status status = copy(to, from, bytes, true);
  return status ? watchdog_give_up(status) : OK;
}

static const Carrier carrier = {check, ask_join, split, release, ask_move, copy_result};
const Carrier *const nccl_carrier = &carrier;
