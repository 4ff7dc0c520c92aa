// Making a frame, waiting for it, and ending it.
#include "cuda/frame.h"

#include <stdlib.h>

#include "ir/build.h"

// As in kernels/prelude.cuh.
typedef struct {
  uint64_t is_set;
  Failure *failure;
} StatusWord;

static Status init_frame(DeviceFrame *frame) {
  TRY(CU(cuStreamCreate, &frame->stream, CU_STREAM_NON_BLOCKING));
  TRY(CU(cuMemHostAlloc, (void **)&frame->mailbox, sizeof(Mailbox), CU_MEMHOSTALLOC_DEVICEMAP));
  frame->mailbox->failure = (Failure){0};
  TRY(device_allocate(frame->backend, sizeof(StatusWord), &frame->status));
  return copy_and_wait(frame->status, &(StatusWord){0, &frame->mailbox->failure},
                       sizeof(StatusWord), frame->stream);
}

Status frame_open(CudaBackend *backend, DeviceFrame **out_frame) {
  DeviceFrame *frame = calloc(1, sizeof *frame);
  if (!frame) return out_of_memory();
  frame->backend = backend;
  Status status = init_frame(frame);
  if (status) frame_close(frame);
  *out_frame = status ? NULL : frame;
  return status;
}

Status frame_open_copy_streams(DeviceFrame *frame) {
  if (!frame->up_stream) TRY(CU(cuStreamCreate, &frame->up_stream, CU_STREAM_NON_BLOCKING));
  if (!frame->down_stream) TRY(CU(cuStreamCreate, &frame->down_stream, CU_STREAM_NON_BLOCKING));
  return frame->handover ? OK : CU(cuEventCreate, &frame->handover, CU_EVENT_DISABLE_TIMING);
}

Status frame_hand_over(DeviceFrame *frame, CUstream from, CUstream to) {
  TRY(CU(cuEventRecord, frame->handover, from));
  return CU(cuStreamWaitEvent, to, frame->handover, 0);
}

void frame_close(DeviceFrame *frame) {
  if (frame->stream) driver.cuStreamSynchronize(frame->stream);
  frame_free_memory(frame);
  step_times_deinit(&frame->times);
  bindings_deinit(&frame->slice_bindings);
  if (frame->status) device_free(frame->status, sizeof(StatusWord));
  if (frame->mailbox) driver.cuMemFreeHost(frame->mailbox);
  if (frame->stream) driver.cuStreamDestroy(frame->stream);
  if (frame->up_stream) driver.cuStreamDestroy(frame->up_stream);
  if (frame->down_stream) driver.cuStreamDestroy(frame->down_stream);
  if (frame->handover) driver.cuEventDestroy(frame->handover);
  free(frame->scratch);
  free(frame);
}

Status frame_wait(DeviceFrame *frame) {
  if (!frame->busy) return OK;
  frame->busy = false;
  TRY(CU(cuStreamSynchronize, frame->stream));
  Failure failure = frame->mailbox->failure;
  if (!failure.what) return OK;
  frame->mailbox->failure.what = NULL;
  TRY(CU(cuMemsetD32Async, device_address(frame->status), 0, 1, frame->stream));
  return annotate(check_failure(failure.what, failure.value, failure.limit), "%s", failure.origin);
}
