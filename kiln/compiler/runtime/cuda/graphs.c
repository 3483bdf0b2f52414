/* Chooses the graph that a call replays, if any. Building one costs more than launching, so it waits for a second call.
 *
 * Each recent shape has a graph, which then needs few updates. A new shape, as every step of a decoder is, takes
 * the one that is kept for its sequence of steps. Keys are hashes; a graph itself checks that it fits. */
#include <stdlib.h>

#include "workspace.h"

enum { MOST_SHAPES = 32, MOST_SEQUENCES = 4 };

typedef struct {
  uint64_t key;
  int64_t last_call; /* 0 if the entry is free */
  Replay *replay;
} Recent;

/* A graph does not run beside itself, so each lane has its own. Who has the lane has the cache. */
struct GraphCache {
  GraphCache *next;
  const Lane *lane;
  int64_t calls;
  Recent shapes[MOST_SHAPES], sequences[MOST_SEQUENCES];
};

void free_graph_caches(Device *device) {
  for (GraphCache *cache; (cache = device->graph_caches); free(cache)) {
    for (int i = 0; i < MOST_SHAPES; i++) replay_free(cache->shapes[i].replay);
    for (int i = 0; i < MOST_SEQUENCES; i++) replay_free(cache->sequences[i].replay);
    device->graph_caches = cache->next;
  }
}

/* Null if there is no memory for one. */
static GraphCache *cache_of_lane(const Frame *frame) {
  Device *device = frame->device;
  const Lane *lane = frame->workspace->lane;
  os_lock(&device->lock);
  GraphCache *cache = device->graph_caches;
  while (cache && cache->lane != lane) cache = cache->next;
  if (!cache && (cache = calloc(1, sizeof *cache))) {
    cache->lane = lane;
    cache->next = device->graph_caches;
    device->graph_caches = cache;
  }
  os_unlock(&device->lock);
  return cache;
}

static uint64_t mix(uint64_t hash, uint64_t value) { return (hash + value + 1) * 0x9e3779b97f4a7c15; }

static uint64_t shape_key(const Frame *frame) {
  const Plan *plan = frame->plan;
  uint64_t key = 0;
  for (int i = shape_length(plan, plan->input_count); i--;) key = mix(key, frame->shapes[i]);
  for (const Run *run = plan->runs; run < plan->runs + plan->run_count; run++)
    if (is_in_place(frame, run)) key = mix(key, run->output);
  return key;
}

/* False if the call does not suit a graph. That takes memory for each node, and a loop's iterations have no bound. */
static bool sequence_key(const Frame *frame, uint64_t *key) {
  int count = 0;
  *key = 0;
  for (Launch launch = {frame}; count <= MOST_GRAPH_NODES && next_launch(&launch); count++) *key = mix(*key, launch.step);
  return 0 < count && count <= MOST_GRAPH_NODES;
}

/* The entry with this key, or null if it is new. It then replaces the least recently used. */
static Recent *recall(Recent *entries, int count, uint64_t key, int64_t call) {
  Recent *oldest = entries;
  for (Recent *entry = entries; entry < entries + count; entry++) {
    if (entry->last_call && entry->key == key) return entry->last_call = call, entry;
    if (entry->last_call < oldest->last_call) oldest = entry;
  }
  replay_free(oldest->replay);
  *oldest = (Recent){key, call};
  return NULL;
}

Status *launch_or_replay(Frame *frame) {
  GraphCache *cache = cache_of_lane(frame);
  if (!cache) return out_of_memory();
  Recent *entry = recall(cache->shapes, MOST_SHAPES, shape_key(frame), ++cache->calls);
  if (!entry || !entry->replay) {
    uint64_t key;
    if (!sequence_key(frame, &key)) return launch_all(frame, false);
    if (!entry) entry = recall(cache->sequences, MOST_SEQUENCES, key, cache->calls);
    if (entry && !entry->replay) TRY(replay_new(frame, &entry->replay));
  }
  bool replays = entry && entry->replay && replay_fits(entry->replay, frame);
  return replays ? replay_launch(entry->replay, frame) : launch_all(frame, false);
}
