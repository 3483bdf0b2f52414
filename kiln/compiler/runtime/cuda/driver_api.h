/* The part of the CUDA driver's interface that the host calls. Handles are opaque, and 0 means success. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef uint64_t DeviceAddress;
enum { STREAM_NON_BLOCKING = 1, MAX_DYNAMIC_SHARED_BYTES = 8, OUT_OF_DEVICE_MEMORY = 2, NOT_INITIALIZED = 3 };
enum { COMPUTE_CAPABILITY_MAJOR = 75, PROGRAMMATIC = 1 /* as a port, and as a type of edge */ };
enum { EVENT_WITHOUT_TIMING = 2, MAPPED_TO_DEVICE = 2, RELAXED_CAPTURE = 2, PROGRAMMATIC_LAUNCH = 6 };

typedef struct {
  void *function;
  unsigned grid[3], block[3], shared_bytes;
  void **arguments, **extra, *library_kernel, *context; /* the last three stay null */
} KernelNode;

typedef struct { unsigned char from_port, to_port, type, reserved[5]; } Edge;

typedef struct { int name, padding, value, reserved[15]; } LaunchAttribute;
typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  LaunchAttribute *attributes;
  unsigned attribute_count;
} LaunchConfig;

/* The first is null before CUDA 12.3, and launches then do not overlap. */
#define NEWER_DRIVER_FUNCTIONS(F)                                                          \
  F(cuGraphAddDependencies_v2, void *, void *const *, void *const *, const Edge *, size_t) \
  F(cuLaunchKernelEx, const LaunchConfig *, void *, void **, void **)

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
  F(cuCtxGetDevice, int *)                                                                                \
  F(cuCtxSynchronize, void)                                                                               \
  F(cuThreadExchangeStreamCaptureMode, int *)                                                             \
  F(cuModuleLoadData, void **, const void *)                                                              \
  F(cuModuleGetFunction, void **, void *, const char *)                                                   \
  F(cuModuleUnload, void *)                                                                               \
  F(cuFuncSetAttribute, void *, int, int)                                                                 \
  F(cuMemAlloc_v2, DeviceAddress *, size_t)                                                               \
  F(cuMemFree_v2, DeviceAddress)                                                                          \
  F(cuMemHostAlloc, void **, size_t, unsigned)                                                            \
  F(cuMemHostGetDevicePointer_v2, DeviceAddress *, void *, unsigned)                                      \
  F(cuMemFreeHost, void *)                                                                                \
  F(cuMemcpyHtoDAsync_v2, DeviceAddress, const void *, size_t, void *)                                    \
  F(cuMemcpyDtoHAsync_v2, void *, DeviceAddress, size_t, void *)                                          \
  F(cuMemcpyDtoDAsync_v2, DeviceAddress, DeviceAddress, size_t, void *)                                   \
  F(cuMemsetD8Async, DeviceAddress, unsigned char, size_t, void *)                                        \
  F(cuStreamCreate, void **, unsigned)                                                                    \
  F(cuStreamGetCtx, void *, void **)                                                                      \
  F(cuStreamIsCapturing, void *, int *)                                                                   \
  F(cuStreamWaitEvent, void *, void *, unsigned)                                                          \
  F(cuStreamSynchronize, void *)                                                                          \
  F(cuStreamDestroy_v2, void *)                                                                           \
  F(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, \
    void **, void **)                                                                                     \
  F(cuGraphCreate, void **, unsigned)                                                                     \
  F(cuGraphAddKernelNode_v2, void **, void *, void *const *, size_t, const KernelNode *)                  \
  F(cuGraphAddEventRecordNode, void **, void *, void *const *, size_t, void *)                            \
  F(cuGraphInstantiateWithFlags, void **, void *, unsigned long long)                                     \
  F(cuGraphExecKernelNodeSetParams_v2, void *, void *, const KernelNode *)                                \
  F(cuGraphLaunch, void *, void *)                                                                        \
  F(cuGraphDestroy, void *)                                                                               \
  F(cuGraphExecDestroy, void *)                                                                           \
  F(cuEventCreate, void **, unsigned)                                                                     \
  F(cuEventRecord, void *, void *)                                                                        \
  F(cuEventQuery, void *)                                                                                 \
  F(cuEventSynchronize, void *)                                                                           \
  F(cuEventElapsedTime, float *, void *, void *)                                                          \
  F(cuEventDestroy_v2, void *)
