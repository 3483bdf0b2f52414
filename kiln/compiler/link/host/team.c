/* Runs a frame's steps on ONNX Runtime's threads, in one launch for the whole partition.
 *
 * Each thread starts on its own share of a step's tasks, where its cache is warm, and then helps with the
 * others'. A thread waits only for tasks that are already running, so any number of threads can finish
 * the work: ONNX Runtime does not say how many it has, nor promise that they all come. */
#include <sched.h>
#include <time.h>

#include "frame.h"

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

static void await_tasks(Frame *frame, int64_t count) {
  for (int spins = 0; atomic_load_explicit(&frame->finished_tasks, memory_order_acquire) < count;) {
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
  char *scratch = frame->seats[seat].scratch.data;
  int shares = frame->expected_threads;
  int64_t before = 0;
  int32_t *faults = (int32_t *)scratch;
  *faults = 0;
  for (int s = 0; s < plan->step_count; s++) {
    const Step *step = &plan->steps[s];
    const int64_t *arguments = frame->arguments + step->first_operand;
    int64_t tasks = frame->sizes[step->work] > 0 ? frame->sizes[step->tasks] : 0, done = 0;
    if (!alone && step_is_parallel(frame, step)) {
      for (int turn = 0; turn < shares; turn++) {
        int share = (seat + turn) % shares;
        int64_t first = before + tasks * share / shares, end = before + tasks * (share + 1) / shares;
        for (int64_t task; (task = claim(&frame->seats[share], first, end)) < end; done++)
          step->kernel(arguments, task - before, scratch);
      }
    } else if (seat == 0) {
      for (; done < tasks; done++) step->kernel(arguments, done, scratch);
    }
    before += tasks;
    if (!alone) {
      if (done) atomic_fetch_add_explicit(&frame->finished_tasks, done, memory_order_release);
      await_tasks(frame, before);
    }
    if (seat == 0 && frame->step_ends) frame->step_ends[s + 1] = nanoseconds_now();
  }
  if (*faults) frame->faults |= *faults;
}

static void arrive(void *data, size_t unused) {
  Frame *frame = data;
  if (frame->is_over) return;
  int seat = frame->arrivals++;
  if (memory_reserve(&frame->seats[seat].scratch, frame->scratch_size)) work(frame, seat, false), frame->is_over = true;
}

Status *team_run(Frame *frame, void *context) {
  frame->faults = 0;
  if (frame->step_ends) frame->step_ends[0] = nanoseconds_now();
  if (frame->is_parallel && frame->team_size > 1) {
    frame->finished_tasks = frame->arrivals = frame->is_over = 0;
    for (int i = 0; i < frame->expected_threads; i++) frame->seats[i].next_task = 0;
    TRY(ort_parallel_for(context, arrive, frame->team_size, 0, frame));
    frame->expected_threads = frame->arrivals;
  } else {
    work(frame, 0, true);
  }
  if (frame->faults & INDEX_OUT_OF_BOUNDS) return fail(ORT_INVALID_ARGUMENT, "an index in the data is out of bounds.");
  if (frame->faults & DIVISION_BY_ZERO) return fail(ORT_INVALID_ARGUMENT, "an integer division by zero.");
  return NULL;
}
