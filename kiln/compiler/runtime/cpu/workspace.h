#pragma once
#include <stdatomic.h>

#include "core/device.h"

enum { MOST_THREADS = 64 };

typedef struct {
  _Alignas(CACHE_LINE) _Atomic int64_t next_task; /* in this thread's share, counted over all steps */
} ThreadSlot;

struct Workspace {
  int64_t scratch_size; /* of one thread */
  bool is_parallel;
  int team_size, expected_threads;
  int most_threads; /* that have worked on one call; the working memory has scratch for so many */
  char *scratch;
  _Alignas(CACHE_LINE) _Atomic int64_t finished_tasks;
  _Alignas(CACHE_LINE) _Atomic int arrivals, working_threads, is_over, faults;
  ThreadSlot thread_slots[MOST_THREADS];
};

bool step_is_parallel(const Frame *frame, const Step *step);
Status *run_steps(Frame *frame, Call *call);
