/* Answers OrtGetApiBase with a copy of ONNX Runtime's table of functions, in which ours create the sessions. */
#include "autoload.h"

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { OLDEST_VERSION = 17, MOST_RUNTIMES = 4 };
/* A table does not say how long it is, and later releases add to it. Release 1.24 has 415 slots. */
enum { MOST_SLOTS = 8192 };

typedef struct { void *const *(*get_api)(uint32_t version); const char *(*get_version)(void); } ApiBase;
typedef struct {
  const ApiBase *real;
  void *const *real_api;
  ApiBase base;
  void *api[MOST_SLOTS];
} Runtime;

static Runtime runtimes[MOST_RUNTIMES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* ONNX Runtime answers every version that it has with one table. */
static void *const *get_api(Runtime *runtime, uint32_t version) {
  void *const *real = runtime->real->get_api(version);
  return real == runtime->real_api ? runtime->api : real;
}

/* These calls do not say which runtime they are for, so each has its own. */
#define ENTRIES_OF(n)                                                                                                    \
  static void *const *get_api_##n(uint32_t version) { return get_api(&runtimes[n], version); }                           \
  static Status *path_packed_##n(void *env, char *path, void *options, void *packed, void **session) {                   \
    return open_session(runtimes[n].real_api, env, (Model){path}, options, packed, session);                             \
  }                                                                                                                      \
  static Status *bytes_packed_##n(void *env, void *bytes, size_t size, void *options, void *packed, void **session) {    \
    return open_session(runtimes[n].real_api, env, (Model){NULL, bytes, size}, options, packed, session);                \
  }                                                                                                                      \
  static Status *path_##n(void *env, char *path, void *options, void **session) {                                        \
    return path_packed_##n(env, path, options, NULL, session);                                                           \
  }                                                                                                                      \
  static Status *bytes_##n(void *env, void *bytes, size_t size, void *options, void **session) {                         \
    return bytes_packed_##n(env, bytes, size, options, NULL, session);                                                   \
  }
ENTRIES_OF(0) ENTRIES_OF(1) ENTRIES_OF(2) ENTRIES_OF(3)

#define LISTED(n) {get_api_##n, path_##n, bytes_##n, path_packed_##n, bytes_packed_##n}
static const struct { void *get_api, *path, *bytes, *path_packed, *bytes_packed; } entries[MOST_RUNTIMES] = {
    LISTED(0), LISTED(1), LISTED(2), LISTED(3)};

static const ApiBase *wrapped(const ApiBase *real, void *const *api, size_t bytes) {
  for (int n = 0; n < MOST_RUNTIMES; n++) {
    Runtime *runtime = &runtimes[n];
    if (!runtime->real) {
      runtime->real = real, runtime->real_api = api;
      runtime->base = (ApiBase){entries[n].get_api, real->get_version};
      memcpy(runtime->api, api, bytes < sizeof runtime->api ? bytes : sizeof runtime->api);
      runtime->api[CREATE] = entries[n].path;
      runtime->api[CREATE_FROM_BYTES] = entries[n].bytes;
      runtime->api[CREATE_PREPACKED] = entries[n].path_packed;
      runtime->api[CREATE_PREPACKED_FROM_BYTES] = entries[n].bytes_packed;
    }
    if (runtime->real == real) return &runtime->base;
  }
  return real;
}

/* Asking for a version that it lacks would make it print an error. */
static bool runs_artifacts(const ApiBase *real) {
  int major, minor;
  return sscanf(real->get_version(), "%d.%d", &major, &minor) == 2 && (major > 1 || minor >= OLDEST_VERSION);
}

/* It has no symbol version, and so serves for that of every release. */
EXPORTED const ApiBase *OrtGetApiBase(void) {
  /* Some programs ask before every call, and the search takes the loader's lock. */
  static _Thread_local struct { const void *caller; const ApiBase *base; } last;
  const void *caller = __builtin_return_address(0);
  if (last.base && last.caller == caller) return last.base;
  const ApiBase *(*entry)(void) = runtime_entry(caller), *base = entry ? entry() : NULL;
  void *const *api = base && runs_artifacts(base) ? base->get_api(OLDEST_VERSION) : NULL;
  size_t bytes = api ? mapped_bytes_from(api) : 0;
  if (bytes) {
    pthread_mutex_lock(&lock);
    base = wrapped(base, api, bytes);
    pthread_mutex_unlock(&lock);
  }
  return last.caller = caller, last.base = base;
}
