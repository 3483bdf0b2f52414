/* Presents each partition, and the guard, to ONNX Runtime as a custom op.
 *
 * A GPU's library has each op twice, under one name, and the session's providers decide which runs. */
#include <stdlib.h>

#include "api.h"
#include "core/node.h"

void *const *ort_api;
void *ort_cpu_memory;

/* ONNX Runtime's op description at API version 17, by slot; the plan rides behind it. */
enum {
  VERSION = 0, NAME = 2, PROVIDER = 3, INPUT_TYPE = 4, INPUT_COUNT = 5, OUTPUT_TYPE = 6, OUTPUT_COUNT = 7, DESTROY = 9,
  INPUT_KIND = 10, OUTPUT_KIND = 11, INPUT_MEMORY = 12, CREATE = 17, COMPUTE = 18, SLOT_COUNT = 22
};
typedef struct { void *slots[SLOT_COUNT]; const Plan *plan; bool is_resident; } Op;

static Status *create(const Op *op, const void *api, const Attributes *attributes, Node **result) {
  return node_open(op->plan, op->is_resident, attributes, result);
}

/* After a plan's own inputs comes an optional one: the guard's clock. */
static bool is_clock(const Op *op, size_t i) { return i == op->plan->input_count; }
static const char *name(const Op *op) { return op->plan->op_type; }
static int input_type(const Op *op, size_t i) { return is_clock(op, i) ? ORT_INT64 : op->plan->inputs[i].element_type; }
static int input_kind(const Op *op, size_t i) { return is_clock(op, i) ? ORT_OPTIONAL : 0; }
static int output_type(const Op *op, size_t i) { return op->plan->outputs[i].element_type; }
static size_t input_count(const Op *op) { return op->plan->input_count + 1; }
static size_t output_count(const Op *op) { return op->plan->output_count; }
static int output_kind(const Op *op, size_t i) { return 0; }
static const char *provider(const Op *op) { return op->is_resident ? "CUDAExecutionProvider" : NULL; }

/* ONNX Runtime moves a tensor to where it is asked for, even if only its shape is read. So that is asked for on the
 * device too, where its other readers have it. */
static int input_memory(const Op *op, size_t i) {
  bool is_on_host = is_clock(op, i) || op->plan->inputs[i].stays_on_host;
  return op->is_resident && is_on_host ? ORT_HOST_INPUT_MEMORY : ORT_DEFAULT_MEMORY;
}

static Lock registration_lock;
static void *domain;
static Op *ops;

static bool has_kernels(void) {
  for (int i = 0; i < kiln_library.targets->plan_count; i++)
    if (kiln_library.targets->plans[i].step_count) return true;
  return false;
}

static Status *add_ops(void *domain, Op pair[2], const Plan *plan, Status *(*compute)(Node *, Call *)) {
  for (int is_resident = 0; is_resident <= device_has_own_memory; is_resident++) {
    pair[is_resident] = (Op){{[VERSION] = (void *)ORT_API_VERSION, [NAME] = name, [PROVIDER] = provider,
                              [INPUT_TYPE] = input_type, [INPUT_COUNT] = input_count, [OUTPUT_TYPE] = output_type,
                              [OUTPUT_COUNT] = output_count, [DESTROY] = node_close, [INPUT_KIND] = input_kind,
                              [OUTPUT_KIND] = output_kind, [INPUT_MEMORY] = input_memory, [CREATE] = create,
                              [COMPUTE] = compute},
                             plan, is_resident};
    TRY(ort_add_op(domain, &pair[is_resident]));
  }
  return NULL;
}

static Status *make_domain(void) {
  if (has_kernels()) TRY(device_check());
  if (!ort_cpu_memory) TRY(ort_create_cpu_memory_info(ORT_ARENA_ALLOCATOR, ORT_DEFAULT_MEMORY, &ort_cpu_memory));
  const Target *first = kiln_library.targets;
  if (!ops && !(ops = calloc(2 * (first->plan_count + 1), sizeof *ops))) return out_of_memory();
  void *made;
  TRY(ort_create_domain(kiln_library.domain, &made));
  Status *status = kiln_library.guard ? add_ops(made, ops, kiln_library.guard, guard_compute) : NULL;
  for (int i = 0; !status && i < first->plan_count; i++)
    status = add_ops(made, &ops[2 * (i + 1)], &first->plans[i], partition_compute);
  if (status) return ort_release_domain(made), status;
  domain = made;
  return NULL;
}

/* Sessions keep pointers into the domain, and keep the library loaded for as long. */
__attribute__((destructor)) static void release_domain(void) {
  if (domain) ort_release_domain(domain);
  if (ort_cpu_memory) ort_release_memory_info(ort_cpu_memory);
  free(ops);
}

typedef struct { void *const *(*get_api)(uint32_t version); } ApiBase;

__attribute__((visibility("default"))) Status *RegisterCustomOps(void *options, const ApiBase *base) {
  void *const *api = base->get_api(ORT_API_VERSION);
  ort_api = api ? api : base->get_api(1);
  if (!api) return fail(FAILED, "this artifact needs ONNX Runtime 1.17 or newer.");
  if (!kiln_library.targets->plan_count && !kiln_library.guard) return NULL;
  os_lock(&registration_lock);
  Status *status = domain ? NULL : make_domain();
  os_unlock(&registration_lock);
  return status ? status : ort_add_domain(options, domain);
}
