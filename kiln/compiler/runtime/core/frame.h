/* A frame is everything that one call of a partition writes. Concurrent calls each have their own. */
#pragma once
#include "caller.h"
#include "os/os.h"
#include "plan.h"

enum { CACHE_LINE = 64, PAST_DEADLINE = 1 << 30 /* a flag beside the kernels' own faults */ };
#define NOT_ENOUGH_MEMORY "there is not enough memory for these shapes."

typedef struct Device Device;       /* what the calls of one node share */
typedef struct Workspace Workspace; /* what the device keeps for one frame */

typedef struct Frame {
  const Plan *plan;
  char *const *labels; /* for messages: one for each input, then each range, then each requirement */
  Device *device;
  Workspace *workspace;
  struct Frame *next_idle;
  bool is_resident; /* its tensors are in the device's own memory */
  bool is_prepared;
  int threads; /* that its tasks are sized for; 0 on a GPU */
  int64_t *shapes, *prepared_shapes; /* of all inputs, end to end */
  int64_t *sizes, *slot_offsets, *arguments, arena_size;
  void **inputs, **outputs;
  int64_t *step_times; /* nanoseconds, over all iterations; null unless profiling */
  int64_t deadline;    /* on the clock of os_now; 0 for none */
} Frame;

Frame *frame_new(const Plan *plan, char *const *labels, Device *device, bool profile);
void frame_free(Frame *frame);
Status *frame_read_inputs(Frame *frame, Call *call);
Status *frame_bind(Frame *frame, Call *call); /* checks the sizes, and makes the outputs */
void frame_resolve(Frame *frame, void *const *inputs, void *const *outputs, int64_t arena);
void frame_arguments(const Frame *frame, const Step *step, int64_t iteration, int64_t *arguments);
static inline int64_t input_bytes(const Frame *frame, int i) { return frame->sizes[frame->plan->inputs[i].bytes]; }
static inline int64_t output_bytes(const Frame *frame, int i) { return frame->sizes[frame->plan->outputs[i].bytes]; }
bool is_in_place(const Frame *frame, const Run *run); /* then the run has nothing to copy */
bool lies_over_an_input(const Frame *frame, int output);
void find_overwritten_inputs(const Frame *frame, bool *is_overwritten);
int64_t count_tokens(const Frame *frame, bool of_longest_row, int64_t anchor); /* 1 at least */
int shape_length(const Plan *plan, int inputs); /* the ranks of the first so many inputs, summed */
bool grow_aligned(int64_t *end, int64_t size, int64_t alignment); /* false on overflow */
char *take_line(char **rest); /* cuts it off the text; empty once that has run out */
