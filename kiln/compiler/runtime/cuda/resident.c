/* A call whose tensors are on the GPU. It queues its kernels on the caller's stream, and they use the tensors where they lie.
 *
 * Working memory holds spare fault flags, the arena, and stand-ins for the few tensors that kernels cannot use so:
 * those that are misaligned, and inputs that an output would overwrite too early. The others have an offset of 0. */
#include <stdlib.h>

#include "workspace.h"

enum { VECTOR_BYTES = 16 };

/* An empty tensor may have no address, and a kernel may read ahead of a mask. */
static bool suits_kernels(const void *tensor, int64_t size) { return size && (uintptr_t)tensor % VECTOR_BYTES == 0; }

static bool add_port(Workspace *space, int port, bool needs_stand_in, int64_t size) {
  space->port_offsets[port] = needs_stand_in ? space->size : 0;
  return !needs_stand_in || grow_aligned(&space->size, size ? size : 1, ALIGNMENT);
}

/* False on overflow. */
static bool lay_out(Frame *frame) {
  const Plan *plan = frame->plan;
  Workspace *space = frame->workspace;
  bool is_overwritten[plan->input_count];
  find_overwritten_inputs(frame, is_overwritten);
  space->size = space->arena_offset = ALIGNMENT;
  bool fits = grow_aligned(&space->size, frame->arena_size, ALIGNMENT);
  for (int i = 0; i < plan->input_count - 1; i++) {
    int64_t size = input_bytes(frame, i);
    fits &= add_port(space, i, is_overwritten[i] || !suits_kernels(frame->inputs[i], size), size);
  }
  for (int i = 0; i < plan->output_count; i++) {
    int64_t size = output_bytes(frame, i);
    fits &= add_port(space, plan->input_count + i, !suits_kernels(frame->outputs[i], size), size);
  }
  return fits;
}

static Status *copy_in(Frame *frame) {
  const Plan *plan = frame->plan;
  const Workspace *space = frame->workspace;
  void *ports[plan->input_count + plan->output_count], **outputs = ports + plan->input_count;
  TRY(poison(frame, space->memory, space->size));
  for (int i = 0; i < plan->input_count - 1; i++) {
    DeviceAddress given = (DeviceAddress)frame->inputs[i], offset = space->port_offsets[i];
    ports[i] = (void *)(offset ? space->memory + offset : given);
    if (offset) TRY(copy_on_device(frame, space->memory + offset, given, input_bytes(frame, i)));
  }
  ports[plan->input_count - 1] = (void *)frame->device->weights;
  for (int i = 0; i < plan->output_count; i++) {
    DeviceAddress given = (DeviceAddress)frame->outputs[i], offset = space->port_offsets[plan->input_count + i];
    outputs[i] = (void *)(offset ? space->memory + offset : given);
    if (frame->device->poisons && !lies_over_an_input(frame, i)) TRY(poison(frame, given, output_bytes(frame, i)));
  }
  frame_resolve(frame, ports, outputs, space->memory + space->arena_offset);
  return copy_caches_in_place(frame);
}

static Status *copy_out(const Frame *frame) {
  const Workspace *space = frame->workspace;
  for (int i = 0; i < frame->plan->output_count; i++) {
    int64_t offset = space->port_offsets[frame->plan->input_count + i];
    if (offset) TRY(copy_on_device(frame, (DeviceAddress)frame->outputs[i], space->memory + offset, output_bytes(frame, i)));
  }
  return NULL;
}

/* Only a call that can fail by its data waits for its kernels. */
static Status *run_in_lane(Frame *frame, int32_t *faults) {
  Workspace *space = frame->workspace;
  Lane *lane = space->lane;
  TRY(lane_reserve(lane, space->size));
  space->memory = lane->memory;
  space->flags = frame->plan->awaits_faults ? lane->faults_on_device : space->memory;
  *lane->faults = 0;
  TRY(copy_in(frame));
  TRY(frame->step_times ? launch_timed(frame) : launch_or_replay(frame));
  TRY(copy_out(frame));
  if (!frame->plan->awaits_faults) return NULL;
  TRY(CUDA(cuStreamSynchronize, space->stream));
  *faults = *lane->faults;
  return NULL;
}

/* The caller may replay a graph that it has captured at any time, so that graph's working memory lasts as long as the node. */
struct Captured {
  Captured *next;
  void *stream;
  DeviceAddress memory;
  int64_t size;
};

void free_captured(Device *device) {
  for (Captured *block; (block = device->captured); free(block)) {
    driver.cuMemFree_v2(block->memory);
    device->captured = block->next;
  }
}

/* Graphs on one stream take turns, and so can share it. */
static Status *reserve_captured(Device *device, Workspace *space) {
  for (const Captured *block = device->captured; block; block = block->next)
    if (block->stream == space->stream && block->size >= space->size) return space->memory = block->memory, NULL;
  Captured *block = malloc(sizeof *block);
  if (!block) return out_of_memory();
  int mode = RELAXED_CAPTURE; /* in any other, allocating spoils the capture */
  driver.cuThreadExchangeStreamCaptureMode(&mode);
  Status *status = CUDA(cuMemAlloc_v2, &space->memory, space->size);
  driver.cuThreadExchangeStreamCaptureMode(&mode);
  if (status) return free(block), status;
  *block = (Captured){device->captured, space->stream, space->memory, space->size};
  device->captured = block;
  return NULL;
}

/* No host code runs in the caller's replays, so nothing can look at their flags. */
static Status *run_in_capture(Frame *frame) {
  Workspace *space = frame->workspace;
  os_lock(&frame->device->lock);
  Status *status = reserve_captured(frame->device, space);
  os_unlock(&frame->device->lock);
  TRY(status);
  space->flags = space->memory;
  TRY(copy_in(frame));
  TRY(launch_all(frame, true));
  return copy_out(frame);
}

Status *run_resident(Frame *frame, Call *call, int32_t *faults) {
  Workspace *space = frame->workspace;
  int is_capturing;
  if (!lay_out(frame)) return fail(FAILED, NOT_ENOUGH_MEMORY);
  TRY(call_stream(call, &space->stream));
  TRY(weights_retain(frame));
  TRY(CUDA(cuStreamIsCapturing, space->stream, &is_capturing));
  if (is_capturing) return run_in_capture(frame);
  TRY(lane_take_for_stream(frame->device->context, space->stream, &space->lane));
  return lane_give_back(space->lane, run_in_lane(frame, faults));
}
