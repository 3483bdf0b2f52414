/* Keeps a CUDA graph for each of the most recently used shapes.
 *
 * Building a graph costs more than launching its kernels, so a shape gets one only at its second call. */
#include <string.h>

#include "workspace.h"

static void drop_graph(Recent *entry) {
  if (entry->graph) driver.cuGraphExecDestroy(entry->graph);
  entry->graph = NULL;
}

void drop_graphs(Workspace *space) {
  for (int i = 0; i < MOST_SHAPES; i++) drop_graph(&space->recent[i]);
}

int graph_key_length(const Plan *plan) { return shape_length(plan, plan->input_count) + plan->output_count; }

/* The entry of this kind of call, or null if it is new. It then replaces the least recently used. */
static Recent *recall(Frame *frame) {
  const Plan *plan = frame->plan;
  Workspace *space = frame->workspace;
  int64_t key[graph_key_length(plan)], shapes = shape_length(plan, plan->input_count);
  memset(key, 0, sizeof key);
  memcpy(key, frame->shapes, shapes * sizeof *key);
  for (const Run *run = plan->runs; run < plan->runs + plan->run_count; run++)
    if (is_in_place(frame, run)) key[shapes + run->output] = 1;
  Recent *oldest = space->recent;
  for (Recent *entry = space->recent; entry < space->recent + MOST_SHAPES; entry++) {
    if (entry->last_call && !memcmp(entry->key, key, sizeof key)) return entry->last_call = ++space->calls, entry;
    if (entry->last_call < oldest->last_call) oldest = entry;
  }
  drop_graph(oldest);
  memcpy(oldest->key, key, sizeof key);
  oldest->last_call = ++space->calls;
  return NULL;
}

/* A graph takes memory for each node, and a loop's iterations have no bound. */
static bool suits_a_graph(const Frame *frame) {
  int count = 0;
  for (Launch launch = {frame}; count <= MOST_GRAPH_NODES && next_launch(&launch);) count++;
  return 0 < count && count <= MOST_GRAPH_NODES;
}

Status *launch_or_replay(Frame *frame) {
  Recent *entry = recall(frame);
  if (entry && !entry->graph && suits_a_graph(frame)) {
    Chain chain = {0};
    for (Launch launch = {frame}; next_launch(&launch);) chain_add_launch(&chain, &launch);
    entry->graph = chain_finish(&chain);
    if (chain.result != OUT_OF_DEVICE_MEMORY) TRY(driver_status(chain.result, chain.function));
  }
  return entry && entry->graph ? CUDA(cuGraphLaunch, entry->graph, frame->workspace->stream) : launch_all(frame);
}
