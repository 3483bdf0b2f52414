/* Lends each running call a lane: device memory, pinned memory, and a stream unless the call brings its own.
 *
 * All of the library's partitions draw on one pool, so it holds as many lanes as calls have run at once.
 * A resident call returns while its kernels are still queued. Its lane's event then says when they are done. */
#include <stdlib.h>

#include "workspace.h"

enum { FIRST_REVIEW = 256 /* calls */, MOST_SLACK = 4 /* times what they needed */, NEGLIGIBLE_BYTES = 1 << 20 };

static Lock lock;
static Lane *idle;
static int users;

static void free_memory(Lane *lane) {
  if (lane->done) driver.cuEventSynchronize(lane->done);
  if (lane->memory) driver.cuMemFree_v2(lane->memory);
  lane->memory = lane->memory_size = 0;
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
    if (lane->faults) driver.cuMemFreeHost(lane->faults);
    if (lane->done) driver.cuEventDestroy_v2(lane->done);
    if (lane->stream && !lane->is_resident) driver.cuStreamDestroy_v2(lane->stream);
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

static bool is_like(const Lane *lane, const Lane *wanted) {
  return lane->context == wanted->context && lane->is_resident == wanted->is_resident;
}

/* Null if none will do. One that is still busy on another stream would hold this call up. */
static Lane *take_idle(const Lane *wanted) {
  os_lock(&lock);
  Lane **link = &idle;
  while (*link && !(is_like(*link, wanted) && (!wanted->is_resident || (*link)->stream == wanted->stream)))
    link = &(*link)->next_idle;
  if (!*link && wanted->is_resident)
    for (link = &idle; *link && !(is_like(*link, wanted) && !driver.cuEventQuery((*link)->done));) link = &(*link)->next_idle;
  Lane *lane = *link;
  if (lane) *link = lane->next_idle;
  os_unlock(&lock);
  return lane;
}

static Status *equip(Lane *lane) {
  if (!lane->is_resident) return CUDA(cuStreamCreate, &lane->stream, STREAM_NON_BLOCKING);
  TRY(CUDA(cuEventCreate, &lane->done, EVENT_WITHOUT_TIMING));
  TRY(CUDA(cuMemHostAlloc, (void **)&lane->faults, sizeof *lane->faults, MAPPED_TO_DEVICE));
  return CUDA(cuMemHostGetDevicePointer_v2, &lane->faults_on_device, lane->faults, 0);
}

static Status *take(Lane wanted, Lane **result) {
  if ((*result = take_idle(&wanted))) return NULL;
  Lane *lane = malloc(sizeof *lane);
  if (!lane) return out_of_memory();
  *lane = wanted;
  lane->review_period = FIRST_REVIEW;
  Status *status = equip(lane);
  if (status) return lane_free(lane), status;
  return *result = lane, NULL;
}

static void make_idle(Lane *lane) {
  os_lock(&lock);
  lane->next_idle = idle;
  idle = lane;
  os_unlock(&lock);
}

Status *lane_take(void *context, Lane **result) { return take((Lane){.context = context}, result); }

/* It waits on the device even for the same handle, which can name another stream in each thread. */
Status *lane_take_for_stream(void *context, void *stream, Lane **result) {
  TRY(take((Lane){.context = context, .is_resident = true, .stream = stream}, result));
  (*result)->stream = stream;
  Status *status = CUDA(cuStreamWaitEvent, stream, (*result)->done, 0);
  if (status) make_idle(*result);
  return status;
}

Status *lane_give_back(Lane *lane, Status *status) {
  if (!status && lane->is_resident) status = CUDA(cuEventRecord, lane->done, lane->stream);
  if (status) driver.cuStreamSynchronize(lane->stream); /* what was queued may still use the lane's memory */
  make_idle(lane);
  return status;
}

/* Frees what one large call has left behind. Allocating is slow, so each time it waits twice as long. */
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
  int64_t ample = lane->memory_size + lane->memory_size / 4; /* or else a decoder could allocate at every token */
  free_memory(lane);
  DeviceAddress memory;
  if (ample > size && !driver.cuMemAlloc_v2(&memory, ample)) size = ample;
  else TRY(CUDA(cuMemAlloc_v2, &memory, size));
  lane->memory = memory;
  lane->memory_size = size;
  return NULL;
}
