/* Lends each running call a lane: a stream, device memory and pinned memory.
 *
 * All of the library's partitions draw on one pool, so it holds as many lanes as calls have run at once. */
#include <stdlib.h>

#include "workspace.h"

enum { FIRST_REVIEW = 256 /* calls */, MOST_SLACK = 4 /* times what they needed */, NEGLIGIBLE_BYTES = 1 << 20 };

static Lock lock;
static Lane *idle;
static int users;

static void free_memory(Lane *lane) {
  if (lane->memory) driver.cuMemFree_v2(lane->memory);
  lane->memory = lane->memory_size = 0;
  lane->generation++;
}

void free_staging(Lane *lane) {
  if (lane->staging) driver.cuMemFreeHost(lane->staging);
  lane->staging = NULL;
  lane->staging_size = 0;
}

static void lane_free(Lane *lane) {
  void *context;
  if (!driver.cuCtxPushCurrent_v2(lane->context)) {
    free_memory(lane);
    free_staging(lane);
    driver.cuStreamDestroy_v2(lane->stream);
    driver.cuCtxPopCurrent_v2(&context);
  }
  free(lane);
}

void lanes_retain(void) {
  os_lock(&lock);
  users++;
  os_unlock(&lock);
}

void lanes_release(void) {
  os_lock(&lock);
  if (!--users)
    for (Lane *lane; (lane = idle); lane_free(lane)) idle = lane->next_idle;
  os_unlock(&lock);
}

Status *lane_take(void *context, Lane **result) {
  os_lock(&lock);
  Lane **link = &idle;
  while (*link && (*link)->context != context) link = &(*link)->next_idle;
  Lane *lane = *link;
  if (lane) *link = lane->next_idle;
  os_unlock(&lock);
  if (!lane) {
    if (!(lane = malloc(sizeof *lane))) return out_of_memory();
    *lane = (Lane){.context = context, .review_period = FIRST_REVIEW};
    Status *status = CUDA(cuStreamCreate, &lane->stream, STREAM_NON_BLOCKING);
    if (status) return free(lane), status;
  }
  *result = lane;
  return NULL;
}

void lane_give_back(Lane *lane) {
  os_lock(&lock);
  lane->next_idle = idle;
  idle = lane;
  os_unlock(&lock);
}

/* Frees what one large call has left behind. That costs the graphs, so each time it waits twice as long. */
static void review(Lane *lane) {
  if (lane->memory_size > NEGLIGIBLE_BYTES && lane->memory_size / MOST_SLACK > lane->recent_peak) {
    free_memory(lane);
    free_staging(lane);
    lane->review_period *= 2;
  }
  lane->recent_calls = lane->recent_peak = 0;
}

Status *lane_reserve(Lane *lane, int64_t size) {
  if (size > lane->recent_peak) lane->recent_peak = size;
  if (++lane->recent_calls == lane->review_period) review(lane);
  if (size <= lane->memory_size) return NULL;
  free_memory(lane);
  DeviceAddress memory;
  TRY(CUDA(cuMemAlloc_v2, &memory, size));
  lane->memory = memory;
  lane->memory_size = size;
  return NULL;
}
