/* Runs a frame's steps on a GPU. Weights and arena stay there; only a partition's inputs and outputs are copied. */
#include <stdlib.h>

#include "workspace.h"

enum { ALIGNMENT = 256 };
extern const unsigned char kiln_fatbin[];

static Status *leave(Status *status) {
  void *context;
  driver.cuCtxPopCurrent_v2(&context);
  return status;
}

static Status *load_kernels(Device *device, const Plan *plan) {
  TRY(CUDA_SETUP(cuModuleLoadData, &device->module, kiln_fatbin));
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
  device->functions = (void **)(device + 1);
  device->poisons = os_setting("KILN_CUDA_POISON");
  int number;
  TRY(driver_choose_device(&number));
  /* Never released. Making a context again is slow, and stalls the other processes that use the GPU. */
  TRY(CUDA_SETUP(cuDevicePrimaryCtxRetain, &device->context, number));
  TRY(CUDA_SETUP(cuCtxPushCurrent_v2, device->context));
  return leave(load_kernels(device, plan));
}

void device_close(Device *device) {
  if (device && device->context && !driver.cuCtxPushCurrent_v2(device->context)) {
    if (device->weights) driver.cuMemFree_v2(device->weights);
    if (device->module) driver.cuModuleUnload(device->module);
    leave(NULL);
  }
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

static Workspace *workspace_new(const Plan *plan) {
  int ports = plan->input_count + plan->output_count, length = graph_key_length(plan);
  Workspace *space = calloc(1, sizeof *space + (ports + MOST_SHAPES * length) * sizeof(int64_t));
  for (int i = 0; space && i < MOST_SHAPES; i++) space->recent[i].key = (int64_t *)space->ports + ports + i * length;
  return space;
}

void device_release(Frame *frame) {
  Workspace *space = frame->workspace;
  if (space && !driver.cuCtxPushCurrent_v2(frame->device->context)) {
    drop_graphs(space);
    drop_events(space);
    if (space->memory) driver.cuMemFree_v2(space->memory);
    if (space->staging) driver.cuMemFreeHost(space->staging);
    if (space->stream) driver.cuStreamDestroy_v2(space->stream);
    leave(NULL);
  }
  free(space);
}

static Status *upload_weights(Frame *frame) {
  int last = frame->plan->input_count - 1;
  size_t size = frame->sizes[frame->plan->inputs[last].bytes];
  DeviceAddress weights;
  TRY(CUDA(cuMemAlloc_v2, &weights, size));
  Status *status = CUDA(cuMemcpyHtoDAsync_v2, weights, frame->inputs[last], size, frame->workspace->stream);
  if (!status) status = CUDA(cuStreamSynchronize, frame->workspace->stream);
  if (status) driver.cuMemFree_v2(weights);
  else frame->device->weights = weights;
  return status;
}

/* Leaves offsets in `ports`. False on overflow. */
static bool lay_out(Frame *frame, int64_t *size) {
  const Plan *plan = frame->plan;
  Workspace *space = frame->workspace;
  int64_t end = 0;
  bool fits = true;
  for (int i = 0; i < plan->input_count - 1; i++) {
    space->ports[i] = end;
    fits &= grow_aligned(&end, frame->sizes[plan->inputs[i].bytes], ALIGNMENT);
  }
  space->flags_offset = end;
  fits &= grow_aligned(&end, sizeof(int32_t), ALIGNMENT);
  for (int i = 0; i < plan->output_count; i++) {
    space->ports[plan->input_count + i] = end;
    fits &= grow_aligned(&end, frame->sizes[plan->outputs[i].bytes], ALIGNMENT);
  }
  space->arena_offset = end;
  for (int s = 0; s < plan->step_count; s++) fits &= frame->sizes[plan->steps[s].tasks] <= INT32_MAX;
  return fits && !__builtin_add_overflow(end, frame->arena_size, size);
}

/* Memory only grows, so the addresses in the graphs of other shapes hold until it does. */
static Status *reserve_memory(Workspace *space, int64_t size) {
  if (size <= space->memory_size) return NULL;
  drop_graphs(space);
  if (space->memory) driver.cuMemFree_v2(space->memory);
  space->memory = space->memory_size = 0;
  DeviceAddress memory;
  TRY(CUDA(cuMemAlloc_v2, &memory, size));
  space->memory = memory;
  space->memory_size = size;
  return NULL;
}

static Status *prepare(Frame *frame) {
  const Plan *plan = frame->plan;
  Workspace *space = frame->workspace;
  if (!space->stream) TRY(CUDA(cuStreamCreate, &space->stream, STREAM_NON_BLOCKING));
  os_lock(&frame->device->lock);
  Status *status = frame->device->weights ? NULL : upload_weights(frame);
  os_unlock(&frame->device->lock);
  TRY(status);

  int64_t size;
  if (!lay_out(frame, &size)) return fail(FAILED, NOT_ENOUGH_MEMORY);
  TRY(reserve_memory(space, size));
  TRY(reserve_staging(space));
  for (int i = 0; i < plan->input_count + plan->output_count; i++) space->ports[i] += space->memory;
  space->ports[plan->input_count - 1] = frame->device->weights;
  void **ports = (void **)space->ports;
  frame_resolve(frame, ports, ports + plan->input_count, space->memory + space->arena_offset);
  return NULL;
}

Status *device_prepare(Frame *frame) {
  if (!frame->workspace && !(frame->workspace = workspace_new(frame->plan))) return out_of_memory();
  TRY(CUDA(cuCtxPushCurrent_v2, frame->device->context));
  return leave(prepare(frame));
}

static Status *run(Frame *frame, Call *call, int32_t *faults) {
  Workspace *space = frame->workspace;
  if (frame->device->poisons) TRY(CUDA(cuMemsetD8Async, space->memory, 0xff, space->memory_size, space->stream));
  TRY(upload_inputs(frame, call));
  TRY(copy_caches_in_place(frame));
  TRY(frame->step_times ? launch_timed(frame) : launch_or_replay(frame));
  return download_outputs(frame, call, faults);
}

Status *device_run(Frame *frame, Call *call, int32_t *faults) {
  TRY(CUDA(cuCtxPushCurrent_v2, frame->device->context));
  Status *status = run(frame, call, faults);
  if (status) driver.cuStreamSynchronize(frame->workspace->stream); /* copies may still be using pinned memory */
  return leave(status);
}
