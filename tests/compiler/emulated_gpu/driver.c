/* A stand-in for libcuda.so.1. A module is the path of a library that was built with device.h. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "grid.h"

enum { MOST_ARGUMENTS = 64, MOST_COMMANDS = 1024, FENCE = 256, INVALID = 1 };
/* With no kernel, a command is a memset. */
typedef struct { Launcher *kernel; unsigned blocks, threads, shared_bytes; int64_t arguments[MOST_ARGUMENTS]; } Command;
typedef struct { int count; Command commands[MOST_COMMANDS]; } Graph;
typedef struct { Graph *capturing; } Stream;

int architecture = 80; /* as in sm_80 */
int graph_launches, bytes_uploaded, live_allocations, overruns;
static int contexts;

static int submit(Stream *stream, const Command *command) {
  if (!contexts) return INVALID;
  if (stream->capturing) return stream->capturing->commands[stream->capturing->count++] = *command, 0;
  if (!command->kernel) return memset((void *)command->arguments[0], command->arguments[1], command->arguments[2]), 0;
  return run_grid(command->kernel, command->blocks, command->threads, command->shared_bytes, command->arguments);
}

int cuLaunchKernel(Launcher *kernel, unsigned blocks, unsigned gy, unsigned gz, unsigned size, unsigned by, unsigned bz,
                   unsigned shared, Stream *stream, void **arguments, void **extra) {
  Command command = {kernel, blocks, size, shared};
  for (int i = 0; i < kernel(NULL); i++) command.arguments[i] = *(int64_t *)arguments[i];
  return submit(stream, &command);
}
int cuMemsetD8Async(uint64_t to, unsigned char value, size_t size, Stream *s) { return submit(s, &(Command){.arguments = {to, value, size}}); }
int cuStreamBeginCapture_v2(Stream *stream, int mode) { return !(stream->capturing = calloc(1, sizeof(Graph))); }
int cuStreamEndCapture(Stream *stream, Graph **graph) { return *graph = stream->capturing, stream->capturing = NULL, 0; }
int cuGraphInstantiateWithFlags(Graph **ready, Graph *graph, unsigned long long flags) { return **(*ready = malloc(sizeof *graph), ready) = *graph, 0; }
int cuGraphLaunch(Graph *graph, Stream *stream) {
  int error = 0;
  for (int i = 0; i < graph->count && !error; i++) error = submit(stream, &graph->commands[i]);
  return graph_launches++, error;
}

/* Fresh memory is all NaN, and is followed by a fence that must stay so. */
int cuMemAlloc_v2(char **address, size_t size) {
  char *block = memset(aligned_alloc(FENCE, (size / FENCE + 3) * FENCE), 0xff, size + 2 * FENCE);
  *(size_t *)block = size;
  add_device_memory(block + FENCE, size);
  return *address = block + FENCE, live_allocations++, !contexts;
}
int cuMemFree_v2(unsigned char *address) {
  for (int i = 0; i < FENCE; i++) overruns += address[*(size_t *)(address - FENCE) + i] != 0xff;
  remove_device_memory(address);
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
int cuFuncSetAttribute(void *function, int attribute, int value) { return attribute != 8 || value > 99 << 10; }

int cuInit(unsigned flags) { return 0; }
int cuGetErrorString(int error, const char **text) { return *text = *grid_fault ? grid_fault : "emulated failure", 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGet(int *device, int number) { return *device = number; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Emulated GPU"), 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  return *value = attribute == 75 ? architecture / 10 : attribute == 76 ? architecture % 10 : 0, 0;
}
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &contexts, 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxPushCurrent_v2(void *context) { return contexts++, context != &contexts; }
int cuCtxPopCurrent_v2(void **context) { return contexts-- < 1; }
int cuStreamCreate(Stream **stream, unsigned flags) { return !(*stream = calloc(1, sizeof(Stream))); }
int cuStreamSynchronize(Stream *stream) { return !!stream->capturing; }
int cuStreamDestroy_v2(Stream *stream) { return free(stream), 0; }
int cuGraphDestroy(Graph *graph) { return free(graph), 0; }
int cuGraphExecDestroy(Graph *graph) { return free(graph), 0; }
