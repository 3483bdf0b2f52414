/* The memory of one frame on the CPU: its arena, and scratch for each thread. */
#include "workspace.h"

bool memory_reserve(Memory *memory, size_t size) {
  if (memory->data && size <= memory->size) return true;
  /* A decoder's sizes grow a little at every call. */
  if (memory->data && size < memory->size + memory->size / 4) size += size / 4;
  os_free(memory->data);
  memory->data = os_allocate(size + CACHE_LINE, CACHE_LINE);
  memory->size = memory->data ? size : 0;
  return memory->data;
}

Status *device_open(const Plan *plan, Device **result) { return NULL; }
void device_close(Device *device) {}

static Workspace *workspace_new(const Plan *plan) {
  Workspace *space = os_allocate(sizeof *space, CACHE_LINE);
  if (!space) return NULL;
  int processors = os_processor_count();
  *space = (Workspace){.team_size = processors < 1 ? 1 : processors > MOST_THREADS ? MOST_THREADS : processors};
  space->expected_threads = plan->threads < space->team_size ? plan->threads : space->team_size;
  return space;
}

Status *device_prepare(Frame *frame) {
  const Plan *plan = frame->plan;
  if (!frame->workspace && !(frame->workspace = workspace_new(plan))) return out_of_memory();
  Workspace *space = frame->workspace;
  int64_t scratch = CACHE_LINE;
  space->is_parallel = false;
  for (const Step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
    if (frame->sizes[step->scratch] > scratch) scratch = frame->sizes[step->scratch];
    space->is_parallel |= step_is_parallel(frame, step);
  }
  space->scratch_size = scratch;
  bool fits = memory_reserve(&space->arena, frame->arena_size) && memory_reserve(&space->thread_slots[0].scratch, scratch);
  return fits ? NULL : fail(FAILED, NOT_ENOUGH_MEMORY);
}

void device_release(Frame *frame) {
  if (!frame->workspace) return;
  for (int i = 0; i < MOST_THREADS; i++) os_free(frame->workspace->thread_slots[i].scratch.data);
  os_free(frame->workspace->arena.data);
  os_free(frame->workspace);
}
