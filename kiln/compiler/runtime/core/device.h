/* What the executor needs from a device. A library has either cpu/ or cuda/, which implement this. */
#pragma once
#include "frame.h"

/* The library's best target for a device with these features, or the one that the setting names. Null if none. */
const Target *best_target(unsigned features, const char *setting);

Status *device_check(void);
const Target *device_target(void); /* once the check has passed */
Status *device_open(const Plan *plan, Device **result);
void device_close(Device *device);
Status *device_prepare(Frame *frame); /* after a change of shape */
Status *device_run(Frame *frame, Call *call, int32_t *faults);
void device_release(Frame *frame);
