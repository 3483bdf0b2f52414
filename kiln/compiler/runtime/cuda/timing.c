/* Runs a frame's steps with a CUDA event between each two, to time them.
 *
 * They run as a graph, or else the gaps between short kernels would measure how fast the host launches them. */
#include <stdlib.h>
#include <string.h>

#include "workspace.h"

enum { LAUNCHES_AT_A_TIME = MOST_GRAPH_NODES / 2, EVENT_COUNT = LAUNCHES_AT_A_TIME + 1 };

void drop_events(Workspace *space) {
  for (int i = 0; space->events && i < EVENT_COUNT; i++)
    if (space->events[i]) driver.cuEventDestroy_v2(space->events[i]);
  free(space->events);
}

static Status *run_between_events(Workspace *space, const Launch *launches, int count) {
  for (int i = 0; i <= count; i++)
    if (!space->events[i]) TRY(CUDA(cuEventCreate, &space->events[i], 0));
  Chain chain = {0};
  chain_add_event(&chain, space->events[0]);
  for (int i = 0; i < count; i++) chain_add_launch(&chain, &launches[i]), chain_add_event(&chain, space->events[i + 1]);
  chain_finish(&chain);
  Status *status = driver_status(chain.result, chain.function);
  if (!status) status = CUDA(cuGraphLaunch, chain.executable, space->stream);
  if (!status) status = CUDA(cuStreamSynchronize, space->stream);
  chain_free(&chain);
  return status;
}

Status *launch_timed(Frame *frame) {
  Workspace *space = frame->workspace;
  if (!space->events && !(space->events = calloc(EVENT_COUNT, sizeof(void *)))) return out_of_memory();
  memset(frame->step_times, 0, frame->plan->step_count * sizeof(int64_t));
  Launch launch = {frame}, launches[LAUNCHES_AT_A_TIME];
  for (;;) {
    int count = 0;
    while (count < LAUNCHES_AT_A_TIME && next_launch(&launch)) launches[count++] = launch;
    if (!count) return NULL;
    TRY(run_between_events(space, launches, count));
    for (int i = 0; i < count; i++) {
      float milliseconds;
      TRY(CUDA(cuEventElapsedTime, &milliseconds, space->events[i], space->events[i + 1]));
      frame->step_times[launches[i].step] += (int64_t)(1e6 * milliseconds);
    }
  }
}
