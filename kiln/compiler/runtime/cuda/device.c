/* Loads a node's kernels on a GPU, and hands each call to staged.c or resident.c. */
#include <stdlib.h>

#include "workspace.h"

const bool device_has_own_memory = true;

/* It makes no context: the session has yet to say which GPU it uses. */
Status *device_check(void) { return driver_load(); }

static Status *leave(Status *status) {
  void *context;
  driver.cuCtxPopCurrent_v2(&context);
  return status;
}

static Status *load_kernels(Device *device, void ***functions) {
  int number;
  unsigned features;
  TRY(CUDA_SETUP(cuCtxGetDevice, &number));
  TRY(driver_features(number, &features));
  device->target = best_target(features, device->level);
  const Plan *plan = plan_in(device->target, device->plan);
  if (!(*functions = calloc(plan->step_count, sizeof(void *)))) return out_of_memory();
  if (!device->module) TRY(CUDA_SETUP(cuModuleLoadData, &device->module, device->target->image));
  for (int s = 0; s < plan->step_count; s++) {
    TRY(CUDA_SETUP(cuModuleGetFunction, &(*functions)[s], device->module, plan->steps[s].kernel));
    /* Unless asked for more, the driver allows 48 KiB, less the kernel's static shared memory. */
    int shared_bytes = plan->instructions[plan->steps[s].scratch].left;
    if (shared_bytes) TRY(CUDA(cuFuncSetAttribute, (*functions)[s], MAX_DYNAMIC_SHARED_BYTES, shared_bytes));
  }
  return NULL;
}

static Status *load_in_context(Device *device) {
  void **functions = NULL;
  TRY(CUDA_SETUP(cuCtxPushCurrent_v2, device->context));
  Status *status = leave(load_kernels(device, &functions));
  if (status) free(functions);
  else device->functions = functions;
  return status;
}

static Status *load_on_chosen_gpu(Device *device) {
  int number;
  TRY(driver_choose_device(&number));
  /* Never released. Making a context again is slow, and stalls the other processes that use the GPU. */
  TRY(CUDA_SETUP(cuDevicePrimaryCtxRetain, &device->context, number));
  return load_in_context(device);
}

static Status *load_on_callers_gpu(Device *device, Call *call) {
  void *stream;
  TRY(call_stream(call, &stream));
  TRY(CUDA_SETUP(cuStreamGetCtx, stream, &device->context));
  return load_in_context(device);
}

Status *device_open(const Plan *plan, bool is_resident, Device **result) {
  Device *device = *result = malloc(sizeof *device);
  if (!device) return out_of_memory();
  *device = (Device){.plan = plan, .is_resident = is_resident, .poisons = os_setting("KILN_CUDA_POISON")};
  const char *level = os_setting("KILN_CUDA_LEVEL");
  snprintf(device->level, sizeof device->level, "%s", level ? level : "");
  lanes_retain();
  return is_resident ? NULL : load_on_chosen_gpu(device);
}

Status *device_plan(Device *device, Call *call, const Plan **plan) {
  os_lock(&device->lock);
  Status *status = device->functions ? NULL : load_on_callers_gpu(device, call);
  if (!status) *plan = plan_in(device->target, device->plan);
  os_unlock(&device->lock);
  return status;
}

void device_close(Device *device) {
  if (!device) return;
  if (device->context && !driver.cuCtxPushCurrent_v2(device->context)) {
    if (device->is_resident) driver.cuCtxSynchronize(); /* the caller need not have waited for its last call */
    free_graph_caches(device);
    free_captured(device);
    if (device->weights) weights_release(device->weights);
    if (device->module) driver.cuModuleUnload(device->module);
    leave(NULL);
  }
  lanes_release();
  free(device->functions);
  free(device);
}

void device_release(Frame *frame) {
  Workspace *space = frame->workspace;
  if (space && !driver.cuCtxPushCurrent_v2(frame->device->context)) {
    drop_events(space);
    leave(NULL);
  }
  free(space);
}

int device_threads(const Frame *frame) { return 0; }
int device_threads_in_step(const Frame *frame, const Step *step) { return 0; }

Status *device_prepare(Frame *frame) {
  const Plan *plan = frame->plan;
  int ports = plan->input_count + plan->output_count;
  if (!frame->workspace && !(frame->workspace = calloc(1, sizeof(Workspace) + ports * sizeof(int64_t))))
    return out_of_memory();
  for (int s = 0; s < plan->step_count; s++)
    if (frame->sizes[plan->steps[s].tasks] > INT32_MAX) return fail(FAILED, NOT_ENOUGH_MEMORY);
  return NULL;
}

Status *device_run(Frame *frame, Call *call, int32_t *faults) {
  TRY(CUDA(cuCtxPushCurrent_v2, frame->device->context));
  return leave((frame->device->is_resident ? run_resident : run_staged)(frame, call, faults));
}

Status *poison(const Frame *frame, DeviceAddress start, int64_t size) {
  return frame->device->poisons && size ? CUDA(cuMemsetD8Async, start, 0xff, size, frame->workspace->stream) : NULL;
}

Status *copy_on_device(const Frame *frame, DeviceAddress to, DeviceAddress from, int64_t size) {
  return size ? CUDA(cuMemcpyDtoDAsync_v2, to, from, size, frame->workspace->stream) : NULL;
}

/* Where the two have separate places in the working memory, the output must start as the whole of the input. */
Status *copy_caches_in_place(const Frame *frame) {
  const Plan *plan = frame->plan;
  const Workspace *space = frame->workspace;
  for (const Run *run = plan->runs; run < plan->runs + plan->run_count; run++) {
    if (frame->sizes[run->iterations] <= 0 || !is_in_place(frame, run)) continue;
    int64_t past = space->port_offsets[run->input], present = space->port_offsets[plan->input_count + run->output];
    if (present) TRY(copy_on_device(frame, space->memory + present, space->memory + past, input_bytes(frame, run->input)));
  }
  return NULL;
}
