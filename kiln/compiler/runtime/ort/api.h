/* The part of ONNX Runtime's C interface that the host calls. Its table of functions only ever grows,
 * so a slot's number holds in every release from 1.17 on. */
#pragma once
#include "core/caller.h"

enum { ORT_API_VERSION = 17, ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2, ORT_INT64 = 7, ORT_OPTIONAL = 1 };
enum { ORT_ARENA_ALLOCATOR = 1, ORT_DEFAULT_MEMORY = 0, ORT_HOST_INPUT_MEMORY = -2 };
extern void *const *ort_api;
extern void *ort_cpu_memory; /* names the CPU's allocator to a session */

#define ORT_FUNCTION(slot, ...) ((Status * (*)(__VA_ARGS__)) ort_api[slot])
#define ORT_RELEASE(slot) ((void (*)(void *))ort_api[slot])

#define ort_create_status ORT_FUNCTION(0, int, const char *)
#define ort_create_domain ORT_FUNCTION(26, const char *, void **)
#define ort_add_op ORT_FUNCTION(27, void *, const void *)
#define ort_add_domain ORT_FUNCTION(28, void *, void *)
#define ort_tensor_data ORT_FUNCTION(51, void *, void **)
#define ort_rank ORT_FUNCTION(61, void *, size_t *)
#define ort_dimensions ORT_FUNCTION(62, void *, int64_t *, size_t)
#define ort_tensor_info ORT_FUNCTION(65, void *, void **)
#define ort_create_cpu_memory_info ORT_FUNCTION(69, int, int, void **)
#define ort_allocate ORT_FUNCTION(75, Allocator *, size_t, void **)
#define ort_free ORT_FUNCTION(76, Allocator *, void *)
#define ort_string_attribute ORT_FUNCTION(87, const void *, const char *, char *, size_t *)
#define ort_input ORT_FUNCTION(90, void *, size_t, void **)
#define ort_output ORT_FUNCTION(91, void *, size_t, const int64_t *, size_t, void **)
#define ort_release_status ORT_RELEASE(93)
#define ort_release_memory_info ORT_RELEASE(94)
#define ort_release_info ORT_RELEASE(99)
#define ort_release_domain ORT_RELEASE(101)
#define ort_release_allocator ORT_RELEASE(132)
#define ort_stream ORT_FUNCTION(193, void *, void **)
#define ort_allocator ORT_FUNCTION(253, void *, const void *, Allocator **)
#define ort_parallel_for ORT_FUNCTION(274, void *, void (*)(void *, size_t), size_t, size_t, void *)
