/* One node of Kiln's in one session: its attributes, and what its calls share. */
#pragma once
#include "device.h"
#include "shape_log.h"

typedef struct {
  const Plan *plan; /* in the first target; frames have the one that suits the device */
  bool is_resident; /* its tensors are in the device's own memory */
  char *label_text, **labels;
  char *stamp;       /* what its weights start with */
  int64_t timeout;   /* nanoseconds for a run of the model; 0 for no limit */
  bool reads_clock;  /* its last input is when the run began, as the guard saw it */
  ShapeLog *shape_log;
  FILE *profile;
  Lock lock;
  Device *device;
  Frame *idle;
} Node;

Status *node_open(const Plan *plan, bool is_resident, const Attributes *attributes, Node **result);
void node_close(Node *node);
Status *partition_compute(Node *node, Call *call);
Status *guard_compute(Node *node, Call *call);
