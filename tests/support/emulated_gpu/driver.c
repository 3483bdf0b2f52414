/* A stand-in for libcuda.so.1: devices, contexts, memory and modules. A module is the path of a library that was
 * built with device.h. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "queues.h"

enum { MOST_PINNED = 256, FENCE = 256, DEFAULT_SHARED_BYTES = 48 << 10, DEEPEST_CONTEXT = 8 };

typedef struct { void *library; int device; Function *functions; } Module;

/* Tests set these. */
int init_error, context_error, module_error;
/* Tests read these. Allocations are of device memory, pinned memory, events and graphs. */
int uploads, downloads, bytes_uploaded, bytes_copied, pageable_copies, pinned_bytes, device_bytes, live_allocations, overruns;
int devices_with_modules; /* a bit for each */

static int retains, contexts[MOST_DEVICES]; /* a context is the address of its device's entry */
static _Thread_local int *context_stack[DEEPEST_CONTEXT], depth;
static struct { char *start; size_t size; } pinned[MOST_PINNED], weights[MOST_PINNED] /* the latest uploads from pageable memory */;

int architecture(void) { return atoi(getenv("EMULATED_ARCHITECTURE") ?: "80"); }
int current_device(void) { return context_stack[depth] ? context_stack[depth] - contexts : -1; }

int is_uploaded(const char *lowest, const char *highest) {
  for (int i = 0; i < MOST_PINNED; i++)
    if (weights[i].start <= lowest && highest < weights[i].start + weights[i].size) return 1;
  return 0;
}

/* Fresh memory is all NaN, and is followed by a fence that must stay so. */
static char *allocate(size_t size) {
  char *block = memset(aligned_alloc(FENCE, (size / FENCE + 3) * FENCE), 0xff, size + 2 * FENCE);
  *(size_t *)block = size;
  return live_allocations++, block + FENCE;
}
static void release(char *address) {
  for (int i = 0; i < FENCE; i++) overruns += (unsigned char)address[*(size_t *)(address - FENCE) + i] != 0xff;
  memset(address, 0xff, *(size_t *)(address - FENCE)); /* for whatever still reads it */
  free(address - FENCE), live_allocations--;
}
int cuMemAlloc_v2(char **address, size_t size) {
  if (current_device() < 0) return NO_CONTEXT;
  if (!size || spoils_a_capture()) return size ? CAPTURING : INVALID;
  device_bytes += size;
  return add_device_memory(*address = allocate(size), size), 0;
}
int cuMemFree_v2(char *address) {
  device_bytes -= *(size_t *)(address - FENCE);
  return remove_device_memory(address), release(address), 0;
}
int cuMemHostAlloc(char **address, size_t size, unsigned flags) {
  for (int i = 0; current_device() >= 0 && !spoils_a_capture() && i < MOST_PINNED; i++)
    if (!pinned[i].start) return *address = pinned[i].start = allocate(size), pinned_bytes += pinned[i].size = size, 0;
  return INVALID;
}
int cuMemHostGetDevicePointer_v2(void **on_device, void *on_host, unsigned flags) { return *on_device = on_host, 0; }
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
  return pageable_copies++, error ? error : finish(stream);
}
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t size, Queue *s) { return uploads++, bytes_uploaded += size, copy(to, from, size, s, from); }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size, Queue *s) { return downloads++, copy(to, from, size, s, to); }
int cuMemcpyDtoDAsync_v2(int64_t to, int64_t from, size_t size, Queue *s) {
  return bytes_copied += size, append(s, (Command){COPY, .arguments = {to, from, size}});
}
int cuMemsetD8Async(int64_t to, unsigned char value, size_t size, Queue *s) { return append(s, (Command){FILL, .arguments = {to, value, size}}); }

int cuModuleLoadData(Module **module, const char *path) {
  if (module_error) return module_error;
  if (current_device() < 0) return NO_CONTEXT;
  *module = calloc(1, sizeof(Module));
  devices_with_modules |= 1 << ((*module)->device = current_device());
  return !((*module)->library = dlopen(path, RTLD_NOW));
}
int cuModuleGetFunction(Function **function, Module *module, const char *name) {
  char symbol[100];
  snprintf(symbol, sizeof symbol, "launch_%s", name);
  *function = malloc(sizeof(Function));
  **function = (Function){dlsym(module->library, symbol), DEFAULT_SHARED_BYTES, module->device, module->functions};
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
int cuDeviceGetCount(int *count) { return *count = atoi(getenv("EMULATED_DEVICE_COUNT") ?: "1"), 0; }
int cuDeviceGet(int *device, int number) { return *device = number, 0; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Emulated GPU"), 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  /* The clock, multiprocessors, memory clock and bus width of an A100, and the compute capability. */
  int values[] = {[13] = 1410000, [16] = 108, [36] = 1215000, [37] = 5120, [75] = architecture() / 10, [76] = architecture() % 10};
  return attribute > 76 ? INVALID : (*value = values[attribute], 0);
}
int cuDevicePrimaryCtxRetain(int **context, int device) {
  if (context_error) return context_error;
  if (!retains++ && getenv("EMULATED_CONTEXT_LOG")) {
    FILE *log = fopen(getenv("EMULATED_CONTEXT_LOG"), "a");
    fputs("created\n", log), fclose(log);
  }
  return *context = &contexts[device], 0;
}
int cuDevicePrimaryCtxRelease_v2(int device) { return retains--, 0; }
int cuCtxSetCurrent(int *context) { return context_stack[depth] = context, 0; }
int cuCtxPushCurrent_v2(int *context) { return context && depth + 1 < DEEPEST_CONTEXT ? (depth++, cuCtxSetCurrent(context)) : INVALID; }
int cuCtxPopCurrent_v2(int **context) { return depth ? (*context = context_stack[depth--], 0) : NO_CONTEXT; }
int cuCtxGetDevice(int *device) { return (*device = current_device()) < 0 ? NO_CONTEXT : 0; }

/* Only TVM's CUDA runtime needs these. With them it loads, as it does on a GPU host. */
int cuGetErrorName(int error, const char **text) { return cuGetErrorString(error, text); }
int cuTensorMapEncodeTiled(void) { return NOT_SUPPORTED; }
