/* What the host keeps for a GPU, and the parts of a call. */
#pragma once
#include "driver.h"

enum { ALIGNMENT = 256, MOST_GRAPH_NODES = 2048 };

/* lanes.c: what one running call has to itself. Between calls, any partition may have it. */
typedef struct Lane {
  struct Lane *next_idle;
  void *context, *stream;
  DeviceAddress memory;
  char *staging; /* pinned */
  int64_t memory_size, staging_size;
  int64_t review_period, recent_calls, recent_peak;
  bool is_resident; /* then the stream is that of its latest call, and it has the rest */
  void *done;       /* an event after that call's work */
  int32_t *faults;  /* in pinned memory, which kernels write directly */
  DeviceAddress faults_on_device;
} Lane;

void lanes_retain(void);
void lanes_release(void); /* the last user frees them all */
Status *lane_take(void *context, Lane **result);
Status *lane_take_for_stream(void *context, void *stream, Lane **result);
Status *lane_give_back(Lane *lane, Status *outcome); /* passes a failure on */
Status *lane_reserve(Lane *lane, int64_t size);
void free_staging(Lane *lane);

typedef struct GraphCache GraphCache;
typedef struct Captured Captured;

struct Device {
  const Plan *plan; /* in the first target */
  bool is_resident;
  bool poisons;   /* whether a call first overwrites what earlier ones left, so that checks cannot pass on that */
  char level[32]; /* the target that the settings ask for, if any */
  Lock lock;
  const Target *target;
  void *context, *module, **functions; /* the last is null until the kernels are loaded */
  DeviceAddress weights;
  GraphCache *graph_caches; /* one for each lane that the node has run on */
  Captured *captured;
};

struct Workspace {
  Lane *lane; /* these four hold during a call */
  void *stream;
  DeviceAddress memory, flags;
  int64_t flags_offset, arena_offset, size;
  void **events;          /* null unless profiling */
  int64_t port_offsets[]; /* in `memory`, of the inputs and then of the outputs */
};

/* weights.c */
Status *weights_retain(const Frame *frame); /* sets those of its device, in the first call */
void weights_release(DeviceAddress weights);

/* staged.c and resident.c: a call whose tensors are on the host, and one whose tensors are on the GPU. */
Status *run_staged(Frame *frame, Call *call, int32_t *faults);
Status *run_resident(Frame *frame, Call *call, int32_t *faults);
void free_captured(Device *device);

/* device.c: what both do. */
Status *poison(const Frame *frame, DeviceAddress start, int64_t size);
Status *copy_on_device(const Frame *frame, DeviceAddress to, DeviceAddress from, int64_t size);
Status *copy_caches_in_place(const Frame *frame);

/* transfers.c */
Status *reserve_staging(Workspace *space);
Status *upload_inputs(Frame *frame, Call *call);
Status *download_outputs(Frame *frame, Call *call, int32_t *faults); /* waits for the stream */

/* launches.c: a call's launches in order, with loops unrolled and empty steps left out. Start from {frame}. */
typedef struct {
  const Frame *frame;
  int step;
  int64_t iteration;
  int run, run_start, next; /* where the walk goes on */
} Launch;
bool next_launch(Launch *launch);
int argument_count(const Launch *launch);
/* `values` and `arguments` each take argument_count items. The driver copies them. */
KernelNode describe_launch(const Launch *launch, int64_t *values, void **arguments);
Status *launch_all(const Frame *frame, bool is_captured);

/* A graph whose nodes run one after another. Start from {0}. After a failure, additions do nothing. */
typedef struct {
  void *graph, *last, *executable;
  bool ends_in_kernel;
  int result;
  const char *function; /* the one that gave `result` */
} Chain;
void chain_add_launch(Chain *chain, const Launch *launch);
void chain_add_event(Chain *chain, void *event);
void chain_finish(Chain *chain);
void chain_free(Chain *chain);

/* replays.c: a graph for any call that launches the same steps. */
typedef struct Replay Replay;
Status *replay_new(const Frame *frame, Replay **result); /* null if the GPU has no memory for it */
bool replay_fits(const Replay *replay, const Frame *frame);
Status *replay_launch(Replay *replay, const Frame *frame);
void replay_free(Replay *replay);

/* graphs.c */
Status *launch_or_replay(Frame *frame);
void free_graph_caches(Device *device);

/* timing.c */
Status *launch_timed(Frame *frame);
void drop_events(Workspace *space);
