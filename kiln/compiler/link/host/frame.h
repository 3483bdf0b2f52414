/* A frame is everything that one call of a partition writes. Concurrent calls each have their own. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>

#include "ort_api.h"
#include "plan.h"

enum { CACHE_LINE = 64, MOST_THREADS = 64 };

typedef struct { char *data; size_t size; } Memory;

typedef struct {
  _Alignas(CACHE_LINE) _Atomic int64_t next_task; /* in this thread's share, counted over all steps */
  Memory scratch;
} Seat;

typedef struct Frame {
  const Plan *plan;
  char *const *labels; /* for messages: one for each input, then each range, then each requirement */
  struct Frame *next_idle;
  bool is_prepared;
  int64_t *shapes, *prepared_shapes; /* of all inputs, end to end */
  int64_t *sizes, *slot_offsets, *arguments;
  void **inputs, **outputs;
  Memory arena;
  size_t scratch_size;
  bool is_parallel;
  int team_size, expected_threads;
  int64_t *step_ends; /* null unless profiling */
  _Alignas(CACHE_LINE) _Atomic int64_t finished_tasks;
  _Alignas(CACHE_LINE) _Atomic int arrivals, is_over, faults;
  Seat seats[MOST_THREADS];
} Frame;

Frame *frame_new(const Plan *plan, char *const *labels, bool profile);
void frame_free(Frame *frame);
Status *frame_bind(Frame *frame, void *context);
bool memory_reserve(Memory *memory, size_t size);
Status *fail(int code, const char *format, ...);

bool step_is_parallel(const Frame *frame, const Step *step);
Status *team_run(Frame *frame, void *context);

const char *missing_processor_level(void);
