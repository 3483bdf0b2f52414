/* Runs a frame's steps on ONNX Runtime's threads, in one launch for the whole partition.
 *
 * Each thread starts on its own share of a step's tasks, where its cache is warm, and then helps with the
 * others'. A thread waits only for tasks that are already running, so any number of threads can finish
 * the work: ONNX Runtime does not say how many it has, nor promise that they all come. */
#include <sched.h>
#include <time.h>

#include "workspace.h"

/* Scalar operations, a few microseconds' worth: below this, sharing a step costs more than it saves. */
enum { LEAST_PARALLEL_WORK = 1 << 17, SPINS_BEFORE_YIELDING = 1 << 11 };

bool step_is_parallel(const Frame *frame, const Step *step) {
  return frame->sizes[step->tasks] > 1 && frame->sizes[step->work] >= LEAST_PARALLEL_WORK;
}

static int64_t nanoseconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void await_tasks(Workspace *space, int64_t count) {
  for (int spins = 0; atomic_load_explicit(&space->finished_tasks, memory_order_acquire) < count;) {
    if (spins < SPINS_BEFORE_YIELDING) spins++;
    else sched_yield(); /* the awaited thread may need this core */
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
  }
}

/* The next task from first to end that nobody has taken, or `end`. */
static int64_t claim(Seat *seat, int64_t first, int64_t end) {
  int64_t seen = atomic_load_explicit(&seat->next_task, memory_order_relaxed), task;
  do {
    task = seen > first ? seen : first;
    if (task >= end) return end;
  } while (!atomic_compare_exchange_weak_explicit(&seat->next_task, &seen, task + 1, memory_order_relaxed, memory_order_relaxed));
  return task;
}

static void work(Frame *frame, int seat, bool alone) {
  const Plan *plan = frame->plan;
  Workspace *space = frame->workspace;
  char *scratch = space->seats[seat].scratch.data;
  int shares = space->expected_threads;
  int64_t before = 0;
  int32_t *faults = (int32_t *)scratch;
  *faults = 0;
  for (int s = 0; s < plan->step_count; s++) {
    const Step *step = &plan->steps[s];
    Kernel *kernel = step->kernel;
    const int64_t *arguments = frame->arguments + step->first_operand;
    int64_t tasks = frame->sizes[step->work] > 0 ? frame->sizes[step->tasks] : 0, done = 0;
    if (!alone && step_is_parallel(frame, step)) {
      for (int turn = 0; turn < shares; turn++) {
        int share = (seat + turn) % shares;
        int64_t first = before + tasks * share / shares, end = before + tasks * (share + 1) / shares;
        for (int64_t task; (task = claim(&space->seats[share], first, end)) < end; done++)
          kernel(arguments, task - before, scratch);
      }
    } else if (seat == 0) {
      for (; done < tasks; done++) kernel(arguments, done, scratch);
    }
    before += tasks;
    if (!alone) {
      if (done) atomic_fetch_add_explicit(&space->finished_tasks, done, memory_order_release);
      await_tasks(space, before);
    }
    if (seat == 0 && frame->step_ends) frame->step_ends[s + 1] = nanoseconds_now();
  }
  if (*faults) space->faults |= *faults;
}

static void arrive(void *data, size_t unused) {
  Frame *frame = data;
  Workspace *space = frame->workspace;
  if (space->is_over) return;
  int seat = space->arrivals++;
  if (memory_reserve(&space->seats[seat].scratch, space->scratch_size)) work(frame, seat, false), space->is_over = true;
}

Status *device_run(Frame *frame, void *context, int32_t *faults) {
  Workspace *space = frame->workspace;
  frame_resolve(frame, frame->inputs, frame->outputs, (int64_t)space->arena.data);
  space->faults = 0;
  if (frame->step_ends) frame->step_ends[0] = nanoseconds_now();
  if (space->is_parallel && space->team_size > 1) {
    space->finished_tasks = space->arrivals = space->is_over = 0;
    for (int i = 0; i < space->expected_threads; i++) space->seats[i].next_task = 0;
    TRY(ort_parallel_for(context, arrive, space->team_size, 0, frame));
    space->expected_threads = space->arrivals;
  } else {
    work(frame, 0, true);
  }
  *faults = space->faults;
  return NULL;
}
