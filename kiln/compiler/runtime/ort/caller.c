/* Gives the executor ONNX Runtime's statuses, attributes, tensors, threads and memory. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

Status *fail(Failure kind, const char *format, ...) {
  static const int codes[] = {[FAILED] = ORT_FAIL, [BAD_INPUT] = ORT_INVALID_ARGUMENT};
  char message[2048] = "Kiln: ";
  va_list values;
  va_start(values, format);
  vsnprintf(message + strlen(message), sizeof message - strlen(message), format, values);
  va_end(values);
  return ort_create_status(codes[kind], message);
}

Status *read_attribute(const Attributes *attributes, const char *name, char **text) {
  size_t size = 0;
  TRY(ort_string_attribute(attributes, name, NULL, &size));
  if (!(*text = malloc(size))) return out_of_memory();
  return ort_string_attribute(attributes, name, *text, &size);
}

Status *call_input(Call *call, int input, int rank, int *given_rank, int64_t *shape, void **data) {
  void *value, *info;
  size_t found = 0;
  TRY(ort_input(call, input, &value));
  if (!value) return *given_rank = -1, NULL;
  TRY(ort_tensor_info(value, &info));
  Status *status = ort_rank(info, &found);
  if (!status && found == rank && rank) status = ort_dimensions(info, shape, rank);
  ort_release_info(info);
  *given_rank = found;
  return status || found != rank ? status : ort_tensor_data(value, data);
}

Status *call_input_data(Call *call, int input, void **data) {
  void *value;
  TRY(ort_input(call, input, &value));
  return ort_tensor_data(value, data);
}

Status *call_output(Call *call, int output, int rank, const int64_t *shape, void **data) {
  void *value;
  TRY(ort_output(call, output, shape, rank, &value));
  return ort_tensor_data(value, data);
}

Status *call_stream(Call *call, void **stream) { return ort_stream(call, stream); }

Status *call_in_parallel(Call *call, void (*body)(void *, size_t), size_t count, void *data) {
  return ort_parallel_for(call, body, count, 0, data);
}

Status *call_allocator(Call *call, Allocator **allocator) { return ort_allocator(call, ort_cpu_memory, allocator); }
void allocator_release(Allocator *allocator) { ort_release_allocator(allocator); }

/* Through the table, which turns an arena's exceptions into statuses. The allocator's own functions let them fly. */
void *allocator_take(Allocator *allocator, size_t size) {
  void *block;
  Status *status = ort_allocate(allocator, size, &block);
  if (status) return ort_release_status(status), NULL;
  return block;
}

void allocator_give_back(Allocator *allocator, void *block) {
  Status *status = ort_free(allocator, block);
  if (status) ort_release_status(status);
}
