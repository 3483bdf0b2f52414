/* What the host keeps for a GPU, and the parts of a call: transfers.c, launches.c, graphs.c and timing.c. */
#pragma once
#include "driver.h"

enum { MOST_SHAPES = 32, MOST_GRAPH_NODES = 2048 };

struct Device {
  bool poisons; /* whether a call first overwrites what earlier ones left, so that checks cannot pass on that */
  void *context, *module, **functions;
  Lock lock;
  DeviceAddress weights;
};

/* A recent kind of call. Its key is the inputs' shapes, and for each output whether it is bound in place. */
typedef struct {
  int64_t *key, last_call; /* 0 if the entry is free */
  void *graph;
} Recent;

/* Device memory holds the inputs, the fault flags, the outputs and the arena, in that order. So one transfer
 * brings the inputs and clears the flags, and one takes back the flags and the outputs. */
struct Workspace {
  void *stream;
  DeviceAddress memory;
  char *staging; /* pinned */
  int64_t memory_size, staging_size;
  int64_t flags_offset, arena_offset;
  void **events; /* null unless profiling */
  int64_t calls;
  Recent recent[MOST_SHAPES];
  DeviceAddress ports[]; /* of the inputs, and then of the outputs */
};

Status *reserve_staging(Workspace *space);
Status *upload_inputs(Frame *frame, Call *call);
Status *copy_caches_in_place(const Frame *frame);
Status *download_outputs(Frame *frame, Call *call, int32_t *faults); /* waits for the stream */

/* A call's launches in order, with loops unrolled and empty steps left out. Start from {frame}. */
typedef struct {
  const Frame *frame;
  int step;
  int64_t iteration;
  int run, run_start, next; /* where the walk goes on */
} Launch;
bool next_launch(Launch *launch);
Status *launch_all(const Frame *frame);

/* A graph whose nodes run one after another. Start from {0}. After a failure, additions do nothing. */
typedef struct {
  void *graph, *last;
  int result;
  const char *function; /* the one that gave `result` */
} Chain;
void chain_add_launch(Chain *chain, const Launch *launch);
void chain_add_event(Chain *chain, void *event);
void *chain_finish(Chain *chain); /* an executable graph; null after a failure */

int graph_key_length(const Plan *plan);
Status *launch_or_replay(Frame *frame);
void drop_graphs(Workspace *space);

Status *launch_timed(Frame *frame);
void drop_events(Workspace *space);
