/* As much of libcudart as ONNX Runtime's CUDA provider needs, over the stand-in driver's streams. ORT's own kernels do
 * nothing here; its copies are real. Its memory is left out of the driver's counts, which so remain Kiln's. */
#include <stdlib.h>
#include <string.h>

#include "../queues.h"

enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2, MEMORY_ALIGNMENT = 256 };
static const size_t MEMORY = (size_t)8 << 30;

extern int uploads, downloads, bytes_copied;
int cuStreamCreate(), cuStreamIsCapturing(), cuStreamBeginCapture_v2(), cuStreamEndCapture(), cuStreamWaitEvent();
int cuEventRecord(), cuGraphInstantiateWithFlags(), cuGraphLaunch(), cuGraphDestroy(), cuGraphExecDestroy();

int cudaSetDevice(int device) {
  int *context;
  return cuDevicePrimaryCtxRetain(&context, device) ?: cuCtxSetCurrent(context);
}
/* A thread's first call gives it the first device. */
static int enter(void) { return current_device() < 0 ? cudaSetDevice(0) : 0; }
int cudaGetDevice(int *device) { return enter() ?: (*device = current_device(), 0); }
int cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }
int cudaDeviceSynchronize(void) { return finish_all(); }
int cudaMemGetInfo(size_t *free, size_t *total) { return *free = *total = MEMORY, 0; }
const char *cudaGetErrorName(int error) { return "emulated failure"; }
const char *cudaGetErrorString(int error) { return *grid_fault ? grid_fault : "emulated failure"; }

/* By their offsets in CUDA 13's cudaDeviceProp. */
int cudaGetDeviceProperties(char *properties, int device) {
  enum { SIZE = 1008, GLOBAL_MEMORY = 288, WARP = 308, THREADS = 320, MAJOR = 360, MINOR = 364, MULTIPROCESSORS = 384 };
  int fields[][2] = {{WARP, 32}, {THREADS, 1024}, {MAJOR, architecture() / 10}, {MINOR, architecture() % 10}, {MULTIPROCESSORS, 108}};
  memset(properties, 0, SIZE);
  memcpy(properties + GLOBAL_MEMORY, &MEMORY, sizeof MEMORY);
  for (int i = 0; i < sizeof fields / sizeof *fields; i++) memcpy(properties + fields[i][0], &fields[i][1], sizeof(int));
  return 0;
}

int cudaMallocHost(void **address, size_t size) { return posix_memalign(address, MEMORY_ALIGNMENT, size); }
int cudaFreeHost(void *address) { return free(address), 0; }
int cudaMalloc(void **address, size_t size) {
  if (spoils_a_capture()) return CAPTURING;
  return cudaMallocHost(address, size) ?: (add_device_memory(memset(*address, 0xff, size), size), 0);
}
int cudaFree(void *address) { return finish_all(), remove_device_memory(address), free(address), 0; }

/* It waits for no stream, as ORT's are all non-blocking. */
int cudaMemcpy(void *to, const void *from, size_t size, int kind) {
  if (kind == HOST_TO_DEVICE) uploads++;
  else if (kind == DEVICE_TO_HOST) downloads++;
  else bytes_copied += size;
  return memcpy(to, from, size), 0;
}
int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind, Queue *stream) {
  if (kind == HOST_TO_DEVICE || kind == DEVICE_TO_HOST) return finish(stream) ?: cudaMemcpy(to, from, size, kind);
  return bytes_copied += size, enter() ?: append(stream, (Command){COPY, .arguments = {(int64_t)to, (int64_t)from, size}});
}

int cudaStreamCreateWithFlags(Queue **stream, unsigned flags) {
  return enter() ?: cuStreamCreate(stream, flags) ?: ((*stream)->is_the_runtimes = 1, 0);
}
int cudaStreamDestroy(Queue *stream) { return finish(stream); }
int cudaStreamSynchronize(Queue *stream) { return finish(stream); }
int cudaStreamIsCapturing(Queue *stream, int *status) { return cuStreamIsCapturing(stream, status); }
int cudaStreamBeginCapture(Queue *stream, int mode) { return cuStreamBeginCapture_v2(stream, mode); }
int cudaStreamEndCapture(Queue *stream, Queue **graph) { return cuStreamEndCapture(stream, graph); }
int cudaStreamWaitEvent(Queue *stream, Event *event, unsigned flags) { return enter() ?: cuStreamWaitEvent(stream, event, flags); }
int cudaLaunchHostFunc(Queue *stream, void (*function)(void *), void *data) { return finish(stream) ?: (function(data), 0); }

int cudaEventCreateWithFlags(Event **event, unsigned flags) { return !(*event = calloc(1, sizeof(Event))); }
int cudaEventDestroy(Event *event) { return free(event), 0; }
int cudaEventRecord(Event *event, Queue *stream) { return cuEventRecord(event, stream); }
int cudaEventSynchronize(Event *event) { return event->stream ? finish(event->stream) : 0; }
int cudaEventQuery(Event *event) { return cudaEventSynchronize(event); }

int cudaGraphInstantiate(Queue **ready, Queue *graph, unsigned long long flags) { return cuGraphInstantiateWithFlags(ready, graph, flags); }
int cudaGraphLaunch(Queue *ready, Queue *stream) { return cuGraphLaunch(ready, stream); }
int cudaGraphDestroy(Queue *graph) { return cuGraphDestroy(graph); }
int cudaGraphExecDestroy(Queue *ready) { return cuGraphExecDestroy(ready); }
