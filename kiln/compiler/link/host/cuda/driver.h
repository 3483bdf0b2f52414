/* The part of the CUDA driver's interface that the host calls. It is loaded at run time, so that an
 * artifact links against nothing of NVIDIA's and can say when the driver is missing. 0 means success. */
#pragma once
#include "../frame.h"

typedef uint64_t DeviceAddress;
enum { STREAM_NON_BLOCKING = 1, CAPTURE_THREAD_LOCAL = 1, MAX_DYNAMIC_SHARED_BYTES = 8 };

#define DRIVER_FUNCTIONS(F)                                                                             \
  F(cuInit, unsigned)                                                                                   \
  F(cuGetErrorString, int, const char **)                                                               \
  F(cuDeviceGetCount, int *)                                                                            \
  F(cuDeviceGet, int *, int)                                                                            \
  F(cuDevicePrimaryCtxRetain, void **, int)                                                             \
  F(cuDevicePrimaryCtxRelease_v2, int)                                                                  \
  F(cuCtxPushCurrent_v2, void *)                                                                        \
  F(cuCtxPopCurrent_v2, void **)                                                                        \
  F(cuModuleLoadData, void **, const void *)                                                            \
  F(cuModuleGetFunction, void **, void *, const char *)                                                 \
  F(cuFuncSetAttribute, void *, int, int)                                                               \
  F(cuModuleUnload, void *)                                                                             \
  F(cuMemAlloc_v2, DeviceAddress *, size_t)                                                             \
  F(cuMemFree_v2, DeviceAddress)                                                                        \
  F(cuMemcpyHtoDAsync_v2, DeviceAddress, const void *, size_t, void *)                                  \
  F(cuMemcpyDtoHAsync_v2, void *, DeviceAddress, size_t, void *)                                        \
  F(cuMemsetD8Async, DeviceAddress, unsigned char, size_t, void *)                                      \
  F(cuStreamCreate, void **, unsigned)                                                                  \
  F(cuStreamSynchronize, void *)                                                                        \
  F(cuStreamDestroy_v2, void *)                                                                         \
  F(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, \
    void **, void **)                                                                                   \
  F(cuStreamBeginCapture_v2, void *, int)                                                               \
  F(cuStreamEndCapture, void *, void **)                                                                \
  F(cuGraphInstantiateWithFlags, void **, void *, unsigned long long)                                   \
  F(cuGraphLaunch, void *, void *)                                                                      \
  F(cuGraphDestroy, void *)                                                                             \
  F(cuGraphExecDestroy, void *)

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
typedef struct { DRIVER_FUNCTIONS(DECLARE) } Driver;
extern Driver driver;

Status *driver_status(int result, const char *function);
Status *driver_choose_device(int *device);

#define CUDA(function, ...) driver_status(driver.function(__VA_ARGS__), #function)
