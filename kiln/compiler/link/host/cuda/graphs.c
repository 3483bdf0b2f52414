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

/* The entry of the frame's shapes, or null if they are new. They then replace the least recently used. */
static Recent *recall(Frame *frame) {
  Workspace *space = frame->workspace;
  size_t size = shape_length(frame->plan, frame->plan->input_count) * sizeof(int64_t);
  Recent *oldest = space->recent;
  for (Recent *entry = space->recent; entry < space->recent + MOST_SHAPES; entry++) {
    if (entry->last_call && !memcmp(entry->shapes, frame->shapes, size)) return entry->last_call = ++space->calls, entry;
    if (entry->last_call < oldest->last_call) oldest = entry;
  }
  drop_graph(oldest);
  memcpy(oldest->shapes, frame->shapes, size);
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
