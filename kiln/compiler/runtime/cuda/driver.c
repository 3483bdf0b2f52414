#include "driver.h"

#include <stdlib.h>

#define UNUSABLE "the GPU cannot be used: " /* by these words, a compile knows to blame no kernel */

enum { HOPPER = 9 };

Driver driver;

static const char *cause_of(int result) {
  const char *cause = NULL;
  driver.cuGetErrorString(result, &cause);
  return cause ? cause : "unknown error";
}

Status *driver_status(int result, const char *function) {
  if (!result) return NULL;
  return fail(FAILED, "CUDA's %s failed: %s (%d). This artifact was built for %s.", function,
              cause_of(result), result, kiln_library.targets->name);
}

Status *driver_setup_status(int result, const char *function) {
  if (!result) return NULL;
  int version = 0;
  driver.cuDriverGetVersion(&version);
  return fail(FAILED,
              UNUSABLE "CUDA's %s failed: %s (%d). The driver is for CUDA %d.%d, and the kernels are for %s. "
                       "Check that the GPU is free, and that the driver is as new as the nvcc that built them.",
              function, cause_of(result), result, version / 1000, version % 1000 / 10, kiln_library.targets->name);
}

Status *driver_load(void) {
  void *library = os_open_library(os_cuda_driver);
  if (!library)
    return fail(FAILED, "this artifact runs on an NVIDIA GPU, but no driver (%s) was found. "
                        "Install the driver, or compile the model for a CPU target.", os_cuda_driver);
#define LOAD(name, ...)                           \
  if (!(driver.name = os_symbol(library, #name))) \
    return fail(FAILED, UNUSABLE "the NVIDIA driver is too old, as it has no " #name ". Upgrade it.");
  DRIVER_FUNCTIONS(LOAD)
#define LOAD_IF_THERE(name, ...) driver.name = os_symbol(library, #name);
  NEWER_DRIVER_FUNCTIONS(LOAD_IF_THERE)
  int result = driver.cuInit(0);
  if (result == NOT_INITIALIZED)
    return fail(FAILED, UNUSABLE "CUDA does not start (cuInit gave error 3). That happens in a fork of a process that "
                                 "has started CUDA, as importing TVM beside PyTorch does. Fork earlier, or spawn.");
  return driver_setup_status(result, "cuInit");
}

Status *driver_features(int device, unsigned *features) {
  int major;
  TRY(CUDA_SETUP(cuDeviceGetAttribute, &major, COMPUTE_CAPABILITY_MAJOR, device));
  *features = major == HOPPER ? WGMMA : 0;
  return NULL;
}

Status *driver_choose_device(int *device) {
  const char *setting = os_setting("KILN_CUDA_DEVICE");
  char *rest = "";
  long number = setting && *setting ? strtol(setting, &rest, 10) : 0;
  int count;
  TRY(CUDA_SETUP(cuDeviceGetCount, &count));
  if (*rest || number < 0 || number >= count)
    return fail(FAILED, UNUSABLE "KILN_CUDA_DEVICE must be a number below %d, the count of this host's GPUs.", count);
  return CUDA_SETUP(cuDeviceGet, device, number);
}
