/* The working memory of a call on the CPU: its arena, scratch for each thread, and copies of overwritten inputs.
 *
 * It is borrowed from the caller's allocator for the length of the call. So partitions share it with one another and
 * with the caller's own tensors, and the caller's limits on memory hold for it. */
#include "workspace.h"

#include <string.h>

enum { LARGEST_ON_STACK = 32 << 10 }; /* the allocator's time would show in a call that needs so little */

void device_release(Frame *frame) { os_free(frame->workspace); }

static Workspace *workspace_new(const Device *device) {
  Workspace *space = os_allocate(sizeof *space + device->team_size * sizeof(ThreadSlot), CACHE_LINE);
  if (space) *space = (Workspace){.most_threads = 1};
  return space;
}

Status *device_prepare(Frame *frame) {
  const Plan *plan = frame->plan;
  if (!frame->workspace && !(frame->workspace = workspace_new(frame->device))) return out_of_memory();
  Workspace *space = frame->workspace;
  int64_t scratch = CACHE_LINE;
  space->is_parallel = false;
  for (const Step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
    if (frame->sizes[step->scratch] > scratch) scratch = frame->sizes[step->scratch];
    space->is_parallel |= frame->device->team_size > 1 && step_is_parallel(frame, step);
  }
  space->scratch_size = CACHE_LINE; /* a spare line, so that neighbours' prefetches do not meet */
  return grow_aligned(&space->scratch_size, scratch, CACHE_LINE) ? NULL : fail(FAILED, NOT_ENOUGH_MEMORY);
}

/* Offsets in the working memory, which starts with the arena. */
typedef struct {
  int64_t *copies; /* for each input; 0 if it is read where it lies */
  int64_t scratch, size;
} Layout;

/* False on overflow. */
static bool lay_out(const Frame *frame, Layout *layout) {
  const Workspace *space = frame->workspace;
  bool is_overwritten[frame->plan->input_count];
  find_overwritten_inputs(frame, is_overwritten);
  layout->size = frame->arena_size;
  bool fits = grow_aligned(&layout->size, CACHE_LINE, CACHE_LINE);
  for (int i = 0; i < frame->plan->input_count; i++) {
    layout->copies[i] = is_overwritten[i] ? layout->size : 0;
    if (is_overwritten[i]) fits &= grow_aligned(&layout->size, input_bytes(frame, i), CACHE_LINE);
  }
  layout->scratch = layout->size;
  for (int thread = 0; thread < (space->is_parallel ? space->most_threads : 1); thread++)
    fits &= grow_aligned(&layout->size, space->scratch_size, CACHE_LINE);
  return fits;
}

static Status *run_in(char *memory, Frame *frame, Call *call, const Layout *layout) {
  void *inputs[frame->plan->input_count];
  for (int i = 0; i < frame->plan->input_count; i++) {
    inputs[i] = frame->inputs[i];
    if (layout->copies[i]) inputs[i] = memcpy(memory + layout->copies[i], inputs[i], input_bytes(frame, i));
  }
  frame_resolve(frame, inputs, frame->outputs, (int64_t)memory);
  frame->workspace->scratch = memory + layout->scratch;
  return run_steps(frame, call);
}

static Status *run_on_stack(Frame *frame, Call *call, const Layout *layout) {
  _Alignas(CACHE_LINE) char memory[LARGEST_ON_STACK];
  return run_in(memory, frame, call, layout);
}

static Status *run_in_borrowed_memory(Frame *frame, Call *call, const Layout *layout) {
  size_t size = layout->size, alignment = size >= HUGE_PAGE ? HUGE_PAGE : CACHE_LINE;
  Allocator *allocator;
  TRY(call_allocator(call, &allocator));
  char *block = allocator_take(allocator, size + alignment);
  if (!block) return allocator_release(allocator), fail(FAILED, NOT_ENOUGH_MEMORY);
  char *memory = block + (-(uintptr_t)block & (alignment - 1));
  /* At every call, since the allocator may have mapped the same addresses anew. */
  if (size >= HUGE_PAGE) os_prefer_huge_pages(memory, size - size % HUGE_PAGE);
  Status *status = run_in(memory, frame, call, layout);
  allocator_give_back(allocator, block);
  allocator_release(allocator);
  return status;
}

Status *device_run(Frame *frame, Call *call, int32_t *faults) {
  int64_t copies[frame->plan->input_count];
  Layout layout = {copies};
  if (!lay_out(frame, &layout)) return fail(FAILED, NOT_ENOUGH_MEMORY);
  TRY(layout.size <= LARGEST_ON_STACK ? run_on_stack(frame, call, &layout) : run_in_borrowed_memory(frame, call, &layout));
  *faults = frame->workspace->faults;
  return NULL;
}
