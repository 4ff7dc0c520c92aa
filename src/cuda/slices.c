#include "cuda/slices.h"

// The bus takes 20 us for this, and a further slice costs about half of that.
enum { LEAST_SLICE_BYTES = 1 << 20, KERNEL_ALIGNMENT = 16 };

Status bind_slice(DeviceFrame *frame, const Executable *executable, const Bindings *whole,
                  Slice slice) {
  const bool *is_size = executable->schedule->stages.batch->is_size;
  TRY(bindings_reset(&frame->slice_bindings, executable->symbols));
  for (int i = 0; i < executable->symbols->variable_count; i++)
    frame->slice_bindings.variables[i] = is_size[i] ? slice.end - slice.first : whole->variables[i];
  return OK;
}

static bool overwrites_argument(const Executable *executable, const Call *call) {
  for (int n = 0; n < executable->results; n++)
    for (int i = 0; i < executable->args; i++)
      if (overlap(call->results[n], call->args[i])) return true;
  return false;
}

// How many slices the host tensors are worth. `is_sliced` is NULL if all are.
static int64_t worth(const Memory *memories, int count, const bool *is_sliced) {
  int64_t bytes = 0;
  for (int i = 0; i < count; i++)
    if (!memories[i].on_device && (!is_sliced || is_sliced[i])) bytes += (int64_t)memories[i].bytes;
  return min64(bytes / LEAST_SLICE_BYTES, MOST_SLICES);
}

// Slices begin at multiples of this many entries, where every buffer is aligned for kernels.
static int64_t granule(const Stages *stages, Bindings *bindings, int64_t entries) {
  int64_t granule = 1;
  FOR_EACH (buffer, stages->sliced)
    while (sym_eval((*buffer)->bytes, bindings) / entries * granule % KERNEL_ALIGNMENT)
      granule *= 2;
  return granule;
}

static void add_slices(Pieces *pieces, Piece piece, int64_t count, int64_t entries, int64_t unit) {
  int64_t units = ceil_div(entries, unit);
  for (int64_t i = 0; i < count; i++) {
    piece.slice =
        (Slice){units * i / count * unit, min64(units * (i + 1) / count * unit, entries), entries};
    pieces->items[pieces->count++] = piece;
  }
}

static Pieces wanted_pieces(const Executable *executable, const Call *call) {
  const Stages *stages = &executable->schedule->stages;
  int64_t heads = stages->head_end ? worth(call->args, executable->args, stages->is_sliced) : 0;
  int steps = executable->schedule->steps.count;
  int64_t tails = stages->tail_start < steps ? worth(call->results, executable->results, NULL) : 0;
  Pieces pieces = {0};
  if ((heads < 2 && tails < 2) || overwrites_argument(executable, call)) return pieces;
  int64_t entries = sym_eval(stages->batch->size, call->bindings);
  int64_t unit = granule(stages, call->bindings, entries);
  heads = min64(heads, ceil_div(entries, unit));
  tails = min64(tails, ceil_div(entries, unit));
  if (stages->head_end == steps) {
    add_slices(&pieces, (Piece){0, steps, .uploads = heads > 1, .downloads = tails > 1},
               max64(heads, tails), entries, unit);
    return pieces;
  }
  Piece body = {heads > 1 ? stages->head_end : 0, tails > 1 ? stages->tail_start : steps};
  if (heads > 1)
    add_slices(&pieces, (Piece){0, body.first_step, .uploads = true}, heads, entries, unit);
  pieces.items[pieces.count++] = body;
  if (tails > 1)
    add_slices(&pieces, (Piece){body.end_step, steps, .downloads = true}, tails, entries, unit);
  return pieces;
}

// The arena is laid out for the whole batch, but fewer rows can need more: they are split further.
static bool fits_arena(const Schedule *schedule, const Piece *piece, Bindings *whole,
                       Bindings *slice) {
  for (int n = piece->first_step; n < piece->end_step; n++)
    FOR_EACH (operand, schedule->steps.items[n]->operands) {
      const Buffer *buffer = operand->buffer;
      if (buffer && buffer->place == IN_ARENA &&
          sym_eval(buffer->bytes, slice) > sym_eval(buffer->bytes, whole))
        return false;
    }
  return true;
}

Status cut_into_pieces(DeviceFrame *frame, const Executable *executable, const Call *call,
                       Pieces *out_pieces) {
  // A trace or a capture shows the run as one.
  bool may_cut = executable->schedule->stages.batch && !call->out_device_time &&
                 !*frame->backend->base.options.gpu_capture;
  out_pieces->count = 0;
  if (may_cut) *out_pieces = wanted_pieces(executable, call);
  FOR_EACH (piece, *out_pieces) {
    if (!piece->slice.entries) continue;
    TRY(bind_slice(frame, executable, call->bindings, piece->slice));
    may_cut &= guards_hold(executable->symbols, &frame->slice_bindings) &&
               fits_arena(executable->schedule, piece, call->bindings, &frame->slice_bindings);
  }
  if (may_cut && out_pieces->count > 1) return frame_open_copy_streams(frame);
  out_pieces->count = 1;
  out_pieces->items[0] = (Piece){0, executable->schedule->steps.count};
  return OK;
}
