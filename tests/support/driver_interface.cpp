// Compiles only if the host's declarations agree with NVIDIA's header. The test adds the attributes of kiln/target/gpu.py.
#include <cuda.h>

#include <type_traits>

#include "cuda/driver_api.h"

// How a value is passed: handles and enumerations may differ in name, but not in kind or size.
template <class Ours, class Theirs> constexpr bool alike() {
  using A = std::remove_cv_t<Ours>;
  using B = std::remove_cv_t<Theirs>;
  if constexpr (std::is_pointer_v<A> != std::is_pointer_v<B>) return false;
  else if constexpr (std::is_pointer_v<A>) return alike<std::remove_pointer_t<A>, std::remove_pointer_t<B>>();
  else if constexpr (std::is_void_v<A>) return std::is_void_v<B> || std::is_class_v<B>;
  else return sizeof(A) == sizeof(B) && std::is_floating_point_v<A> == std::is_floating_point_v<B>;
}
template <class... Ours, class... Theirs> constexpr bool agree(int (*)(Ours...), CUresult (*)(Theirs...)) {
  return (alike<Ours, Theirs>() && ...);
}
#define CHECK(name, ...) static_assert(agree((int (*)(__VA_ARGS__)) nullptr, (decltype(&name)) nullptr), #name);
DRIVER_FUNCTIONS(CHECK)
NEWER_DRIVER_FUNCTIONS(CHECK)

#define SAME_PLACE(ours, theirs) static_assert(offsetof(KernelNode, ours) == offsetof(CUDA_KERNEL_NODE_PARAMS_v2, theirs));
SAME_PLACE(function, func)
SAME_PLACE(grid, gridDimX)
SAME_PLACE(block, blockDimX)
SAME_PLACE(shared_bytes, sharedMemBytes)
SAME_PLACE(arguments, kernelParams)
SAME_PLACE(extra, extra)
SAME_PLACE(library_kernel, kern)
SAME_PLACE(context, ctx)
static_assert(sizeof(KernelNode) == sizeof(CUDA_KERNEL_NODE_PARAMS_v2));

static_assert(sizeof(Edge) == sizeof(CUgraphEdgeData) && offsetof(Edge, type) == offsetof(CUgraphEdgeData, type));
static_assert(offsetof(Edge, from_port) == offsetof(CUgraphEdgeData, from_port));
static_assert(+PROGRAMMATIC == CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC && +PROGRAMMATIC == +CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC);
static_assert(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute) && offsetof(LaunchAttribute, value) == offsetof(CUlaunchAttribute, value));
static_assert(offsetof(LaunchConfig, stream) == offsetof(CUlaunchConfig, hStream));
static_assert(offsetof(LaunchConfig, attribute_count) == offsetof(CUlaunchConfig, numAttrs));
static_assert(+PROGRAMMATIC_LAUNCH == +CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
static_assert(+EVENT_WITHOUT_TIMING == +CU_EVENT_DISABLE_TIMING && MAPPED_TO_DEVICE == CU_MEMHOSTALLOC_DEVICEMAP);
static_assert(+RELAXED_CAPTURE == +CU_STREAM_CAPTURE_MODE_RELAXED && CU_STREAM_CAPTURE_STATUS_NONE == 0);
static_assert(+COMPUTE_CAPABILITY_MAJOR == +CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(+STREAM_NON_BLOCKING == +CU_STREAM_NON_BLOCKING);
static_assert(+MAX_DYNAMIC_SHARED_BYTES == +CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(+OUT_OF_DEVICE_MEMORY == +CUDA_ERROR_OUT_OF_MEMORY);
static_assert(+NOT_INITIALIZED == +CUDA_ERROR_NOT_INITIALIZED);
