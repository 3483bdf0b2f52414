/* Runs a frame's steps on a GPU. Weights and arena stay there; only a partition's inputs and outputs are
 * copied. From the second call at one shape on, the launches are replayed as a CUDA graph. */
#include <pthread.h>
#include <stdlib.h>

#include "driver.h"

enum { ALIGNMENT = 256 };
extern const unsigned char kiln_fatbin[];

struct Device {
  int number;
  void *context, *module, **functions;
  pthread_mutex_t lock;
  DeviceAddress weights;
};

/* Its memory holds the fault flags, then the inputs and outputs, then the arena. */
struct Workspace {
  void *stream, *graph;
  DeviceAddress memory;
  size_t size;
  int64_t calls_at_this_shape, ports[];
};

static Status *leave(Status *status) {
  void *context;
  driver.cuCtxPopCurrent_v2(&context);
  return status;
}

static Status *load_kernels(Device *device, const Plan *plan) {
  if (plan->step_count) TRY(CUDA(cuModuleLoadData, &device->module, kiln_fatbin));
  for (int s = 0; s < plan->step_count; s++) {
    TRY(CUDA(cuModuleGetFunction, &device->functions[s], device->module, plan->steps[s].kernel));
    int shared_bytes = plan->instructions[plan->steps[s].scratch].left;
    if (shared_bytes) TRY(CUDA(cuFuncSetAttribute, device->functions[s], MAX_DYNAMIC_SHARED_BYTES, shared_bytes));
  }
  return NULL;
}

Status *device_open(const Plan *plan, Device **result) {
  Device *device = *result = calloc(1, sizeof *device + plan->step_count * sizeof(void *));
  if (!device) return fail(ORT_FAIL, "out of memory.");
  device->functions = (void **)(device + 1);
  pthread_mutex_init(&device->lock, NULL);
  TRY(driver_choose_device(&device->number));
  TRY(CUDA(cuDevicePrimaryCtxRetain, &device->context, device->number));
  TRY(CUDA(cuCtxPushCurrent_v2, device->context));
  return leave(load_kernels(device, plan));
}

void device_close(Device *device) {
  if (device && device->context) {
    if (!driver.cuCtxPushCurrent_v2(device->context)) {
      if (device->weights) driver.cuMemFree_v2(device->weights);
      if (device->module) driver.cuModuleUnload(device->module);
      leave(NULL);
    }
    driver.cuDevicePrimaryCtxRelease_v2(device->number);
  }
  free(device);
}

void device_release(Frame *frame) {
  Workspace *space = frame->workspace;
  if (space && !driver.cuCtxPushCurrent_v2(frame->device->context)) {
    if (space->graph) driver.cuGraphExecDestroy(space->graph);
    if (space->memory) driver.cuMemFree_v2(space->memory);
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

static Status *prepare(Frame *frame) {
  const Plan *plan = frame->plan;
  Workspace *space = frame->workspace;
  int weights = plan->input_count - 1, ports = plan->input_count + plan->output_count;
  if (!space->stream) TRY(CUDA(cuStreamCreate, &space->stream, STREAM_NON_BLOCKING));
  pthread_mutex_lock(&frame->device->lock);
  Status *status = frame->device->weights ? NULL : upload_weights(frame);
  pthread_mutex_unlock(&frame->device->lock);
  TRY(status);
  if (space->graph) driver.cuGraphExecDestroy(space->graph);
  space->graph = NULL;
  space->calls_at_this_shape = 0;

  int64_t end = ALIGNMENT, size;
  bool overflows = false;
  for (int i = 0; i < ports; i++) {
    const Port *port = i <= weights ? &plan->inputs[i] : &plan->outputs[i - plan->input_count];
    space->ports[i] = end;
    if (i != weights) overflows |= !grow_aligned(&end, frame->sizes[port->bytes], ALIGNMENT);
  }
  for (int s = 0; s < plan->step_count; s++) overflows |= frame->sizes[plan->steps[s].tasks] > INT32_MAX;
  if (overflows || __builtin_add_overflow(end, frame->arena_size, &size)) return fail(ORT_FAIL, NOT_ENOUGH_MEMORY);
  if ((size_t)size > space->size) {
    if (space->memory) driver.cuMemFree_v2(space->memory);
    space->memory = space->size = 0;
    TRY(CUDA(cuMemAlloc_v2, &space->memory, size));
    space->size = size;
  }
  for (int i = 0; i < ports; i++) space->ports[i] += space->memory;
  space->ports[weights] = frame->device->weights;
  frame_resolve(frame, (void **)space->ports, (void **)space->ports + plan->input_count, space->memory + end);
  return NULL;
}

Status *device_prepare(Frame *frame) {
  size_t size = sizeof(Workspace) + (frame->plan->input_count + frame->plan->output_count) * sizeof(int64_t);
  if (!frame->workspace && !(frame->workspace = calloc(1, size))) return fail(ORT_FAIL, "out of memory.");
  TRY(CUDA(cuCtxPushCurrent_v2, frame->device->context));
  return leave(prepare(frame));
}

static Status *launch(Frame *frame, int s, int64_t turn) {
  const Step *step = &frame->plan->steps[s];
  Workspace *space = frame->workspace;
  if (frame->sizes[step->work] <= 0 || frame->sizes[step->tasks] <= 0) return NULL;
  int64_t values[step->operand_count + 1];
  void *arguments[step->operand_count + 1];
  frame_arguments(frame, step, turn, values);
  arguments[0] = &space->memory;
  for (int i = 0; i < step->operand_count; i++) arguments[i + 1] = &values[i];
  return CUDA(cuLaunchKernel, frame->device->functions[s], frame->sizes[step->tasks], 1, 1, step->threads, 1, 1,
              frame->sizes[step->scratch], space->stream, arguments, NULL);
}

static Status *launch_steps(Frame *frame) {
  const Plan *plan = frame->plan;
  TRY(CUDA(cuMemsetD8Async, frame->workspace->memory, 0, sizeof(int32_t), frame->workspace->stream));
  int first = 0;
  for (const Run *run = plan->runs; run < plan->runs + plan->run_count; first += run++->step_count)
    for (int64_t turn = 0; turn < frame->sizes[run->turns]; turn++)
      for (int s = first; s < first + run->step_count; s++) TRY(launch(frame, s, turn));
  return NULL;
}

static Status *capture(Frame *frame) {
  Workspace *space = frame->workspace;
  void *graph = NULL;
  TRY(CUDA(cuStreamBeginCapture_v2, space->stream, CAPTURE_THREAD_LOCAL));
  Status *status = launch_steps(frame);
  int ended = driver.cuStreamEndCapture(space->stream, &graph);
  if (!status) status = driver_status(ended, "cuStreamEndCapture");
  if (!status) status = CUDA(cuGraphInstantiateWithFlags, &space->graph, graph, 0);
  if (graph) driver.cuGraphDestroy(graph);
  return status;
}

static Status *enqueue(Frame *frame, int32_t *faults) {
  const Plan *plan = frame->plan;
  Workspace *space = frame->workspace;
  for (int i = 0; i < plan->input_count - 1; i++) {
    size_t size = frame->sizes[plan->inputs[i].bytes];
    if (size) TRY(CUDA(cuMemcpyHtoDAsync_v2, space->ports[i], frame->inputs[i], size, space->stream));
  }
  /* A capture costs more than the launches, so a shape that comes only once is never captured. */
  if (!space->graph && space->calls_at_this_shape++) TRY(capture(frame));
  TRY(space->graph ? CUDA(cuGraphLaunch, space->graph, space->stream) : launch_steps(frame));
  for (int i = 0; i < plan->output_count; i++) {
    size_t size = frame->sizes[plan->outputs[i].bytes];
    if (size) TRY(CUDA(cuMemcpyDtoHAsync_v2, frame->outputs[i], space->ports[plan->input_count + i], size, space->stream));
  }
  return CUDA(cuMemcpyDtoHAsync_v2, faults, space->memory, sizeof *faults, space->stream);
}

Status *device_run(Frame *frame, void *context, int32_t *faults) {
  TRY(CUDA(cuCtxPushCurrent_v2, frame->device->context));
  Status *status = enqueue(frame, faults);
  int finished = driver.cuStreamSynchronize(frame->workspace->stream); /* even after a failure: copies may be pending */
  return leave(status ? status : driver_status(finished, "cuStreamSynchronize"));
}
