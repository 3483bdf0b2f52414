/* Runs a model in ONNX Runtime's Windows build, for output/windows_runner.py:
 *     run_model ONNXRUNTIME MODEL LIBRARY THREADS CALLS ANSWERS
 * Both files are made of 64-bit numbers, and of texts that follow their length.
 *   tensor:  element type, rank, sizes, and one text of raw values, or a text for each string
 *   CALLS:   their count, and for each: the inputs' count, names and tensors, and the outputs' count and names
 *   ANSWERS: ONNX Runtime's version, as soon as it has started, and then each output's tensor
 * Like many programs, it exits without closing its session. */
#define WIN32_LEAN_AND_MEAN
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <windows.h>

/* Slots of the table of functions, as in ort/api.h. */
enum {
  ERROR_MESSAGE = 2, CREATE_ENV = 3, DISABLE_TELEMETRY = 6, CREATE_SESSION = 7, RUN = 9, CREATE_OPTIONS = 10,
  SET_THREADS = 24, CREATE_TENSOR = 48, TENSOR_DATA = 51, FILL_STRINGS = 52, STRINGS_LENGTH = 53, STRINGS = 54,
  ELEMENT_TYPE = 60, RANK = 61, DIMENSIONS = 62, TENSOR_INFO = 65, DEFAULT_ALLOCATOR = 78, RELEASE_VALUE = 96,
  REGISTER_LIBRARY = 228
};
enum { API_VERSION = 17, LOG_ERRORS = 3, STRING = 8 };
/* By ONNX's number, for the types that numpy has. */
static const int ELEMENT_BYTES[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8};

typedef struct { void *const *(*get_api)(uint32_t version); const char *(*version)(void); } ApiBase;
static void *const *api;
static FILE *calls, *answers;

static void require(int holds, const char *otherwise) {
  if (!holds) fprintf(stderr, "%s\n", otherwise), exit(1);
}

static void check(void *status) {
  if (status) require(0, ((const char *(*)(void *))api[ERROR_MESSAGE])(status));
}

/* Every argument is a whole word, which Win64 passes alike with and without a prototype. */
#define ORT(slot, ...) check(((void *(*)())api[slot])(__VA_ARGS__))

static void *room(size_t count, size_t size) {
  void *memory = calloc(count + 1, size);
  require(memory != NULL, "out of memory");
  return memory;
}

static void read_bytes(void *into, size_t size) { require(fread(into, 1, size, calls) == size, "the calls end early"); }

static int64_t read_number(void) {
  int64_t number;
  return read_bytes(&number, sizeof number), number;
}

static char *read_text(void) {
  size_t length = read_number();
  char *text = room(length, 1);
  return read_bytes(text, length), text;
}

static void write_number(int64_t number) { fwrite(&number, sizeof number, 1, answers); }
static void write_text(const void *text, size_t length) { write_number(length), fwrite(text, 1, length, answers); }

static void *read_tensor(void) {
  int type = read_number();
  size_t rank = read_number(), count = 1;
  int64_t *shape = room(rank, sizeof *shape);
  for (size_t i = 0; i < rank; i++) count *= shape[i] = read_number();
  void *allocator, *tensor, *data;
  ORT(DEFAULT_ALLOCATOR, &allocator);
  ORT(CREATE_TENSOR, allocator, shape, rank, type, &tensor);
  if (type == STRING) {
    char **strings = room(count, sizeof *strings);
    for (size_t i = 0; i < count; i++) strings[i] = read_text();
    ORT(FILL_STRINGS, tensor, strings, count);
  } else {
    ORT(TENSOR_DATA, tensor, &data);
    read_bytes(data, read_number());
  }
  return tensor;
}

static void write_strings(void *tensor, size_t count) {
  size_t length, *starts = room(count, sizeof *starts);
  ORT(STRINGS_LENGTH, tensor, &length);
  char *all = room(length, 1);
  ORT(STRINGS, tensor, all, length, starts, count);
  starts[count] = length;
  for (size_t i = 0; i < count; i++) write_text(all + starts[i], starts[i + 1] - starts[i]);
}

static void write_tensor(void *tensor) {
  void *info, *data;
  int type;
  size_t rank, count = 1;
  ORT(TENSOR_INFO, tensor, &info);
  ORT(ELEMENT_TYPE, info, &type);
  require(type < sizeof ELEMENT_BYTES / sizeof *ELEMENT_BYTES, "an output has a type that numpy lacks");
  ORT(RANK, info, &rank);
  int64_t *shape = room(rank, sizeof *shape);
  ORT(DIMENSIONS, info, shape, rank);
  write_number(type), write_number(rank);
  for (size_t i = 0; i < rank; i++) write_number(shape[i]), count *= shape[i];
  if (type == STRING) return write_strings(tensor, count);
  ORT(TENSOR_DATA, tensor, &data);
  write_text(data, count * ELEMENT_BYTES[type]);
}

static void answer_call(void *session) {
  size_t input_count = read_number();
  void **input_names = room(input_count, sizeof(void *)), **inputs = room(input_count, sizeof(void *));
  for (size_t i = 0; i < input_count; i++) input_names[i] = read_text(), inputs[i] = read_tensor();
  size_t output_count = read_number();
  void **output_names = room(output_count, sizeof(void *)), **outputs = room(output_count, sizeof(void *));
  for (size_t i = 0; i < output_count; i++) output_names[i] = read_text();
  ORT(RUN, session, NULL, input_names, inputs, input_count, output_names, output_count, outputs);
  for (size_t i = 0; i < output_count; i++) write_tensor(outputs[i]), ((void (*)(void *))api[RELEASE_VALUE])(outputs[i]);
}

/* Or else a crash would wait for a debugger. */
static LONG WINAPI end_at_once(EXCEPTION_POINTERS *crash) {
  fprintf(stderr, "it crashed with exception 0x%lx\n", crash->ExceptionRecord->ExceptionCode), fflush(stderr);
  return TerminateProcess(GetCurrentProcess(), 1);
}

int wmain(int count, wchar_t **arguments) {
  SetUnhandledExceptionFilter(end_at_once);
  require(count == 7, "usage: run_model ONNXRUNTIME MODEL LIBRARY THREADS CALLS ANSWERS");
  require((calls = _wfopen(arguments[5], L"rb")) && (answers = _wfopen(arguments[6], L"wb")), "a file cannot be opened");
  HMODULE onnxruntime = LoadLibraryExW(arguments[1], NULL, LOAD_WITH_ALTERED_SEARCH_PATH);
  FARPROC get_base = onnxruntime ? GetProcAddress(onnxruntime, "OrtGetApiBase") : NULL;
  require(get_base != NULL, "onnxruntime.dll cannot be loaded");
  const ApiBase *base = (const ApiBase *)get_base();
  require((api = base->get_api(API_VERSION)) != NULL, "onnxruntime.dll is older than 1.17");
  void *environment, *options, *session;
  ORT(CREATE_ENV, LOG_ERRORS, "kiln", &environment);
  ORT(DISABLE_TELEMETRY, environment);
  write_text(base->version(), strlen(base->version())), fflush(answers);

  ORT(CREATE_OPTIONS, &options);
  ORT(SET_THREADS, options, _wtoi(arguments[4]));
  ORT(REGISTER_LIBRARY, options, arguments[3]);
  ORT(CREATE_SESSION, environment, arguments[2], options, &session);
  for (int64_t left = read_number(); left; left--) answer_call(session);
  require(!ferror(answers) && !fclose(answers), "the answers cannot be written");
  return 0;
}
