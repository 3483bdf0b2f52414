/* Presents each plan to ONNX Runtime as a custom op. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "frame.h"

void *const *ort_api;

/* ONNX Runtime's op description at API version 17, by slot; the plan rides behind it. */
enum {
  VERSION = 0, NAME = 2, PROVIDER = 3, INPUT_TYPE = 4, INPUT_COUNT = 5, OUTPUT_TYPE = 6, OUTPUT_COUNT = 7, DESTROY = 9,
  INPUT_KIND = 10, OUTPUT_KIND = 11, INPUT_MEMORY = 12, CREATE = 17, COMPUTE = 18, SLOT_COUNT = 22
};
typedef struct { void *slots[SLOT_COUNT]; const Plan *plan; } Op;

/* One node in one session. */
typedef struct {
  const Plan *plan;
  char *label_text, **labels;
  FILE *profile;
  pthread_mutex_t lock;
  Device *device;
  Frame *idle;
} Node;

static void destroy(Node *node) {
  for (Frame *frame; (frame = node->idle); frame_free(frame)) node->idle = frame->next_idle;
  device_close(node->device);
  if (node->profile) fclose(node->profile);
  free(node->label_text);
  free(node->labels);
  free(node);
}

static Status *read_labels(Node *node, const void *info) {
  int count = node->plan->input_count + node->plan->range_count + node->plan->requirement_count;
  size_t size = 0;
  TRY(ort_string_attribute(info, "labels", NULL, &size));
  node->label_text = malloc(size);
  node->labels = malloc(count * sizeof(char *));
  if (!node->label_text || !node->labels) return fail(ORT_FAIL, "out of memory.");
  TRY(ort_string_attribute(info, "labels", node->label_text, &size));
  char *rest = node->label_text;
  for (int i = 0; i < count; i++) node->labels[i] = rest ? strsep(&rest, "\n") : "";
  return NULL;
}

static Status *create(const Op *op, const void *api, const void *info, Node **result) {
  Node *node = malloc(sizeof *node);
  if (!node) return fail(ORT_FAIL, "out of memory.");
  *node = (Node){.plan = op->plan, .lock = PTHREAD_MUTEX_INITIALIZER};
  Status *status = read_labels(node, info);
  if (!status) status = device_open(node->plan, &node->device);
  if (status) return destroy(node), status;
  const char *profile_path = getenv("KILN_PROFILE_FILE");
  if (profile_path) node->profile = fopen(profile_path, "ae");
  *result = node;
  return NULL;
}

/* A line for each call: the op type, then each step's nanoseconds. */
static void write_profile(const Node *node, const Frame *frame) {
  fputs(node->plan->op_type, node->profile);
  for (int s = 0; s < node->plan->step_count; s++) fprintf(node->profile, " %lld", (long long)frame->step_times[s]);
  fputc('\n', node->profile);
  fflush(node->profile);
}

static Status *compute(Node *node, void *context) {
  pthread_mutex_lock(&node->lock);
  Frame *frame = node->idle;
  if (frame) node->idle = frame->next_idle;
  pthread_mutex_unlock(&node->lock);
  if (!frame && !(frame = frame_new(node->plan, node->labels, node->device, node->profile)))
    return fail(ORT_FAIL, "out of memory.");

  Status *status = frame_run(frame, context);

  pthread_mutex_lock(&node->lock);
  if (!status && node->profile) write_profile(node, frame);
  frame->next_idle = node->idle;
  node->idle = frame;
  pthread_mutex_unlock(&node->lock);
  return status;
}

static const char *name(const Op *op) { return op->plan->op_type; }
static int input_type(const Op *op, size_t i) { return op->plan->inputs[i].element_type; }
static int output_type(const Op *op, size_t i) { return op->plan->outputs[i].element_type; }
static size_t input_count(const Op *op) { return op->plan->input_count; }
static size_t output_count(const Op *op) { return op->plan->output_count; }
/* The default of every enumeration here: on the CPU, required, in ordinary memory. */
static intptr_t standard(void) { return 0; }

static pthread_mutex_t registration_lock = PTHREAD_MUTEX_INITIALIZER;
static void *domain;
static Op *ops;

static Status *make_domain(void) {
  TRY(device_check());
  if (!ops && !(ops = calloc(kiln_library.plan_count, sizeof *ops))) return fail(ORT_FAIL, "out of memory.");
  void *made;
  TRY(ort_create_domain(kiln_library.domain, &made));
  for (int i = 0; i < kiln_library.plan_count; i++) {
    ops[i] = (Op){{[VERSION] = (void *)ORT_API_VERSION, [NAME] = name, [PROVIDER] = standard,
                   [INPUT_TYPE] = input_type, [INPUT_COUNT] = input_count, [OUTPUT_TYPE] = output_type,
                   [OUTPUT_COUNT] = output_count, [DESTROY] = destroy, [INPUT_KIND] = standard,
                   [OUTPUT_KIND] = standard, [INPUT_MEMORY] = standard, [CREATE] = create, [COMPUTE] = compute},
                  &kiln_library.plans[i]};
    Status *status = ort_add_op(made, &ops[i]);
    if (status) return ort_release_domain(made), status;
  }
  domain = made;
  return NULL;
}

/* Sessions keep pointers into the domain, and keep the library loaded for as long. */
__attribute__((destructor)) static void release_domain(void) {
  if (domain) ort_release_domain(domain);
  free(ops);
}

typedef struct { void *const *(*get_api)(uint32_t version); } ApiBase;

__attribute__((visibility("default"))) Status *RegisterCustomOps(void *options, const ApiBase *base) {
  void *const *api = base->get_api(ORT_API_VERSION);
  ort_api = api ? api : base->get_api(1);
  if (!api) return fail(ORT_FAIL, "this artifact needs ONNX Runtime 1.17 or newer.");
  if (!kiln_library.plan_count) return NULL;
  pthread_mutex_lock(&registration_lock);
  Status *status = domain ? NULL : make_domain();
  pthread_mutex_unlock(&registration_lock);
  return status ? status : ort_add_domain(options, domain);
}
