/* What the executor needs from a device. A library has either cpu/ or cuda/, which implement this. */
#pragma once
#include "frame.h"

/* The library's best target for a device with these features, or the one that is wanted. Null if none. */
const Target *best_target(unsigned features, const char *wanted);
const Plan *plan_in(const Target *target, const Plan *in_first_target);

extern const bool device_has_own_memory;
Status *device_check(void);
/* For a plan of the first target. A resident node's tensors are in the device's own memory. */
Status *device_open(const Plan *plan, bool is_resident, Device **result);
/* The plan that suits the device. Only a call shows which device a resident node is on. */
Status *device_plan(Device *device, Call *call, const Plan **plan);
void device_close(Device *device);
int device_threads(const Frame *frame); /* of the caller's, that the next call can count on; 0 if it uses none */
int device_threads_in_step(const Frame *frame, const Step *step);
Status *device_prepare(Frame *frame); /* after a change of shape or threads */
Status *device_run(Frame *frame, Call *call, int32_t *faults);
void device_release(Frame *frame);
