/* Runs a frame's steps on the caller's threads, in one launch for the whole partition.
 *
 * Each thread starts on its own share of a step's tasks, where its cache is warm, and then helps with the
 * next ones. A thread waits only for tasks that are already running, so any number of threads can finish
 * the work: the caller does not say how many it has, nor promise that they all come. */
#include <string.h>

#include "workspace.h"

enum {
  LEAST_WORK_FOR_A_THREAD = 1 << 16, /* scalar operations, a few microseconds' worth: less costs more to share than it saves */
  /* A thread stops once it has found so many shares in a row taken. No share is missed, however few threads come:
   * the first thread starts on the first share, and whoever takes a task goes on to the next share. */
  MOST_EMPTY_SHARES = 4,
  SPINS_BEFORE_YIELDING = 1 << 11
};

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t useful_threads(const Frame *frame, const Step *step) {
  return least(frame->sizes[step->tasks], frame->sizes[step->work] / LEAST_WORK_FOR_A_THREAD);
}

bool step_is_parallel(const Frame *frame, const Step *step) { return useful_threads(frame, step) > 1; }

/* The most that have come, and not the last count, so that a thread that is late once does not change the sizes. */
int device_threads(const Frame *frame) {
  const Workspace *space = frame->workspace;
  return space && space->last_threads && !frame->device->is_team_chosen ? space->most_threads : frame->device->team_size;
}

int device_threads_in_step(const Frame *frame, const Step *step) {
  return step_is_parallel(frame, step) ? least(useful_threads(frame, step), frame->threads) : 1;
}

static int expected_threads(const Frame *frame) {
  return frame->workspace->last_threads ? frame->workspace->last_threads : frame->device->team_size;
}

/* Once it is, no thread starts another task or waits for one. */
static bool is_abandoned(const Workspace *space) {
  return atomic_load_explicit(&space->faults, memory_order_relaxed) & PAST_DEADLINE;
}

static bool has_time(const Frame *frame) {
  if (!frame->deadline) return true;
  if (os_now() > frame->deadline) frame->workspace->faults |= PAST_DEADLINE;
  return !is_abandoned(frame->workspace);
}

static void await_tasks(Workspace *space, int64_t count) {
  for (int spins = 0; atomic_load_explicit(&space->finished_tasks, memory_order_acquire) < count && !is_abandoned(space);) {
    if (spins < SPINS_BEFORE_YIELDING) spins++;
    else os_yield(); /* the awaited thread may need this core */
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
  }
}

/* The next task from first to end that nobody has taken, or `end`. */
static int64_t claim(ThreadSlot *slot, int64_t first, int64_t end) {
  int64_t seen = atomic_load_explicit(&slot->next_task, memory_order_relaxed), task;
  do {
    task = seen > first ? seen : first;
    if (task >= end) return end;
  } while (!atomic_compare_exchange_weak_explicit(&slot->next_task, &seen, task + 1, memory_order_relaxed, memory_order_relaxed));
  return task;
}

/* One thread's progress through a call. */
typedef struct {
  Frame *frame;
  int thread;
  char *scratch;
  int64_t before; /* the tasks that precede the step that it has reached */
  int64_t clock;
} ThreadState;

static void barrier(ThreadState *state, int64_t done, int64_t tasks) {
  Workspace *space = state->frame->workspace;
  if (done) atomic_fetch_add_explicit(&space->finished_tasks, done, memory_order_release);
  await_tasks(space, state->before += tasks);
}

/* Every other iteration of a loop goes backwards, and so starts with the weights that are still in cache. */
static int64_t task_at(int64_t iteration, int64_t task, int64_t first, int64_t end) {
  return iteration & 1 ? first + end - 1 - task : task;
}

static void run_step(ThreadState *state, const Step *step, int64_t iteration, bool alone) {
  Frame *frame = state->frame;
  Workspace *space = frame->workspace;
  Kernel *kernel = step->kernel;
  int64_t arguments[step->operand_count + 1]; /* a copy, since a late thread may be in an earlier iteration */
  frame_arguments(frame, step, iteration, arguments);
  int64_t tasks = frame->sizes[step->work] > 0 ? frame->sizes[step->tasks] : 0, before = state->before, done = 0;
  if (!alone && step_is_parallel(frame, step)) {
    int64_t useful = useful_threads(frame, step), shares = state->thread < useful ? least(useful, expected_threads(frame)) : 0;
    for (int nth = 0, empty = 0; nth < shares && empty < MOST_EMPTY_SHARES; nth++, empty++) {
      int share = (state->thread + nth) % shares;
      int64_t first = before + tasks * share / shares, end = before + tasks * (share + 1) / shares;
      for (int64_t task; (task = claim(&space->thread_slots[share], first, end)) < end && has_time(frame); done++, empty = -1)
        kernel(arguments, task_at(iteration, task, first, end) - before, state->scratch);
    }
  } else if (state->thread == 0) {
    for (; done < tasks && has_time(frame); done++) kernel(arguments, task_at(iteration, done, 0, tasks), state->scratch);
  }
  if (!alone) barrier(state, done, tasks);
  if (state->thread == 0 && frame->step_times) {
    int64_t began = state->clock;
    frame->step_times[step - frame->plan->steps] += (state->clock = os_now()) - began;
  }
}

static void work(Frame *frame, int thread, char *scratch, bool alone) {
  const Plan *plan = frame->plan;
  ThreadState state = {frame, thread, scratch};
  if (frame->step_times) state.clock = os_now();
  int32_t *faults = (int32_t *)state.scratch;
  *faults = 0;
  const Step *steps = plan->steps;
  for (const Run *run = plan->runs; run < plan->runs + plan->run_count; steps += run++->step_count) {
    if (frame->sizes[run->iterations] <= 0 || is_in_place(frame, run)) continue;
    bool is_shared = false;
    for (int s = 0; s < run->step_count; s++) is_shared |= !alone && step_is_parallel(frame, &steps[s]);
    if (is_shared || thread == 0)
      for (int64_t iteration = 0; iteration < frame->sizes[run->iterations] && !is_abandoned(frame->workspace); iteration++)
        for (int s = 0; s < run->step_count; s++) run_step(&state, &steps[s], iteration, !is_shared);
    if (!alone && !is_shared) barrier(&state, thread == 0, 1); /* the whole run was one task */
  }
  if (*faults) frame->workspace->faults |= *faults;
}

static void enter_team(void *data, size_t unused) {
  Frame *frame = data;
  Workspace *space = frame->workspace;
  if (space->is_over) return;
  int thread = space->arrivals++;
  /* A thread more than ever before gets scratch of its own, this once. Asked for it now, the caller's arena could
   * open a second region as large as the first, and later calls would touch both. */
  bool is_new = thread >= space->most_threads;
  char *scratch = is_new ? os_allocate(space->scratch_size, CACHE_LINE) : space->scratch + thread * space->scratch_size;
  if (!scratch) return; /* the others do its share */
  space->working_threads++;
  work(frame, thread, scratch, false);
  space->is_over = true;
  if (is_new) os_free(scratch);
}

Status *run_steps(Frame *frame, Call *call) {
  Workspace *space = frame->workspace;
  space->faults = 0;
  if (frame->step_times) memset(frame->step_times, 0, frame->plan->step_count * sizeof(int64_t));
  if (!space->is_parallel) return work(frame, 0, space->scratch, true), NULL;
  space->finished_tasks = space->arrivals = space->working_threads = space->is_over = 0;
  for (int i = 0; i < expected_threads(frame); i++) space->thread_slots[i].next_task = 0;
  TRY(call_in_parallel(call, enter_team, frame->device->team_size, frame));
  space->last_threads = space->arrivals;
  if (space->working_threads > space->most_threads) space->most_threads = space->working_threads;
  return NULL;
}
