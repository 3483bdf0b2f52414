/* A graph that remembers each node's grid and arguments, and updates those that a call has changed.
 *
 * So it survives tensors and working memory that move, and sizes that change. An update leaves queued launches as they were. */
#include <stdlib.h>
#include <string.h>

#include "workspace.h"

typedef struct {
  void *handle;
  int step;
  unsigned blocks;
  int64_t *values;
} GraphNode;

struct Replay {
  Chain chain;
  int count;
  GraphNode nodes[]; /* and then their values */
};

void replay_free(Replay *replay) {
  if (replay) chain_free(&replay->chain);
  free(replay);
}

Status *replay_new(const Frame *frame, Replay **result) {
  int count = 0, value_count = 0;
  for (Launch launch = {frame}; next_launch(&launch); count++) value_count += argument_count(&launch);
  Replay *replay = calloc(1, sizeof *replay + count * sizeof(GraphNode) + value_count * sizeof(int64_t));
  if (!replay) return out_of_memory();
  int64_t *values = (int64_t *)(replay->nodes + count);
  for (Launch launch = {frame}; next_launch(&launch); values += argument_count(&launch)) {
    void *arguments[argument_count(&launch)];
    chain_add_launch(&replay->chain, &launch);
    unsigned blocks = describe_launch(&launch, values, arguments).grid[0];
    replay->nodes[replay->count++] = (GraphNode){replay->chain.last, launch.step, blocks, values};
  }
  chain_finish(&replay->chain);
  Chain chain = replay->chain;
  if (chain.result) replay_free(replay);
  *result = chain.result ? NULL : replay;
  return chain.result == OUT_OF_DEVICE_MEMORY ? NULL : driver_status(chain.result, chain.function);
}

bool replay_fits(const Replay *replay, const Frame *frame) {
  int count = 0;
  for (Launch launch = {frame}; next_launch(&launch); count++)
    if (count == replay->count || replay->nodes[count].step != launch.step) return false;
  return count == replay->count;
}

static Status *update(void *executable, GraphNode *node, const Launch *launch) {
  int64_t values[argument_count(launch)];
  void *arguments[argument_count(launch)];
  KernelNode wanted = describe_launch(launch, values, arguments);
  if (wanted.grid[0] == node->blocks && !memcmp(values, node->values, sizeof values)) return NULL;
  TRY(CUDA(cuGraphExecKernelNodeSetParams_v2, executable, node->handle, &wanted));
  node->blocks = wanted.grid[0];
  memcpy(node->values, values, sizeof values);
  return NULL;
}

Status *replay_launch(Replay *replay, const Frame *frame) {
  GraphNode *node = replay->nodes;
  for (Launch launch = {frame}; next_launch(&launch); node++) TRY(update(replay->chain.executable, node, &launch));
  return CUDA(cuGraphLaunch, replay->chain.executable, frame->workspace->stream);
}
