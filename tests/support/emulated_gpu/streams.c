/* Streams and events. A stream does its work only when something waits for it, and then no more than that needs.
 * So a host that reuses a buffer too early, or on another stream, gets wrong values. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "queues.h"

int runtime_streams_do_nothing; /* tests set this */
/* Tests read these. Waits are the host's, through the driver. */
int overlapped_launches, early_reads, kernel_launches, waits;

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
#define LOCKED(result) ({ pthread_mutex_lock(&lock); int outcome = (result); pthread_mutex_unlock(&lock); outcome; })

static Queue default_streams[MOST_DEVICES] = {{.device = 0}, {.device = 1}, {.device = 2}, {.device = 3}}, *streams;
static int captures;
static _Thread_local int capture_mode;

static Queue *or_default(Queue *stream) { return stream ? stream : &default_streams[current_device() < 0 ? 0 : current_device()]; }

static int push(Queue *queue, Command command) {
  if (current_device() != queue->device) return current_device() < 0 ? NO_CONTEXT : WRONG_CONTEXT;
  if (queue->capture) queue = queue->capture;
  queue->commands = realloc(queue->commands, (queue->count + 1) * sizeof command);
  return queue->commands[queue->count++] = command, 0;
}
int append(Queue *queue, Command command) { return LOCKED(push(or_default(queue), command)); }

/* Every thread must wait, and before that may read only weights. */
static int run_kernel(const Command *command) {
  overlap = (Overlap){0};
  int error = run_grid(command->function->launcher, command->blocks, command->threads, command->shared_bytes, command->arguments);
  if (error || command->order != OVERLAPPED) return error;
  overlapped_launches++, early_reads += overlap.early_reads > 0;
  if (overlap.waited != (long)command->blocks * command->threads) return strcpy(grid_fault, "a thread did not wait"), INVALID;
  if (overlap.early_reads && !is_uploaded(overlap.lowest, overlap.highest)) return strcpy(grid_fault, "a read came before the wait"), INVALID;
  return 0;
}

static int run_until(Queue *stream, size_t position);

static int execute(const Command *command) {
  const int64_t *arguments = command->arguments;
  struct timespec now;
  switch (command->kind) {
    case KERNEL: return run_kernel(command);
    case COPY: return memcpy((void *)arguments[0], (void *)arguments[1], arguments[2]), 0;
    case FILL: return memset((void *)arguments[0], arguments[1], arguments[2]), 0;
    case WAIT: return run_until((Queue *)arguments[0], arguments[1]);
    case TIME:
      clock_gettime(CLOCK_MONOTONIC, &now);
      return ((Event *)arguments[0])->milliseconds = 1e3 * now.tv_sec + 1e-6 * now.tv_nsec, 0;
  }
}

static int run_until(Queue *stream, size_t position) {
  while (stream->dropped + stream->done < position) {
    Command command = stream->commands[stream->done++];
    int is_lost = command.kind == KERNEL && stream->is_the_runtimes && runtime_streams_do_nothing;
    if (!stream->error && !is_lost) stream->error = execute(&command);
  }
  return stream->error;
}

static int drain(Queue *stream) {
  if (stream->capture) return CAPTURING;
  int error = run_until(stream, stream->dropped + stream->count);
  stream->dropped += stream->count;
  return stream->count = stream->done = stream->error = 0, error;
}
int finish(Queue *stream) { return LOCKED(drain(or_default(stream))); }

int finish_all(void) {
  int error = finish(NULL);
  for (Queue *stream = streams; stream; stream = stream->next_stream) error |= finish(stream);
  return error;
}

int cuStreamCreate(Queue **stream, unsigned flags) {
  if (current_device() < 0) return NO_CONTEXT;
  *stream = calloc(1, sizeof(Queue));
  return LOCKED((**stream = (Queue){.device = current_device(), .next_stream = streams}, streams = *stream, 0));
}
int cuStreamDestroy_v2(Queue *stream) { return finish(stream); } /* events may still name it */
int cuStreamSynchronize(Queue *stream) { return waits++, finish(stream); }
int cuCtxSynchronize(void) { return waits++, finish_all(); }
int cuStreamGetCtx(Queue *stream, int **context) { return cuDevicePrimaryCtxRetain(context, or_default(stream)->device); }

int cuStreamIsCapturing(Queue *stream, int *status) { return *status = or_default(stream)->capture != NULL, 0; }
int cuStreamBeginCapture_v2(Queue *stream, int mode) { return captures++, cuGraphCreate(&stream->capture, 0); }
int cuStreamEndCapture(Queue *stream, Queue **graph) { return captures--, *graph = stream->capture, stream->capture = NULL, 0; }
int cuThreadExchangeStreamCaptureMode(int *mode) {
  int old = capture_mode;
  return capture_mode = *mode, *mode = old, 0;
}
int spoils_a_capture(void) { return captures && capture_mode != 2; }

int describe_kernel(const KernelNode *node, int device, Command *command) {
  *command = (Command){KERNEL, node->function, node->grid[0], node->block[0], node->shared_bytes};
  int count = node->function->launcher(NULL), is_flat = node->grid[1] * node->grid[2] * node->block[1] * node->block[2] == 1;
  if (!is_flat || node->extra || count > MOST_ARGUMENTS || node->shared_bytes > node->function->shared_limit) return INVALID;
  for (int i = 0; i < count; i++) command->arguments[i] = *(int64_t *)node->arguments[i];
  return node->function->device == device ? 0 : WRONG_CONTEXT;
}

static int launch(const KernelNode *node, Queue *stream, int order) {
  Command command;
  int error = describe_kernel(node, or_default(stream)->device, &command);
  command.order = order;
  return kernel_launches++, error ? error : append(stream, command);
}
int cuLaunchKernel(Function *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, Queue *stream, void **arguments, void **extra) {
  return launch(&(KernelNode){function, {gx, gy, gz}, {bx, by, bz}, shared, arguments, extra}, stream, ORDERED);
}

/* Only with the one attribute that lets a kernel start early. */
typedef struct { unsigned grid[3], block[3], shared_bytes; Queue *stream; int *attributes; unsigned count; } LaunchConfig;
int cuLaunchKernelEx(const LaunchConfig *config, Function *function, void **arguments, void **extra) {
  if (config->count != 1 || config->attributes[0] != 6 || config->attributes[2] != 1 || architecture() < 90) return NOT_SUPPORTED;
  KernelNode node = {function, .shared_bytes = config->shared_bytes, arguments, extra};
  memcpy(node.grid, config->grid, sizeof node.grid), memcpy(node.block, config->block, sizeof node.block);
  return launch(&node, config->stream, OVERLAPPED);
}

int cuEventCreate(Event **event, unsigned flags) { return live_allocations++, !(*event = calloc(1, sizeof(Event))); }
int cuEventDestroy_v2(Event *event) { return live_allocations--, free(event), 0; }
int cuEventRecord(Event *event, Queue *stream) {
  event->stream = stream = or_default(stream);
  return LOCKED((event->position = stream->dropped + stream->count, 0));
}
int cuEventQuery(Event *event) {
  return LOCKED(event->stream && event->stream->dropped + event->stream->done < event->position ? NOT_READY : 0);
}
int cuEventSynchronize(Event *event) { return waits++, event->stream ? LOCKED(run_until(event->stream, event->position)) : 0; }
int cuStreamWaitEvent(Queue *stream, Event *event, unsigned flags) {
  return event->stream ? append(stream, (Command){WAIT, .arguments = {(int64_t)event->stream, event->position}}) : 0;
}
int cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
  return *milliseconds = end->milliseconds - start->milliseconds, start->milliseconds && end->milliseconds ? 0 : NOT_READY;
}
