/* Binds a call's tensors to a frame. Sizes are worked out and checked only when a shape may have changed. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"

char *take_line(char **rest) {
  char *line = *rest;
  *rest += strcspn(line, "\n");
  if (**rest) *(*rest)++ = 0;
  return line;
}

int shape_length(const Plan *plan, int inputs) {
  int length = 0;
  for (int i = 0; i < inputs; i++) length += plan->inputs[i].rank;
  return length;
}

Frame *frame_new(const Plan *plan, char *const *labels, Device *device, bool profile) {
  int shapes = shape_length(plan, plan->input_count);
  size_t words = 2 * shapes + plan->instruction_count + plan->slot_count + plan->operand_count +
                 plan->input_count + plan->output_count + plan->step_count;
  Frame *frame = calloc(1, sizeof *frame + 8 * words);
  if (!frame) return NULL;
  *frame = (Frame){.plan = plan, .labels = labels, .device = device};
  frame->shapes = (int64_t *)(frame + 1);
  frame->prepared_shapes = frame->shapes + shapes;
  frame->sizes = frame->prepared_shapes + shapes;
  frame->slot_offsets = frame->sizes + plan->instruction_count;
  frame->arguments = frame->slot_offsets + plan->slot_count;
  frame->inputs = (void **)(frame->arguments + plan->operand_count);
  frame->outputs = frame->inputs + plan->input_count;
  if (profile) frame->step_times = (int64_t *)(frame->outputs + plan->output_count);
  return frame;
}

void frame_free(Frame *frame) {
  device_release(frame);
  free(frame);
}

/* False on overflow. */
static bool evaluate(const Frame *frame, Instruction instruction, int64_t *result) {
  if (instruction.op == CONSTANT) return *result = instruction.left, true;
  if (instruction.op == READ)
    return *result = frame->shapes[shape_length(frame->plan, instruction.left) + instruction.right], true;
  if (instruction.op == COUNT) return *result = count_tokens(frame, instruction.left, frame->sizes[instruction.right]), true;
  if (instruction.op == THREADS) return *result = frame->threads, true;
  int64_t a = frame->sizes[instruction.left], b = frame->sizes[instruction.right];
  switch (instruction.op) {
    case ADD: return !__builtin_add_overflow(a, b, result);
    case MUL: return !__builtin_mul_overflow(a, b, result);
    case DIV:
      if (b == -1) return !__builtin_mul_overflow(a, b, result);
      return *result = b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0, true;
    case MIN: return *result = a < b ? a : b, true;
    case MAX: return *result = a > b ? a : b, true;
    default: return *result = a == 1 ? b : a, true;
  }
}

static Status *check_sizes(Frame *frame) {
  const Plan *plan = frame->plan;
  int64_t *sizes = frame->sizes;
  char *const *symbols = frame->labels + plan->input_count;
  char given[1024] = "";
  for (int i = 0; i < plan->instruction_count; i++) {
    if (!evaluate(frame, plan->instructions[i], &sizes[i]))
      return fail(BAD_INPUT, "the shapes are too large%s.", given);
    if (i >= plan->range_count) continue;
    Range range = plan->ranges[i];
    if (sizes[i] < range.low || sizes[i] > range.high)
      return fail(BAD_INPUT,
                  "%s is %" PRId64 ", outside the range %" PRId64 "..%" PRId64 " that this model was compiled for. "
                  "Compile it with wider shape hints, or with on_shape_miss set to \"fallback\".",
                  symbols[i], sizes[i], range.low, range.high);
    if (sizes[i] % range.step)
      return fail(BAD_INPUT,
                  "%s is %" PRId64 ", but this model was compiled for multiples of %" PRId64 ". "
                  "Pad the input, or compile with on_shape_miss set to \"fallback\".",
                  symbols[i], sizes[i], range.step);
    snprintf(given + strlen(given), sizeof given - strlen(given), "%s %s = %" PRId64, i ? "," : ", where", symbols[i], sizes[i]);
  }
  const int64_t *shape = frame->shapes;
  for (int i = 0; i < plan->input_count; i++)
    for (int axis = 0; axis < plan->inputs[i].rank; axis++, shape++)
      if (*shape != sizes[plan->inputs[i].sizes[axis]])
        return fail(BAD_INPUT, "the shape of %s has %" PRId64 " on axis %d instead of %" PRId64 "%s.",
                    frame->labels[i], *shape, axis, sizes[plan->inputs[i].sizes[axis]], given);
  for (int i = 0; i < plan->requirement_count; i++)
    if (sizes[plan->requirements[i]])
      return fail(BAD_INPUT, "%s%s.", symbols[plan->range_count + i], given);
  return NULL;
}

bool grow_aligned(int64_t *end, int64_t size, int64_t alignment) {
  return !__builtin_add_overflow(*end, size, end) && !__builtin_add_overflow(*end, -*end & (alignment - 1), end);
}

static Status *lay_out_arena(Frame *frame) {
  const Plan *plan = frame->plan;
  frame->arena_size = 0;
  for (int i = 0; i < plan->slot_count; i++) {
    int64_t largest = 0;
    for (int j = 0; j < plan->slots[i].count; j++)
      if (frame->sizes[plan->slots[i].sizes[j]] > largest) largest = frame->sizes[plan->slots[i].sizes[j]];
    frame->slot_offsets[i] = frame->arena_size;
    if (!grow_aligned(&frame->arena_size, largest, CACHE_LINE)) return fail(FAILED, NOT_ENOUGH_MEMORY);
  }
  return NULL;
}

void frame_resolve(Frame *frame, void *const *inputs, void *const *outputs, int64_t arena) {
  for (int i = 0; i < frame->plan->operand_count; i++) {
    int64_t index = frame->plan->operands[i].index, *argument = &frame->arguments[i];
    switch (frame->plan->operands[i].space) {
      case INPUT: *argument = (int64_t)inputs[index]; break;
      case OUTPUT: *argument = (int64_t)outputs[index]; break;
      case SLOT: *argument = arena + frame->slot_offsets[index]; break;
      case WEIGHTS: *argument = (int64_t)inputs[frame->plan->input_count - 1] + index; break;
      case SIZE: *argument = frame->sizes[index]; break;
      case ITERATION: break;
    }
  }
}

void frame_arguments(const Frame *frame, const Step *step, int64_t iteration, int64_t *arguments) {
  for (int i = 0, at = step->first_operand; i < step->operand_count; i++, at++)
    arguments[i] = frame->plan->operands[at].space == ITERATION ? iteration : frame->arguments[at];
}

/* A cache that grows has its rows elsewhere, even if it starts at the same address. */
bool is_in_place(const Frame *frame, const Run *run) {
  return run->input >= 0 && frame->inputs[run->input] == frame->outputs[run->output] &&
         input_bytes(frame, run->input) == output_bytes(frame, run->output);
}

Status *frame_read_inputs(Frame *frame, Call *call) {
  const Port *ports = frame->plan->inputs;
  for (int i = 0, at = 0, rank; i < frame->plan->input_count; at += ports[i++].rank) {
    TRY(call_input(call, i, ports[i].rank, &rank, frame->shapes + at, &frame->inputs[i]));
    if (rank < 0) return fail(BAD_INPUT, "the input %s is missing.", frame->labels[i]);
    if (rank != ports[i].rank) return fail(BAD_INPUT, "%s was given %d dimensions.", frame->labels[i], rank);
  }
  return NULL;
}

Status *frame_bind(Frame *frame, Call *call) {
  const Plan *plan = frame->plan;
  int length = shape_length(plan, plan->input_count);
  int threads = plan->step_count ? device_threads(frame) : 0;
  bool is_stale = !frame->is_prepared || threads != frame->threads || (plan->padding && !frame->is_resident);
  if (is_stale || memcmp(frame->shapes, frame->prepared_shapes, 8 * length)) {
    frame->is_prepared = false;
    frame->threads = threads;
    TRY(check_sizes(frame));
    TRY(lay_out_arena(frame));
    if (plan->step_count) TRY(device_prepare(frame));
    memcpy(frame->prepared_shapes, frame->shapes, 8 * length);
    frame->is_prepared = true;
  }
  for (int i = 0; i < plan->output_count; i++) {
    const Port *port = &plan->outputs[i];
    int64_t shape[port->rank + 1];
    for (int axis = 0; axis < port->rank; axis++) shape[axis] = frame->sizes[port->sizes[axis]];
    TRY(call_output(call, i, port->rank, shape, &frame->outputs[i]));
  }
  return NULL;
}
