/* Runs a library's first partition on raw files, standing in for ONNX Runtime where there is none:
 *     run_partition LIBRARY FILE:SIZE,SIZE... ...
 * Output N, which goes to the file outputN, takes 4 bytes an element if float32, and else at most 8. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { size_t rank, bytes; int64_t shape[8]; void *data; } Tensor;
static Tensor inputs[16], outputs[16];
static void *api[275], **op;

static void *status(int code, const char *message) { return strdup(message); }
static void *nothing(void) { return NULL; }
static void *add_op(void *domain, void **added) { return op = op ? op : added, NULL; }
static void *attribute(void *info, const char *name, char *text, size_t *size) { return text ? *text = 0 : (*size = 1), NULL; }
static void *data(Tensor *tensor, void **result) { return *result = tensor->data, NULL; }
static void *allocate(void *allocator, size_t size, void **result) { return *result = malloc(size), NULL; }
static void *info(Tensor *tensor, Tensor **result) { return *result = tensor, NULL; }
static void *rank(Tensor *tensor, size_t *result) { return *result = tensor->rank, NULL; }
static void *shape(Tensor *tensor, int64_t *result, size_t count) { return memcpy(result, tensor->shape, 8 * count), NULL; }
static void *input(void *context, size_t i, Tensor **result) { return *result = &inputs[i], NULL; }

static void *output(void *context, size_t i, const int64_t *sizes, size_t count, Tensor **result) {
  outputs[i].bytes = ((int (*)(void *, size_t))op[6])(op, i) == 1 ? 4 : 8;
  while (count--) outputs[i].bytes *= sizes[count];
  outputs[i].data = malloc(outputs[i].bytes);
  return *result = &outputs[i], NULL;
}

static void *parallel_for(void *context, void *(*body)(void *), size_t total, size_t batch, void *frame) {
  pthread_t second;
  pthread_create(&second, NULL, body, frame);
  body(frame);
  return pthread_join(second, NULL), NULL;
}

static void *get_api(uint32_t version) { return api; }

static void check(char *failure) {
  if (failure) fprintf(stderr, "%s\n", failure), exit(1);
}

int main(int count, char **arguments) {
  api[0] = status, api[27] = add_op, api[51] = data, api[61] = rank, api[62] = shape, api[65] = info;
  api[87] = attribute, api[90] = input, api[91] = output, api[274] = parallel_for;
  api[75] = allocate;
  api[26] = api[28] = api[69] = api[76] = api[94] = api[99] = api[101] = api[132] = api[253] = nothing;
  for (int i = 2; i < count; i++) {
    Tensor *tensor = &inputs[i - 2];
    FILE *file = fopen(strtok(arguments[i], ":"), "rb");
    for (char *size; (size = strtok(NULL, ","));) tensor->shape[tensor->rank++] = atoll(size);
    fseek(file, 0, SEEK_END), tensor->bytes = ftell(file), rewind(file);
    fread(tensor->data = malloc(tensor->bytes), 1, tensor->bytes, file);
  }
  void *library = dlopen(arguments[1], RTLD_NOW), *base = get_api, *node;
  check(library ? NULL : dlerror());
  check(((void *(*)(void *, void *))dlsym(library, "RegisterCustomOps"))(NULL, &base));
  check(((void *(*)(void *, void *, void *, void **))op[17])(op, api, NULL, &node));
  check(((void *(*)(void *, void *))op[18])(node, NULL));
  for (int i = 0; outputs[i].data; i++) {
    char name[32];
    snprintf(name, sizeof name, "output%d", i);
    fwrite(outputs[i].data, 1, outputs[i].bytes, fopen(name, "wb"));
  }
}
