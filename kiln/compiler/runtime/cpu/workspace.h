#pragma once
#include <stdatomic.h>

#include "core/device.h"

enum { MOST_THREADS = 1024 }; /* as THREADS in ir/program.py */

struct Device {
  const Plan *plan;
  int team_size;       /* the most threads that a call asks for */
  bool is_team_chosen; /* by the user, so tasks are sized for all of it */
};

typedef struct {
  _Alignas(CACHE_LINE) _Atomic int64_t next_task; /* in this thread's share, counted over all steps */
} ThreadSlot;

struct Workspace {
  int64_t scratch_size; /* of one thread */
  bool is_parallel;
  int last_threads; /* that came to the last parallel call; 0 before the first */
  int most_threads; /* that have worked on one call; the working memory has scratch for so many */
  char *scratch;
  _Alignas(CACHE_LINE) _Atomic int64_t finished_tasks;
  _Alignas(CACHE_LINE) _Atomic int arrivals, working_threads, is_over, faults;
  ThreadSlot thread_slots[]; /* one for each of the team */
};

bool step_is_parallel(const Frame *frame, const Step *step);
Status *run_steps(Frame *frame, Call *call);
