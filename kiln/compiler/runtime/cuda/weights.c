/* Keeps one copy of each initializer on each GPU, for all the partitions and sessions that use it.
 *
 * The caller keeps its own on the host, under any provider. The stamp at its start tells one from another. */
#include <stdlib.h>
#include <string.h>

#include "workspace.h"

typedef struct Uploaded {
  struct Uploaded *next;
  void *context;
  int64_t size;
  char stamp[CACHE_LINE];
  DeviceAddress address;
  int users;
} Uploaded;

static Lock lock;
static Uploaded *all;

/* It waits, because other streams read them too, and a kernel may do so before the work ahead of it has ended. */
static Status *upload(const void *weights, size_t size, void *stream, DeviceAddress *address) {
  TRY(CUDA(cuMemAlloc_v2, address, size));
  Status *status = CUDA(cuMemcpyHtoDAsync_v2, *address, weights, size, stream);
  if (!status) status = CUDA(cuStreamSynchronize, stream);
  if (status) driver.cuMemFree_v2(*address);
  return status;
}

static bool holds(const Uploaded *entry, const Frame *frame) {
  int last = frame->plan->input_count - 1;
  return entry->context == frame->device->context && entry->size == input_bytes(frame, last) &&
         !memcmp(entry->stamp, frame->inputs[last], CACHE_LINE);
}

static Status *find_or_upload(const Frame *frame) {
  Device *device = frame->device;
  int last = frame->plan->input_count - 1;
  Uploaded *found = all;
  while (found && !holds(found, frame)) found = found->next;
  if (!found) {
    if (!(found = malloc(sizeof *found))) return out_of_memory();
    *found = (Uploaded){all, device->context, input_bytes(frame, last)};
    memcpy(found->stamp, frame->inputs[last], CACHE_LINE);
    Status *status = upload(frame->inputs[last], found->size, frame->workspace->stream, &found->address);
    if (status) return free(found), status;
    all = found;
  }
  found->users++;
  device->weights = found->address;
  return NULL;
}

Status *weights_retain(const Frame *frame) {
  Status *status = NULL;
  os_lock(&frame->device->lock);
  if (!frame->device->weights) {
    os_lock(&lock);
    status = find_or_upload(frame);
    os_unlock(&lock);
  }
  os_unlock(&frame->device->lock);
  return status;
}

void weights_release(DeviceAddress weights) {
  os_lock(&lock);
  Uploaded **link = &all;
  while ((*link)->address != weights) link = &(*link)->next;
  Uploaded *found = *link;
  if (!--found->users) {
    driver.cuMemFree_v2(weights);
    *link = found->next;
    free(found);
  }
  os_unlock(&lock);
}
