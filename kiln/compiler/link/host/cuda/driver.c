#include "driver.h"

#include <dlfcn.h>
#include <stdlib.h>

Driver driver;

Status *driver_status(int result, const char *function) {
  const char *cause = NULL;
  if (!result) return NULL;
  driver.cuGetErrorString(result, &cause);
  return fail(ORT_FAIL, "CUDA's %s failed: %s (%d). This artifact was built for " KILN_TARGET ".", function,
              cause ? cause : "unknown error", result);
}

Status *device_check(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library)
    return fail(ORT_FAIL, "this artifact runs on an NVIDIA GPU, but no driver (libcuda.so.1) was found. "
                          "Install the driver, or compile the model for a CPU target.");
#define LOAD(name, ...) \
  if (!(driver.name = dlsym(library, #name))) return fail(ORT_FAIL, "the NVIDIA driver is too old: it has no " #name ".");
  DRIVER_FUNCTIONS(LOAD)
  return CUDA(cuInit, 0);
}

Status *driver_choose_device(int *device) {
  const char *setting = getenv("KILN_CUDA_DEVICE");
  char *rest = "";
  long number = setting && *setting ? strtol(setting, &rest, 10) : 0;
  int count;
  TRY(CUDA(cuDeviceGetCount, &count));
  if (*rest || number < 0 || number >= count)
    return fail(ORT_FAIL, "KILN_CUDA_DEVICE must be a number below %d, the count of this host's GPUs.", count);
  return CUDA(cuDeviceGet, device, number);
}
