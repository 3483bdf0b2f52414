/* The CUDA driver is loaded at run time, so that an artifact links against nothing of NVIDIA's and can say
 * when the driver is missing. */
#pragma once
#include "core/device.h"
#include "driver_api.h"

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
typedef struct { DRIVER_FUNCTIONS(DECLARE) NEWER_DRIVER_FUNCTIONS(DECLARE) } Driver;
extern Driver driver;

Status *driver_status(int result, const char *function);
Status *driver_setup_status(int result, const char *function);
Status *driver_load(void);
Status *driver_choose_device(int *device);
Status *driver_features(int device, unsigned *features);

#define CUDA(function, ...) driver_status(driver.function(__VA_ARGS__), #function)
/* For calls whose failure is the fault of the driver or the GPU, whichever kernels the artifact has. */
#define CUDA_SETUP(function, ...) driver_setup_status(driver.function(__VA_ARGS__), #function)
