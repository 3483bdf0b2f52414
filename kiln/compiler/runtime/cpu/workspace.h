#pragma once
#include <stdatomic.h>

#include "core/device.h"

enum { MOST_THREADS = 64 };

typedef struct { char *data; size_t size; } Memory;

typedef struct {
  _Alignas(CACHE_LINE) _Atomic int64_t next_task; /* in this thread's share, counted over all steps */
  Memory scratch;
} ThreadSlot;

struct Workspace {
  Memory arena;
  size_t scratch_size;
  bool is_parallel;
  int team_size, expected_threads;
  _Alignas(CACHE_LINE) _Atomic int64_t finished_tasks;
  _Alignas(CACHE_LINE) _Atomic int arrivals, is_over, faults;
  ThreadSlot thread_slots[MOST_THREADS];
};

bool memory_reserve(Memory *memory, size_t size);
bool step_is_parallel(const Frame *frame, const Step *step);
