/* What the host keeps for a GPU, and the parts of a call: lanes.c, transfers.c, launches.c, graphs.c and timing.c. */
#pragma once
#include "driver.h"

enum { MOST_SHAPES = 32, MOST_GRAPH_NODES = 2048 };

/* What one running call has to itself. Between calls, any partition may have it. */
typedef struct Lane {
  struct Lane *next_idle;
  void *context, *stream;
  DeviceAddress memory;
  char *staging; /* pinned */
  int64_t memory_size, staging_size;
  int64_t generation; /* goes up whenever `memory` is freed */
  int64_t review_period, recent_calls, recent_peak;
} Lane;

void lanes_retain(void);
void lanes_release(void); /* the last user frees them all */
Status *lane_take(void *context, Lane **result);
void lane_give_back(Lane *lane); /* once its stream is idle */
Status *lane_reserve(Lane *lane, int64_t size);
void free_staging(Lane *lane);

typedef struct GraphCache GraphCache;

struct Device {
  const Target *target;
  bool poisons; /* whether a call first overwrites what earlier ones left, so that checks cannot pass on that */
  void *context, *module, **functions;
  Lock lock;
  DeviceAddress weights;
  GraphCache *graph_caches; /* one for each lane that the node has run on */
};

/* Device memory holds the inputs, the fault flags, the outputs and the arena, in that order. So one transfer
 * brings the inputs and clears the flags, and one takes back the flags and the outputs. */
struct Workspace {
  Lane *lane; /* during a call */
  int64_t flags_offset, arena_offset, size;
  void **events; /* null unless profiling */
  int64_t port_offsets[]; /* of the inputs, and then of the outputs */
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
  bool ends_in_kernel;
  int result;
  const char *function; /* the one that gave `result` */
} Chain;
void chain_add_launch(Chain *chain, const Launch *launch);
void chain_add_event(Chain *chain, void *event);
void *chain_finish(Chain *chain); /* an executable graph; null after a failure */

Status *launch_or_replay(Frame *frame);
void free_graph_caches(Device *device);

Status *launch_timed(Frame *frame);
void drop_events(Workspace *space);
