/* A stand-in for libcuda.so.1. A module is the path of a library that was built with device.h.
 *
 * A stream does its work only when it is waited for, so a host that reuses a buffer too early gets wrong values. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "grid.h"

enum { MOST_ARGUMENTS = 64, MOST_PINNED = 256, FENCE = 256, DEFAULT_SHARED_BYTES = 48 << 10 };
enum { INVALID = 1, NO_CONTEXT = 201, NOT_FOUND = 500, NOT_READY = 600, NOT_SUPPORTED = 801 };

typedef struct Function { Launcher *launcher; unsigned shared_limit; struct Function *next; } Function;
typedef struct { void *library; Function *functions; } Module;
typedef struct { double milliseconds; } Event; /* 0 until it has happened */
typedef struct {
  enum { KERNEL, COPY, FILL, RECORD } kind;
  Function *function;
  unsigned blocks, threads, shared_bytes;
  enum { ORDERED, OVERLAPPED, UNORDERED } order; /* after the command before it */
  int64_t arguments[MOST_ARGUMENTS];
} Command;
typedef struct { size_t count; Command *commands; } Queue; /* a stream's work, or a graph's */
typedef struct { Function *function; unsigned grid[3], block[3], shared_bytes; void **arguments, **extra; } KernelNode;

/* As in sm_80. */
static int architecture(void) {
  const char *setting = getenv("EMULATED_ARCHITECTURE");
  return setting ? atoi(setting) : 80;
}

/* Tests set these. */
int init_error, context_error, module_error, instantiate_error;
int graphs_do_nothing;
/* Tests read these. Allocations are of device memory, pinned memory, events and graphs. */
int overlapped_launches, early_reads;
int kernel_launches, graph_launches, graphs_built, live_graphs, largest_graph;
int uploads, downloads, bytes_uploaded, pageable_copies, pinned_bytes, device_bytes, live_allocations, overruns;

static int contexts, retains;
static struct { char *start; size_t size; } pinned[MOST_PINNED], weights[MOST_PINNED] /* the latest uploads from pageable memory */;

static int append(Queue *queue, Command command) {
  if (!contexts) return NO_CONTEXT;
  queue->commands = realloc(queue->commands, (queue->count + 1) * sizeof command);
  return queue->commands[queue->count++] = command, 0;
}

static int is_uploaded(const char *lowest, const char *highest) {
  for (int i = 0; i < MOST_PINNED; i++)
    if (weights[i].start <= lowest && highest < weights[i].start + weights[i].size) return 1;
  return 0;
}

/* Every thread must wait, and before that may read only weights. */
static int run_kernel(const Command *command) {
  overlap = (Overlap){0};
  int error = run_grid(command->function->launcher, command->blocks, command->threads, command->shared_bytes, command->arguments);
  if (error || command->order != OVERLAPPED) return error;
  overlapped_launches++, early_reads += overlap.early_reads > 0;
  if (overlap.waited != (long)command->blocks * command->threads) return strcpy(grid_fault, "a thread did not wait"), INVALID;
  if (overlap.early_reads && !is_uploaded(overlap.lowest, overlap.highest)) return strcpy(grid_fault, "a read came before the wait"), INVALID;
  return 0;
}

static int execute(const Command *command) {
  const int64_t *arguments = command->arguments;
  struct timespec now;
  switch (command->kind) {
    case KERNEL: return run_kernel(command);
    case COPY: return memcpy((void *)arguments[0], (void *)arguments[1], arguments[2]), 0;
    case FILL: return memset((void *)arguments[0], arguments[1], arguments[2]), 0;
    case RECORD:
      clock_gettime(CLOCK_MONOTONIC, &now);
      return ((Event *)arguments[0])->milliseconds = 1e3 * now.tv_sec + 1e-6 * now.tv_nsec, 0;
  }
}

int cuStreamCreate(Queue **stream, unsigned flags) { return !(*stream = calloc(1, sizeof(Queue))); }
int cuStreamDestroy_v2(Queue *stream) { return free(stream->commands), free(stream), 0; }
int cuStreamSynchronize(Queue *stream) {
  int error = 0;
  for (size_t i = 0; i < stream->count && !error; i++) error = execute(&stream->commands[i]);
  return stream->count = 0, error;
}

static int append_kernel(Queue *queue, const KernelNode *node) {
  Command command = {KERNEL, node->function, node->grid[0], node->block[0], node->shared_bytes};
  int count = node->function->launcher(NULL), is_flat = node->grid[1] * node->grid[2] * node->block[1] * node->block[2] == 1;
  if (!is_flat || node->extra || count > MOST_ARGUMENTS || node->shared_bytes > node->function->shared_limit) return INVALID;
  for (int i = 0; i < count; i++) command.arguments[i] = *(int64_t *)node->arguments[i];
  return append(queue, command);
}
int cuLaunchKernel(Function *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, Queue *stream, void **arguments, void **extra) {
  return kernel_launches++, append_kernel(stream, &(KernelNode){function, {gx, gy, gz}, {bx, by, bz}, shared, arguments, extra});
}

/* A node is its position, from 1. Each must wait for the one before it, or else a GPU could run the two at once. */
static int chained(size_t *node, const Queue *graph, const size_t *dependencies, size_t count) {
  int is_chained = graph->count ? count == 1 && *dependencies == graph->count : !count;
  return *node = graph->count + 1, is_chained;
}
int cuGraphCreate(Queue **graph, unsigned flags) { return live_allocations++, !(*graph = calloc(1, sizeof(Queue))); }
int cuGraphDestroy(Queue *graph) { return live_allocations--, free(graph->commands), free(graph), 0; }
int cuGraphAddKernelNode_v2(size_t *node, Queue *graph, const size_t *dependencies, size_t count, const KernelNode *kernel) {
  int is_chained = chained(node, graph, dependencies, count), error = is_chained || !count ? append_kernel(graph, kernel) : INVALID;
  if (!error && !is_chained) graph->commands[graph->count - 1].order = UNORDERED;
  return error;
}
int cuGraphAddDependencies_v2(Queue *graph, const size_t *from, const size_t *to, const unsigned char *edge, size_t count) {
  if (count != 1 || *to != *from + 1 || *to > graph->count || architecture() < 90) return INVALID;
  Command *after = &graph->commands[*to - 1];
  if (memcmp(edge, (char[8]){1, 0, 1}, 8) || after->order != UNORDERED || after[-1].kind != KERNEL) return INVALID;
  return after->order = OVERLAPPED, 0;
}
int cuGraphAddEventRecordNode(size_t *node, Queue *graph, const size_t *dependencies, size_t count, Event *event) {
  return chained(node, graph, dependencies, count) ? append(graph, (Command){RECORD, .arguments = {(int64_t)event}}) : INVALID;
}
int cuGraphInstantiateWithFlags(Queue **ready, Queue *graph, unsigned long long flags) {
  if (instantiate_error) return instantiate_error;
  for (size_t i = 0; i < graph->count; i++)
    if (graph->commands[i].order == UNORDERED) return INVALID;
  cuGraphCreate(ready, 0);
  for (size_t i = 0; i < graph->count; i++) append(*ready, graph->commands[i]);
  if (graph->count > largest_graph) largest_graph = graph->count;
  return graphs_built++, live_graphs++, 0;
}
int cuGraphExecDestroy(Queue *graph) { return live_graphs--, cuGraphDestroy(graph); }
int cuGraphLaunch(Queue *graph, Queue *stream) {
  int error = 0;
  for (size_t i = 0; i < graph->count && !error && !graphs_do_nothing; i++) error = append(stream, graph->commands[i]);
  return graph_launches++, error;
}

int cuEventCreate(Event **event, unsigned flags) { return live_allocations++, !(*event = calloc(1, sizeof(Event))); }
int cuEventDestroy_v2(Event *event) { return live_allocations--, free(event), 0; }
int cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
  return *milliseconds = end->milliseconds - start->milliseconds, start->milliseconds && end->milliseconds ? 0 : NOT_READY;
}

/* Fresh memory is all NaN, and is followed by a fence that must stay so. */
static char *allocate(size_t size) {
  char *block = memset(aligned_alloc(FENCE, (size / FENCE + 3) * FENCE), 0xff, size + 2 * FENCE);
  *(size_t *)block = size;
  return live_allocations++, block + FENCE;
}
static void release(char *address) {
  for (int i = 0; i < FENCE; i++) overruns += (unsigned char)address[*(size_t *)(address - FENCE) + i] != 0xff;
  free(address - FENCE), live_allocations--;
}
int cuMemAlloc_v2(char **address, size_t size) {
  if (!contexts || !size) return contexts ? INVALID : NO_CONTEXT;
  device_bytes += size;
  return add_device_memory(*address = allocate(size), size), 0;
}
int cuMemFree_v2(char *address) {
  device_bytes -= *(size_t *)(address - FENCE);
  return remove_device_memory(address), release(address), 0;
}
int cuMemHostAlloc(char **address, size_t size, unsigned flags) {
  for (int i = 0; contexts && i < MOST_PINNED; i++)
    if (!pinned[i].start) return *address = pinned[i].start = allocate(size), pinned_bytes += pinned[i].size = size, 0;
  return INVALID;
}
int cuMemFreeHost(char *address) {
  for (int i = 0; i < MOST_PINNED; i++)
    if (pinned[i].start == address) return release(address), pinned[i].start = NULL, pinned_bytes -= pinned[i].size, 0;
  return INVALID;
}

/* A copy with pageable memory is done before the call returns. */
static int copy(void *to, void *from, size_t size, Queue *stream, const char *host) {
  int error = append(stream, (Command){COPY, .arguments = {(int64_t)to, (int64_t)from, size}});
  for (int i = 0; i < MOST_PINNED; i++)
    if (pinned[i].start && pinned[i].start <= host && host + size <= pinned[i].start + pinned[i].size) return error;
  if (host == from) weights[pageable_copies % MOST_PINNED].start = to, weights[pageable_copies % MOST_PINNED].size = size;
  return pageable_copies++, error ? error : cuStreamSynchronize(stream);
}
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t size, Queue *s) { return uploads++, bytes_uploaded += size, copy(to, from, size, s, from); }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size, Queue *s) { return downloads++, copy(to, from, size, s, to); }
int cuMemcpyDtoDAsync_v2(int64_t to, int64_t from, size_t size, Queue *s) { return append(s, (Command){COPY, .arguments = {to, from, size}}); }
int cuMemsetD8Async(int64_t to, unsigned char value, size_t size, Queue *s) { return append(s, (Command){FILL, .arguments = {to, value, size}}); }

int cuModuleLoadData(Module **module, const char *path) {
  if (module_error) return module_error;
  *module = calloc(1, sizeof(Module));
  return !((*module)->library = dlopen(path, RTLD_NOW));
}
int cuModuleGetFunction(Function **function, Module *module, const char *name) {
  char symbol[100];
  snprintf(symbol, sizeof symbol, "launch_%s", name);
  *function = malloc(sizeof(Function));
  **function = (Function){dlsym(module->library, symbol), DEFAULT_SHARED_BYTES, module->functions};
  return (module->functions = *function)->launcher ? 0 : NOT_FOUND;
}
int cuModuleUnload(Module *module) {
  for (Function *function; (function = module->functions); free(function)) module->functions = function->next;
  if (module->library) dlclose(module->library);
  return free(module), 0;
}
int cuFuncSetAttribute(Function *function, int attribute, int value) {
  if (attribute != 8 || value > (architecture() == 75 ? 64 : architecture() == 90 ? 227 : 99) << 10) return INVALID;
  return function->shared_limit = value, 0;
}

int cuInit(unsigned flags) { return init_error; }
/* From the environment, so that it reaches the process in which Kiln asks for it. */
int cuDriverGetVersion(int *version) { return *version = atoi(getenv("EMULATED_DRIVER_VERSION") ?: "99000"), 0; }
int cuGetErrorString(int error, const char **text) { return *text = *grid_fault ? grid_fault : "emulated failure", 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGet(int *device, int number) { return *device = number; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Emulated GPU"), 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  /* The clock, multiprocessors, memory clock and bus width of an A100, and the compute capability. */
  int values[] = {[13] = 1410000, [16] = 108, [36] = 1215000, [37] = 5120, [75] = architecture() / 10, [76] = architecture() % 10};
  return attribute > 76 ? INVALID : (*value = values[attribute], 0);
}
int cuDevicePrimaryCtxRetain(void **context, int device) {
  if (context_error) return context_error;
  if (!retains++ && getenv("EMULATED_CONTEXT_LOG")) {
    FILE *log = fopen(getenv("EMULATED_CONTEXT_LOG"), "a");
    fputs("created\n", log), fclose(log);
  }
  return *context = &contexts, 0;
}
int cuDevicePrimaryCtxRelease_v2(int device) { return retains--, 0; }
int cuCtxPushCurrent_v2(void *context) { return contexts++, context != &contexts; }
int cuCtxPopCurrent_v2(void **context) { return contexts-- < 1; }

/* Only TVM's CUDA runtime needs these. With them it loads, as it does on a GPU host. */
int cuGetErrorName(int error, const char **text) { return cuGetErrorString(error, text); }
int cuLaunchKernelEx(void) { return NOT_SUPPORTED; }
int cuTensorMapEncodeTiled(void) { return NOT_SUPPORTED; }
