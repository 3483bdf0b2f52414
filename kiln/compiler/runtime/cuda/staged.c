/* A call whose tensors are on the host. Every input is uploaded before any output is written, so they may overlap.
 *
 * Device memory holds the inputs, the fault flags, the outputs and the arena, in that order. So one transfer
 * brings the inputs and clears the flags, and one takes back the flags and the outputs. */
#include "workspace.h"

/* False on overflow. */
static bool lay_out(Frame *frame) {
  const Plan *plan = frame->plan;
  Workspace *space = frame->workspace;
  int64_t end = 0;
  bool fits = true;
  for (int i = 0; i < plan->input_count - 1; i++) {
    space->port_offsets[i] = end;
    fits &= grow_aligned(&end, input_bytes(frame, i), ALIGNMENT);
  }
  space->flags_offset = end;
  fits &= grow_aligned(&end, sizeof(int32_t), ALIGNMENT);
  for (int i = 0; i < plan->output_count; i++) {
    space->port_offsets[plan->input_count + i] = end;
    fits &= grow_aligned(&end, output_bytes(frame, i), ALIGNMENT);
  }
  space->arena_offset = end;
  return fits && !__builtin_add_overflow(end, frame->arena_size, &space->size);
}

static Status *place_in_lane(Frame *frame) {
  const Plan *plan = frame->plan;
  Workspace *space = frame->workspace;
  space->stream = space->lane->stream;
  TRY(weights_retain(frame));
  TRY(lane_reserve(space->lane, space->size));
  TRY(reserve_staging(space));
  space->memory = space->lane->memory;
  space->flags = space->memory + space->flags_offset;
  void *ports[plan->input_count + plan->output_count];
  for (int i = 0; i < plan->input_count + plan->output_count; i++) ports[i] = (void *)(space->memory + space->port_offsets[i]);
  ports[plan->input_count - 1] = (void *)frame->device->weights;
  frame_resolve(frame, ports, ports + plan->input_count, space->memory + space->arena_offset);
  return NULL;
}

static Status *run_in_lane(Frame *frame, Call *call, int32_t *faults) {
  TRY(place_in_lane(frame));
  TRY(poison(frame, frame->workspace->memory, frame->workspace->lane->memory_size));
  TRY(upload_inputs(frame, call));
  TRY(copy_caches_in_place(frame));
  TRY(frame->step_times ? launch_timed(frame) : launch_or_replay(frame));
  return download_outputs(frame, call, faults);
}

Status *run_staged(Frame *frame, Call *call, int32_t *faults) {
  if (!lay_out(frame)) return fail(FAILED, NOT_ENOUGH_MEMORY);
  TRY(lane_take(frame->device->context, &frame->workspace->lane));
  return lane_give_back(frame->workspace->lane, run_in_lane(frame, call, faults));
}
