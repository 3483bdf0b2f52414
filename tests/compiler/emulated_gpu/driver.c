/* A stand-in for libcuda.so.1. A module is the path of a library that was built with device.h. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { THREADS = 256, STACK = 1 << 16, MOST_ARGUMENTS = 64, MOST_COMMANDS = 1024, FENCE = 256, INVALID = 1 };
typedef int Launcher(const int64_t *);
typedef struct { Launcher *kernel; unsigned blocks; int64_t arguments[MOST_ARGUMENTS]; } Command; /* no kernel: a memset */
typedef struct { int count; Command commands[MOST_COMMANDS]; } Graph;
typedef struct { Graph *capturing; } Stream;

struct { unsigned x; } threadIdx, blockIdx;
int graph_launches, bytes_uploaded, live_allocations, overruns;
static int contexts, finished[THREADS];
static ucontext_t scheduler, threads[THREADS];
static const Command *running;

void __syncthreads(void) { swapcontext(&threads[threadIdx.x], &scheduler); }

uint64_t exchange_with_lane(uint64_t value, int distance) {
  static uint64_t offered[THREADS];
  offered[threadIdx.x] = value;
  __syncthreads();
  value = offered[threadIdx.x ^ distance];
  __syncthreads();
  return value;
}

static void thread_main(void) { running->kernel(running->arguments), finished[threadIdx.x] = 1; }

static void run_block(void) {
  static char stacks[THREADS][STACK];
  for (int t = 0; t < THREADS; t++) {
    getcontext(&threads[t]);
    threads[t].uc_stack = (stack_t){.ss_sp = stacks[t], .ss_size = STACK};
    threads[t].uc_link = &scheduler;
    makecontext(&threads[t], thread_main, 0);
    finished[t] = 0;
  }
  /* Each thread runs alone up to its next barrier, in alternating order, so a missing barrier shows. */
  for (int round = 0, busy = 1; busy; round++) {
    busy = 0;
    for (int t = 0; t < THREADS; t++)
      if (!finished[threadIdx.x = round % 2 ? t : THREADS - 1 - t]) busy = 1, swapcontext(&scheduler, &threads[threadIdx.x]);
  }
}

static int submit(Stream *stream, const Command *command) {
  if (!contexts) return INVALID;
  if (stream->capturing) return stream->capturing->commands[stream->capturing->count++] = *command, 0;
  running = command;
  if (!command->kernel) memset((void *)command->arguments[0], command->arguments[1], command->arguments[2]);
  for (blockIdx.x = 0; blockIdx.x < command->blocks; blockIdx.x++) run_block();
  return 0;
}

int cuLaunchKernel(Launcher *kernel, unsigned blocks, unsigned gy, unsigned gz, unsigned size, unsigned by, unsigned bz,
                   unsigned shared, Stream *stream, void **arguments, void **extra) {
  Command command = {kernel, blocks};
  for (int i = 0; i < kernel(NULL); i++) command.arguments[i] = *(int64_t *)arguments[i];
  return blocks && size == THREADS ? submit(stream, &command) : INVALID;
}
int cuMemsetD8Async(uint64_t to, unsigned char value, size_t size, Stream *s) { return submit(s, &(Command){0, 0, {to, value, size}}); }
int cuStreamBeginCapture_v2(Stream *stream, int mode) { return !(stream->capturing = calloc(1, sizeof(Graph))); }
int cuStreamEndCapture(Stream *stream, Graph **graph) { return *graph = stream->capturing, stream->capturing = NULL, 0; }
int cuGraphInstantiateWithFlags(Graph **ready, Graph *graph, unsigned long long flags) { return **(*ready = malloc(sizeof *graph), ready) = *graph, 0; }
int cuGraphLaunch(Graph *graph, Stream *stream) {
  for (int i = 0; i < graph->count; i++) submit(stream, &graph->commands[i]);
  return graph_launches++, 0;
}

/* Fresh memory is all NaN, and is followed by a fence that must stay so. */
int cuMemAlloc_v2(char **address, size_t size) {
  char *block = memset(malloc(size + 2 * FENCE), 0xff, size + 2 * FENCE);
  *(size_t *)block = size;
  return *address = block + FENCE, live_allocations++, !contexts;
}
int cuMemFree_v2(unsigned char *address) {
  for (int i = 0; i < FENCE; i++) overruns += address[*(size_t *)(address - FENCE) + i] != 0xff;
  return free(address - FENCE), live_allocations--, 0;
}
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t size, Stream *s) { return memcpy(to, from, size), bytes_uploaded += size, !!s->capturing; }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size, Stream *s) { return memcpy(to, from, size), !!s->capturing; }

int cuModuleLoadData(void **module, const char *path) { return !(*module = dlopen(path, RTLD_NOW)); }
int cuModuleGetFunction(void **function, void *module, const char *name) {
  char symbol[100];
  snprintf(symbol, sizeof symbol, "launch_%s", name);
  return !(*function = dlsym(module, symbol));
}
int cuModuleUnload(void *module) { return dlclose(module); }

int cuInit(unsigned flags) { return 0; }
int cuGetErrorString(int error, const char **text) { return *text = "emulated failure", 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGet(int *device, int number) { return *device = number; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Emulated GPU"), 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = attribute == 75 ? 8 : 0, 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &contexts, 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxPushCurrent_v2(void *context) { return contexts++, context != &contexts; }
int cuCtxPopCurrent_v2(void **context) { return contexts-- < 1; }
int cuStreamCreate(Stream **stream, unsigned flags) { return !(*stream = calloc(1, sizeof(Stream))); }
int cuStreamSynchronize(Stream *stream) { return !!stream->capturing; }
int cuStreamDestroy_v2(Stream *stream) { return free(stream), 0; }
int cuGraphDestroy(Graph *graph) { return free(graph), 0; }
int cuGraphExecDestroy(Graph *graph) { return free(graph), 0; }
