/* Runs a frame's steps on a GPU. Weights stay there; only a partition's inputs and outputs are copied. */
#include <stdlib.h>

#include "workspace.h"

enum { ALIGNMENT = 256 };
static unsigned gpu_features;

const Target *device_target(void) { return best_target(gpu_features, "KILN_CUDA_LEVEL"); }

static Status *leave(Status *status) {
  void *context;
  driver.cuCtxPopCurrent_v2(&context);
  return status;
}

static Status *load_kernels(Device *device, const Plan *plan) {
  TRY(CUDA_SETUP(cuModuleLoadData, &device->module, device->target->image));
  for (int s = 0; s < plan->step_count; s++) {
    TRY(CUDA_SETUP(cuModuleGetFunction, &device->functions[s], device->module, plan->steps[s].kernel));
    /* Unless asked for more, the driver allows 48 KiB, less the kernel's static shared memory. */
    int shared_bytes = plan->instructions[plan->steps[s].scratch].left;
    if (shared_bytes) TRY(CUDA(cuFuncSetAttribute, device->functions[s], MAX_DYNAMIC_SHARED_BYTES, shared_bytes));
  }
  return NULL;
}

Status *device_open(const Plan *plan, Device **result) {
  Device *device = *result = calloc(1, sizeof *device + plan->step_count * sizeof(void *));
  if (!device) return out_of_memory();
  lanes_retain();
  device->functions = (void **)(device + 1);
  device->poisons = os_setting("KILN_CUDA_POISON");
  int number;
  TRY(driver_choose_device(&number));
  TRY(driver_features(number, &gpu_features));
  device->target = device_target();
  /* Never released. Making a context again is slow, and stalls the other processes that use the GPU. */
  TRY(CUDA_SETUP(cuDevicePrimaryCtxRetain, &device->context, number));
  TRY(CUDA_SETUP(cuCtxPushCurrent_v2, device->context));
  return leave(load_kernels(device, plan));
}

void device_close(Device *device) {
  if (!device) return;
  if (device->context && !driver.cuCtxPushCurrent_v2(device->context)) {
    free_graph_caches(device);
    if (device->weights) driver.cuMemFree_v2(device->weights);
    if (device->module) driver.cuModuleUnload(device->module);
    leave(NULL);
  }
  lanes_release();
  free(device);
}

/* Tries the GPU while the library is registered, as only there does ONNX Runtime pass on the kind of a failure. */
Status *device_check(void) {
  TRY(driver_load());
  Device *device;
  Status *status = device_open(&(Plan){0}, &device);
  device_close(device);
  return status;
}

void device_release(Frame *frame) {
  Workspace *space = frame->workspace;
  if (space && !driver.cuCtxPushCurrent_v2(frame->device->context)) {
    drop_events(space);
    leave(NULL);
  }
  free(space);
}

static Status *upload_weights(Frame *frame) {
  int last = frame->plan->input_count - 1;
  size_t size = frame->sizes[frame->plan->inputs[last].bytes];
  DeviceAddress weights;
  TRY(CUDA(cuMemAlloc_v2, &weights, size));
  Status *status = CUDA(cuMemcpyHtoDAsync_v2, weights, frame->inputs[last], size, frame->workspace->lane->stream);
  if (!status) status = CUDA(cuStreamSynchronize, frame->workspace->lane->stream);
  if (status) driver.cuMemFree_v2(weights);
  else frame->device->weights = weights;
  return status;
}

/* False on overflow. */
static bool lay_out(Frame *frame) {
  const Plan *plan = frame->plan;
  Workspace *space = frame->workspace;
  int64_t end = 0;
  bool fits = true;
  for (int i = 0; i < plan->input_count - 1; i++) {
    space->port_offsets[i] = end;
    fits &= grow_aligned(&end, frame->sizes[plan->inputs[i].bytes], ALIGNMENT);
  }
  space->flags_offset = end;
  fits &= grow_aligned(&end, sizeof(int32_t), ALIGNMENT);
  for (int i = 0; i < plan->output_count; i++) {
    space->port_offsets[plan->input_count + i] = end;
    fits &= grow_aligned(&end, frame->sizes[plan->outputs[i].bytes], ALIGNMENT);
  }
  space->arena_offset = end;
  for (int s = 0; s < plan->step_count; s++) fits &= frame->sizes[plan->steps[s].tasks] <= INT32_MAX;
  return fits && !__builtin_add_overflow(end, frame->arena_size, &space->size);
}

Status *device_prepare(Frame *frame) {
  int ports = frame->plan->input_count + frame->plan->output_count;
  if (!frame->workspace && !(frame->workspace = calloc(1, sizeof(Workspace) + ports * sizeof(int64_t))))
    return out_of_memory();
  return lay_out(frame) ? NULL : fail(FAILED, NOT_ENOUGH_MEMORY);
}

static Status *place_in_lane(Frame *frame) {
  const Plan *plan = frame->plan;
  Workspace *space = frame->workspace;
  os_lock(&frame->device->lock);
  Status *status = frame->device->weights ? NULL : upload_weights(frame);
  os_unlock(&frame->device->lock);
  TRY(status);

  TRY(lane_reserve(space->lane, space->size));
  TRY(reserve_staging(space));
  DeviceAddress memory = space->lane->memory;
  void *ports[plan->input_count + plan->output_count];
  for (int i = 0; i < plan->input_count + plan->output_count; i++) ports[i] = (void *)(memory + space->port_offsets[i]);
  ports[plan->input_count - 1] = (void *)frame->device->weights;
  frame_resolve(frame, ports, ports + plan->input_count, memory + space->arena_offset);
  return NULL;
}

/* Every input is read before any output is written, so the caller's tensors may overlap in any way. */
static Status *run(Frame *frame, Call *call, int32_t *faults) {
  const Lane *lane = frame->workspace->lane;
  TRY(place_in_lane(frame));
  if (frame->device->poisons) TRY(CUDA(cuMemsetD8Async, lane->memory, 0xff, lane->memory_size, lane->stream));
  TRY(upload_inputs(frame, call));
  TRY(copy_caches_in_place(frame));
  TRY(frame->step_times ? launch_timed(frame) : launch_or_replay(frame));
  return download_outputs(frame, call, faults);
}

Status *device_run(Frame *frame, Call *call, int32_t *faults) {
  Workspace *space = frame->workspace;
  TRY(CUDA(cuCtxPushCurrent_v2, frame->device->context));
  Status *status = lane_take(frame->device->context, &space->lane);
  if (status) return leave(status);
  status = run(frame, call, faults);
  if (status) driver.cuStreamSynchronize(space->lane->stream); /* copies may still be using pinned memory */
  lane_give_back(space->lane);
  return leave(status);
}
