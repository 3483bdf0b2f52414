/* Opens a session with the library that its model needs. The program's own options stay as they are. */
#include "autoload.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { NEW_STATUS = 0, STATUS_CODE = 1, STATUS_MESSAGE = 2, NEW_OPTIONS = 10, CLONE_OPTIONS = 12 }; /* slots */
enum { RELEASE_STATUS = 93, RELEASE_OPTIONS = 100, REGISTER_LIBRARY = 228 };
enum { ORT_FAIL = 1, MEMFD_CLOSES_ON_EXEC = 1 };

#define CALL(slot, result, ...) ((result(*)(__VA_ARGS__))api[slot])
typedef const void *Handle;

static Status *create(void *const *api, Handle env, Model model, Handle options, void *packed, void **session) {
  if (model.path && packed)
    return CALL(CREATE_PREPACKED, Status *, Handle, Handle, Handle, void *, void **)(env, model.path, options, packed, session);
  if (model.path) return CALL(CREATE, Status *, Handle, Handle, Handle, void **)(env, model.path, options, session);
  if (packed)
    return CALL(CREATE_PREPACKED_FROM_BYTES, Status *, Handle, Handle, size_t, Handle, void *, void **)(
        env, model.bytes, model.size, options, packed, session);
  return CALL(CREATE_FROM_BYTES, Status *, Handle, Handle, size_t, Handle, void **)(env, model.bytes, model.size, options, session);
}

static Status *failure(void *const *api, int code, const char *first, const char *second) {
  char message[4096];
  snprintf(message, sizeof message, "kiln_autoload.so: %s %s", first, second);
  return CALL(NEW_STATUS, Status *, int, const char *)(code, message);
}

static bool is_loaded(const char *path) {
  void *handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (handle) dlclose(handle);
  dlerror();
  return handle;
}

/* The loader answers a name or an inode that it knows with the code that it loaded then. So this loads a copy, from
 * memory, under a name that no library has. */
static Status *register_anew(void *const *api, void *options, const Needs *needs) {
  char path[32];
  int copy = syscall(SYS_memfd_create, "kernels.so", MEMFD_CLOSES_ON_EXEC);
  bool is_written = copy >= 0 && write(copy, needs->code, needs->code_size) == needs->code_size;
  while (is_written && copy >= 0 && sprintf(path, "/proc/self/fd/%d", copy) && is_loaded(path)) {
    int next = fcntl(copy, F_DUPFD_CLOEXEC, copy + 1);
    close(copy);
    copy = next;
  }
  Status *status = is_written && copy >= 0 ? CALL(REGISTER_LIBRARY, Status *, void *, const char *)(options, path)
                                           : failure(api, ORT_FAIL, "the library cannot be copied:", strerror(errno));
  if (copy >= 0) close(copy);
  return status;
}

static Status *create_with_library(void *const *api, Handle env, Model model, Handle options, void *packed,
                                   const Needs *needs, void **session) {
  void *own;
  Status *status = options ? CALL(CLONE_OPTIONS, Status *, Handle, void **)(options, &own)
                           : CALL(NEW_OPTIONS, Status *, void **)(&own);
  if (status) return status;
  if (!(status = register_anew(api, own, needs))) status = create(api, env, model, own, packed, session);
  CALL(RELEASE_OPTIONS, void, void *)(own); /* The session keeps the library for as long as it needs it. */
  return status;
}

static Status *explained(void *const *api, Status *status, Model model) {
  const char *advice = model.path ? "no kernels.so beside the model belongs to it."
                                  : "the model was read into memory, and its kernels.so was not found. Name its "
                                    "artifact's folder in KILN_ARTIFACT_PATH.";
  int code = CALL(STATUS_CODE, int, Status *)(status);
  Status *longer = failure(api, code, advice, CALL(STATUS_MESSAGE, const char *, Status *)(status));
  CALL(RELEASE_STATUS, void, Status *)(status);
  return longer;
}

Status *open_session(void *const *api, Handle env, Model model, Handle options, void *packed, void **session) {
  Needs needs = {0};
  find_needs(model, &needs);
  if (*needs.file) model = (Model){needs.file};
  if (!needs.code) {
    Status *status = create(api, env, model, options, packed, session);
    return status && *needs.domain ? explained(api, status, model) : status;
  }
  Status *status = create_with_library(api, env, model, options, packed, &needs, session);
  free(needs.code);
  if (!status) return NULL;
  /* ONNX Runtime refuses a domain twice, and has no call that tells whether the program has registered it. */
  Status *plain = create(api, env, model, options, packed, session);
  CALL(RELEASE_STATUS, void, Status *)(plain ? plain : status);
  return plain ? status : NULL;
}
