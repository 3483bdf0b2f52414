/* Finds the inputs that a call would overwrite before it has finished reading them.
 *
 * A caller may bind an output over any part of an input, as streaming code does with a state and its successor.
 * Kernels then read a copy of that input. A cache in place needs none, unless more than its own update reads it. */
#include "frame.h"

static bool overlap(const Frame *frame, int input, int output) {
  uintptr_t read = (uintptr_t)frame->inputs[input], written = (uintptr_t)frame->outputs[output];
  return read < written + output_bytes(frame, output) && written < read + input_bytes(frame, input);
}

bool lies_over_an_input(const Frame *frame, int output) {
  for (int input = 0; input < frame->plan->input_count - 1; input++)
    if (overlap(frame, input, output)) return true;
  return false;
}

static bool has_overlap(const Frame *frame) {
  for (int output = 0; output < frame->plan->output_count; output++)
    if (lies_over_an_input(frame, output)) return true;
  return false;
}

/* Counted in runs. All the steps of a loop are one run, since each follows the others in the next iteration. */
static void find_uses(const Frame *frame, int *last_read, int *first_write) {
  const Plan *plan = frame->plan;
  for (int i = 0; i < plan->input_count; i++) last_read[i] = -1;
  for (int i = 0; i < plan->output_count; i++) first_write[i] = plan->run_count;
  const Step *steps = plan->steps;
  for (int r = 0; r < plan->run_count; steps += plan->runs[r++].step_count) {
    const Run *run = &plan->runs[r];
    if (frame->sizes[run->iterations] <= 0 || is_in_place(frame, run)) continue;
    for (const Step *step = steps; step < steps + run->step_count; step++)
      for (int i = 0; i < step->operand_count; i++) {
        Operand operand = plan->operands[step->first_operand + i];
        if (operand.space == INPUT) last_read[operand.index] = r;
        if (operand.space == OUTPUT && r < first_write[operand.index]) first_write[operand.index] = r;
      }
  }
}

void find_overwritten_inputs(const Frame *frame, bool *is_overwritten) {
  const Plan *plan = frame->plan;
  for (int input = 0; input < plan->input_count; input++) is_overwritten[input] = false;
  if (!has_overlap(frame)) return;
  int last_read[plan->input_count], first_write[plan->output_count];
  find_uses(frame, last_read, first_write);
  for (int input = 0; input < plan->input_count - 1; input++)
    for (int output = 0; output < plan->output_count; output++)
      is_overwritten[input] |= first_write[output] <= last_read[input] && overlap(frame, input, output);
}
