/* Turns a frame's steps into kernel launches: on its stream, or as the nodes of a graph.
 *
 * Graphs are built from nodes, because another thread that synchronises the device would spoil a capture. */
#include "workspace.h"

static bool has_work(const Frame *frame, int step) {
  const Step *steps = frame->plan->steps;
  return frame->sizes[steps[step].work] > 0 && frame->sizes[steps[step].tasks] > 0;
}

bool next_launch(Launch *at) {
  const Plan *plan = at->frame->plan;
  while (at->run < plan->run_count) {
    const Run *run = &plan->runs[at->run];
    int end = at->run_start + run->step_count;
    bool is_over = at->iteration >= at->frame->sizes[run->iterations] || is_in_place(at->frame, run);
    if (is_over) at->run++, at->run_start = at->next = end, at->iteration = 0;
    else if (at->next == end) at->next = at->run_start, at->iteration++;
    else if (has_work(at->frame, at->step = at->next++)) return true;
  }
  return false;
}

int argument_count(const Launch *launch) { return 1 + launch->frame->plan->steps[launch->step].operand_count; }

KernelNode describe_launch(const Launch *launch, int64_t *values, void **arguments) {
  const Frame *frame = launch->frame;
  const Step *step = &frame->plan->steps[launch->step];
  values[0] = frame->workspace->flags;
  frame_arguments(frame, step, launch->iteration, values + 1);
  for (int i = 0; i < argument_count(launch); i++) arguments[i] = &values[i];
  return (KernelNode){.function = frame->device->functions[launch->step],
                      .grid = {frame->sizes[step->tasks], 1, 1},
                      .block = {step->threads, 1, 1},
                      .shared_bytes = frame->sizes[step->scratch],
                      .arguments = arguments};
}

static bool can_overlap(const Frame *frame) {
  return frame->device->target->overlaps_launches && driver.cuGraphAddDependencies_v2;
}

static Status *launch_one(const Launch *launch, bool overlaps) {
  int64_t values[argument_count(launch)];
  void *arguments[argument_count(launch)], *stream = launch->frame->workspace->stream;
  KernelNode node = describe_launch(launch, values, arguments);
  if (!overlaps)
    return CUDA(cuLaunchKernel, node.function, node.grid[0], 1, 1, node.block[0], 1, 1, node.shared_bytes, stream, arguments, NULL);
  LaunchAttribute early = {.name = PROGRAMMATIC_LAUNCH, .value = 1};
  LaunchConfig config = {{node.grid[0], 1, 1}, {node.block[0], 1, 1}, node.shared_bytes, stream, &early, 1};
  return CUDA(cuLaunchKernelEx, &config, node.function, arguments, NULL);
}

Status *launch_all(const Frame *frame, bool is_captured) {
  bool overlaps = false;
  for (Launch launch = {frame}; next_launch(&launch); overlaps = is_captured && can_overlap(frame))
    TRY(launch_one(&launch, overlaps));
  return NULL;
}

#define EXTEND(chain, name, ...) \
  if (!(chain)->result) (chain)->result = driver.name(__VA_ARGS__), (chain)->function = #name

static void begin(Chain *chain) {
  if (!chain->graph) EXTEND(chain, cuGraphCreate, &chain->graph, 0);
}

void chain_add_launch(Chain *chain, const Launch *launch) {
  int64_t values[argument_count(launch)];
  void *arguments[argument_count(launch)], *before = chain->last;
  KernelNode node = describe_launch(launch, values, arguments);
  bool overlaps = chain->ends_in_kernel && can_overlap(launch->frame);
  bool follows = before && !overlaps;
  begin(chain);
  EXTEND(chain, cuGraphAddKernelNode_v2, &chain->last, chain->graph, follows ? &before : NULL, follows, &node);
  Edge edge = {.from_port = PROGRAMMATIC, .type = PROGRAMMATIC};
  if (overlaps) { EXTEND(chain, cuGraphAddDependencies_v2, chain->graph, &before, &chain->last, &edge, 1); }
  chain->ends_in_kernel = true;
}

void chain_add_event(Chain *chain, void *event) {
  void *before = chain->last;
  begin(chain);
  EXTEND(chain, cuGraphAddEventRecordNode, &chain->last, chain->graph, before ? &before : NULL, before != NULL, event);
  chain->ends_in_kernel = false;
}

void chain_finish(Chain *chain) {
  void *executable = NULL;
  begin(chain);
  EXTEND(chain, cuGraphInstantiateWithFlags, &executable, chain->graph, 0);
  if (!chain->result) chain->executable = executable;
}

void chain_free(Chain *chain) {
  if (chain->executable) driver.cuGraphExecDestroy(chain->executable);
  if (chain->graph) driver.cuGraphDestroy(chain->graph);
}
