/* Keeps a CUDA graph for each of the most recently used shapes.
 *
 * Building a graph costs more than launching its kernels, so a shape gets one only at its second call. */
#include <stdlib.h>
#include <string.h>

#include "workspace.h"

/* A recent kind of call. Its key is the inputs' shapes, and for each output whether it is bound in place. */
typedef struct {
  int64_t *key, last_call; /* 0 if the entry is free */
  void *graph;
} Recent;

/* A graph holds addresses, so it serves one generation of one lane's memory. Who has the lane has the cache. */
struct GraphCache {
  GraphCache *next;
  const Lane *lane;
  int64_t generation, calls;
  Recent recent[MOST_SHAPES];
  int64_t keys[];
};

static void drop_graph(Recent *entry) {
  if (entry->graph) driver.cuGraphExecDestroy(entry->graph);
  entry->graph = NULL;
}

static void drop_graphs(GraphCache *cache) {
  for (int i = 0; i < MOST_SHAPES; i++) drop_graph(&cache->recent[i]);
}

void free_graph_caches(Device *device) {
  for (GraphCache *cache; (cache = device->graph_caches); free(cache)) {
    drop_graphs(cache);
    device->graph_caches = cache->next;
  }
}

static int graph_key_length(const Plan *plan) { return shape_length(plan, plan->input_count) + plan->output_count; }

/* Null if there is no memory for one. */
static GraphCache *cache_of_lane(const Frame *frame) {
  Device *device = frame->device;
  const Lane *lane = frame->workspace->lane;
  int length = graph_key_length(frame->plan);
  os_lock(&device->lock);
  GraphCache *cache = device->graph_caches;
  while (cache && cache->lane != lane) cache = cache->next;
  if (!cache && (cache = calloc(1, sizeof *cache + MOST_SHAPES * length * sizeof(int64_t)))) {
    for (int i = 0; i < MOST_SHAPES; i++) cache->recent[i].key = cache->keys + i * length;
    cache->lane = lane;
    cache->next = device->graph_caches;
    device->graph_caches = cache;
  }
  os_unlock(&device->lock);
  return cache;
}

/* The entry of this kind of call, or null if it is new. It then replaces the least recently used. */
static Recent *recall(GraphCache *cache, const Frame *frame) {
  const Plan *plan = frame->plan;
  int64_t key[graph_key_length(plan)], shapes = shape_length(plan, plan->input_count);
  memset(key, 0, sizeof key);
  memcpy(key, frame->shapes, shapes * sizeof *key);
  for (const Run *run = plan->runs; run < plan->runs + plan->run_count; run++)
    if (is_in_place(frame, run)) key[shapes + run->output] = 1;
  Recent *oldest = cache->recent;
  for (Recent *entry = cache->recent; entry < cache->recent + MOST_SHAPES; entry++) {
    if (entry->last_call && !memcmp(entry->key, key, sizeof key)) return entry->last_call = ++cache->calls, entry;
    if (entry->last_call < oldest->last_call) oldest = entry;
  }
  drop_graph(oldest);
  memcpy(oldest->key, key, sizeof key);
  oldest->last_call = ++cache->calls;
  return NULL;
}

/* A graph takes memory for each node, and a loop's iterations have no bound. */
static bool suits_a_graph(const Frame *frame) {
  int count = 0;
  for (Launch launch = {frame}; count <= MOST_GRAPH_NODES && next_launch(&launch);) count++;
  return 0 < count && count <= MOST_GRAPH_NODES;
}

Status *launch_or_replay(Frame *frame) {
  GraphCache *cache = cache_of_lane(frame);
  if (!cache) return out_of_memory();
  if (cache->generation != cache->lane->generation) drop_graphs(cache);
  cache->generation = cache->lane->generation;
  Recent *entry = recall(cache, frame);
  if (entry && !entry->graph && suits_a_graph(frame)) {
    Chain chain = {0};
    for (Launch launch = {frame}; next_launch(&launch);) chain_add_launch(&chain, &launch);
    entry->graph = chain_finish(&chain);
    if (chain.result != OUT_OF_DEVICE_MEMORY) TRY(driver_status(chain.result, chain.function));
  }
  return entry && entry->graph ? CUDA(cuGraphLaunch, entry->graph, cache->lane->stream) : launch_all(frame);
}
