/* The part of the CUDA driver's interface that the host calls. Handles are opaque, and 0 means success. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef uint64_t DeviceAddress;
enum { STREAM_NON_BLOCKING = 1, MAX_DYNAMIC_SHARED_BYTES = 8, OUT_OF_DEVICE_MEMORY = 2, NOT_INITIALIZED = 3 };
enum { COMPUTE_CAPABILITY_MAJOR = 75, PROGRAMMATIC = 1 /* as a port, and as a type of edge */ };

typedef struct {
  void *function;
  unsigned grid[3], block[3], shared_bytes;
  void **arguments, **extra, *library_kernel, *context; /* the last three stay null */
} KernelNode;

typedef struct { unsigned char from_port, to_port, type, reserved[5]; } Edge;

/* Null before CUDA 12.3, and launches then do not overlap. */
#define NEWER_DRIVER_FUNCTIONS(F) F(cuGraphAddDependencies_v2, void *, void *const *, void *const *, const Edge *, size_t)

#define DRIVER_FUNCTIONS(F)                                                                               \
  F(cuInit, unsigned)                                                                                     \
  F(cuDriverGetVersion, int *)                                                                            \
  F(cuGetErrorString, int, const char **)                                                                 \
  F(cuDeviceGetCount, int *)                                                                              \
  F(cuDeviceGet, int *, int)                                                                              \
  F(cuDeviceGetAttribute, int *, int, int)                                                                \
  F(cuDevicePrimaryCtxRetain, void **, int)                                                               \
  F(cuCtxPushCurrent_v2, void *)                                                                          \
  F(cuCtxPopCurrent_v2, void **)                                                                          \
  F(cuModuleLoadData, void **, const void *)                                                              \
  F(cuModuleGetFunction, void **, void *, const char *)                                                   \
  F(cuModuleUnload, void *)                                                                               \
  F(cuFuncSetAttribute, void *, int, int)                                                                 \
  F(cuMemAlloc_v2, DeviceAddress *, size_t)                                                               \
  F(cuMemFree_v2, DeviceAddress)                                                                          \
  F(cuMemHostAlloc, void **, size_t, unsigned)                                                            \
  F(cuMemFreeHost, void *)                                                                                \
  F(cuMemcpyHtoDAsync_v2, DeviceAddress, const void *, size_t, void *)                                    \
  F(cuMemcpyDtoHAsync_v2, void *, DeviceAddress, size_t, void *)                                          \
  F(cuMemcpyDtoDAsync_v2, DeviceAddress, DeviceAddress, size_t, void *)                                   \
  F(cuMemsetD8Async, DeviceAddress, unsigned char, size_t, void *)                                        \
  F(cuStreamCreate, void **, unsigned)                                                                    \
  F(cuStreamSynchronize, void *)                                                                          \
  F(cuStreamDestroy_v2, void *)                                                                           \
  F(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, \
    void **, void **)                                                                                     \
  F(cuGraphCreate, void **, unsigned)                                                                     \
  F(cuGraphAddKernelNode_v2, void **, void *, void *const *, size_t, const KernelNode *)                  \
  F(cuGraphAddEventRecordNode, void **, void *, void *const *, size_t, void *)                            \
  F(cuGraphInstantiateWithFlags, void **, void *, unsigned long long)                                     \
  F(cuGraphLaunch, void *, void *)                                                                        \
  F(cuGraphDestroy, void *)                                                                               \
  F(cuGraphExecDestroy, void *)                                                                           \
  F(cuEventCreate, void **, unsigned)                                                                     \
  F(cuEventElapsedTime, float *, void *, void *)                                                          \
  F(cuEventDestroy_v2, void *)
