/* A node is a partition, or else the guard, which sees the model's inputs before anything runs. */
#include "node.h"

#include <stdlib.h>
#include <string.h>

enum { MILLISECOND = 1000000, LONGEST_TIMEOUT_MS = 86400000 };

static Status *read_labels(Node *node, const Attributes *attributes) {
  int count = node->plan->input_count + node->plan->range_count + node->plan->requirement_count;
  TRY(read_attribute(attributes, "labels", &node->label_text));
  if (!(node->labels = malloc(count * sizeof(char *)))) return out_of_memory();
  char *rest = node->label_text;
  for (int i = 0; i < count; i++) node->labels[i] = take_line(&rest);
  return NULL;
}

/* The attribute has the milliseconds, and then a 1 if the node reads the guard's clock. */
static Status *read_timeout(Node *node, const Attributes *attributes) {
  char *text = NULL, *rest;
  Status *status = read_attribute(attributes, "timeout", &text);
  if (!status) {
    long long milliseconds = strtoll(text, &rest, 10);
    const char *chosen = os_setting("KILN_RUN_TIMEOUT_MS");
    if (milliseconds && chosen && *chosen >= '0' && *chosen <= '9') milliseconds = atoll(chosen);
    node->timeout = milliseconds > 0 && milliseconds <= LONGEST_TIMEOUT_MS ? milliseconds * MILLISECOND : 0;
    node->reads_clock = atoi(rest);
  }
  free(text);
  return status;
}

static Status *read_attributes(Node *node, const Attributes *attributes) {
  TRY(read_labels(node, attributes));
  TRY(read_timeout(node, attributes));
  TRY(read_attribute(attributes, "stamp", &node->stamp));
  char *axes = NULL;
  Status *status = read_attribute(attributes, "logged_axes", &axes);
  if (!status) node->shape_log = shape_log_open(node->plan, axes);
  free(axes);
  return status;
}

Status *node_open(const Plan *plan, bool is_resident, const Attributes *attributes, Node **result) {
  Node *node = malloc(sizeof *node);
  if (!node) return out_of_memory();
  *node = (Node){.plan = plan, .is_resident = is_resident};
  Status *status = read_attributes(node, attributes);
  if (!status && plan->step_count) status = device_open(plan, is_resident, &node->device);
  if (status) return node_close(node), status;
  const char *profile_path = os_setting("KILN_PROFILE_FILE");
  if (profile_path && plan->step_count) node->profile = os_open_to_append(profile_path);
  *result = node;
  return NULL;
}

void node_close(Node *node) {
  for (Frame *frame; (frame = node->idle); frame_free(frame)) node->idle = frame->next_idle;
  device_close(node->device);
  shape_log_close(node->shape_log);
  if (node->profile) fclose(node->profile);
  free(node->stamp);
  free(node->label_text);
  free(node->labels);
  free(node);
}

/* A line for each call: the op type, then each step's nanoseconds. A second has how often each step ran.
 * On a CPU, a third has its tasks and threads. */
static void write_profile(const Node *node, const Frame *frame) {
  fputs(node->plan->op_type, node->profile);
  for (int s = 0; s < frame->plan->step_count; s++) fprintf(node->profile, " %lld", (long long)frame->step_times[s]);
  fprintf(node->profile, "\ncalls:%s", node->plan->op_type);
  for (const Run *run = frame->plan->runs; run < frame->plan->runs + frame->plan->run_count; run++) {
    long long iterations = frame->sizes[run->iterations];
    for (int s = 0; s < run->step_count; s++) fprintf(node->profile, " %lld", iterations > 0 ? iterations : 0);
  }
  if (frame->threads) {
    fprintf(node->profile, "\nshares:%s", node->plan->op_type);
    for (const Step *step = frame->plan->steps; step < frame->plan->steps + frame->plan->step_count; step++)
      fprintf(node->profile, " %lld %d", (long long)frame->sizes[step->tasks], device_threads_in_step(frame, step));
  }
  fputc('\n', node->profile);
  fflush(node->profile);
}

static Status *set_deadline(const Node *node, Frame *frame, Call *call) {
  void *began;
  if (!node->reads_clock) return frame->deadline = os_now() + node->timeout, NULL;
  TRY(call_input_data(call, node->plan->input_count, &began));
  frame->deadline = *(int64_t *)began + node->timeout;
  return NULL;
}

static Status *bind_call(const Node *node, Frame *frame, Call *call) {
  const Plan *plan = node->plan;
  TRY(frame_read_inputs(frame, call));
  if (node->shape_log) shape_log_add(node->shape_log, frame->shapes);
  TRY(frame_bind(frame, call));
  if (strncmp(frame->inputs[plan->input_count - 1], node->stamp, strnlen(node->stamp, CACHE_LINE)))
    return fail(FAILED, "the weights are another artifact's, so its .onnx.data file has replaced this one's. "
                        "Unpack each artifact into a folder of its own, or compile each with the option name.");
  return NULL;
}

/* A GPU's runs have no time limit, so nothing reads the clock there. */
static Status *run_guard(const Node *node, Frame *frame, Call *call) {
  if (!node->is_resident) *(int64_t *)frame->outputs[0] = node->timeout ? os_now() : 0;
  return NULL;
}

static Status *run_partition(const Node *node, Frame *frame, Call *call) {
  if (!node->plan->step_count) return NULL;
  if (node->timeout) TRY(set_deadline(node, frame, call));
  int32_t faults = 0;
  TRY(device_run(frame, call, &faults));
  if (faults & PAST_DEADLINE)
    return fail(FAILED, "the run was stopped at its limit of %lld ms (run_timeout_ms). The session is still usable.",
                (long long)(node->timeout / MILLISECOND));
  if (faults & INDEX_OUT_OF_BOUNDS) return fail(BAD_INPUT, "an index in the data is out of bounds.");
  if (faults & DIVISION_BY_ZERO) return fail(BAD_INPUT, "an integer division by zero.");
  return NULL;
}

static Status *add_frame(const Node *node, Call *call, Frame **frame) {
  const Plan *plan = node->plan;
  if (node->device) TRY(device_plan(node->device, call, &plan));
  if (!(*frame = frame_new(plan, node->labels, node->device, node->profile))) return out_of_memory();
  (*frame)->is_resident = node->is_resident;
  return NULL;
}

static Status *compute(Node *node, Call *call, Status *(*run)(const Node *, Frame *, Call *)) {
  os_lock(&node->lock);
  Frame *frame = node->idle;
  if (frame) node->idle = frame->next_idle;
  os_unlock(&node->lock);
  if (!frame) TRY(add_frame(node, call, &frame));

  Status *status = bind_call(node, frame, call);
  if (!status) status = run(node, frame, call);

  os_lock(&node->lock);
  if (!status && node->profile) write_profile(node, frame);
  frame->next_idle = node->idle;
  node->idle = frame;
  os_unlock(&node->lock);
  return status;
}

Status *partition_compute(Node *node, Call *call) { return compute(node, call, run_partition); }
Status *guard_compute(Node *node, Call *call) { return compute(node, call, run_guard); }
